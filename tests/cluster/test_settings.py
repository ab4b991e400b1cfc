"""The flags and settings of `moorage run` that only a cluster can show."""

import json

import pytest

from moorage.adapters.testing import ClaimBuilder, NodeBuilder, PodBuilder, StorageClassBuilder
from moorage.core.api import RESERVATIONS
from tests.support.control_plane import free_port
from tests.support.kube import collection, eventually
from tests.support.tenants import RBAC, binding, thing
from tests.support.webhook import CONFIGURATION, attempt, dry_run, printed, put


@pytest.fixture
async def given(kube):
    """Create objects that the emptying of the cluster would leave."""
    paths = []

    async def given(*objects):
        for made in await kube.create(*objects):
            metadata = made["metadata"]
            paths.append(
                f"{collection(made['apiVersion'], made['kind'], metadata.get('namespace'))}/{metadata['name']}"
            )

    yield given
    for path in (*paths, CONFIGURATION):
        await attempt(kube.request("DELETE", path))


async def test_the_flags_say_where_it_connects_logs_listens_and_leads(kube, start, proxy, given, tmp_path):
    rules = [{"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["*"]}]
    account = {"kind": "ServiceAccount", "name": "moorage", "namespace": "moorage-system"}
    await given(
        thing("ClusterRole", "elector", api_version=f"{RBAC}/v1", rules=rules), binding("elector", account, "default")
    )
    await kube.create(NodeBuilder("n"), PodBuilder("p"))
    port = free_port()
    scheduler = await start(
        *("--kubeconfig", proxy.kubeconfig, "--data-dir", tmp_path / "history", "--listen", f"127.0.0.1:{port}"),
        *("--log-level", "info", "--leader-elect", "--lease-namespace", "default", "--lease-duration", "90s"),
    )
    await kube.bound("p")
    lease = f"{collection('coordination.k8s.io/v1', 'Lease', 'default')}/moorage"
    assert (await kube.request("GET", lease))["spec"]["leaseDurationSeconds"] == 90
    await scheduler.stop()
    await kube.request("DELETE", lease)

    assert [call for call in proxy.writes() if call.path.endswith("/pods/p/binding")]
    assert [each["port"] for each in scheduler.logged("listening")] == [port]
    assert (tmp_path / "history" / "log.sqlite").stat().st_size > 0
    assert {json.loads(line)["level"].lower() for line in scheduler.lines} & {"debug", "info"} == {"info"}


async def test_the_config_shapes_reservation_pods_and_ends_waits_for_devices_and_volumes(kube, start, given, tmp_path):
    gpus = {"image": "mirror/debian", "priorityClassName": "holder", "runtimeClassName": "nvidia", "timeout": "1s"}
    config, address = tmp_path / "config.json", f"127.0.0.1:{free_port()}"
    config.write_text(json.dumps({"plugins": {"gpus": {"settings": gpus}, "volumes": {"settings": {"timeout": "2s"}}}}))
    await given(
        thing("RuntimeClass", "nvidia", api_version="node.k8s.io/v1", handler="nvidia"),
        thing("PriorityClass", "holder", api_version="scheduling.k8s.io/v1", value=7),
    )
    await kube.create(NodeBuilder("n").allocatable(gpus=1), StorageClassBuilder("csi", "csi.example.com"))
    await kube.create(ClaimBuilder("data", "csi"), PodBuilder("stores").claim("data"))
    await put(kube, *printed("webhooks", "--url", f"https://{address}"))
    await start("--config", config, "--webhook", address)

    async def is_wired():
        return (await attempt(dry_run(kube, sharer)) or sharer)["spec"].get("runtimeClassName") == "nvidia"

    async def reservations():
        return (await kube.request("GET", collection("v1", "Pod", RESERVATIONS)))["items"]

    sharer = PodBuilder("shares").gpu_fraction(0.5).build()
    await eventually(is_wired)
    await kube.create(sharer)
    spec = (await eventually(reservations))[0]["spec"]
    assert {each["image"] for each in spec["initContainers"] + spec["containers"]} == {"mirror/debian"}
    assert (spec["priority"], spec["runtimeClassName"]) == (7, "nvidia")
    await kube.waiting("shares", "SchedulerError", "after 1s")
    await kube.waiting("stores", "SchedulerError", "after 2s")
