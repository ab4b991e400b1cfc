"""Mutations that turn another system's Deployments, webhooks and APIs off or towards Moorage, and back.

Each keeps what it replaced in the object itself, in the same write. So no interruption can lose the way back.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from moorage.core.errors import MoorageError
from moorage.core.fold.jobs.mutations import Changed
from moorage.core.model.meta import Manifest, Path
from moorage.core.paths import get_path, set_path

BEFORE = "moorage.dev/before-migration"
_BEFORE = ("metadata", "annotations", BEFORE)
_REPLICAS = ("spec", "replicas")
_CONVERSION = ("spec", "conversion")
# With one of these, cert-manager would overwrite the caBundle in which Moorage publishes its certificates.
_NOT_INJECTED: dict[Path, None] = {
    ("metadata", "annotations", f"cert-manager.io/{name}"): None for name in ("inject-ca-from", "inject-ca-from-secret")
}
_CONDITION = "moorage.dev/migrated"


def is_switched(manifest: Manifest) -> bool:
    return get_path(manifest, _BEFORE) is not None


def _switch(manifest: dict[str, Any], values: Mapping[Path, Any]) -> Changed:
    former = [(path, get_path(manifest, path)) for path in values]
    set_path(manifest, _BEFORE, msgspec.json.encode(former).decode())
    for path, value in values.items():
        set_path(manifest, path, value)
    return Changed.OBJECT


def switch_back(manifest: dict[str, Any]) -> Changed | None:
    """Undo `stop`, `redirect_conversion` or `redirect_api`."""
    if not is_switched(manifest):
        return None
    try:
        former = msgspec.json.decode(get_path(manifest, _BEFORE), type=list[tuple[Path, Any]])
    except msgspec.DecodeError as error:
        raise MoorageError(
            f"the annotation {BEFORE} of {manifest['metadata']['name']} cannot be read: {error}"
        ) from None
    for path, value in former:
        if path and isinstance(get_path(manifest, path[:-1]), dict):
            set_path(manifest, path, value)
    set_path(manifest, _BEFORE, None)
    return Changed.OBJECT


def stop(deployment: dict[str, Any]) -> Changed | None:
    if is_switched(deployment) and not get_path(deployment, _REPLICAS):
        return None
    # One that was stopped by hand must still come back.
    set_path(deployment, _REPLICAS, get_path(deployment, _REPLICAS) or 1)
    return _switch(deployment, {_REPLICAS: 0})


def redirect_conversion(crd: dict[str, Any], client_config: Manifest, path: str) -> Changed | None:
    """Have a CRD's conversions sent to us, unless it has none or they already go to this URL path."""
    present = get_path(crd, (*_CONVERSION, "webhook", "clientConfig"))
    if present is None or (present.get("url") or present["service"].get("path", "")).endswith(path):
        return None
    ours = {"strategy": "Webhook", "webhook": {"clientConfig": client_config, "conversionReviewVersions": ["v1"]}}
    # These stay as they are, and are noted since `moorage release` would change them.
    served: dict[Path, Any] = {
        ("spec", "versions", at, "served"): each["served"] for at, each in enumerate(crd["spec"]["versions"])
    }
    return _switch(crd, {_CONVERSION: ours, **served, **_NOT_INJECTED})


def redirect_api(api_service: dict[str, Any], ours: Manifest) -> Changed | None:
    """Have an APIService lead where the one with the spec `ours` does."""
    if api_service["spec"].get("service") == ours.get("service"):
        return None
    fields: dict[Path, Any] = {
        ("spec", name): ours.get(name) for name in ("service", "caBundle", "insecureSkipTLSVerify")
    }
    return _switch(api_service, {**fields, **_NOT_INJECTED})


def switch_webhooks(configuration: dict[str, Any], *, on: bool, but_for: str = "") -> Changed | None:
    """Switch a configuration's webhooks off, but for the requests that this CEL is true of, or on again.

    They are not deleted, since their controller may not start without them.
    """
    changed = None
    for webhook in configuration.get("webhooks") or ():
        conditions = webhook.get("matchConditions") or []
        kept = [each for each in conditions if each["name"] != _CONDITION]
        wanted = kept if on else [*kept, {"name": _CONDITION, "expression": but_for or "false"}]
        if wanted != conditions:
            set_path(webhook, ("matchConditions",), wanted or None)
            changed = Changed.OBJECT
    return changed
