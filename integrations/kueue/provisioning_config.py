"""Reads the ProvisioningRequestConfig of an AdmissionCheck whose controller Moorage is."""

from collections.abc import Callable
from typing import Any

from moorage.core.api import Object
from moorage.integrations.kueue.keys import GROUP
from moorage.integrations.kueue.objects import (
    PROVISIONING_CONFIG,
    AdmissionCheckSpec,
    ProvisioningConfigSpec,
    RawObject,
    spec_of,
)

_CONTROLLER = f"{GROUP}/provisioning-request"


def is_provisioning(check: Object[RawObject] | None) -> bool:
    return bool(check and check.body and check.body.spec.get("controllerName") == _CONTROLLER)


def config_of(check: Object[RawObject], find: Callable[[str], Object[Any] | None]) -> ProvisioningConfigSpec:
    """Raise ValueError if the config is absent or cannot be read. `find` gets one by its name."""
    named, kind = spec_of(check, AdmissionCheckSpec).parameters, PROVISIONING_CONFIG.name
    if (named.api_group, named.kind) != (GROUP, kind):
        raise ValueError(f"spec.parameters must name a {kind} of the API group {GROUP}")
    if (found := find(named.name)) is None:
        raise ValueError(f"there is no {kind} {named.name}")
    try:
        return spec_of(found, ProvisioningConfigSpec)
    except ValueError as error:
        raise ValueError(f"{kind} {named.name}: {error}") from None
