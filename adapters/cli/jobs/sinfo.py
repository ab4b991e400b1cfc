"""`moorage sinfo`. A partition is a queue, and since queues own no nodes, each has all of them.

A role that is bound in a namespace cannot list Nodes or Queues, so those come from the query API.
"""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

import click

from moorage.adapters.cli.jobs.lookup import WORKLOAD_VERSIONS, if_allowed
from moorage.adapters.cli.jobs.slurm import split_list
from moorage.adapters.cli.options import connected
from moorage.adapters.cli.printing.kubectl_style import one_line
from moorage.adapters.cli.query.client import Client
from moorage.adapters.remote.cluster import Cluster, connection_of
from moorage.adapters.remote.paths import Manifest
from moorage.core.errors import MoorageError
from moorage.core.insight.answers import NodeRow, QueueRow
from moorage.core.insight.questions import MOST_ITEMS, AskNodes, AskQueues
from moorage.core.model.quantity import parse_seconds
from moorage.integrations.kjob import Builder
from moorage.integrations.kjob.status import queue_of
from moorage.integrations.slurm.columns import clock, host_list
from moorage.integrations.slurm.partitions import queue_name

DEFAULT_FORMAT = "%#P %.5a %.10l %.6D %.6t %N"
SUMMARY_FORMAT = "%#P %.5a %.10l %.16F %N"
NODE_FORMAT = "%#N %.6D %.#P %6t"

_STATES = {"drng": "draining", "drain": "drained", "mix": "mixed", "alloc": "allocated", "idle": "idle", "down": "down"}
_FIELD = re.compile(r"%(\.?)(#|[0-9]{0,4})(.?)", re.DOTALL)


class Partition(NamedTuple):
    """A queue as sinfo shows it. Its time limit is n/a for one who may not read it."""

    name: str
    is_open: bool = True
    limit: str = "n/a"
    is_default: bool = False


class Line(NamedTuple):
    """Nodes of a partition that are alike in all that the format shows."""

    partition: Partition
    nodes: Sequence[NodeRow]


def _is_busy(node: NodeRow) -> bool:
    """Say whether it has more than the pods that every node has, such as DaemonSets'."""
    offered = node.detail.offers if node.detail else node.allocatable
    beyond = (node.used.get(name, 0) + offered.get(name, 0) - whole for name, whole in node.allocatable.items())
    return any(each.queue for each in node.tenants) or any(round(amount, 3) > 0 for amount in beyond)


def _base_state(node: NodeRow) -> str:
    """Return the state that the node would have without its cordon."""
    if node.down:
        return "down"
    if not _is_busy(node):
        return "idle"
    return "alloc" if node.used.get("cpu", 0) >= node.allocatable.get("cpu", math.inf) else "mix"


def _state(node: NodeRow) -> str:
    base = _base_state(node)
    return base if not node.cordoned else "drng" if base in ("alloc", "mix") else "drain"


def _is_in(state: str, node: NodeRow) -> bool:
    """Say whether --states takes the node. As in Slurm, a drained node is idle too, and a mixed one allocated."""
    base = _base_state(node)
    wider = {"drain": node.cordoned, "alloc": base in ("alloc", "mix"), "idle": base == "idle", "down": node.down}
    return wider.get(state, _state(node) == state.replace("drained", "drain"))


def _nodes_by_state(line: Line) -> str:
    counts = Counter(map(_state, line.nodes))
    busy = counts["alloc"] + counts["mix"] + counts["drng"]
    return f"{busy}/{counts['idle']}/{counts['drain'] + counts['down']}/{len(line.nodes)}"


def _cpus_by_state(line: Line) -> str:
    totals = [(node, int(node.allocatable.get("cpu", 0))) for node in line.nodes]
    used = {
        node.name: min(math.ceil(node.used.get("cpu", 0)), total) if _base_state(node) in ("alloc", "mix") else 0
        for node, total in totals
    }
    busy, whole = sum(used.values()), sum(total for _, total in totals)
    idle = sum(total - used[node.name] for node, total in totals if not (node.cordoned or node.down))
    return f"{busy}/{idle}/{whole - busy - idle}/{whole}"


def _gres(node: NodeRow) -> str:
    return ":".join(filter(None, ("gpu", node.gpu_model, str(node.gpus)))) if node.gpus else "(null)"


_OF_PARTITION: dict[str, tuple[str, Callable[[Partition], object]]] = {
    "a": ("AVAIL", lambda each: "up" if each.is_open else "down"),
    "l": ("TIMELIMIT", lambda each: each.limit),
    "P": ("PARTITION", lambda each: each.name + "*" * each.is_default),
    "R": ("PARTITION", lambda each: each.name),
}
_OF_NODE: dict[str, tuple[str, Callable[[NodeRow], object]]] = {
    "c": ("CPUS", lambda node: int(node.allocatable.get("cpu", 0))),
    "G": ("GRES", _gres),
    "m": ("MEMORY", lambda node: int(node.allocatable.get("memory", 0)) // 2**20),
    "n": ("HOSTNAMES", lambda node: node.name),
    "t": ("STATE", _state),
    "T": ("STATE", lambda node: _STATES[_state(node)]),
}
_OF_LINE: dict[str, tuple[str, Callable[[Line], object]]] = {
    "C": ("CPUS(A/I/O/T)", _cpus_by_state),
    "D": ("NODES", lambda line: len(line.nodes)),
    "F": ("NODES(A/I/O/T)", _nodes_by_state),
    "N": ("NODELIST", lambda line: host_list(node.name for node in line.nodes)),
}
_TITLES = {letter: field[0] for fields in (_OF_PARTITION, _OF_NODE, _OF_LINE) for letter, field in fields.items()}


def sinfo(options: Mapping[str, Any]) -> None:
    layout = options["format"] or (
        SUMMARY_FORMAT if options["summarize"] else NODE_FORMAT if options["by_node"] else DEFAULT_FORMAT
    )
    letters = _letters(layout)
    wanted, states = split_list(options["partition"]), _parse_states(options["states"])
    with connected(options) as (cluster, namespace):
        client = Client(connection_of(cluster), namespace, direct=False)
        partitions = [
            each for each in _partitions(cluster, client) if wanted is None or each.name in map(queue_name, wanted)
        ]
        nodes: list[NodeRow] = []
        if states or options["by_node"] or letters - _OF_PARTITION.keys():
            nodes = client.all_of(
                AskNodes(namespace=namespace, detail="kubernetes.io/hostname", limit=MOST_ITEMS), NodeRow
            ).items
    nodes = [node for node in nodes if not states or any(_is_in(state, node) for state in states)]
    lines = _lines(partitions, nodes, letters, by_node=options["by_node"]) if nodes or not states else []
    for text in _formatted(layout, lines, header=not options["noheader"]):
        click.echo(text)


def _letters(layout: str) -> set[str]:
    for match in _FIELD.finditer(layout):
        if match[3] not in _TITLES:
            raise MoorageError(f"the format has {match[0]!r}, but the fields are %{' %'.join(sorted(_TITLES))}")
    return {match[3] for match in _FIELD.finditer(layout)}


def _parse_states(text: str | None) -> set[str]:
    known = {word: short for short, long in _STATES.items() for word in (short, long)} | {"drained": "drained"}
    words = split_list(text and text.lower()) or ()
    for word in words:
        if word not in known:
            raise MoorageError(f"{word!r} is not a node's state; they are {', '.join(_STATES)}")
    return {known[word] for word in words}


def _partitions(cluster: Cluster, client: Client) -> list[Partition]:
    namespace, found = client.namespace, {"default": Partition("default")}
    if queues := {each["metadata"]["name"]: each for each in if_allowed(cluster.list("moorage.dev/v1alpha1", "Queue"))}:
        parents = {each.get("spec", {}).get("parent") for each in queues.values()}
        for name in queues.keys() - parents:
            is_open = queues[name].get("spec", {}).get("state", "Open") == "Open"
            found[name] = Partition(name, is_open, _longest_time(name, queues))
    else:
        # A cluster need not serve the query API, and clients cannot submit at all if sinfo fails.
        with suppress(MoorageError):
            rows = client.all_of(AskQueues(namespace=namespace, limit=MOST_ITEMS), QueueRow).items
            parents = {row.parent for row in rows}
            own = (row for row in rows if row.name not in parents and re.fullmatch("[-a-z0-9.]+", row.name))
            found |= {row.name: Partition(row.name, row.state == "Open") for row in own}
    local = (if_allowed(cluster.list(version, "LocalQueue", namespace)) for version in WORKLOAD_VERSIONS)
    for each in next(filter(None, local), []):
        name = each["metadata"]["name"]
        found[name] = Partition(name, each.get("spec", {}).get("stopPolicy", "None") == "None")
    if default := _default_partition(cluster, namespace):
        found[default] = found.get(default, Partition(default))._replace(is_default=True)
    return sorted(found.values())


def _longest_time(name: str, queues: Mapping[str, Manifest]) -> str:
    """Return the least `timeLimit.max` of the queue and its ancestors."""
    limits, seen = [], set()
    while name in queues and name not in seen:
        seen.add(name)
        spec = queues[name].get("spec", {})
        with suppress(KeyError, ValueError):
            limits.append(parse_seconds(str(spec["timeLimit"]["max"])))
        name = spec.get("parent", "")
    return clock(min(limits)) if limits else "infinite"


def _default_partition(cluster: Cluster, namespace: str) -> str:
    """Find where a job goes that names no partition, by a dry run: the profile or the webhook may give it a queue."""
    builder = Builder(cluster, datetime.now(UTC), note=lambda _: None).namespace(namespace).mode("Slurm")
    with suppress(MoorageError):
        profile = os.environ.get("MOORAGE_PROFILE")
        builder = builder.profile(profile) if profile else builder.image("none")
        job, _ = builder.script("#!/bin/sh\ntrue\n").build()
        # Its id's name may be taken by the time that it is sent.
        job["metadata"] |= {"name": "", "generateName": "sinfo-"}
        return queue_of(cluster.submit(job, dry_run=True)[0]) or "default"
    return ""


def _lines(
    partitions: Sequence[Partition], nodes: Sequence[NodeRow], letters: set[str], *, by_node: bool
) -> list[Line]:
    groups = defaultdict[tuple[object, ...], list[NodeRow]](list)
    for node in sorted(nodes, key=lambda node: node.name if by_node else [*_STATES].index(_state(node))):
        groups[(by_node and node.name, *(_OF_NODE[each][1](node) for each in _OF_NODE if each in letters))].append(node)
    alike = list(groups.values()) or [[]]
    if by_node:
        return [Line(partition, each) for each in alike for partition in partitions]
    shown = partitions if letters & _OF_PARTITION.keys() else partitions[:1]
    return [Line(partition, each) for partition in shown for each in alike]


def _value(letter: str, line: Line) -> object:
    if letter in _OF_PARTITION:
        return _OF_PARTITION[letter][1](line.partition)
    if letter in _OF_LINE:
        return _OF_LINE[letter][1](line)
    return _OF_NODE[letter][1](line.nodes[0]) if line.nodes else "n/a"


def _formatted(layout: str, lines: Sequence[Line], *, header: bool) -> Iterator[str]:
    """Yield the lines in the format. A width of # is that of the longest value."""
    rows = [{letter: one_line(str(_value(letter, line))) for letter in _letters(layout)} for line in lines]
    widest = {letter: max(len(row[letter]) for row in (_TITLES, *rows)) for letter in _letters(layout)}
    # Slurm's title for the list of nodes ends with a space.
    widest["N"] = max(widest.get("N", 0), len(_TITLES["N"]) + 1)

    def filled(row: Mapping[str, str]) -> str:
        def cell(match: re.Match[str]) -> str:
            width = widest[match[3]] if match[2] == "#" else int(match[2] or 0)
            value = row[match[3]][: width or None]
            return value.rjust(width) if match[1] else value.ljust(width)

        return _FIELD.sub(cell, layout)

    return map(filled, [_TITLES, *rows] if header else rows)
