"""Sends jobs that name one of our queues to our scheduler, and lets a namespace give or demand a queue."""

from moorage.core.api import Mutator, Submission, get_path, set_path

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
    """What it makes gets the label too, so that no namespace's default takes its place."""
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
        if own == get_path(submission.former, _LABEL) if own else needed:
            set_path(manifest, (*template, *_LABEL), get_path(manifest, _LABEL))


MUTATORS = [
    Mutator(_default, namespace_label=_DEFAULT, pods=True, tier=2),
    Mutator(_require, namespace_label=_REQUIRE, opt_out="false", pods=True, tier=2),
    Mutator(_send_to_us, label=_QUEUE, tier=4),
]
