"""Random queues and applications for YuniKorn, and what Moorage does with them.

An even seed tests the order of turns. Its applications queue up behind pods that fill the nodes. Those go, the last
application arrives, and then some pods end, one by one. An odd seed tests preemption, on one node. Its applications
arrive one by one, and what is still waiting at rest is deleted, so that only one asks at a time.

Each case has its own nodes and its own queue below the root, so that one YuniKorn can answer many at once.
"""

import random
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tests.support.dialects import (
    in_task_group,
    node,
    priority_class,
    task_group,
    yunikorn_config,
    yunikorn_pod,
    yunikorn_queue,
)
from tests.support.invariants import check_cache_is_disposable
from tests.support.scene import Scene

PRIORITIES = (0, 10, 20, 30)
PRIORITY_CLASSES = [priority_class(f"p{value}", value) for value in PRIORITIES]
DELAY_SECONDS = 1
ENDINGS = 4
_USERS = {"ann": "dev", "bob": "dev", "eve": "ops"}


@dataclass(eq=False)
class Branch:
    """A queue. Amounts are in cores, and zero is unset. `limits` has cores and applications, by kind and name."""

    name: str
    parent: "Branch | None" = None
    guaranteed: int = 0
    most: int = 0
    applications: int = 0
    properties: dict = field(default_factory=dict)
    limits: dict = field(default_factory=dict)
    children: list = field(default_factory=list)

    @cached_property
    def path(self):
        """Itself, and then the queues above it."""
        return [self, *(self.parent.path if self.parent else ())]

    def leaves(self):
        return [leaf for child in self.children for leaf in child.leaves()] or [self]

    def inherited(self, key):
        return next((each.properties[key] for each in self.path if key in each.properties), None)

    def written(self):
        limits = [
            {kind: [name], "maxresources": {"vcore": cores} if cores else {}, "maxapplications": applications}
            for (kind, name), (cores, applications) in self.limits.items()
        ]
        fields = {"maxapplications": self.applications, "limits": limits, "properties": dict(self.properties)}
        children = (each.written() for each in self.children)
        return yunikorn_queue(self.name, *children, guaranteed=self.guaranteed, most=self.most, **fields)


class Application(NamedTuple):
    """`gang` is whether all its `members` are in task groups. If `alone`, only the first of them ever comes."""

    queue: Branch
    members: int
    cpu: int
    gibibytes: int
    priority: int
    user: str
    gang: bool = False
    alone: bool = False
    spared: bool = False

    @property
    def group(self):
        return _USERS[self.user]


class Case(NamedTuple):
    seed: int
    top: Branch
    nodes: list
    gibibytes: int
    applications: list

    @property
    def preempts(self):
        return self.seed % 2 == 1

    def node_objects(self):
        return [
            node(f"c{self.seed}-{index}", cpu=cores, memory=f"{self.gibibytes}Gi").label("case", self.top.name)
            for index, cores in enumerate(self.nodes)
        ]

    def queue(self, *, shares_a_cluster=False):
        """Write its queues. Beside other cases, a `max` stands for the size of the cluster."""
        written = self.top.written()
        written["queues"].append(yunikorn_queue("filler"))
        if shares_a_cluster:
            written["resources"] = {
                "max": {"vcore": sum(self.nodes), "memory": f"{self.gibibytes * len(self.nodes)}Gi"}
            }
        return written

    def fillers(self):
        """Return pods that are bound already, and fill the nodes."""
        queue = f"root.{self.top.name}.filler"
        return [
            self._pod(f"filler-{index}", queue, cpu=cores).on(f"{self.top.name}-{index}")
            for index, cores in enumerate([] if self.preempts else self.nodes)
        ]

    def pods(self, index):
        """Return an application's pods, whose names are `cSEED-INDEX-MEMBER`."""
        each = self.applications[index]
        requests = {"cpu": str(each.cpu)} | ({"memory": f"{each.gibibytes}Gi"} if each.gibibytes else {})
        queue = ".".join(["root", *(above.name for above in reversed(each.queue.path))])
        placement = {"minResource": requests, "nodeSelector": {"case": self.top.name}}
        groups = [task_group("first", 1, **placement), task_group("rest", each.members - 1, **placement)]
        made = []
        for member in range(1 if each.alone else each.members):
            pod = self._pod(f"{index}-{member}", queue, each.user, [each.group], **requests)
            pod = pod.priority_class(f"p{each.priority}").priority(each.priority)
            pod = pod.annotation("yunikorn.apache.org/allow-preemption", "false") if each.spared else pod
            made.append(in_task_group(pod, "rest" if member else "first", *groups) if each.gang else pod)
        return made

    def _pod(self, name, queue, user="", groups=(), **requests):
        application = f"{self.top.name}-{name.partition('-')[0]}"
        pod = yunikorn_pod(f"{self.top.name}-{name}", queue, application, user, groups, **requests)
        return pod.node_selector("case", self.top.name)

    def next_to_end(self, running):
        """Return the oldest application that has a running pod and is no gang, or None."""
        return next((index for index, count in enumerate(running) if count and not self.applications[index].gang), None)


def case_of(seed):
    dice, preempts = random.Random(seed), seed % 2 == 1
    alike = dice.random() < (0.6 if preempts else 0.35)
    nodes = (
        [dice.randint(2, 5) for _ in range(dice.choice([2, 3]))] if alike and not preempts else [dice.randint(8, 12)]
    )
    policy = {"preemption.policy": "fence" if preempts else "disabled", "preemption.delay": f"{DELAY_SECONDS}s"}
    top = Branch(f"c{seed}", properties=policy)
    if not preempts and dice.random() < 0.2:
        top.properties["application.sort.priority"] = "disabled"
    _branch_out(top, sum(nodes), sum(nodes), dice, preempts)
    with_memory, with_gangs, with_priorities = (
        not alike and not preempts and dice.random() < 0.4,
        dice.random() < 0.35,
        dice.random() < 0.6,
    )
    applications = []
    for index in range(5 if preempts else 6):
        leaf, cpu = dice.choice(top.leaves()), 1 if alike else dice.choice([1, 1, 2, 3])
        members = dice.randint(2, 5)
        if preempts:
            members = dice.randint(4, 9) // cpu if index < 2 else dice.randint(1, 3)
        gang = (
            with_gangs and members > 1 and dice.random() < 0.4 and leaf.inherited("application.sort.policy") != "fair"
        )
        applications.append(
            Application(
                leaf,
                members,
                cpu,
                dice.randint(1, 4) if with_memory else 0,
                dice.choice(PRIORITIES[: 2 if preempts else 4]) if with_priorities else 0,
                dice.choice(list(_USERS)),
                gang,
                alone=gang and dice.random() < 0.3,
                spared=preempts and dice.random() < 0.15,
            )
        )
    return Case(seed, top, nodes, dice.randint(12, 20), applications)


def _branch_out(parent, ceiling, to_promise, dice, preempts):
    """Give a queue children that YuniKorn accepts: their limits are within `ceiling`, their guarantees `to_promise`."""
    for name in "abc"[: dice.choice([2, 2, 3]) if parent.parent is None else 2]:
        child = Branch(name, parent)
        parent.children.append(child)
        child.most = dice.randint(min(3, ceiling), ceiling) if dice.random() < 0.3 else 0
        room = min(to_promise, child.most or ceiling)
        if room and dice.random() < (0.8 if preempts else 0.6):
            child.guaranteed = dice.randint(min(2, room), min(6, room))
        if parent.applications or (not preempts and dice.random() < 0.2):
            child.applications = dice.randint(1, parent.applications or 2)
        _vary(child, dice, preempts)
        if parent.parent is None and dice.random() < 0.3:
            _branch_out(child, child.most or ceiling, child.guaranteed or room, dice, preempts)
        elif dice.random() < (0.1 if preempts else 0.3):
            who = dice.choice([("users", "ann"), ("users", "*"), ("groups", "dev")])
            child.limits[who] = dice.choice([(min(dice.randint(2, 4), child.most or ceiling), 0), (0, 1)])
        to_promise -= child.guaranteed or sum(each.guaranteed for each in child.children)


def _vary(queue, dice, preempts):
    chances = [
        (0.2, "priority.offset", str(dice.choice([-15, 5, 15]))),
        (0.1, "priority.policy", "fence"),
        (0.15 * preempts, "preemption.policy", dice.choice(["fence", "disabled"])),
        (0.3 * (not preempts), "application.sort.policy", "fair"),
        (0.15 * (not preempts), "application.sort.priority", "disabled"),
    ]
    queue.properties = {key: value for chance, key, value in chances if dice.random() < chance}


def outcome(running, held):
    """Write how many pods each application runs. `1+2` is one, with room held for two more."""
    return " ".join(f"{count}+{more}" if more else str(count) for count, more in zip(running, held, strict=True))


def counts(written):
    """Undo `outcome`."""
    pairs = [each.partition("+")[::2] for each in written.split()]
    return [int(count) for count, _ in pairs], [int(more or 0) for _, more in pairs]


class _Trial(Scene):
    """One case in Moorage. If `thorough`, a planner with a cold cache must make each decision too."""

    def __init__(self, case, thorough):
        super().__init__(case.node_objects(), yunikorn_config(case.queue(), placementrules=[{"name": "provided"}]))
        self._case, self._thorough = case, thorough

    def arrive(self, pods):
        self.now += 2
        self.add(pods[:1])
        self.now += 1
        self.add(pods[1:])

    def settle(self):
        """Plan to rest, and again after the delay of preemption. A victim goes at once."""
        for _ in range(1 + self._case.preempts):
            while decision := self.planner.decide(self.state, self.now):
                if self._thorough:
                    check_cache_is_disposable(self.state, self.now, self.policy, decision)
                self.record(decision)
                for key in list(self.state.evicting):
                    self.delete(self.pod(key))
            self.now += DELAY_SECONDS

    def of(self, name, *, bound):
        prefix, state = f"default/{self._case.top.name}-{name}-", self.state
        pods = (pod for key, pod in sorted(state.pods.items()) if key.startswith(prefix))
        return [pod for pod in pods if bool(pod.node or pod.key in state.assumed) == bound]

    def running(self):
        return [len(self.of(index, bound=True)) for index in range(len(self._case.applications))]

    def outcome(self):
        kept = [*self.state.assumed, *(place.pod for hold in self.state.holds.values() for place in hold.places)]
        prefixes = (f"default/{self._case.top.name}-{index}:" for index in range(len(self._case.applications)))
        return outcome(self.running(), [sum(key.startswith(prefix) for key in kept) for prefix in prefixes])


def moorage_outcomes(case, *, thorough=False):
    """Yield the outcome of each step."""
    trial, last = _Trial(case, thorough), len(case.applications) - 1
    trial.arrive(case.fillers())
    for index in range(last + 1):
        trial.arrive(case.pods(index))
        if index == last - 1 and not case.preempts:
            for pod in trial.of("filler", bound=True):
                trial.delete(pod)
        if case.preempts or index >= last - 1:
            trial.settle()
            yield trial.outcome()
        for pod in trial.of(index, bound=False) if case.preempts else ():
            trial.delete(pod)
    for _ in range(0 if case.preempts else ENDINGS):
        if (index := case.next_to_end(trial.running())) is not None:
            trial.delete(trial.of(index, bound=True)[-1])
            trial.settle()
        yield trial.outcome()
