"""Takes each question to what answers it, with the state of its moment. A long read is done a turn at a time."""

import time
from collections import OrderedDict
from http import HTTPStatus
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from moorage.adapters.query_worker.state_history import Archive, Past, Reading
from moorage.adapters.query_worker.wire import LogAddress, Reply, Request
from moorage.core.errors import MoorageError
from moorage.core.insight.answers import Answer, Explanation, Happening, Page, Ref
from moorage.core.insight.context import PacedPlanner, QueryContext
from moorage.core.insight.forecast.changes import amendable
from moorage.core.insight.forecast.explain import explain
from moorage.core.insight.history import feed
from moorage.core.insight.history.annals import Annals
from moorage.core.insight.history.usage import usage
from moorage.core.insight.listings.nodes import NodeMap
from moorage.core.insight.listings.overview import overview
from moorage.core.insight.listings.paging import Bookmark, page_of
from moorage.core.insight.listings.queues import queues
from moorage.core.insight.listings.workload_index import Roll
from moorage.core.insight.listings.workloads import workloads
from moorage.core.insight.questions import (
    AnyQuestion,
    AskEvents,
    AskExplanation,
    AskHistory,
    AskNodes,
    AskOverview,
    AskQueues,
    AskUsage,
    AskWhatIf,
    AskWorkloads,
    Paged,
    RefusedError,
)
from moorage.core.insight.targets import find, not_found
from moorage.core.model.quantity import timestamp
from moorage.core.policy import Policy
from moorage.core.ports import LogError
from moorage.core.replay import Until
from moorage.core.visibility import Visibility

TURN_SECONDS = 1.0
_MOST_UNFINISHED = 16
# Nobody has come back for it, and one who asks the same later wants a newer answer.
_ABANDONED_SECONDS = 30.0
# Clocks differ a little.
_FUTURE_SECONDS = 60.0


class _Memos(NamedTuple):
    policy: Policy
    planner: PacedPlanner
    roll: Roll
    nodes: NodeMap


class Router:
    def __init__(self, address: LogAddress) -> None:
        self._archive = Archive(address)
        self._annals, self._edition = Annals(self._archive), 0
        # By whether they follow the present, so that a look at the past does not make those start over.
        self._memos: dict[bool, _Memos] = {}
        self._unfinished: OrderedDict[bytes, tuple[Reading[Answer], float]] = OrderedDict()

    def reply(self, request: Request) -> Reply:
        try:
            if not request.visibility.sees(request.question.namespace):
                raise RefusedError(HTTPStatus.FORBIDDEN, f"you may not list pods in {request.question.namespace}")
            with self._archive.opened():
                return Reply(HTTPStatus.OK, msgspec.json.encode(self._take_a_turn(request)))
        except MoorageError as error:
            status = HTTPStatus.SERVICE_UNAVAILABLE if isinstance(error, LogError) else HTTPStatus.UNPROCESSABLE_ENTITY
            return Reply(
                error.status if isinstance(error, RefusedError) else status, str(error).encode(errors="replace")
            )

    def _take_a_turn(self, request: Request) -> Answer:
        if self._edition != self._archive.edition:
            self._annals, self._edition = Annals(self._archive), self._archive.edition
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
            answer: Answer = done.value
            return answer
        self._unfinished[key] = reading, time.monotonic()
        if len(self._unfinished) > _MOST_UNFINISHED:
            self._unfinished.popitem(last=False)
        raise RefusedError(HTTPStatus.ACCEPTED, "the log is still being read; ask the same again")

    def _answer(self, asked: AnyQuestion, visibility: Visibility, now: float) -> Reading[Answer]:
        now = max(now, self._archive.present.state.time)
        if isinstance(asked, AskEvents):
            return feed.events(self._archive, asked, visibility)
        if isinstance(asked, AskUsage):
            return (yield from usage(self._archive, asked, now, visibility))
        past, then = yield from self._moment(asked, now)
        memos = self._memos_for(past, present=then == now)
        context = QueryContext(past.state, then, memos.planner, visibility)
        match asked:
            case AskOverview():
                return overview(context, memos.roll.entries(past.state), self._archive.oldest, now)
            case AskQueues():
                return queues(context, asked)
            case AskNodes():
                return memos.nodes.page(context, asked)
            case AskWorkloads():
                return workloads(context, memos.roll.entries(past.state), asked)
            case AskWhatIf():
                # It brings in Kubernetes' schema, which takes longer than all else here.
                from moorage.core.insight.forecast.what_if import what_if

                return what_if(context, memos.roll, asked)
            case AskHistory():
                return (yield from self._history(asked, context))
            case AskExplanation():
                return (yield from self._explanation(asked, context))

    def _moment(self, asked: AnyQuestion, now: float) -> Reading[tuple[Past, float]]:
        archive = self._archive
        if isinstance(asked, Paged) and asked.continue_:
            bookmark = Bookmark.of(asked.continue_)
            if not archive.has(bookmark.seq, bookmark.time):
                raise RefusedError(HTTPStatus.GONE, "the log no longer has the moment of this list; begin it again")
            return (yield from archive.past(Until(seq=bookmark.seq))), bookmark.now
        if (at := getattr(asked, "at", None)) is None:
            if isinstance(asked, Paged):
                archive.remember(archive.present)
            return archive.present, now
        if (then := at.timestamp()) > now + _FUTURE_SECONDS:
            raise RefusedError(HTTPStatus.BAD_REQUEST, f"that time has yet to come; it is {timestamp(now, 'seconds')}")
        archive.require(then)
        # Times are shown, and so come back, in milliseconds.
        past = yield from archive.past(Until(time=then + 1e-3))
        return past, max(min(then, now), past.state.time)

    def _memos_for(self, past: Past, *, present: bool) -> _Memos:
        present |= past.state is self._archive.present.state
        if present not in self._memos or self._memos[present].policy is not past.policy:
            self._memos[present] = _Memos(
                past.policy, PacedPlanner(amendable(past.policy)), Roll(past.policy), NodeMap()
            )
        return self._memos[present]

    def _history(self, asked: AskHistory, context: QueryContext) -> Reading[Page[Happening]]:
        ref, state = Ref(kind=asked.kind, namespace=asked.namespace, name=asked.name), context.state
        chronicle = yield from self._annals.chronicle(ref, target := find(ref, state, context.policy), context.policy)
        entries = [each for each in chronicle.entries if each.seq <= state.seq]
        if not (entries or target):
            raise not_found(ref, state, context.policy)
        return page_of(
            entries, lambda each: replace(each, message=context.visibility.told(each.message)), asked, context
        )

    def _explanation(self, asked: AskExplanation, context: QueryContext) -> Reading[Explanation]:
        ref, state = Ref(kind=asked.kind, namespace=asked.namespace, name=asked.name), context.state
        if target := find(ref, state, context.policy):
            chronicle = yield from self._annals.if_ever_evicted(target, context.policy)
            eviction = yield from self._annals.last_eviction(chronicle, context)
            return replace(explain(context, target), eviction=eviction)
        chronicle = yield from self._annals.chronicle(ref, None, context.policy)
        if not (entries := [each for each in chronicle.entries if each.seq <= state.seq and each.about]):
            if chronicle.entries:
                message = (
                    f"{asked.kind}/{asked.name} did not exist yet; the log has it from {chronicle.entries[0].time}"
                )
                raise RefusedError(HTTPStatus.NOT_FOUND, message)
            raise not_found(ref, state, context.policy)
        return Explanation(
            as_of=context.moment,
            workload=chronicle.about,
            state="Gone",
            reason="Deleted",
            message=f"it was deleted at {entries[-1].time}",
            eviction=(yield from self._annals.last_eviction(chronicle, context)),
        )
