"""The list of workloads, filtered and in their order of waiting."""

from collections.abc import Iterable
from functools import cache

from moorage.adapters.insight.answers import Page, WorkloadRow, numbers
from moorage.adapters.insight.listings.paging import page_of
from moorage.adapters.insight.listings.queues import with_descendants
from moorage.adapters.insight.listings.roll import Entry
from moorage.adapters.insight.questions import AskWorkloads
from moorage.adapters.insight.standpoint import Standpoint
from moorage.core.model.gpus import cost_of
from moorage.core.model.quantity import timestamp
from moorage.core.model.resources import total
from moorage.core.planning.view import View


def workloads(standpoint: Standpoint, entries: Iterable[Entry], asked: AskWorkloads) -> Page[WorkloadRow]:
    state, sight = standpoint.state, standpoint.sight
    matching = list(_matching(entries, asked, standpoint.planner.view(state)))
    seen = (
        matching if sight.namespaces is None else [each for each in matching if sight.sees(each.target.ref.namespace)]
    )
    # A count of the hidden ones would let their names be guessed.
    hidden, sought = 0 if asked.search else len(matching) - len(seen), asked.search.lower()
    if sought:
        seen = [each for each in seen if sought in f"{each.target.ref.namespace}/{each.target.ref.name}".lower()]
    places = standpoint.planner.places(state, standpoint.now)

    def place(entry: Entry) -> int | None:
        return places.get(pending.workload_key or "") if (pending := entry.situation.pending) else None

    if asked.state == "Waiting":
        seen.sort(key=lambda entry: (place(entry) or len(places) + 1, entry.situation.queue))
    return page_of(seen, lambda entry: _workload_row(entry, place(entry), standpoint), asked, standpoint, hidden)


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


def _workload_row(entry: Entry, place: int | None, standpoint: Standpoint) -> WorkloadRow:
    (target, situation), state = entry, standpoint.state
    live = [member.pod for member in target.members if not member.pod.finished]
    # A real pod that waits for its node stands beside the expected one that keeps its quota.
    pods = live if situation.pending and situation.pending.pod.expected else [pod for pod in live if not pod.expected]
    stop = target.dossier.tenure.stop if target.dossier and target.dossier.tenure else None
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
        message=standpoint.sight.told(situation.cause.message),
    )
