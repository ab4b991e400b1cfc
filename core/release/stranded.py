"""Finds the work that names a scheduler which will be gone. It must be resubmitted, as that name cannot be changed."""

from collections import defaultdict

import msgspec

from moorage.core.fold.jobs.ownership import ancestors, named_by_label
from moorage.core.framework.jobs import Lookup
from moorage.core.model.objects import POD
from moorage.core.model.pod import Pod
from moorage.core.policy import Policy
from moorage.core.release.plan import title
from moorage.core.state.cluster import ClusterState


class Stranded(msgspec.Struct, frozen=True, rename="camel"):
    """The topmost known owner of such pods, or the pod itself if it has none."""

    owner: str
    scheduler_names: list[str]
    pending_pods: list[str]


def stranded(state: ClusterState, policy: Policy) -> list[Stranded]:
    """List the owners of pending pods, and those that would make more."""
    names, lookup = set(policy.record.scheduler_names), Lookup(state.objects)
    schedulers: dict[str, set[str]] = defaultdict(set)
    pending: dict[str, list[str]] = defaultdict(list)
    for kind in (kind for kind in policy.job_kinds.values() if not kind.placeholder):
        for found in state.objects(kind.kind.id).values():
            roles = found.job.roles if found.job and not (found.job.outcome or found.terminating) else ()
            if named := names & {role.template.scheduler for role in roles}:
                top = [found, *ancestors(found, policy, lookup)][-1]
                schedulers[title(policy.job_kinds[top.kind].name, top)] |= named
    for pod in state.pods.values():
        if pod.scheduler in names and not (pod.finished or pod.terminating) and (owner := _owner(pod, policy, lookup)):
            schedulers[owner].add(pod.scheduler)
            pending[owner] += [] if pod.node else [pod.name]
    return [Stranded(owner, sorted(named), sorted(pending[owner])) for owner, named in sorted(schedulers.items())]


def _owner(pod: Pod, policy: Policy, lookup: Lookup) -> str:
    """Name what must be resubmitted for a pod, or return "" if it runs and nobody would replace it with one like it."""
    lineage = ancestors(pod, policy, lookup) or named_by_label(pod, [], policy, lookup)
    if lineage and (job := lineage[-1].job) and (job.roles or job.outcome):
        # Its templates tell whether it would make more.
        return "" if pod.node else title(policy.job_kinds[lineage[-1].kind].name, lineage[-1])
    if owner := lineage[-1].controller if lineage and lineage[-1].controller else pod.controller:
        return f"{owner.kind} {pod.namespace}/{owner.name}"
    return "" if pod.node else title(POD.name, pod)
