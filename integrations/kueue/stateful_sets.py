"""The new pods of a StatefulSet that a real Kueue admitted.

Kueue leaves only an annotation in such a template, and labels each pod once it exists. The webhook does that here,
since to add a label to the template would restart every pod.
"""

from collections.abc import Sequence
from typing import Any

from moorage.core.api import Kind, Manifest, Submission, get_path, set_path
from moorage.integrations.kueue.keys import GROUP, PARENT, POD_GROUP, PREBUILT, PRIORITY_CLASS, QUEUE_NAME, ROLE_HASH
from moorage.integrations.kueue.objects import WORKLOAD
from moorage.integrations.kueue.terms import workload_name_of

_STATEFUL_SET: Kind[None] = Kind("apps/v1", "StatefulSet", "statefulsets")
_LABELS = ("metadata", "labels")


def parent_and_its_workload(pod: Manifest) -> list[tuple[Kind[Any], str]]:
    if get_path(pod, ("metadata", "annotations", PARENT)) == "statefulset":
        for owner in get_path(pod, ("metadata", "ownerReferences")) or ():
            if owner.get("controller") and owner.get("kind") == _STATEFUL_SET.name:
                name = str(owner.get("name"))
                return [(_STATEFUL_SET, name), (WORKLOAD, workload_name_of(_STATEFUL_SET.id, name, owner.get("uid")))]
    return []


def label_pod(submission: Submission, found: Sequence[Manifest | None]) -> None:
    """Give the pod its parent's queue. If Kueue's Workload keeps quota for it, it also joins that one's pod group."""
    pod, (parent, workload) = submission.manifest, found
    if not get_path(parent, (*_LABELS, QUEUE_NAME)):
        return
    for key in (QUEUE_NAME, PRIORITY_CLASS):
        if value := get_path(parent, (*_LABELS, key)):
            set_path(pod, (*_LABELS, key), value)
    size = get_path(workload, ("spec", "podSets", 0, "count")) or 0
    ordinal = str(get_path(pod, ("metadata", "name"))).rpartition("-")[2]
    first = get_path(parent, ("spec", "ordinals", "start")) or 0
    if ordinal.isdecimal() and first <= int(ordinal) < first + size:
        name = get_path(workload, ("metadata", "name"))
        annotations = {
            POD_GROUP: name,
            PREBUILT: name,
            ROLE_HASH: "main",
            f"{GROUP}/pod-group-total-count": str(size),
            f"{GROUP}/pod-group-fast-admission": "true",
            f"{GROUP}/pod-group-serving": "true",
        }
        pod["metadata"]["annotations"] |= annotations
