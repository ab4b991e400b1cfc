"""What `moorage migrate` finds and plans for Volcano, KAI and YuniKorn. Only their Deployments are there."""

from contextlib import asynccontextmanager

from moorage.adapters.kubernetes.client import connect
from moorage.adapters.testing import PodBuilder
from moorage.adapters.testing.scenario import policy_with
from moorage.adapters.webhook.rivals import Rivals
from tests.support import dialects as d
from tests.support.kube import collection, eventually
from tests.support.kueue import thing
from tests.support.peer_installations import deployment, migrate, volcano_scheduler, webhook_configuration
from tests.support.webhook import attempt


@asynccontextmanager
async def installed(kube, namespace, *objects):
    await attempt(kube.create(thing("v1", "Namespace", namespace)))
    created = await kube.create(*objects)
    try:
        yield
    finally:
        for each in created:
            path = collection(each["apiVersion"], each["kind"], each["metadata"].get("namespace"))
            await kube.request("DELETE", f"{path}/{each['metadata']['name']}")


def changes(report):
    return [(each["object"], each["action"]) for each in report["changes"]]


def blocking(report):
    return [each["object"] for each in report["differences"] if each["blocks"]]


async def test_volcanos_conf_is_found_where_it_is_mounted_and_a_lost_flag_needs_force(plane, kube):
    scheduler = volcano_scheduler("--default-queue=other", namespace="batch", config_map="own")
    conf = thing("v1", "ConfigMap", "own", "batch", data={"volcano-scheduler.conf": "actions: allocate, unheard-of"})
    async with installed(kube, "batch", scheduler, conf, deployment("batch", "volcano-controllers")):
        values, report = [await migrate(plane, "volcano", "-n", "batch", *more) for more in (["--values"], [])]
    assert values["config"]["plugins"]["volcano"]["settings"] == {"namespace": "batch", "configMap": "own"}
    assert set(blocking(report)) == {"setting --default-queue", "ConfigMap batch/own"}
    assert changes(report) == [("Deployment batch/volcano-scheduler", "scale to zero")]


async def test_kais_operator_goes_first_and_only_its_own_webhooks_are_touched(plane, kube):
    home = "kai-elsewhere"

    def webhooks(name, app, namespace=home):
        service = {"service": {"namespace": namespace, "name": app}}
        return webhook_configuration(name, app, ("example.com", "v1", "things"), service)

    names = ("admission", "binder", "kai-operator", "kai-scheduler-default", "pod-grouper")
    configurations = [webhooks("kai-a", "admission"), webhooks("kai-q", "queue-controller")]
    prepared = (
        d.kai_pod("share", gpus=0).annotation("gpu-fraction", "0.5").annotation("runai/shared-gpu-configmap", "c")
    )
    objects = [deployment(home, name) for name in names], configurations, webhooks("other", "admission", "other")
    async with installed(kube, home, *objects, prepared):
        report = await migrate(plane, "kai", "-n", home)
    assert blocking(report) == ["Pod default/share"]
    assert changes(report) == [
        (f"Deployment {home}/kai-operator", "scale to zero"),
        ("ValidatingWebhookConfiguration kai-a", "switch off for what Moorage's webhook does"),
        ("ValidatingWebhookConfiguration kai-q", "switch off"),
        (f"Deployment {home}/kai-scheduler-default", "scale to zero"),
        (f"Deployment {home}/binder", "scale to zero"),
    ]


async def test_yunikorns_placeholders_are_deleted_and_their_room_counts_as_free(plane, kube):
    scheduler = deployment("yk", "yunikorn-scheduler", {"component": "yunikorn-scheduler"})
    placeholder = d.yunikorn_pod("tg-a").annotation(f"internal.{d.Y}placeholder", "true").on("n")
    async with installed(
        kube, "yk", scheduler, d.node(cpu=1), placeholder, d.yunikorn_pod("a"), d.yunikorn_pod("b", user="b")
    ):
        report = await migrate(plane, "yunikorn", "-n", "yk")
    assert (changes(report)[1:], blocking(report)) == ([("Pod default/tg-a", "delete")], ["Pod default/b"])
    assert [[name[-1] for name in report[each]] for each in ("admitted", "waiting")] == [["a"], ["b"]]


async def test_the_webhook_leaves_pods_to_a_system_only_while_that_is_in_charge_and_has_its_own(plane, kube):
    await attempt(kube.create(thing("v1", "Namespace", "yunikorn")))
    components = {"admission": "admission-controller", "scheduler": "scheduler", "moorage-migration": "scheduler"}
    answers = []
    async with connect(plane.moorage_kubeconfig) as client:
        rivals = Rivals(client, policy_with())
        for name, component in components.items():
            await kube.create(PodBuilder(name, "yunikorn").label("component", f"yunikorn-{component}"))
            answers.append(await rivals.has_rival("yunikorn"))
    assert answers == [False, True, False]


async def test_kais_reservation_pod_goes_with_the_last_share_of_its_gpu(kube, start):
    def reservation(group):
        pod = PodBuilder(f"gpu-reservation-{group}").scheduler("default-scheduler").requests(gpus=1).grace(0)
        return pod.label("runai-gpu-group", group).on("n")

    share = d.kai_pod("share", gpus=0).annotation("gpu-fraction", "0.5").label("runai-gpu-group", "used").on("n")
    await kube.create(d.node(gpus=2), reservation("used"), reservation("unused"), share)

    async def staying(*names):
        async def is_so():
            pods = (pod["metadata"] for pod in await kube.items("Pod"))
            return {each["name"] for each in pods if "deletionTimestamp" not in each} == {"share", *names}

        await eventually(is_so)

    await start("--serve", "kai")
    await staying("gpu-reservation-used")
    await kube.finish("share")
    await staying()
