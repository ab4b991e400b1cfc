"""Runs many pods' whole lives through `moorage run`, and checks that its memory stays flat and its log bounded.

Run it as `python -m benchmarks.soak`. docs/benchmarks.md has the method and the figures.
"""

import asyncio
import os
import statistics
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import aiohttp
import click
import psutil
import uvloop
import yaml

from benchmarks.speed.contestants import moorage_running
from benchmarks.speed.stage import RBAC
from benchmarks.turnover import Turnover, cluster
from moorage.adapters.stores.directory import FILE_NAME
from tests.support.control_plane import ControlPlane, free_port
from tests.support.kube import Kube, administering, eventually
from tests.support.process import moorage
from tests.support.programs import find_programs

MIB = 2**20
LOG_MIB = 8
WAL_MIB = 8
# From the third, fourth and fifth tenths to the last three. Over 200,000 pods, that is 80 bytes for each. Caches
# and unsent Events are bounded, but take tens of thousands of pods to fill, so a short run may miss this.
GROWTH_MIB = 8
STALL_SECONDS = 60

API_SERVER_OPTIONS = (
    # Left alone, etcd would keep every Event for an hour, and its history for five minutes.
    "--event-ttl=1m",
    "--etcd-compaction-interval=30s",
    # The API server takes most of the run's time, and these have nothing to do here.
    "--enable-priority-and-fairness=false",
    "--disable-admission-plugins=DefaultTolerationSeconds,LimitRanger,PodSecurity,ResourceQuota,RuntimeClass,"
    "MutatingAdmissionPolicy,MutatingAdmissionWebhook,ValidatingAdmissionPolicy,ValidatingAdmissionWebhook",
)


class Sample(NamedTuple):
    lifetimes: int
    seconds: float
    memory_mib: float
    log_mib: float
    wal_mib: float
    evictions: int


async def soak(lifetimes: int) -> list[Sample]:
    with TemporaryDirectory() as directory, ControlPlane(find_programs(), Path(directory), API_SERVER_OPTIONS) as plane:
        config, address = plane.directory / "config.yaml", f"127.0.0.1:{free_port()}"
        config.write_text(yaml.safe_dump({"log": {"maxSize": f"{LOG_MIB}Mi"}}))
        async with administering(plane) as kube:
            await prepare(kube)
            async with moorage_running(plane, "--config", str(config), "--listen", address) as process:
                turnover = Turnover(kube)
                async with asyncio.TaskGroup() as tasks:
                    running = tasks.create_task(turnover.run())
                    samples = await measure(turnover, lifetimes, process.pid, plane.directory / "data", address)
                    running.cancel()
        check_quiet(plane.directory / "moorage.log")
        return samples


async def prepare(kube: Kube) -> None:
    await kube.create(yaml.safe_load_all(RBAC.read_text()))
    await kube.create(yaml.safe_load_all(moorage("crds").stdout))
    await eventually(lambda: serves_queues(kube))
    await kube.create(cluster(), at_once=16)


async def serves_queues(kube: Kube) -> bool:
    async with kube.session.get("/apis/moorage.dev/v1alpha1/queues") as response:
        return response.ok


async def measure(turnover: Turnover, lifetimes: int, pid: int, data: Path, address: str) -> list[Sample]:
    process, began, samples = psutil.Process(pid), time.monotonic(), []
    click.echo("lifetimes  seconds  memory MiB  log MiB  WAL MiB  evictions")
    for tenth in range(1, 11):
        peaks = Counter()
        while turnover.ended < lifetimes * tenth // 10:
            await asyncio.sleep(0.5)
            if process.status() == psutil.STATUS_ZOMBIE or time.monotonic() - turnover.last_end > STALL_SECONDS:
                logged = (data.parent / "moorage.log").read_text()[-3000:]
                raise RuntimeError(
                    f"Scheduling stopped after {turnover.ended:,} lifetimes.\n{await turnover.why_stalled()}\n{logged}"
                )
            peaks |= sizes_mib(data)
        await scrape(address)
        sizes = process.memory_info().rss / MIB, peaks[FILE_NAME], peaks[f"{FILE_NAME}-wal"]
        samples.append(Sample(turnover.ended, time.monotonic() - began, *sizes, turnover.evictions))
        click.echo("{:9,}  {:7.0f}  {:10.1f}  {:7.1f}  {:7.1f}  {:9,}".format(*samples[-1]))
    return samples


def sizes_mib(data: Path) -> Counter:
    return Counter({file.name: file.stat().st_size / MIB for file in data.glob(f"{FILE_NAME}*")})


async def scrape(address: str) -> None:
    """As Prometheus would, so that what the metrics keep counts too."""
    async with aiohttp.request("GET", f"http://{address}/metrics") as response:
        await response.read()


def check_quiet(log: Path) -> None:
    """A log that failed or was set aside would be small for the wrong reason."""
    if errors := [line for line in log.read_text().splitlines() if '"level":"ERROR"' in line]:
        raise click.ClickException(f"Moorage logged {len(errors)} errors, the first being {errors[0]}")


@click.command()
@click.option("--lifetimes", default=200_000, show_default=True, type=click.IntRange(min=1000))
def main(lifetimes: int) -> None:
    # The control plane trades memory for speed.
    os.environ["GOGC"] = "400"
    samples = uvloop.run(soak(lifetimes))
    early, late = (statistics.median(each.memory_mib for each in part) for part in (samples[2:5], samples[7:]))
    log, wal = max(each.log_mib for each in samples), max(each.wal_mib for each in samples)
    verdicts = {
        f"Memory grew by {late - early:.1f} MiB (target: at most {GROWTH_MIB})": late - early <= GROWTH_MIB,
        f"The log reached {log:.1f} MiB (target: at most {LOG_MIB})": log <= LOG_MIB,
        f"Its WAL reached {wal:.1f} MiB (target: at most {WAL_MIB})": wal <= WAL_MIB,
        f"{samples[-1].evictions:,} pods were evicted (target: some)": samples[-1].evictions > 0,
    }
    for verdict, met in verdicts.items():
        click.echo(f"{'met   ' if met else 'MISSED'}  {verdict}")
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    main()
