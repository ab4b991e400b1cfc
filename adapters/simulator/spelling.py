"""Spots misspelt fields, which the decoders would skip in silence, by the Kubernetes client's own schema."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from kubernetes_asyncio import client
from msgspec import inspect

from moorage.core.errors import did_you_mean

_ENVELOPE = {"apiVersion", "kind", "metadata", "status"}


def is_core_kind(name: str) -> bool:
    return any("kind" in _fields(f"{prefix}{name}") for prefix in ("V1", "CoreV1"))


def unknown_fields(content: dict[str, Any]) -> Iterator[str]:
    """Describe each field that the core kind of this manifest does not have."""
    if content["apiVersion"] == "v1":
        yield from _unknown(content, f"V1{content['kind']}", "")


def unread_fields(content: dict[str, Any], schema: Any) -> Iterator[str]:
    """The same for one of our own kinds, all of whose fields its schema reads."""
    yield from _unread({key: content[key] for key in content.keys() - _ENVELOPE}, inspect.type_info(schema), "")


def _unread(value: Any, expected: Any, path: str) -> Iterator[str]:
    expected = next((each for each in getattr(expected, "types", ()) if isinstance(each, inspect.StructType)), expected)
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _unread(item, getattr(expected, "item_type", None), f"{path}[{index}]")
    elif isinstance(value, dict):
        fields = {field.encode_name: field.type for field in getattr(expected, "fields", ())}
        for key, item in sorted(value.items()):
            field = f"{path}.{key}".lstrip(".")
            if fields and key not in fields:
                yield f"{field}: unknown field, ignored{did_you_mean(key, fields)}"
            else:
                yield from _unread(item, fields.get(key) or getattr(expected, "value_type", None), field)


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
