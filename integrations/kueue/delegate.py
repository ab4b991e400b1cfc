"""Leaves jobs with the label moorage.dev/queue to a real Kueue: names that LocalQueue on them, and suspends them."""

from typing import Any

from msgspec.structs import replace

from moorage.core.api import (
    About,
    Annotator,
    Lookup,
    Membership,
    Mutator,
    Object,
    Pod,
    Submission,
    Terms,
    Translator,
    get_path,
    hookimpl,
    set_path,
)
from moorage.integrations.kueue.keys import NATIVE_QUEUE, QUEUE_NAME
from moorage.integrations.kueue.webhook import suspend_or_label

_REQUIRE_QUEUE = "moorage.dev/require-queue"


@hookimpl
def moorage_about() -> About:
    return About(rank=400, enabled=False, delegates="kueue")


@hookimpl
def moorage_translators() -> list[Translator]:
    return [Translator(_translate)]


@hookimpl
def moorage_annotators() -> list[Annotator]:
    return [Annotator(_out_of_our_queues)]


@hookimpl
def moorage_webhooks() -> list[Mutator]:
    return [
        Mutator(_names_a_local_queue, namespace_label=_REQUIRE_QUEUE, opt_out="false", pods=True, tier=1),
        Mutator(_mutate, label=NATIVE_QUEUE, tier=3),
        # On a pod that label is no queue of ours either, so it must not bring our scheduler name.
        Mutator(lambda submission: submission.kind is None, label=NATIVE_QUEUE, pods=True, tier=3),
    ]


def _translate(job: Object[Any], terms: Terms, lookup: Lookup) -> Terms:
    """Have the controller hand over a job that the webhook has not seen."""
    queue = "" if QUEUE_NAME in job.labels else job.labels.get(NATIVE_QUEUE)
    return replace(terms, hand_over={QUEUE_NAME: queue}) if queue else terms


def _out_of_our_queues(pod: Pod, membership: Membership) -> Membership:
    """Keep a pod that Kueue has charged out of our queues: its label names a LocalQueue, not a Queue of ours."""
    return replace(membership, queue="default") if QUEUE_NAME in pod.labels else membership


def _names_a_local_queue(submission: Submission) -> bool:
    """Let a LocalQueue satisfy a namespace that requires a queue. It is all that a CronJob passes on to its Jobs."""
    labels = get_path(submission.manifest, ("metadata", "labels")) or {}
    return bool(labels.get(QUEUE_NAME)) and NATIVE_QUEUE not in labels


def _mutate(submission: Submission) -> bool:
    labels = get_path(submission.manifest, ("metadata", "labels"))
    if queue := labels.get(QUEUE_NAME) or labels[NATIVE_QUEUE]:
        set_path(submission.manifest, ("metadata", "labels", QUEUE_NAME), queue)
        suspend_or_label(submission)
    return True
