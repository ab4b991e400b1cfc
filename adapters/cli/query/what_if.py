"""`moorage what-if`."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import click

from moorage.adapters.cli.printing.tables import print_json, print_table
from moorage.adapters.cli.printing.text import note
from moorage.adapters.cli.query.client import connect
from moorage.adapters.cli.query.formats import one_line, relative, title
from moorage.adapters.manifests import read_manifests
from moorage.core.errors import MoorageError
from moorage.core.insight.answers import Outcome, Prediction
from moorage.core.insight.history.events import abbreviated
from moorage.core.insight.questions import MOST_NEW_NODES, AskWhatIf


def what_if(options: Mapping[str, Any]) -> None:
    added = sum((Counter({node: count}) for node, count in options["clone"]), Counter[str]())
    if added.total() > MOST_NEW_NODES:
        raise MoorageError(f"a what-if may add {MOST_NEW_NODES:,} nodes")
    manifests = list(read_manifests(options["paths"], note))
    if options["paths"] and not manifests:
        raise MoorageError("the files hold no Kubernetes object")
    # The controller has no use for them, so they need not leave this machine.
    for manifest in (each for each in manifests if each.kind_id == "Secret"):
        note(f"{manifest.origin}: skipped, as no Secret is sent")
    sent = [each for each in manifests if each.kind_id != "Secret"]
    with connect(options) as client:
        for metadata in (each.content.get("metadata") for each in sent):
            if isinstance(metadata, dict):
                # That of a kind which has none is ignored.
                metadata["namespace"] = metadata.get("namespace") or client.namespace
        question = AskWhatIf(
            namespace=options["namespace"] or "",
            manifests=[each.content for each in sent],
            origins=[each.origin for each in sent],
            drain=list(options["drain"]),
            clone=dict(added),
        )
        predicted = client.ask(question, Prediction)
    for each in predicted.notes:
        note(each)
    if options["output"] == "json":
        print_json(predicted)
    else:
        _print(predicted)


def _print(predicted: Prediction) -> None:
    def row(outcome: Outcome) -> list[str]:
        when = relative(outcome.time, predicted.as_of.time) if outcome.time else "unknown"
        return [title(outcome.workload), outcome.queue or "-", str(outcome.pods), when]

    def why(outcome: Outcome) -> str:
        return one_line(": ".join(filter(None, (outcome.reason, outcome.message))))

    columns = ["WORKLOAD", "QUEUE", "PODS"]
    starts = ([*row(each), abbreviated(each.nodes)] for each in predicted.starts)
    print_table("Would start", [*columns, "WHEN", "NODES"], starts)
    evictions = ([*row(each), why(each)] for each in predicted.evictions)
    print_table("Would be evicted", [*columns, "WHEN", "WHY"], evictions)
    print_table("Would wait", [*columns, "START", "WHY"], ([*row(each), why(each)] for each in predicted.waits))
    if not (predicted.starts or predicted.evictions or predicted.waits):
        click.echo("Nothing would start, wait or be evicted that will not anyway.")
