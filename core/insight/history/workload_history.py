"""One workload's history. It searches the log for the workload's names, which is far quicker than folding it."""

import dataclasses
from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator
from itertools import takewhile
from typing import Literal

import msgspec
from msgspec.structs import replace

from moorage.core.events import Admit, Bind, BindFailed, Decision, Deleted, Evict, Gap, Held, Observed, Record, Wait
from moorage.core.insight.answers import Eviction, Happening, Ref, State
from moorage.core.insight.context import DeadlinePlanner, QueryContext
from moorage.core.insight.history.events import happening, mentions_of, of_cluster, of_decision
from moorage.core.insight.history.evictions import eviction_of
from moorage.core.insight.history.state_history import LongRead, StateHistory
from moorage.core.insight.targets import LONE_POD, Target, kinds_meant, object_kind, ref_of, words_for
from moorage.core.model.objects import POD, Object
from moorage.core.model.pod import Mention, Pod
from moorage.core.policy import Policy
from moorage.core.replay import Until
from moorage.core.visibility import Visibility

MOST_ENTRIES = 5000
_MOST_TEXTS = 32
_MOST_EVICTIONS = 100
# Pods to which the same happens within so many seconds share an entry.
_TOGETHER_SECONDS = 10.0

_Phase = Literal["pending", "placed", "leaving", "ended"]


class WorkloadHistory:
    """The entries of one workload's history, as far as the log has been read, and its evictions with their victims."""

    def __init__(self, about: Ref, kinds: Collection[str], sources: Collection[str], after: int) -> None:
        """`kinds` are the workload's possible kinds, in lower case, and `sources` the ids of its object's kind."""
        self.entries: deque[Happening] = deque(maxlen=MOST_ENTRIES)
        self.evictions: deque[tuple[Record, list[str]]] = deque(maxlen=_MOST_EVICTIONS)
        self.about = about
        # The names that entries may have to hide, by the entries' sequence number.
        self._mentions: dict[int, tuple[Mention, ...]] = {}
        self._kinds, self._sources, self._read = kinds, sources, after
        self._key = f"{about.namespace}/{about.name}"
        self._known = {self._key} if LONE_POD in kinds else set()
        self._phases: dict[str, _Phase] = {}
        self._counts: Counter[_Phase] = Counter()
        self._source: Object[object] | None = None
        self._group: tuple[str, float, int] = ("", 0.0, 0)

    def catch_up(self, states: StateHistory, pods: Iterable[str]) -> LongRead[None]:
        """Read the rest of the log. `pods` are known to be the workload's, and more are found on the way."""
        self._known.update(pods)
        for after, last in states.ranges(self._read):
            records, sought = list[Record](), set[str]()
            while not (texts := self._texts()) <= sought:
                records, sought = states.search(texts, after, last), sought | texts
                self._known.update(key for record in records for key in self._pods_in(record))
            gaps = {gap.seq: gap for gap in states.gaps() if after < gap.seq <= last}
            records = [each for _, each in sorted((gaps | {record.seq: record for record in records}).items())]
            # Another read of this history may have overtaken this one.
            for record in (record for record in records if record.seq > self._read):
                self._see(record)
            self._read = max(self._read, last)
            yield

    def as_seen(self, entry: Happening, visibility: Visibility) -> Happening:
        return replace(entry, message=visibility.redact(entry.message, self._mentions.get(entry.seq, ())))

    def _texts(self) -> set[str]:
        """Return the texts to search the log for, escaped as in JSON."""
        name = self.about.name
        others = sorted({own for key in self._known if name not in (own := key.partition("/")[2])})
        names = [name, *(others if len(others) <= _MOST_TEXTS else [_common_prefix(others[0], others[-1])])]
        return {msgspec.json.encode(each).decode()[1:-1] for each in names}

    def _is_own(self, workload: str) -> bool:
        """Say whether a workload key is this workload's, and if so adopt its exact kind."""
        ref, name = ref_of(workload), self.about.name
        named = ref.name == name or ref.name.startswith(f"{name}-after-")
        if own_key := named and ref.namespace == self.about.namespace and ref.kind.lower() in self._kinds:
            self.about = replace(self.about, kind=ref.kind)
        return own_key

    def _pods_in(self, record: Record) -> list[str]:
        """List the pods that a record shows to be this workload's."""
        event = record.event
        if isinstance(event, Observed) and isinstance(pod := event.object, Pod):
            owned = any(owner.name == self.about.name and owner.kind_id in self._sources for owner in pod.owners)
            return [pod.key] if owned and pod.namespace == self.about.namespace else []
        return _pods_of(event) if isinstance(event, Decision) and self._is_own(event.workload) else []

    def _see(self, record: Record) -> None:
        match event := record.event:
            case Observed(Pod() as pod) if pod.key in self._known:
                self._see_pod(record, pod)
            case Observed(Object() as found) if found.key == self._key and found.kind in self._sources:
                self._see_source(record, found)
            case Deleted(POD.id, key) if key in self._phases:
                self._set_phase(key, None)
                self._count(record, "Deleted", "deleted")
            case Deleted(kind, self._key) if kind in self._sources:
                self._source = None
                self._note(happening(record, "Deleted", self.about))
            case BindFailed(binding) if binding.pod in self._phases:
                self._set_phase(binding.pod, "pending")
                self._note(happening(record, "BindFailed", self.about, event.message))
            case Gap() if self.entries and self.entries[-1].state != "Gone":
                self._note(of_cluster(record))
            case _ if isinstance(event, Decision):
                self._see_decision(record, event)
                if self.entries and self.entries[-1].seq == record.seq and (mentions := mentions_of(record)):
                    self._mentions[record.seq] = mentions

    def _see_decision(self, record: Record, decision: Decision) -> None:
        if isinstance(decision, Evict):
            self._see_eviction(record, decision)
        if not (self._is_own(decision.workload) or not self._known.isdisjoint(_pods_of(decision))):
            return
        if isinstance(decision, Bind):
            for key in filter(self._phases.__contains__, _pods_of(decision)):
                self._set_phase(key, "placed")
        entry, last = of_decision(record), self.entries[-1] if self.entries else None
        if entry and not (last and entry.type == "Waiting" and (last.type, last.reason) == (entry.type, entry.reason)):
            self._note(replace(entry, about=self.about))

    def _see_eviction(self, record: Record, evict: Evict) -> None:
        if victims := [each.pod for each in evict.victims if each.pod in self._known]:
            for key in filter(self._phases.__contains__, victims):
                self._set_phase(key, "leaving")
            self.evictions.append((record, victims))
            message = f"{len(victims)} pod(s): {evict.message}"
            self._note(happening(record, "Evicted", self.about, message, evict.ground))

    def _see_pod(self, record: Record, pod: Pod) -> None:
        was = self._phases.get(pod.key)
        if pod.finished and was != "ended":
            self._set_phase(pod.key, "ended")
            self._count(record, outcome := "Succeeded" if pod.succeeded else "Failed", outcome.lower())
        elif was is None:
            self._set_phase(pod.key, "placed" if pod.node else "pending")
            # One that has its node already was there before the log began.
            self._count(record, *(("Placed", "found running") if pod.node else ("Created", "created")))
        elif pod.node and was == "pending":
            self._set_phase(pod.key, "placed")
            self._count(record, "Placed", f"bound by {pod.scheduler}")

    def _see_source(self, record: Record, found: Object[object]) -> None:
        former, self._source = self._source, found
        if former is None or former.uid != found.uid:
            self._note(happening(record, "Created", self.about))
        if found.job and found.job.outcome and not (former and former.job and former.job.outcome):
            self._note(happening(record, found.job.outcome, self.about))

    def _set_phase(self, pod: str, phase: _Phase | None) -> None:
        self._counts.subtract(filter(None, [self._phases.pop(pod, None)]))
        if phase:
            self._phases[pod] = phase
            self._counts[phase] += 1

    def _count(self, record: Record, kind: str, verb: str) -> None:
        """Add an entry for one pod, or count it in the last entry if the same has just happened to others."""
        said, since, count = self._group
        if said == verb and record.time < since + _TOGETHER_SECONDS:
            self.entries.pop()
        else:
            since, count = record.time, 0
        self._note(happening(record, kind, self.about, f"{count + 1} pod(s) {verb}"))
        self._group = verb, since, count + 1

    def _note(self, entry: Happening | None) -> None:
        assert entry is not None
        self._group = ("", 0.0, 0)
        if len(self.entries) == MOST_ENTRIES and self.entries[0].seq != self.entries[1].seq:
            self._mentions.pop(self.entries[0].seq, None)
        self.entries.append(replace(entry, state=self._state()))

    def _state(self) -> State | Literal["Gone"]:
        counts, job = self._counts, self._source.job if self._source else None
        if job and job.outcome:
            return "Finished"
        if counts["placed"]:
            return "Running"
        if counts["pending"] or counts["leaving"] or self._source:
            return "Waiting"
        return "Finished" if counts["ended"] else "Gone"


def _pods_of(decision: Decision) -> list[str]:
    match decision:
        case Wait(pods=pods):
            return list(pods)
        case Bind(bindings=places) | Admit(places=places):
            return [place.pod for place in places]
        case Held(hold=hold) | Evict(hold=hold) if hold:
            return [place.pod for place in hold.places]
    return []


def _common_prefix(first: str, last: str) -> str:
    return "".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False)))


_MOST_CACHED = 64
_EVICT_PREFIX = '{"type":"Evict"'
# A pod that replaces an evicted one is younger than the eviction, by its grace period and its owner's backoff.
_REPLACED_WITHIN_SECONDS = 3600.0


class HistoryCache:
    """The histories that were lately asked for, so that each need only read what is new.

    `_evicted` has, by namespace, when a pod was last evicted there, as far as the log has been `_searched`.
    """

    def __init__(self, states: StateHistory) -> None:
        self._states = states
        self._histories: OrderedDict[tuple[object, ...], WorkloadHistory] = OrderedDict()
        self._evicted: dict[str, float] = {}
        self._searched = 0
        self._explained: dict[tuple[int, str, Visibility], Eviction] = {}

    def history(
        self, asked: Ref, target: Target | None, policy: Policy, since: float = 0.0
    ) -> LongRead[WorkloadHistory]:
        """Return a workload's history. That of a job begins with its object, not with an earlier one of its name."""
        kinds = [target.ref.kind] if target else kinds_meant(asked.kind, policy)
        words = frozenset(map(str.lower, kinds)) or frozenset(words_for(asked.kind))
        sources = {kind.id for name in kinds if (kind := object_kind(name, policy))}
        after = self._states.seq_before(target.source.created if target and target.source else since)
        key = (asked.namespace, asked.name, words, after)
        about = target.ref if target else asked
        history = self._histories.pop(key, None) or WorkloadHistory(about, words, sources, after)
        self._histories[key] = history
        if len(self._histories) > _MOST_CACHED:
            self._histories.popitem(last=False)
        yield from history.catch_up(self._states, (member.pod.key for member in target.members) if target else ())
        return history

    def if_ever_evicted(self, target: Target, policy: Policy) -> LongRead[WorkloadHistory | None]:
        """Return its history, or None if nothing in its namespace was evicted in its lifetime, which saves the
        search.
        """
        yield from self._note_evictions()
        since = target.created - _REPLACED_WITHIN_SECONDS
        if self._evicted.get(target.ref.namespace, since) <= since:
            return None
        return (yield from self.history(target.ref, target, policy, since))

    def last_eviction(self, history: WorkloadHistory | None, context: QueryContext) -> LongRead[Eviction | None]:
        """Explain the latest eviction in a history, up to the context's moment."""
        if history is None:
            return None
        kept = range(self._states.beginning[0] + 1, context.state.seq + 1)
        earlier = [each for each in history.evictions if each[0].seq in kept]
        if not earlier:
            return None
        record, victims = earlier[-1]
        if (key := (record.seq, victims[0], context.visibility)) not in self._explained:
            state, policy = yield from self._states.past(Until(seq=record.seq - 1))
            self._explained = {} if len(self._explained) >= _MOST_CACHED else self._explained
            planner = DeadlinePlanner(policy, context.planner.start_timer)
            before = dataclasses.replace(context, state=state, now=record.time, planner=planner)
            self._explained[key] = eviction_of(record, victims, before)
        return self._explained[key]

    def _note_evictions(self) -> Iterator[None]:
        for after, last in self._states.ranges(self._searched):
            for record in self._states.search([_EVICT_PREFIX], after, last):
                victims = record.event.victims if isinstance(record.event, Evict) else ()
                for namespace in {victim.pod.partition("/")[0] for victim in victims}:
                    self._evicted[namespace] = max(record.time, self._evicted.get(namespace, record.time))
            self._searched = max(self._searched, last)
            yield
