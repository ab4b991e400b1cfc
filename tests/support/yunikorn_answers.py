"""Asks the real YuniKorn what it does in the cases of `yunikorn_cases`, all at once on a real API server.

`YUNIKORN=FOLDER python -m tests.support.yunikorn_answers FIRST LAST STEP` prints the lines of
tests/integrations/yunikorn_answers.txt for these seeds, less those in which a tie decides.
"""

import asyncio
import itertools
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from tests.support.control_plane import ControlPlane
from tests.support.dialects import node, yunikorn_config, yunikorn_pod, yunikorn_queue
from tests.support.kube import KubeError, administering, eventually
from tests.support.programs import find_programs
from tests.support.real_yunikorn import install_yunikorn, scheduler_running
from tests.support.yunikorn_cases import DELAY_SECONDS, ENDINGS, PRIORITY_CLASSES, case_of, outcome
from tests.support.yunikorn_turns import possible_outcomes

# A pod that could not preempt tries again after this long, which no setting changes.
_RETRY_SECONDS = 15
_LAST = {"priority.policy": "fence", "priority.offset": "-1000", "preemption.policy": "fence"}


async def answers(seeds, directory):
    """Return each seed's outcomes."""
    cases = [case_of(seed) for seed in seeds]
    queues = [yunikorn_queue("probe", properties=_LAST), *(each.queue(shares_a_cluster=True) for each in cases)]
    with ControlPlane(find_programs(), directory) as plane:
        async with administering(plane) as kube:
            await install_yunikorn(kube, interval="200ms")
            await kube.create(PRIORITY_CLASSES, yunikorn_config(*queues, placementrules=[{"name": "provided"}]))
            nodes = [node("probe", cpu=9).label("case", "probe"), *(each.node_objects() for each in cases)]
            await kube.create(nodes, at_once=8)
            await kube.create([each.fillers() for each in cases], at_once=8)
            cluster = _Cluster(kube)
            with scheduler_running(plane):
                async with asyncio.TaskGroup() as tasks:
                    helpers = [tasks.create_task(each) for each in (cluster.follow(tasks), cluster.probe())]
                    await cluster.rest("", 0)
                    found = await asyncio.gather(*(_outcomes(each, cluster) for each in cases))
                    for each in helpers:
                        each.cancel()
    return dict(zip(seeds, found, strict=True))


async def _outcomes(case, cluster):
    name, last, found = case.top.name, len(case.applications) - 1, []

    def counts(**which):
        return [len(cluster.pods(name, index, bound=True, **which)) for index in range(last + 1)]

    for index in range(last + 1):
        pods = case.pods(index)
        # Ages are in whole seconds, and the first pod that it sees is special.
        for some in filter(None, (pods[:1], pods[1:])):
            await cluster.create(some)
            await cluster.rest(name, 1.1)
        if index == last - 1 and not case.preempts:
            await cluster.delete(cluster.pods(name, "filler", bound=True))
            await cluster.rest(name, 1)
        if case.preempts and cluster.pods(name, index, bound=False):
            await cluster.rest(name, DELAY_SECONDS + _RETRY_SECONDS + 1)
        if case.preempts or index >= last - 1:
            found.append(outcome(counts(), counts(placeholders=True)))
        if case.preempts and (unwanted := cluster.pods(name, index, bound=False)):
            await cluster.delete(unwanted)
            for bound in (False, True):
                await cluster.delete(cluster.pods(name, index, bound=bound, placeholders=True))
            await cluster.rest(name, 1)
    for _ in range(0 if case.preempts else ENDINGS):
        if (index := case.next_to_end(counts())) is not None:
            await cluster.delete(cluster.pods(name, index, bound=True)[-1:])
            await cluster.rest(name, 1)
        found.append(outcome(counts(), counts(placeholders=True)))
    return found


class _Cluster:
    """The pods of each case, and when they last changed."""

    def __init__(self, kube):
        self.kube = kube
        self._nodes, self._changed = defaultdict(dict), defaultdict(float)
        self._probes = [0.0, 0.0]
        self._writers = asyncio.Semaphore(8)

    def pods(self, case, application, *, bound, placeholders=False):
        prefix = f"{'tg-' * placeholders}{case}-{application}-"
        return sorted(name for name, on in self._nodes[case].items() if name.startswith(prefix) and bool(on) == bound)

    async def create(self, pods):
        async with self._writers:
            await self.kube.create(pods)

    async def delete(self, names):
        for name in names:
            with suppress(KubeError):
                await self.kube.delete_pod(name)

    async def rest(self, case, seconds):
        """Wait until nothing of the case has changed for so long, and two probes were made and bound after that."""
        begun = time.monotonic()

        async def is_quiet():
            return self._probes[-2] >= max(begun, self._changed[case]) + seconds

        await eventually(is_quiet, seconds=900, every=0.3)

    async def probe(self):
        """Have pods bound that are the last in turn, so that nothing else could be placed when they are."""
        for number in itertools.count():
            name, made = f"probe-{number}", time.monotonic()
            await self.kube.create(yunikorn_pod(name, "root.probe", "probe").node_selector("case", "probe"))
            await eventually(lambda name=name: self._is_bound(name), seconds=300, every=0.1)
            self._probes.append(made)
            await self.delete([f"probe-{number - 1}"])
            await asyncio.sleep(0.5)

    async def _is_bound(self, name):
        return self._nodes["probe"].get(name)

    async def follow(self, tasks):
        """Watch the pods, and remove those that are told to stop, as a kubelet would."""
        since = {}
        # The API server ends a watch that falls behind.
        while True:
            async with self.kube.session.get("/api/v1/pods", params={"watch": "true", **since}) as response:
                async for line in response.content:
                    event = msgspec.json.decode(line)
                    metadata, spec = event["object"]["metadata"], event["object"]["spec"]
                    since, name = {"resourceVersion": metadata["resourceVersion"]}, metadata["name"]
                    case, on = spec["nodeSelector"]["case"], spec.get("nodeName", "")
                    if event["type"] == "DELETED":
                        del self._nodes[case][name]
                    elif "deletionTimestamp" in metadata:
                        tasks.create_task(self.delete([name]))
                    elif self._nodes[case].get(name) == on:
                        continue
                    else:
                        self._nodes[case][name] = on
                    self._changed[case] = time.monotonic()


def has_no_tie(seed):
    case = case_of(seed)
    return case.preempts or len(possible_outcomes(case)) == 1


if __name__ == "__main__":
    first, last, step = map(int, sys.argv[1:])
    with TemporaryDirectory() as folder:
        chosen = list(filter(has_no_tie, range(first, last + 1, step)))
        for seed, outcomes in asyncio.run(answers(chosen, Path(folder))).items():
            print(f"{seed}: {','.join(outcomes)}")
