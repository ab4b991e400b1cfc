"""The priority that a group has by its PriorityClass."""

from moorage.core.api import (
    Field,
    Kind,
    Lookup,
    View,
)

PRIORITY_CLASS: Kind[None] = Kind(
    "scheduling.k8s.io/v1", "PriorityClass", "priorityclasses", namespaced=False, optional=True
)
PRIORITY_FIELDS = [Field(PRIORITY_CLASS, "value"), Field(PRIORITY_CLASS, "globalDefault")]
# Above it are the system's own classes, whose use the API server can restrict for pods but not for groups.
_HIGHEST_PRIORITY = 1_000_000_000


def priority_of(name: str, lookup: Lookup | View) -> int | None:
    """Return None where there is no such class."""
    found = lookup.get(PRIORITY_CLASS, name) if name else None
    return min(int(found.extra.get("value", 0)), _HIGHEST_PRIORITY) if found else None


def default_priority(lookup: Lookup | View) -> int | None:
    defaults = (
        each
        for each in (lookup.all if isinstance(lookup, Lookup) else lookup.objects)(PRIORITY_CLASS)
        if each.extra.get("globalDefault")
    )
    return min((int(each.extra.get("value", 0)) for each in defaults), default=None)
