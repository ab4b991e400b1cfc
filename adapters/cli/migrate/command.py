"""`moorage migrate`: says what would differ, refuses a switch that would do harm, and prints what was done."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import click
import msgspec

from moorage.adapters.cli.migrate.sides import Sides
from moorage.adapters.cli.migrate.switch import Switch
from moorage.adapters.cli.printing.manifests import print_manifests
from moorage.adapters.cli.printing.tables import print_json, print_table
from moorage.adapters.cli.printing.text import printable
from moorage.adapters.remote.cluster import Cluster, connection_of
from moorage.core.control.informer import QUIET_SECONDS
from moorage.core.errors import MoorageError
from moorage.core.handover.shadow import shadow_plan
from moorage.core.handover.snapshot import Snapshot
from moorage.core.handover.work import objections

_MOORAGE, _NOBODY = "moorage", "nobody"
_MOST_ROWS = 20


@dataclass(frozen=True)
class Options:
    """The command's options."""

    name: str
    kubeconfig: Path | None
    context: str | None
    namespace: str | None
    apply: bool
    undo: bool
    values: bool
    force: bool
    timeout: float
    output: str


class Report(msgspec.Struct, rename="camel"):
    """What would differ, and what was or would be changed. This is the JSON output."""

    system: str
    dry_run: bool
    in_charge: str = _NOBODY
    problems: list[str] = []
    differences: list[dict[str, Any]] = []
    evicted: dict[str, str] = {}
    admitted: dict[str, str] = {}
    waiting: dict[str, str] = {}
    changes: list[dict[str, str]] = []

    @property
    def harm(self) -> int:
        """How many findings need `--force`."""
        return len(self.evicted) + sum(each["blocks"] for each in self.differences)


class _RefusedError(MoorageError):
    """A switch is not made, because of what the report lists."""


def migrate(options: Options) -> None:
    sides, report = Sides(options.name), Report(options.name, dry_run=not (options.apply or options.undo))
    with Cluster(options.kubeconfig, options.context) as cluster:
        sides.connect(connection_of(cluster), options.namespace)
        if options.values:
            if options.output == "json":
                print_json(sides.chart_values())
            else:
                print_manifests([sides.chart_values()])
            return
        switch = Switch(sides, report.changes, dry_run=report.dry_run, force=options.force, timeout=options.timeout)
        report.in_charge = _in_charge(sides, switch)
        goes_back = options.undo or (report.dry_run and switch.is_stopped and switch.stage != "taking")
        try:
            (_undo if goes_back else _apply)(sides, switch, report, force=options.force)
        except MoorageError as error:
            if report.dry_run:
                raise
            if not isinstance(error, _RefusedError) or switch.stage:
                report.in_charge = _NOBODY
                error = MoorageError(
                    f"{error}. Running jobs go on, but new ones may wait until --apply or --undo succeeds"
                )
            _print(report, options.output)
            raise error from None
        report.in_charge = _in_charge(sides, switch)
    _print(report, options.output)
    if options.output != "json":
        click.echo(_conclusion(report, goes_back=goes_back))


def _in_charge(sides: Sides, switch: Switch) -> str:
    if switch.stage:
        return _NOBODY
    return sides.name if sides.is_wanted else _MOORAGE if sides.is_served else _NOBODY


def _apply(sides: Sides, switch: Switch, report: Report, *, force: bool) -> None:
    report.problems = list(sides.problems())
    snapshot = cache(sides.snapshot)
    if not switch.is_stopped:
        shadow = shadow_plan(snapshot(), sides.takeover, sides.kinds, sides.system.scheduler)
        report.differences = [each._asdict() for each in (*sides.differences(), *shadow.differences)]
        report.evicted, report.admitted, report.waiting = shadow.evicted, shadow.admitted, shadow.waiting
    if report.problems and not report.dry_run:
        raise _RefusedError(f"Moorage cannot take over: {report.problems[0]}")
    _refuse_harm(report, force=force)
    switch.apply(snapshot if report.dry_run else sides.snapshot)


def _undo(sides: Sides, switch: Switch, report: Report, *, force: bool) -> None:
    if not (sides.is_wanted or switch.is_stopped):
        raise _RefusedError(f"{sides.name} was not stopped by this command, so --apply must come first")
    switch.undo(partial(_checked_snapshot, sides, report, force=force))


def _checked_snapshot(sides: Sides, report: Report, *, force: bool) -> Snapshot:
    snapshot = sides.snapshot()
    of_pods = snapshot.pod_findings(sides.system.scheduler, sides.takeover.pod_objection)
    report.differences = [each._asdict() for each in (*objections(snapshot, sides.takeover), *of_pods)]
    _refuse_harm(report, force=force)
    return snapshot


def _refuse_harm(report: Report, *, force: bool) -> None:
    if report.harm and not (force or report.dry_run):
        raise _RefusedError(f"the switch is refused for {report.harm} of the findings; mend those, or give --force")


def _print(report: Report, output: str) -> None:
    if output == "json":
        print_json(report)
        return
    print_table("To mend first", ["PROBLEM"], ([each] for each in report.problems))
    rows = ([each["object"], "yes" if each["blocks"] else "no", each["what"]] for each in report.differences)
    print_table("Differences", ["OBJECT", "NEEDS --force", "WHAT"], rows)
    print_table("Moorage would evict", ["JOB", "WHY"], report.evicted.items())
    for heading, column, jobs in (("admit", "QUEUE", report.admitted), ("leave waiting", "WHY", report.waiting)):
        more = [(f"and {len(jobs) - _MOST_ROWS} more", "")] if len(jobs) > _MOST_ROWS else []
        print_table(f"Moorage would {heading}", ["JOB", column], [*list(jobs.items())[:_MOST_ROWS], *more])
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for change in report.changes:
        alike[change["object"].partition(" ")[0], change["action"]].append(change["object"])
    rows = (
        [first + (f" and {len(others)} more" if others else ""), action]
        for (_, action), (first, *others) in alike.items()
    )
    print_table("Would change" if report.dry_run else "Changed", ["OBJECT", "ACTION"], rows)


def _conclusion(report: Report, *, goes_back: bool) -> str:
    name = printable(report.system)
    if not report.dry_run:
        soon = f" It begins within {QUIET_SECONDS:g} s." if report.changes and not goes_back else ""
        return f"{name if goes_back else 'Moorage'} is in charge.{soon}"
    flag = ("--undo" if goes_back else "--apply") + (" --force" if report.harm else "")
    now = {_NOBODY: "Neither side is in charge", _MOORAGE: "Moorage is in charge"}
    then = "Once the problems are mended, " if report.problems else ""
    return (
        f"{now.get(report.in_charge, f'{name} is in charge')}. Nothing was changed. {then}{flag} makes these changes."
    )
