"""Seeded random cases for Volcano: a conf, some queues, and gangs that arrive and end.

Volcano breaks ties by UID and by the order of Go's maps, so the cases have none that matter. No two gangs have one
priority. There is one node, unless nothing is evicted and all pods are alike. Where queues reclaim, only one that is
not reclaimable has several gangs at a time, since Volcano would pick among them at random.
"""

import random
from functools import partial
from typing import NamedTuple

from tests.support.dialects import node, priority_class, volcano_conf, volcano_group, volcano_pod, volcano_queue
from tests.support.peer_cases import Case, End, Gang

GPU = "nvidia.com/gpu"
LEAVES, PARENTS = ("q0", "q1", "q2", "q3"), ("p0", "p1")
STEPS = 8
PRIORITY_CLASSES = [priority_class(f"p{value}", value) for value in range(1, STEPS + 1)]


class Setup(NamedTuple):
    """What a case has before its first step.

    `tiers` is "chart" for the tiers of Volcano's chart, and otherwise there is one, in which gang is "sparing" or
    "unsparing" of minimums. `queues` has each one's spec. If `enqueues`, the groups have minResources.
    """

    sharing: str
    hierarchy: bool
    preempts: bool
    reclaims: bool
    tiers: str
    enqueues: bool
    nodes: int
    total: dict
    queues: dict


def case_of(seed):
    dice = random.Random(seed)
    sharing, hierarchy = (("proportion", False), ("capacity", False), ("capacity", True))[seed % 3]
    preempts, reclaims = seed % 4 in (1, 3), seed % 4 in (2, 3)
    nodes = 1 if preempts or reclaims else dice.choice([1, 1, 2, 3])
    total = {"cpu": dice.choice([6, 12] if nodes > 1 else [6, 8, 9, 12])}
    if nodes == 1 and dice.random() < 0.25:
        total[GPU] = dice.choice([4, 6])
    queues = _queues(dice, sharing, hierarchy, reclaims, total)
    tiers = dice.choice(["chart", "sparing", "unsparing"])
    setup = Setup(sharing, hierarchy, preempts, reclaims, tiers, dice.random() < 0.4, nodes, total, queues)
    objects = [nodes_of(setup), conf_of(setup), PRIORITY_CLASSES, queues_of(setup)]
    return Case(seed, objects, _steps(dice, setup), partial(_write, enqueues=setup.enqueues), {"setup": setup})


def _queues(dice, sharing, hierarchy, reclaims, total):
    """Make them as Volcano's admission allows: guarantee <= deserved <= capability, and children within parents."""
    queues = {name: {} for name in LEAVES[: dice.choice([3, 4] if reclaims else [1, 2, 2, 3])]}
    ranked = dice.random() < 0.25
    for name, spec in queues.items():
        deserved = {each: dice.randint(1, max(2, 3 * amount // 2 // len(queues))) for each, amount in total.items()}
        deserved = {each: min(amount, total[each]) for each, amount in deserved.items()}
        spec |= {"weight": dice.choice([1, 1, 2, 3])} if sharing == "proportion" else {"deserved": deserved}
        if dice.random() < 0.25:
            spec["guarantee"] = {"resource": {"cpu": min(deserved["cpu"], total["cpu"] // len(queues), 3)}}
        if dice.random() < 0.3:
            spec["capability"] = {"cpu": deserved["cpu"] + dice.randint(0, 3)}
        if ranked:
            spec["priority"] = dice.randint(0, 2)
        if reclaims and name == LEAVES[0]:
            spec["reclaimable"] = False
        if hierarchy and (parent := dice.choice([*PARENTS, PARENTS[0], None])):
            spec["parent"] = parent
    for name in PARENTS:
        if children := [spec for spec in queues.values() if spec.get("parent") == name]:
            queues[name] = _parent(dice, children, total)
    return queues


def _parent(dice, children, total):
    spec = {"deserved": {each: sum(child["deserved"][each] for child in children) for each in total}}
    if guaranteed := sum(child["guarantee"]["resource"]["cpu"] for child in children if "guarantee" in child):
        spec["guarantee"] = {"resource": {"cpu": guaranteed}}
    if dice.random() < 0.5:
        limits = [child["capability"]["cpu"] for child in children if "capability" in child]
        spec["capability"] = {"cpu": max([spec["deserved"]["cpu"] + dice.randint(0, 2), *limits])}
    return spec


def _steps(dice, setup):
    steps, present = [], {}
    for name, priority in zip("abcdefgh", dice.sample(range(1, STEPS + 1), STEPS), strict=True):
        busy = set(present.values()) - {LEAVES[0]} if setup.reclaims else set()
        if len(present) >= 3 and dice.random() < 0.35:
            steps.append(End(ended := dice.choice(list(present)[:2])))
            del present[ended]
            continue
        queue = dice.choice([each for each in LEAVES if each in setup.queues and each not in busy])
        pods = dice.choice([1, 2, 2, 3, 4, 6])
        minimum = dice.choice([min(pods, 4), min(pods, 4), 1, 1, min(pods, 2), 0])
        requests = {"cpu": 1 if setup.nodes > 1 else dice.choice([1, 1, 2])}
        if GPU in setup.total and dice.random() < 0.6:
            requests[GPU] = 1
        steps.append(Gang(name, queue, minimum, pods, requests, priority))
        present[name] = queue
    return steps


def nodes_of(setup):
    each = {name: amount // setup.nodes for name, amount in setup.total.items()}
    return [node(f"n{index}", memory="64Gi", **each) for index in range(setup.nodes)]


def queues_of(setup):
    return [volcano_queue(name, **spec) for name, spec in setup.queues.items()]


def conf_of(setup):
    actions = ["enqueue", "allocate", *["preempt"] * setup.preempts, *["reclaim"] * setup.reclaims, "backfill"]
    sharing = {"name": setup.sharing, "enableHierarchy": setup.hierarchy}
    drf = {"name": "drf", "enablePreemptable": False}
    if setup.tiers == "chart":
        first = ["priority", {"name": "gang", "enablePreemptable": False}, "conformance"]
        return volcano_conf(
            ", ".join(actions), first, ["overcommit", drf, "predicates", sharing, "nodeorder", "binpack"]
        )
    spares = setup.tiers == "sparing"
    gang = {"name": "gang", "enablePreemptable": spares, "enableReclaimable": spares}
    return volcano_conf(", ".join(actions), ["priority", gang, "conformance", drf, "predicates", sharing, "nodeorder"])


def _write(gang, enqueues):
    spec = {"queue": gang.queue, "priorityClassName": f"p{gang.priority}"}
    if enqueues and gang.minimum:
        spec["minResources"] = {name: amount * gang.minimum for name, amount in gang.requests.items()}
    pods = volcano_pod(gang.name, gang.name, **gang.requests).replicas(gang.pods)
    return [volcano_group(gang.name, gang.minimum, **spec), *pods]
