"""Reads Kueue's own Configuration file, in v1beta1 or v1beta2, as the plugin's settings.

What concerns only Kueue's process is dropped. Whatever else the settings lack is left in, so it is refused by name.
"""

from typing import Any

from moorage.core.api import FieldError, get_path, set_path
from moorage.integrations.kueue.feature_gates import is_acceptable
from moorage.integrations.kueue.keys import GROUP

CONFIG_GROUP = f"config.{GROUP}"
_OLD, _NEW = f"{CONFIG_GROUP}/v1beta1", f"{CONFIG_GROUP}/v1beta2"

_WITHOUT_BEARING = (
    "clientConnection",
    "controller",
    "health",
    "internalCertManagement",
    "leaderElection",
    "metrics.bindAddress",
    "metrics.enableClusterQueueResources",
    "multiKueue",
    "pprofBindAddress",
    "queueVisibility",
    "tls",
    "visibilityServer",
    "webhook",
)
# Each is refused if it is set, with this reason.
_NOT_HONOURED = {
    "objectRetentionPolicies.workloads.afterDeactivatedByKueue": "Moorage deletes nobody's job",
}


def settings_of(given: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that a Configuration stands for, with its defaults. Other settings stay as they are."""
    if "apiVersion" not in given:
        return given
    settings = _without_nulls(given)
    version, kind = settings.pop("apiVersion"), settings.pop("kind", None)
    if version not in (_OLD, _NEW) or kind != "Configuration":
        raise FieldError("apiVersion", f"only a Configuration of {_OLD} or {_NEW} can be read")
    for name in _WITHOUT_BEARING:
        _pop(settings, name)
    for name, reason in _NOT_HONOURED.items():
        if _pop(settings, name) is not None:
            raise FieldError(name, f"this setting is not honoured: {reason}")
    gates = _section(settings, "featureGates")
    for gate, value in gates.items():
        if not is_acceptable(gate, value):
            raise FieldError(f"featureGates.{gate}", "this setting is not honoured: only Kueue's default is")
    if version == _OLD:
        _upgrade(settings)
    _read_readiness(settings, disabled=gates.get("DisableWaitForPodsReady") is True)
    _read_local_queue_metrics(settings, gates.get("LocalQueueMetrics"))
    del settings["featureGates"]
    integrations = _section(settings, "integrations")
    integrations["frameworks"] = integrations.get("frameworks") or ["batch/job"]
    if settings.get("managedJobsNamespaceSelector") is None:
        spared = ["kube-system", settings.get("namespace") or "kueue-system"]
        rule = {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": spared}
        settings["managedJobsNamespaceSelector"] = {"matchExpressions": [rule]}
    return settings


def _without_nulls(given: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the sections. To Kueue a null is as good as absent, as when all below a key is commented out."""
    kept = {key: value for key, value in given.items() if value is not None}
    return {key: _without_nulls(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _read_local_queue_metrics(settings: dict[str, Any], gate: object) -> None:
    """Before it had this section, Kueue had only the gate."""
    section = _section(_section(settings, "metrics"), "localQueueMetrics")
    if gate is False or (gate is True and not section):
        section["enable"] = gate


def _pop(settings: dict[str, Any], dotted: str) -> Any:
    *above, last = dotted.split(".")
    section = get_path(settings, tuple(above)) if above else settings
    return section.pop(last, None) if isinstance(section, dict) else None


def _section(settings: dict[str, Any], name: str) -> dict[str, Any]:
    """Return a section, which is added if it is absent or null."""
    if settings.get(name) is None:
        settings[name] = {}
    if not isinstance(section := settings[name], dict):
        raise FieldError(name, "expected a mapping")
    return section


def _upgrade(settings: dict[str, Any]) -> None:
    """Convert from v1beta1, where a section counts only with `enable`."""
    for name in ("fairSharing", "waitForPodsReady"):
        if not _section(settings, name).pop("enable", False):
            del settings[name]
    if "waitForPodsReady" in settings:
        settings["waitForPodsReady"] = {"timeout": "5m", "blockAdmission": True} | settings["waitForPodsReady"]
    else:
        set_path(settings, ("waitForPodsReady", "timeout"), "never")


def _read_readiness(settings: dict[str, Any], *, disabled: bool) -> None:
    wait = _section(settings, "waitForPodsReady")
    if wait.get("recoveryTimeout") in ("0s", "0m", "0"):
        wait["recoveryTimeout"] = "never"
    if disabled:
        settings["waitForPodsReady"] = None
