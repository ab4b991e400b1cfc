"""`moorage explain`."""

from collections.abc import Iterator, Mapping
from typing import Any

import click

from moorage.adapters.cli.printing.tables import print_json
from moorage.adapters.cli.printing.text import printable
from moorage.adapters.cli.query.client import connect
from moorage.adapters.cli.query.formats import amount, moment, one_line, relative, title
from moorage.core.insight.answers import Explanation
from moorage.core.insight.questions import AskExplanation

_VERBS = {"Waiting": "waits", "Running": "runs", "Finished": "has ended", "Gone": "is gone"}
_LABEL_WIDTH = 11


def explain(options: Mapping[str, Any]) -> None:
    with connect(options) as client:
        ref = client.ref(options["words"])
        question = AskExplanation(namespace=ref.namespace, kind=ref.kind, name=ref.name, at=options["at"])
        explanation = client.ask(question, Explanation)
    if options["output"] == "json":
        print_json(explanation)
        return
    headline = f"{title(explanation.workload)} {_VERBS[explanation.state]}" + (
        f" in queue {explanation.queue}" if explanation.queue else ""
    )
    headline += (
        f" with {explanation.placed} pod(s), and others wait"
        if explanation.state == "Running" and explanation.reason
        else ""
    )
    then = f", as of {moment(explanation.as_of.time)}" if options["at"] else ""
    click.secho(printable(one_line(f"{headline}{then}.")), bold=True)
    click.echo()
    for label, lines in _sections(explanation):
        for at, line in enumerate(lines):
            click.echo(click.style(("" if at else label).ljust(_LABEL_WIDTH), dim=True) + printable(one_line(line)))


def _sections(explanation: Explanation) -> Iterator[tuple[str, list[str]]]:
    waits = bool(explanation.outlook)
    yield (
        "Why" if waits else "State",
        [f"{explanation.reason}: {explanation.message}" if explanation.reason else explanation.message],
    )
    yield "Short of", list(_shortages(explanation))
    yield (
        "Nodes",
        [
            f"{each.nodes} of {explanation.nodes}: {each.reason} ({each.plugin or 'pool'})"
            for each in explanation.objections
        ],
    )
    yield (
        "Place",
        [f"{explanation.place} of {explanation.waiting_in_queue} that wait in its queue"] if explanation.place else [],
    )
    if start := explanation.expected_start:
        yield "Start", [f"{moment(start)} ({relative(start, explanation.as_of.time)}), {explanation.outlook}"]
    elif waits:
        yield "Start", [f"unknown: {explanation.outlook}"]
    yield "Start now", list(_suggestions(explanation))
    if eviction := explanation.eviction:
        when = f"{moment(eviction.time)} ({relative(eviction.time, explanation.as_of.time)})"
        yield "Evicted", [f"{eviction.pods} pod(s) at {when}, by the rule {eviction.rule}", eviction.message]


def _shortages(explanation: Explanation) -> Iterator[str]:
    for each in explanation.shortages:
        short, needed, left, limit = (
            amount(each.resource, number) for number in (each.short_by, each.needed, max(each.left, 0), each.limit)
        )
        what = f"{each.resource} in {each.pool}" if each.pool else each.resource
        yield f"{short} {what}: it needs {needed}, and queue {each.queue} has {left} left of {limit}"


def _suggestions(explanation: Explanation) -> Iterator[str]:
    for at, each in enumerate(explanation.suggestions):
        yield "or " * bool(at) + each.message + (f", which evicts {each.evicts} pod(s)" if each.evicts else "")
    if not explanation.complete:
        yield "(the time for this question ran out, and there may be other ways)"
    elif explanation.place and not explanation.suggestions and explanation.reason not in ("Pending", "Preempting"):
        yield "no small change was found that would start it"
