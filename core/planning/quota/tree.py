"""The queue tree, from whatever plugins translated. A fault in one queue costs only the work in and below it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from moorage.core.errors import PluginError, did_you_mean
from moorage.core.framework.eviction import Preemption
from moorage.core.framework.jobs import Lookup
from moorage.core.framework.queueing import QueueForest, QueueSource, Sharing
from moorage.core.framework.queues import Queue
from moorage.core.model.queue import CLUSTER, Account, Pool, spoken
from moorage.core.model.resources import accrue
from moorage.core.model.workload import DEFAULT_QUEUE
from moorage.core.planning.quota.usage import QueueUsage
from moorage.core.policy import Policy
from moorage.core.state.cluster import ClusterState

MOST_LEVELS = 32
MOST_QUEUES = 10_000

_INHERITED = ("order", "min_runtime", "sharing", "preemption")


@dataclass(eq=False, repr=False)
class QueueNode:
    """A queue in its place in the tree, with its figures."""

    # With what it inherits filled in.
    queue: Queue
    declared: bool = True
    parent: "QueueNode | None" = None
    children: dict[str, "QueueNode"] = field(default_factory=dict)
    # Itself and the queues above it, the root apart; and those of them that have a limit.
    path: tuple["QueueNode", ...] = ()
    limited: tuple["QueueNode", ...] = ()
    # Those whose usage includes its own. The root keeps a usage, and is a limit, only if `not_all_lent` has accounts.
    counted_in: tuple["QueueNode", ...] = ()
    not_all_lent: Sequence[Account] = ()
    # Those of them whose share binds them; and its top queue, if that is apart or admits jobs. No eviction crosses
    # from one such tree to another, or between it and the other queues.
    capped: tuple["QueueNode", ...] = ()
    isolated_root: "QueueNode | None" = None
    # The children in or below which some guarantee is not all lent.
    lenders: list["QueueNode"] = field(default_factory=list)
    # Why nothing may start in or below it.
    problem: str = ""
    # No less than its children's together, and no more than its limit.
    guarantee: dict[Account, int] = field(default_factory=dict)
    sharing: tuple[str, Sharing] | None = None
    preemption: tuple[str, Preemption] | None = None
    # Of its own pods, and of its subtree. They are one object for a leaf.
    own: QueueUsage = field(default_factory=QueueUsage)
    total: QueueUsage = field(init=False)

    def __post_init__(self) -> None:
        self.name, self.total = self.queue.name, self.own

    def adopt(self, child: "QueueNode") -> None:
        child.parent, child.path, self.children[child.name] = self, (child, *self.path), child
        child.counted_in = (child, *self.counted_in)
        if child.queue.admission:
            # Its quota is that of flavors, which lend within their own tree.
            child.limited = tuple(each for each in self.limited if each.parent)
        else:
            child.limited = (child, *self.limited) if child.queue.limit else self.limited
        child.capped = (child, *self.capped) if self.sharing and self.sharing[1].binding else self.capped
        isolated = child.queue.apart or child.queue.admission
        child.isolated_root = self.isolated_root or (child if isolated and not self.path else None)
        inherited = {name: getattr(self.queue, name) for name in _INHERITED if getattr(child.queue, name) is None}
        child.queue = replace(child.queue, **inherited)


def translate(state: ClusterState, policy: Policy) -> tuple[dict[str, Queue], dict[str, Pool]]:
    queues: dict[str, Any] = {}
    pools: dict[str, Any] = {}
    for plugin, source in policy.queues:
        for name, translation in _translations(source, state):
            try:
                translated = list(translation())
                if not all(isinstance(each, Queue | Pool) and each.name for each in translated):
                    raise TypeError("a queue source must give queues and pools, each with a name")
            except Exception as error:  # noqa: BLE001 - whatever a plugin raises fails closed
                translated = [Queue(name=name or plugin, problem=str(PluginError(plugin, error)))]
            for each in translated:
                (queues if isinstance(each, Queue) else pools).setdefault(each.name, each)
    return queues, pools


def sprout(name: str, state: ClusterState, policy: Policy) -> Queue | None:
    for plugin, source in policy.queues:
        try:
            if (
                isinstance(source, QueueForest)
                and source.sprout
                and (queue := source.sprout(name, Lookup(state.objects)))
            ):
                return replace(queue, name=name)
        except Exception as error:  # noqa: BLE001 - whatever a plugin raises fails closed
            return Queue(name=name, problem=str(PluginError(plugin, error)))
    return None


def within(queue: Queue, size: Callable[[Account], int]) -> Queue:
    """Turn what is withheld from it into limits."""
    limit = dict(queue.limit)
    for account, amount in queue.reserved_for_others.items():
        most = max(size(account) - amount, queue.guarantee.get(account, 0))
        limit[account] = min(most, limit.get(account, most))
    return replace(queue, limit=limit) if queue.reserved_for_others else queue


def _translations(
    source: QueueSource | QueueForest, state: ClusterState
) -> list[tuple[str, Callable[[], Iterable[Queue | Pool]]]]:
    if isinstance(source, QueueForest):
        return [("", partial(source.translate, Lookup(state.objects)))]
    return [
        (found.name, partial(source.translate, found)) for _, found in sorted(state.objects(source.kind.id).items())
    ]


class QueueTree:
    def __init__(
        self, queues: Mapping[str, Queue], pools: Iterable[str], policy: Policy, sprout: Callable[[str], Queue | None]
    ) -> None:
        self._sprout = sprout
        # What became of each name that no object declares.
        self.sprouts: dict[str, Queue | None] = {}
        self._sharings = {sharing.name: (plugin, sharing) for plugin, sharing in reversed(policy.sharing)}
        preemptions = [(plugin, tactic) for plugin, tactic in policy.tactics if isinstance(tactic, Preemption)]
        self._preemptions = {tactic.name: (plugin, tactic) for plugin, tactic in reversed(preemptions)}
        self._pools = {CLUSTER, *pools}
        defaults = Queue(
            name="",
            order="FIFO",
            min_runtime=0.0,
            sharing=next((sharing.name for _, sharing in policy.sharing if sharing.by_default), None),
            preemption=preemptions[0][1].name if preemptions else None,
        )
        self.root = QueueNode(defaults, sharing=self._sharings.get(defaults.sharing or ""))
        lending = {account for queue in queues.values() if not queue.admission for account in queue.lending}
        self.root.not_all_lent = sorted(lending)
        self.root.limited = self.root.counted_in = (self.root,) if lending else ()
        # Each after its parent.
        self.queue_nodes: dict[str, QueueNode] = {}
        every = {DEFAULT_QUEUE: Queue(name=DEFAULT_QUEUE), **queues}
        for name in sorted(every):
            self._add_with_ancestors(name, every)
        self.queue_nodes[DEFAULT_QUEUE].declared = DEFAULT_QUEUE in queues
        for queue_node in (*reversed(self.queue_nodes.values()), self.root):
            queue_node.guarantee = _guarantee(queue_node)
            queue_node.lenders = [
                child for child in queue_node.children.values() if child.queue.lending or child.lenders
            ]

    def add_unknown(self, name: str, depth: int = 0) -> QueueNode:
        """Make a place for the pods that name a queue that is not declared, or no longer is."""
        queue = self.sprouts[name] = self._sprout(name)
        if queue and depth < MOST_LEVELS and queue.parent != name:
            parent = self.queue_nodes.get(queue.parent) or (
                self.add_unknown(queue.parent, depth + 1) if queue.parent else self.root
            )
            if parent.total is parent.own and parent is not self.root:
                parent.total = QueueUsage([parent.own])
            queue_node = self._add(queue, parent, "")
            queue_node.guarantee = _guarantee(queue_node)
            return queue_node
        queue_node = self._add(Queue(name=name), self.root, "")
        queue_node.declared, queue_node.problem = False, f"there is no queue {name[:64]!r}"
        return queue_node

    def remove(self, queue_node: QueueNode) -> None:
        assert queue_node.parent is not None
        del (
            self.queue_nodes[queue_node.name],
            queue_node.parent.children[queue_node.name],
            self.sprouts[queue_node.name],
        )
        if not queue_node.parent.children:
            queue_node.parent.total = queue_node.parent.own

    def _add_with_ancestors(self, name: str, queues: Mapping[str, Queue]) -> None:
        chain: dict[str, None] = {}
        while name in queues and name not in self.queue_nodes and name not in chain:
            chain[name] = None
            name = queues[name].parent
        names = list(chain)
        cycle = names[names.index(name) :] if name in chain else []
        for at, each in enumerate(cycle):
            shown = [*cycle[at : at + MOST_LEVELS], *cycle[: min(at, MOST_LEVELS)]][:MOST_LEVELS]
            self._add(queues[each], self.root, f"its parents form a cycle: {' > '.join([*shown, each])}")
        for each in reversed(names[: len(names) - len(cycle)]):
            queue = queues[each]
            parent = self.queue_nodes.get(queue.parent) if queue.parent else self.root
            if parent is None:
                self._add(
                    queue, self.root, f"its parent {queue.parent} does not exist{did_you_mean(queue.parent, queues)}"
                )
            elif len(parent.path) >= MOST_LEVELS:
                self._add(queue, self.root, f"it is more than {MOST_LEVELS} levels deep")
            elif len(self.queue_nodes) - (DEFAULT_QUEUE in self.queue_nodes) >= MOST_QUEUES and each != DEFAULT_QUEUE:
                self._add(queue, self.root, f"the cluster has more than {MOST_QUEUES:,} queues")
            else:
                self._add(queue, parent, "")

    def _add(self, queue: Queue, parent: QueueNode, misplaced: str) -> QueueNode:
        queue_node = self.queue_nodes[queue.name] = QueueNode(queue)
        parent.adopt(queue_node)
        queue_node.sharing = self._sharings.get(queue_node.queue.sharing or "")
        queue_node.preemption = None if queue.admission else self._preemptions.get(queue_node.queue.preemption or "")
        fault = queue.problem or misplaced or self._fault(queue)
        queue_node.problem = f"queue {queue.name} is invalid: {fault}" if fault else parent.problem
        return queue_node

    def _fault(self, queue: Queue) -> str:
        for account, amount in sorted(queue.guarantee.items()):
            if amount > queue.limit.get(account, amount):
                limit = spoken(account, queue.limit[account])
                return f"its guarantee of {spoken(account, amount)} is above its limit of {limit}"
        for account, amount in () if queue.admission else sorted(queue.lending.items()):
            if amount > (guarantee := queue.guarantee.get(account, 0)):
                lent, guaranteed = spoken(account, amount), spoken(account, guarantee)
                return f"its lending limit of {lent} is above its guarantee of {guaranteed}"
        pools = () if queue.admission else (pool for pool, _ in (*queue.guarantee, *queue.limit, *queue.lending))
        if unknown := sorted(set(pools) - self._pools):
            return f"there is no pool {unknown[0]}{did_you_mean(unknown[0], self._pools)}"
        # With the plugins off, a queue that names their policies simply does without.
        usual = [name for name, (_, sharing) in self._sharings.items() if sharing.by_default]
        for what, name, known, offered in (
            ("sharing", queue.sharing, self._sharings, usual),
            ("preemption", queue.preemption, self._preemptions, list(self._preemptions)),
        ):
            if name and offered and name not in known:
                return f"its {what} {name} is not one of {', '.join(sorted(offered))}"
        return ""


def _guarantee(queue_node: QueueNode) -> dict[Account, int]:
    guarantee: dict[Account, int] = {}
    for child in queue_node.children.values():
        accrue(guarantee, child.guarantee, 1)
    guarantee |= {
        account: max(amount, guarantee.get(account, 0)) for account, amount in queue_node.queue.guarantee.items()
    }
    return {account: min(amount, queue_node.queue.limit.get(account, amount)) for account, amount in guarantee.items()}
