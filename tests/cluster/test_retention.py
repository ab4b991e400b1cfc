"""A finished job's Workload is deleted once it has been kept for long enough."""

import yaml

from moorage.adapters.testing import JobBuilder, NodeBuilder
from tests.support import kueue as k
from tests.support.followed import JOBS, WORKLOADS, Followed
from tests.support.kube import eventually
from tests.support.webhook import delete_kueue_objects, install_kueue_crds


async def test_an_expired_workload_is_deleted(kube, start, tmp_path):
    async def only_the_other_is_left():
        return [each["metadata"]["ownerReferences"][0]["name"] for each in await kube_items(WORKLOADS)] == ["runs"]

    async def kube_items(path):
        return (await kube.request("GET", path))["items"]

    config = k.kueue_settings(objectRetentionPolicies={"workloads": {"afterFinished": "3s"}})
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    await install_kueue_crds(kube)
    try:
        await kube.create(NodeBuilder("n").allocatable(cpu=8), k.flavor(), k.queue("q", 8))
        ends, runs = [
            await Followed.submitted(kube, JobBuilder(name).requests(cpu=1).queue("q").suspend())
            for name in ("ends", "runs")
        ]
        await start("--serve", "kueue", "--config", str(path))
        await runs.workload(Admitted=True)
        await eventually(lambda: is_resumed(ends))
        time = "2020-01-01T00:00:00Z"
        conditions = [{"type": each, "status": "True"} for each in ("SuccessCriteriaMet", "Complete")]
        status = {"startTime": time, "completionTime": time, "succeeded": 1, "conditions": conditions}
        await kube.patch(f"{JOBS}/ends/status", {"status": status})
        await ends.workload(Finished=True)
        await eventually(only_the_other_is_left)
        assert not (await ends.read())["metadata"].get("deletionTimestamp")
    finally:
        await kube.request("DELETE", JOBS, propagationPolicy="Background")
        await delete_kueue_objects(kube)


async def is_resumed(job):
    return not (await job.read())["spec"]["suspend"]
