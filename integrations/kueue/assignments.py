"""Writes and reads a Workload's `topologyAssignment`, whose `slices` only compress a list, and `unhealthyNodes`."""

from typing import Any

import msgspec

from moorage.core.api import AdmissionStatus, TopologyAssignment
from moorage.integrations.kueue.keys import TOPOLOGY_GATE

# A condition of our own. Kueue keeps no time for this wait, and its deadline must outlast a restart.
WAITING_FOR_NODES = "WaitingForNodes"
DELAYED = "PendingDelayedTopologyRequests"
# No job with more pods is admitted, and a record is laid out pod by pod.
_MOST_PODS = 20_000


class _Roots(msgspec.Struct):
    roots: tuple[str, ...]
    prefix: str = ""
    suffix: str = ""


class _Values(msgspec.Struct):
    universal: str = ""
    individual: _Roots | None = None

    def at(self, index: int) -> str:
        own = self.individual
        return f"{own.prefix}{own.roots[index]}{own.suffix}" if own else self.universal


class _Counts(msgspec.Struct):
    universal: int = 0
    individual: tuple[int, ...] = ()


class _Slice(msgspec.Struct, rename="camel"):
    domain_count: int
    values_per_level: tuple[_Values, ...]
    pod_counts: _Counts


class _Assignment(msgspec.Struct):
    levels: tuple[str, ...]
    slices: tuple[_Slice, ...]


def assignment_manifest(assignment: TopologyAssignment) -> dict[str, Any]:
    """Return the field, with all the domains in one slice, since Kueue's CRD allows few slices."""
    levels = zip(*(values for values, _ in assignment.domains), strict=True)
    only = {
        "domainCount": len(assignment.domains),
        "podCounts": {"individual": [count for _, count in assignment.domains]},
        "valuesPerLevel": [{"individual": {"roots": list(values)}} for values in levels],
    }
    return {"levels": list(assignment.keys), "slices": [only]}


def unhealthy_nodes(record: AdmissionStatus) -> list[dict[str, str]]:
    """Return the field. It has no place for a failed domain that is wider than a node."""
    assignments = (grant.topology for grant in record.grants if grant.topology and grant.topology.names_nodes)
    nodes = {name for each in assignments for (name,), _ in each.domains} if record.unhealthy else set()
    return [{"name": name} for name in record.unhealthy if name in nodes]


def read_assignment(field: Any, count: int, flavor_levels: tuple[str, ...]) -> TopologyAssignment | None:
    """Read the field for a pod set of so many pods. One that makes no sense is dropped, so that the job goes on."""
    try:
        given = msgspec.convert(field, _Assignment)
        if not sum(max(each.domain_count, 0) for each in given.slices) <= count <= _MOST_PODS:
            return None
        domains = tuple(
            (
                tuple(level.at(index) for level in each.values_per_level),
                each.pod_counts.individual[index] if each.pod_counts.individual else each.pod_counts.universal,
            )
            for each in given.slices
            for index in range(each.domain_count)
        )
    except (msgspec.ValidationError, IndexError):
        return None
    levels = flavor_levels if given.levels == flavor_levels[-1:] else given.levels
    found = TopologyAssignment(levels=levels, domains=domains, gate=TOPOLOGY_GATE)
    is_sound = all(len(values) == len(found.keys) and pods > 0 for values, pods in domains)
    return found if domains and levels and is_sound and sum(pods for _, pods in domains) <= count else None
