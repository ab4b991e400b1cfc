"""Draws a full GPU cluster with a backlog, and spells it in native, Kueue's, KAI's or Volcano's objects."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import NamedTuple

from moorage.adapters.testing import JobBuilder, NodeBuilder, QueueBuilder
from tests.support import dialects, kueue
from tests.support.shorthand import by, reservation

GPU, RACK = "nvidia.com/gpu", "example.com/rack"
GPUS_PER_NODE = NODES_PER_RACK = 8
PRIORITIES = {"low": 10, "normal": 50, "high": 90}
SIZES = [1, 2, 4, 8, 16, 32, 64]
MEDIAN_SECONDS, OFFERED = 1800, 1.2
DIALECTS = ("native", "kueue", "kueue-fair", "kai", "volcano")
DAY = 86_400
_DEPARTMENTS_RULES = {
    "order": "FairByUser",
    "perUser": {"limit": {GPU: 64}, "maxRunning": 8},
    "timeLimit": {"default": "1d", "max": "3d"},
}


class Team(NamedTuple):
    name: str
    department: str
    guarantee: int
    appetite: float


class Job(NamedTuple):
    """`gpus` is for all its pods together."""

    name: str
    team: str
    arrival: float
    gpus: int
    cpu_per_gpu: int
    runtime: int
    limit: int | None
    priority: str
    in_one_rack: bool

    @property
    def pods(self) -> int:
        return math.ceil(self.gpus / GPUS_PER_NODE)


@dataclass(frozen=True)
class Load:
    """Enough jobs to fill the nodes come at once, with `backlog` more. For `hours`, more come than can be run.

    `growth` multiplies the nodes and the guarantees, and leaves the jobs as they are. With `users`, who own the jobs,
    native queues have every rule for tenants: turns and limits for users, time limits, budgets and reservations.
    `kueue-fair` has Kueue's objects, and its fair sharing.
    """

    nodes: int = 32
    queues: int = 8
    backlog: int = 100
    hours: float = 6
    seed: int = 1
    dialect: str = "native"
    growth: int = 1
    users: int = 0

    @property
    def spelling(self) -> str:
        return self.dialect.removesuffix("-fair")

    @property
    def config(self) -> dict:
        return kueue.kueue_settings(fairSharing={}) if self.dialect == "kueue-fair" else {}

    @cached_property
    def teams(self) -> list[Team]:
        """Their guarantees add up to four fifths of the GPUs, and say little of how much each submits."""
        dice = random.Random(f"teams {self.seed}")
        parts = dice.choices([1, 2, 4], [2, 1, 1], k=self.queues)
        unit = 0.8 * self.nodes * self.growth * GPUS_PER_NODE / sum(parts)
        return [
            Team(f"team{at}", f"department{at // 4}", int(part * unit), part * dice.choice([0.3, 1, 1, 3]))
            for at, part in enumerate(parts)
        ]

    @cached_property
    def jobs(self) -> list[Job]:
        dice, numbers, capacity = random.Random(f"jobs {self.seed}"), count(), self.nodes * GPUS_PER_NODE
        # Each size brings as much work as any other.
        odds = [1 / size for size in SIZES]
        mean_work = len(SIZES) / sum(odds) * MEDIAN_SECONDS * math.sqrt(math.e)

        appetites = [team.appetite for team in self.teams]

        def draw(arrival: float) -> Job:
            (gpus,), (team,) = dice.choices(SIZES, odds), dice.choices(self.teams, appetites)
            runtime = math.ceil(MEDIAN_SECONDS * min(dice.lognormvariate(0, 1), 48))
            limit = math.ceil(runtime * dice.uniform(1.1, 3)) if dice.random() < 0.85 else None
            (priority,), cpu = dice.choices(list(PRIORITIES), [3, 6, 1]), dice.choice([4, 8, 12])
            in_one_rack = gpus > GPUS_PER_NODE and dice.random() < 0.3
            name = f"j{next(numbers)}"
            return Job(name, team.name, round(arrival, 1), gpus, cpu, runtime, limit, priority, in_one_rack)

        jobs, asked, time = [], 0, 0.0
        while asked < capacity:
            jobs.append(draw(0))
            asked += jobs[-1].gpus
        jobs += (draw(0) for _ in range(self.backlog))
        while (time := time + dice.expovariate(OFFERED * capacity / mean_work)) < self.hours * 3600:
            jobs.append(draw(time))
        return jobs

    def cluster(self) -> Iterator:
        for at in range(self.nodes * self.growth):
            node = NodeBuilder(f"n{at:04}").label(RACK, f"rack{at // NODES_PER_RACK}").label("pool", "gpu")
            yield node.allocatable(cpu=128, memory="1Ti", gpus=GPUS_PER_NODE)
        yield from (dialects.priority_class(name, value) for name, value in PRIORITIES.items())
        departments: dict[str, int] = {}
        for team in self.teams:
            departments[team.department] = departments.get(team.department, 0) + team.guarantee
        queues = [(name, "", gpus) for name, gpus in departments.items()]
        queues += ((team.name, team.department, team.guarantee) for team in self.teams)
        yield from getattr(self, f"_{self.spelling}_queues")(queues)

    def manifests(self, job: Job) -> Iterator:
        gpus = job.gpus // job.pods
        made = JobBuilder(job.name).parallelism(job.pods).completions(job.pods).scheduler().priority_class(job.priority)
        made = made.requests(cpu=gpus * job.cpu_per_gpu, memory=f"{gpus * 64}Gi", gpus=gpus)
        made = made.arrives(job.arrival).runs_for(job.runtime)
        made = made.time_limit(job.limit) if job.limit else made
        made = by(self._user_of(job), made) if self.users else made
        if self.spelling == "kueue":
            made = made.queue(job.team)
            yield made.pod_annotation(f"{kueue.K}podset-required-topology", RACK) if job.in_one_rack else made
            return
        made = made.suspend(False)
        made = made.annotation("moorage.dev/topology-required", RACK) if job.in_one_rack else made
        if self.dialect == "volcano":
            group = dialects.volcano_group(job.name, job.pods, queue=job.team, priorityClassName=job.priority)
            yield group.arrives(job.arrival)
            yield made.scheduler("volcano").pod_annotation("scheduling.k8s.io/group-name", job.name)
            return
        made = made.gang() if job.pods > 1 else made
        if self.dialect == "kai":
            yield made.scheduler("kai-scheduler").label("kai.scheduler/queue", job.team)
        else:
            yield made.moorage_queue(job.team)

    def everything(self) -> list:
        return [*self.cluster(), *(each for job in self.jobs for each in self.manifests(job))]

    def _native_queues(self, queues) -> Iterator:
        for name, parent, gpus in queues:
            queue = QueueBuilder(name).guarantee(gpus=gpus).spec(parent=parent)
            if self.users:
                queue = queue.spec(budget={"period": "Week", "hours": {GPU: 2 * gpus * 7 * 24}})
            yield queue.spec(**_DEPARTMENTS_RULES) if self.users and not parent else queue
        if self.users:
            yield reservation("maintenance", 2 * DAY, 2 * DAY + 7200, {RACK: "rack0"})
            yield reservation("deadline", DAY + 43_200, 2 * DAY, {RACK: "rack1"}, ["team0"])

    def _user_of(self, job: Job) -> str:
        return f"{job.team}-{random.Random(job.name).randrange(max(self.users // self.queues, 1))}"

    def _kai_queues(self, queues) -> Iterator:
        return (dialects.kai_queue(name, gpus, parentQueue=parent) for name, parent, gpus in queues)

    def _volcano_queues(self, queues) -> Iterator:
        first = ["priority", {"name": "gang", "enablePreemptable": False, "enableReclaimable": False}, "conformance"]
        second = ["predicates", {"name": "capacity", "enableHierarchy": True}, "nodeorder", "binpack"]
        yield dialects.volcano_conf("enqueue, allocate, preempt, reclaim, backfill", first, second)
        for name, parent, gpus in queues:
            yield dialects.volcano_queue(name, parent=parent or "root", deserved=_beside(gpus), reclaimable=True)

    def _kueue_queues(self, queues) -> Iterator:
        def quota(gpus: int) -> list[dict]:
            resources = [{"name": name, "nominalQuota": amount} for name, amount in _beside(gpus).items()]
            return [{"coveredResources": list(_beside(gpus)), "flavors": [{"name": "gpu", "resources": resources}]}]

        levels = [{"nodeLabel": label} for label in (RACK, "kubernetes.io/hostname")]
        yield kueue.thing(kueue.VERSION, "Topology", "racks", spec={"levels": levels})
        yield kueue.flavor("gpu", nodeLabels={"pool": "gpu"}, topologyName="racks")
        unowned = self.nodes * self.growth * GPUS_PER_NODE - sum(team.guarantee for team in self.teams)
        yield kueue.cohort("all", resourceGroups=quota(unowned))
        preemption = {"reclaimWithinCohort": "Any", "withinClusterQueue": "LowerPriority"}
        for name, parent, gpus in queues:
            if parent:
                yield from kueue.queue(name, groups=quota(gpus), cohort=parent, preemption=preemption)
            else:
                yield kueue.cohort(name, parentName="all")


def _beside(gpus: int) -> dict[str, int | str]:
    """Return so many GPUs, with their part of the nodes' CPU and memory."""
    return {GPU: gpus, "cpu": gpus * 16, "memory": f"{gpus * 128}Gi"}
