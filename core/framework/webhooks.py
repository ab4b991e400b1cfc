"""What plugins add to the admission and conversion webhooks."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import msgspec

from moorage.core.framework.jobs import JobKind, JobSpec, Lookup
from moorage.core.model.meta import Manifest, Path
from moorage.core.model.objects import Kind, Object
from moorage.core.model.selectors import Selector
from moorage.core.model.terms import Terms
from moorage.core.paths import get_path, set_path


class Submission(NamedTuple):
    """What a `Mutator` is given: a new job or pod, or an update of a job whose kind is `apart` or has parts.

    Jobs and pods that are part of another job are never submitted.

    Attributes:
        manifest: To be changed in place.
        kind, spec: The job's kind, and what that read from it. None for a pod.
        scheduler: The first of our scheduler names.
        former: What an update replaces.
    """

    manifest: dict[str, Any]
    kind: JobKind | None
    spec: JobSpec | None
    namespace_labels: Mapping[str, str]
    scheduler: str
    former: Manifest | None = None

    def name_scheduler(self, name: str) -> None:
        """Set this scheduler name in each of a job's pod templates that names none, or the default one."""
        for role in (role for role in (self.spec.roles if self.spec else ()) if role.path):
            if get_path(self.manifest, role.path) is None and role.path[-1] == "spec":
                set_path(self.manifest, role.path[:-1], copy.deepcopy(dict(role.template)))
            if get_path(role.template, ("spec", "schedulerName")) in (None, "", "default-scheduler"):
                set_path(self.manifest, (*role.path, "schedulerName"), name)


@dataclass(frozen=True)
class Mutator:
    """A step of the mutating webhook for jobs, and optionally for pods.

    The API server sends only what has its `label` or, without one, is in a namespace that has its `namespace_label`. Of
    updates, it sends those that set that label, or that take from a template what it was given.

    Attributes:
        mutate: Changes a submission, idempotently, or raises ValueError to refuse it. If it returns True, no later one
            is asked.
        opt_out: A value of the namespace's label that counts as its absence.
        pods: It is given pods too: by namespace, those that name one of our schedulers, and those of
            kube-scheduler's that ask for a device.
        tier: They are asked in rising order. Moorage's own give a default queue at 2, and set the scheduler name at 4.
        passes_on: The labels that it always copies into templates. An update that leaves a template without one is sent
            too.
        namespaces: In place of either label: it is sent all that is created in the namespaces that this selects.
        annotation: In place of either label: it is sent the new pods that have this annotation.
        name: With `namespaces` or `annotation`, what its webhooks are named for.
        reads: Names the objects that it needs of the submission's namespace. It is asked only if the first exists.
        adapt: A step before `mutate`, which is given those objects, with None for one that is absent.
        optional: With `namespaces` and `reads`: while it cannot be asked, submissions pass unchanged.
    """

    mutate: Callable[[Submission], bool | None]
    _: KW_ONLY
    label: str = ""
    namespace_label: str = ""
    opt_out: str | None = None
    pods: bool = False
    tier: int = 5
    passes_on: tuple[str, ...] = ()
    namespaces: Selector | None = None
    annotation: str = ""
    name: str = ""
    reads: Callable[[Manifest], Sequence[tuple[Kind[Any], str]]] | None = None
    adapt: Callable[[Submission, Sequence[Manifest | None]], None] | None = None
    optional: bool = False


@dataclass(frozen=True)
class Converter:
    """The conversion webhook of a watched kind: it changes an object, in place, into the given `apiVersion`."""

    kind: Kind[Any]
    convert: Callable[[dict[str, Any], str], None]


class DelegatedJob(NamedTuple):
    """The job that a pod belongs to, as a `Delegate` sees it.

    Attributes:
        source: Its object, as translators are given it. It has no name where a template is prepared for jobs that are
            yet to be made.
        templates: Each role's pod template. There are none where its pods are workloads of their own, as a Deployment's
            are.
    """

    source: Object[Any]
    terms: Terms
    templates: Mapping[str, Manifest]


@dataclass(frozen=True, kw_only=True)
class Delegate:
    """Prepares the pods that jobs make for another scheduler that really runs, as `--delegate` asks.

    Attributes:
        decorate: Is given the pod or its template, the name of its role if it has one, and its job. It changes the
            first in place and idempotently, or raises ValueError.
        prepared: A pod that has a value at each of these, such as annotations of its operator's, is left alone.
        reads: Kinds other than jobs, of which the webhook reads what a translator looks up by name in the job's
            namespace.
    """

    scheduler: str
    decorate: Callable[[dict[str, Any], str, DelegatedJob], None]
    prepared: tuple[Path, ...]
    reads: tuple[Kind[Any], ...] = ()


@dataclass(frozen=True, kw_only=True)
class Identity:
    """A webhook that records who submitted a scheduler's pods, in an annotation that nobody else can set.

    Attributes:
        encode: Makes the annotation's value from the user's name and groups.
        trusted: A regular expression for the whole names of the controllers that may pass on what a template says.
        labels: A job with one of these may be given the scheduler's name, so a CronJob that would make one counts as
            its.
    """

    scheduler: str
    annotation: str
    encode: Callable[[str, Sequence[str]], str]
    trusted: str
    labels: tuple[str, ...] = ()

    @property
    def webhook(self) -> str:
        """The name of its webhook in `WEBHOOKS`. Without that, the annotation says only what a submitter wrote."""
        return f"{self.scheduler}.identity.moorage.dev"


@dataclass(frozen=True)
class Outfitter:
    """A mutator of single pods: it changes each new pod of ours that has one of these annotations, whoever made it.

    It may raise ValueError to refuse the pod. Those annotations cannot be changed afterwards.

    Attributes:
        adapt: A second step, for what depends on the cluster. It can look up the objects of the kinds in `reads`.
        reads: Kinds with few objects, since they are listed for each such pod. An absent or forbidden one has none.
    """

    outfit: Callable[[dict[str, Any]], None]
    annotations: tuple[str, ...]
    _: KW_ONLY
    adapt: Callable[[dict[str, Any], Lookup], None] | None = None
    reads: tuple[Kind[Any], ...] = ()


class _Named(msgspec.Struct, frozen=True):
    name: str


class Webhooks(msgspec.Struct, frozen=True):
    """The schema of a MutatingWebhookConfiguration, of which only the webhooks' names are kept."""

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
