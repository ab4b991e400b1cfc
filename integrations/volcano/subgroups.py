"""A PodGroup's `subGroupPolicy`, which is also what Volcano's controller makes of a task's partitions.

A policy is a pod set. The pods in it that have the same values of its `matchLabelKeys` are a set within that.
"""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from moorage.core.api import Lookup, PodSet, PodSetGroup, Topology
from moorage.integrations.volcano.objects import GroupSpec, SubGroupPolicy
from moorage.integrations.volcano.placement import topology_of


def pod_sets(spec: GroupSpec, tasks: Mapping[str, int]) -> Iterator[PodSet]:
    """Yield each policy's set. It is within that of its task, if that has a minimum."""
    for policy in spec.sub_group_policy:
        size, least = max(policy.sub_group_size, 1), policy.min_sub_groups
        parent = policy.task if tasks.get(policy.task) else ""
        yield PodSet(_name(policy), least * size, parent, least_sets=least, subset_minimum=size)


def pod_set_of(labels: Mapping[str, str], spec: GroupSpec) -> str:
    """Name the pod's subgroup by the first policy that takes it, if any does."""
    for policy in spec.sub_group_policy:
        values = [labels.get(key, "") for key in policy.match_label_keys]
        if values and all(values) and (not policy.label_selector or policy.label_selector.selector().matches(labels)):
            return f"{_name(policy)}/{','.join(values)}"
    return ""


def topology_with_subgroups(spec: GroupSpec, lookup: Lookup) -> Topology | None:
    whole = topology_of(spec.network_topology, lookup)
    asked = ((policy, topology_of(policy.network_topology, lookup)) for policy in spec.sub_group_policy)
    groups = tuple(PodSetGroup((_name(policy),), topology, by_subset=True) for policy, topology in asked if topology)
    return replace(whole or Topology(), groups=groups) if groups else whole


def _name(policy: SubGroupPolicy) -> str:
    return f"subgroup {policy.name}"
