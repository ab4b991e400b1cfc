"""Sends a job that has another system's label to that system's scheduler name, whoever answers to it."""

from functools import partial

from moorage.core.api import Mutator, Submission, get_path

RAY_SCHEDULER = "ray.io/scheduler-name"


def mutators(scheduler: str, labels: tuple[str, ...], tier: int) -> list[Mutator]:
    """A template that names a scheduler keeps it, so the lowest tier wins. Moorage's own label has 4."""
    by_label = [Mutator(partial(_send, scheduler=scheduler), label=label, tier=tier) for label in labels]
    return [*by_label, Mutator(partial(_send_if_named, scheduler=scheduler), label=RAY_SCHEDULER, tier=5)]


def _send(submission: Submission, scheduler: str) -> None:
    submission.name_scheduler(scheduler)


def _send_if_named(submission: Submission, scheduler: str) -> None:
    if get_path(submission.manifest, ("metadata", "labels", RAY_SCHEDULER)) == scheduler:
        submission.name_scheduler(scheduler)
