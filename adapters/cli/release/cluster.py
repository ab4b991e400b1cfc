"""All that `moorage release` reads from the cluster and writes to it."""

import time
from collections.abc import Callable, Collection, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple

import msgspec
from rpds import HashTrieMap

from moorage.adapters.api_paths import kind_path
from moorage.adapters.registry import without_systems
from moorage.adapters.remote.connection import Connection
from moorage.adapters.remote.errors import RemoteError
from moorage.adapters.remote.paths import Manifest
from moorage.adapters.tls.ca_bundle import CRD, CaBundleTarget, TargetObject
from moorage.core.control.informer import SchedulerConflictDetector
from moorage.core.decode.decoder import Decoder
from moorage.core.errors import MoorageError
from moorage.core.fold.jobs.mutations import Changed
from moorage.core.framework.systems import System
from moorage.core.model.meta import Meta
from moorage.core.model.objects import NODE, POD, Kind, Object
from moorage.core.model.queue import FINALIZERS
from moorage.core.policy import Policy
from moorage.core.release.plan import ReleaseStep
from moorage.core.release.template_gates import gates_in_templates
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import JobId

_MOST_WRITES = 12
# An API server goes on calling a webhook for a moment after its configuration has gone.
_PAUSES = (0.1, 0.5, 2.0)


def list_objects(connection: Connection, kind: Kind[Any], labels: str = "", namespace: str = "") -> Iterator[Manifest]:
    """List a kind in the first of its versions that is served. One that is not installed has no objects."""
    for version in kind.api_versions:
        try:
            for page in connection.pages(kind_path(kind, namespace, api_version=version), {"labelSelector": labels}):
                yield from page["items"]
        except RemoteError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        else:
            return


def apply_step(connection: Connection, step: ReleaseStep) -> None:
    """Make a step's change, with retries of transient failures."""
    for pause in _PAUSES:
        try:
            return _apply_once(connection, step)
        except RemoteError as error:
            if not error.is_transient:
                raise
        time.sleep(pause)
    return _apply_once(connection, step)


def _apply_once(connection: Connection, step: ReleaseStep) -> None:
    """Read, change and write the object, again after each conflict. One that is gone or replaced needs nothing."""
    target = step.target
    version = target.api_version if isinstance(target, Object) else ""
    address = kind_path(step.kind, target.namespace, name=target.name, api_version=version)
    for _ in range(_MOST_WRITES):
        if (live := connection.find(address)) is None or live["metadata"]["uid"] != target.uid:
            return
        try:
            if step.change is None:
                connection.request("DELETE", address, body={"preconditions": {"uid": target.uid}})
                return
            if (changed := step.change(live)) is None:
                return
            # It has the resource version that was read.
            connection.request("PUT", f"{address}/status" if changed is Changed.STATUS else address, body=live)
        except RemoteError as error:
            if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                raise
    raise RemoteError("it keeps changing as it is written", HTTPStatus.CONFLICT)


LEASE: Kind[None] = Kind("coordination.k8s.io/v1", "Lease", "leases")


def live_controllers(connection: Connection) -> Iterator[str]:
    """Describe each Lease that an elected Moorage still holds."""
    for lease in list_objects(connection, LEASE, "app.kubernetes.io/name=moorage"):
        metadata, spec = lease["metadata"], lease.get("spec") or {}
        if metadata["name"].partition("-")[0] == "moorage" and spec.get("holderIdentity") and spec.get("renewTime"):
            age = datetime.now(UTC) - datetime.fromisoformat(spec["renewTime"])
            if age < timedelta(seconds=spec.get("leaseDurationSeconds") or 0):
                yield f"{spec['holderIdentity']} holds the Lease {metadata['namespace']}/{metadata['name']}"


_FIELD_MANAGER = "moorage"


class Survey(NamedTuple):
    """What is in the cluster. `state` has the objects, and nothing that the fold derives from them.

    The rest name other systems, such as Kueue: `served` those in whose objects we have written a status, `unknown`
    those whose objects could not be listed, and `live` those whose own controller runs, each with one of its pods.
    `template_gates` has the scheduling gates in each job's pod templates.
    """

    state: ClusterState
    served: set[str]
    unknown: set[str]
    live: dict[str, str]
    template_gates: dict[JobId, frozenset[str]]


def systems_of(policy: Policy) -> list[System]:
    return [each for _, each in policy.systems if isinstance(each, System)]


def kinds_by_system(policy: Policy) -> dict[str, set[str]]:
    """Return the ids of the kinds that are watched only for the sake of each system."""
    return {
        system.name: policy.kinds.keys() - without_systems([system.name], policy).kinds.keys()
        for system in systems_of(policy)
    }


def surveyed_kinds(policy: Policy) -> list[Decoder]:
    wanted = {
        POD.id,
        NODE.id,
        *policy.job_kinds,
        *(field.kind.id for _, field in policy.fields if field.path == FINALIZERS),
    }.union(*kinds_by_system(policy).values())
    return [each for each in policy.decoders() if each.kind.id in wanted and not each.kind.only]


def survey(connection: Connection, policy: Policy, fail: Callable[[str, Exception], None]) -> Survey:
    """List the cluster, and find out which systems Moorage has served in it.

    `policy` must serve every system. Without the pods nothing is safe to do, so that failure is raised.
    """
    kinds_of, template_gates = kinds_by_system(policy), {}
    objects: dict[str, Any] = {}
    written, unlisted = set[str](), set[str]()
    for decoder in surveyed_kinds(policy):
        kind, found = decoder.kind, {}
        try:
            for manifest in list_objects(connection, kind):
                decoded = decoder.decode_or_salvage(msgspec.json.encode(manifest)).object
                found[decoded.key] = decoded
                if _has_our_status(manifest):
                    written.add(kind.id)
                if (job_kind := policy.job_kinds.get(kind.id)) and (gates := gates_in_templates(job_kind, manifest)):
                    template_gates[JobId(job_kind.name, decoded.namespace, decoded.name)] = gates
        except RemoteError as error:
            if kind is POD:
                raise
            fail(kind.id, error)
            unlisted.add(kind.id)
        objects[kind.id] = HashTrieMap(found)
    pods, nodes = objects.pop(POD.id), objects.pop(NODE.id)
    state = ClusterState(pods=pods, observed_nodes=nodes, nodes=nodes, others=HashTrieMap(objects))

    def having(kinds: Collection[str]) -> set[str]:
        return {name for name, own in kinds_of.items() if not own.isdisjoint(kinds)}

    return Survey(state, having(written), having(unlisted), _running_systems(state, policy), template_gates)


def _has_our_status(manifest: Manifest) -> bool:
    entries = manifest["metadata"].get("managedFields") or ()
    return any((each.get("manager"), each.get("subresource")) == (_FIELD_MANAGER, "status") for each in entries)


def _running_systems(state: ClusterState, policy: Policy) -> dict[str, str]:
    conflicts = SchedulerConflictDetector(systems_of(policy), ())
    for pod in state.pods.values():
        conflicts.see(pod)
    return dict(sorted(conflicts.pods))


def plan_unregistering(connection: Connection, registration: CaBundleTarget, policy: Policy) -> ReleaseStep | None:
    """Return the step that stops the API server from calling a webhook or an API of ours, if it still does."""
    found = connection.find(kind_path(registration.kind, name=registration.name))
    if found is None or not _calls_us(registration, found):
        return None
    target = Meta(name=registration.name, uid=found["metadata"]["uid"])
    if registration.kind is not CRD:
        return ReleaseStep(registration.kind, target, "delete")
    watched = policy.kinds[f"{found['spec']['names']['kind']}.{found['spec']['group']}"].api_version.partition("/")[2]
    if older := sorted(set(found["status"]["storedVersions"]) - {watched}):
        raise MoorageError(
            f"objects may be stored as {older[0]}, and would lose fields without a conversion; "
            "point spec.conversion at another webhook"
        )
    change = partial(_stop_converting, registration)
    return ReleaseStep(registration.kind, target, f"stop converting, and serve {watched} alone", change)


def _calls_us(registration: CaBundleTarget, manifest: dict[str, Any]) -> bool:
    return any(registration.client_configs(msgspec.convert(manifest, TargetObject)))


def _stop_converting(registration: CaBundleTarget, crd: dict[str, Any]) -> Changed | None:
    """Remove a CRD's conversion webhook, and serve only its stored version.

    Without the webhook the API server would only relabel an older version, and its renamed fields would be lost.
    """
    if not _calls_us(registration, crd):
        return None
    crd["spec"]["conversion"] = {"strategy": "None"}
    for version in crd["spec"]["versions"]:
        version["served"] = version["storage"]
    return Changed.OBJECT
