"""The list of workloads, filtered and in their order of waiting."""

from collections.abc import Iterable
from functools import cache

from moorage.core.insight.answers import Page, WorkloadRow, numbers
from moorage.core.insight.context import QueryContext
from moorage.core.insight.listings.paging import page_of
from moorage.core.insight.listings.queues import with_descendants
from moorage.core.insight.listings.workload_index import Entry
from moorage.core.insight.questions import AskWorkloads
from moorage.core.model.gpus import cost_of
from moorage.core.model.quantity import timestamp
from moorage.core.model.resources import total
from moorage.core.planning.view import View


def workloads(context: QueryContext, entries: Iterable[Entry], asked: AskWorkloads) -> Page[WorkloadRow]:
    state, visibility = context.state, context.visibility
    matching = list(_matching(entries, asked, context.planner.view(state)))
    seen = (
        matching
        if visibility.namespaces is None
        else [each for each in matching if visibility.sees(each.target.ref.namespace)]
    )
    # A count of the hidden ones would let their names be guessed.
    hidden, sought = 0 if asked.search else len(matching) - len(seen), asked.search.lower()
    if sought:
        seen = [each for each in seen if sought in f"{each.target.ref.namespace}/{each.target.ref.name}".lower()]
    places = context.planner.places(state, context.now)

    def place(entry: Entry) -> int | None:
        return places.get(pending.workload_key or "") if (pending := entry.situation.pending) else None

    if asked.state == "Waiting":
        seen.sort(key=lambda entry: (place(entry) or len(places) + 1, entry.situation.queue))
    return page_of(seen, lambda entry: _workload_row(entry, place(entry), context), asked, context, hidden)


def _matching(entries: Iterable[Entry], asked: AskWorkloads, view: View) -> Iterable[Entry]:
    @cache
    def within() -> set[str]:
        named = [queue for queue in view.queues() if queue.spec.name == asked.queue]
        return {asked.queue, *(queue.spec.name for queue in with_descendants(named))}

    if asked.state == "Waiting":
        entries = (each for each in entries if each.situation.waits)
    elif asked.state:
        entries = (each for each in entries if each.situation.state == asked.state)
    if asked.namespace:
        entries = (each for each in entries if each.target.ref.namespace == asked.namespace)
    if asked.queue:
        entries = (each for each in entries if each.situation.queue in within())
    if asked.node:
        entries = (each for each in entries if any(member.pod.node == asked.node for member in each.situation.placed))
    return entries


def _workload_row(entry: Entry, place: int | None, context: QueryContext) -> WorkloadRow:
    (target, situation), state = entry, context.state
    live = [member.pod for member in target.members if not member.pod.finished]
    # A real pod that waits for its node stands beside the expected one that keeps its quota.
    pods = live if situation.pending and situation.pending.pod.expected else [pod for pod in live if not pod.expected]
    stop = target.job_state.admission_status.stop if target.job_state and target.job_state.admission_status else None
    starts = (state.starts.get(member.pod.key, member.pod.created) for member in situation.placed)
    return WorkloadRow(
        workload=target.ref,
        queue=situation.queue,
        state=situation.state,
        priority=max((member.pod.priority for member in target.members), default=0),
        pods=len(pods) or len(target.members),
        placed=len(situation.placed),
        requests=numbers(total(map(cost_of, pods))),
        created=timestamp(target.created),
        since=timestamp(min(starts, default=stop.time if stop else target.created)),
        place=place,
        reason=situation.cause.reason,
        message=context.visibility.told(situation.cause.message),
    )
