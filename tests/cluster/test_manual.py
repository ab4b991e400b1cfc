"""The manual's commands, typed in order. They have an API server of their own, since they install and remove things."""

import signal
from contextlib import ExitStack

import pytest
import yaml

from moorage.adapters.testing import NodeBuilder, PodBuilder, QueueBuilder
from moorage.adapters.testing.scenario import manifests
from tests.support.actors import loose_crd
from tests.support.control_plane import ControlPlane, free_port
from tests.support.helm import one, rendered
from tests.support.manual import PAGES, PLUGIN_GUIDE, QUICK_START, commands
from tests.support.programs import find_programs, skipping_if_missing
from tests.support.reader import Reader
from tests.support.tenants import thing
from tests.support.webhook import job

CHART_PAGES = ["docs/installing.md", "docs/leaving.md"]
# It ends by deleting the APIService, through which the others ask.
ACCESS = "docs/access.md"


@pytest.fixture(scope="module")
def own_plane(tmp_path_factory):
    with skipping_if_missing():
        programs = find_programs()
    with ControlPlane(programs, tmp_path_factory.mktemp("manual")) as plane, plane.controller_manager("job-controller"):
        yield plane


@pytest.fixture
def reader(own_plane, tmp_path):
    return Reader(own_plane, tmp_path)


def save(reader, name, *objects):
    (reader.directory / name).write_text(yaml.safe_dump_all(manifests(objects)))


def apply(reader, *objects):
    save(reader, "given.yaml", *objects)
    reader.type("kubectl apply -f given.yaml")


def our_job(name, namespace="default", queue="default", cpu=1):
    made = job(name, {"moorage.dev/queue": queue}, namespace)
    made["spec"]["template"]["spec"]["schedulerName"] = "moorage"
    made["spec"]["template"]["spec"]["containers"][0]["resources"] = {"requests": {"cpu": cpu}}
    return made


def test_the_quick_start(reader):
    apply(reader, NodeBuilder("node-1").allocatable(cpu=1))
    with ExitStack() as terminals:
        for command in (each for each in commands(QUICK_START) if each.is_run):
            if command.text.startswith("moorage run "):
                controller = terminals.enter_context(reader.leaving_running(command.text))
                reader.type("curl --fail http://127.0.0.1:8080/readyz")
                continue
            if command.text == "kubectl delete queues.moorage.dev/tour":
                # There is no garbage collector and no kubelet to remove them.
                reader.type("kubectl delete pods --all --force")
            if command.text == "moorage crds | kubectl delete -f -":
                controller.send_signal(signal.SIGINT)
                assert controller.wait(30) == 0
            reader.type(*command)
    assert controller.returncode == 0
    reader.type("kubectl get crds,jobs --output name", shown="")


def test_installing_and_leaving(reader):
    (reader.directory / "postgres-url.txt").write_text("postgresql://db.example.com/moorage")
    (reader.directory / "values.yaml").write_text("serve: [kueue]")
    installing, leaving = CHART_PAGES
    reader.follow(installing)
    ours = "kubectl get deployments,mutatingwebhookconfigurations --namespace moorage-system --output name"
    reader.type(ours, "deployment.apps/moorage mutatingwebhookconfiguration.admissionregistration.k8s.io/moorage")
    reader.follow(leaving)
    reader.type(ours, shown="")


def test_every_other_page(reader):
    port = free_port()
    prepare_what_the_pages_name(reader)
    register_the_api(reader, port)
    with reader.leaving_running(f"moorage run --data-dir moorage-data --listen 127.0.0.1:8080 --api 127.0.0.1:{port}"):
        for page in (
            *(each for each in PAGES if each not in (QUICK_START, PLUGIN_GUIDE, ACCESS, *CHART_PAGES)),
            ACCESS,
        ):
            reader.follow(page)


def prepare_what_the_pages_name(reader):
    reader.type("moorage crds moorage kjob | kubectl apply -f -")
    namespaces = [thing("Namespace", name) for name in ("ml", "data", "research", "moorage-system")]
    apply(reader, namespaces, loose_crd("ray.io/v1", "RayJob"))
    reader.type("kubectl get queues.moorage.dev,applicationprofiles,volumebundles,jobtemplates,rayjobtemplates")
    reader.type("kubectl apply -f examples/submitting/profile.yaml")
    apply(
        reader,
        NodeBuilder("gpu-07").allocatable(cpu=512, gpus=8),
        QueueBuilder("etl").limit(cpu=352),
        PodBuilder("crawl", "data").queue("etl").requests(cpu=330).time_limit("30m").on("gpu-07"),
        our_job("crawl-filter", "data", "etl", cpu=30),
        our_job("train"),
        our_job("train", "ml"),
        PodBuilder("trainer", "ml").requests(gpus=16),
    )
    save(reader, "job.yaml", our_job("new"))
    save(reader, "queue.yaml", QueueBuilder("etl").limit(cpu=400))
    save(reader, "nodes.yaml", NodeBuilder("gpu-08").allocatable(gpus=16))


def register_the_api(reader, port):
    """As the chart does, but only a name can lead to loopback."""
    chart = rendered(only=["api"])
    registration = one(chart, "APIService", "v1.insight.moorage.dev")
    registration["spec"]["service"]["port"] = port
    service = one(chart, "Service", "moorage-api") | {"spec": {"type": "ExternalName", "externalName": "localhost"}}
    apply(reader, service, registration)
