"""Hours for chargeback, by queue, user, namespace, pool, model or day, from the UsageRecords and the present state.

Those have whole days. A period that begins or ends within a day is exact if the log has that moment, and is otherwise
widened to the whole day.
"""

from collections.abc import Iterable, Iterator, Mapping
from http import HTTPStatus
from itertools import pairwise

from moorage.core.errors import did_you_mean
from moorage.core.fold.queues import translate
from moorage.core.fold.usage import day_records, recorded_through, unwatched, usage_of_day
from moorage.core.insight.answers import Hours, Interval, UsageTotals
from moorage.core.insight.history.state_history import LoggedState, LongRead, StateHistory
from moorage.core.insight.questions import USAGE_KEYS, AskTotals, RefusedError
from moorage.core.model.quantity import timestamp
from moorage.core.model.usage import DAY, DAYS_KEPT, HOUR_UNITS, Consumer, Period, Totals, add_usage, day_of, unpack
from moorage.core.planning.quota.tree import MOST_LEVELS
from moorage.core.replay import Until
from moorage.core.visibility import Visibility

HIDDEN = "(others)"

_Rows = dict[tuple[str, ...], dict[str, float]]


def totals(states: StateHistory, asked: AskTotals, now: float, visibility: Visibility) -> LongRead[UsageTotals]:
    present, keys = states.present, _keys(asked.by)
    kept_since = first_metered(present)
    until = min(asked.until.timestamp(), now) if asked.until else now
    since = asked.since.timestamp() if asked.since else min(kept_since, until)
    if until < since:
        raise RefusedError(HTTPStatus.BAD_REQUEST, "the period ends before it begins")
    before = {} if since <= kept_since else (yield from _of_day_until(states, present, since))
    last = {} if until <= kept_since else (yield from _of_day_until(states, present, until))
    since = day_of(since) if before is None else since
    until = min(day_of(until) + DAY, now) if last is None else until
    rows: _Rows = {}
    for day in range(int(day_of(max(since, kept_since, now - (DAYS_KEPT + 1) * DAY))), int(until) + 1, DAY):
        if day == day_of(until) and last is not None:
            used = last
        else:
            used = usage_of_day(present.state, present.policy, day, until) if day < until else {}
        add_usage(used, (before or {}).items() if day == day_of(since) else (), -1)
        date = {"day": timestamp(day)[:10]}
        for consumer, seconds in used.items():
            values = _as_seen(consumer, visibility)._asdict() | date
            _add(rows, tuple(values[key] for key in keys), seconds)
        yield
    lacks = _union(Period(max(each.since, since), min(each.until, until)) for each in _gaps(present, since, until))
    return UsageTotals(
        since=timestamp(since),
        until=timestamp(until),
        by=keys,
        items=_items(rows, keys, _parents(present, Period(since, until)), present),
        total=_hours({}, _sum(rows.values()), present),
        missing=round(sum(each.until - each.since for each in lacks), 3),
        lacks=intervals(lacks),
    )


def first_metered(logged: LoggedState) -> float:
    """Return when the totals begin."""
    return min((record.since for record in day_records(logged.state)), default=logged.state.metered_since)


def intervals(periods: Iterable[Period]) -> list[Interval]:
    return [Interval(timestamp(each.since), timestamp(each.until)) for each in _union(periods)]


def _keys(text: str) -> list[str]:
    keys = list(dict.fromkeys(key.strip().lower() for key in text.split(",")))
    if unknown := [key for key in keys if key not in USAGE_KEYS]:
        hint = did_you_mean(unknown[0], USAGE_KEYS)
        raise RefusedError(HTTPStatus.BAD_REQUEST, f"by: {unknown[0]!r} is not one of {', '.join(USAGE_KEYS)}{hint}")
    return keys


def _of_day_until(states: StateHistory, present: LoggedState, time: float) -> LongRead[Totals | None]:
    """Return what was used from the start of its day until this time, or None if that is no longer known."""
    then = present
    if day_of(time) < time < recorded_through(present.state, present.policy):
        if time < max(states.oldest, present.state.metered_since):
            return None
        then = yield from states.past(Until(time=time))
        # Just after a start with no log, the records have yet to be listed.
        if first_metered(then) > max(first_metered(present), day_of(time)):
            return None
    return usage_of_day(then.state, then.policy, day_of(time), time) if day_of(time) < time else {}


def _gaps(present: LoggedState, since: float, until: float) -> Iterator[Period]:
    """Yield the times for which the totals may be too low. They may overlap, and reach beyond the period."""
    state, shard = present.state, present.policy.record.shard or ""
    records = sorted(day_records(state), key=lambda record: record.since)
    own = [record for record in records if record.shard == shard]
    yield Period(since, own[0].since if own else state.metered_since)
    by_shard = pairwise(sorted(records, key=lambda record: record.shard))
    yield from (Period(earlier.through, later.since) for earlier, later in by_shard if earlier.shard == later.shard)
    for record in (each for each in records if each.since < until and since < each.through):
        yield from record.gaps if unpack(record.totals) is not None else [Period(record.since, record.through)]
    yield from unwatched(state, recorded_through(state, present.policy), until)


def _union(periods: Iterable[Period]) -> list[Period]:
    merged: list[Period] = []
    for each in sorted(period for period in periods if period.until - period.since >= 1e-3):
        if merged and each.since <= merged[-1].until:
            merged[-1] = Period(merged[-1].since, max(merged[-1].until, each.until))
        else:
            merged.append(each)
    return merged


def _as_seen(consumer: Consumer, visibility: Visibility) -> Consumer:
    return consumer if visibility.sees(consumer.namespace) else consumer._replace(user=HIDDEN, namespace=HIDDEN)


def _add(rows: _Rows, key: tuple[str, ...], seconds: Mapping[str, float]) -> None:
    rows[key] = _sum([rows.get(key, {}), seconds])


def _sum(amounts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    result: dict[str, float] = {}
    for each in amounts:
        for name, amount in each.items():
            result[name] = result.get(name, 0.0) + amount
    return result


def _items(rows: _Rows, keys: list[str], parents: Mapping[str, str], present: LoggedState) -> list[Hours]:
    """Make the rows. By queue, each parent gets rows that sum up its subtree, and comes before its children."""
    if "queue" not in keys:
        items = [_hours(dict(zip(keys, key, strict=True)), rows[key], present) for key in sorted(rows)]
        return [each for each in items if each.hours]
    at = keys.index("queue")
    paths = {queue: _path(queue, parents) for queue in {key[at] for key in rows}}
    paths |= {path[depth - 1]: path[:depth] for path in list(paths.values()) for depth in range(1, len(path))}
    subtotals: _Rows = {}
    for key, seconds in rows.items():
        for above in paths[key[at]][:-1]:
            _add(subtotals, (*key[:at], above, *key[at + 1 :]), seconds)
    for key in rows.keys() & subtotals.keys():
        _add(subtotals, key, rows[key])
    every = [(key, False, seconds) for key, seconds in rows.items()]
    every += [(key, True, seconds) for key, seconds in subtotals.items()]
    every.sort(key=lambda row: (row[0][:at], paths[row[0][at]], not row[1], row[0]))
    items = [
        _hours(dict(zip(keys, key, strict=True)), seconds, present, parents.get(key[at], ""), subtotal=is_subtotal)
        for key, is_subtotal, seconds in every
    ]
    return [each for each in items if each.hours]


def _parents(present: LoggedState, period: Period) -> dict[str, str]:
    """Give each queue's last parent in the period, so that moving a queue does not change a past bill."""
    parents: dict[str, str] = {}
    for record in sorted(day_records(present.state), key=lambda record: record.since):
        if period.since < record.through and record.since < period.until:
            parents |= record.parents
    if period.until < recorded_through(present.state, present.policy):
        return parents
    return parents | {name: queue.parent for name, queue in translate(present.state, present.policy).queues.items()}


def _path(queue: str, parents: Mapping[str, str]) -> tuple[str, ...]:
    """List the queue and those above it, from the top."""
    path = [queue]
    while (parent := parents.get(path[-1])) and parent not in path and len(path) < MOST_LEVELS:
        path.append(parent)
    return tuple(reversed(path))


def _hours(
    values: Mapping[str, str],
    seconds: Mapping[str, float],
    present: LoggedState,
    parent: str | None = None,
    *,
    subtotal: bool = False,
) -> Hours:
    every = (
        (name, round(each / 3600 / HOUR_UNITS.get(name, (name, 1))[1], 6)) for name, each in sorted(seconds.items())
    )
    hours = {name: amount for name, amount in every if amount > 0 and name != "pods"}
    return Hours(
        **values,
        parent=parent,
        subtotal=subtotal,
        gpu_hours=hours.get(present.policy.devices.gpu.resource, 0.0),
        cpu_hours=hours.get("cpu", 0.0),
        memory_gib_hours=hours.get("memory", 0.0),
        hours=hours,
    )
