"""A cache of suspended jobs' whole manifests, filled by their watches, so that resuming one costs no read."""

from typing import Any

import msgspec

from moorage.core.events import AnyObject
from moorage.core.model.meta import object_key
from moorage.core.model.objects import Kind, Object
from moorage.core.ports import ObjectRef

_MOST_BYTES = 32 * 2**20


class SuspendedJobs:
    """Manifests by kind and key, up to a size limit. None of this is logged."""

    def __init__(self) -> None:
        self._manifests: dict[tuple[str, str], bytes] = {}
        self._bytes = 0

    def see(self, observed: AnyObject, raw: msgspec.Raw | None) -> None:
        """Take a watch event; `raw` is None for a deletion. A full cache keeps the older jobs, which start first."""
        if not isinstance(observed, Object):
            return
        self._pop((observed.kind, observed.key))
        job = observed.job
        if raw and job and job.suspended and not job.outcome and self._bytes + len(raw) <= _MOST_BYTES:
            self._manifests[observed.kind, observed.key] = bytes(raw)
            self._bytes += len(raw)

    def forget(self, kind: Kind[Any]) -> None:
        for identity in [identity for identity in self._manifests if identity[0] == kind.id]:
            self._pop(identity)

    def get(self, target: ObjectRef) -> dict[str, Any] | None:
        kind, namespace, name, _ = target
        if raw := self._manifests.get((kind.id, object_key(namespace, name))):
            # The items of a list of a built-in kind lack these two.
            return {"apiVersion": kind.api_version, "kind": kind.name, **msgspec.json.decode(raw)}
        return None

    def _pop(self, identity: tuple[str, str]) -> None:
        self._bytes -= len(self._manifests.pop(identity, b""))
