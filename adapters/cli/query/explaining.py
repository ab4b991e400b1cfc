"""`moorage explain`."""

from collections.abc import Iterator, Mapping
from typing import Any

import click

from moorage.adapters.cli.printing.tables import print_json
from moorage.adapters.cli.printing.text import printable
from moorage.adapters.cli.query.client import asking
from moorage.adapters.cli.query.formats import amount, moment, one_line, relative, title
from moorage.core.insight.answers import Explanation
from moorage.core.insight.questions import AskExplanation

_VERBS = {"Waiting": "waits", "Running": "runs", "Finished": "has ended", "Gone": "is gone"}
_LABEL_WIDTH = 11


def explain(options: Mapping[str, Any]) -> None:
    with asking(options) as client:
        ref = client.ref(options["words"])
        question = AskExplanation(namespace=ref.namespace, kind=ref.kind, name=ref.name, at=options["at"])
        told = client.ask(question, Explanation)
    if options["output"] == "json":
        print_json(told)
        return
    headline = f"{title(told.workload)} {_VERBS[told.state]}" + (f" in queue {told.queue}" if told.queue else "")
    headline += f" with {told.placed} pod(s), and others wait" if told.state == "Running" and told.reason else ""
    then = f", as of {moment(told.as_of.time)}" if options["at"] else ""
    click.secho(printable(one_line(f"{headline}{then}.")), bold=True)
    click.echo()
    for label, lines in _sections(told):
        for at, line in enumerate(lines):
            click.echo(click.style(("" if at else label).ljust(_LABEL_WIDTH), dim=True) + printable(one_line(line)))


def _sections(told: Explanation) -> Iterator[tuple[str, list[str]]]:
    waits = bool(told.outlook)
    yield "Why" if waits else "State", [f"{told.reason}: {told.message}" if told.reason else told.message]
    yield "Short of", list(_shortages(told))
    yield (
        "Nodes",
        [f"{each.nodes} of {told.nodes}: {each.reason} ({each.plugin or 'pool'})" for each in told.objections],
    )
    yield "Place", [f"{told.place} of {told.waiting_in_queue} that wait in its queue"] if told.place else []
    if start := told.expected_start:
        yield "Start", [f"{moment(start)} ({relative(start, told.as_of.time)}), {told.outlook}"]
    elif waits:
        yield "Start", [f"unknown: {told.outlook}"]
    yield "Start now", list(_suggestions(told))
    if eviction := told.eviction:
        when = f"{moment(eviction.time)} ({relative(eviction.time, told.as_of.time)})"
        yield "Evicted", [f"{eviction.pods} pod(s) at {when}, by the rule {eviction.rule}", eviction.message]


def _shortages(told: Explanation) -> Iterator[str]:
    for each in told.shortages:
        short, needed, left, limit = (
            amount(each.resource, number) for number in (each.short_by, each.needed, max(each.left, 0), each.limit)
        )
        what = f"{each.resource} in {each.pool}" if each.pool else each.resource
        yield f"{short} {what}: it needs {needed}, and queue {each.queue} has {left} left of {limit}"


def _suggestions(told: Explanation) -> Iterator[str]:
    for at, each in enumerate(told.suggestions):
        yield "or " * bool(at) + each.message + (f", which evicts {each.evicts} pod(s)" if each.evicts else "")
    if not told.complete:
        yield "(the time for this question ran out, and there may be other ways)"
    elif told.place and not told.suggestions and told.reason not in ("Pending", "Preempting"):
        yield "no small change was found that would start it"
