"""A job's admission on quota: what it was given, and how that ended."""

import enum
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

import msgspec
from msgspec.structs import replace

from moorage.core.model.base import Value
from moorage.core.model.pod import Pod, Toleration
from moorage.core.model.selectors import NodeTerm, Selector


class Ground(enum.StrEnum):
    """Why pods are evicted. The values are the reasons of their Events."""

    PREEMPTED = "Preempted"
    CONSOLIDATED = "Consolidated"
    GANG_RELEASED = "GangReleased"
    TIME_LIMIT = "TimeLimitExceeded"
    NOT_READY = "PodsReadyTimeout"
    HALTED = "Halted"
    NODE_FAILURES = "NodeFailures"


HOSTNAME = "kubernetes.io/hostname"
# A topology domain, as its values of an assignment's `keys`.
Domain = tuple[str, ...]


def domain_name(domain: Domain) -> str:
    return "/".join(domain)


class TopologyAssignment(Value, frozen=True, kw_only=True):
    """Where a role's pods are to run, as in Kueue.

    Attributes:
        levels: The node labels of its flavor's topology, from wide to narrow.
        domains: In rank order, each domain's values of the `keys`, and how many pods it takes. After a move, a
            domain may be listed twice.
        gate: The scheduling gate that holds each pod back until its domain is in its node selector.
    """

    levels: tuple[str, ...]
    domains: tuple[tuple[Domain, int], ...]
    gate: str

    @property
    def names_nodes(self) -> bool:
        return self.levels[-1:] == (HOSTNAME,)

    @property
    def keys(self) -> tuple[str, ...]:
        """The labels that tell a domain. A hostname does so by itself."""
        return self.levels[-1:] if self.names_nodes else self.levels

    @property
    def by_rank(self) -> list[Domain]:
        """The domain of each pod's place."""
        return [domain for domain, count in self.domains for _ in range(count)]

    def of(self, by_rank: Iterable[Domain]) -> "TopologyAssignment":
        """Return this assignment with these places."""
        return replace(self, domains=tuple((domain, len(list(run))) for domain, run in groupby(by_rank)))


class Grant(Value, frozen=True, kw_only=True):
    """What one role of a job is admitted with, like Kueue's PodSetAssignment. `flavors` goes by resource.

    `labels` and `annotations` are what admission checks add to its pods. With `awaits_domain`, its topology is
    chosen only once those checks have brought its nodes. With a `gate` the role is elastic: `count` changes while the
    job runs, and that scheduling gate holds back the pods beyond it.
    """

    role: str
    count: int
    flavors: Mapping[str, str] = {}
    node_labels: Mapping[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()
    topology: TopologyAssignment | None = None
    awaits_domain: bool = False
    gate: str = ""
    labels: Mapping[str, str] = {}
    annotations: Mapping[str, str] = {}

    def plus(self, other: "Grant") -> "Grant":
        """Return this grant with all that the other adds to pods."""
        return replace(
            self,
            node_labels={**self.node_labels, **other.node_labels},
            tolerations=tuple(dict.fromkeys(self.tolerations + other.tolerations)),
            labels={**self.labels, **other.labels},
            annotations={**self.annotations, **other.annotations},
        )

    def confine(self, pod: Pod) -> Pod:
        """Return the pod as it would be with these node labels and tolerations."""
        terms, demanded = pod.node_terms, Selector.of(self.node_labels).requirements
        if demanded:
            terms = tuple(
                NodeTerm(tuple(dict.fromkeys(demanded + term.match_expressions)), term.match_fields)
                for term in ((NodeTerm(),) if terms is None else terms)
            )
        return replace(pod, node_terms=terms, tolerations=tuple(dict.fromkeys(pod.tolerations + self.tolerations)))


class EvictionRecord(Value, frozen=True, kw_only=True):
    """How a job's admission ended.

    Attributes:
        reason: The reason of the cause that halted it, if one did.
        rival: The queue of the workload that preempted it.
        borrowing: That workload borrowed quota.
    """

    ground: Ground
    time: float
    message: str
    reason: str = ""
    rival: str = ""
    borrowing: bool = False


class AdmissionStatus(Value, frozen=True, kw_only=True):
    """The latest admission of a job. A stopped one keeps its grants, since its pods cost quota until they have gone.

    Attributes:
        uid: The job's, so that a later job of the same name does not inherit this.
        sizes: By role, what the template requested at the admission.
        claims: The `PodClaim.spec`s that it was admitted with, if this log has the admission.
        since: When its quota was reserved.
        awaits_checks: It has its quota, and may not start until its admission checks have passed and no grant
            `awaits_domain`.
        checked: When they passed, if it had any.
        ready: Its pods are ready.
        ready_changed: When `ready` last changed. None until they have been ready once.
        stop: The eviction that ended this admission, if one has.
        spent: The seconds for which it was admitted before, which count towards its time limit.
        setbacks: How often it has been requeued with a backoff.
        not_before: When that backoff ends.
        ended: It is deactivated. It is not admitted again until its translator has halted it, and then ceased to.
        unrecorded: It is not admitted again until `Terms.recorded` shows that it has lost its quota.
        unhealthy: By `domain_name`, the nodes or wider domains of its assignments that await a replacement.
        shrunk: For each role that is not elastic and has been scaled down, the pods that it still has quota for.
        outgrown: Since when an elastic role has needed more pods than its grant covers.
        lacks_nodes_since: When it began to wait for such a replacement, or for nodes that its checks were to bring.
    """

    uid: str
    queue: str = ""
    grants: tuple[Grant, ...] = ()
    sizes: Mapping[str, Mapping[str, int]] = {}
    claims: tuple[str, ...] = ()
    since: float = 0.0
    awaits_checks: bool = False
    checked: float | None = None
    ready: bool = False
    ready_changed: float | None = None
    stop: EvictionRecord | None = None
    spent: float = 0.0
    setbacks: int = 0
    not_before: float = 0.0
    ended: bool = False
    unrecorded: bool = False
    unhealthy: tuple[str, ...] = ()
    lacks_nodes_since: float | None = None
    shrunk: Mapping[str, int] = {}
    outgrown: float | None = None

    @property
    def awaits_domains(self) -> bool:
        return any(grant.awaits_domain for grant in self.grants)

    @property
    def lack_of_nodes(self) -> str:
        """A clause that says which nodes it waits for, if `lacks_nodes_since` is set."""
        if self.awaits_domains:
            return "its pods do not fit the nodes in the topology that they ask for"
        more = f" and {len(self.unhealthy) - 3} more" if self.unhealthy[3:] else ""
        return (
            f"nothing in its topology domain has yet replaced {', '.join(self.unhealthy[:3]) or 'a failed node'}{more}"
        )

    @property
    def holds_quota(self) -> bool:
        """Whether quota is reserved for the job: it was granted some, and has not been evicted since."""
        return bool(self.grants) and self.stop is None

    @property
    def admitted_at(self) -> float:
        """When it was allowed to start, unless it `awaits_checks`. Its time limit counts from then."""
        return self.since if self.checked is None else self.checked

    @property
    def readiness_clock_start(self) -> float:
        """When `WaitForPodsReady` began to count: at the admission, or when the pods last ceased to be ready."""
        return self.ready_changed or self.admitted_at

    def grant(self, role: str) -> Grant | None:
        return next((grant for grant in self.grants if grant.role == role), None)


def grants_digest(grants: Sequence[Grant]) -> str:
    """Return a short hash of the counts and flavors, which tells whether a job has been edited for these grants.

    The counts of elastic roles are left out, since they change while it runs.
    """
    facts = sorted((grant.role, -1 if grant.gate else grant.count, sorted(grant.flavors.items())) for grant in grants)
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:12]
