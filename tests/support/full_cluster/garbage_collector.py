"""The garbage collector, which carries out background, foreground and orphaning deletes after a lag."""

from tests.support.full_cluster.clock import later
from tests.support.full_cluster.objects import finalizers_of, is_terminating, owners_of, uid_of

_ACTOR = "garbage collector"


class GarbageCollector:
    def __init__(self, api, lag):
        self._api, self._lag = api, lag
        self._due = False
        api.listen("*", self._changed)

    def _changed(self, change):
        if not self._due and (change.old is None or is_terminating(change.new)):
            self._due = True
            later(self._lag, self._collect)

    def _collect(self):
        self._due = False
        everything = {uid_of(each): each for objects in self._api.objects.values() for each in objects.values()}
        blocked = set()
        for dependent in everything.values():
            for reference in owners_of(dependent):
                owner = everything.get(reference["uid"])
                if owner and "orphan" in finalizers_of(owner):
                    self._api.patch(dependent, {"metadata": {"ownerReferences": None}}, _ACTOR)
                elif owner is None or "foregroundDeletion" in finalizers_of(owner):
                    self._api.delete(dependent, _ACTOR)
                    blocked.add(reference["uid"])
        for uid, owner in everything.items():
            for finalizer in ("orphan", "foregroundDeletion") if uid not in blocked and is_terminating(owner) else ():
                self._api.remove_finalizer(owner, finalizer, _ACTOR)
