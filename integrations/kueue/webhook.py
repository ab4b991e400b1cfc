"""Holds back work that has Kueue's queue label as it is created, and keeps that label in the templates of services."""

import hashlib
from typing import Any

import msgspec

from moorage.core.api import Mutator, Submission, get_path, set_path
from moorage.integrations.kueue.keys import (
    GATE,
    MANAGED,
    MAX_EXEC_TIME,
    NATIVE_QUEUE,
    POD_GROUP,
    PRIORITY_CLASS,
    QUEUE_NAME,
    ROLE_HASH,
)

_DEFAULT_QUEUE = "moorage.dev/default-local-queue"
_LABELS = ("metadata", "labels")
_PASSED_ON = (QUEUE_NAME, PRIORITY_CLASS, MAX_EXEC_TIME)
# What tells the roles of a pod group apart, beside its containers' resources.
_PLACEMENT = ("nodeSelector", "affinity", "tolerations", "runtimeClassName", "priority", "topologySpreadConstraints")


def suspend_or_label(submission: Submission) -> None:
    """Suspend a job, or pass the labels on to what it makes."""
    manifest, kind, spec = submission.manifest, submission.kind, submission.spec
    if kind is None or spec is None:
        return
    if not (kind.apart or kind.part):
        if kind.suspend and spec.suspendable:
            set_path(manifest, kind.suspend, True)
        return
    labels = {key: value for key in _PASSED_ON if (value := get_path(manifest, (*_LABELS, key)))}
    for template in [kind.child] if kind.child else [role.path[:-1] for role in spec.roles]:
        set_path(manifest, (*template, *_LABELS), {**(get_path(manifest, (*template, *_LABELS)) or {}), **labels})


def _default(submission: Submission) -> None:
    labels = get_path(submission.manifest, _LABELS) or {}
    if not (labels.get(QUEUE_NAME) or labels.get(NATIVE_QUEUE)):
        set_path(submission.manifest, (*_LABELS, QUEUE_NAME), submission.namespace_labels[_DEFAULT_QUEUE])


def _mutate(submission: Submission) -> bool:
    if not get_path(submission.manifest, (*_LABELS, QUEUE_NAME)):
        return False
    if submission.spec is None:
        _gate(submission.manifest)
    elif submission.spec.objection:
        raise ValueError(f"it cannot have the label {QUEUE_NAME}: {submission.spec.objection}")
    else:
        suspend_or_label(submission)
    return True


def _gate(pod: dict[str, Any]) -> None:
    spec = pod["spec"]
    if spec.get("nodeName"):
        return
    if {"name": GATE} not in (gates := spec.get("schedulingGates") or []):
        spec["schedulingGates"] = [*gates, {"name": GATE}]
    set_path(pod, (*_LABELS, MANAGED), "true")
    grouped = any(get_path(pod, ("metadata", field, POD_GROUP)) for field in ("labels", "annotations"))
    if grouped and not get_path(pod, path := ("metadata", "annotations", ROLE_HASH)):
        sizes = [each.get("resources") for field in ("initContainers", "containers") for each in spec.get(field) or ()]
        facts = msgspec.json.encode([sizes, [spec.get(field) for field in _PLACEMENT]], order="sorted")
        set_path(pod, path, hashlib.sha256(facts).hexdigest()[:8])


MUTATORS = [
    Mutator(_default, namespace_label=_DEFAULT_QUEUE, tier=0),
    Mutator(_mutate, label=QUEUE_NAME, pods=True, tier=1, passes_on=_PASSED_ON),
]
