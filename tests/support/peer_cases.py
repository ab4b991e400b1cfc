"""What the differential tests against Volcano, KAI and YuniKorn share: a case, and playing it on either side.

A case is some nodes and queues, and then steps. At each a gang arrives or ends, and the scheduler is left until it
is at rest. An evicted pod goes at once and does not come back. Each step gives an `Outcome`.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from moorage.adapters.testing.scenario import manifests
from tests.support.invariants import check_cache_is_disposable
from tests.support.kube import KubeError, collection, pod_path
from tests.support.scene import Scene


class Gang(NamedTuple):
    """It has `pods` pods, named `NAME-0` and so on, of which `minimum` must start together."""

    name: str
    queue: str
    minimum: int
    pods: int
    requests: dict
    priority: int = 0
    options: dict | None = None


class End(NamedTuple):
    """The gang of this name is deleted, whether it runs or waits."""

    name: str


@dataclass
class Case:
    """`objects` are the nodes, queues and so on. `write` gives a gang's objects in the peer's dialect, pods last."""

    seed: int
    objects: list
    steps: list
    write: Callable
    options: dict = field(default_factory=dict)

    @property
    def gangs(self):
        return {step.name: step for step in self.steps if isinstance(step, Gang)}


class Count(NamedTuple):
    running: int
    waiting: int
    evicted: int


class Outcome(dict):
    """The `Count` of each gang that has not ended. As text, `a:2/1/0 b:0/0/3`."""

    def __str__(self):
        return " ".join(f"{name}:{'/'.join(map(str, count))}" for name, count in self.items())

    @classmethod
    def parse(cls, text):
        parts = (each.split(":") for each in text.split())
        return cls({name: Count(*map(int, count.split("/"))) for name, count in parts})

    @classmethod
    def of(cls, gangs, nodes):
        """`nodes` has each pod that exists, by name, with its node if it has one."""
        seen = Counter((pod.rpartition("-")[0], bool(node)) for pod, node in nodes.items())
        counts = {gang: (seen[gang, True], seen[gang, False]) for gang in gangs}
        return cls({name: Count(*count, gangs[name].pods - sum(count)) for name, count in counts.items()})


def answer_line(seed, outcomes):
    return f"{seed}: {','.join(map(str, outcomes))}"


def read_answers(path):
    """Return each seed's outcomes, from a file of `answer_line`s."""
    lines = (line.split(": ", 1) for line in path.read_text().splitlines())
    return {int(seed): [Outcome.parse(each) for each in outcomes.split(",")] for seed, outcomes in lines}


def first_difference(ours, theirs):
    """Return the first step at which the two part, and our outcome there."""
    steps = enumerate(zip(ours, theirs, strict=True))
    return next(((step, mine) for step, (mine, other) in steps if mine != other), None)


def moorage_outcomes(case, *, policy=None, seconds=10, thorough=False):
    """Yield Moorage's outcome at each step. The clock moves on by `seconds` after each, and the planner runs again.

    If `thorough`, a planner with a cold cache must make each decision too.
    """
    scene, present = Scene(case.objects, policy=policy), {}
    for step in case.steps:
        if isinstance(step, Gang):
            present[step.name] = step
            scene.add(case.write(step))
        else:
            for each in reversed(list(manifests(case.write(present.pop(step.name))))):
                _remove(scene, each)
        _plan_to_rest(scene, thorough)
        scene.now += seconds
        _plan_to_rest(scene, thorough)
        pods = scene.state.pods.items()
        yield Outcome.of(present, {pod.name: pod.node or scene.state.assumed.get(key) for key, pod in pods})


def _remove(scene, manifest):
    group, metadata = manifest["apiVersion"].rpartition("/")[0], manifest["metadata"]
    kind = ".".join(filter(None, (manifest["kind"], group)))
    key = "/".join(filter(None, (metadata.get("namespace"), metadata["name"])))
    if found := (scene.state.pods if kind == "Pod" else scene.state.objects(kind)).get(key):
        scene.delete(found)


def _plan_to_rest(scene, thorough):
    while True:
        decision = scene.planner.decide(scene.state, scene.now)
        if thorough:
            check_cache_is_disposable(scene.state, scene.now, scene.policy, decision)
        if decision:
            scene.record(decision)
        elif scene.state.evicting:
            for key in list(scene.state.evicting):
                scene.delete(scene.state.pods[key])
        else:
            return


async def peer_outcomes(kube, case, cycle, *, prepare=None):
    """Return a real scheduler's outcome at each step, and leave the cluster as it was.

    `await cycle()` returns once the peer has seen what was written before the call and has acted on it.
    `await prepare()` is called once the case's objects are there.
    """
    present, outcomes = {}, []
    await kube.create(case.objects)
    try:
        if prepare:
            await prepare()
        await cycle()
        for step in case.steps:
            if isinstance(step, Gang):
                present[step.name] = step
                await kube.create(case.write(step))
            else:
                await delete(kube, case.write(present.pop(step.name)))
            outcomes.append(Outcome.of(present, await at_rest(kube, cycle)))
    finally:
        await delete(kube, [case.objects, [case.write(gang) for gang in present.values()]])
    return outcomes


async def delete(kube, objects):
    """Delete those that exist, last first."""
    for each in reversed(list(manifests(objects))):
        path = collection(each["apiVersion"], each["kind"], each["metadata"].get("namespace"))
        await _unless_gone(kube.request("DELETE", f"{path}/{each['metadata']['name']}", gracePeriodSeconds="0"))


async def at_rest(kube, cycle):
    """Play the kubelets until a `cycle` changes no pod. Return each pod's node, by name."""
    former = None
    while True:
        pods = await kube.items("Pod")
        chores = [chore for pod in pods if (chore := _as_kubelet(kube, pod))]
        await asyncio.gather(*map(_unless_gone, chores))
        present = {pod["metadata"]["name"]: pod["spec"].get("nodeName") for pod in pods}
        if present == former and not chores:
            return present
        former = present
        await cycle()


def _as_kubelet(kube, pod):
    path = pod_path(pod["metadata"]["name"], pod["metadata"]["namespace"])
    if "deletionTimestamp" in pod["metadata"]:
        return kube.request("DELETE", path, gracePeriodSeconds="0")
    if pod["spec"].get("nodeName") and pod["status"]["phase"] == "Pending":
        return kube.patch(f"{path}/status", {"status": {"phase": "Running"}})
    return None


async def _unless_gone(request):
    try:
        await request
    except KubeError as error:
        if ": 404 " not in str(error):
            raise
