"""YuniKorn's queues as a tree of ours, with their order, preemption within fences, and limits on users and groups.

Each user and group is an account of its own, which every queue above the pods keeps.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import msgspec

from moorage.core.api import (
    CLUSTER,
    NAMESPACE,
    Account,
    Amounts,
    Applicant,
    Cause,
    Claim,
    Lookup,
    Queue,
    QueueInfo,
    Share,
    Sharing,
    Victim,
    View,
    Vote,
    Voter,
    format_amount,
    in_cluster,
    of_cluster,
)
from moorage.integrations.shared.policies import water_fill
from moorage.integrations.shared.schema import Quantities, amounts, whole_number
from moorage.integrations.yunikorn.config import Config, ConfigSource, EffectiveConfig, Limit, QueueEntry
from moorage.integrations.yunikorn.identity import User
from moorage.integrations.yunikorn.keys import PREFIX, ROOT, ours, theirs

# It ends the name of a parent that a rule has made. That has no template, and another rule may make a leaf of its name.
_MADE_PARENT = "."


def declared(lookup: Lookup, source: ConfigSource) -> Iterator[Queue]:
    if (effective := source.read(lookup)).given:
        yield from (_queue(entry, effective) for entry in effective.config.entries.values())


def dynamic(name: str, lookup: Lookup, source: ConfigSource) -> Queue | None:
    """Return a queue that a placement rule makes, and that the file does not have."""
    if (path := theirs(name)) == name or not f"{path}.".startswith(f"{ROOT}."):
        return None
    effective = source.read(lookup)
    if path.endswith(_MADE_PARENT):
        return _queue(QueueEntry(path.removesuffix(_MADE_PARENT), leaf=False), effective)
    entry = effective.config.entry(path)
    try:
        return _queue(entry if path == ROOT else _with_quota(entry, lookup), effective)
    except ValueError as error:
        return replace(_queue(entry, effective), problem=str(error))


def _queue(entry: QueueEntry, effective: EffectiveConfig) -> Queue:
    queue = Queue(
        name=ours(entry.path),
        parent=_parent(entry.path, effective.config),
        guarantee=in_cluster(
            {name: min(amount, entry.most.get(name, amount)) for name, amount in entry.guaranteed.items()}
        ),
        limit=in_cluster(entry.most),
        max_running=entry.applications or None,
        order="Fair" if entry.fair else "FIFO",
        details=entry,
    )
    if entry.path != ROOT:
        return queue
    preemption = "AcrossQueues" if effective.config.preempts else "Never"
    return replace(queue, apart=True, sharing="YuniKorn", preemption=preemption, problem=effective.problem)


def _parent(path: str, config: Config) -> str:
    parent = path.rpartition(".")[0]
    return parent and ours(parent if parent in config.entries else parent + _MADE_PARENT)


def _with_quota(entry: QueueEntry, lookup: Lookup) -> QueueEntry:
    """Give a queue that has a namespace's name the quota in that one's annotations, in place of the template's."""
    if (namespace := lookup.get(NAMESPACE, entry.path.rpartition(".")[2])) is None:
        return entry
    said = {key.removeprefix(f"{PREFIX}namespace."): value for key, value in namespace.annotations.items()}
    legacy = {name: said[f"max.{name}"] for name in ("cpu", "memory") if f"max.{name}" in said}
    where = f"namespace {namespace.name}: {PREFIX}namespace."
    return replace(
        entry,
        most=_resources(said.get("quota"), f"{where}quota") or amounts(legacy, f"{where}max") or entry.most,
        guaranteed=_resources(said.get("guaranteed"), f"{where}guaranteed") or entry.guaranteed,
        applications=max(whole_number(said.get("maxApps"), 0), 0) or entry.applications,
    )


def _resources(text: str | None, where: str) -> dict[str, int]:
    with suppress(msgspec.DecodeError):
        return amounts(msgspec.json.decode(text or "{}", type=Quantities), where)
    raise ValueError(f'{where}: expected JSON such as {{"cpu": "4", "memory": "8Gi"}}')


_PLAIN = QueueEntry("")


def safe_until(victim: Victim, view: View) -> float | None:
    """Protect a victim for ever, unless the preemption would restore a guarantee and no fence is in the way."""
    if not isinstance(victim.queue.spec.details, QueueEntry) or victim.asker is None:
        return None
    ours, theirs = ([_entry(queue) for queue in each.path] for each in (victim.asker, victim.queue))
    shared = {entry.path for entry in ours} & {entry.path for entry in theirs}
    up, down = ([entry for entry in ancestry if entry.path not in shared] for ancestry in (ours, theirs[::-1]))
    fenced = any(entry.preemption == "fence" for entry in up)
    entitled = any(entry.guaranteed for entry in up)
    # As in YuniKorn, the offset and the fence of the queue where the two paths meet count for the asker alone.
    outranks = _outranks(victim.asker_priority, victim.pod.priority, ours[: len(up) + 1], down)
    return None if entitled and outranks and theirs[0].preemption != "disabled" and not fenced else math.inf


def _outranks(priority: int, victims: int, up: Sequence[QueueEntry], down: Sequence[QueueEntry]) -> bool:
    """Compare priorities along the path between two queues. Equal is enough, and a fence shows only its offset."""
    for entry in up:
        priority = entry.offset + (0 if entry.priority_fence else priority)
    for entry in down:
        if entry.priority_fence:
            return entry.offset <= priority
        priority -= entry.offset
    return victims <= priority


def _entry(queue: QueueInfo) -> QueueEntry:
    return entry if isinstance(entry := queue.spec.details, QueueEntry) else _PLAIN


def _priority(queue: QueueInfo) -> float:
    entry, children = _entry(queue), queue.children
    if (top := queue.top_priority) is None:
        return -math.inf
    highest = max(map(_priority, children)) if children else top
    return min(max(entry.offset + (0 if entry.priority_fence else highest), -(2**31)), 2**31 - 1)


def _order(queue: QueueInfo, view: View) -> tuple[float, ...]:
    """Order siblings by priority and by share, and then put first the one that has more pending."""
    entry, path, share = _entry(queue), queue.path, 0.0
    for name, amount in of_cluster(queue.usage).items():
        maxima = (most[name] for each in path if name in (most := _entry(each).most))
        measure = entry.guaranteed[name] if name in entry.guaranteed else next(maxima, view.capacity((CLUSTER, name)))
        share = max(share, amount / measure if measure else 1)
    priority, pending = -_priority(queue), (*of_cluster(queue.pending).items(), *queue.stuck.items())
    wanted = sum(amount / (view.capacity((CLUSTER, name)) or 1) for name, amount in pending)
    by_priority = len(path) < 2 or _entry(path[1]).by_priority
    return (priority, share, -wanted) if by_priority else (share, priority, -wanted)


def _divide(account: Account, total: int, wants: Sequence[tuple[QueueInfo, int]], view: View) -> list[Share]:
    """Divide an account evenly above the guarantees. This is only shown: no claim goes by it."""
    return water_fill(total, [(min(queue.guaranteed(account), want), want, 1) for queue, want in wants])


def _claim(queue: QueueInfo, usage: Amounts, asking: bool) -> Claim:
    """Judge usage by the guarantee. A queue with none neither gives a right, nor blocks one from above or below."""
    guaranteed = _entry(queue).guaranteed
    if within := [amount <= guaranteed[name] for name, amount in of_cluster(usage).items() if name in guaranteed]:
        return Claim.GUARANTEED if all(within) else Claim.BORROWED
    if not asking:
        return Claim.BORROWED
    above = (name for each in queue.path[1:] for name in _entry(each).guaranteed if (CLUSTER, name) in usage)
    return Claim.GUARANTEED if queue.children or any(above) else Claim.BORROWED


SHARING = Sharing(name="YuniKorn", divide=_divide, order=_order, claim=_claim, by_default=False, keeps_turns=True)

# With the space, no pool can have such a name.
_USER, _GROUP = "user ", "group "


def accounts_of(who: User, path: str, config: Config) -> tuple[str, ...]:
    """Return the user's account, and that of one group: the first that a limit names, from the queue upwards."""
    if not config.has_limits:
        return ()
    named = (
        name
        for entry in config.ancestry(path)
        for name in entry.group_limits
        if name in who.groups or (name == "*" and who.groups)
    )
    group = next(named, None)
    return (_USER + who.user,) if group is None else (_USER + who.user, _GROUP + group)


def _has_limits(queue: QueueInfo) -> bool:
    return isinstance(entry := queue.spec.details, QueueEntry) and bool(entry.user_limits or entry.group_limits)


def _limit(entry: QueueEntry, account: str) -> Limit | None:
    if account.startswith(_GROUP):
        return entry.group_limits.get(account.removeprefix(_GROUP))
    return entry.user_limits.get(account.removeprefix(_USER)) or entry.user_limits.get("*")


def _vote(applicant: Applicant, view: View) -> Vote | Cause:
    for queue in filter(_has_limits, applicant.queue.path):
        for account in applicant.workload.accounts:
            if (limit := _limit(queue.spec.details, account)) and (excess := _excess(applicant, queue, account, limit)):
                return Cause("OverUserLimit", f"in queue {queue.spec.name}, {account} {excess}")
    return Vote.ABSTAIN


def _excess(applicant: Applicant, queue: QueueInfo, account: str, limit: Limit) -> str:
    if limit.applications and not applicant.allocated and queue.running_in(account) >= limit.applications:
        return f"may run {limit.applications} application(s) at once"
    usage = queue.usage
    for name, most in sorted(limit.resources.items()):
        if (wanted := applicant.requests.get(name, 0)) and (taken := usage.get((account, name), 0)) + wanted > most:
            allowed, held, asked = (format_amount(name, each) for each in (most, taken, wanted))
            return f"is limited to {allowed} {name}, of which {held} are taken, and {asked} more are needed"
    return ""


VOTER = Voter(
    _vote,
    tier=0,
    when=lambda queue: isinstance(queue.spec.details, QueueEntry) and any(map(_has_limits, queue.path)),
    watches=lambda applicant, queue: _has_limits(queue),
)
