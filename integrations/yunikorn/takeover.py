"""YuniKorn's part in `moorage migrate`.

Its admission controller stays, since that is what sends it the pods that name no scheduler. It would refuse the user
that Moorage's webhook writes, so it no longer sees what Moorage's does.
"""

import json
from collections.abc import Callable
from typing import Any

from moorage.core.api import POD, Leftover, Lookup, Manifest, Part, Pod, Takeover, get_path
from moorage.integrations.yunikorn.identity import User, identity, user_of
from moorage.integrations.yunikorn.keys import SCHEDULER, USER_INFO

_PLACEHOLDER_FLAGS = ("internal.yunikorn.apache.org/placeholder", "yunikorn.apache.org/placeholder")
_SPECS = ("spec", "spec.?template.?spec", "spec.?jobTemplate.?spec.?template.?spec")
_NOT_FOR_MOORAGE = " && ".join(
    [
        *(f"object.?{spec}.?schedulerName.orValue('') != '{SCHEDULER}'" for spec in _SPECS),
        f"!{json.dumps(identity().labels)}.exists(k, k in object.?spec.?jobTemplate.?metadata.?labels.orValue({{}}))",
    ]
)


def _settings(
    config: dict[str, Any] | None, namespace: str, image: str, flag: Callable[[str], list[str]]
) -> dict[str, Any]:
    return {"namespace": namespace}


def _is_placeholder(pod: Manifest) -> bool:
    """Moorage holds a gang's room by itself, and would count these as members."""
    annotations = get_path(pod, ("metadata", "annotations")) or {}
    is_flagged = any(annotations.get(key) == "true" for key in _PLACEHOLDER_FLAGS)
    return is_flagged and pod["metadata"]["name"].startswith("tg-") and pod["spec"].get("schedulerName") == SCHEDULER


def _difference(pod: Pod, lookup: Lookup) -> str:
    if USER_INFO in pod.annotations and user_of(pod, lookup) == User():
        return "it is older than Moorage's webhook, so its user would be nobody; let it start, or create it again"
    return ""


TAKEOVER = Takeover(
    settings=_settings,
    own_settings=("trustedUsers",),
    parts=(
        Part(
            {"component": "yunikorn-admission-controller"},
            webhook_labels={"app": "yunikorn"},
            stays_for=_NOT_FOR_MOORAGE,
        ),
    ),
    leftovers=(Leftover(POD, _is_placeholder),),
    pod_difference=_difference,
)
