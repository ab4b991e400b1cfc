"""The one way to write an object: describe it as an `ObjectWrite`, and `send` it.

A plugin's `Patch`, `Companion` and `Write`, and the core's edits of jobs and pods, all come through here. `send`
retries conflicts. When to try again after any other failure is for its caller to say.
"""

from collections.abc import Sequence
from typing import Any

from moorage.core.fold.jobs.mutations import Changed, Mutation
from moorage.core.model.meta import Meta
from moorage.core.model.objects import Kind
from moorage.core.ports import Executor, ObjectRef, ObjectWrite, WriteError

_MOST_REQUESTS = 8


async def send(executor: Executor, write: ObjectWrite, copy: "ObjectCopy | None" = None) -> bool:
    """Carry out a write, and say whether anything was written. Raise WriteError if it fails.

    An update applies its change again and again until that changes nothing, since a change may need several requests,
    such as one for the status and one for the spec. After a conflict it reads the object anew. A dry run tries only
    the first request. Pass a `copy` to share the reads with other code.
    """
    if write.change is None:
        await executor.write(write)
        return not write.dry_run
    copy, written = copy or ObjectCopy(executor, write.target), False
    for _ in range(_MOST_REQUESTS):
        manifest = await copy.read()
        if manifest is None or (changed := write.change(manifest)) is None:
            if write.dry_run or not copy.is_cached:
                return written
            # A request would have shown whether the watch's copy was stale. Finding nothing to write does not.
            copy.set(None)
            continue
        copy.set(None)
        # Leaving them out keeps them as they are, and they are most of a small object.
        manifest["metadata"].pop("managedFields", None)
        try:
            reply = await executor.write(write._replace(body=manifest, status=changed is Changed.STATUS))
        except WriteError as failure:
            if failure.conflict:
                continue
            raise
        if write.dry_run:
            return False
        copy.set(reply)
        written = True
    if write.dry_run:
        # Conflicts are no refusal.
        return False
    raise WriteError("it keeps changing as it is written")


async def send_patches(executor: Executor, patches: Sequence[ObjectWrite]) -> None:
    """Patch one object several times, with no other writer's change in between. Raise WriteError if that fails.

    After a conflict it begins again with the first, so each must be harmless to repeat.
    """
    for attempts_left in reversed(range(_MOST_REQUESTS)):
        version: dict[str, str] = {}
        try:
            for patch in patches:
                body = {**patch.body, "metadata": {**patch.body.get("metadata", {}), **version}}
                reply = await executor.write(patch._replace(body=body))
                version = {"resourceVersion": reply["metadata"]["resourceVersion"]} if reply else {}
        except WriteError as failure:
            if failure.conflict and version and attempts_left:
                continue
            raise
        return


async def update(executor: Executor, kind: Kind[Any], observed: Meta, change: Mutation) -> bool:
    """`send` an update of an object that is in the state."""
    return await send(executor, ObjectWrite("update", ObjectRef.of(kind, observed), change=change))


class ObjectCopy:
    """Our copy of one object's manifest, read at most once unless it proves stale.

    The first read may come from the watch's cache, which `is_cached` tells. `last_writer` is the field manager, other
    than us, that wrote to the object last.
    """

    def __init__(self, executor: Executor, target: ObjectRef) -> None:
        self.target = target
        self.is_cached = False
        self.last_writer = ""
        self._executor = executor
        self._manifest: dict[str, Any] | None = None
        self._may_use_cache = True

    async def read(self) -> dict[str, Any] | None:
        """Return None if the object is gone, or another has its name."""
        if self._manifest is None:
            found = self._executor.cached(self.target) if self._may_use_cache else None
            self.is_cached, self._may_use_cache = found is not None, False
            found = found or await self._executor.read(self.target)
            if found and self.target.uid in ("", found["metadata"].get("uid")):
                self._manifest, self.last_writer = found, _last_writer(found)
        return self._manifest

    def set(self, manifest: dict[str, Any] | None) -> None:
        """Keep the API server's reply to a write or, with None, have the next `read` ask it."""
        self._manifest, self.is_cached = manifest, False


def _last_writer(manifest: dict[str, Any]) -> str:
    entries = (each for each in manifest["metadata"].get("managedFields", ()) if not each.get("subresource"))
    others = ((each.get("time", ""), each.get("manager", "")) for each in entries if each.get("manager") != "moorage")
    return str(max(others, default=("", ""))[1])
