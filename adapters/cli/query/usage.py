"""`moorage usage`: hours and waits from the log or, with `--by`, the totals for chargeback."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import click
import msgspec

from moorage.adapters.cli.printing.tables import print_json, print_table
from moorage.adapters.cli.printing.text import note
from moorage.adapters.cli.query.client import connect
from moorage.adapters.cli.query.formats import duration, moment, print_csv
from moorage.core.api import GPU
from moorage.core.insight.answers import Hours, Interval, QueueUsage, Usage, UsageTotals
from moorage.core.insight.questions import AskTotals, AskUsage

_MOST_GAPS_SHOWN = 5


def usage(options: Mapping[str, Any]) -> None:
    period = {"namespace": options["namespace"] or "", "since": options["since"], "until": options["until"]}
    with connect(options) as client:
        report: Usage | UsageTotals
        if options["by"] is None:
            report = client.ask(AskUsage(**period), Usage)
        else:
            report = client.ask(AskTotals(**period, by=options["by"]), UsageTotals)
    caveats = [*_widened(report, options["since"], options["until"]), *_lacking(report)]
    if options["output"] == "json":
        print_json(report)
    elif options["output"] == "csv":
        _write_csv(report)
        # It goes to standard error, so that the file stays a table and nobody bills from it unwarned.
        for line in caveats:
            note(line)
    else:
        _print_waits(report) if isinstance(report, Usage) else _print_totals(report)
        for line in caveats:
            click.echo(line)


def _write_csv(report: Usage | UsageTotals) -> None:
    if isinstance(report, Usage):
        print_csv(QueueUsage.__struct_encode_fields__, map(msgspec.structs.astuple, report.items))
        return
    tree = ["parent", "subtotal"] if "queue" in report.by else []
    columns = [*report.by, *tree, "gpuHours", "cpuHours", "memoryGibHours"]
    others = sorted(report.total.hours.keys() - {GPU, "cpu", "memory"})
    rows = (msgspec.to_builtins(each) | {"subtotal": str(each.subtotal).lower()} for each in report.items)
    lines = ([*(row[name] for name in columns), *(row["hours"].get(name, 0) for name in others)] for row in rows)
    print_csv([*columns, *(f"{name} hours" for name in others)], lines)


def _print_totals(report: UsageTotals) -> None:
    parents = {each.queue: each.parent for each in report.items}

    summed = {each.queue for each in report.items if each.subtotal}

    def cell(row: Hours, key: str) -> str:
        depth, queue = 0, row.queue
        while key == "queue" and (queue := parents.get(queue)) and depth < len(parents):
            depth += 1
        if key == "queue" and row.queue in summed and not row.subtotal:
            return f"{'  ' * (depth + 1)}({row.queue} itself)"
        return "  " * depth + (getattr(row, key) or "-")

    def figures(row: Hours) -> list[str]:
        return [f"{hours:,.1f}" for hours in (row.gpu_hours, row.cpu_hours, row.memory_gib_hours)]

    rows = [[*(cell(row, key) for key in report.by), *figures(row)] for row in report.items]
    rows.append(["(all)", *[""] * (len(report.by) - 1), *figures(report.total)])
    columns = [*(key.upper() for key in report.by), "GPU-HOURS", "CPU-HOURS", "MEMORY GIB-HOURS"]
    print_table(f"From {moment(report.since)} to {moment(report.until)}", columns, rows)


def _print_waits(report: Usage) -> None:
    rows = (
        [
            "(all)" if each is report.total else each.queue,
            *(f"{hours:,.1f}" for hours in (each.gpu_hours, each.cpu_hours)),
            str(each.started),
            *map(duration, (each.median_wait, each.p95_wait, each.longest_wait)),
            str(each.evicted_pods),
            str(each.waiting),
        ]
        for each in (*report.items, report.total)
    )
    columns = ["QUEUE", "GPU-HOURS", "CPU-HOURS", "STARTED", "MEDIAN WAIT", "P95", "LONGEST", "PODS EVICTED", "WAITING"]
    print_table(f"From {moment(report.since)} to {moment(report.until)}", columns, rows)
    parts = (("GPUs", report.gpu_utilisation), ("cores", report.cpu_utilisation))
    if shares := " and ".join(f"{part:.1%} of the {what}" for what, part in parts if part is not None):
        click.echo(f"Pods held {shares}.")


def _widened(report: Usage | UsageTotals, since: datetime | None, until: datetime | None) -> list[str]:
    earlier = since and (since - datetime.fromisoformat(report.since)).total_seconds() > 1
    later = until and (datetime.fromisoformat(report.until) - until).total_seconds() > 1
    period = f"{moment(report.since)} to {moment(report.until)}"
    return [f"Before the log begins only whole UTC days are kept, so this is {period}."] if earlier or later else []


def _lacking(report: Usage | UsageTotals) -> list[str]:
    if not report.missing:
        return []
    lacking, when = duration(report.missing), _intervals(report.lacks)
    if isinstance(report, Usage):
        return [f"The log lacks {lacking} of this period, which is not counted: {when}. `--by queue` may have it."]
    return [f"The totals may be too low for {lacking} of this period, which was not watched or is not kept: {when}."]


def _intervals(intervals: Sequence[Interval]) -> str:
    shown = [f"{moment(each.since)} to {moment(each.until)}" for each in intervals[:_MOST_GAPS_SHOWN]]
    more = len(intervals) - len(shown)
    return ", ".join(shown) + (f" and {more} more" if more else "")
