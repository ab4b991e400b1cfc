"""Foresees what the API server will add to a job's pods: default requests, overhead, tolerations and node selectors."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from moorage.core.api import (
    INVALID_WORKLOAD,
    About,
    Cause,
    Field,
    FieldError,
    Kind,
    Lookup,
    NodeTerm,
    Object,
    Placement,
    Resources,
    Role,
    Selector,
    Terms,
    Toleration,
    Translator,
    hookimpl,
    requests_of_spec,
)

_GANG = "moorage.dev/gang"
_LIMIT_RANGE: Kind[None] = Kind("v1", "LimitRange", "limitranges", optional=True)
_RUNTIME_CLASS: Kind[None] = Kind("node.k8s.io/v1", "RuntimeClass", "runtimeclasses", namespaced=False, optional=True)


@hookimpl
def moorage_about() -> About:
    # After every translator that could say that a job needs admission.
    return About(rank=900)


@hookimpl
def moorage_kinds() -> list[Kind[Any]]:
    return [_LIMIT_RANGE, _RUNTIME_CLASS]


@hookimpl
def moorage_fields() -> list[Field]:
    of_runtimes = ("overhead.podFixed", "scheduling.nodeSelector", "scheduling.tolerations")
    return [Field(_LIMIT_RANGE, "spec.limits"), *(Field(_RUNTIME_CLASS, path) for path in of_runtimes)]


@hookimpl
def moorage_translators() -> list[Translator]:
    return [Translator(_translate)]


def _translate(job: Object[Any], terms: Terms, lookup: Lookup) -> Terms:
    assert job.job is not None
    roles = [role for role in job.job.roles if role.sizing]
    # Any other job never has expected pods.
    is_gang = job.job.is_gang or terms.minimum or any(_GANG in role.template.labels for role in roles)
    if not (roles and (terms.queue or is_gang)):
        return terms
    defaults: dict[str, Any] = {}
    for limit_range in (each for each in lookup.all(_LIMIT_RANGE) if each.namespace == job.namespace):
        for limit in (each for each in limit_range.extra.get("spec.limits", ()) if each.get("type") == "Container"):
            defaults = {
                **limit.get("max", {}),
                **limit.get("default", {}),
                **limit.get("defaultRequest", {}),
                **defaults,
            }
    try:
        sizes = {role.name: size for role in roles if (size := _size(role, defaults, lookup)) != role.template.requests}
    except FieldError as error:
        cause = Cause(INVALID_WORKLOAD, f"with its namespace's defaults, job {job.name} cannot be sized: {error}")
        return replace(terms, obstacle=terms.obstacle or cause)
    placements = dict(terms.placements)
    for role in roles:
        if any(added := _placement(role, sizes.get(role.name, role.template.requests), lookup)):
            placements[role.name] = placements.get(role.name, Placement()).plus(added)
    return replace(terms, sizes=sizes, placements=placements)


def _placement(role: Role, requests: Resources, lookup: Lookup) -> Placement:
    """Return what the admission plugins ExtendedResourceToleration and RuntimeClass add to the role's pods."""
    extended = (name for name in sorted(requests) if "/" in name and "kubernetes.io/" not in name)
    tolerations = tuple(Toleration(name, "Exists", effect="NoSchedule") for name in extended)
    if (runtime := _runtime_class(role, lookup)) is None:
        return Placement(tolerations)
    with suppress(msgspec.ValidationError):
        tolerations += msgspec.convert(runtime.extra.get("scheduling.tolerations", ()), tuple[Toleration, ...])
    selector = Selector.of(runtime.extra.get("scheduling.nodeSelector", {}))
    return Placement(tolerations, ((NodeTerm(selector.requirements),),) if selector.requirements else ())


def _runtime_class(role: Role, lookup: Lookup) -> Object[None] | None:
    return lookup.get(_RUNTIME_CLASS, name) if (name := role.sizing.get("runtimeClassName")) else None


def _size(role: Role, defaults: dict[str, Any], lookup: Lookup) -> Resources:
    runtime = _runtime_class(role, lookup)
    if not (defaults or runtime):
        return role.template.requests
    spec = {**role.sizing, "overhead": runtime.extra.get("overhead.podFixed", {}) if runtime else {}}
    for field in ("containers", "initContainers"):
        spec[field] = [_defaulted(container, defaults) for container in role.sizing.get(field, ())]
    return requests_of_spec(spec)


def _defaulted(container: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A container's own limit stands in for its request before any default does."""
    own = container.get("resources") or {}
    return {**container, "resources": {"requests": {**defaults, **own.get("limits", {}), **own.get("requests", {})}}}
