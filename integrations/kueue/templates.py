"""A job's pod templates, as other objects can hold them."""

from typing import Any

from moorage.core.api import Manifest

_CONTAINERS = ("initContainers", "containers")


def bare_template(template: Manifest) -> dict[str, Any]:
    """Return a template, or a pod, with only its labels, annotations and spec, and each env name once.

    A Job may repeat a name, and the last value counts. Kueue's Workload CRD refuses that.
    """
    metadata, spec = template.get("metadata") or {}, template["spec"]
    keys = {field: metadata[field] for field in ("labels", "annotations") if metadata.get(field)}
    containers = {field: [_with_unique_env(each) for each in spec[field]] for field in _CONTAINERS if spec.get(field)}
    return {"metadata": keys, "spec": {**spec, **containers}}


def _with_unique_env(container: Manifest) -> Manifest:
    if not isinstance(env := container.get("env"), list) or not all(isinstance(each, dict) for each in env):
        return container
    return {**container, "env": list({str(each.get("name")): each for each in env}.values())}
