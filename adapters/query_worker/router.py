"""Routes each question to the code in `core.insight` that answers it, with the state of its moment.

It supplies what core may not have: the log store, the installed plugins and the clocks.
"""

import logging
import signal
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from http import HTTPStatus
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from moorage.adapters.query_worker.wire import LogAddress, Reply, Request
from moorage.adapters.registry import installed, load_policy, logged_policy, registry_of
from moorage.core.errors import MoorageError
from moorage.core.insight.answers import Answer, Explanation, Happening, Page, Ref
from moorage.core.insight.context import DeadlinePlanner, QueryContext
from moorage.core.insight.dialects import InstalledDialects
from moorage.core.insight.forecast.changes import with_queue_overrides
from moorage.core.insight.forecast.explain import explain
from moorage.core.insight.forecast.what_if import Proposal, what_if
from moorage.core.insight.history.events import events_after
from moorage.core.insight.history.state_history import LoggedState, LongRead, StateHistory
from moorage.core.insight.history.totals import totals
from moorage.core.insight.history.usage import usage
from moorage.core.insight.history.workload_history import HistoryCache
from moorage.core.insight.listings import ContinueToken, NodeListing, overview, page_of, queues, workloads
from moorage.core.insight.questions import (
    AskEvents,
    AskExplanation,
    AskHistory,
    AskNodes,
    AskOverview,
    AskQueues,
    AskSubresource,
    AskTotals,
    AskUsage,
    AskWhatIf,
    AskWorkloads,
    Paged,
    Query,
    RefusedError,
)
from moorage.core.insight.subresources import subresource
from moorage.core.insight.targets import find, not_found
from moorage.core.insight.workload_index import WorkloadIndex
from moorage.core.model.quantity import timestamp
from moorage.core.policy import Policy
from moorage.core.ports import LogError
from moorage.core.replay import Until
from moorage.core.visibility import Visibility

log = logging.getLogger(__name__)

TURN_SECONDS = 1.0
_DECODING_SECONDS = 5.0
_WALL_SECONDS_PER_CPU_SECOND = 3
_MOST_UNFINISHED = 16
# A paused read is dropped after this long: whoever asks the same later wants a newer answer.
_ABANDONED_SECONDS = 30.0
# Clocks differ a little.
_FUTURE_SECONDS = 60.0

_Answer = Answer | dict[str, Any]


class _Caches(NamedTuple):
    """What is kept from one question to the next, for one policy."""

    policy: Policy
    planner: DeadlinePlanner
    workloads: WorkloadIndex
    nodes: NodeListing


class Router:
    """Answers questions from one log. A long read runs for `TURN_SECONDS`, and resumes when the same is asked again.

    There is one set of caches for the present and one for the past, so that a look at the past does not reset the
    first.
    """

    def __init__(self, address: LogAddress) -> None:
        self._states = StateHistory(address.open, partial(logged_policy, note=log.warning))
        self._histories, self._generation = HistoryCache(self._states), 0
        self._caches: dict[bool, _Caches] = {}
        self._unfinished: OrderedDict[bytes, tuple[LongRead[_Answer], float]] = OrderedDict()

    def reply(self, request: Request) -> Reply:
        try:
            if not request.visibility.sees(request.question.namespace):
                raise RefusedError(HTTPStatus.FORBIDDEN, f"you may not list pods in {request.question.namespace}")
            with self._states.opened():
                return Reply(HTTPStatus.OK, msgspec.json.encode(self._take_a_turn(request)))
        except MoorageError as error:
            status = HTTPStatus.SERVICE_UNAVAILABLE if isinstance(error, LogError) else HTTPStatus.UNPROCESSABLE_ENTITY
            status = error.status if isinstance(error, RefusedError) else status
            return Reply(status, str(error).encode(errors="replace"))

    def _take_a_turn(self, request: Request) -> _Answer:
        if self._generation != self._states.generation:
            self._histories, self._generation = HistoryCache(self._states), self._states.generation
            self._unfinished.clear()
        key, began = msgspec.json.encode((request.question, request.visibility), order="sorted"), time.monotonic()
        reading, left_at = self._unfinished.pop(key, (None, 0.0))
        if reading is None or began > left_at + _ABANDONED_SECONDS:
            reading = self._answer(request.question, request.visibility, request.now)
        try:
            next(reading)
            while time.monotonic() < began + TURN_SECONDS:
                next(reading)
        except StopIteration as done:
            answer: _Answer = done.value
            return answer
        self._unfinished[key] = reading, time.monotonic()
        if len(self._unfinished) > _MOST_UNFINISHED:
            self._unfinished.popitem(last=False)
        raise RefusedError(HTTPStatus.ACCEPTED, "the log is still being read; ask the same again")

    def _answer(self, asked: Query, visibility: Visibility, now: float) -> LongRead[_Answer]:
        now = max(now, self._states.present.state.time)
        if isinstance(asked, AskEvents):
            return events_after(self._states, asked, visibility)
        if isinstance(asked, AskUsage):
            return (yield from usage(self._states, asked, now, visibility))
        if isinstance(asked, AskTotals):
            return (yield from totals(self._states, asked, now, visibility))
        past, then = yield from self._moment(asked, now)
        caches = self._caches_for(past, present=then == now)
        dialects = InstalledDialects(_serving_all, _delegated_by)
        context = QueryContext(past.state, then, caches.planner, visibility, dialects)
        match asked:
            case AskOverview():
                return overview(context, caches.workloads.entries(past.state, context), self._states.oldest, now)
            case AskQueues():
                return queues(context, asked)
            case AskNodes():
                return caches.nodes.page(context, asked)
            case AskWorkloads():
                return workloads(context, caches.workloads.entries(past.state, context), asked)
            case AskWhatIf():
                return what_if(context, caches.workloads, _proposal(asked, context))
            case AskSubresource():
                return subresource(context, asked)
            case AskHistory():
                return (yield from self._history(asked, context))
            case AskExplanation():
                return (yield from self._explanation(asked, context))

    def _moment(self, asked: Query, now: float) -> LongRead[tuple[LoggedState, float]]:
        """Return the state that a question is about, and its time."""
        states = self._states
        if isinstance(asked, Paged) and asked.continue_:
            token = ContinueToken.of(asked.continue_)
            if not states.has(token.seq, token.time):
                raise RefusedError(HTTPStatus.GONE, "the log no longer has the moment of this list; begin it again")
            return (yield from states.past(Until(seq=token.seq))), token.now
        if (at := getattr(asked, "at", None)) is None:
            if isinstance(asked, Paged):
                states.remember(states.present)
            return states.present, now
        if (then := at.timestamp()) > now + _FUTURE_SECONDS:
            raise RefusedError(HTTPStatus.BAD_REQUEST, f"that time has yet to come; it is {timestamp(now, 'seconds')}")
        states.require(then)
        # Times are shown, and so come back, in milliseconds.
        past = yield from states.past(Until(time=then + 1e-3))
        return past, max(min(then, now), past.state.time)

    def _caches_for(self, past: LoggedState, *, present: bool) -> _Caches:
        present |= past.state is self._states.present.state
        if present not in self._caches or self._caches[present].policy is not past.policy:
            planner = DeadlinePlanner(with_queue_overrides(past.policy), _start_timer)
            self._caches[present] = _Caches(past.policy, planner, WorkloadIndex(), NodeListing())
        return self._caches[present]

    def _history(self, asked: AskHistory, context: QueryContext) -> LongRead[Page[Happening]]:
        ref, state = Ref(kind=asked.kind, namespace=asked.namespace, name=asked.name), context.state
        history = yield from self._histories.history(ref, target := find(ref, state, context.policy), context.policy)
        entries = [each for each in history.entries if each.seq <= state.seq]
        if not (entries or target):
            raise not_found(ref, context)
        return page_of(entries, lambda each: history.as_seen(each, context.visibility), asked, context)

    def _explanation(self, asked: AskExplanation, context: QueryContext) -> LongRead[Explanation]:
        ref, state = Ref(kind=asked.kind, namespace=asked.namespace, name=asked.name), context.state
        if target := find(ref, state, context.policy):
            history = yield from self._histories.if_ever_evicted(target, context.policy)
            eviction = yield from self._histories.last_eviction(history, context)
            return replace(explain(context, target), eviction=eviction)
        history = yield from self._histories.history(ref, None, context.policy)
        if not (entries := [each for each in history.entries if each.seq <= state.seq and each.about]):
            if history.entries:
                message = f"{asked.kind}/{asked.name} did not exist yet; the log has it from {history.entries[0].time}"
                raise RefusedError(HTTPStatus.NOT_FOUND, message)
            raise not_found(ref, context)
        return Explanation(
            as_of=context.moment,
            workload=history.about,
            state="Gone",
            reason="Deleted",
            message=f"it was deleted at {entries[-1].time}",
            eviction=(yield from self._histories.last_eviction(history, context)),
        )


def _start_timer(seconds: float) -> Callable[[], bool]:
    """Count CPU time, since a busy machine leaves this process little of it. The wall clock sets a looser limit."""
    cpu, wall = time.process_time() + seconds, time.monotonic() + _WALL_SECONDS_PER_CPU_SECOND * seconds
    return lambda: time.process_time() > cpu or time.monotonic() > wall


def _proposal(asked: AskWhatIf, context: QueryContext) -> Proposal:
    # This imports Kubernetes' schema, which takes longer than all the other imports together.
    from moorage.adapters.simulator.arrivals import to_arrivals

    with _interrupted_after(_DECODING_SECONDS):
        return Proposal(asked, context, partial(to_arrivals, in_cluster=True))


class _Interrupted(BaseException):
    """Not an Exception, so that no plugin's handler takes it for a failure of its own."""


@contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    """Interrupt the decoding of manifests by a signal. It has no steps to stop between, but touches no cache."""

    def cut_off(*_: object) -> None:
        raise _Interrupted

    former = signal.signal(signal.SIGPROF, cut_off)
    try:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        yield
    except _Interrupted:
        raise RefusedError(HTTPStatus.UNPROCESSABLE_ENTITY, "the manifests take too long to read; send fewer") from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, former)


def _delegated_by(policy: Policy) -> set[str]:
    return _delegated(tuple(plugin.name for plugin in policy.record.plugins))


@cache
def _delegated(plugins: tuple[str, ...]) -> set[str]:
    points = installed()
    registry = registry_of(points[name] for name in plugins if name in points)
    return {system for name in plugins if name in points and (system := registry.about(name).delegates)}


@cache
def _serving_all() -> Policy | None:
    # A plugin that does not load may be one that the config switches off.
    with suppress(MoorageError):
        return load_policy(None, serve=None)[1]
    return None
