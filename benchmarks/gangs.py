"""Drains the same pods plain, and as gangs in each dialect, each time on a fresh control plane.

Run it as `python -m benchmarks.gangs`. docs/benchmarks.md has the method and the figures.
"""

import asyncio
import sys
from functools import partial

import click

from benchmarks.speed.backlog import RATE, drain
from benchmarks.speed.clusters import pods
from benchmarks.speed.contestants import moorage_running
from benchmarks.speed.figures import Figures, Rounds
from benchmarks.speed.stage import staged
from moorage.adapters.testing import PodBuilder
from tests.support import dialects
from tests.support.kube import Kube, collection, eventually
from tests.support.webhook import attempt, printed, put

GANG_SIZE = 20
QUEUES = 10
TARGET = 0.8


def requests_of(pod: PodBuilder) -> dict[str, str]:
    return pod.build()["spec"]["containers"][0]["resources"]["requests"]


def plain(gangs: dict[str, PodBuilder]) -> tuple[list, dict[str, PodBuilder]]:
    return [], gangs


def volcano(gangs: dict[str, PodBuilder]) -> tuple[list, dict[str, PodBuilder]]:
    objects = [dialects.volcano_queue(f"q{index}") for index in range(QUEUES)]
    for index, name in enumerate(gangs):
        objects.append(dialects.volcano_group(name, GANG_SIZE, queue=f"q{index % QUEUES}", minResources={"cpu": 20}))
    grouped = {name: pod.annotation("scheduling.k8s.io/group-name", name) for name, pod in gangs.items()}
    return objects, {name: pod.scheduler("volcano") for name, pod in grouped.items()}


def kai(gangs: dict[str, PodBuilder]) -> tuple[list, dict[str, PodBuilder]]:
    objects = [dialects.kai_queue(f"q{index}") for index in range(QUEUES)]
    objects += [dialects.kai_group(name, GANG_SIZE, f"q{index % QUEUES}") for index, name in enumerate(gangs)]
    return objects, {
        name: pod.scheduler("kai-scheduler").annotation("pod-group-name", name) for name, pod in gangs.items()
    }


def yunikorn(gangs: dict[str, PodBuilder]) -> tuple[list, dict[str, PodBuilder]]:
    config = dialects.yunikorn_config(*(dialects.yunikorn_queue(f"q{index}") for index in range(QUEUES)))
    members = {}
    for index, (name, pod) in enumerate(gangs.items()):
        placement = {key: value for key, value in pod.build()["spec"].items() if key in ("nodeSelector", "tolerations")}
        group = {"name": "g", "minMember": GANG_SIZE, "minResource": requests_of(pod), **placement}
        labelled = pod.scheduler("yunikorn").label("applicationId", name).label("queue", f"q{index % QUEUES}")
        members[name] = dialects.in_task_group(labelled, "g", group)
    return [config], members


async def prepare(dialect, count: int, kube: Kube) -> None:
    for crd in printed("crds", "volcano", "kai"):
        await put(kube, crd)
        version, kind = f"{crd['spec']['group']}/{crd['spec']['versions'][0]['name']}", crd["spec"]["names"]["kind"]
        await eventually(lambda version=version, kind=kind: attempt(kube.request("GET", collection(version, kind))))
    await kube.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "yunikorn"}})
    objects, gangs = dialect({f"gang-{index:03}": pod for index, pod in enumerate(pods(count))})
    await kube.create(objects, (pod.named(name).replicas(GANG_SIZE) for name, pod in gangs.items()), at_once=32)


DIALECTS = {each.__name__: each for each in (plain, volcano, kai, yunikorn)}


async def race(node_count: int, count: int, rounds: int) -> dict[str, Figures]:
    results = Rounds(f"{count} gangs of {GANG_SIZE}")
    for _ in range(rounds):
        for name, dialect in DIALECTS.items():
            options = () if dialect is plain else ("--serve", name)

            def contestant(plane, kube, options=options):
                return moorage_running(plane, *options)

            async with staged(node_count, partial(prepare, dialect, count)) as copy:
                results.add(name, await drain(copy, contestant, count * GANG_SIZE))
    return results.medians()


@click.command()
@click.option("--nodes", "node_count", default=1000, show_default=True)
@click.option("--gangs", "count", default=250, show_default=True)
@click.option("--rounds", default=1, show_default=True, help="Figures are medians over the rounds.")
def main(node_count: int, count: int, rounds: int) -> None:
    rates = {name: figures[RATE] for name, figures in asyncio.run(race(node_count, count, rounds)).items()}
    for name, rate in rates.items():
        click.echo(f"{name:9} {rate / rates['plain']:.0%} of the rate of plain pods")
    click.echo(f"Target: at least {TARGET:.0%}")
    sys.exit(min(rates.values()) < TARGET * rates["plain"])


if __name__ == "__main__":
    main()
