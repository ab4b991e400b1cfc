"""`submit pytorch`, with the real Job controller and no operator."""

from moorage.adapters.testing import NodeBuilder, PodBuilder
from tests.support.actors import acting, kubelets
from tests.support.kube import collection, eventually, pod_path

JOB = f"{collection('batch/v1', 'Job', 'default')}/train"


async def test_it_comes_back_whole_after_a_preemption_and_fails_with_any_node(plane, kube, researcher, start, tmp_path):
    async def running():
        pods = [pod for pod in await kube.items("Pod") if pod["status"]["phase"] == "Running"]
        return sorted(pod["metadata"]["name"] for pod in pods)

    async def both_run():
        return len(names := await running()) == 2 and names

    async def only_the_urgent_runs():
        return await running() == ["urgent"]

    async def has_failed():
        return "Failed" in [each["type"] for each in (await kube.request("GET", JOB))["status"].get("conditions", ())]

    (code := tmp_path / "code").mkdir()
    (code / "train.py").touch()
    words = ("submit", "pytorch", "--image=i", "--name=train", "-N2", "--request=cpu=1", "--env=TZ", f"--code={code}")
    urgent = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "now"}, "value": 9}
    await kube.request("POST", collection("scheduling.k8s.io/v1", "PriorityClass"), urgent)
    await kube.create(NodeBuilder("n").allocatable(cpu=2))
    try:
        with plane.controller_manager("job-controller"):
            researcher.run(*words, "--", "torchrun", "train.py")
            assert "already exists" in researcher.run(*words, code=1).stderr
            await start()
            async with acting(kube, kubelets):
                first = await eventually(both_run)
                await kube.create(PodBuilder("urgent").requests(cpu=1).merge({"spec": {"priorityClassName": "now"}}))
                await eventually(only_the_urgent_runs)
                await kube.request("DELETE", pod_path("urgent", "default"))
                second = await eventually(both_run)
                assert set(first).isdisjoint(second)
                assert not (await kube.request("GET", JOB))["status"].get("failed")
                assert researcher.table("list", "pytorch")[1][0] == "train"
                await kube.patch(f"{pod_path(second[1], 'default')}/status", {"status": {"phase": "Failed"}})
                await eventually(has_failed)
                assert await running() == []
    finally:
        await kube.request("DELETE", f"{collection('scheduling.k8s.io/v1', 'PriorityClass')}/now")
        for kind in ("Secret", "Service"):
            await kube.request("DELETE", collection("v1", kind, "default"), labelSelector="kjobctl.x-k8s.io/mode")
