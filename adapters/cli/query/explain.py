"""`moorage explain`."""

from collections.abc import Iterator, Mapping
from typing import Any

import click

from moorage.adapters.cli.printing.tables import print_json
from moorage.adapters.cli.printing.text import printable
from moorage.adapters.cli.query.client import connect
from moorage.adapters.cli.query.formats import amount, moment, one_line, relative, title
from moorage.adapters.cli.query.naming import about_named
from moorage.core.insight.answers import Explanation, Ref
from moorage.core.insight.questions import AskExplanation

_VERBS = {"Waiting": "waits", "Running": "runs", "Finished": "has ended", "Gone": "is gone"}
_LABEL_WIDTH = 11


def explain(options: Mapping[str, Any]) -> None:
    with connect(options) as client:

        def ask(ref: Ref) -> Explanation:
            question = AskExplanation(namespace=ref.namespace, kind=ref.kind, name=ref.name, at=options["at"])
            return client.ask(question, Explanation)

        answer = about_named(client, options, ask)
    if options["output"] == "json":
        print_json(answer)
        return
    queue = f" in queue {answer.queue}" if answer.queue else ""
    headline = f"{title(answer.workload)} {_VERBS[answer.state]}{queue}"
    if answer.state == "Running" and answer.reason:
        headline += f" with {answer.placed} pod(s), and others wait"
    then = f", as of {moment(answer.as_of.time)}" if options["at"] else ""
    click.secho(printable(one_line(f"{headline}{then}.")), bold=True)
    click.echo()
    for label, lines in _sections(answer):
        for at, line in enumerate(lines):
            click.echo(click.style(("" if at else label).ljust(_LABEL_WIDTH), dim=True) + printable(one_line(line)))


def _sections(answer: Explanation) -> Iterator[tuple[str, list[str]]]:
    """Yield the label and the lines of each part of the output."""
    waits = bool(answer.outlook)
    yield "Why" if waits else "State", [f"{answer.reason}: {answer.message}" if answer.reason else answer.message]
    yield "Short of", list(_shortages(answer))
    refusals = ((each.nodes, each.reason, each.plugin or "pool") for each in answer.objections)
    yield "Nodes", [f"{nodes} of {answer.nodes}: {reason} ({plugin})" for nodes, reason, plugin in refusals]
    if answer.place:
        yield "Place", [f"{answer.place} of {answer.waiting_in_queue} that wait in its queue"]
    if start := answer.expected_start:
        yield "Start", [f"{moment(start)} ({relative(start, answer.as_of.time)}), {answer.outlook}"]
    elif waits:
        yield "Start", [f"unknown: {answer.outlook}"]
    yield "Start now", list(_suggestions(answer))
    if eviction := answer.eviction:
        when = f"{moment(eviction.time)} ({relative(eviction.time, answer.as_of.time)})"
        yield "Evicted", [f"{eviction.pods} pod(s) at {when}, by the rule {eviction.rule}", eviction.message]


def _shortages(answer: Explanation) -> Iterator[str]:
    for each in answer.shortages:
        figures = (each.short_by, each.needed, max(each.left, 0), each.limit)
        short, needed, left, limit = (amount(each.resource, number) for number in figures)
        what = f"{each.resource} in {each.pool}" if each.pool else each.resource
        whose = f"queue {each.queue}" if each.queue else "the cluster, less what other queues do not lend,"
        yield f"{short} {what}: it needs {needed}, and {whose} has {left} left of {limit}"


def _suggestions(answer: Explanation) -> Iterator[str]:
    for at, each in enumerate(answer.suggestions):
        yield "or " * bool(at) + each.message + (f", which evicts {each.evicts} pod(s)" if each.evicts else "")
    if not answer.complete:
        yield "(the time for this question ran out, and there may be other ways)"
    elif answer.place and not answer.suggestions and answer.reason not in ("Pending", "Preempting"):
        yield "no small change was found that would start it"
