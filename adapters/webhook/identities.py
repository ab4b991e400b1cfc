"""Keeps the annotation of an `Identity` true, and tells in CEL which requests could make it false."""

import json
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from moorage.adapters.webhook import cel
from moorage.adapters.webhook.reviews import User
from moorage.core.errors import FieldError
from moorage.core.framework.webhooks import Identity
from moorage.core.model.meta import Manifest, Owner, Path, kind_id
from moorage.core.model.objects import POD, Kind
from moorage.core.paths import get_path, set_path
from moorage.core.policy import Policy
from moorage.core.webhooks.submission import refuse_on_error

_TEMPLATE = ("spec", "template")
# Where each kind has its pod.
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
_PLACES = {kind.id: path for kind, path in TEMPLATES.items()}
# A controller makes these from a template, and may make another if the copy differs from that.
_COPIES = ("Job", "ReplicaSet")
# No other kind's templates are guarded, so what one of those passes on is only what its submitter wrote.
_GUARDED = _PLACES.keys() - {POD.id}
_JOB_LABELS = ("spec", "jobTemplate", "metadata", "labels")
_SCHEDULER = ("spec", "schedulerName")


def identities(policy: Policy) -> list[Identity]:
    return [each for _, each in policy.webhooks if isinstance(each, Identity)]


def stamp(manifest: dict[str, Any], former: Manifest | None, user: User, policy: Policy) -> None:
    if (place := _PLACES.get(kind_id(manifest["apiVersion"], manifest["kind"]))) is None:
        return
    for plugin, identity in policy.webhooks:
        if isinstance(identity, Identity) and _goes_to(identity, manifest, place):
            path = _annotation(place, identity)
            with refuse_on_error(plugin):
                if former is not None and not place:
                    set_path(manifest, path, get_path(former, path))
                elif not (_is_unchanged(manifest, former, place, identity) or _passes(manifest, path, user, identity)):
                    set_path(manifest, path, identity.encode(user.username, user.groups))


def conditions(identity: Identity, policy: Policy) -> dict[str, str]:
    """The same rules, so that an outage stops no controller that only passes an identity on."""
    trusted = f"request.userInfo.?username.orValue('').matches({json.dumps(f'^(?:{identity.trusted})$')})"
    vouched = f"!{cel.has_controller(_GUARDED, among=False)}"
    found = {}
    for kind, place in TEMPLATES.items():
        goes, went = (_goes_to_in_cel(identity, root, kind) for root in ("object", "oldObject"))
        said, formerly = (cel.at(root, _annotation(place, identity), "") for root in ("object", "oldObject"))
        unchanged = f"request.operation == 'UPDATE' && {went} && {formerly} == {said}"
        passes = f"{trusted} && ({said} == '' ? {json.dumps(kind.name in _COPIES)} : {vouched})"
        if kind is POD:
            goes = cel.may_come_to_name([identity.scheduler], policy)
            passes = f"request.operation == 'CREATE' && {passes}"
        due = f"{goes} && !({unchanged}) && !({passes})"
        found[f"could-mislead-in-a-{kind.name.lower()}"] = cel.for_kind(kind.name, due)
    return found


def _annotation(place: Path, identity: Identity) -> Path:
    return (*place, "metadata", "annotations", identity.annotation)


def _goes_to(identity: Identity, manifest: Manifest | None, place: Path) -> bool:
    asks = any(label in (get_path(manifest, _JOB_LABELS) or ()) for label in identity.labels)
    return asks or get_path(manifest, (*place, *_SCHEDULER)) == identity.scheduler


def _goes_to_in_cel(identity: Identity, root: str, kind: Kind[None]) -> str:
    named = f"{cel.at(root, (*TEMPLATES[kind], *_SCHEDULER), '')} == {json.dumps(identity.scheduler)}"
    asks = f"{json.dumps(identity.labels)}.exists(k, k in {cel.at(root, _JOB_LABELS, {})})"
    return f"({named} || {asks})" if kind.name == "CronJob" else named


def _is_unchanged(manifest: Manifest, former: Manifest | None, place: Path, identity: Identity) -> bool:
    path = _annotation(place, identity)
    return _goes_to(identity, former, place) and get_path(former, path) == get_path(manifest, path)


def _passes(manifest: Manifest, annotation: Path, user: User, identity: Identity) -> bool:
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
