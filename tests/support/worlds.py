"""Random busy clusters of every dialect, as plain facts from which their manifests can be made again after a change."""

import random
from dataclasses import dataclass, field, replace

from moorage.adapters.testing import JobBuilder, NodeBuilder, PodBuilder, QueueBuilder, TFJobBuilder
from tests.support import dialects as d
from tests.support import kueue

# By then all has arrived, and some of it has starved.
ASKED_AT = 800.0
CLASSES = {"": 0, "high": 10, "top": 20}
KINDS = {"pod": "pod", "gang": "gang", "job": "job", "tfjob": "tfjob", "kueue": "job", "volcano": "pod", "kai": "pod"}


@dataclass(frozen=True)
class Work:
    name: str
    style: str
    queue: str
    at: float
    pods: int
    gpus: int
    cpu: str
    limit: float | None
    priority_class: str = ""
    zone: str = ""
    tolerates: bool = False
    scheduler: str = ""
    gang_size: int = 0
    # By default its time limit.
    runtime: float | None = None

    @property
    def kind(self):
        return KINDS[self.style]

    def manifests(self):
        made = self._job() if self.style in ("job", "tfjob", "kueue") else self._pod()
        made = made.arrives(self.at).grace(30)
        made = made.scheduler(self.scheduler) if self.scheduler else made
        made = made.time_limit(self.limit) if self.limit else made
        made = made.runs_for(runtime) if (runtime := self.runtime or self.limit) else made
        made = made.priority_class(self.priority_class) if self.priority_class else made
        made = made.node_selector("zone", self.zone) if self.zone else made
        return made.replicas(self.pods) if self.style == "gang" else [made]

    def _pod(self):
        pod = PodBuilder(self.name).requests(cpu=self.cpu, gpus=self.gpus).owner(d.OWNER)
        pod = pod.tolerates("special") if self.tolerates else pod
        if self.style == "volcano":
            return pod.scheduler("volcano").annotation("scheduling.volcano.sh/queue-name", self.queue)
        if self.style == "kai":
            return pod.scheduler("kai-scheduler").label("kai.scheduler/queue", self.queue)
        pod = pod.queue(self.queue)
        return pod.gang(self.name, self.gang_size or self.pods) if self.style == "gang" else pod

    def _job(self):
        if self.style == "tfjob":
            job = TFJobBuilder(self.name).replicas("Worker", self.pods)
        else:
            job = JobBuilder(self.name).parallelism(self.pods).completions(self.pods)
        job = job.requests(cpu=self.cpu, gpus=self.gpus)
        job = (
            job.template({"spec": {"tolerations": [{"key": "special", "operator": "Exists"}]}})
            if self.tolerates
            else job
        )
        if self.style == "kueue":
            return job.queue(self.queue)
        job = job.suspend(False).scheduler().moorage_queue(self.queue)
        return job.gang() if self.style == "job" else job


@dataclass(frozen=True)
class Machine:
    name: str
    gpus: int
    zone: str
    tainted: bool
    cordoned: bool

    def manifest(self):
        node = NodeBuilder(self.name).allocatable(cpu=8, gpus=self.gpus).label("zone", self.zone)
        node = node.taint("special") if self.tainted else node
        return node.cordoned() if self.cordoned else node


@dataclass(frozen=True)
class Quota:
    # As Moorage names it.
    name: str
    guarantee: int
    limit: int
    most_running: int = 0

    def manifests(self):
        system, _, name = self.name.rpartition("/")
        if system == "kueue":
            quotas = [{"name": "cpu", "nominalQuota": 100}, {"name": GPU, "nominalQuota": self.guarantee}]
            group = {"coveredResources": ["cpu", GPU], "flavors": [{"name": "any", "resources": quotas}]}
            preemption = {"withinClusterQueue": "LowerPriority", "reclaimWithinCohort": "Any"}
            return kueue.queue(name, groups=[group], cohort="all", preemption=preemption)
        if system == "volcano":
            return [d.volcano_queue(name, capability={GPU: self.limit})]
        if system == "kai":
            return [d.kai_queue(name, self.guarantee, self.limit)]
        queue = QueueBuilder(name).guarantee(gpus=self.guarantee).limit(gpus=self.limit)
        return [queue.spec(maxRunning=self.most_running) if self.most_running else queue]


GPU = "nvidia.com/gpu"


@dataclass
class World:
    machines: dict = field(default_factory=dict)
    quotas: dict = field(default_factory=dict)
    works: dict = field(default_factory=dict)

    @classmethod
    def random(cls, seed, *, endless=0.0, slips=0.0):
        """`endless` is the part of the work that has no time limit, and `slips` the part that has a misspelling."""
        rng, world = random.Random(seed), cls()
        for name in (f"n{at}" for at in range(rng.randint(2, 4))):
            odd = name != "n0" and rng.random() < 0.4
            tainted = rng.random() < 0.5
            world.machines[name] = Machine(name, 4, rng.choice("ab"), odd and tainted, odd and not tainted)
        styles = rng.choice([["pod", "gang", "job", "tfjob"], ["kueue"], ["pod", "gang", "kueue", "volcano", "kai"]])
        for prefix in {"kueue": "kueue/", "volcano": "volcano/", "kai": "kai/", "pod": ""}.items():
            for name in ("red", "blue") if prefix[0] in styles else ():
                guarantee, most = rng.randint(1, 4), rng.choice([0, 0, 0, 2])
                world.quotas[prefix[1] + name] = Quota(prefix[1] + name, guarantee, rng.choice([4, 6, 99]), most)
        for at in range(rng.randint(6, 10)):
            work = random_work(rng, f"w{at}", rng.choice(styles), rng.choice([0, 0, 100, 500]) + at, endless)
            if work.style == "pod" and rng.random() < slips:
                work = replace(work, **rng.choice([{"queue": work.queue + "d"}, {"scheduler": "morage"}]))
            world.works[work.name] = work
        return world

    def manifests(self):
        return [
            background(),
            [each.manifest() for each in self.machines.values()],
            [each.manifests() for each in (*self.quotas.values(), *self.works.values())],
        ]


def random_work(rng, name, style, at, endless=0.0):
    return Work(
        name=name,
        style=style,
        queue=rng.choice(["red", "blue"]),
        at=at,
        pods=1 if KINDS[style] == "pod" else rng.randint(1, 3),
        gpus=rng.choice([1, 2, 2, 4]),
        cpu=str(rng.choice([1, 2, 5])),
        limit=None if rng.random() < endless else rng.randrange(1200, 6000, 7),
        priority_class=rng.choice(["", "", "", "high"]),
        zone=rng.choice(["", "", "", "a"]),
    )


def background():
    return [kueue.flavor(), *(d.priority_class(name, value) for name, value in CLASSES.items() if name)]
