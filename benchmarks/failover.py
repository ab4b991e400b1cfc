"""Times how long binding pauses when the leader of two replicas is killed, and when it is told to stop.

Run it as `python -m benchmarks.failover`. docs/benchmarks.md has the method and the figures.
"""

import asyncio
import contextlib
import io
import random
import signal
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import msgspec
import yaml

from benchmarks.speed.stage import RBAC
from moorage.adapters.testing import PodBuilder
from tests.support.control_plane import ControlPlane
from tests.support.kube import Kube, administering
from tests.support.programs import find_programs
from tests.support.traffic import arriving, assert_unharmed, nodes, replicas

LEASE_SECONDS = 15
TARGETS = {signal.SIGKILL: LEASE_SECONDS + 2, signal.SIGTERM: 3}


async def pause_after(number: signal.Signals, leader, kube: Kube) -> float:
    """Return the time from the signal until a pod that was created after it is bound."""
    leader.process.send_signal(number)
    began, name = time.monotonic(), f"probe-{time.monotonic_ns()}"
    # The leader has stopped deciding by then.
    await asyncio.sleep(0.2)
    await kube.create(PodBuilder(name).requests(cpu=1))
    async with kube.session.get(
        "/api/v1/pods", params={"watch": "true", "fieldSelector": f"metadata.name={name}"}
    ) as watch:
        async for line in watch.content:
            if msgspec.json.decode(line)["object"]["spec"].get("nodeName"):
                break
    return time.monotonic() - began


async def measure(running_pods: int, rounds: int, options: tuple[str, ...]) -> dict[signal.Signals, list[float]]:
    pauses: dict[signal.Signals, list[float]] = {number: [] for number in TARGETS}
    with TemporaryDirectory() as directory, ControlPlane(find_programs(), Path(directory)) as plane:
        async with administering(plane) as kube, replicas(plane, Path(directory)) as start:
            await kube.create(yaml.safe_load_all(RBAC.read_text()))
            await kube.create(nodes(count := running_pods // 40 + 200, cpu=100), at_once=32)
            old = (PodBuilder(f"old-{index}").requests(cpu=1).on(f"n{index % count}") for index in range(running_pods))
            await kube.create(old, at_once=32)
            flags = ("--leader-elect", "--log-level", "info", *options)
            leader = await start(*flags)
            async with arriving(kube):
                for number in list(TARGETS) * rounds:
                    standby = await start(*flags)
                    await asyncio.sleep(random.uniform(3, 5))
                    pauses[number].append(await pause_after(number, leader, kube))
                    assert standby.logged("leading")
                    leader = standby
            await assert_unharmed(kube)
    return pauses


@click.command()
@click.option("--pods", default=5000, show_default=True, help="How many run already.")
@click.option("--rounds", default=3, show_default=True)
@click.option("--postgres", metavar="URL", help="Share a log in this database.")
def main(pods: int, rounds: int, postgres: str | None) -> None:
    # The replicas' own logs.
    with contextlib.redirect_stdout(io.StringIO()):
        pauses = asyncio.run(measure(pods, rounds, ("--postgres", postgres) if postgres else ()))
    for number, target in TARGETS.items():
        click.echo(f"{number.name}: {', '.join(f'{each:.1f}' for each in pauses[number])} s (target: {target} s)")
    if any(max(pauses[number]) > target for number, target in TARGETS.items()):
        raise click.ClickException("a target is missed")


if __name__ == "__main__":
    main()
