"""Reads Alibaba's 2023 GPU trace, and offers its tasks to the planner one by one."""

import csv
import io
import random
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from moorage.adapters.documents import read_bytes
from moorage.core.api import GPU
from moorage.core.errors import MoorageError
from moorage.core.events import Bind, Deleted, Event, Observed, Started
from moorage.core.fold.events import advance
from moorage.core.model.gpus import THOUSANDTHS
from moorage.core.model.node import Node
from moorage.core.model.objects import POD
from moorage.core.model.pod import GpuShare, Pod
from moorage.core.model.selectors import NodeTerm, Requirement
from moorage.core.planning.planner import Planner
from moorage.core.policy import Policy
from moorage.core.state.cluster import ClusterState
from moorage.plugins.vendors import NVIDIA

MOST_TASKS = 1_000_000

_MIB = 2**20
# The delimiter is guessed from so many characters, which hold only column names.
_HEADER = 30
_NODE_COLUMNS = ("sn", "cpu_milli", "memory_mib", "gpu")
_TASK_COLUMNS = ("cpu_milli", "memory_mib", "num_gpu", "gpu_milli")


class Task(NamedTuple):
    """One row of the task list. `thousandths` is its share of each of its GPUs."""

    cpu: int
    memory: int
    gpus: int
    thousandths: int
    models: tuple[str, ...]

    @property
    def demand(self) -> int:
        return self.gpus * self.thousandths

    @property
    def node_terms(self) -> tuple[NodeTerm, ...] | None:
        return (NodeTerm((Requirement(NVIDIA.model_label, "In", self.models),)),) if self.models else None


class Trace(NamedTuple):
    """The nodes of a cluster, and the tasks in the order in which they arrive."""

    nodes: Sequence[Node]
    tasks: Sequence[Task]

    @property
    def capacity(self) -> int:
        return sum(node.allocatable.get(GPU, 0) for node in self.nodes) * THOUSANDTHS

    def varied(self, seed: int | None, inflate: float | None) -> "Trace":
        """Shuffle the tasks, and the nodes too since ties go by name. Then add or drop tasks to reach that demand."""
        rng, nodes, tasks = random.Random(seed or 0), list(self.nodes), list(self.tasks)
        if seed is not None:
            rng.shuffle(tasks)
            rng.shuffle(nodes)
            nodes = [msgspec.structs.replace(node, name=f"{at:06}-{node.name}") for at, node in enumerate(nodes)]
        if inflate is None:
            return Trace(nodes, tasks)
        offered, left = list[Task](), inflate * self.capacity
        while (task := tasks[len(offered)] if len(offered) < len(tasks) else rng.choice(tasks)).demand <= left:
            offered.append(task)
            left -= task.demand
            if len(offered) > MOST_TASKS:
                raise MoorageError(f"that much demand takes more than the limit of {MOST_TASKS:,} tasks")
        return Trace(nodes, offered)

    def mix(self) -> list[Any]:
        """Give the frequencies of its shapes for FGD, which takes no account of memory."""
        counts = Counter(task._replace(memory=0) for task in self.tasks)
        mix = []
        for task, count in counts.most_common():
            shape = {"cpu": task.cpu, "devices": task.gpus, "thousandths": task.thousandths}
            mix.append([{**shape, "nodeTerms": msgspec.to_builtins(task.node_terms)}, count])
        return mix


class Outcome(NamedTuple):
    """The result of one replay, in percent of the GPUs.

    `curve` has how much was allocated as each whole percent had been offered, and `allocated` how much at the end.
    """

    curve: list[float]
    allocated: float
    unplaced: int
    cpu_seconds: float


def read_trace(paths: Sequence[Path]) -> Trace:
    nodes, tasks = dict[str, Node](), list[Task]()
    for path in paths:
        for where, row in _rows(path):
            if "sn" in row:
                node = _node(row, where)
                if nodes.setdefault(node.name, node) is not node:
                    raise MoorageError(f"{where}: node {node.name} is there twice")
            else:
                tasks.append(_task(row, where))
    trace = Trace(list(nodes.values()), tasks)
    if not (trace.capacity and any(task.demand for task in tasks)):
        raise MoorageError("a trace needs a list of nodes and a list of tasks, each with some GPUs")
    return trace


def replay(trace: Trace, policy: Policy) -> Outcome:
    """Offer each task to the planner once. No task ends, so one that does not fit never would, and is withdrawn."""
    began, planner, state = time.process_time(), Planner(policy), ClusterState()
    offered, allocated, unplaced, capacity, curve = 0, 0, 0, trace.capacity, list[float]()

    def record(event: Event) -> None:
        nonlocal state
        state, _ = advance(state, event, 0.0, policy)

    record(Started(policy.record))
    for node in trace.nodes:
        record(Observed(node))
    for number, task in enumerate(trace.tasks):
        record(Observed(pod := _pod(task, f"task-{number:07}", policy.record.scheduler_names[0])))
        if isinstance(decision := planner.decide(state, 0.0), Bind):
            record(decision)
            allocated += task.demand
        else:
            record(Deleted(POD.id, pod.key, pod.uid))
            unplaced += 1
        offered += task.demand
        curve += [100 * allocated / capacity] * (100 * offered // capacity - len(curve))
    return Outcome(curve, 100 * allocated / capacity, unplaced, time.process_time() - began)


def _pod(task: Task, name: str, scheduler: str) -> Pod:
    shares = task.gpus and task.thousandths < THOUSANDTHS
    requests = {"cpu": task.cpu, "memory": task.memory * _MIB, GPU: 0 if shares else task.gpus, "pods": 1}
    return Pod(
        name=name,
        namespace="default",
        uid=name,
        scheduler=scheduler,
        requests={resource: amount for resource, amount in requests.items() if amount},
        share=GpuShare(thousandths=task.thousandths, devices=task.gpus) if shares else None,
        shared_device=GPU if shares else "",
        node_terms=task.node_terms,
    )


def _rows(path: Path) -> Iterator[tuple[str, Mapping[str, str]]]:
    try:
        text = read_bytes(path).decode("utf-8-sig")
        lines = csv.reader(io.StringIO(text, newline=""), delimiter=max(",;\t", key=text[:_HEADER].count))
        rows = ([cell.strip() for cell in line] for line in lines if any(map(str.strip, line)))
        header = [name.lower() for name in next(rows, [])]
        required = _NODE_COLUMNS if "sn" in header else _TASK_COLUMNS
        if lacking := [name for name in required if name not in header]:
            raise MoorageError(f"{path}: its first line must name the columns, and lacks {lacking[0]}")
        for row in rows:
            if any(row[len(header) :]):
                raise MoorageError(f"{path}, line {lines.line_num}: it has more cells than there are columns")
            yield f"{path}, line {lines.line_num}", dict(zip(header, [*row, *[""] * len(header)], strict=False))
    except UnicodeDecodeError:
        raise MoorageError(f"{path}: not UTF-8 text") from None
    except csv.Error as error:
        raise MoorageError(f"{path}: {error}") from None


def _node(row: Mapping[str, str], where: str) -> Node:
    cpu, memory, gpus = (_number(row, column, where) for column in _NODE_COLUMNS[1:])
    if not row["sn"] or "/" in row["sn"]:
        raise MoorageError(f"{where}: sn: expected a node's name")
    offered = {"cpu": cpu, "memory": memory * _MIB, GPU: gpus, "pods": MOST_TASKS}
    allocatable = {resource: amount for resource, amount in offered.items() if amount}
    labels = {NVIDIA.model_label: row.get("model", "")}
    return Node(name=row["sn"], uid=row["sn"], labels=labels, allocatable=allocatable)


def _task(row: Mapping[str, str], where: str) -> Task:
    cpu, memory, gpus, thousandths = (_number(row, column, where) for column in _TASK_COLUMNS)
    if gpus > 1024 or (gpus and not 0 < thousandths <= THOUSANDTHS):
        raise MoorageError(f"{where}: a task takes up to 1,024 GPUs, and from 1 to 1000 gpu_milli of each")
    models = sorted({model.strip() for model in row.get("gpu_spec", "").split("|")} - {""})
    return Task(cpu, memory, gpus, thousandths if gpus else 0, tuple(models))


def _number(row: Mapping[str, str], column: str, where: str) -> int:
    with suppress(ValueError):
        if 0 <= (number := float(row[column])) < 1e9 and number.is_integer():
            return int(number)
    raise MoorageError(f"{where}: {column}: expected a whole number below a billion, not {row[column][:40]!r}")
