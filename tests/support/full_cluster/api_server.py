"""The API server's storage rules: uids, resource versions, finalizers and graceful deletion, in one namespace."""

import itertools
from collections import defaultdict
from typing import NamedTuple

from moorage.adapters.kubernetes.client import ApiError
from tests.support.full_cluster.clock import timestamp
from tests.support.full_cluster.objects import (
    finalizers_of,
    is_finished,
    is_terminating,
    merge_patch,
    name_of,
    node_of,
    uid_of,
)

MOORAGE = "moorage"
_SET_BY_THE_SERVER = ("uid", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds")


class Change(NamedTuple):
    """One write. `old` is None for a new object, and `gone` says that `new` is its last state."""

    old: dict | None
    new: dict
    gone: bool
    actor: str


class ApiServer:
    """A stored manifest is never changed in place, so that a cache which holds one goes stale as a real one does."""

    def __init__(self):
        # By kind and name.
        self.objects = defaultdict(dict)
        # By uid, the actor that first asked for the deletion.
        self.deleted_by = {}
        self.version = 0
        self._uids = itertools.count()
        self._listeners = defaultdict(list)

    def listen(self, kind, listener):
        """Call it with each Change to the kind, as that is made. The kind "*" is all of them."""
        self._listeners[kind].append(listener)

    def stop_listening(self, kind, listener):
        self._listeners[kind].remove(listener)

    def get(self, kind, name):
        if name not in self.objects[kind]:
            raise ApiError(404, f"{kind} {name} not found")
        return self.objects[kind][name]

    def current(self, manifest):
        """Return the object as it is now, or None if it has gone."""
        found = self.objects[manifest["kind"]].get(name_of(manifest))
        return found if found and uid_of(found) == uid_of(manifest) else None

    def create(self, manifest, actor):
        if name_of(manifest) in self.objects[manifest["kind"]]:
            raise ApiError(409, f"{name_of(manifest)} already exists")
        metadata = {"uid": f"uid-{next(self._uids)}", "creationTimestamp": timestamp()}
        return self._store(None, merge_patch(manifest, {"metadata": metadata}), actor)

    def replace(self, manifest, actor, *, status=False, dry_run=False):
        old = self.get(manifest["kind"], name_of(manifest))
        check_preconditions(old, manifest["metadata"])
        if status:
            new = {**old, "status": manifest.get("status", {})}
        else:
            kept = {key: old["metadata"].get(key) for key in (*_SET_BY_THE_SERVER, "resourceVersion")}
            new = {**merge_patch(manifest, {"metadata": kept}), "status": old.get("status", {})}
        if is_terminating(old) and not set(finalizers_of(new)) <= set(finalizers_of(old)):
            raise ApiError(422, "no new finalizers can be added if the object is being deleted")
        return new if dry_run or new == old else self._store(old, new, actor)

    def patch(self, manifest, patch, actor):
        """Merge into any part of the object, unless it has gone. This is how the model's own components write."""
        if (old := self.current(manifest)) and (new := merge_patch(old, patch)) != old:
            self._store(old, new, actor)

    def remove_finalizer(self, manifest, finalizer, actor):
        if (old := self.current(manifest)) and finalizer in finalizers_of(old):
            rest = [each for each in finalizers_of(old) if each != finalizer]
            self.patch(old, {"metadata": {"finalizers": rest or None}}, actor)

    def bind(self, pod, node, actor):
        if node_of(pod) or is_terminating(pod):
            raise ApiError(409, f"pod {name_of(pod)} is already assigned to a node, or is being deleted")
        scheduled = {"type": "PodScheduled", "status": "True", "lastTransitionTime": timestamp()}
        status = {"conditions": [scheduled], "nominatedNodeName": None}
        self.patch(pod, {"spec": {"nodeName": node}, "status": status}, actor)

    def delete(self, manifest, actor, *, grace=None, propagation="Background"):
        if (old := self.current(manifest)) is None:
            return
        self.deleted_by.setdefault(uid_of(old), actor)
        if old["kind"] != "Pod" or not node_of(old) or is_finished(old):
            grace = 0
        elif grace is None:
            grace = old["spec"].get("terminationGracePeriodSeconds", 30)
        if is_terminating(old) and grace >= old["metadata"]["deletionGracePeriodSeconds"]:
            return
        added = {"Background": [], "Foreground": ["foregroundDeletion"], "Orphan": ["orphan"]}[propagation]
        metadata = {
            "deletionTimestamp": timestamp(grace),
            "deletionGracePeriodSeconds": grace,
            "finalizers": [*finalizers_of(old), *added] or None,
        }
        self._store(old, merge_patch(old, {"metadata": metadata}), actor)

    def _store(self, old, new, actor):
        self.version += 1
        new = merge_patch(new, {"metadata": {"resourceVersion": str(self.version)}})
        gone = new["metadata"].get("deletionGracePeriodSeconds") == 0 and not finalizers_of(new)
        if gone:
            del self.objects[new["kind"]][name_of(new)]
        else:
            self.objects[new["kind"]][name_of(new)] = new
        for listener in (*self._listeners[new["kind"]], *self._listeners["*"]):
            listener(Change(old, new, gone, actor))
        return new


def check_preconditions(manifest, wanted):
    for key in ("uid", "resourceVersion"):
        if wanted.get(key) and wanted[key] != manifest["metadata"][key]:
            raise ApiError(409, f"the {key} of {name_of(manifest)} has changed")
