"""The kinds that can be watched, and their objects."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Generic, TypeVar

from moorage.core.model.job import Job
from moorage.core.model.meta import Meta, Owner, kind_id

Body = TypeVar("Body")


def pod_key(name: str) -> str:
    """Read a pod as users name it: namespace/name, or a name in the namespace `default`."""
    return name if "/" in name else f"default/{name}"


class Object(Meta, Generic[Body], frozen=True, kw_only=True, tag="Object"):
    """An object of any kind but Pod and Node. `body` is None where the kind has no schema, or `problem` is set."""

    kind: str
    body: Body | None = None
    # Where its kind is a `JobKind`.
    job: Job | None = None
    # Where it was read in one of its kind's `other_versions`.
    api_version: str = ""
    # Where its kind is `exhaustive`: the paths of the fields that it sets and the schema lacks.
    unread: tuple[str, ...] = ()


@dataclass(frozen=True)
class Kind(Generic[Body]):
    """A kind to watch. Only the fields that `schema`, a msgspec struct, declares are kept of each object."""

    api_version: str
    name: str
    plural: str
    _: KW_ONLY
    schema: type[Body] | None = None
    namespaced: bool = True
    # If listing it is forbidden, scheduling goes on without it.
    optional: bool = field(default=False, compare=False)
    # Only the object with this key is watched, as `namespace/name`. While it cannot be read, its last body stays.
    only: str = ""
    # Its labels and annotations are dropped, for objects on which those keep changing and are of no use.
    bare: bool = field(default=False, compare=False)
    # Names what an object sets that has no effect here. Each is reported once, in the log and in an Event.
    remarks: Callable[[Object[Body]], Iterable[str]] | None = field(default=None, compare=False)
    # API versions of the same group that are read in the same way, for a cluster that does not serve `api_version`.
    other_versions: tuple[str, ...] = field(default=(), compare=False)
    # Any field outside its metadata and status that the schema lacks is reported as not implemented, but for those in
    # `unreported`. A function picks the objects of which that holds.
    exhaustive: bool | Callable[[Object[Body]], bool] = field(default=False, compare=False)
    unreported: tuple[str, ...] = field(default=(), compare=False)

    @property
    def api_versions(self) -> tuple[str, ...]:
        return (self.api_version, *self.other_versions)

    @cached_property
    def id(self) -> str:
        """The name with its API group, since several groups have a `Queue`."""
        return kind_id(self.api_version, self.name) + (f":{self.only}" if self.only else "")


def pod_reference(pod: Meta) -> Owner:
    """Refer to a pod, as an ownerReference or an Event does."""
    return Owner(POD.api_version, POD.name, pod.name, pod.uid)


def warnings_for(found: Object[Body], kind: Kind[Body]) -> list[tuple[str, str]]:
    """List the reason and message of each warning Event that the object should get: it is invalid, or sets no-ops."""
    if found.problem:
        fallback = ", and the last good one stays in force" if kind.only else ""
        return [("Invalid", f"it is refused{fallback}: {found.problem}")]
    try:
        remarks = [
            *(kind.remarks(found) if kind.remarks else ()),
            *(f"{path} is not implemented" for path in found.unread),
        ]
        return [("NotImplemented", str(remark)) for remark in remarks]
    except Exception as error:  # noqa: BLE001 - a plugin's remarks must not stop a watch
        return [("NotImplemented", f"its plugin could not check it: {error}")]


POD: Kind[None] = Kind("v1", "Pod", "pods")
NODE: Kind[None] = Kind("v1", "Node", "nodes", namespaced=False)
NAMESPACE: Kind[None] = Kind("v1", "Namespace", "namespaces", namespaced=False)
