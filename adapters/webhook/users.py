"""Records who submitted queued work in the annotation moorage.dev/user, and keeps users from forging it.

A job has the annotation itself, and its pods inherit it. Moorage does not watch ReplicaSets, so a Deployment has it in
its template. The rules are here twice: in Python for the webhook, and in CEL to choose the requests that must reach it.
"""

import json
import re
from typing import Any

from moorage.adapters.webhook import cel
from moorage.adapters.webhook.reviews import User
from moorage.core.model.job import USER
from moorage.core.model.meta import Manifest, Path
from moorage.core.model.objects import POD, Kind
from moorage.core.notices import queue_labels
from moorage.core.paths import get_path, set_path
from moorage.core.policy import Policy
from moorage.core.webhooks.submission import labels_of_parts

# The guard fails closed. The other fails open, since work with no user is better than a rollout that refuses all work.
GUARD, NAMER = "user.identity.moorage.dev", "new-user.identity.moorage.dev"

_REPLICA_SET: Kind[None] = Kind("apps/v1", "ReplicaSet", "replicasets")
_DEPLOYMENT: Kind[None] = Kind("apps/v1", "Deployment", "deployments")
_IN_TEMPLATE = (_DEPLOYMENT.name, _REPLICA_SET.name)
# Those that copy a Deployment's template to a ReplicaSet, and that to a pod.
_COPIERS = "system:serviceaccount:kube-system:(deployment|replicaset)-controller|system:kube-controller-manager"
_TEMPLATE: Path = ("spec", "template")
_JOB_TEMPLATE: Path = ("spec", "jobTemplate")
_ANNOTATION = ("metadata", "annotations", USER)
_LABELS = [(*place, "metadata", "labels") for place in ((), _TEMPLATE, _JOB_TEMPLATE, (*_JOB_TEMPLATE, *_TEMPLATE))]


def kinds(policy: Policy) -> list[Kind[Any]]:
    every = (POD, _REPLICA_SET, _DEPLOYMENT, *(kind.kind for kind in policy.job_kinds.values()))
    return list({kind.id: kind for kind in every}.values())


def stamp_user(
    manifest: dict[str, Any], former: Manifest | None, user: User, policy: Policy, parent: Manifest | None
) -> None:
    """Name the requester in new queued work, and undo any change to the name.

    `former` is what an update replaces. `parent` is the Job whose pod asks, and its user counts as the requester.
    """
    path = (*_TEMPLATE, *_ANNOTATION) if manifest["kind"] in _IN_TEMPLATE else _ANNOTATION
    if manifest["kind"] == _DEPLOYMENT.name and get_path(manifest, _ANNOTATION) is not None:
        # Its pods would inherit this in place of the template's.
        del manifest["metadata"]["annotations"][USER]
    if former is None and _is_a_copy(manifest, user):
        return
    if named := get_path(former, path):
        set_path(manifest, path, named)
    elif get_path(manifest, path) is not None or (
        _names_a_queue(manifest, policy) and not _names_a_queue(former, policy)
    ):
        set_path(manifest, path, get_path(parent, _ANNOTATION) or user.username)


def conditions(policy: Policy) -> dict[str, dict[str, str]]:
    """Return `stamp_user`'s rules in CEL, by webhook. The guard comes first, or it would match what the other names."""
    new, old = (
        f"(object.kind in {json.dumps(_IN_TEMPLATE)} ? {cel.at(root, (*_TEMPLATE, *_ANNOTATION), '')}"
        f" : {cel.at(root, _ANNOTATION, '')})"
        for root in ("object", "oldObject")
    )
    queued, was_queued = (_names_a_queue_in_cel(root, policy) for root in ("object", "oldObject"))
    copier = f"request.userInfo.?username.orValue('').matches({json.dumps(f'^(?:{_COPIERS})$')})"
    by_label = f"object.kind == 'Pod' && {json.dumps(labels_of_parts(policy))}.exists(k, k in {cel.labels('object')})"
    is_part = f"{cel.has_controller(policy.job_kinds)} || ({by_label})"
    copy = f"{copier} && {cel.has_controller([_DEPLOYMENT.id, _REPLICA_SET.id])}"
    own, was_own = (cel.at(root, _ANNOTATION, "") for root in ("object", "oldObject"))
    misplaced = f"object.kind == '{_DEPLOYMENT.name}' && {own} != ''"
    created = "request.operation == 'CREATE'"
    forged = f"{created} ? (({misplaced}) || ({new} != '' && !({copy})))"
    forged += f" : (({misplaced} && {own} != {was_own}) || {new} != {old})"
    unnamed = f"{new} == '' && {queued} && ({created} ? !(({copy}) || {is_part}) : !{was_queued})"
    return {GUARD: {"could-forge-a-user": forged}, NAMER: {"lacks-a-user": unnamed}}


def _is_a_copy(manifest: Manifest, user: User) -> bool:
    owners = get_path(manifest, ("metadata", "ownerReferences")) or ()
    controllers = {(each.get("apiVersion"), each.get("kind")) for each in owners if each.get("controller")}
    return bool(re.fullmatch(_COPIERS, user.username)) and any(
        ("apps/v1", kind) in controllers for kind in _IN_TEMPLATE
    )


def _names_a_queue(manifest: Manifest | None, policy: Policy) -> bool:
    labels = (get_path(manifest, path) or () for path in _LABELS)
    return any(label in each for each in labels for label in queue_labels(policy))


def _names_a_queue_in_cel(root: str, policy: Policy) -> str:
    anywhere = " || ".join(f"k in {cel.at(root, path, {})}" for path in _LABELS)
    return f"{json.dumps(queue_labels(policy))}.exists(k, {anywhere})"
