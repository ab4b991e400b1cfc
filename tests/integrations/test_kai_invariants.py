"""The invariants, over random days of groups that need only some of their subgroups, in node pools, with past usage."""

import random
from collections import Counter

from moorage.adapters.testing.scenario import manifests, policy_with
from moorage.core.api import Bind
from tests.support import dialect_history as history
from tests.support import dialects as d

POLICY = policy_with({"plugins": {"kai": {"settings": {"usageHalfLife": "5m"}}}})


class WholeSubgroups(history.CheckedPlanner):
    """No decision starts less than a subgroup's minimum, which is 2."""

    def decide(self, state, now):
        if isinstance(decision := super().decide(state, now), Bind):
            begun = {each.pod.key for each in state.members.values() if each.pod.node and not each.pod.terminating}
            begun |= (bound := {each.pod for each in decision.bindings})
            subgroups = Counter(pod.rpartition("-")[0] for pod in begun)
            assert all(subgroups[pod.rpartition("-")[0]] >= 2 for pod in bound), decision
        return decision


def day(rng):
    pools = {"a": "", "b": "", "c": rng.choice(["", "blue"]), "d": "blue"}

    def inside(each, pool):
        return each.label("kai.scheduler/node-pool", pool) if pool else each

    yield [inside(d.node(f"n{at}", gpus=rng.choice([3, 6])), pool) for at, pool in enumerate(("", "", "blue"))]
    yield [inside(d.kai_queue(name, rng.randint(0, 4), weight=rng.randint(0, 2)), pools[name]) for name in pools]
    for name in "uvwxy":
        queue, at = rng.choice("aabbcd"), rng.randrange(120)
        subgroups = [{"name": each, "minMember": 2} for each in "pqr"]
        spec = {"minSubGroup": rng.randint(0, 2), "priorityClassName": rng.choice(["train", "build-preemptible"])}
        yield inside(d.kai_group(name, queue=queue, subGroups=subgroups, **spec), pools[queue]).arrives(at)
        for each in "pqr":
            pod = d.kai_pod(f"{name}{each}", group=name).label("kai.scheduler/subgroup-name", each).owner(d.OWNER)
            yield pod.arrives(at + rng.choice([0, 0, 30])).runs_for(rng.choice([60, 900])).replicas(rng.randint(1, 3))


def live(seed):
    objects = history.manifests_of(manifests(list(day(random.Random(seed)))), "day")
    simulation = history.Simulation(history.to_arrivals(objects, POLICY, lambda note: None), POLICY)
    planner = simulation._planner = WholeSubgroups(POLICY)
    simulation.run()
    return planner.seen


def test_every_day_settles_with_whole_subgroups_and_a_cold_cache_decides_as_a_warm_one():
    assert sum(map(live, range(2)), Counter())["Preempted"]
