"""The schemas of KAI's Queue, PodGroup and Topology."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from moorage.core.api import MOST_ROLES, Kind, Object, at_most, parse_seconds
from moorage.integrations.shared.schema import Count, Loose

_MOST_LEVELS = 16
# Earlier groupers copied these from a Job, and KAI has since dropped them.
_FORMER_FIELDS = ("spec.parallelism", "spec.completions", "spec.backoffLimit")


def seconds_of(duration: str, field: str) -> float:
    """Read a duration that may be negative, or raise ValueError that names the field."""
    try:
        return parse_seconds(duration.removeprefix("-")) * (-1 if duration.startswith("-") else 1)
    except ValueError as error:
        raise ValueError(f"{field}: {error}") from None


class Quota(Loose, frozen=True):
    """A queue's figures for one resource, in KAI's unit for that. A negative quota or limit means none."""

    quota: float = 0
    limit: float = 0
    over_quota_weight: Annotated[float, msgspec.Meta(ge=0, le=2**53)] = 0


class Quotas(Loose, frozen=True):
    gpu: Quota = Quota()
    cpu: Quota = Quota()
    memory: Quota = Quota()


class QueueSpec(Loose, frozen=True):
    """The `spec` of one of KAI's Queues."""

    parent_queue: str = ""
    priority: int = 100
    preempt_min_runtime: str | None = None
    reclaim_min_runtime: str | None = None
    resources: Quotas = Quotas()

    def __post_init__(self) -> None:
        for name, given in (("preempt", self.preempt_min_runtime), ("reclaim", self.reclaim_min_runtime)):
            try:
                parse_seconds(given or 0)
            except ValueError as error:
                raise ValueError(f"{name}MinRuntime: {error}") from None


class Queue(Loose, frozen=True):
    spec: QueueSpec = QueueSpec()


class Constraint(Loose, frozen=True):
    topology: str = ""
    required_topology_level: str = ""
    preferred_topology_level: str = ""


class SubGroup(Loose, frozen=True):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    min_member: Count = 0
    parent: str | None = None
    topology_constraint: Constraint | None = None
    min_sub_group: Count | None = None


class GroupSpec(Loose, frozen=True):
    """The `spec` of one of KAI's PodGroups."""

    min_member: Count = 1
    queue: str = ""
    priority_class_name: str = ""
    preemptibility: str = ""
    topology_constraint: Constraint = Constraint()
    sub_groups: tuple[SubGroup, ...] = ()
    mark_unschedulable: bool | None = None
    scheduling_backoff: int | None = None
    min_sub_group: Count | None = None
    preemption_delay: str | None = None
    staleness_grace_period: str | None = None

    def __post_init__(self) -> None:
        at_most(MOST_ROLES, len(self.sub_groups), "subGroups")
        self.parents_first()
        children = Counter(each.parent or "" for each in self.sub_groups)
        for name, least in (("", self.min_sub_group), *((each.name, each.min_sub_group) for each in self.sub_groups)):
            if least is not None and least > children[name]:
                raise ValueError(f"minSubGroup: {name or 'it'} needs {least} subgroups, and has {children[name]}")
        seconds_of(self.preemption_delay or "0", "preemptionDelay")
        seconds_of(self.staleness_grace_period or "0", "stalenessGracePeriod")

    def parents_first(self) -> dict[str, SubGroup]:
        """Return the subgroups by name, each after its parent. Raise ValueError if they form no tree."""
        ordered, rest = dict[str, SubGroup](), list(self.sub_groups)
        if len({each.name for each in rest}) < len(rest):
            raise ValueError("subGroups: each needs a name of its own")
        for _ in range(_MOST_LEVELS):
            if not rest:
                break
            if not (ready := [each for each in rest if not each.parent or each.parent in ordered]):
                raise ValueError(f"subGroups: the parent of {rest[0].name} is missing, or is below it")
            ordered |= {each.name: each for each in ready}
            rest = [each for each in rest if each.name not in ordered]
        if rest:
            raise ValueError(f"subGroups: they are more than {_MOST_LEVELS} levels deep")
        return ordered


class GroupStatus(Loose, frozen=True):
    resources_status: dict[str, dict[str, str | int]] | None = None
    scheduling_conditions: tuple[dict[str, Any], ...] | None = None


class PodGroup(Loose, frozen=True):
    spec: GroupSpec = GroupSpec()
    status: GroupStatus = GroupStatus()


class _Level(Loose, frozen=True):
    node_label: str
    alias: str = ""


class _Levels(Loose, frozen=True):
    levels: tuple[_Level, ...] = ()


class Levels(Loose, frozen=True):
    spec: _Levels = _Levels()


def _on_group(found: Object[PodGroup]) -> Iterator[str]:
    assert found.body is not None
    if found.body.spec.mark_unschedulable is False:
        yield "spec.markUnschedulable is not implemented"
    if found.body.spec.scheduling_backoff not in (None, -1):
        yield "spec.schedulingBackoff is not implemented"


QUEUE = Kind(
    "scheduling.run.ai/v2",
    "Queue",
    "queues",
    schema=Queue,
    exhaustive=True,
    unreported=("spec.displayName",),
    namespaced=False,
    remarks=lambda _: (),
)
POD_GROUP = Kind(
    "scheduling.run.ai/v2alpha2",
    "PodGroup",
    "podgroups",
    schema=PodGroup,
    exhaustive=True,
    unreported=_FORMER_FIELDS,
    remarks=_on_group,
)
TOPOLOGY = Kind("kai.scheduler/v1alpha1", "Topology", "topologies", schema=Levels, exhaustive=True, namespaced=False)
