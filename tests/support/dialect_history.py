"""Random days on a cluster that serves every dialect, with each decision held against a planner that has no cache."""

import random
from collections import Counter

from moorage.adapters.simulator.arrivals import to_arrivals
from moorage.adapters.testing import PodBuilder, QueueBuilder, TFJobBuilder
from moorage.adapters.testing.scenario import manifests
from moorage.core.api import Evict, Staged
from moorage.core.fold.snapshot import Snapshot, audit
from moorage.core.planning.planner import Planner
from moorage.core.simulation.manifest import manifests_of
from moorage.core.simulation.simulation import Simulation
from tests.support import dialects as d
from tests.support import kueue
from tests.support.scene import default_policy

MOST_DECISIONS = 3000


class CheckedPlanner(Planner):
    def __init__(self, policy):
        super().__init__(policy)
        self.seen = Counter()

    def decide(self, state, now):
        decision = super().decide(state, now)
        assert decision == Planner(self._policy).decide(state, now), f"a warm cache decides otherwise at {now}"
        self.seen[kind_of(decision)] += 1
        assert self.seen.total() < MOST_DECISIONS, "it does not settle"
        if decision is None:
            check(state, self._policy)
        elif isinstance(decision, Evict) and decision.hold:
            check_eviction(state, decision)
        return decision


def kind_of(decision):
    if isinstance(decision, Staged):
        return decision.step.value
    return decision.ground.value if isinstance(decision, Evict) else type(decision).__name__


def check(state, policy):
    assert audit(state, policy) == []
    assert dict(Snapshot.of(state).restore(policy).members.items()) == dict(state.members.items())
    for name, node in state.nodes.items():
        for resource, amount in (load.requested if (load := state.loads.get(name)) else {}).items():
            assert amount <= node.allocatable.get(resource, 0), f"{name} is oversold"


def check_eviction(state, evict):
    def tree(queue):
        return queue.partition("/")[0] if queue.startswith(("volcano/", "kai/", "yunikorn/")) else ""

    own = tree(state.workloads[evict.workload].workload().queue)
    assert {tree(state.members[victim.pod].membership.queue) for victim in evict.victims} == {own}, (
        "it evicts in another tree"
    )


def live(seed):
    rng, policy = random.Random(seed), default_policy()
    served = rng.sample([volcano, kai, yunikorn, others], rng.choice([1, 1, 2, 4]))
    objects = [d.node(f"n{at}", cpu=4, gpus=4).arrives(rng.choice([0, 0, 0, 50])) for at in range(rng.randint(1, 3))]
    objects += [d.priority_class("high", 9), *(each(rng, rng.randint(10, 16) // len(served)) for each in served)]
    simulation = Simulation(to_arrivals(manifests_of(manifests(objects), "day"), policy, lambda note: None), policy)
    planner = simulation._planner = CheckedPlanner(policy)
    simulation.run()
    return planner.seen


def timed(rng, pod, at):
    pod = pod.arrives(at).grace(rng.choice([0, 5])).owner(d.OWNER)
    return pod.runs_for(rng.choice([20, 90, 700])) if rng.random() < 0.8 else pod


def volcano(rng, count):
    for at in (0, 100):
        actions = rng.choice(["enqueue, allocate", "enqueue, allocate, preempt, reclaim", "allocate, reclaim"])
        gang = {"name": "gang", "enablePreemptable": rng.random() < 0.3}
        sla = {"name": "sla", "arguments": {"sla-waiting-time": "1m"} if rng.random() < 0.3 else {}}
        yield d.volcano_conf(
            actions, ["priority", gang], ["overcommit", "drf", rng.choice(["proportion", "capacity"]), sla]
        ).arrives(at)
    for name in "ab":
        quotas = {"deserved": {"cpu": rng.randint(0, 4)}, "guarantee": {"resource": {"cpu": rng.randint(0, 1)}}}
        yield d.volcano_queue(name, weight=rng.randint(1, 2), capability={"cpu": rng.choice([0, 5])}, **quotas)
    for index in range(count):
        name, size, at = f"v{index}", rng.randint(1, 3), rng.randrange(120)
        spec = {"queue": rng.choice(["a", "b", ""]), "priorityClassName": rng.choice(["", "high"])}
        yield d.volcano_group(name, size, minResources={"cpu": size} if rng.random() < 0.7 else {}, **spec).arrives(at)
        yield timed(rng, d.volcano_pod(name, name), at + rng.choice([0, 9])).replicas(size + rng.randint(0, 1))


def kai(rng, count):
    yield d.kai_queue("top", rng.randint(0, 6))
    for name in "abc":
        spec = {"parentQueue": rng.choice(["", "top"]), "reclaimMinRuntime": rng.choice(["0s", "30s"])}
        yield d.kai_queue(name, rng.randint(0, 3), rng.choice([-1, 5]), rng.randint(0, 2), **spec)
    for index in range(count):
        name, queue, size, at = f"k{index}", rng.choice("abc"), rng.randint(1, 3), rng.randrange(120)
        priority = rng.choice(["train", "train", "build-preemptible", "build"])
        if rng.random() < 0.3:
            job = TFJobBuilder(name).replicas("Worker", size).requests(gpus=1).suspend(False).runs_for(90).arrives(at)
            yield job.label("kai.scheduler/queue", queue).label("priorityClassName", priority)
        else:
            yield d.kai_group(name, size, queue, priorityClassName=priority).arrives(at)
            yield timed(rng, d.kai_pod(name, gpus=rng.randint(1, 2), group=name), at).replicas(size)


def yunikorn(rng, count):
    for at in (0, 100):
        leaves = [
            d.yunikorn_queue(name, guaranteed=rng.randint(0, 2), most=rng.choice([0, 4]), properties=properties(rng))
            for name in "ab"
        ]
        rules = [
            {"name": "provided"},
            {"name": "user", "create": True, "parent": {"name": "fixed", "value": "made", "create": True}},
        ]
        limits = [{"users": ["*"], "maxresources": {"vcore": 5}, "maxapplications": 2}] * rng.randint(0, 1)
        yield d.yunikorn_config(*leaves, placementrules=rules, limits=limits).arrives(at)
    for index in range(count):
        name, size, at = f"y{index}", rng.randint(1, 3), rng.randrange(120)
        pod = d.yunikorn_pod(name, rng.choice(["a", "b", ""]), user=rng.choice(["ann", "bob"])).priority(
            rng.randint(0, 1)
        )
        if rng.random() < 0.5:
            parameters = f"placeholderTimeoutInSeconds=40 gangSchedulingStyle={rng.choice(['Hard', 'Soft'])}"
            pod = d.in_task_group(pod, "g", d.task_group("g", size + rng.randint(0, 1)), parameters=parameters)
        yield [timed(rng, each, at + number * rng.choice([0, 9])) for number, each in enumerate(pod.replicas(size))]


def properties(rng):
    choices = {"priority.offset": rng.randint(-1, 1), "application.sort.policy": "fair", "preemption.policy": "fence"}
    return {name: value for name, value in choices.items() if rng.random() < 0.2}


def others(rng, count):
    yield [QueueBuilder("q").guarantee(cpu=2), kueue.flavor(), kueue.queue("q", 4)]
    for index in range(count):
        at = rng.randrange(120)
        if rng.random() < 0.5:
            yield kueue.job(f"j{index}", rng.randint(1, 4), at=at).runs_for(90)
        else:
            yield timed(rng, PodBuilder(f"p{index}").queue(rng.choice(["q", ""])).requests(cpu=rng.randint(1, 3)), at)
