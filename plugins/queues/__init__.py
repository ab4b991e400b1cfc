"""Reads the Queue, Pool and Reservation objects and the moorage.dev/queue label, and writes their status.

Its webhook sends work that names one of our queues to our scheduler, and lets a namespace give or demand a queue.
"""

from typing import Any

from msgspec.structs import replace

from moorage.core.api import (
    FINALIZERS,
    WEBHOOKS,
    About,
    Annotator,
    Field,
    Kind,
    Mutator,
    Projector,
    QueueSource,
    Submission,
    get_path,
    hookimpl,
    set_path,
)
from moorage.plugins.keys import REQUIRE_QUEUE, key_annotator
from moorage.plugins.queues.objects import POOL, QUEUE, RESERVATION, pool_of, queue_of, reservations_of
from moorage.plugins.queues.status import statuses


@hookimpl
def moorage_about() -> About:
    return About(rank=30)


@hookimpl
def moorage_kinds() -> list[Kind[Any]]:
    return [QUEUE, POOL, RESERVATION, WEBHOOKS]


@hookimpl
def moorage_fields() -> list[Field]:
    return [Field(QUEUE, FINALIZERS), Field(POOL, FINALIZERS)]


@hookimpl
def moorage_annotators() -> list[Annotator]:
    return [
        key_annotator("queue", lambda membership, name: replace(membership, queue=name or membership.queue), label=True)
    ]


@hookimpl
def moorage_queues() -> list[QueueSource]:
    return [
        QueueSource(QUEUE, lambda found: [queue_of(found)]),
        QueueSource(POOL, lambda found: [pool_of(found)]),
        QueueSource(RESERVATION, reservations_of),
    ]


@hookimpl
def moorage_webhooks() -> list[Mutator]:
    return MUTATORS


@hookimpl
def moorage_projectors() -> list[Projector]:
    return [Projector(statuses)]


_QUEUE = "moorage.dev/queue"
_DEFAULT, _REQUIRE = "moorage.dev/default-queue", REQUIRE_QUEUE
_LABEL = ("metadata", "labels", _QUEUE)
_SCHEDULER = ("spec", "schedulerName")


def _names_a_queue(submission: Submission) -> bool:
    templates = (role.template for role in (submission.spec.roles if submission.spec else ()))
    return any(get_path(each, _LABEL) for each in (submission.manifest, *templates))


def _default(submission: Submission) -> None:
    if not _names_a_queue(submission):
        set_path(submission.manifest, _LABEL, submission.namespace_labels[_DEFAULT])


def _require(submission: Submission) -> None:
    if not _names_a_queue(submission):
        raise ValueError(f"work in this namespace must name its queue, with the label {_QUEUE}")


def _send_to_us(submission: Submission) -> None:
    """Give work our scheduler name. What a job makes gets its label too, or a namespace's default would replace it."""
    manifest, kind, spec = submission.manifest, submission.kind, submission.spec
    if kind is None and get_path(manifest, _SCHEDULER) in (None, "", "default-scheduler"):
        set_path(manifest, _SCHEDULER, submission.scheduler)
    if kind is None or spec is None:
        return
    submission.name_scheduler(submission.scheduler)
    if not (kind.apart or kind.part):
        return
    needed = any(key in submission.namespace_labels for key in (_DEFAULT, _REQUIRE))
    for template in [kind.child] if kind.child else [role.path[:-1] for role in spec.roles]:
        own = get_path(manifest, (*template, *_LABEL))
        # A copy of the job's label follows it, or it would keep the pods in the former queue.
        if (own and own == get_path(submission.former, _LABEL)) or (needed and not own):
            set_path(manifest, (*template, *_LABEL), get_path(manifest, _LABEL))


MUTATORS = [
    Mutator(_default, namespace_label=_DEFAULT, pods=True, tier=2),
    Mutator(_require, namespace_label=_REQUIRE, opt_out="false", pods=True, tier=2),
    Mutator(_send_to_us, label=_QUEUE, pods=True, tier=4),
]
