"""`moorage history`, `queues` and `nodes`."""

from collections.abc import Mapping
from typing import Any

import click
import msgspec

from moorage.adapters.cli.printing.tables import print_json, print_table
from moorage.adapters.cli.query.client import connect
from moorage.adapters.cli.query.formats import Cell, amount, moment, one_line, print_csv
from moorage.adapters.cli.query.naming import about_named
from moorage.core.api import GPU
from moorage.core.insight.answers import Happening, NodeRow, Page, QueueRow, Quota, Ref, Reserved
from moorage.core.insight.questions import MOST_ITEMS, AskHistory, AskNodes, AskQueues
from moorage.core.model.dra import IMPLICIT_PREFIX

Options = Mapping[str, Any]

_OF_NODES = ("cpu", "memory", GPU)


def history(options: Options) -> None:
    with connect(options) as client:

        def ask(ref: Ref) -> Page[Happening]:
            question = AskHistory(namespace=ref.namespace, kind=ref.kind, name=ref.name, limit=MOST_ITEMS)
            return client.all_of(question, Happening)

        page = about_named(client, options, ask)
    if options["output"] == "json":
        print_json(page)
    elif options["output"] == "csv":
        columns = ("seq", "time", "type", "state", "reason", "message")
        print_csv(columns, ([getattr(each, name) for name in columns] for each in page.items))
    elif page.items:
        rows = ([moment(each.time), each.type, each.reason, one_line(each.message)] for each in page.items)
        print_table("History", ["TIME", "EVENT", "REASON", "DETAIL"], rows)
    else:
        click.echo("Nothing has happened to it since the log began.")


def queues(options: Options) -> None:
    with connect(options) as client:
        question = AskQueues(namespace=options["namespace"] or "", at=options["at"], limit=MOST_ITEMS)
        page = client.all_of(question, QueueRow)
    if options["output"] == "json":
        print_json(page)
    elif options["output"] == "csv":
        columns = ("queue", "parent", "state", "running", "waiting", *Quota.__struct_encode_fields__, "submitters")
        print_csv(columns, (line for row in page.items for line in _queue_lines(row)))
    else:
        _print_queues(page.items)


def _queue_lines(queue: QueueRow) -> list[list[Cell]]:
    head: list[Cell] = [queue.name, queue.parent, queue.state, queue.running, queue.waiting]
    quotas = [msgspec.structs.astuple(quota) for quota in queue.quotas] or [(None,) * len(Quota.__struct_fields__)]
    return [[*head, *quota, queue.submitters] for quota in quotas]


def _print_queues(queues: list[QueueRow]) -> None:
    depths, rows = {"": -1}, []
    for queue in queues:
        depths[queue.name] = depths[queue.parent] + 1
        state = one_line(queue.problem) or ("" if queue.state == "Open" else queue.state)
        head = ["  " * depths[queue.name] + queue.name, str(queue.running), str(queue.waiting)]
        tail = [queue.submitters, state]
        for quota in _notable(queue.quotas):
            amounts = (quota.used, quota.guarantee or None, quota.share, quota.limit, quota.pending or None)
            what = f"{quota.resource} in {quota.pool}" if quota.pool else quota.resource
            rows.append([*head, what, *(amount(quota.resource, each) for each in amounts), *tail])
            head, tail = [""] * len(head), [""] * len(tail)
        rows += [[*head, *[""] * 6, *tail]] if any(head) else []
    columns = [
        "QUEUE",
        "RUNNING",
        "WAITING",
        "RESOURCE",
        "USED",
        "GUARANTEE",
        "SHARE",
        "LIMIT",
        "PENDING",
        "WHO MAY SUBMIT",
        "",
    ]
    print_table("Queues", columns, rows)
    budgets = (
        [queue.name, each.resource, f"{each.used:,.1f}", f"{each.hours:,.1f}", moment(each.renews)]
        for queue in queues
        for each in queue.budgets
    )
    print_table("Budgets", ["QUEUE", "RESOURCE", "HOURS USED OR PROMISED", "BUDGET", "RENEWS"], budgets)
    print_table("Warnings", ["QUEUE", "WARNING"], ([queue.name, each] for queue in queues for each in queue.warnings))


def _notable(quotas: list[Quota]) -> list[Quota]:
    """Choose the rows worth showing: what the queue has quota for, or else its devices, or else its cores."""
    in_pools = {each.resource for each in quotas if each.pool}
    declared = (each for each in quotas if each.guarantee or each.limit is not None)
    used = [each for each in quotas if each.used or each.pending]
    return (
        [each for each in declared if each.pool or each.limit is not None or each.resource not in in_pools]
        or [each for each in used if each.resource == GPU or each.resource.startswith(IMPLICIT_PREFIX)]
        or [each for each in used if each.resource == "cpu"]
    )


def _reserved(reservation: Reserved) -> str:
    purpose = f"for {' and '.join(reservation.queues)}" if reservation.queues else "maintenance"
    return f"{purpose} from {moment(reservation.start)} to {moment(reservation.end)}"


def nodes(options: Options) -> None:
    with connect(options) as client:
        question = AskNodes(namespace=options["namespace"] or "", at=options["at"], limit=MOST_ITEMS)
        page = client.all_of(question, NodeRow)

    def state(node: NodeRow) -> str:
        flags = ["down"] * node.down + ["cordoned"] * node.cordoned + ["held"] * node.held
        return ", ".join([*flags, *map(_reserved, node.reservations)])

    def queues_on(node: NodeRow) -> str:
        return ", ".join(sorted({each.queue for each in node.tenants} - {""}))

    def used(node: NodeRow, name: str) -> str:
        whole = node.allocatable.get(name)
        return f"{amount(name, node.used.get(name, 0))} / {amount(name, whole)}" if whole else "-"

    def classes(node: NodeRow) -> str:
        names = (name for name in sorted(node.allocatable) if name.startswith(IMPLICIT_PREFIX))
        return ", ".join(f"{name.removeprefix(IMPLICIT_PREFIX)} {used(node, name)}" for name in names)

    if options["output"] == "json":
        print_json(page)
    elif options["output"] == "csv":
        amounts = [(column, name) for name in _OF_NODES for column in ("used", "allocatable")]
        lines: list[list[Cell]] = []
        for node in page.items:
            values = (getattr(node, column).get(name, 0) for column, name in amounts)
            lines.append([node.name, node.gpu_model, state(node), queues_on(node), *values])
        print_csv(["node", "gpuModel", "state", "queues", *(f"{name} {column}" for column, name in amounts)], lines)
    elif page.items:
        more = {"OTHER DEVICES": classes} if any(map(classes, page.items)) else {}
        rows = (
            [
                node.name,
                node.gpu_model or "-",
                *(used(node, name) for name in _OF_NODES),
                *(cell(node) for cell in (*more.values(), queues_on, state)),
            ]
            for node in page.items
        )
        print_table("Nodes", ["NODE", "GPU MODEL", "CPU", "MEMORY", "GPUS", *more, "QUEUES", ""], rows)
    else:
        click.echo("There are no nodes.")
