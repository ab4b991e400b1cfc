"""The counters and histograms that are taken from records. This runs for every record, so it keeps to plain numbers."""

from collections import Counter
from collections.abc import Collection

from moorage.adapters.telemetry import definitions
from moorage.adapters.telemetry.definitions import MOST_QUEUES, OTHER, Samples
from moorage.core.counters import Distribution
from moorage.core.events import Admit, BindFailed, BindSucceeded, Evict, EvictFailed, Record
from moorage.core.model.admission import Ground
from moorage.core.state.cluster import ClusterState

# Creation times are in whole seconds, so nothing finer would mean anything.
_WAIT_BOUNDS = (1, 2, 5, 15, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 86400, 7 * 86400)


class _QueueCounters:
    """One queue's counts. Evictions start at 0 for each reason, since a rate misses the first rise of a new series."""

    def __init__(self) -> None:
        self.pod_waits = Distribution(_WAIT_BOUNDS)
        self.admission_waits = Distribution(_WAIT_BOUNDS)
        self.evictions = Counter(dict.fromkeys(Ground, 0))

    def absorb(self, other: "_QueueCounters") -> None:
        self.evictions.update(other.evictions)
        for own, theirs in ((self.pod_waits, other.pod_waits), (self.admission_waits, other.admission_waits)):
            own.counts = [sum(pair) for pair in zip(own.counts, theirs.counts, strict=True)]
            own.total += theirs.total


class RecordCounters:
    """A `RecordListener` that counts waits, evictions and failed writes, for a bounded number of queues."""

    def __init__(self) -> None:
        self._queues: dict[str, _QueueCounters] = {}
        self._shown: set[str] = set()
        self._unbound = self._unevicted = 0

    def saw(self, record: Record, before: ClusterState, after: ClusterState) -> None:
        event = record.event
        if type(event) is BindSucceeded:
            if (member := after.members.get(event.binding.pod)) and member.membership:
                self._of(member.membership.queue).pod_waits.add(max(record.time - member.pod.created, 0.0))
        elif type(event) is Admit:
            job_state = before.jobs[event.workload]
            stop = job_state.admission_status and job_state.admission_status.stop
            since = stop.time if stop else job_state.resolved.source.created
            self._of(job_state.resolved.terms.queue).admission_waits.add(max(record.time - since, 0.0))
        elif type(event) is Evict:
            for member in filter(None, (before.members.get(victim.pod) for victim in event.victims)):
                if member.membership and not member.pod.expected:
                    self._of(member.membership.queue).evictions[event.ground] += 1
        elif type(event) is BindFailed:
            self._unbound += 1
        elif type(event) is EvictFailed:
            self._unevicted += len(event.victims)

    def keep(self, queues: Collection[str]) -> None:
        """Have counts for exactly these queues. What was counted for any other, and never exported, goes under
        OTHER.
        """
        other = self._queues.pop(OTHER, None) or _QueueCounters()
        for name in self._queues.keys() - self._shown - set(queues):
            other.absorb(self._queues[name])
        self._shown = set(queues)
        self._queues = {name: self._queues.get(name) or _QueueCounters() for name in queues} | {OTHER: other}

    def samples(self) -> Samples:
        queues = self._queues.items()
        return {
            definitions.POD_WAIT: {(name,): counts.pod_waits.copy() for name, counts in queues},
            definitions.ADMISSION_WAIT: {(name,): counts.admission_waits.copy() for name, counts in queues},
            definitions.EVICTIONS: {
                (name, ground.value): count for name, counts in queues for ground, count in counts.evictions.items()
            },
            definitions.WRITE_FAILURES: {("bind",): self._unbound, ("evict",): self._unevicted},
        }

    def _of(self, queue: str) -> _QueueCounters:
        if queue not in self._queues:
            queue = queue if len(self._queues) < MOST_QUEUES else OTHER
            if queue not in self._queues:
                self._queues[queue] = _QueueCounters()
        return self._queues[queue]
