"""What scheduling needs to know of a pod."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from msgspec.structs import force_setattr, replace

from moorage.core.model.base import NOTHING, ReadOnlyDict, Value, require, seal
from moorage.core.model.devices import ClaimSource, ContainerResources, DeviceNeeds
from moorage.core.model.limits import LONGEST_MESSAGE
from moorage.core.model.meta import Meta
from moorage.core.model.resources import Resources, add
from moorage.core.model.selectors import NodeTerm, Selector
from moorage.core.model.start_terms import StartTerms

# What was picked for a pod on its node, such as a device or a volume, in key order. The keys with this prefix are
# written on the pod with its bind, and read back. The others last only until then.
Allotment = tuple[tuple[str, str], ...]
ALLOTTED = "allotted.moorage.dev/"

# For each resource that is a partition of a device: its name, the whole device's, and how many of those it counts as.
Partitions = tuple[tuple[str, str, int], ...]

KUBE_SCHEDULER = "default-scheduler"


class Toleration(Value, frozen=True):
    """An entry of a pod's `spec.tolerations`."""

    key: str = ""
    operator: Literal["", "Equal", "Exists", "Gt", "Lt"] = ""
    value: str = ""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] = ""


class HostPort(Value, frozen=True):
    """A port that a pod takes on its node."""

    port: int
    protocol: str = "TCP"
    address: str = "0.0.0.0"


class NodePreference(Value, frozen=True):
    """A preferred term of node affinity."""

    weight: int
    preference: NodeTerm = NodeTerm()


class AffinityTerm(Value, frozen=True, cache_hash=True, kw_only=True):
    """A term of inter-pod affinity or anti-affinity. `namespaces` already holds the owner's where that is implied."""

    topology_key: str
    # None selects no pod.
    selector: Selector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: Selector | None = None
    anti: bool = False
    # None for a required term.
    weight: int | None = None

    def selects(self, pod: "Pod", namespace_labels: Mapping[str, str]) -> bool:
        if self.selector is None or not self.selector.matches(pod.labels):
            return False
        if pod.namespace in self.namespaces:
            return True
        return self.namespace_selector is not None and self.namespace_selector.matches(namespace_labels)


class SpreadConstraint(Value, frozen=True, kw_only=True):
    """A topology spread constraint. `selector` already holds the pod's values of `matchLabelKeys`."""

    topology_key: str
    max_skew: int
    required: bool
    selector: Selector | None = None
    min_domains: int = 1
    honor_node_affinity: bool = True
    honor_taints: bool = False


class VolumeClaim(Value, frozen=True):
    """A PersistentVolumeClaim that a pod uses. An `ephemeral` one is created for the pod."""

    name: str
    ephemeral: bool = False


class GpuShare(Value, frozen=True, kw_only=True):
    """So many thousandths, or so many MiB, of each of some GPUs."""

    thousandths: int = 0
    memory: int = 0
    devices: int = 1
    # Why it cannot be given.
    problem: str = ""
    # Set by the planner: the MiB of the device that it is charged for until it has one.
    counted_on: int = 0


class Mention(Value, frozen=True):
    """A workload or a pod that a message names, spelt as it is there. It is hidden from other namespaces' readers."""

    namespace: str
    name: str
    what: Literal["workload", "pod"]


class Cause(Value, frozen=True):
    """Why a pod waits: the reason and message of its `PodScheduled=False` condition."""

    reason: str
    message: str
    mentions: tuple[Mention, ...] = ()

    def __post_init__(self) -> None:
        require(self, reason=str, message=str)
        if len(self.message) > LONGEST_MESSAGE:
            force_setattr(self, "message", f"{self.message[: LONGEST_MESSAGE - 3]}...")


class Binding(Value, frozen=True):
    """A pod, by key and uid, with a node and what was picked for it there. Holds and evictions name pods so too."""

    pod: str
    uid: str
    node: str
    allotment: Allotment = ()

    @staticmethod
    def of(placed: "Pod") -> "Binding":
        return Binding(placed.key, placed.uid, placed.node, placed.allotted)


class Pod(Meta, frozen=True, kw_only=True, tag="Pod"):
    """What scheduling needs to know of a pod. Templates, expected pods and held capacity have this form too."""

    kind: ClassVar[str] = "Pod"

    scheduler: str = KUBE_SCHEDULER
    node: str = ""
    priority: int = 0
    priority_class: str = ""
    # The effective request, which always has `pods: 1`.
    requests: Resources = NOTHING
    gates: tuple[str, ...] = ()
    finished: bool = False
    succeeded: bool = False
    tolerations: tuple[Toleration, ...] = ()
    # `nodeSelector` and required node affinity as one: the node must match some term. None allows any node.
    node_terms: tuple[NodeTerm, ...] | None = None
    node_preferences: tuple[NodePreference, ...] = ()
    affinity: tuple[AffinityTerm, ...] = ()
    spread: tuple[SpreadConstraint, ...] = ()
    host_ports: tuple[HostPort, ...] = ()
    volume_claims: tuple[VolumeClaim, ...] = ()
    # The names in `spec.resourceClaims`, and the claim or the template that each stands for.
    resource_claims: tuple[str, ...] = ()
    claim_sources: tuple[ClaimSource, ...] = ()
    # The claim that serves its extended resources, as its status says.
    extended_claim: str = ""
    # Only if it has extended resources and more than one container.
    containers: tuple[ContainerResources, ...] = ()
    # Set by the fold, if DRA bears on the pod.
    devices: DeviceNeeds | None = None
    share: GpuShare | None = None
    allotted: Allotment = ()
    # From the policy's device types, for `cost_of`: the resource that its share is of, and its requests' partitions.
    shared_device: str = ""
    partitions: Partitions = ()
    # What the pod's status says now, so that it is written only on change. Plugins always see None.
    reported: Cause | None = None
    # When the API server says that it got its node. Plugins always see 0.
    started: float = 0.0
    # The end of a terminating pod's grace period, once the API server has said.
    leaves: float = 0.0
    # `status.nominatedNodeName`, while it has no node.
    nominated: str = ""
    never_preempts: bool = False
    # Not on its node yet: it stands for capacity that a hold keeps there.
    held: bool = False
    # Not created yet: it stands for a pod that its job will have.
    expected: bool = False
    # The features that its node must declare.
    node_features: tuple[str, ...] = ()
    # The PodGroup of Kubernetes' own gang API that it names or, in 1.35, `workload/group/replica key`.
    scheduling_group: str = ""
    # Its gang's minimum when it was bound, as written on it then. Plugins always see 0.
    gang_minimum: int = 0
    # `terminationGracePeriodSeconds`.
    grace: int = 30
    # The terms that its status records. Plugins always see None.
    terms: StartTerms | None = None
    # When its last container ended, once it has finished.
    ended: float = 0.0
    # Why a failed pod that has `REQUEUE_CODE` will be replaced. Empty if it failed for good.
    ending: Literal["", "Disrupted", "Requeued"] = ""
    # The reason of its condition DisruptionTarget, once it is being deleted.
    disruption: str = ""

    def __post_init__(self) -> None:
        # A copy's are sealed already.
        if not type(self.labels) is type(self.annotations) is type(self.extra) is type(self.requests) is ReadOnlyDict:
            seal(self, "labels", "annotations", "extra", "requests")

    def needing(self, needs: DeviceNeeds | None) -> "Pod":
        """Return the pod with these needs in place of any that it has. With None it is as it was observed."""
        if needs is None and self.devices is None:
            return self
        requests = add(self.requests, self.devices.added, -1) if self.devices else self.requests
        return replace(self, requests=add(requests, needs.added) if needs else requests, devices=needs)


def occupies_node(pod: Pod) -> bool:
    """Say whether the pod takes up capacity on a node. A terminating pod still does."""
    return bool(pod.node) and not pod.finished


def persisted_part(allotment: Allotment) -> Allotment:
    """Return the entries that are written on the pod as annotations, and so outlast its bind."""
    return tuple(each for each in allotment if each[0].startswith(ALLOTTED))


def is_node_bound(pod: Pod) -> bool:
    """Say whether it is a DaemonSet's pod or a static one, which stays as long as its node."""
    return any(owner.kind in ("DaemonSet", "Node") for owner in pod.owners)


def label_keys_selected_by(pod: Pod) -> set[str]:
    """Return the label keys on other pods that this pod's affinity and spread look at."""
    selectors = [term.selector for term in pod.affinity] + [constraint.selector for constraint in pod.spread]
    return {requirement.key for selector in selectors if selector for requirement in selector.requirements}
