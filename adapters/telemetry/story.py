"""One workload's trace, told stage by stage."""

from dataclasses import dataclass

from opentelemetry.trace import SpanContext, get_current_span

from moorage.adapters.telemetry.outlet import Outlet
from moorage.adapters.telemetry.spans import Attributes, Trace
from moorage.core.events import Admit, Bind, Record, Wait
from moorage.core.fold.workload_view import FAILED, WorkloadView

_MOST_NAMED = 16


@dataclass
class _Binds:
    """Those of one decision, while some have no outcome yet."""

    placement: SpanContext
    began: float
    unsettled: set[str]
    pods: int
    error: str = ""


class Story:
    def __init__(self, subject: WorkloadView, outlet: Outlet, *, shadow: bool) -> None:
        """It takes up from how the subject stands, whatever an earlier leader has told of it."""
        self.uid, self.created = subject.uid, subject.created
        seed = f"{'shadow/' if shadow else ''}{subject.key}/{self.uid or int(self.created)}"
        shared = {
            "moorage.workload": subject.key,
            "moorage.queue": subject.queue,
            "k8s.namespace.name": subject.key.partition("/")[0],
        }
        self.trace = Trace(outlet, seed, subject.annotations, shared)
        self._queued, self._running = subject.queued_since, subject.running_since
        self._placed, self._reason = 0.0, ""
        self._binds: list[_Binds] = []

    def begin(self) -> None:
        """A span is sent only once it has ended, so this one lets a workload be found meanwhile."""
        self.trace.send(self.trace.reserve("created", ""), "created", self.created, self.created)

    def wait(self, record: Record, wait: Wait) -> None:
        if wait.reason != self._reason:
            self._reason = wait.reason
            self.note(record, "waiting", {"moorage.reason": wait.reason, "moorage.message": wait.message})

    def note(self, record: Record, name: str, attributes: Attributes) -> SpanContext | None:
        """Tell a decision, with a link to the planner's cycle that made it."""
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
        """Only the `real` pods are bound. The others are expected, and only get room."""
        self._leave_queue(record.time)
        self._placed = record.time
        nodes = sorted({binding.node for binding in bind.bindings})
        attributes: Attributes = {"moorage.pods": len(bind.bindings), "moorage.nodes": nodes[:_MOST_NAMED]}
        if (placement := self.note(record, "placement", attributes)) and real:
            self._binds.append(_Binds(placement, record.time, real, len(real)))

    def settle(self, pod: str, now: float, error: str) -> None:
        if binds := next((each for each in self._binds if pod in each.unsettled), None):
            binds.unsettled.remove(pod)
            binds.error = binds.error or error
            if not binds.unsettled:
                self._binds.remove(binds)
                self._tell_binds(binds, now)

    def run(self, since: float) -> None:
        """The API server rounds the time down, which could put it before the placement."""
        if self._running is None:
            self._running = max(since, self._placed)

    def follow(self, subject: WorkloadView, now: float) -> None:
        if not subject.has_nodes:
            self._stop_running(now)
        if subject.under_way:
            self._leave_queue(now)
        elif self._queued is None:
            self._queued = now

    def end(self, now: float, outcome: str) -> None:
        for binds in self._binds:
            self._tell_binds(binds, now)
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

    def _tell_binds(self, binds: _Binds, now: float) -> None:
        context, attributes = self.trace.reserve("binding", binds.placement.span_id), {"moorage.pods": binds.pods}
        self.trace.send(context, "binding", binds.began, now, attributes, parent=binds.placement, error=binds.error)
