"""Random queues and gangs for KAI, and what a real KAI does with them.

`KAI=FOLDER KAI_SOURCE=FOLDER python -m tests.support.kai_cases SEED...` prints the lines of
tests/integrations/kai_answers.txt for these seeds.

No tie decides a case: there is one node, each gang has a priority of its own, and the queues differ in age.
"""

import asyncio
import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from moorage.adapters.testing.scenario import manifests
from tests.support.control_plane import SERVICE_ACCOUNT, ControlPlane
from tests.support.dialects import kai_group, kai_pod, kai_queue, node, priority_class
from tests.support.kube import administering, collection, condition, eventually
from tests.support.kueue import thing
from tests.support.peer_cases import Case, End, Gang, Outcome, answer_line, delete
from tests.support.programs import find_programs
from tests.support.real_kai import cycles, install_kai, scheduler_running

GPU = "nvidia.com/gpu"
DEPARTMENTS, TEAMS = ("d0", "d1"), ("q0", "q1", "q2", "q3")
# From 100 up, work is not preemptible.
PRIORITIES = (10, 20, 30, 40, 50, 60, 70, 80, 90, 100, 110)
ARRIVALS = 7
_QUEUES, _NODE = collection("scheduling.run.ai/v2", "Queue"), "/api/v1/nodes/n"
_BIND_REQUESTS = collection("scheduling.run.ai/v1alpha2", "BindRequest", "default")
_CLASSES = [priority_class(f"p{each}", each) for each in PRIORITIES]


def case_of(seed):
    """`options` has the node's `gpus`, and the `queues` by name, each as the arguments of `kai_queue`."""
    draw = random.Random(seed)
    gpus, teams = draw.choice((6, 8, 12)), TEAMS[: draw.choice((2, 3, 3, 4))]
    queues = {name: _figures(draw, gpus // 2 + 1) for name in DEPARTMENTS if seed % 2}
    for at, name in enumerate(teams):
        parent = {"parentQueue": DEPARTMENTS[at] if at < 2 else draw.choice(DEPARTMENTS)} if seed % 2 else {}
        queues[name] = _figures(draw, gpus // len(teams) + 1) | parent
    steps, present = [], []
    for at, priority in enumerate(draw.sample(PRIORITIES, ARRIVALS)):
        minimum = draw.choice((1, 1, 2, 3))
        pods, size = minimum + draw.choice((0, 0, 0, 1, 3)), draw.choice((1, 1, 2))
        steps.append(Gang("abcdefg"[at], draw.choice(teams), minimum, pods, {GPU: size}, priority))
        present.append(steps[-1].name)
        if at in (4, 6):
            steps.append(End(present.pop(draw.randrange(3))))
    objects = [node(cpu=64, gpus=gpus), _CLASSES, [_queue(name, figures) for name, figures in queues.items()]]
    return Case(seed, objects, steps, _written, {"gpus": gpus, "queues": queues})


def _figures(draw, most):
    quota = draw.randint(0, most)
    return {
        "quota": quota,
        "limit": draw.choice((-1, -1, -1, quota + draw.randint(1, 4))),
        "weight": draw.choice((0, 1, 1, 1, 2, 3)),
        "priority": draw.choice((100, 100, 100, 200)),
    }


def _queue(name, figures):
    (queue,) = manifests([kai_queue(name, **figures)])
    queue["metadata"]["creationTimestamp"] = f"1969-12-31T23:00:0{(*DEPARTMENTS, *TEAMS).index(name)}Z"
    return queue


def _written(gang):
    pods = kai_pod(gang.name, gang.queue, gang.requests[GPU], gang.name).requests(cpu="100m").replicas(gang.pods)
    return [kai_group(gang.name, gang.minimum, gang.queue, priorityClassName=f"p{gang.priority}"), pods]


async def answers(seeds, directory):
    """Yield each seed with the real KAI's outcomes. To spare time, this binds in place of KAI's binder."""
    with ControlPlane(find_programs(), directory) as plane:
        async with administering(plane) as kube:
            await install_kai(kube)
            (ready,) = manifests([node(cpu=64, gpus=1)])
            ready["status"]["conditions"] = [{"type": "Ready", "status": "True"}]
            await kube.create(ready, _CLASSES, _rights())
            with scheduler_running(plane, period="50ms", unlimited=True, kubeconfig=plane.moorage_kubeconfig):
                for name in (*DEPARTMENTS, *TEAMS):
                    await kube.create(kai_queue(name))
                    await asyncio.sleep(1)
                for case in map(case_of, seeds):
                    await _set_up(plane, kube, case)
                    yield case.seed, [each async for each in _outcomes(plane, kube, case)]


def _rights():
    """The scheduler may write no Events, which would be half of the API server's work."""
    rules = [
        {"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "watch"]},
        {"apiGroups": ["scheduling.run.ai"], "resources": ["*"], "verbs": ["*"]},
        {"apiGroups": [""], "resources": ["pods", "pods/status"], "verbs": ["*"]},
    ]
    rbac = "rbac.authorization.k8s.io"
    role, user = {"apiGroup": rbac, "kind": "ClusterRole", "name": "kai"}, {"kind": "User", "name": SERVICE_ACCOUNT}
    return [
        thing(f"{rbac}/v1", "ClusterRole", "kai", rules=rules),
        thing(f"{rbac}/v1", "ClusterRoleBinding", "kai", roleRef=role, subjects=[user]),
    ]


async def _set_up(plane, kube, case):
    """Edit the node and the queues. New ones would be of one age, since that counts in whole seconds."""
    await kube.request("DELETE", collection("scheduling.run.ai/v2alpha2", "PodGroup", "default"))
    await _pass_cycles(plane)
    await kube.request("DELETE", collection("v1", "Pod", "default"), gracePeriodSeconds="0")
    await kube.request("DELETE", _BIND_REQUESTS)
    gpus = {GPU: str(case.options["gpus"])}
    await kube.patch(f"{_NODE}/status", {"status": {"allocatable": gpus, "capacity": gpus}})
    for name, figures in case.options["queues"].items():
        await kube.patch(f"{_QUEUES}/{name}", {"spec": {"parentQueue": None, **_queue(name, figures)["spec"]}})


async def _outcomes(plane, kube, case):
    """KAI must not act on half of a step. So a PodGroup comes after its pods, and goes while the node is cordoned."""
    present = {}
    await _pass_cycles(plane)
    for step in case.steps:
        if isinstance(step, Gang):
            present[step.name] = step
            group, pods = _written(step)
            await kube.create(pods, group)
        else:
            await kube.patch(_NODE, {"spec": {"unschedulable": True}})
            await _pass_cycles(plane)
            await delete(kube, _written(present.pop(step.name)))
            await _pass_cycles(plane)
            await kube.patch(_NODE, {"spec": {"unschedulable": False}})
        yield Outcome.of(present, await _at_rest(plane, kube))


async def _at_rest(plane, kube):
    """Let KAI run until it has answered every pod, and further cycles change nothing. Return each pod's node."""
    former = None
    while True:
        await _pass_cycles(plane)
        pods = await kube.items("Pod")
        nodes = {pod["metadata"]["name"]: pod["spec"].get("nodeName") for pod in pods}
        requests = () if all(nodes.values()) else (await kube.request("GET", _BIND_REQUESTS))["items"]
        asked = [name for each in requests if nodes.get(name := each["spec"]["podName"], "gone") is None]
        await asyncio.gather(*(kube.bind(name, "n") for name in asked), return_exceptions=True)
        if nodes == former and not asked and all(map(condition, pods)):
            return nodes
        former = nodes | dict.fromkeys(asked, "n")


async def _pass_cycles(plane):
    async def have_passed():
        return cycles(plane) >= last

    last = cycles(plane) + 3
    await eventually(have_passed, 120, 0.04)


async def _print(seeds):
    with TemporaryDirectory() as folder:
        async for seed, outcomes in answers(seeds, Path(folder)):
            print(answer_line(seed, outcomes), flush=True)


if __name__ == "__main__":
    asyncio.run(_print(map(int, sys.argv[1:])))
