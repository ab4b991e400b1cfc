"""GPU-hours and waits by queue, measured from records as they are folded."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.events import Admit, Bind, BindFailed, Evict, EvictFailed, Gap, Record, Started, Stopped
from moorage.core.fold.queues import translate
from moorage.core.fold.workload_view import WorkloadView, workload_view_key
from moorage.core.insight.answers import QueueUsage, Usage
from moorage.core.insight.history.state_history import LongRead, StateHistory
from moorage.core.insight.history.totals import first_metered, intervals
from moorage.core.insight.questions import AskUsage, RefusedError
from moorage.core.model.admission import Ground
from moorage.core.model.gpus import RESERVATIONS, DeviceTypes, cost_of
from moorage.core.model.objects import NODE, POD
from moorage.core.model.pod import occupies_node
from moorage.core.model.quantity import timestamp
from moorage.core.model.resources import Resources
from moorage.core.model.usage import Period
from moorage.core.model.workload import DEFAULT_QUEUE, Member, MemberPhase
from moorage.core.replay import Replay, Until
from moorage.core.state.cluster import JOB, ClusterState
from moorage.core.visibility import EVERYTHING, Visibility

_HOUR = 3600


class _Amounts(NamedTuple):
    """GPUs and CPU. They stay exact, since a share of a GPU is a Fraction."""

    gpus: int = 0
    millicores: int = 0

    def plus(self, other: "_Amounts", times: int) -> "_Amounts":
        return _Amounts(self.gpus + times * other.gpus, self.millicores + times * other.millicores)


_NOTHING = _Amounts()


@dataclass
class _Integral:
    """The integral of amounts over time. It is brought up to date only when they change."""

    rate: _Amounts = _NOTHING
    as_of: float = 0.0
    hours: tuple[float, float] = (0.0, 0.0)

    def change(self, amounts: _Amounts, times: int, clock: float) -> None:
        self.hours, self.as_of, self.rate = self.by(clock), clock, self.rate.plus(amounts, times)

    def by(self, clock: float) -> tuple[float, float]:
        """Return the GPU-hours and the core-hours."""
        hours = (clock - self.as_of) / _HOUR
        return self.hours[0] + self.rate.gpus * hours, self.hours[1] + self.rate.millicores * hours / 1000


@dataclass
class _Start:
    """One start of a workload, and since when it was queued. `time` is None if it was undone, as by failed binds."""

    queue: str
    queued: float
    time: float | None = None


class UsageMeter:
    """A `RecordListener` that measures usage from `since` on. Earlier records count for nothing.

    - `_clock` and `_lacks`: the seconds since then that the log covers, and the times that it does not.
    - `_latest`: by workload, the start that could still be undone.
    - `_last_freed_at`: by workload, when one of its pods last gave up capacity.
    - `_fresh`: the jobs that were seen to arrive, and have not run yet.
    - `_victims`: by uid, the queue of each evicted pod.
    """

    def __init__(self, state: ClusterState, since: float, devices: DeviceTypes) -> None:
        self._devices = devices
        self._since = self._time = since
        self._clock = 0.0
        self._lacks: list[Period] = []
        self._stopped = False
        self._state = ClusterState()
        self._queues: dict[str, _Integral] = defaultdict(_Integral)
        self._used, self._offered = _Integral(), _Integral()
        self._loads: dict[str, _Amounts] = defaultdict(_Amounts)
        self._nodes: set[str] = set()
        self._starts: list[_Start] = []
        self._latest: dict[str, _Start] = {}
        self._last_freed_at: dict[str, float] = {}
        self._fresh: set[str] = set()
        self._victims: dict[str, str] = {}
        self._follow(state)
        self._fresh.clear()

    def saw(self, record: Record, before: ClusterState, after: ClusterState) -> None:
        covered, missing = self._split(record.time, record)
        self._clock += covered
        if missing:
            self._lacks.append(Period(record.time - missing, record.time))
        self._time = max(self._time, record.time)
        match event := record.event:
            case Started() | Stopped():
                self._stopped = isinstance(event, Stopped)
            case Admit() | Bind():
                self._note_start(event, before, after)
            case BindFailed(binding):
                self._victims.pop(binding.uid, None)
            case Evict(ground=ground) if ground is not Ground.TIME_LIMIT and record.time >= self._since:
                for member in filter(None, (before.members.get(victim.pod) for victim in event.victims)):
                    if member.membership and occupies_node(member.pod) and not member.pod.expected:
                        self._victims[member.pod.uid] = member.membership.queue
            case EvictFailed(victims):
                for victim in victims:
                    if (stays := after.members.get(victim.pod)) and not stays.pod.terminating:
                        self._victims.pop(victim.uid, None)
        self._follow(after)

    def usage(self, state: ClusterState, until: float, following: Record | None = None) -> Usage:
        """Report up to `until`. `following` is the log's next record, which alone can tell that `until` is in a gap."""
        covered, missing = self._split(until, following)
        clock, lacks = self._clock + covered, [*self._lacks, Period(until - missing, until)]
        waits: dict[str, list[float]] = defaultdict(list)
        for start in self._starts:
            if start.time is not None and start.time >= self._since:
                waits[start.queue].append(max(start.time - start.queued, 0.0))
        evicted, waiting = Counter(self._victims.values()), Counter(dict(_waiting(state)).values())
        hours = {queue: spent for queue, integral in self._queues.items() if any(spent := integral.by(clock))}

        def row(name: str, queues: list[str]) -> QueueUsage:
            waited = sorted(wait for queue in queues for wait in waits.get(queue, ()))
            return QueueUsage(
                queue=name,
                gpu_hours=round(math.fsum(hours[queue][0] for queue in queues if queue in hours), 4),
                cpu_hours=round(math.fsum(hours[queue][1] for queue in queues if queue in hours), 4),
                started=len(waited),
                median_wait=round(statistics.median(waited), 3) if waited else None,
                p95_wait=round(waited[math.ceil(len(waited) * 95 / 100) - 1], 3) if waited else None,
                longest_wait=round(waited[-1], 3) if waited else None,
                evicted_pods=sum(evicted[queue] for queue in queues),
                waiting=sum(waiting[queue] for queue in queues),
            )

        names = sorted({*hours, *waits, *evicted, *waiting})
        parts = zip(self._used.by(clock), self._offered.by(clock), strict=True)
        gpus, cores = (round(used / offered, 4) if offered else None for used, offered in parts)
        return Usage(
            since=timestamp(self._since),
            until=timestamp(until),
            items=[row(name, [name]) for name in names],
            total=row("", names),
            gpu_utilisation=gpus,
            cpu_utilisation=cores,
            missing=round(sum(each.until - each.since for each in lacks), 3),
            lacks=intervals(lacks),
        )

    def _split(self, until: float, following: Record | None) -> tuple[float, float]:
        """Divide the time since the last record into what the log covers, and what it lacks."""
        passed, event = max(until - self._time, 0.0), following.event if following else None
        if self._stopped or isinstance(event, Started):
            return 0.0, passed
        covered = min(max(event.since - self._time, 0.0), passed) if isinstance(event, Gap) else passed
        return covered, passed - covered

    def _follow(self, new: ClusterState) -> None:
        """Account for what differs between the last state and this one."""
        old, self._state = self._state, new
        changes: Iterable[tuple[str, str]] | None = new.change_log.since(old.change_log)
        if changes is None:
            changes = _everything(old, new)
        for kind, key in changes:
            if kind == POD.id:
                self._count_pod(old, key, -1)
                self._count_pod(new, key, 1)
                self._note_loss(old.members.get(key), new.members.get(key), new)
            elif kind == JOB and (key not in new.jobs or WorkloadView.of(key, new).under_way):
                self._fresh.discard(key)
            elif kind == JOB and key not in old.jobs:
                self._fresh.add(key)
            elif kind == NODE.id:
                self._count_node(old, key, -1)
                self._count_node(new, key, 1)

    def _amounts(self, resources: Resources) -> _Amounts:
        return _Amounts(resources.get(self._devices.gpu.resource, 0), resources.get("cpu", 0))

    def _count_pod(self, state: ClusterState, key: str, times: int) -> None:
        member = state.members.get(key)
        if member is None or not _is_on_a_node(member, state):
            return
        amounts, node = self._amounts(cost_of(member.pod)), member.pod.node
        if member.membership:
            self._queues[member.membership.queue].change(amounts, times, self._clock)
        self._loads[node] = self._loads[node].plus(amounts, times)
        if node in self._nodes:
            self._used.change(amounts, times, self._clock)

    def _count_node(self, state: ClusterState, name: str, times: int) -> None:
        """Add or subtract a node. Its pods may outlast it, and are then no part of the utilisation."""
        if node := state.nodes.get(name):
            (self._nodes.add if times > 0 else self._nodes.remove)(name)
            self._offered.change(self._amounts(self._devices.with_partitions(node.allocatable)), times, self._clock)
            self._used.change(self._loads[name], times, self._clock)

    def _note_start(self, decision: Admit | Bind, before: ClusterState, after: ClusterState) -> None:
        if isinstance(decision, Bind):
            members = list(filter(None, (before.members.get(binding.pod) for binding in decision.bindings)))
            key = workload_view_key(members[0]) if members else None
        else:
            members, key = [], decision.workload
        if key is None or not WorkloadView.of(key, after).under_way:
            return
        workload = WorkloadView.of(key, before)
        if (queued := workload.queued_since) is None:
            return
        if (start := self._latest.get(key)) is None or start.time is not None:
            if members and key not in self._fresh:
                # A job that lost its capacity before `since` got new pods then.
                created = min((member.pod.created for member in members if not member.pod.expected), default=queued)
                queued = max(created, self._last_freed_at.get(key, created))
            queue = members[0].membership.queue if members and members[0].membership else workload.queue
            start = self._latest[key] = _Start(queue, queued)
            self._starts.append(start)
        # One that was deleted in between and has come again has waited no longer than it exists.
        start.queued, start.time = max(start.queued, workload.created), after.time

    def _note_loss(self, old: Member | None, new: Member | None, state: ClusterState) -> None:
        """Note a pod that no longer holds capacity: its bind was undone, or its run has ended."""
        if not (old and occupies_node(old.pod) and (key := workload_view_key(old))) or (new and occupies_node(new.pod)):
            return
        if new and new.phase is MemberPhase.PENDING and new.pod.uid == old.pod.uid:
            if key in self._latest and not WorkloadView.of(key, state).under_way:
                self._latest[key].time = None
        elif not old.pod.expected:
            self._last_freed_at[key] = state.time
            self._latest.pop(key, None)


def _everything(*states: ClusterState) -> set[tuple[str, str]]:
    indexes = ({POD.id: each.members.keys(), NODE.id: each.nodes.keys(), JOB: each.jobs.keys()} for each in states)
    return {(kind, key) for each in indexes for kind, keys in each.items() for key in keys}


def _is_on_a_node(member: Member, state: ClusterState) -> bool:
    """Say whether a pod counts as usage. A GPU reservation pod does not, as the shares of its GPU do."""
    pod = member.pod
    return occupies_node(pod) and (not pod.expected or pod.key in state.assumed) and pod.namespace != RESERVATIONS


def _waiting(state: ClusterState) -> Iterator[tuple[str, str]]:
    """Yield the key and the queue of each workload that has yet to start, perhaps several times."""
    for workload_pods in state.workloads.values():
        for membership, group in workload_pods.having(MemberPhase.PENDING):
            for key in {workload_view_key(member) for member in group.values()}:
                if key and not WorkloadView.of(key, state).under_way:
                    yield key, membership.queue


def usage(states: StateHistory, asked: AskUsage, now: float, visibility: Visibility) -> LongRead[Usage]:
    """Measure a period by folding that part of the log."""
    since = asked.since.timestamp() if asked.since else states.oldest
    until = min(asked.until.timestamp(), now) if asked.until else now
    states.require(since)
    if until < since:
        raise RefusedError(HTTPStatus.BAD_REQUEST, "the period ends before it begins")
    first, oldest = states.beginning
    replay = Replay(states, states.policy_for, Until(time=until))
    replay.state, replay.policy = yield from states.past(Until(time=since) if since > oldest else Until(seq=first))
    meter = UsageMeter(replay.state, since, replay.policy.devices)
    for step in replay.steps(max(since, oldest)):
        meter.saw(*step)
        yield
    report = meter.usage(replay.state, until, next(states.records(after=replay.state.seq), None))
    if asked.since is None and first == 0 and (earlier := first_metered(states.present)) < oldest - 1:
        # The log has lost nothing to its retention, and still begins after the totals do, so an earlier one was lost.
        lacks = [*intervals([Period(earlier, oldest)]), *report.lacks]
        report = replace(
            report, since=timestamp(earlier), missing=round(report.missing + oldest - earlier, 3), lacks=lacks
        )
    if visibility == EVERYTHING:
        return report
    # The name of a queue that does not exist is its submitter's own text.
    real = translate(replay.state, replay.policy).queues.keys() | {DEFAULT_QUEUE}
    items = [each for each in report.items if each.queue in real or each.started or each.cpu_hours]
    return replace(report, items=items)
