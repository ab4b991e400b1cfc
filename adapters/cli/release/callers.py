"""Stops the API server from calling webhooks, and an API, that nobody serves."""

from functools import partial
from typing import Any

import msgspec

from moorage.adapters.api_paths import kind_path
from moorage.adapters.remote.connection import Connection
from moorage.adapters.tls.ca_bundle import CRD, CaBundleTarget, TargetObject
from moorage.core.errors import MoorageError
from moorage.core.fold.jobs.mutations import Changed
from moorage.core.model.meta import Meta
from moorage.core.policy import Policy
from moorage.core.release.steps import Step


def for_caller(connection: Connection, caller: CaBundleTarget, policy: Policy) -> Step | None:
    found = connection.find(kind_path(caller.kind, name=caller.name))
    if found is None or not _calls_us(caller, found):
        return None
    target = Meta(name=caller.name, uid=found["metadata"]["uid"])
    if caller.kind is not CRD:
        return Step(caller.kind, target, "delete")
    watched = policy.kinds[f"{found['spec']['names']['kind']}.{found['spec']['group']}"].api_version.partition("/")[2]
    if older := sorted(set(found["status"]["storedVersions"]) - {watched}):
        raise MoorageError(
            f"objects may be stored as {older[0]}, and would lose fields without a conversion; "
            "point spec.conversion at another webhook"
        )
    return Step(caller.kind, target, f"stop converting, and serve {watched} alone", partial(_stop_converting, caller))


def _calls_us(caller: CaBundleTarget, manifest: dict[str, Any]) -> bool:
    return any(caller.client_configs(msgspec.convert(manifest, TargetObject)))


def _stop_converting(caller: CaBundleTarget, crd: dict[str, Any]) -> Changed | None:
    """Without a webhook the API server would only relabel an older version, and its renamed fields would be lost."""
    if not _calls_us(caller, crd):
        return None
    crd["spec"]["conversion"] = {"strategy": "None"}
    for version in crd["spec"]["versions"]:
        version["served"] = version["storage"]
    return Changed.OBJECT
