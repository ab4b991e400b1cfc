"""Finds the fields that an object sets and its schema lacks. msgspec would skip those in silence."""

from collections.abc import Collection, Iterator
from functools import cache
from itertools import islice
from typing import Any

import msgspec
from msgspec import inspect

from moorage.core.model.meta import Manifest

_ENVELOPE = ("apiVersion", "kind", "metadata", "status")
# Where a CRD keeps unknown fields, whoever writes the object chooses their number and their names.
_MOST_PATHS, _LONGEST_NAME = 8, 64


def unread_paths(manifest: Manifest, schema: Any, but: Collection[str]) -> tuple[str, ...]:
    """Return their paths, such as `spec.subGroups[].weight`. A field that is null or empty is not set."""
    content = {key: value for key, value in manifest.items() if key not in _ENVELOPE}
    paths = dict.fromkeys(path for path in _unread(content, _type_of(schema), "") if path not in but)
    return tuple(islice(paths, _MOST_PATHS))


@cache
def _type_of(schema: type[msgspec.Struct]) -> inspect.Type:
    return inspect.type_info(schema)


def _unread(value: Any, expected: Any, path: str) -> Iterator[str]:
    for each in getattr(expected, "types", (expected,)):
        if isinstance(value, list) and hasattr(each, "item_type"):
            for item in value:
                yield from _unread(item, each.item_type, f"{path}[]")
        elif isinstance(value, dict) and isinstance(each, inspect.StructType) and each.fields:
            # A struct with no fields stands for something that counts only as a whole.
            fields = {field.encode_name: field.type for field in each.fields}
            for key, item in value.items():
                below = f"{path}.{key[:_LONGEST_NAME]}".lstrip(".")
                if key in fields:
                    yield from _unread(item, fields[key], below)
                elif item not in (None, "", [], {}):
                    yield below
