"""Applies a change to a live object, reading it again whenever somebody else got in first."""

from typing import Any

from moorage.core.fold.jobs.mutations import Changed, Mutation
from moorage.core.model.objects import Kind
from moorage.core.ports import Executor, WriteError

_MOST_WRITES = 8


class ObjectCopy:
    """An object that is read at most once unless that proves stale."""

    def __init__(self, executor: Executor, kind: Kind[Any], namespace: str, name: str, uid: str = "") -> None:
        self._executor = executor
        self._address = (kind, namespace, name)
        self._uid = uid
        self._manifest: dict[str, Any] | None = None
        # Whether it came from the watch, and whether the next may.
        self._recalled, self._may_recall = False, True
        # The field manager that wrote to it last before us.
        self.last_writer = ""

    async def read(self) -> dict[str, Any] | None:
        """Return None if it has gone, or is another object of that name."""
        if self._manifest is None:
            found = self._executor.recall(*self._address) if self._may_recall else None
            self._recalled, self._may_recall = found is not None, False
            found = found or await self._executor.read(*self._address)
            if found and self._uid in ("", found["metadata"].get("uid")):
                self._manifest, self.last_writer = found, _last_writer(found)
        return self._manifest

    async def rehearse(self, change: Mutation) -> None:
        """Raise WriteError if the API server would refuse the change's first write. Nothing is written."""
        for _ in range(_MOST_WRITES):
            manifest, self._manifest = await self.read(), None
            if manifest is None or (changed := change(manifest)) is None:
                return
            try:
                await self._executor.write(
                    "replace", *self._address, manifest, status=changed is Changed.STATUS, dry_run=True
                )
                return
            except WriteError as failure:
                if not failure.conflict:
                    raise

    async def edit(self, change: Mutation) -> bool:
        """Say whether anything was written."""
        written = False
        for _ in range(_MOST_WRITES):
            if (manifest := await self.read()) is None or (changed := change(manifest)) is None:
                if not self._recalled:
                    return written
                # A write finds out if its copy was stale. Finding nothing to write does not.
                self._manifest = None
                continue
            self._manifest, self._recalled = None, False
            # Leaving them out keeps them as they are, and they are most of a small object.
            manifest["metadata"].pop("managedFields", None)
            try:
                self._manifest = await self._executor.write(
                    "replace", *self._address, manifest, status=changed is Changed.STATUS
                )
                written = True
            except WriteError as failure:
                if not failure.conflict:
                    raise
        raise WriteError("it keeps changing as it is written")


def _last_writer(manifest: dict[str, Any]) -> str:
    entries = (each for each in manifest["metadata"].get("managedFields", ()) if not each.get("subresource"))
    others = ((each.get("time", ""), each.get("manager", "")) for each in entries if each.get("manager") != "moorage")
    return str(max(others, default=("", ""))[1])
