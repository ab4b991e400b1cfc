"""`moorage sacct`, which reads the Jobs that are still kept."""

import re
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import click

from moorage.adapters.cli.jobs.slurm import Criteria, SlurmJobs, parse_ids, parse_states, split_list, users_of
from moorage.adapters.cli.options import connected
from moorage.adapters.cli.printing.kubectl_style import one_line
from moorage.core.errors import MoorageError
from moorage.integrations.slurm.accounting import (
    BRIEF_FIELDS,
    DEFAULT_FIELDS,
    Column,
    Table,
    accounted,
    accounting_rows,
)
from moorage.integrations.slurm.columns import Row
from moorage.integrations.slurm.elements import ACTIVE, State

_UNITS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_DATES = ("%Y-%m-%d", "%Y-%m-%dT%H:%M", "%Y-%m-%dT%H:%M:%S", "%m/%d/%y", "%m/%d/%y-%H:%M", "%m/%d/%y-%H:%M:%S")


def parse_moment(text: str, now: float) -> float:
    """Read a local time as sacct takes it. A time of day is today's."""
    today = datetime.fromtimestamp(now).astimezone().replace(hour=0, minute=0, second=0, microsecond=0)
    days = {"today": 0, "midnight": 0, "noon": 0.5, "tomorrow": 1}
    if text.lower() in days:
        return (today + timedelta(days[text.lower()])).timestamp()
    if match := re.fullmatch(r"now(?:([-+][0-9]{1,9})([a-z]*))?", text.lower()):
        for unit, size in _UNITS.items():
            if unit.startswith(match[2] or ""):
                return now + int(match[1] or 0) * size
    for layout in _DATES:
        for whole in (text, f"{today:%Y-%m-%d}T{text}"):
            with suppress(ValueError, OverflowError):
                return time.mktime(time.strptime(whole, layout))
    raise MoorageError(f"{text!r} is not a time such as 2026-01-05, 2026-01-05T09:00, 09:00 or now-2days")


class Window(NamedTuple):
    """The time in which a job must have been in one of the states, or with None in any."""

    start: float
    end: float
    states: Collection[State] | None

    def has(self, row: Row) -> bool:
        started, ended = row.span
        state, until = row.element.state, self.start if row.element.state in ACTIVE else ended or self.start
        if self.states is None:
            return row.submitted <= self.end and until >= self.start
        if state in self.states and state not in ACTIVE and self.start <= until <= self.end:
            return True
        if State.RUNNING in self.states and started and started <= self.end and until >= self.start:
            return True
        return State.PENDING in self.states and row.submitted <= self.end and (started or until) >= self.start


def _window(options: Mapping[str, Any], now: float) -> Window:
    """Apply Slurm's defaults. An end of now is left open, since the cluster's clock may be ahead of this one."""
    by_id, by_state, since = bool(options["jobs"]), options["state"] is not None, options["starttime"]
    start = 0 if by_id and since is None else parse_moment(since or ("now" if by_state else "midnight"), now)
    end = parse_moment(options["endtime"] or (since if by_state and since else "now"), now)
    if end != now and start > end:
        raise MoorageError("the start time is after the end time")
    return Window(start, float("inf") if end == now else end, parse_states(options["state"]) if by_state else None)


def sacct(options: Mapping[str, Any]) -> None:
    now = time.time()
    window = _window(options, now)
    fields = ",".join(options["format"]) or (BRIEF_FIELDS if options["brief"] else DEFAULT_FIELDS)
    delimiter = options["delimiter"] if options["parsable"] or options["parsable2"] else None
    table = Table([Column.parse(each) for each in fields.split(",") if each], delimiter, not options["parsable2"])
    # Steps have no rows, so the id of one matches nothing.
    ids = parse_ids([kept for each in options["jobs"] if (kept := re.sub(r"[0-9_]+\.\w+,?", "", each).rstrip(","))])
    everyone = options["allusers"] or (options["jobs"] and options["user"] is None)
    users = None if everyone else users_of(options["user"], options["user"] is None)
    criteria = Criteria(ids, users, split_list(options["name"]), split_list(options["partition"]), set(State))
    lines = [] if options["noheader"] else list(table.header())
    with connected(options) as (cluster, namespace):
        for elements in SlurmJobs(cluster, namespace, criteria).elements() if ids or not options["jobs"] else ():
            chosen = [each for each in map(accounted, elements) if window.has(Row(each, "", now))]
            lines += (table.line(row, one_line) for row in accounting_rows(chosen, now, fold=not options["array"]))
    for line in lines:
        click.echo(line)
