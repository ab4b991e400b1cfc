"""The terms of the group that a pod names in `spec.schedulingGroup`, which is Kubernetes' own gang API."""

from msgspec.structs import replace

from moorage.core.model.base import Value, require
from moorage.core.model.pod import Pod
from moorage.core.model.workload import Membership, Topology


class SchedulingGroup(Value, frozen=True, kw_only=True):
    """What a group's object asks for its pods.

    Attributes:
        membership: Their workload, before the annotators have seen it.
        priority: In place of each pod's own.
        never_preempts: They evict nobody, whatever their own policy is.
    """

    membership: Membership
    priority: int | None = None
    never_preempts: bool = False

    def __post_init__(self) -> None:
        require(self, membership=Membership)

    @property
    def ties_its_pods(self) -> bool:
        """Whether its pods start, are placed or are evicted together. If not, their job may still be a gang."""
        own = self.membership
        return bool(own.is_gang or own.topology or own.obstacle or not own.replaceable)

    def with_priority(self, pod: Pod) -> Pod:
        priority = pod.priority if self.priority is None else self.priority
        return replace(pod, priority=priority, never_preempts=pod.never_preempts or self.never_preempts)

    def with_topology(self, annotated: Membership) -> Membership:
        """Add the group's required labels to a topology that annotators have put in place of its own."""
        if (own := self.membership.topology) is None or annotated.topology == own:
            return annotated
        asked = annotated.topology or Topology()
        required = tuple(dict.fromkeys((*own.required, *asked.required)))
        preferred = tuple(label for label in asked.preferred if label not in required)
        return replace(annotated, topology=replace(asked, required=required, preferred=preferred))
