"""The answers that list one moment of the cluster: the overview, and pages of queues, workloads and nodes."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from http import HTTPStatus
from itertools import count, islice
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from moorage.core.framework.queues import Queue, QueueInfo
from moorage.core.framework.view import View
from moorage.core.insight.answers import (
    Balance,
    NodeDetail,
    NodeRow,
    Overview,
    Page,
    QueueRow,
    Quota,
    Reserved,
    Tenant,
    WorkloadRow,
    number,
    numbers,
)
from moorage.core.insight.context import QueryContext, cursor_of
from moorage.core.insight.questions import AskNodes, AskQueues, AskWorkloads, Paged, RefusedError
from moorage.core.insight.targets import key_of, ref_of
from moorage.core.insight.workload_index import Entry
from moorage.core.model.gpus import RESERVATIONS, GpuSeat, claimed_indexes, cost_of
from moorage.core.model.node import NO_USAGE, Node, NodeUsage
from moorage.core.model.objects import NAMESPACE
from moorage.core.model.pod import Pod
from moorage.core.model.quantity import timestamp
from moorage.core.model.queue import CLUSTER, Account, Amounts
from moorage.core.model.resources import total
from moorage.core.model.usage import HOUR_UNITS
from moorage.core.planning.quota.budgets import period_at
from moorage.core.visibility import Visibility

T = TypeVar("T")
Row = TypeVar("Row")

# The highest that a PriorityClass of the cluster's own may have, which the chart gives Moorage.
_SYSTEM_PRIORITY = 1_000_000_000

_NUMBER = "([0-9]{1,18})"
_MOST_SUBMITTERS = 10


class ContinueToken(NamedTuple):
    """Names the moment and the offset of a page, so that a list stands still while it is read.

    `time` is that of the record `seq`, and `now` that of the question.
    """

    seq: int
    time: float
    now: float
    offset: int

    @classmethod
    def of(cls, token: str) -> "ContinueToken":
        if (found := re.fullmatch("-".join([_NUMBER] * 4), token)) is None:
            raise RefusedError(HTTPStatus.BAD_REQUEST, "continue: it must be as the page before gave it")
        return cls(int(found[1]), int(found[2]) / 1e6, int(found[3]) / 1e6, int(found[4]))


def page_of(
    items: Sequence[T], row: Callable[[T], Row], asked: Paged, context: QueryContext, hidden: int = 0
) -> Page[Row]:
    """Return the page that was asked for. Only its items are made into rows."""
    first = ContinueToken.of(asked.continue_).offset if asked.continue_ else 0
    end, state = first + asked.limit, context.state
    token = f"{cursor_of(state.seq, state.time)}-{round(context.now * 1e6)}-{end}" if end < len(items) else ""
    rows = list(map(row, items[first:end]))
    return Page(as_of=context.moment, items=rows, total=len(items), hidden=hidden, continue_=token)


def _headline_resources(context: QueryContext) -> tuple[str, ...]:
    return "cpu", "memory", context.policy.devices.gpu.resource


def overview(context: QueryContext, entries: Iterable[Entry], oldest: float, now: float) -> Overview:
    view, visibility = context.planner.view(context.state), context.visibility
    states = [entry.status.state for entry in entries]
    return Overview(
        as_of=context.moment,
        oldest=timestamp(oldest),
        now=timestamp(now),
        namespaces=None if visibility.namespaces is None else sorted(visibility.namespaces),
        nodes=len(context.state.nodes),
        running=states.count("Running"),
        waiting=states.count("Waiting"),
        capacity=numbers({name: view.capacity((CLUSTER, name)) for name in _headline_resources(context)}),
        used=numbers({name: view.taken((CLUSTER, name)) for name in _headline_resources(context)}),
    )


def queues(context: QueryContext, asked: AskQueues) -> Page[QueueRow]:
    """List the tree of queues, each after its parent."""
    view = context.planner.view(context.state, context.now)
    tops = [queue for queue in view.queues() if len(queue.path) == 1]
    # A queue that does not exist, and that only some pods name, is not listed.
    shown = [each for each in tops if each.declared or each.running or (each.waiting and not each.problem)]
    shown = shown or [each for each in tops if not each.problem]
    return page_of(list(with_descendants(shown)), lambda queue: _queue_row(queue, context), asked, context)


def with_descendants(queues: Iterable[QueueInfo]) -> Iterator[QueueInfo]:
    for queue in queues:
        yield queue
        yield from with_descendants(queue.children)


def _queue_row(queue: QueueInfo, context: QueryContext) -> QueueRow:
    spec, usage, pending = queue.spec, queue.usage, queue.pending
    # A queue that admits jobs has its own quota for its share, in each flavor.
    share = queue.guarantee if spec.admission else _share(queue)
    accounts = {*usage, *pending, *queue.guarantee, *spec.limit}
    accounts |= {account for account in share if account[0] == CLUSTER and account[1] in _headline_resources(context)}
    # Its usage in a pool matters only where it has quota there. Other accounts can be named after users.
    kept = (each for each in accounts if each[0] == CLUSTER or each in queue.guarantee or each in spec.limit)
    quotas = [
        Quota(
            resource=resource,
            pool=pool,
            used=number(resource, usage.get(account := (pool, resource), 0)),
            pending=number(
                resource, pending.get((CLUSTER, resource) if _has_one_flavor(queue, account) else account, 0)
            ),
            guarantee=number(resource, guaranteed := queue.guaranteed(account)),
            share=number(resource, guaranteed if spec.admission else share.get(account, 0)),
            limit=number(resource, spec.limit[account]) if account in spec.limit else None,
        )
        for pool, resource in sorted(kept)
        if resource != "pods" or (pool, resource) in spec.limit
    ]
    return QueueRow(
        name=spec.name,
        parent=queue.path[1].spec.name if len(queue.path) > 1 else "",
        state=spec.state,
        problem=queue.problem,
        running=queue.running,
        waiting=queue.waiting,
        quotas=quotas,
        submitters=_submitters(queue, context),
        budgets=list(_balances(queue, context.now)),
        warnings=queue.warnings,
    )


def _submitters(queue: QueueInfo, context: QueryContext) -> str:
    """Name the namespaces that may submit, and count those that the asker may not see."""
    closed = [each.spec for each in queue.path if not _is_open_to_all(each.spec)]
    if not closed:
        return "every namespace"
    labels = {each.name: each.labels for each in context.state.objects(NAMESPACE.id).values()}
    known = {name for spec in closed for name in spec.namespaces or ()}
    known |= labels.keys() if any(spec.namespace_selector for spec in closed) else set()
    allowed = [
        name for name in sorted(known) if all(each.takes_work_from(name, labels.get(name, {})) for each in closed)
    ]
    shown = [name for name in allowed if context.visibility.sees(name)][:_MOST_SUBMITTERS]
    if more := len(allowed) - len(shown):
        shown.append(f"{more} {'more' if shown else 'other namespace(s)'}")
    return ", ".join(shown) or "no namespace"


def _is_open_to_all(spec: Queue) -> bool:
    selector = spec.namespace_selector
    return not selector.requirements if selector else spec.namespaces is None


def _balances(queue: QueueInfo, now: float) -> Iterator[Balance]:
    if budget := queue.spec.budget:
        renews = timestamp(period_at(budget.period, now).until)
        for name, hours in sorted(budget.hours.items()):
            whole, used = (
                round(float(each) / HOUR_UNITS.get(name, (name, 1))[1], 3) for each in (hours, queue.budget_used(name))
            )
            yield Balance(resource=name, period=budget.period, hours=whole, used=used, renews=renews)


def _share(queue: QueueInfo) -> Amounts:
    """Return its fair share. That of an isolated tree is the sum of its children's, by its own rules."""
    if not (queue.spec.apart and queue.children):
        return queue.fair_share()
    shares = [child.fair_share() for child in queue.children]
    return {account: sum(each.get(account, 0) for each in shares) for account in set[Account]().union(*shares)}


def _has_one_flavor(queue: QueueInfo, account: Account) -> bool:
    """Say whether this is the resource's only flavor. Pending work has no flavor yet, but must get that one."""
    return bool(queue.spec.admission) and [each for each in queue.guarantee if each[1] == account[1]] == [account]


def workloads(context: QueryContext, entries: Iterable[Entry], asked: AskWorkloads) -> Page[WorkloadRow]:
    """List the workloads that match. Those that wait are in the order of their turns."""
    state, visibility = context.state, context.visibility
    seen = matching = list(_matching(entries, asked, context.planner.view(state)))
    if visibility.namespaces is not None:
        seen = [each for each in matching if visibility.sees(each.target.ref.namespace)]
    # A count of the hidden ones would let their names be guessed.
    hidden, sought = 0 if asked.search else len(matching) - len(seen), asked.search.lower()
    if sought:
        seen = [each for each in seen if sought in f"{each.target.ref.namespace}/{each.target.ref.name}".lower()]
    places = context.planner.queue_positions(state, context.now)

    def place(entry: Entry) -> int | None:
        return places.get(pending.workload_key or "") if (pending := entry.status.pending) else None

    if asked.state == "Waiting":
        seen.sort(key=lambda entry: (place(entry) or len(places) + 1, entry.status.queue))
    return page_of(seen, lambda entry: _workload_row(entry, place(entry), context), asked, context, hidden)


def _matching(entries: Iterable[Entry], asked: AskWorkloads, view: View) -> Iterable[Entry]:
    @cache
    def within() -> set[str]:
        named = [queue for queue in view.queues() if queue.spec.name == asked.queue]
        return {asked.queue, *(queue.spec.name for queue in with_descendants(named))}

    if asked.state == "Waiting":
        entries = (each for each in entries if each.status.waits)
    elif asked.state:
        entries = (each for each in entries if each.status.state == asked.state)
    if asked.namespace:
        entries = (each for each in entries if each.target.ref.namespace == asked.namespace)
    if asked.queue:
        entries = (each for each in entries if each.status.queue in within())
    if asked.node:
        entries = (each for each in entries if any(member.pod.node == asked.node for member in each.status.placed))
    return entries


def _workload_row(entry: Entry, place: int | None, context: QueryContext) -> WorkloadRow:
    (target, status), state = entry, context.state
    live = [member.pod for member in target.members if not member.pod.finished]
    # A real pod that waits for its node stands beside the expected one that keeps its quota.
    pods = live if status.pending and status.pending.pod.expected else [pod for pod in live if not pod.expected]
    stop = target.job_state.admission_status.stop if target.job_state and target.job_state.admission_status else None
    starts = (state.starts.get(member.pod.key, member.pod.created) for member in status.placed)
    return WorkloadRow(
        workload=target.ref,
        queue=status.queue,
        state=status.state,
        priority=max((member.pod.priority for member in target.members), default=0),
        pods=len(pods) or len(target.members),
        placed=len(status.placed),
        requests=numbers(total(map(cost_of, pods))),
        created=timestamp(target.created),
        since=timestamp(min(starts, default=stop.time if stop else target.created)),
        place=place,
        reason=status.cause.reason,
        message=context.visibility.message_of(status.cause),
    )


_MOST_DEVICES = 256
_MOST_ROWS = 20_000


class NodeListing:
    """Lists nodes, and caches their rows, since most nodes do not change between two questions."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, Visibility], tuple[Node, NodeUsage, NodeRow]] = {}

    def page(self, context: QueryContext, asked: AskNodes) -> Page[NodeRow]:
        state = context.state
        held = {node for hold in state.holds.values() for node in hold.nodes}
        upcoming = [
            (
                each,
                Reserved(
                    name=each.name, start=timestamp(each.start), end=timestamp(each.end), queues=list(each.queues)
                ),
            )
            for each in sorted(context.planner.view(state).reservations(), key=lambda each: each.start)
            if context.now < each.end
        ]
        if len(self._rows) > _MOST_ROWS:
            self._rows.clear()

        def row(name: str) -> NodeRow:
            node, load, key = state.nodes[name], state.loads.get(name, NO_USAGE), (name, context.visibility)
            known = self._rows.get(key)
            if not (known and known[0] is node and known[1] is load and known[2].held == (name in held)):
                known = self._rows[key] = node, load, _node_row(node, context, held=name in held)
            reserved = [each for reservation, each in upcoming if reservation.covers(node)]
            detail = None if asked.detail is None else _node_detail(node, load, asked.detail.split(","), context)
            return replace(known[2], reservations=reserved, detail=detail) if reserved or detail else known[2]

        return page_of(sorted(state.nodes), row, asked, context)


def _node_detail(node: Node, load: NodeUsage, keys: Iterable[str], context: QueryContext) -> NodeDetail:
    def stays(pod: Pod) -> bool:
        if any(owner.kind in ("DaemonSet", "Node") for owner in pod.owners):
            return True
        is_of_the_system = pod.namespace == "kube-system" or pod.priority >= _SYSTEM_PRIORITY
        return is_of_the_system and not context.state.members[pod.key].membership and pod.namespace != RESERVATIONS

    taken = total(pod.requests for pod in load.pods if stays(pod))
    return NodeDetail(
        labels={key: node.labels[key] for key in keys if key in node.labels},
        taints=[{"key": each.key, "value": each.value, "effect": each.effect} for each in node.taints],
        offers=numbers({name: max(amount - taken.get(name, 0), 0) for name, amount in node.allocatable.items()}),
    )


def _node_row(node: Node, context: QueryContext, *, held: bool) -> NodeRow:
    state, types = context.state, context.policy.devices
    allocatable = types.with_partitions(node.allocatable)
    gpus = min(allocatable.get(types.gpu.resource, 0), _MOST_DEVICES)
    # A reservation pod only keeps a device for those who share it.
    pods = [pod for pod in state.loads.get(node.name, NO_USAGE).pods if pod.namespace != RESERVATIONS]
    devices = _devices(pods, node, types.gpu.resource, gpus) if gpus else {}
    by_owner: dict[tuple[str, str], list[Pod]] = defaultdict(list)
    for pod in pods:
        member = state.members[pod.key]
        shown = member.membership and context.visibility.sees(pod.namespace)
        by_owner[member.membership.queue if member.membership else "", key_of(member) if shown else ""].append(pod)
    tenants = [
        Tenant(
            queue=queue,
            workload=ref_of(key) if key else None,
            pods=len(own),
            requests=numbers(total(map(cost_of, own))),
            devices=[each for pod in own for each in devices.get(pod.key, ())],
        )
        for (queue, key), own in sorted(by_owner.items())
    ]
    return NodeRow(
        name=node.name,
        gpu_model=types.model_on(node),
        gpus=gpus,
        cordoned=node.unschedulable,
        down=node.is_down,
        held=held,
        allocatable=numbers(allocatable),
        used=numbers(total(map(cost_of, pods))),
        tenants=tenants,
    )


def _devices(pods: list[Pod], node: Node, resource: str, gpus: int) -> dict[str, list[tuple[int, float]]]:
    """Assign GPU indexes for display: shared GPUs first, then whole ones by pod age, so that few move as pods come."""
    if node.devices and len(node.devices.by_resource.get(resource, ())) == gpus:
        # Claims name their devices. Where there are partitions, more are listed than can be shown.
        claimed = {pod.key: claimed_indexes(pod, node, [resource]) for pod in pods}
        users = Counter(index for indexes in claimed.values() for index in indexes)
        return {key: [(index, round(1 / users[index], 3)) for index in indexes] for key, indexes in claimed.items()}
    seats = {pod.key: seat for pod in pods if (seat := GpuSeat.of(pod))}
    slots = {slot: at for at, slot in enumerate(sorted({slot for seat in seats.values() for slot in seat.slots}))}
    devices = {key: [(slots[slot], round(float(seat.part), 3)) for slot in seat.slots] for key, seat in seats.items()}
    free = islice(count(len(slots)), max(gpus - len(slots), 0))
    for pod in sorted((pod for pod in pods if pod.key not in seats), key=lambda pod: pod.created):
        devices[pod.key] = [(device, 1.0) for device in islice(free, min(int(cost_of(pod).get(resource, 0)), gpus))]
    return devices
