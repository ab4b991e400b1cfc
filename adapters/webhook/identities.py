"""Records who submitted a pod in the annotation of an `Identity`, and keeps users from forging it.

The rules are here twice: in Python for the webhook, and in CEL to choose the requests that must reach it.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from moorage.adapters.webhook import cel
from moorage.adapters.webhook.reviews import User
from moorage.core.errors import FieldError
from moorage.core.framework.webhooks import Identity
from moorage.core.model.job import USER
from moorage.core.model.meta import Manifest, Owner, Path, kind_id
from moorage.core.model.objects import POD, Kind
from moorage.core.paths import get_path, set_path
from moorage.core.policy import Policy
from moorage.core.webhooks.submission import refuse_on_error

_TEMPLATE = ("spec", "template")
# The path of the pod, or of the pod template, in each kind.
TEMPLATES: Mapping[Kind[None], Path] = {
    POD: (),
    Kind("v1", "ReplicationController", "replicationcontrollers"): _TEMPLATE,
    Kind("apps/v1", "DaemonSet", "daemonsets"): _TEMPLATE,
    Kind("apps/v1", "Deployment", "deployments"): _TEMPLATE,
    Kind("apps/v1", "ReplicaSet", "replicasets"): _TEMPLATE,
    Kind("apps/v1", "StatefulSet", "statefulsets"): _TEMPLATE,
    Kind("batch/v1", "CronJob", "cronjobs"): ("spec", "jobTemplate", *_TEMPLATE),
    Kind("batch/v1", "Job", "jobs"): _TEMPLATE,
}
_TEMPLATE_PATHS = {kind.id: path for kind, path in TEMPLATES.items()}
# A controller makes these from a template, and may make another if the copy differs from that.
_COPIES = ("Job", "ReplicaSet")
# Only these kinds' templates are checked. An annotation that any other owner hands on is its submitter's own claim.
_GUARDED = _TEMPLATE_PATHS.keys() - {POD.id}
_JOB_LABELS = ("spec", "jobTemplate", "metadata", "labels")
_SCHEDULER = ("spec", "schedulerName")


def identities(policy: Policy) -> list[Identity]:
    return [each for _, each in policy.webhooks if isinstance(each, Identity)]


def stamp(
    manifest: dict[str, Any],
    former: Manifest | None,
    user: User,
    policy: Policy,
    parent: Manifest | None = None,
    but_for: Collection[str] = (),
) -> None:
    """Set each identity's annotation to the requesting user, unless it is unchanged or a controller only hands it on.

    `former` is the object before an update. A pod's annotation never changes once the pod exists. `parent` is the
    Job whose pod asks, and its identity counts as the requester's. `but_for` names schedulers to leave alone.

    An annotation that is given is checked whatever the scheduler, since a later webhook may change a pod's scheduler.
    """
    if (template := _TEMPLATE_PATHS.get(kind_id(manifest["apiVersion"], manifest["kind"]))) is None:
        return
    for plugin, identity in ((plugin, each) for plugin, each in policy.webhooks if isinstance(each, Identity)):
        path = _annotation(template, identity)
        is_guarded = _uses_scheduler(identity, manifest, template) or get_path(manifest, path)
        if is_guarded and identity.scheduler not in but_for:
            with refuse_on_error(plugin):
                if former is not None and not template:
                    set_path(manifest, path, get_path(former, path))
                elif not (
                    _is_unchanged(manifest, former, template, identity) or _is_handed_on(manifest, path, user, identity)
                ):
                    set_path(manifest, path, _of_requester(identity, user, parent))


def conditions(identity: Identity, policy: Policy) -> dict[str, str]:
    """Return `stamp`'s rules in CEL, so that an outage blocks no controller that only hands an identity on."""
    trusted = f"request.userInfo.?username.orValue('').matches({json.dumps(f'^(?:{identity.trusted})$')})"
    owner_is_guarded = f"!{cel.has_controller(_GUARDED, among=False)}"
    found = {}
    for kind, template in TEMPLATES.items():
        uses, used = (_uses_scheduler_in_cel(identity, root, kind) for root in ("object", "oldObject"))
        value, old_value = (cel.at(root, _annotation(template, identity), "") for root in ("object", "oldObject"))
        unchanged = f"request.operation == 'UPDATE' && ({used} || !({uses})) && {old_value} == {value}"
        handed_on = f"{trusted} && ({value} == '' ? {json.dumps(kind.name in _COPIES)} : {owner_is_guarded})"
        if kind is POD:
            uses = cel.may_come_to_name([identity.scheduler], policy)
            handed_on = f"request.operation == 'CREATE' && {handed_on}"
        due = f"({uses} || {value} != '') && !({unchanged}) && !({handed_on})"
        found[f"could-mislead-in-a-{kind.name.lower()}"] = cel.for_kind(kind.name, due)
    return found


def _of_requester(identity: Identity, user: User, parent: Manifest | None) -> str:
    if parent is None:
        return identity.encode(user.username, user.groups)
    # In a template for another scheduler, the annotation may be from before such templates were checked.
    checked = _uses_scheduler(identity, parent, _TEMPLATE) and get_path(parent, _annotation(_TEMPLATE, identity))
    return checked or identity.encode(get_path(parent, ("metadata", "annotations", USER)), ())


def _annotation(template: Path, identity: Identity) -> Path:
    return (*template, "metadata", "annotations", identity.annotation)


def _uses_scheduler(identity: Identity, manifest: Manifest | None, template: Path) -> bool:
    """Say whether the pods go to the identity's scheduler, by name or by a label of a CronJob's job template."""
    asks = any(label in (get_path(manifest, _JOB_LABELS) or ()) for label in identity.labels)
    return asks or get_path(manifest, (*template, *_SCHEDULER)) == identity.scheduler


def _uses_scheduler_in_cel(identity: Identity, root: str, kind: Kind[None]) -> str:
    named = f"{cel.at(root, (*TEMPLATES[kind], *_SCHEDULER), '')} == {json.dumps(identity.scheduler)}"
    asks = f"{json.dumps(identity.labels)}.exists(k, k in {cel.at(root, _JOB_LABELS, {})})"
    return f"({named} || {asks})" if kind.name == "CronJob" else named


def _is_unchanged(manifest: Manifest, former: Manifest | None, template: Path, identity: Identity) -> bool:
    """Say whether an update keeps the annotation, and does not turn the template to the identity's scheduler."""
    path = _annotation(template, identity)
    turns = _uses_scheduler(identity, manifest, template) and not _uses_scheduler(identity, former, template)
    return former is not None and not turns and get_path(former, path) == get_path(manifest, path)


def _is_handed_on(manifest: Manifest, annotation: Path, user: User, identity: Identity) -> bool:
    """Say whether a trusted controller only hands on what a guarded template says."""
    if not re.fullmatch(identity.trusted, user.username):
        return False
    if not get_path(manifest, annotation):
        return manifest["kind"] in _COPIES
    try:
        owners = msgspec.convert(get_path(manifest, ("metadata", "ownerReferences")) or (), tuple[Owner, ...])
    except msgspec.ValidationError as error:
        raise FieldError.of(error, under="metadata.ownerReferences") from None
    return all(owner.kind_id in _GUARDED for owner in owners if owner.controller)
