"""The queue tree, built from what plugins translate. An invalid queue stops only the work in and below it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from moorage.core.errors import did_you_mean
from moorage.core.framework.eviction import Preemption
from moorage.core.framework.queueing import Sharing
from moorage.core.framework.queues import Queue
from moorage.core.model.queue import CLUSTER, Account, Pool, spoken
from moorage.core.model.resources import accrue
from moorage.core.model.start_terms import MAX_GRACE_SECONDS
from moorage.core.model.workload import DEFAULT_QUEUE
from moorage.core.planning.quota.usage import QueueUsage
from moorage.core.policy import Policy
from moorage.core.sharding import SHARD

MOST_LEVELS = 32
MOST_QUEUES = 10_000

_INHERITED = (
    *("order", "min_runtime", "sharing", "preemption", "preemption_timing"),
    *("default_time_limit", "max_time_limit", "max_grace", "shard"),
)


@dataclass(eq=False, repr=False)
class QueueNode:
    """A queue in the tree, with its usage. The root is a node with no name, above the top queues.

    Attributes:
        queue: Its spec, with what it inherits filled in.
        declared: False for a `default` that has no object, and for a name that only pods give.
        path: Itself and the queues above it, without the root.
        limited: Those of `path` that have a limit in pools.
        by_user, budgeted: Those of `path` that limit each user, and those that have a budget.
        counted_in: The nodes whose `total` includes its usage.
        lending_limited_accounts: For the root, the accounts in which some queue has a lending limit. If there are any,
            the root keeps a usage, and is in `limited` and `counted_in` too.
        share_bound: Those of `path` that may not borrow while a sibling waits below its share.
        isolated_root: Its top queue, if that is `apart` or admits jobs. No eviction crosses into or out of such a tree.
        lending_limited: The children in or below which some queue has a lending limit.
        problem: Why nothing may start in or below it.
        guarantee: Its guarantee, raised to its children's together and lowered to its limit.
        sharing, preemption: Its policies, each with the name of its plugin.
        own, total: The usage of its own pods, and of its subtree. They are one object for a leaf.
    """

    queue: Queue
    declared: bool = True
    parent: "QueueNode | None" = None
    children: dict[str, "QueueNode"] = field(default_factory=dict)
    path: tuple["QueueNode", ...] = ()
    limited: tuple["QueueNode", ...] = ()
    by_user: tuple["QueueNode", ...] = ()
    budgeted: tuple["QueueNode", ...] = ()
    counted_in: tuple["QueueNode", ...] = ()
    lending_limited_accounts: Sequence[Account] = ()
    share_bound: tuple["QueueNode", ...] = ()
    isolated_root: "QueueNode | None" = None
    lending_limited: list["QueueNode"] = field(default_factory=list)
    problem: str = ""
    guarantee: dict[Account, int] = field(default_factory=dict)
    sharing: tuple[str, Sharing] | None = None
    preemption: tuple[str, Preemption] | None = None
    own: QueueUsage = field(default_factory=QueueUsage)
    total: QueueUsage = field(init=False)

    def __post_init__(self) -> None:
        self.name, self.total = self.queue.name, self.own

    @cached_property
    def height(self) -> int:
        """How many levels of declared queues are below it."""
        return max((child.height + 1 for child in self.children.values() if child.declared), default=0)

    @property
    def preempts_within(self) -> bool:
        """Whether its workloads may evict its own lower priorities."""
        return self.preemption is not None and self.preemption[1].within

    @property
    def tells_users_apart(self) -> bool:
        return bool(self.by_user) or self.queue.order == "FairByUser"

    @property
    def looks_ahead(self) -> bool:
        """Whether its turn among its siblings depends on its shares and on what it would start next."""
        return bool(self.parent and self.parent.sharing and self.parent.sharing[1].looks_ahead)

    def add_child(self, child: "QueueNode") -> None:
        """Attach a child, and work out all that it takes from its place in the tree."""
        child.parent, child.path, self.children[child.name] = self, (child, *self.path), child
        child.counted_in = (child, *self.counted_in)
        if child.queue.admission:
            # Its quota is that of flavors, which lend within their own tree.
            child.limited = tuple(each for each in self.limited if each.parent)
        else:
            child.limited = (child, *self.limited) if child.queue.limit else self.limited
        child.share_bound = (child, *self.share_bound) if self.sharing and self.sharing[1].binding else self.share_bound
        isolated = child.queue.apart or child.queue.admission
        child.isolated_root = self.isolated_root or (child if isolated and not self.path else None)
        inherited = {name: getattr(self.queue, name) for name in _INHERITED if getattr(child.queue, name) is None}
        if child.isolated_root is child and "preemption_timing" in inherited:
            inherited["preemption_timing"] = "Immediate"
        child.queue = queue = replace(child.queue, **inherited)
        if (most := min(filter(None, (queue.max_time_limit, self.queue.max_time_limit)), default=None)) is not None:
            child.queue = replace(
                queue, max_time_limit=most, default_time_limit=min(queue.default_time_limit or most, most)
            )
        limits_users = queue.user_limit or queue.user_max_running is not None
        child.by_user = (child, *self.by_user) if limits_users else self.by_user
        child.budgeted = (child, *self.budgeted) if queue.budget else self.budgeted


def with_reserved_limits(queue: Queue, size: Callable[[Account], int]) -> Queue:
    """Return the queue with its `reserved_for_others` turned into limits, given the size of each account."""
    limit = dict(queue.limit)
    for account, amount in queue.reserved_for_others.items():
        most = max(size(account) - amount, queue.guarantee.get(account, 0))
        limit[account] = min(most, limit.get(account, most))
    return replace(queue, limit=limit) if queue.reserved_for_others else queue


class QueueTree:
    """The tree of queues. A queue whose parent is missing or in a cycle is put at the top, and is invalid.

    Attributes:
        queue_nodes: By name, each after its parent.
        undeclared: The names that only pods give, each with its dynamic queue if a plugin has one.
        budgeted: The queues that have a budget.
        has_native, counts_users: Any of Moorage's own queues is declared; any queue tells users apart.
    """

    def __init__(
        self,
        queues: Mapping[str, Queue],
        pools: Mapping[str, Pool],
        policy: Policy,
        dynamic: Callable[[str], Queue | None],
    ) -> None:
        self._shard = policy.record.shard
        self._shard_pools = {name for name, pool in pools.items() if SHARD in pool.labels}
        self._dynamic_queue = dynamic
        self.undeclared: dict[str, Queue | None] = {}
        self._sharings = {sharing.name: (plugin, sharing) for plugin, sharing in reversed(policy.sharing)}
        preemptions = [(plugin, tactic) for plugin, tactic in policy.tactics if isinstance(tactic, Preemption)]
        self._preemptions = {tactic.name: (plugin, tactic) for plugin, tactic in reversed(preemptions)}
        # A dialect's policies serve only the queues that name them.
        dialects = {plugin for plugin, _ in policy.readers.values()}
        self._pools = {CLUSTER, *pools}
        defaults = Queue(
            name="",
            order="FIFO",
            min_runtime=0.0,
            preemption_timing="WhenWorthIt",
            max_grace=MAX_GRACE_SECONDS,
            shard="",
            sharing=next((sharing.name for _, sharing in policy.sharing if sharing.by_default), None),
            preemption=next((tactic.name for plugin, tactic in preemptions if plugin not in dialects), None),
        )
        self.root = QueueNode(defaults, sharing=self._sharings.get(defaults.sharing or ""))
        lending = {account for queue in queues.values() if not queue.admission for account in queue.lending}
        self.root.lending_limited_accounts = sorted(lending)
        self.root.limited = self.root.counted_in = (self.root,) if lending else ()
        self.queue_nodes: dict[str, QueueNode] = {}
        every = {DEFAULT_QUEUE: Queue(name=DEFAULT_QUEUE), **queues}
        for name in sorted(every):
            self._add_with_ancestors(name, every)
        self.queue_nodes[DEFAULT_QUEUE].declared = DEFAULT_QUEUE in queues
        for queue_node in (*reversed(self.queue_nodes.values()), self.root):
            queue_node.guarantee = _guarantee(queue_node)
            children = queue_node.children.values()
            queue_node.lending_limited = [child for child in children if child.queue.lending or child.lending_limited]
        self.budgeted = [each for each in self.queue_nodes.values() if each.queue.budget]
        self.has_native = any(each.declared and not each.isolated_root for each in self.queue_nodes.values())
        self.counts_users = any(each.tells_users_apart for each in self.queue_nodes.values())

    def add_undeclared(self, name: str, depth: int = 0) -> QueueNode:
        """Add a queue that pods name and no object declares: a dynamic one, or else an invalid one."""
        queue = self.undeclared[name] = self._dynamic_queue(name)
        if queue and depth < MOST_LEVELS and queue.parent != name:
            parent = self.root
            if queue.parent:
                parent = self.queue_nodes.get(queue.parent) or self.add_undeclared(queue.parent, depth + 1)
            if parent.total is parent.own and parent is not self.root:
                parent.total = QueueUsage([parent.own])
            queue_node = self._add(queue, parent, "")
            queue_node.guarantee = _guarantee(queue_node)
            return queue_node
        queue_node = self._add(Queue(name=name), self.root, "")
        queue_node.declared, queue_node.problem = False, f"there is no queue {name[:64]!r}"
        return queue_node

    def remove(self, queue_node: QueueNode) -> None:
        """Remove an undeclared queue."""
        name, parent = queue_node.name, queue_node.parent
        assert parent is not None
        del self.queue_nodes[name], parent.children[name], self.undeclared[name]
        if not parent.children:
            parent.total = parent.own

    def _add_with_ancestors(self, name: str, queues: Mapping[str, Queue]) -> None:
        """Add a queue after those of its ancestors that are not in the tree yet."""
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
                hint = did_you_mean(queue.parent, queues)
                self._add(queue, self.root, f"its parent {queue.parent} does not exist{hint}")
            elif len(parent.path) >= MOST_LEVELS:
                self._add(queue, self.root, f"it is more than {MOST_LEVELS} levels deep")
            elif len(self.queue_nodes) - (DEFAULT_QUEUE in self.queue_nodes) >= MOST_QUEUES and each != DEFAULT_QUEUE:
                self._add(queue, self.root, f"the cluster has more than {MOST_QUEUES:,} queues")
            else:
                self._add(queue, parent, "")

    def _add(self, queue: Queue, parent: QueueNode, misplaced: str) -> QueueNode:
        """Add one queue. `misplaced` says why it could not go below the parent that it names, if that is so."""
        queue_node = self.queue_nodes[queue.name] = QueueNode(queue)
        parent.add_child(queue_node)
        queue_node.sharing = self._sharings.get(queue_node.queue.sharing or "")
        queue_node.preemption = None if queue.admission else self._preemptions.get(queue_node.queue.preemption or "")
        fault = queue.problem or misplaced or self._fault(queue)
        queue_node.problem = f"queue {queue.name} is invalid: {fault}" if fault else parent.problem
        if (
            not queue_node.problem
            and self._shard not in (None, own := queue_node.queue.shard)
            and self._is_tied(queue_node)
        ):
            where = f"shard {own}" if own else "the shard with no name"
            queue_node.problem = f"the quota of queue {queue.name} is kept in {where}, so its work runs only there"
        return queue_node

    def _is_tied(self, queue_node: QueueNode) -> bool:
        """Say whether it has quota that each shard would give anew. That in a pool of one shard's nodes is not such."""
        queue = queue_node.queue
        pools = {pool for pool, _ in (*queue.guarantee, *queue.limit)}
        counts = queue.max_running is not None or queue.user_max_running is not None or queue.user_limit or queue.budget
        return not queue_node.isolated_root and bool(counts or pools - self._shard_pools)

    def _fault(self, queue: Queue) -> str:
        """Say what is wrong with a queue's spec, if anything."""
        for account, amount in sorted(queue.guarantee.items()):
            if amount > queue.limit.get(account, amount):
                limit = spoken(account, queue.limit[account])
                return f"its guarantee of {spoken(account, amount)} is above its limit of {limit}"
        if not queue.admission:
            for account, amount in sorted(queue.lending.items()):
                if amount > (guarantee := queue.guarantee.get(account, 0)):
                    lent, guaranteed = spoken(account, amount), spoken(account, guarantee)
                    return f"its lending limit of {lent} is above its guarantee of {guaranteed}"
            if unknown := sorted({pool for pool, _ in (*queue.guarantee, *queue.limit, *queue.lending)} - self._pools):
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
    for account, amount in queue_node.queue.guarantee.items():
        guarantee[account] = max(amount, guarantee.get(account, 0))
    return {account: min(amount, queue_node.queue.limit.get(account, amount)) for account, amount in guarantee.items()}
