"""Runs the controller on a real API server whose nodes are full, with a long backlog of Kueue's Jobs or native pods."""

import asyncio
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil
import yaml

from benchmarks.busy.load import GPU, GPUS_PER_NODE, Job, Load
from benchmarks.speed.checks import sightings, watching_binds
from benchmarks.speed.contestants import moorage_running
from benchmarks.speed.stage import RBAC
from moorage.adapters.testing import PodBuilder
from tests.support import kueue
from tests.support.control_plane import ControlPlane
from tests.support.kube import Kube, administering, collection, eventually
from tests.support.programs import find_programs
from tests.support.webhook import install_kueue_crds

PROBES, REST_SECONDS, PATIENCE_SECONDS = 15, 20, 900


class Outcome(NamedTuple):
    """Seconds until every job had its reason; the part of a core at rest; and median seconds to a bind."""

    told_after: float
    at_rest: float
    bind_when_idle: float
    bind_when_freed: float | None


def _pods(job: Job) -> list[PodBuilder]:
    """With no grace period and no owner, a victim is gone at once and for good, so no kubelet is needed."""
    gpus = job.gpus // job.pods
    pod = PodBuilder(job.name).requests(cpu=gpus * job.cpu_per_gpu, memory=f"{gpus * 64}Gi", gpus=gpus).grace(0)
    pod = pod.priority_class(job.priority).gang(job.name, job.pods).queue(job.team)
    return (pod.time_limit(job.limit + 3600) if job.limit else pod).replicas(job.pods)


async def _pods_where(kube: Kube, selector: str) -> list[dict]:
    return (await kube.request("GET", "/api/v1/pods", fieldSelector=selector))["items"]


async def _all_have_reasons(kube: Kube, load: Load) -> bool:
    if load.dialect == "kueue":
        found = (await kube.request("GET", collection(kueue.VERSION, "Workload", "default")))["items"]
        return sum(bool(each.get("status", {}).get("conditions")) for each in found) == len(load.jobs)
    return all(each["status"].get("conditions") for each in await _pods_where(kube, "spec.nodeName="))


async def _time_to_bind(kube: Kube, change) -> float:
    async with watching_binds(kube) as binds:
        began = time.monotonic()
        await change
        (bound,) = (await sightings(binds, 1)).values()
    await asyncio.sleep(1)
    return bound - began


async def _cpu_share(process: psutil.Process, seconds: float) -> float:
    before = sum(process.cpu_times()[:2])
    await asyncio.sleep(seconds)
    return (sum(process.cpu_times()[:2]) - before) / seconds


async def _on_an_idle_cluster(plane: ControlPlane, kube: Kube) -> float:
    probes = PodBuilder("probe").requests(gpus=GPUS_PER_NODE).replicas(PROBES + 1)
    async with moorage_running(plane, verify=False):
        _, *times = [await _time_to_bind(kube, kube.create(probe)) for probe in probes]
    await asyncio.gather(*(kube.delete_pod(f"probe-{at}") for at in range(len(probes))))
    return statistics.median(times)


async def _when_freed(kube: Kube) -> float:
    """Delete running pods that are alone in their jobs and have a whole node, one at a time."""
    running = (each["metadata"] for each in await _pods_where(kube, "spec.nodeName!=") if _has_a_node_to_itself(each))
    alone = [each["name"] for each in running if each["annotations"]["moorage.dev/gang-size"] == "1"]
    return statistics.median([await _time_to_bind(kube, kube.delete_pod(name)) for name in alone[:PROBES]])


def _has_a_node_to_itself(pod: dict) -> bool:
    return pod["spec"]["containers"][0]["resources"]["limits"][GPU] == str(GPUS_PER_NODE)


async def live(load: Load, crds: list[dict]) -> Outcome:
    is_native = load.dialect == "native"
    with TemporaryDirectory() as directory, ControlPlane(find_programs(), Path(directory)) as plane:
        async with administering(plane) as kube:
            await kube.create(yaml.safe_load_all(RBAC.read_text()), crds)
            await install_kueue_crds(kube)
            await kube.create(load.cluster(), at_once=32)
            idle = await _on_an_idle_cluster(plane, kube)
            await kube.create(map(_pods if is_native else load.manifests, load.jobs), at_once=32)
            began = time.monotonic()
            async with moorage_running(plane, "--serve", "kueue", verify=False) as started:
                process = psutil.Process(started.pid)

                async def is_at_rest() -> bool:
                    return await _cpu_share(process, 3) < 0.02 and await _all_have_reasons(kube, load)

                await eventually(is_at_rest, seconds=PATIENCE_SECONDS, every=1)
                told_after, at_rest = time.monotonic() - began, await _cpu_share(process, REST_SECONDS)
                # No Job controller runs here, so an admitted job has no pods to delete or to bind.
                return Outcome(told_after, at_rest, idle, await _when_freed(kube) if is_native else None)
