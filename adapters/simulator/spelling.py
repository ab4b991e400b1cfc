"""Spots misspelt fields, which the decoders would skip in silence, by the Kubernetes client's own schema."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from kubernetes_asyncio import client

from moorage.core.errors import did_you_mean


def is_core_kind(name: str) -> bool:
    return any("kind" in _fields(f"{prefix}{name}") for prefix in ("V1", "CoreV1"))


def unknown_fields(content: dict[str, Any]) -> Iterator[str]:
    """Describe each field that the core kind of this manifest does not have."""
    if content["apiVersion"] == "v1":
        yield from _unknown(content, f"V1{content['kind']}", "")


def _unknown(value: Any, type_name: str, path: str) -> Iterator[str]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _unknown(item, type_name, f"{path}[{index}]")
    elif isinstance(value, dict) and (fields := _fields(type_name)):
        for key, item in value.items():
            field = f"{path}.{key}".lstrip(".")
            if key in fields:
                yield from _unknown(item, fields[key], field)
            else:
                yield f"{field}: unknown field, ignored{did_you_mean(key, fields)}"


@cache
def _fields(type_name: str) -> dict[str, str]:
    model = getattr(client, re.sub(r"^list\[(.*)\]$", r"\1", type_name, flags=re.IGNORECASE), None)
    if not hasattr(model, "attribute_map"):
        return {}
    return {field: model.openapi_types[attribute] for attribute, field in model.attribute_map.items()}  # type: ignore[union-attr]
