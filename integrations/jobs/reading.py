"""Reads fields of job manifests, and names the field when one is wrong."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from moorage.core.api import Kind, Manifest, Outcome, Path, RoleSpec, format_path, get_path

T = TypeVar("T")

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Mappings = list[dict[str, Any]]


def kind(api_version: str, name: str, *other_versions: str) -> Kind[None]:
    return Kind(api_version, name, f"{name.lower()}s", optional=True, other_versions=other_versions)


def field(job: Manifest, path: Path, schema: Any, default: T) -> T:
    try:
        value: T = default if (found := get_path(job, path)) is None else msgspec.convert(found, schema)
    except msgspec.ValidationError as error:
        problem = str(error)
        raise ValueError(f"{format_path(path)}: {problem[:1].lower()}{problem[1:]}") from None
    return value


def count(job: Manifest, path: Path, default: T) -> int | T:
    return field(job, path, _Count, default)


def text(job: Manifest, path: Path) -> str:
    return field(job, path, str, "")


def items(job: Manifest, path: Path) -> Iterator[Path]:
    """Yield the path of each mapping in a list."""
    return ((*path, index) for index in range(len(field(job, path, _Mappings, ()))))


def role(job: Manifest, name: str, template: Path, **fields: Any) -> RoleSpec:
    if not field(job, (*template, "spec", "containers"), _Mappings, None):
        raise ValueError(f"{format_path(template)}.spec.containers: required")
    return RoleSpec(name=name, template=get_path(job, template), path=(*template, "spec"), **fields)


def conditions(job: Manifest) -> set[str]:
    """Name those that are true."""
    found = (get_path(job, each) for each in items(job, ("status", "conditions")))
    return {each.get("type") for each in found if each.get("status") == "True"}


def outcome(names: set[str], succeeded: str, failed: str = "Failed") -> Outcome:
    return "Succeeded" if succeeded in names else "Failed" if failed in names else ""


def child(parent: Manifest, api_version: str, name: str, spec: Any, keys: Mapping[str, Any] | None = None) -> Manifest:
    """Return the manifest of a job that has its parent's name, as that one's operator would make it."""
    metadata = {field: parent["metadata"][field] for field in ("name", "namespace")}
    metadata |= {field: keys[field] for field in ("labels", "annotations") if keys and keys.get(field)}
    return {"apiVersion": api_version, "kind": name, "metadata": metadata, "spec": spec}
