"""The terms of quota: accounts, and the sets of nodes that they are kept for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from moorage.core.model.node import Node, Taint
from moorage.core.model.pod import Pod
from moorage.core.model.quantity import format_amount
from moorage.core.model.resources import Resources
from moorage.core.model.selectors import NodeTerm

# Quota is kept by (pool or flavor, resource). A pod counts in the whole cluster, in each pool that its node is in, and
# in the flavors that its job was admitted with.
Account = tuple[str, str]
Amounts = Mapping[Account, int]

CLUSTER = ""

# The finalizer of a Queue or a Pool whose deletion would harm work.
IN_USE = "moorage.dev/in-use"
FINALIZERS = "metadata.finalizers"


@dataclass(frozen=True, kw_only=True)
class NodeSet:
    """The nodes that have these labels and taints, whether or not any exist yet. Quota is kept under its name."""

    name: str
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()

    def untolerated_taint(self, pod: Pod) -> Taint | None:
        barring = (taint for taint in self.taints if taint.effect != "PreferNoSchedule")
        return next((taint for taint in barring if not taint.tolerated_by(pod)), None)

    def could_match(self, term: NodeTerm) -> bool:
        """Say whether one of its nodes could satisfy the term. Labels that it does not have may be anything."""
        return all(each.accepts(self.labels[each.key]) for each in term.match_expressions if each.key in self.labels)


@dataclass(frozen=True, kw_only=True)
class Pool(NodeSet):
    """Nodes in whose quota a pod counts because it runs on one of them."""

    # If given, an autoscaler can grow it to this size.
    maximum: Resources | None = None
    # How many seconds work that was admitted on quota waits for those nodes.
    timeout: float = 900.0
    # If set, it does not count as scalable.
    problem: str = ""
    # The keys of labels that its nodes do not have.
    without: tuple[str, ...] = ()

    def covers(self, labels: Mapping[str, str]) -> bool:
        """Say whether a node with these labels is in it."""
        return self.labels.items() <= labels.items() and labels.keys().isdisjoint(self.without)


@dataclass(frozen=True, kw_only=True)
class NodeReservation(NodeSet):
    """Nodes that only these queues and their children may use from `start` to `end`. With none it is maintenance."""

    start: float
    end: float
    queues: tuple[str, ...] = ()

    def __hash__(self) -> int:
        return hash(self.name)

    def covers(self, node: Node) -> bool:
        return self.labels.items() <= node.labels.items()


def charges(requests: Resources, pools: Iterable[str]) -> dict[Account, int]:
    return {(pool, resource): amount for pool in pools for resource, amount in requests.items()}


def spoken(account: Account, amount: int) -> str:
    """Word an amount of the cluster or of a pool. A flavor would be called a pool, so word that yourself."""
    pool, resource = account
    return f"{format_amount(resource, amount)} {resource}" + (f" in pool {pool}" if pool else "")


def in_cluster(resources: Resources) -> dict[Account, int]:
    return {(CLUSTER, name): amount for name, amount in resources.items()}


def of_cluster(figures: Amounts) -> dict[str, int]:
    return {name: amount for (pool, name), amount in figures.items() if pool == CLUSTER}
