"""For each scheduler: its objects for some groups of pods, and how to run it at its best."""

import os
from collections.abc import Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

from benchmarks.speed.clusters import SCHEDULER_NAME
from moorage.adapters.testing import PodBuilder, QueueBuilder
from tests.support import dialects, real_kai, real_volcano, real_yunikorn
from tests.support.kube import Kube, collection, eventually
from tests.support.webhook import attempt, printed, put

QUEUES = [f"q{index}" for index in range(10)]
# Between two cycles of a scheduler that has them. Their default of a second would only add to their times.
PAUSE = "10ms"
BINDS_AT_ONCE = 64


class Group(NamedTuple):
    """Pods that are alike, of which `minimum` must start together."""

    name: str
    queue: str
    pod: PodBuilder
    minimum: int


class System(NamedTuple):
    """A scheduler that Moorage is raced against.

    Attributes:
        variable: Names the folder of its programs. Without that, Moorage runs alone on its objects.
        install: Creates its CRDs and its queues.
        group: Returns a group's objects, and its pod as a member.
        running: Given a control plane, runs it and yields its processes.
    """

    name: str
    variable: str
    install: Callable
    group: Callable[[Group], tuple[list, PodBuilder]]
    running: Callable

    @property
    def is_given(self) -> bool:
        return not self.variable or bool(os.environ.get(self.variable))

    @property
    def moorage_options(self) -> list[str]:
        return ["--serve", self.name] if self.variable else []


async def _install_own_crds(kube: Kube, *names: str) -> None:
    for crd in printed("crds", *names):
        await put(kube, crd)
        version, kind = f"{crd['spec']['group']}/{crd['spec']['versions'][0]['name']}", crd["spec"]["names"]["kind"]
        await eventually(lambda version=version, kind=kind: attempt(kube.request("GET", collection(version, kind))))


async def _install_native(kube: Kube) -> None:
    await _install_own_crds(kube)
    await kube.create(map(QueueBuilder, QUEUES))


def _native_group(group: Group) -> tuple[list, PodBuilder]:
    """kube-scheduler knows neither label, and so has less to do."""
    pod = group.pod.scheduler(SCHEDULER_NAME).queue(group.queue)
    return [], pod.gang(group.name, group.minimum) if group.minimum > 1 else pod


@asynccontextmanager
async def _kube_scheduler(plane):
    with plane.kube_scheduler(SCHEDULER_NAME) as process:
        yield [process]


async def _install_volcano(kube: Kube) -> None:
    await (real_volcano.install_volcano(kube) if os.environ.get("VOLCANO") else _install_own_crds(kube, "volcano"))
    await kube.create(map(dialects.volcano_queue, QUEUES))
    await real_volcano.open_queues(kube)


def _volcano_group(group: Group) -> tuple[list, PodBuilder]:
    pod = group.pod.scheduler("volcano").annotation("scheduling.k8s.io/group-name", group.name)
    return [dialects.volcano_group(group.name, group.minimum, queue=group.queue)], pod


@asynccontextmanager
async def _volcano(plane):
    async with real_volcano.volcano_running(plane, period=PAUSE, install=False, wait=False) as volcano:
        yield volcano.processes


async def _install_kai(kube: Kube) -> None:
    await (real_kai.install_kai(kube) if os.environ.get("KAI") else _install_own_crds(kube, "kai"))
    await kube.create(map(dialects.kai_queue, QUEUES))


def _kai_group(group: Group) -> tuple[list, PodBuilder]:
    pod = group.pod.scheduler("kai-scheduler").annotation("pod-group-name", group.name)
    return [dialects.kai_group(group.name, group.minimum, group.queue)], pod


@asynccontextmanager
async def _kai(plane):
    with (
        real_kai.scheduler_running(plane, period=PAUSE, unlimited=True) as scheduler,
        real_kai.binder_running(plane, f"--max-concurrent-reconciles={BINDS_AT_ONCE}", unlimited=True) as binder,
    ):
        yield [scheduler, binder]


async def _install_yunikorn(kube: Kube) -> None:
    await real_yunikorn.install_yunikorn(kube, interval=PAUSE)
    await kube.create(dialects.yunikorn_config(*map(dialects.yunikorn_queue, QUEUES)))


def _yunikorn_group(group: Group) -> tuple[list, PodBuilder]:
    pod = group.pod.scheduler("yunikorn").label("applicationId", group.name).label("queue", f"root.{group.queue}")
    if group.minimum == 1:
        return [], pod
    spec = pod.build()["spec"]
    task_group = {
        "name": "g",
        "minMember": group.minimum,
        "minResource": spec["containers"][0]["resources"]["requests"],
    }
    task_group |= {key: value for key, value in spec.items() if key in ("nodeSelector", "tolerations")}
    return [], dialects.in_task_group(pod, "g", task_group)


@asynccontextmanager
async def _yunikorn(plane):
    with real_yunikorn.scheduler_running(plane) as process:
        yield [process]


SYSTEMS = {
    each.name: each
    for each in (
        System("kube-scheduler", "", _install_native, _native_group, _kube_scheduler),
        System("volcano", "VOLCANO", _install_volcano, _volcano_group, _volcano),
        System("kai", "KAI", _install_kai, _kai_group, _kai),
        System("yunikorn", "YUNIKORN", _install_yunikorn, _yunikorn_group, _yunikorn),
    )
}
