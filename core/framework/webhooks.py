"""What the admission and conversion webhooks do."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import msgspec

from moorage.core.framework.jobs import JobKind, JobSpec
from moorage.core.model.meta import Manifest, Path
from moorage.core.model.objects import Kind, Object
from moorage.core.model.terms import Terms
from moorage.core.paths import get_path, set_path


class Submission(NamedTuple):
    """A job or a pod that is being created, or an update of a job whose kind is `apart` or has parts.

    Jobs and pods that are part of another job are never submitted.
    """

    # To be changed in place.
    manifest: dict[str, Any]
    # None for a pod.
    kind: JobKind | None
    spec: JobSpec | None
    namespace_labels: Mapping[str, str]
    # The first of our scheduler names.
    scheduler: str
    # What an update replaces.
    former: Manifest | None = None

    def name_scheduler(self, name: str) -> None:
        """Set it in each of a job's pod templates that names none, or the default one."""
        for role in (role for role in (self.spec.roles if self.spec else ()) if role.path):
            if get_path(self.manifest, role.path) is None and role.path[-1] == "spec":
                set_path(self.manifest, role.path[:-1], copy.deepcopy(dict(role.template)))
            if get_path(role.template, ("spec", "schedulerName")) in (None, "", "default-scheduler"):
                set_path(self.manifest, (*role.path, "schedulerName"), name)


@dataclass(frozen=True)
class Mutator:
    """Changes a submission, idempotently, or raises ValueError to refuse it. If it returns True, no later one is asked.

    The API server sends only what has its `label` or, without one, is in a namespace that has its `namespace_label`.
    Of updates, it sends those that set that label, or that take from a template what it was given.
    """

    mutate: Callable[[Submission], bool | None]
    _: KW_ONLY
    label: str = ""
    namespace_label: str = ""
    # A value of the namespace's label that counts as its absence.
    opt_out: str | None = None
    # It is given pods too: by namespace, only those that name one of our schedulers.
    pods: bool = False
    # They are asked in rising order. Moorage's own give a default queue at 2, and set the scheduler name at 4.
    tier: int = 5
    # The labels that it always copies into templates. An update that leaves a template without one is sent too.
    passes_on: tuple[str, ...] = ()


@dataclass(frozen=True)
class Converter:
    """Changes an object of a watched kind, in place, from its own `apiVersion` into another."""

    kind: Kind[Any]
    convert: Callable[[dict[str, Any], str], None]


class DelegatedJob(NamedTuple):
    """The job that a pod belongs to."""

    # As translators are given it. It has no name where a template is prepared for jobs that are yet to be made.
    source: Object[Any]
    terms: Terms
    # Each role's pod template. There are none where its pods are workloads of their own, as a Deployment's are.
    templates: Mapping[str, Manifest]


@dataclass(frozen=True, kw_only=True)
class Delegate:
    """Prepares each pod that a job makes for another scheduler, in place and idempotently, or raises ValueError."""

    scheduler: str
    # Is given the pod or its template, the name of its role if it has one, and its job.
    decorate: Callable[[dict[str, Any], str, DelegatedJob], None]
    # A pod that has a value at each of these, such as annotations of its operator's, is left alone.
    prepared: tuple[Path, ...]
    # Kinds other than jobs, of which the webhook reads what a translator looks up by name in the job's namespace.
    reads: tuple[Kind[Any], ...] = ()


@dataclass(frozen=True, kw_only=True)
class Identity:
    """Keeps an annotation on a scheduler's pods that says who submitted them, and that nobody else can set."""

    scheduler: str
    annotation: str
    # Is given the user's name and groups.
    encode: Callable[[str, Sequence[str]], str]
    # Matches the whole names of the controllers that may pass on what a template says.
    trusted: str
    # A job with one of these may be given the scheduler's name, so a CronJob that would make one counts as its.
    labels: tuple[str, ...] = ()

    @property
    def webhook(self) -> str:
        """The name of its webhook in `WEBHOOKS`. Without that, the annotation says only what a submitter wrote."""
        return f"{self.scheduler}.identity.moorage.dev"


@dataclass(frozen=True)
class Outfitter:
    """Changes each new pod of ours that has one of these annotations, whoever made it, or raises ValueError.

    Those annotations cannot be changed afterwards.
    """

    outfit: Callable[[dict[str, Any]], None]
    annotations: tuple[str, ...]


class _Named(msgspec.Struct, frozen=True):
    name: str


class Webhooks(msgspec.Struct, frozen=True):
    webhooks: tuple[_Named, ...] = ()


# Our own configuration.
WEBHOOKS = Kind(
    "admissionregistration.k8s.io/v1",
    "MutatingWebhookConfiguration",
    "mutatingwebhookconfigurations",
    schema=Webhooks,
    namespaced=False,
    optional=True,
    only="moorage",
)

Webhook = Mutator | Converter | Delegate | Identity | Outfitter
