"""Kubernetes' own PodGroup, on the API server of 1.36 or later that NEWER_KUBE_APISERVER names."""

import os
import subprocess

import pytest

from moorage.adapters.testing import NodeBuilder, PodBuilder
from tests.support.control_plane import ControlPlane
from tests.support.dialects import priority_class
from tests.support.helm import documents, widest_rbac
from tests.support.kube import administering, collection, eventually
from tests.support.kueue import thing
from tests.support.pod_groups import evicted_whole, member, pod_group
from tests.support.process import moorage_running
from tests.support.programs import find_programs

SERVER = os.environ.get("NEWER_KUBE_APISERVER")
pytestmark = pytest.mark.skipif(not SERVER, reason="NEWER_KUBE_APISERVER is not set")


@pytest.fixture
def version():
    said = subprocess.run([SERVER, "--version"], capture_output=True, text=True, check=True).stdout
    return "v1alpha2" if "v1.36." in said else "v1beta1"


@pytest.fixture
async def cluster(tmp_path, version):
    gates = ["GenericWorkload", "TopologyAwareWorkloadScheduling"]
    gates += ["GangScheduling", "WorkloadAwarePreemption"] if version == "v1alpha2" else []
    options = [f"--runtime-config=scheduling.k8s.io/{version}=true"]
    with ControlPlane(find_programs() | {"kube-apiserver": SERVER}, tmp_path, options, gates) as plane:
        async with administering(plane) as kube:
            await kube.create(thing("v1", "Namespace", "moorage-system"), documents(widest_rbac()))
            async with moorage_running(plane.moorage_kubeconfig, tmp_path / "data", ()) as process:
                await process.ready()
                yield kube, process


async def test_a_group_waits_starts_in_one_rack_is_preempted_whole_and_starts_again(cluster, version):
    kube, process = cluster
    groups = collection(f"scheduling.k8s.io/{version}", "PodGroup", "default")
    scheduled = "PodGroupScheduled" if version == "v1alpha2" else "PodGroupInitiallyScheduled"

    async def shows(group, type_, status):
        async def condition():
            found = await kube.request("GET", f"{groups}/{group}")
            listed = found["status"].get("conditions", ())
            return next((each for each in listed if (each["type"], each["status"]) == (type_, status)), None)

        return await eventually(condition)

    def rack(name, cpu):
        return NodeBuilder(name).allocatable(cpu=cpu).label("rack", name)

    names, pods = ["g-0", "g-1", "g-2", "g-3"], member().grace(30).replicas(4)
    await kube.create(rack("a", 2), rack("b", 2), priority_class("high", 10), pods)
    await kube.waiting("g-0", "WaitingForOwner")
    one_rack = {"topology": [{"key": "rack"}]}
    await kube.create(pod_group("g", 3, version, schedulingConstraints=one_rack, **evicted_whole(version)))
    assert (await shows("g", scheduled, "False"))["reason"] == "Unschedulable"
    await kube.create(PodBuilder("other").requests(cpu=2).priority_class("high").replicas(2))
    await kube.bound("other-0", "other-1")
    await kube.create(rack("c", 4))
    assert await kube.bound(*names) == ["c"] * 4
    await shows("g", scheduled, "True")

    urgent = member("urgent").priority_class("high")
    await kube.create(pod_group("urgent", 1, version, priorityClassName="high"), urgent)
    assert (await shows("g", "DisruptionTarget", "True"))["reason"] == "PreemptionByScheduler"
    for name in names:
        assert "deletionTimestamp" in (await kube.pod(name))["metadata"]
    for name in names:
        await kube.delete_pod(name)
    await shows("urgent", scheduled, "True")
    await kube.create(pods)
    await shows("g", "DisruptionTarget", "False")
    await process.stop()
    assert not process.logged("cannot write", level="WARNING")
    assert not process.logged("a kind or version is not read", level="WARNING")
    process.replayed()
