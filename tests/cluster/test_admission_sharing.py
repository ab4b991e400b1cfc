"""Admission fair sharing on a real API server."""

import shutil

import yaml

from moorage.adapters.testing import JobBuilder, NodeBuilder
from moorage.core.api import parse_amount
from tests.support import kueue as k
from tests.support.followed import JOBS, Followed
from tests.support.kube import collection, eventually
from tests.support.webhook import delete_kueue_objects, install_kueue_crds

LOCAL_QUEUES = collection(k.VERSION, "LocalQueue", "default")


async def submitted(kube, name, queue):
    return await Followed.submitted(kube, JobBuilder(name).requests(cpu=4).queue(queue).suspend())


async def test_usage_is_kept_in_the_status_and_orders_jobs_after_the_loss_of_the_log(kube, start, tmp_path):
    async def consumed():
        status = (await kube.request("GET", f"{LOCAL_QUEUES}/a")).get("status", {})
        record = status.get("fairSharing", {}).get("admissionFairSharingStatus", {})
        return parse_amount("cpu", record.get("consumedResources", {}).get("cpu", 0))

    sharing = {"usageHalfLifeTime": "1000h", "usageSamplingInterval": "1000h"}
    config = {"apiVersion": f"config.{k.VERSION}", "kind": "Configuration", "admissionFairSharing": sharing}
    (path := tmp_path / "kueue.yaml").write_text(yaml.safe_dump(config))
    await install_kueue_crds(kube)
    try:
        queue = k.cluster_queue("q", 4, admissionScope={"admissionMode": "UsageBasedAdmissionFairSharing"})
        await kube.create(NodeBuilder("n").allocatable(cpu=8), k.flavor(), queue, [k.local_queue(q, "q") for q in "ab"])
        await submitted(kube, "first", "a")
        process = await start("--serve", "kueue", "--config", str(path))
        assert await eventually(consumed) == 2000

        await process.kill()
        shutil.rmtree(tmp_path / "data")
        await kube.request("DELETE", f"{JOBS}/first", propagationPolicy="Background")
        older, newer = await submitted(kube, "older", "a"), await submitted(kube, "with-less-usage", "b")
        await start("--serve", "kueue", "--config", str(path))
        await newer.workload(Admitted=True)
        await older.workload(QuotaReserved=False)
        assert await consumed() >= 1999
    finally:
        await kube.request("DELETE", JOBS, propagationPolicy="Background")
        await delete_kueue_objects(kube)
