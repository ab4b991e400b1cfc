"""What a dialect tells `moorage migrate` about the system whose place it takes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from moorage.core.framework.jobs import JobInfo, JobKind, Lookup, RoleSpec
from moorage.core.framework.view import View
from moorage.core.model.meta import Manifest, Path
from moorage.core.model.objects import Kind
from moorage.core.model.pod import Pod

# The pod that keeps Moorage back while work changes hands.
MIGRATION_POD = "moorage-migration"


class Difference(NamedTuple):
    """An object or a setting that would behave differently after a switch. One that `blocks` needs `--force`."""

    object: str
    what: str
    blocks: bool = False


class MovedJob(NamedTuple):
    """A job that needs admission, with the whole objects that it is made of.

    Attributes:
        kind, manifest, roles: Its own object, and what its kind reads there. A job that is only pods has none.
        pods: For such a job, each pod that has not ended, with the name of its role.
        read: Returns the whole object of one of the plugin's kinds that has this name, in the job's namespace.
    """

    info: JobInfo
    kind: JobKind | None
    manifest: Manifest | None
    roles: Sequence[RoleSpec]
    pods: Sequence[tuple[Manifest, str]]
    lookup: Lookup
    read: Callable[[Kind[Any], str], Manifest | None]


class Amendment(NamedTuple):
    """A change to an object of the job's namespace, made in place. Making it twice must change nothing more."""

    kind: Kind[Any]
    name: str
    action: str
    change: Callable[[dict[str, Any]], None]


@dataclass(frozen=True)
class Part:
    """A further Deployment in the system's namespace. It is stopped too, and its webhooks are switched off.

    Attributes:
        labels: Those of its pods. A value may be a pattern, such as `scheduler-*`.
        webhook_labels: Those of its webhook configurations, where they differ.
        restores_others: It is an operator that would undo the other changes, so it is stopped first and started last.
        stays_for: If set, it is not stopped, and its webhooks still get the requests for which this CEL is true. While
            it and the system run, Moorage's `Outfitter`s and `Identity` leave the system's pods to it.
    """

    labels: Mapping[str, str]
    _: KW_ONLY
    webhook_labels: Mapping[str, str] | None = None
    restores_others: bool = False
    stays_for: str = ""

    def selects(self, labels: Mapping[str, str]) -> bool:
        return all(key in labels and fnmatchcase(labels[key], value) for key, value in self.labels.items())


class Leftover(NamedTuple):
    """Objects of this kind that `is_left` picks are deleted once the system has stopped."""

    kind: Kind[Any]
    is_left: Callable[[Manifest], bool]


@dataclass(frozen=True, kw_only=True)
class Takeover:
    """How to take a `System`'s place in a live cluster, and to give it back.

    The command itself stops the Deployments, switches the webhooks off, and redirects what the plugin's `Converter`s
    and `Subresource`s serve.

    Attributes:
        labels: Those of its Deployments, webhook configurations and CRDs, if they have some in common.
        settings: Makes the plugin's settings from its config file, or None if it has none, its namespace, its image,
            and a function that returns the values which its command line gives a flag.
        own_settings: Those of the plugin's settings that its config file has no say in.
        finalizers: Its finalizers on pods and on the plugin's kinds, which nobody would remove while it is stopped.
        differences: Lists what the planner's view of the cluster shows that the command cannot see for itself.
        before_admission: For a job that it started: the fields that it changed, with their former values.
        objection: Says what harm it would do to a job if it were in charge again, or returns "".
        hand_back: Lists what it needs in order to take a job for one of its own.
        config_maps: The settings that name a ConfigMap, each with its flag for the path at which that is mounted.
        parts, leftovers: What else runs beside its scheduler, and what that leaves behind.
        pod_difference, pod_objection: Say why one of its waiting pods would come to harm under Moorage, and under
            it again, or return "".
    """

    labels: Mapping[str, str] = field(default_factory=dict)
    settings: Callable[[dict[str, Any] | None, str, str, Callable[[str], list[str]]], dict[str, Any]]
    own_settings: tuple[str, ...] = ()
    finalizers: tuple[str, ...] = ()
    differences: Callable[[View, Lookup], Iterable[Difference]] | None = None
    before_admission: Callable[[MovedJob], Iterable[tuple[Path, Any]]] | None = None
    objection: Callable[[MovedJob], str] | None = None
    hand_back: Callable[[MovedJob], Iterable[Amendment]] | None = None
    config_maps: Mapping[str, str] = field(default_factory=dict)
    parts: tuple[Part, ...] = ()
    leftovers: tuple[Leftover, ...] = ()
    pod_difference: Callable[[Pod, Lookup], str] | None = None
    pod_objection: Callable[[Pod, Lookup], str] | None = None
