"""Drives the demo: submits and deletes its workloads, and cordons nodes. The seed is fixed, so runs are alike."""

import dataclasses
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count

from msgspec.structs import replace

from moorage.adapters.cli.demo import cluster
from moorage.adapters.cli.demo.workloads import ELEMENT_SIZE, STREAMS, Stream
from moorage.adapters.cli.printing.text import note
from moorage.adapters.registry import load_policy
from moorage.adapters.simulator.arrivals import to_arrivals
from moorage.core.events import Observed, Started
from moorage.core.model.pod import Pod
from moorage.core.ports import RecordListener
from moorage.core.simulation.api_server import ApiServer, Arrival
from moorage.core.simulation.manifest import Manifest, manifests_of
from moorage.core.simulation.simulation import Simulation

MINUTE, HOUR = 60, 3600

_SEED = 7
# How long finished work is kept, and how long its owner lets any wait.
_KEPT, _PATIENCE = 4 * MINUTE, 90 * MINUTE
_CORDON_EVERY, _CORDON_FOR = 11 * MINUTE, 7 * MINUTE


@dataclass
class _Submission:
    """One submitted workload: the kind and key of its objects, and when it was submitted or last seen to run."""

    objects: list[tuple[str, str]]
    active: float
    ended: float = math.inf


class DemoCluster(Simulation):
    """A simulation that never ends, as its users keep submitting work."""

    def __init__(self, start: float, listener: RecordListener, slowness: float = 1.0) -> None:
        """`slowness` stretches all its times."""
        _, policy = load_policy(None, serve=None)
        super().__init__((), policy, now=start)
        self.listener = listener
        self._slowness = slowness
        self._rng, self._numbers = random.Random(_SEED), count(101)
        names = sorted({stream.namespace for stream in STREAMS})
        namespaces = [{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}} for name in names]
        manifests = list(manifests_of([*namespaces, *cluster.manifests()], "demo"))
        self._api_server = ApiServer(manifests, policy)
        self.record(Started(policy.record))
        self.expect(to_arrivals(manifests, policy, note))
        self._later(_CORDON_EVERY, self._cordon)

    def open(self, stream: Stream, since: float, until: float = math.inf) -> None:
        """Have a team submit its work between these times. It starts with most of that under way."""

        def begin() -> None:
            first = (self._submit(stream, self._rng.uniform(0.1, 1)) for _ in range(stream.most))
            self._tend(stream, list(first), until)

        self.schedule(since, begin)

    def leap(self, to: float) -> None:
        """Jump to a time, and let all that is due happen at once. That is quick, as every moment costs a planning
        pass.
        """
        self.now = to
        self.settle()

    def create(self, arrival: Arrival) -> None:
        """Vary the runtimes of an array's tasks, which would otherwise all end together."""
        if ELEMENT_SIZE in arrival.object.annotations and arrival.runtime:
            arrival = dataclasses.replace(arrival, runtime=arrival.runtime * self._rng.uniform(0.5, 1))
        super().create(arrival)

    def _later(self, seconds: float, action: Callable[[], None]) -> None:
        self.schedule(self.now + seconds * self._slowness, action)

    def _tend(self, stream: Stream, submissions: list[_Submission], until: float) -> None:
        """Clean up a stream's old work, submit one more if it has too few, and schedule the next visit."""
        submissions = [each for each in submissions if self._keeps(each)]
        if self.now < until and sum(each.ended == math.inf for each in submissions) < stream.most:
            submissions.append(self._submit(stream))
        if submissions or self.now < until:
            pause = MINUTE * stream.pause * self._rng.uniform(0.2, 1.8)
            self._later(pause, partial(self._tend, stream, submissions, until))

    def _submit(self, stream: Stream, left: float = 1.0) -> _Submission:
        contents = stream.draw(self._rng, next(self._numbers), self._slowness, left)
        arrivals = [self._api_server.create(Manifest("demo", content)) for content in contents]
        self.expect(
            dataclasses.replace(each, object=replace(each.object, created=self.now), time=self.now) for each in arrivals
        )
        return _Submission([(each.object.kind, each.object.key) for each in arrivals], self.now)

    def _keeps(self, submission: _Submission) -> bool:
        """Delete a submission that has long ended or long waited. Say whether it stays."""
        kind, key = submission.objects[0]
        found = self.state.objects(kind).get(key)
        ended = found is None or (found.finished if isinstance(found, Pod) else found.job.outcome)
        if submission.active < self.now and ended:
            submission.ended = min(submission.ended, self.now)
        elif any(pod in self.state.starts for pod in self.pods_of(kind, key)):
            submission.active = self.now
        if self.now < min(submission.ended + _KEPT * self._slowness, submission.active + _PATIENCE * self._slowness):
            return True
        for kind, key in submission.objects:
            self.purge(kind, key)
        # Only a report at the end would read these.
        self.evictions.clear()
        self.promises.clear()
        return False

    def _cordon(self) -> None:
        node = self.state.nodes[self._rng.choice(sorted(self.state.nodes))]
        self.record(Observed(replace(node, unschedulable=True)))
        self._later(_CORDON_FOR, partial(self.record, Observed(node)))
        self._later(_CORDON_EVERY, self._cordon)
