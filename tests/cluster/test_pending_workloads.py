"""Kueue's pending-workloads API, through a real API server."""

from moorage.adapters.testing import JobBuilder
from tests.support import kueue as k
from tests.support.helm import one, rendered
from tests.support.kube import collection, eventually
from tests.support.tenants import IN_A_CLUSTER, RBAC, binding, building_site, thing
from tests.support.webhook import install_kueue_crds

GROUP = "visibility.kueue.x-k8s.io"
API = f"/apis/{GROUP}/v1beta2"
WHOLE = f"{API}/clusterqueues/shared/pendingworkloads"
API_SERVICES = collection("apiregistration.k8s.io/v1", "APIService")


def local(namespace, name="q"):
    return f"{API}/namespaces/{namespace}/localqueues/{name}/pendingworkloads"


def job(name, namespace):
    manifest = JobBuilder(name, namespace).requests(cpu=1).queue("q").build()
    manifest["spec"]["suspend"] = True
    return manifest


def places(reply):
    return [
        (each["metadata"]["ownerReferences"][0]["name"], each["positionInClusterQueue"], each["positionInLocalQueue"])
        for each in reply.json["items"]
    ]


async def test_kueues_api_service_is_taken_over_and_shows_each_user_what_rbac_allows(plane, tmp_path):
    async with building_site(plane, tmp_path) as site:
        kube, door, admin = site.kube, site.api_server, plane.admin_token
        await install_kueue_crds(kube)
        viewer, pod_lister = await site.tenant("alpha"), await site.tenant("beta")
        rules = [{"apiGroups": [GROUP], "resources": ["localqueues/pendingworkloads"], "verbs": ["get"]}]
        await site.add(thing("ClusterRole", "lq-viewer", api_version=f"{RBAC}/v1", rules=rules))
        await site.add(binding("lq-viewer", {"kind": "Group", "name": "system:serviceaccounts:alpha"}, "alpha"))
        await site.add(k.flavor(), k.cluster_queue("shared", 0), *k.priorities(9))
        for namespace in ("alpha", "beta"):
            await site.add(k.thing(k.VERSION, "LocalQueue", "q", namespace, spec={"clusterQueue": "shared"}))
        urgent = job("urgent", "beta")
        urgent["metadata"]["labels"][f"{k.K}priority-class"] = "p9"
        await site.add(job("a", "alpha"), job("b", "alpha"), urgent)
        chart = rendered({"serve": ["kueue"], "api": {"kueueVisibility": True}}, only=["api"])
        ours, older = (one(chart, "APIService", f"{version}.{GROUP}") for version in ("v1beta2", "v1beta1"))
        kueues = {"insecureSkipTLSVerify": True, "service": {"namespace": "kueue-system", "name": "visibility-server"}}
        await site.add(ours | {"spec": ours["spec"] | kueues})

        async with site.running("m", "--serve", "kueue", "--api", "127.0.0.1:0", env=IN_A_CLUSTER) as process:
            try:
                await site.register(process)
                assert "caBundle" not in (await kube.request("GET", f"{API_SERVICES}/v1beta2.{GROUP}"))["spec"]
                service = ours["spec"]["service"] | {"port": (await process.says("serving the aggregated API"))["port"]}
                taken = {"insecureSkipTLSVerify": False, "caBundle": None, "service": service}
                await kube.patch(f"{API_SERVICES}/v1beta2.{GROUP}", {"spec": taken})
                await site.add(older | {"spec": older["spec"] | {"service": service}})

                async def all_wait():
                    reply = await door.ask(admin, WHOLE)
                    return reply.status == 200 and places(reply) == [("urgent", 0, 0), ("a", 1, 0), ("b", 2, 1)]

                await eventually(all_wait)
                assert places(await door.ask(admin, WHOLE, offset="1", limit="1")) == [("a", 1, 0)]
                await site.ask_until(200, door, admin, WHOLE.replace("v1beta2", "v1beta1"))
                own = await site.ask_until(200, door, viewer, local("alpha"))
                assert places(own) == [("a", 1, 0), ("b", 2, 1)]
                assert "urgent" not in own.text
                assert (await door.ask(viewer, local("alpha", "none"))).status == 404
                assert (await door.ask(viewer, local("alpha"), limit="many")).status == 400
                refused = [(viewer, WHOLE), (viewer, local("beta")), (pod_lister, local("beta"))]
                assert [(await door.ask(*each)).status for each in refused] == [403] * 3
                assert (await (await site.api_door(process)).ask(admin, WHOLE)).status == 401
                # The namespace controller needs discovery to answer, and passes over what it cannot delete.
                verbs = {verb for each in (await door.ask(admin, API)).json["resources"] for verb in each["verbs"]}
                assert verbs == {"get"}
            finally:
                await process.stop()
                for namespace in ("alpha", "beta"):
                    for kind in (("batch/v1", "Job"), (k.VERSION, "Workload")):
                        await kube.request("DELETE", collection(*kind, namespace), propagationPolicy="Background")
