"""The simulated ResourceClaim controller, and the API server's part in writes to claims. Neither takes any time."""

import hashlib
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from moorage.core.events import Deleted, Observed
from moorage.core.framework.preparation import Write
from moorage.core.model.dra import CLAIM_TEMPLATE, RESOURCE_CLAIM, ClaimStatus, ResourceClaim
from moorage.core.model.meta import Owner, object_key
from moorage.core.model.objects import POD, Object
from moorage.core.model.pod import Pod
from moorage.core.paths import get_path
from moorage.core.simulation.cluster import Cluster


class ClaimController:
    """Generates pods' claims, and releases those of pods that have ended.

    It works on decoded objects, since a forecast has no manifests. `_owned` has, by pod uid, the claims that it made.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._owned: dict[str, list[str]] = {}

    def with_claims(self, pod: Pod) -> Pod:
        """Generate the claims that a pod lacks, as far as their templates exist, and return it with their names."""
        sources = list(pod.claim_sources)
        for at, source in enumerate(sources):
            template = self._cluster.state.objects(CLAIM_TEMPLATE.id).get(object_key(pod.namespace, source.template))
            if template and template.body and not (source.claim or pod.finished):
                # As in a cluster, a suffix keeps it apart from other claims.
                suffix = hashlib.sha256(f"{pod.uid}/{source.entry}".encode()).hexdigest()[:5]
                sources[at] = replace(source, claim=f"{pod.name}-{source.entry}-{suffix}")
                self._create(sources[at].claim, pod, ResourceClaim(template.body.spec.spec))
        return replace(pod, claim_sources=tuple(sources)) if sources else pod

    def template_arrived(self, key: str) -> None:
        for pod in sorted(self._cluster.state.devices.template_users.get(key, ())):
            self._cluster.update(self.with_claims(self._cluster.state.pods[pod]))

    def release(self) -> bool:
        """Take the pods that are on no node out of their claims, and say whether there were any."""
        state = self._cluster.state
        for key in sorted(state.devices.to_release):
            claim = state.objects(RESOURCE_CLAIM.id)[key]
            members = (
                (each, state.members.get(object_key(claim.namespace, each.name)))
                for each in claim.body.status.reserved_for
            )
            staying = tuple(
                each
                for each, member in members
                if each.resource != "pods"
                or (member and member.pod.uid == each.uid and member.pod.node and not member.pod.finished)
            )
            status = replace(claim.body.status, reserved_for=staying) if staying else ClaimStatus()
            self._cluster.record(Observed(replace(claim, body=replace(claim.body, status=status))))
        return self._cluster.state is not state

    def delete_claims(self, pod: Pod) -> None:
        for key in self._owned.pop(pod.uid, ()):
            claim = self._cluster.state.objects(RESOURCE_CLAIM.id).get(key)
            if claim and claim.controller and claim.controller.uid == pod.uid:
                self._cluster.record(Deleted(claim.kind, key, claim.uid))

    def write(self, write: Write, pod: Pod) -> None:
        """Carry out a preparer's write for a pod, if it is to a claim or names one in the pod's status."""
        if write.kind is POD and write.status and write.edit and write.name == pod.name:
            write.edit(manifest := dict[str, Any](spec={"containers": [{"name": ""}]}))
            name = get_path(manifest, ("status", "extendedResourceClaimStatus", "resourceClaimName")) or ""
            self._cluster.record(Observed(replace(self._cluster.state.pods[pod.key], extended_claim=name)))
        elif write.kind is RESOURCE_CLAIM and write.create:
            self._create(write.name, pod, msgspec.convert(write.create, ResourceClaim))
        elif write.kind is RESOURCE_CLAIM and write.status and write.patch:
            self._patch_status(object_key(write.namespace, write.name), write.patch["status"])

    def _patch_status(self, key: str, patch: Mapping[str, Any]) -> None:
        claim, given = self._cluster.state.objects(RESOURCE_CLAIM.id)[key], msgspec.convert(patch, ClaimStatus)
        former = claim.body.status
        status = ClaimStatus(given.allocation or former.allocation, former.reserved_for + given.reserved_for)
        self._cluster.record(Observed(replace(claim, body=replace(claim.body, status=status))))

    def _create(self, name: str, pod: Pod, body: ResourceClaim) -> None:
        owners = (Owner(POD.api_version, POD.name, pod.name, pod.uid, controller=True),)
        metadata: dict[str, Any] = {"name": name, "namespace": pod.namespace, "uid": f"{pod.uid}/{name}"}
        self._cluster.record(Observed(claim := Object(kind=RESOURCE_CLAIM.id, owners=owners, body=body, **metadata)))
        self._owned.setdefault(pod.uid, []).append(claim.key)


def without_generated_claims(pod: Pod) -> Pod:
    """Return a pod as its template has it. One that replaces another is a copy of that."""
    if not (pod.claim_sources or pod.extended_claim):
        return pod
    sources = tuple(replace(each, claim="") if each.template else each for each in pod.claim_sources)
    return replace(pod, claim_sources=sources, extended_claim="")
