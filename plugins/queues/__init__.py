"""Reads the Queue and Pool objects and the moorage.dev/queue label, and writes each queue's status.

Its webhook sends jobs that name one of our queues to our scheduler, and lets a namespace give or demand a queue.
"""

from typing import Any

from msgspec.structs import replace

from moorage.core.api import (
    About,
    Annotator,
    Kind,
    Mutator,
    Projector,
    QueueSource,
    Submission,
    get_path,
    hookimpl,
    set_path,
)
from moorage.plugins.keys import key_annotator
from moorage.plugins.queues.objects import POOL, QUEUE, pool_of, queue_of, statuses


@hookimpl
def moorage_about() -> About:
    return About(rank=30)


@hookimpl
def moorage_kinds() -> list[Kind[Any]]:
    return [QUEUE, POOL]


@hookimpl
def moorage_annotators() -> list[Annotator]:
    return [
        key_annotator("queue", lambda membership, name: replace(membership, queue=name or membership.queue), label=True)
    ]


@hookimpl
def moorage_queues() -> list[QueueSource]:
    return [QueueSource(QUEUE, lambda found: [queue_of(found)]), QueueSource(POOL, lambda found: [pool_of(found)])]


@hookimpl
def moorage_webhooks() -> list[Mutator]:
    return MUTATORS


@hookimpl
def moorage_projectors() -> list[Projector]:
    return [Projector(statuses)]


_QUEUE = "moorage.dev/queue"
_DEFAULT, _REQUIRE = "moorage.dev/default-queue", "moorage.dev/require-queue"
_LABEL = ("metadata", "labels", _QUEUE)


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
    """Give a job our scheduler name. What it makes gets its label too, so that no namespace's default replaces that."""
    manifest, kind, spec = submission.manifest, submission.kind, submission.spec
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
    Mutator(_send_to_us, label=_QUEUE, tier=4),
]
