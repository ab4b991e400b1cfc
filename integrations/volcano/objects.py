"""The schemas of Volcano's PodGroup, Queue and HyperNode."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec

from moorage.core.api import MOST_RESOURCES, MOST_ROLES, Kind, LabelSelector, Object, at_most
from moorage.integrations.shared.configs import go_pattern
from moorage.integrations.shared.schema import Count, Loose, Quantities, amounts
from moorage.integrations.volcano.keys import TASK

VERSION = "scheduling.volcano.sh/v1beta1"

_OF_OTHER_PLUGINS = (
    *("cooldown-time", "revocable-zone", "jdb-min-available", "jdb-max-unavailable", "numa-topology-policy"),
    *("hierarchy", "hierarchy-weights", "nodegroup-resource-limits"),
)


class NetworkTopology(Loose, frozen=True):
    mode: Literal["hard", "soft"] = "hard"
    highest_tier_allowed: int | None = None
    highest_tier_name: str = ""


class SubGroupPolicy(Loose, frozen=True):
    """Which of a group's pods form subgroups, how large each is, and how many the group needs."""

    name: str = ""
    sub_group_size: Count = 1
    min_sub_groups: Count = 0
    label_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    network_topology: NetworkTopology | None = None

    @property
    def task(self) -> str:
        """The task that all its pods are in, if its selector says so."""
        requirements = self.label_selector.selector().requirements if self.label_selector else ()
        named = (each.values for each in requirements if (each.key, each.operator) == (TASK, "In"))
        return next((values[0] for values in named if len(values) == 1), "")


class GroupSpec(Loose, frozen=True):
    """The `spec` of a Volcano PodGroup: the gang's minimum, queue, priority and network topology."""

    min_member: Count = 0
    min_task_member: Mapping[str, Count] = {}
    min_resources: Quantities = {}
    queue: str = ""
    priority_class_name: str = ""
    network_topology: NetworkTopology | None = None
    sub_group_policy: tuple[SubGroupPolicy, ...] = ()

    def __post_init__(self) -> None:
        at_most(MOST_ROLES, len(self.min_task_member), "tasks in minTaskMember")
        at_most(MOST_RESOURCES, len(self.min_resources), "resources in minResources")
        at_most(MOST_ROLES, len(self.sub_group_policy), "policies in subGroupPolicy")
        if len({each.name for each in self.sub_group_policy}) < len(self.sub_group_policy):
            raise ValueError("subGroupPolicy: each policy needs a name of its own")
        amounts(self.min_resources, "minResources")

    @property
    def task_minimums(self) -> Mapping[str, int]:
        """Those that count. A pod is in one line of sets, so a policy that may span tasks rules them out."""
        if sum(self.min_task_member.values()) > self.min_member or self.subgroups_span_tasks:
            return {}
        return {task: least for task, least in sorted(self.min_task_member.items()) if task and least}

    @property
    def subgroups_span_tasks(self) -> bool:
        return not all(each.task for each in self.sub_group_policy)


class Condition(Loose, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None


class GroupStatus(Loose, frozen=True):
    phase: str = ""
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    conditions: tuple[Condition, ...] | None = None


class PodGroup(Loose, frozen=True):
    spec: GroupSpec = GroupSpec()
    status: GroupStatus = GroupStatus()


class _Guarantee(Loose, frozen=True):
    resource: Quantities = {}


class _NodeGroups(Loose, frozen=True):
    required: tuple[str, ...] = msgspec.field(default=(), name="requiredDuringSchedulingIgnoredDuringExecution")
    preferred: tuple[str, ...] = msgspec.field(default=(), name="preferredDuringSchedulingIgnoredDuringExecution")


class Affinity(Loose, frozen=True):
    """The groups of nodes that a queue's pods may and may not use."""

    node_group_affinity: _NodeGroups = _NodeGroups()
    node_group_anti_affinity: _NodeGroups = _NodeGroups()


class QueueSpec(Loose, frozen=True):
    """The `spec` of a Volcano Queue: its weight, its resource guarantee and limits, and its parent."""

    weight: Count = 1
    deserved: Quantities = {}
    guarantee: _Guarantee = _Guarantee()
    capability: Quantities = {}
    reclaimable: bool = True
    priority: int = 0
    parent: str = ""
    affinity: Affinity | None = None
    dequeue_strategy: str = "traverse"
    extend_clusters: tuple[Loose, ...] = ()

    def __post_init__(self) -> None:
        amounts(self.deserved, "deserved")
        amounts(self.guarantee.resource, "guarantee.resource")
        amounts(self.capability, "capability")


class _QueueStatus(Loose, frozen=True):
    state: str = ""


class Queue(Loose, frozen=True):
    spec: QueueSpec = QueueSpec()
    status: _QueueStatus = _QueueStatus()


class _Exact(Loose, frozen=True):
    name: str = ""


class _Regex(Loose, frozen=True):
    pattern: str = ""

    def __post_init__(self) -> None:
        go_pattern(self.pattern)


class MemberSelector(Loose, frozen=True):
    exact_match: _Exact | None = None
    regex_match: _Regex | None = None
    label_match: LabelSelector | None = None


class Member(Loose, frozen=True):
    type: Literal["Node", "HyperNode"]
    selector: MemberSelector = MemberSelector()


class HyperNodeSpec(Loose, frozen=True):
    tier: Count
    tier_name: str = ""
    members: tuple[Member, ...] = ()


class HyperNode(Loose, frozen=True):
    spec: HyperNodeSpec


def _remarks(found: Object[Any], fields: Mapping[str, object]) -> Iterator[str]:
    yield from (f"spec.{name} is not implemented" for name, given in fields.items() if given)
    keys = (f"volcano.sh/{name}" for name in _OF_OTHER_PLUGINS)
    yield from (f"the annotation {key} is not implemented" for key in keys if key in found.annotations)


def _remarks_on_group(found: Object[PodGroup]) -> Iterator[str]:
    assert found.body is not None
    spec = found.body.spec
    mixed = spec.min_task_member and spec.subgroups_span_tasks
    return _remarks(found, {f"minTaskMember, beside a subGroupPolicy that does not select one {TASK},": mixed})


def _remarks_on_queue(found: Object[Queue]) -> Iterator[str]:
    assert found.body is not None
    spec = found.body.spec
    unread: dict[str, object] = {"extendClusters": spec.extend_clusters}
    quotas = {"capability": spec.capability, "deserved": spec.deserved, "guarantee.resource": spec.guarantee.resource}
    unread |= {f"{field}[{name}]": True for field in quotas for name in quotas[field] if ".deviceclass/" in name}
    return _remarks(found, unread | {"dequeueStrategy": spec.dequeue_strategy != "traverse"})


POD_GROUP = Kind(VERSION, "PodGroup", "podgroups", schema=PodGroup, exhaustive=True, remarks=_remarks_on_group)
QUEUE = Kind(
    VERSION,
    "Queue",
    "queues",
    schema=Queue,
    exhaustive=True,
    unreported=("spec.type",),
    namespaced=False,
    remarks=_remarks_on_queue,
)
HYPER_NODE = Kind(
    "topology.volcano.sh/v1alpha1",
    "HyperNode",
    "hypernodes",
    schema=HyperNode,
    exhaustive=True,
    namespaced=False,
    remarks=lambda _: (),
)
