"""Lists the cluster, and finds out whose places Moorage had taken in it."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import msgspec
from rpds import HashTrieMap

from moorage.adapters.cli.release.api import listed
from moorage.adapters.registry import without_systems
from moorage.adapters.remote.connection import Connection
from moorage.adapters.remote.errors import RemoteError
from moorage.adapters.remote.paths import Manifest
from moorage.core.control.informer import SchedulerConflictDetector
from moorage.core.framework.systems import System
from moorage.core.model.objects import NODE, POD
from moorage.core.policy import Policy
from moorage.core.state.cluster import ClusterState

_FIELD_MANAGER = "moorage"


class Survey(NamedTuple):
    # It has the objects, and nothing that the fold derives from them.
    state: ClusterState
    # By name: the systems in whose objects we have written a status, and those whose objects could not be listed.
    served: set[str]
    unknown: set[str]
    # Those whose own controller runs, each with a pod of it.
    live: dict[str, str]


def systems_of(policy: Policy) -> list[System]:
    return [each for _, each in policy.systems if isinstance(each, System)]


def survey(connection: Connection, policy: Policy, fail: Callable[[str, Exception], None]) -> Survey:
    """`policy` serves every system. Without the pods nothing is safe to do, so that failure is raised."""
    kinds_of = {
        system.name: policy.kinds.keys() - without_systems([system.name], policy).kinds.keys()
        for system in systems_of(policy)
    }
    wanted = {POD.id, NODE.id, *policy.job_kinds}.union(*kinds_of.values())
    objects: dict[str, Any] = {}
    written, unlisted = set[str](), set[str]()
    for decoder in (each for each in policy.decoders() if each.kind.id in wanted and not each.kind.only):
        kind, found = decoder.kind, {}
        try:
            for manifest in listed(connection, kind):
                decoded = decoder.decode_or_salvage(msgspec.json.encode(manifest)).object
                found[decoded.key] = decoded
                written |= {kind.id} if _has_our_status(manifest) else set()
        except RemoteError as error:
            if kind is POD:
                raise
            fail(kind.id, error)
            unlisted.add(kind.id)
        objects[kind.id] = HashTrieMap(found)
    state = ClusterState(pods=objects.pop(POD.id), nodes=objects.pop(NODE.id), others=HashTrieMap(objects))

    def having(kinds: Collection[str]) -> set[str]:
        return {name for name, own in kinds_of.items() if not own.isdisjoint(kinds)}

    return Survey(state, having(written), having(unlisted), _live(state, policy))


def _has_our_status(manifest: Manifest) -> bool:
    entries = manifest["metadata"].get("managedFields") or ()
    return any((each.get("manager"), each.get("subresource")) == (_FIELD_MANAGER, "status") for each in entries)


def _live(state: ClusterState, policy: Policy) -> dict[str, str]:
    conflicts = SchedulerConflictDetector(systems_of(policy), ())
    for pod in state.pods.values():
        conflicts.see(pod)
    return dict(sorted(conflicts.pods))
