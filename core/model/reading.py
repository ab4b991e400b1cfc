"""What a dialect makes of a pod that was written for another scheduler."""

from collections.abc import Mapping

from msgspec.structs import replace

from moorage.core.model.base import NOTHING, Value, require
from moorage.core.model.pod import AffinityTerm, Cause, NodePreference, Pod
from moorage.core.model.selectors import NodeTerm
from moorage.core.model.terms import Placement
from moorage.core.model.workload import USUAL, Conduct, Membership, Topology


class Reading(Value, frozen=True, kw_only=True):
    """A pod's queue, priority and group, as a dialect reads them from its labels and annotations.

    All the pods of a job follow the reading of its oldest pod, but for the last five fields, which are each pod's own.

    Attributes:
        priority: In place of the pod's priority.
        topology: In place of what Moorage's own keys say.
        group: In place of its job's gang. Only its names, minimum and pod sets count.
        job: In place of its job: the name of a `PodJobKind`, and that of a job of that kind.
        queue, obstacle, conduct, accounts, preemptible, precedence, worth: As in `Membership`.
        node_terms: If there are any, the pod's node must match one of them, as well as the pod's own node affinity.
        node_preferences: Further terms of preferred node affinity, each after its weight.
        labels, affinity: The planner sees the pod with these added.
    """

    queue: str
    obstacle: Cause | None = None
    priority: int | None = None
    topology: Topology | None = None
    conduct: Conduct = USUAL
    accounts: tuple[str, ...] = ()
    node_terms: tuple[NodeTerm, ...] = ()
    node_preferences: tuple[tuple[int, NodeTerm], ...] = ()

    group: Membership | None = None
    job: tuple[str, str] | None = None

    preemptible: bool = True
    precedence: int = 0
    worth: int = 0
    labels: Mapping[str, str] = NOTHING
    affinity: tuple[AffinityTerm, ...] = ()

    def __post_init__(self) -> None:
        require(self, queue=str, conduct=Conduct)
        if not self.queue:
            raise ValueError("a queue must have a name")

    def shared(self) -> "Reading":
        """Return the part that all the pods of a job share."""
        return replace(self, precedence=0, worth=0, labels=NOTHING, affinity=())

    def for_member(self, own: "Reading") -> "Reading":
        """Return this job's reading with the fields that are the pod's own taken from `own`."""
        mine = ("preemptible", "precedence", "worth", "labels", "affinity")
        return self if own == self else replace(self, **{field: getattr(own, field) for field in mine})

    def applied(self, pod: Pod, membership: Membership) -> tuple[Pod, Membership]:
        """Return the pod and its membership with these values, which override other plugins'."""
        if self.priority not in (None, pod.priority):
            pod = replace(pod, priority=self.priority)
        if self.labels or self.affinity:
            pod = replace(pod, labels={**pod.labels, **self.labels}, affinity=(*pod.affinity, *self.affinity))
        if self.node_terms:
            pod = Placement(node_terms=(self.node_terms,)).applied(pod)
        if self.node_preferences:
            added = (NodePreference(*each) for each in self.node_preferences)
            pod = replace(pod, node_preferences=(*pod.node_preferences, *added))
        return pod, replace(
            membership,
            queue=self.queue,
            obstacle=membership.obstacle or self.obstacle,
            topology=self.topology or membership.topology,
            preemptible=self.preemptible,
            conduct=self.conduct,
            accounts=self.accounts,
            precedence=self.precedence,
            worth=self.worth,
        )
