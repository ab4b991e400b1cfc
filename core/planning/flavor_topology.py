"""The topology of a job that wants admission: what its roles ask of their flavors' levels, and where they are put."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

from msgspec.structs import replace

from moorage.core.framework.queues import Flavor
from moorage.core.model.admission import HOSTNAME, Grant, TopologyAssignment
from moorage.core.model.checks import checks_for
from moorage.core.model.job import Job
from moorage.core.model.node import Node
from moorage.core.model.pod import Binding
from moorage.core.model.terms import Terms
from moorage.core.model.workload import PodSetGroup, Topology, within_levels
from moorage.core.planning.placement.request import PlacementRequest


def in_groups(terms: Terms, job: Job) -> Topology | None:
    """Return the topology that the terms ask for, with all that it asks in its groups."""
    asked = terms.topology
    if asked is None or not (asked.labels or terms.topology_roles):
        return asked
    return Topology(groups=(PodSetGroup(terms.topology_roles or tuple(role.name for role in job.roles), asked),))


def in_flavors(
    asked: Topology, grants: Sequence[Grant], flavors: Sequence[Flavor]
) -> tuple[Topology | None, tuple[str, ...]]:
    """Return a request's topology in the levels of its roles' flavors, and the roles that are exempt from it."""
    groups = []
    for group in asked.groups:
        if own := [grant for grant in grants if grant.role in group.sets]:
            levels = _levels(group.topology, own, flavors)
            groups.append(replace(group, topology=within_levels(group.topology, levels)) if levels else group)
    if len(groups) == 1 and not groups[0].topology.has_parts:
        # One domain can be searched for together with the other roles, which finds more than taking them in turn.
        return groups[0].topology, tuple(grant.role for grant in grants if grant.role not in groups[0].sets)
    return Topology(groups=tuple(groups)) if groups else None, ()


def with_delays(grants: Sequence[Grant], flavors: Sequence[Flavor], terms: Terms) -> tuple[Grant, ...]:
    """Mark the roles that need a topology domain, if that cannot be chosen until a check has brought the nodes."""
    if not any(check.brings_nodes for check in checks_for(terms.checks, grants)):
        return tuple(grants)
    asking = {role for group in terms.topology.groups for role in group.sets} if terms.topology else set()
    return tuple(
        replace(grant, awaits_domain=grant.role in asking or bool(_assigned_levels(grant, flavors, terms)))
        for grant in grants
    )


def located(
    grants: tuple[Grant, ...],
    request: PlacementRequest,
    places: Sequence[Binding],
    nodes: Mapping[str, Node],
    flavors: Sequence[Flavor],
    terms: Terms,
) -> tuple[Grant, ...]:
    """Return the grants, each with the labels of the domain that its role was placed in, and its pods' own domains."""
    if not (request.topology or any(each.levels for each in flavors)) or any(each.awaits_domain for each in grants):
        return grants
    whole = request.topology or Topology()
    node_of = {place.pod: nodes[place.node] for place in places}
    used: dict[str, list[Node]] = {grant.role: [] for grant in grants}
    for pod_class in request.pod_classes:
        used[pod_class.sets[0]] += (node_of[pod.key] for pod in pod_class.pods)
    assignments = {grant.role: _assignment(grant, used[grant.role], flavors, terms) for grant in grants}
    labels: dict[str, dict[str, str]] = {role: {} for role in used}
    for group in (PodSetGroup(tuple(role for role in used if role not in request.exempt), whole), *whole.groups):
        roles = [role for role in group.sets if role in used]
        shared = _shared_labels(group.topology, [node for role in roles for node in used[role]])
        # These go into a template, which cannot change. They must not keep a failed node's replacement out.
        lasting = {key: value for key, value in shared.items() if key in group.topology.required and key != HOSTNAME}
        for role in roles:
            labels[role] |= lasting if assignments[role] else shared
    return tuple(
        replace(grant, node_labels={**grant.node_labels, **labels[grant.role]}, topology=assignments[grant.role])
        for grant in grants
    )


def _assignment(
    grant: Grant, used: Sequence[Node], flavors: Sequence[Flavor], terms: Terms
) -> TopologyAssignment | None:
    """List the role's domains in the order of their labels, so that neighbouring ranks are close."""
    asked, levels = _asked_by(grant, terms) or Topology(), _assigned_levels(grant, flavors, terms)
    levels = tuple(takewhile(lambda level: all(level in node.labels for node in used), levels))
    if not (levels and used):
        return None
    ordered = list(used)
    # A last slice that is not full must stay last, or the others' ranks would shift.
    whole = len(used) - (len(used) % asked.slices[0].size if asked.slices else 0)
    ordered[:whole] = sorted(used[:whole], key=lambda node: [node.labels[level] for level in levels])
    empty = TopologyAssignment(levels=levels, domains=(), gate=terms.topology_gate)
    return empty.of(tuple(node.labels[key] for key in empty.keys) for node in ordered)


def _asked_by(grant: Grant, terms: Terms) -> Topology | None:
    return terms.topology.of_set(grant.role) if terms.topology else None


def _assigned_levels(grant: Grant, flavors: Sequence[Flavor], terms: Terms) -> tuple[str, ...]:
    """Return the levels of the role's assignment. One that asks for nothing gets that too, if its flavor has levels."""
    if grant.role not in terms.assigned_roles:
        return ()
    if (asked := _asked_by(grant, terms)) is None:
        flavors = [flavor for flavor in flavors if flavor.name in grant.flavors.values()]
    return _levels(asked or Topology(), [grant], flavors)


def _levels(asked: Topology, grants: Sequence[Grant], flavors: Sequence[Flavor]) -> tuple[str, ...]:
    """Return the levels of a flavor that has all that are asked for: one of these roles', or else any of the job's."""
    own = {name for grant in grants for name in grant.flavors.values()}
    ordered = sorted((flavor for flavor in flavors if flavor.levels), key=lambda flavor: flavor.name not in own)
    return next((flavor.levels for flavor in ordered if set(asked.labels) <= set(flavor.levels)), ())


def _shared_labels(topology: Topology, used: Sequence[Node]) -> dict[str, str]:
    shared = {}
    for level in (*topology.required, *topology.preferred):
        values = {node.labels.get(level) for node in used}
        if len(values) != 1 or (value := values.pop()) is None:
            break
        shared[level] = value
    return shared
