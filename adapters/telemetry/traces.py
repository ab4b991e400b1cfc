"""Turns the leader's records into one OpenTelemetry trace for each workload.

A trace is opened when a record first touches its workload, so a new leader need not scan the pods.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from opentelemetry.trace import SpanContext, get_current_span

from moorage.adapters.telemetry.exporter import Attributes, SpanSink, Trace
from moorage.core import events
from moorage.core.events import Admit, Bind, BindFailed, BindSucceeded, Evict, Held, Record, Released, Staged, Wait
from moorage.core.fold.workload_view import DELETED, FAILED, WorkloadView, workload_view_key
from moorage.core.model.objects import POD
from moorage.core.state.cluster import JOB, ClusterState

_MOST_NAMED = 16


@dataclass
class _Binds:
    """The binds of one decision, while some have no outcome yet."""

    placement: SpanContext
    began: float
    unsettled: set[str]
    pods: int
    error: str = ""


class WorkloadTrace:
    """One workload's open trace. Each method notes a step of its life, and sends the spans that this ends."""

    def __init__(self, workload: WorkloadView, sink: SpanSink, *, shadow: bool) -> None:
        """Continue from the workload's present state, whatever spans an earlier leader has sent."""
        self.uid, self.created = workload.uid, workload.created
        seed = f"{'shadow/' if shadow else ''}{workload.key}/{self.uid or int(self.created)}"
        shared = {
            "moorage.workload": workload.key,
            "moorage.queue": workload.queue,
            "k8s.namespace.name": workload.key.partition("/")[0],
        }
        self.trace = Trace(sink, seed, workload.annotations, shared)
        self._queued, self._running = workload.queued_since, workload.running_since
        self._placed, self._reason = 0.0, ""
        self._binds: list[_Binds] = []

    def begin(self) -> None:
        """Send the `created` span. Spans are sent only once they end, so this lets a workload be found meanwhile."""
        self.trace.send(self.trace.reserve("created", ""), "created", self.created, self.created)

    def wait(self, record: Record, wait: Wait) -> None:
        if wait.reason != self._reason:
            self._reason = wait.reason
            self.note(record, "waiting", {"moorage.reason": wait.reason, "moorage.message": wait.message})

    def note(self, record: Record, name: str, attributes: Attributes) -> SpanContext | None:
        """Send a decision's span, with a link to the planner's cycle that made it."""
        context, cycle = self.trace.reserve(name, (record.time, record.seq)), get_current_span().get_span_context()
        links = [cycle] if cycle.trace_flags.sampled else []
        self.trace.send(context, name, record.time, record.time, {"moorage.seq": record.seq, **attributes}, links=links)
        return context

    def admit(self, record: Record, admit: Admit) -> None:
        self._leave_queue(record.time)
        flavors = sorted({flavor for grant in admit.grants for flavor in grant.flavors.values()})
        pods = sum(grant.count for grant in admit.grants)
        self.note(record, "admission", {"moorage.pods": pods, "moorage.flavors": flavors[:_MOST_NAMED]})

    def place(self, record: Record, bind: Bind, real: set[str]) -> None:
        """Note a placement. Only the `real` pods are bound: the others are expected, and only get capacity."""
        self._leave_queue(record.time)
        self._placed = record.time
        nodes = sorted({binding.node for binding in bind.bindings})
        attributes: Attributes = {"moorage.pods": len(bind.bindings), "moorage.nodes": nodes[:_MOST_NAMED]}
        if (placement := self.note(record, "placement", attributes)) and real:
            self._binds.append(_Binds(placement, record.time, real, len(real)))

    def settle(self, pod: str, now: float, error: str) -> None:
        """Note the outcome of one pod's bind."""
        if binds := next((each for each in self._binds if pod in each.unsettled), None):
            binds.unsettled.remove(pod)
            binds.error = binds.error or error
            if not binds.unsettled:
                self._binds.remove(binds)
                self._send_binding_span(binds, now)

    def run(self, since: float) -> None:
        """Note that a pod runs. The API server rounds the time down, which could put it before the placement."""
        if self._running is None:
            self._running = max(since, self._placed)

    def follow(self, workload: WorkloadView, now: float) -> None:
        """End or begin the `queued` and `running` spans to match the workload's state."""
        if not workload.has_nodes:
            self._stop_running(now)
        if workload.under_way:
            self._leave_queue(now)
        elif self._queued is None:
            self._queued = now

    def end(self, now: float, outcome: str) -> None:
        for binds in self._binds:
            self._send_binding_span(binds, now)
        self._stop_running(now)
        # Between its last pod's end and its own, a job is not waiting for anything.
        if self._reason or self._queued == self.created:
            self._leave_queue(now)
        self.trace.finish(self.created, now, {"moorage.outcome": outcome}, FAILED if outcome == FAILED else "")

    def _leave_queue(self, now: float) -> None:
        if self._queued is not None:
            self.trace.add("queued", self._queued, now, {"moorage.reason": self._reason} if self._reason else None)
            self._queued, self._reason = None, ""

    def _stop_running(self, now: float) -> None:
        if self._running is not None:
            self.trace.add("running", self._running, now)
            self._running = None

    def _send_binding_span(self, binds: _Binds, now: float) -> None:
        context, attributes = self.trace.reserve("binding", binds.placement.span_id), {"moorage.pods": binds.pods}
        self.trace.send(context, "binding", binds.began, now, attributes, parent=binds.placement, error=binds.error)


# Its pods have become those of another workload, as when their job is seen after them.
_REGROUPED = "Regrouped"


class Traces:
    """A `RecordListener` that keeps the open traces, by workload key."""

    def __init__(self, sink: SpanSink) -> None:
        self._sink = sink
        self._open_traces: dict[str, WorkloadTrace] = {}
        self._term_began, self._shadow = 0.0, False

    def saw(self, record: Record, before: ClusterState, after: ClusterState) -> None:
        if isinstance(record.event, events.Started):
            self._open_traces, self._term_began, self._shadow = {}, record.time, record.event.shadow
            return
        self._add_spans(record, before)
        # By workload, one of its pods that changed, if any did.
        touched: dict[str, str] = {}
        for kind, key in _changes(record, before, after):
            if kind == JOB and (key in self._open_traces or key in before.workloads):
                touched.setdefault(key, "")
            elif kind == POD.id:
                touched |= dict.fromkeys(self._workloads_of(key, before, after), key)
        for key, pod in touched.items():
            self._follow(key, pod, record.time, before, after)

    def _workloads_of(self, pod: str, *states: ClusterState) -> Iterator[str]:
        """Yield the pod's workload in each state. A finished pod matters only to a trace that is still open."""
        for state in states:
            member = state.members.get(pod)
            if member and (key := workload_view_key(member)) and (key in self._open_traces or not member.pod.finished):
                yield key

    def _follow(self, key: str, pod: str, now: float, before: ClusterState, after: ClusterState) -> None:
        """Open, update or end the trace of a workload that has changed."""
        traced, workload = self._open_traces.get(key), WorkloadView.of(key, after)
        if outcome := workload.outcome:
            former = WorkloadView.of(key, before)
            regrouped = outcome == DELETED and pod in after.pods and former.job_state is None
            if not (traced or regrouped or former.outcome or _is_orphan(pod, before)):
                traced = self._open(former)
            if traced:
                del self._open_traces[key]
                traced.end(now, _REGROUPED if regrouped else outcome)
            return
        if traced and (traced.uid != workload.uid or workload.created < traced.created):
            self._open_traces.pop(key).end(now, _REGROUPED)
            traced = None
        if traced is None and not (traced := self._open_if_complete(workload, pod, before)):
            return
        if (observed := after.pods.get(pod)) and observed.node and not observed.finished:
            traced.run(observed.started or now)
        traced.follow(workload, now)

    def _open_if_complete(self, workload: WorkloadView, pod: str, before: ClusterState) -> WorkloadTrace | None:
        """Open a trace, unless a partial list may show a pod without its job, or a gang without its oldest pod.

        Those are opened at their first decision.
        """
        if _is_orphan(pod, workload.state):
            return None
        # The pod that changed may have been its eldest, or the last to know since when it runs.
        if workload_view_key(before.members.get(pod)) == workload.key:
            former = WorkloadView.of(workload.key, before)
            return self._open(workload if former.outcome else former)
        if workload.created < int(self._term_began) and (not workload.uid or workload.under_way):
            return None
        return self._open(workload)

    def _open(self, workload: WorkloadView) -> WorkloadTrace:
        traced = self._open_traces[workload.key] = WorkloadTrace(workload, self._sink, shadow=self._shadow)
        if workload.created >= self._term_began or workload.untouched:
            traced.begin()
        return traced

    def _trace_of(self, decided_for: str, state: ClusterState) -> WorkloadTrace | None:
        """Find or open the trace for a decision's workload, which may be one of several that its job has."""
        key: str | None = decided_for
        if decided_for not in state.jobs:
            workload_pods = state.workloads.get(decided_for)
            groups = workload_pods.groups.values() if workload_pods else ()
            key = workload_view_key(next((member for group in groups for member in group.values()), None))
        if key is None or key in self._open_traces:
            return self._open_traces.get(key or "")
        workload = WorkloadView.of(key, state)
        return None if workload.outcome else self._open(workload)

    def _add_spans(self, record: Record, before: ClusterState) -> None:
        match event := record.event:
            case BindSucceeded() | BindFailed():
                if traced := self._open_traces.get(workload_view_key(before.members.get(event.binding.pod)) or ""):
                    error = event.message if isinstance(event, BindFailed) else ""
                    traced.settle(event.binding.pod, record.time, error)
            case Evict():
                self._add_eviction_spans(record, event, before)
            case Wait() | Admit() | Bind() | Held() | Released() | Staged():
                if traced := self._trace_of(event.workload, before):
                    _add_decision_span(traced, record, before)

    def _add_eviction_spans(self, record: Record, evict: Evict, before: ClusterState) -> None:
        """Send a span for each victim workload and one for the preemptor, linked to each other."""
        members = filter(None, (before.members.get(victim.pod) for victim in evict.victims))
        victims: Counter[WorkloadTrace | None] = Counter()
        for workload, pods in Counter(member.workload_key or "" for member in members).items():
            victims[self._trace_of(workload, before)] += pods
        own = self._trace_of(evict.workload, before)
        if not evict.hold:
            victims[own] += 0
        mark, now = (record.time, record.seq), record.time
        why: Attributes = {"moorage.seq": record.seq, "moorage.ground": evict.ground.value}
        why = {**why, "moorage.message": evict.message}
        cause = own.trace.reserve("preemption", mark) if own and evict.hold else None
        effects = []
        for traced, pods in victims.items():
            if traced and (context := traced.trace.reserve("eviction", mark)):
                effects.append(context)
                attributes = {**why, "moorage.pods": pods, **({"moorage.for": evict.workload} if evict.hold else {})}
                traced.trace.send(context, "eviction", now, now, attributes, links=[cause] if cause else [])
        if own:
            own.trace.send(cause, "preemption", now, now, {**why, "moorage.pods": len(evict.victims)}, links=effects)


def _add_decision_span(traced: WorkloadTrace, record: Record, before: ClusterState) -> None:
    match record.event:
        case Wait() as wait:
            traced.wait(record, wait)
        case Admit() as admit:
            traced.admit(record, admit)
        case Bind() as bind:
            traced.place(record, bind, {binding.pod for binding in bind.bindings if binding.pod in before.pods})
        case Held(hold=hold) if hold.key not in before.holds:
            traced.note(record, "hold", {"moorage.purpose": hold.purpose.value, "moorage.pods": len(hold.places)})
        case Released(message=message):
            traced.note(record, "release", {"moorage.message": message})
        case Staged(step=step):
            traced.note(record, "stage", {"moorage.step": step.value})


def _is_orphan(pod: str, state: ClusterState) -> bool:
    """Say whether the pod's job has yet to be seen, or was deleted before it."""
    claim = state.ownerships.get(pod)
    return claim is not None and claim.orphan


def _changes(record: Record, before: ClusterState, after: ClusterState) -> Iterator[tuple[str, str]]:
    """Unlike `ChangeLog.since`, it also leads back to a change log that was empty, as a new leader's may be."""
    # The watch event that confirms a bind changes no member, and so leaves no change log.
    if isinstance(record.event, events.Observed):
        yield record.event.object.kind, record.event.object.key
    link = after.change_log
    while link.change is not None and link.earlier is not None and link.change is not before.change_log.change:
        yield link.change
        link = link.earlier
