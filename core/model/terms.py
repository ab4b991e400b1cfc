"""A job's settings, as plugins translate them from its labels and from other objects."""

from collections.abc import Mapping
from fractions import Fraction
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.model.admission import AdmissionStatus, Grant
from moorage.core.model.base import Value
from moorage.core.model.checks import Check, CheckVerdict
from moorage.core.model.device_meters import DeviceMeter, DeviceQuery
from moorage.core.model.devices import DeviceRequest
from moorage.core.model.gpus import THOUSANDTHS, exactly
from moorage.core.model.pod import Cause, Pod, Toleration
from moorage.core.model.quantity import parse_exactly
from moorage.core.model.ranks import RankKeys
from moorage.core.model.resources import Resources, add, total
from moorage.core.model.selectors import NodeTerm
from moorage.core.model.workload import Charges, Topology

# Combining constraints multiplies their terms. Dropping the rest only leaves a job fewer nodes.
_MOST_TERMS = 256


class ResourceTransformations(NamedTuple):
    """How requests become quota."""

    # The thousandths of each output that a whole unit of an input costs.
    rates: Mapping[str, Mapping[str, int]] = {}
    # Names, and prefixes of names, that cost nothing themselves.
    free: tuple[str, ...] = ()
    free_prefixes: tuple[str, ...] = ()
    # The resource name that each of some DeviceClasses is charged under, in place of its own.
    device_classes: Mapping[str, str] = {}
    # By input, another resource by whose request it is multiplied before its rates apply.
    multipliers: Mapping[str, str] = {}
    # For those of the classes that are not charged by the device, what a device's cost is read from.
    meters: Mapping[str, tuple[DeviceMeter, ...]] = {}
    # What each device of the job's requests for those classes costs. The fold fills this in.
    prices: Mapping[DeviceQuery, int] = {}

    @staticmethod
    def rate(quantity: str | float) -> int:
        """Read one of the `rates`. It is not rounded, since the price of a byte is far below a thousandth."""
        if (rate := parse_exactly(quantity)) < 0:
            raise ValueError(f"{quantity} is negative")
        return exactly(rate * THOUSANDTHS)

    def quota_of(self, pod: Pod) -> Resources:
        """Return the quota that a pod costs: for its requests, its claims and its share of a GPU."""
        requests = pod.requests
        if pod.devices:
            claims = total(claim.cost(self.device_classes, self._price) for claim in pod.devices.claims)
            requests = add(add(requests, pod.devices.added, -1), claims)
        if (share := pod.share) and pod.shared_device:
            # A job is admitted before it has a device, so a size in MiB could be all of one.
            part = Fraction(share.thousandths or THOUSANDTHS, THOUSANDTHS)
            requests = add(requests, {pod.shared_device: exactly(part * share.devices)})
        return self.quota(requests)

    def _price(self, request: DeviceRequest) -> int:
        return self.prices.get(DeviceQuery.of(request)) or self.prices.get(DeviceQuery(request.device_class), 1)

    def quota(self, requests: Resources) -> Resources:
        """Return the quota that these requests cost."""
        if not any(self):
            return requests
        counted = {name: amount for name, amount in requests.items() if not name.startswith(self.free_prefixes)}
        quota: Resources = {name: amount for name, amount in counted.items() if name not in self.free}
        for name, amount in counted.items():
            by = self.multipliers.get(name, "")
            times, unit = (counted[by], _unit(by)) if by in counted else (1, 1)
            for output, rate in self.rates.get(name, {}).items():
                quota = add(quota, {output: -(-amount * times * rate * _unit(output) // (1000 * unit * _unit(name)))})
        return quota

    def charges(self, pod: Pod, grant: Grant | None) -> Charges:
        """Return a pod's quota by the flavor that each resource was granted in."""
        flavors = grant.flavors if grant else {}
        quota = sorted(self.quota_of(pod).items()) if flavors else ()
        return tuple(((flavors[name], name), amount) for name, amount in quota if name in flavors)


class WaitForPodsReady(NamedTuple):
    """In seconds: how long an admitted job's pods may take to be ready, at first and after a failure."""

    timeout: float
    recovery: float
    # The pause before it is admitted again, which doubles up to `longest`. After `retries` of them, it is ended.
    backoff: float = 60.0
    longest: float = 3600.0
    retries: int | None = None
    # Jobs that have this are admitted one at a time: none while the pods of another are not ready.
    blocks: bool = False
    # A job that is requeued keeps its place by age. Otherwise it goes to the back of its queue.
    keeps_place: bool = False


class Placement(NamedTuple):
    """What will decide a role's nodes beside its template: added tolerations, and further constraints."""

    tolerations: tuple[Toleration, ...] = ()
    # A node must match some term of each.
    node_terms: tuple[tuple[NodeTerm, ...], ...] = ()

    def plus(self, other: "Placement") -> "Placement":
        return Placement(self.tolerations + other.tolerations, self.node_terms + other.node_terms)

    def applied(self, pod: Pod) -> Pod:
        terms = pod.node_terms
        for more in dict.fromkeys(self.node_terms):
            both = more if terms is None else (_both(one, other) for one in terms for other in more)
            terms = tuple(islice(both, _MOST_TERMS))
        return replace(pod, node_terms=terms, tolerations=tuple(dict.fromkeys(pod.tolerations + self.tolerations)))


class ElementWaits(NamedTuple):
    """Why some elements of an array must wait while others may start. An element is `size` consecutive indexes.

    Attributes:
        label: The pod label that has the index.
        codes: For each element, the position in `causes` of its cause. The highest is the most lasting.
    """

    label: str
    size: int
    codes: bytes
    causes: tuple[Cause | None, ...]

    def of(self, pod: Pod) -> Cause | None:
        index = pod.labels.get(self.label, "")
        element = int(index) // self.size if index.isascii() and index.isdecimal() else len(self.codes)
        return self.causes[self.codes[element]] if element < len(self.codes) else None

    @property
    def of_all(self) -> Cause | None:
        """Why the array must wait if it can start only as a whole."""
        return next((self.causes[code] for code in reversed(range(len(self.causes))) if code in self.codes), None)


class Terms(Value, frozen=True, kw_only=True):
    """The settings that translators give a job. Those from `halt` to `recorded` apply only if `queue` is set.

    Attributes:
        obstacle: If set, the job waits for this cause.
        prerequisite: The same, but it holds back all the job's pods, whatever gang they are in, and is no fault.
        element_waits: The same for single elements of an array. One that needs admission waits for all of them.
        not_before: None of its pods starts before this time.
        cancel: If set, the job is ended for good, with this message.
        notes: Annotations to write on the job. Translators are given them from then on, even before they are written.
        requeue: False to let its operator count each evicted pod as failed, so that none runs a second time.
        priority: In place of its pods' priority.
        implied_priority: The priority that its templates imply.
        minimum: In place of the job's own minimum.
        sizes: By role, in place of the template's requests.
        hand_over: It is to get these labels and be suspended, for another system to admit.
        delegate: The system that is to schedule it. The `JobProjector`s are then asked about it.
        delegate_group: The name of its group in that system.
        queue: If set, it must be admitted to this queue before it runs.
        tenant: The key of the `TenantSource`'s object whose past usage its quota counts in.
        halt: It must not run, even if it has been admitted.
        least: The least count of each role that may be admitted in part.
        topology, topology_roles: The topology that the pods of these roles, or else of all, must keep to.
        time_limit: For how many seconds it may be admitted, over all its admissions.
        readiness: How soon its pods must be ready.
        exchange: How its requests become quota.
        gate: For a job that cannot be suspended, the scheduling gate that holds its pods back.
        marks: The labels that those pods get when the gate is removed.
        checks, verdict: Those that must pass between the reservation of its quota and its start, and what they say.
        topology_gate: The scheduling gate that holds a pod back until it is told its topology domain.
        assigned_roles: The roles that get that gate and a `TopologyAssignment`.
        growth_gate: The scheduling gate that holds back the pods that an elastic role has no quota for.
        elastic_roles: The roles that get that gate, and so may grow while the job runs.
        adopts: The kind id and the name of a placeholder that it is to become the owner of.
        rank_keys: What tells the ranks of their pods, beside the labels of the job kinds' operators.
        gate_marks: For each of those roles, the labels and annotations that its template gets with the gate.
        recorded: Its admission as the cluster has it. That counts until this process has decided otherwise.
        placements: By role, what will confine its pods beside their template.
    """

    obstacle: Cause | None = None
    prerequisite: Cause | None = None
    element_waits: ElementWaits | None = None
    not_before: float | None = None
    cancel: str = ""
    notes: Mapping[str, str] = {}
    requeue: bool = True
    priority: int | None = None
    implied_priority: int = 0
    minimum: int | None = None
    sizes: Mapping[str, Resources] = {}
    hand_over: Mapping[str, str] = {}
    delegate: str = ""
    delegate_group: str = ""

    queue: str = ""
    halt: Cause | None = None
    tenant: str = ""
    least: Mapping[str, int] = {}
    topology: Topology | None = None
    topology_roles: tuple[str, ...] = ()
    time_limit: float | None = None
    readiness: WaitForPodsReady | None = None
    exchange: ResourceTransformations = ResourceTransformations()
    gate: str = ""
    marks: Mapping[str, str] = {}
    checks: tuple[Check, ...] = ()
    verdict: CheckVerdict | None = None
    topology_gate: str = ""
    assigned_roles: tuple[str, ...] = ()
    gate_marks: tuple[Grant, ...] = ()
    growth_gate: str = ""
    elastic_roles: tuple[str, ...] = ()
    adopts: tuple[str, str] | None = None
    rank_keys: RankKeys = RankKeys()
    recorded: AdmissionStatus | None = None
    placements: Mapping[str, Placement] = {}

    @property
    def hindrance(self) -> Cause | None:
        """Why it must not start, whatever room there is."""
        waits = self.element_waits.of_all if self.element_waits and self.queue else None
        return self.halt or self.obstacle or self.prerequisite or waits

    @property
    def gates(self) -> frozenset[str]:
        """The scheduling gates that are taken off its pods once it is admitted."""
        return frozenset(filter(None, (self.gate, self.topology_gate, self.growth_gate)))

    def as_created(self, role: str, pod: Pod) -> Pod:
        """Return a pod from this role's template as it will be once the API server has admitted it."""
        if placement := self.placements.get(role):
            pod = placement.applied(pod)
        return replace(pod, requests=self.sizes[role]) if role in self.sizes else pod


def _both(one: NodeTerm, other: NodeTerm) -> NodeTerm:
    """Return the term of the nodes that match both. One that is empty matches none."""
    if NodeTerm() in (one, other):
        return NodeTerm()
    expressions = dict.fromkeys(one.match_expressions + other.match_expressions)
    return NodeTerm(tuple(expressions), tuple(dict.fromkeys(one.match_fields + other.match_fields)))


def _unit(resource: str) -> int:
    """Return the amount that makes one whole unit of the resource."""
    return 1000 if resource == "cpu" else 1
