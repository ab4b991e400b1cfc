"""Gives a setting its value by its path, so that a trial cannot set another than it names."""

import copy

UNSET = object()


def with_setting(document, path, value):
    """`[]` leads into the first mapping of a list that the document already has."""
    document = inner = copy.deepcopy(document)
    if value is not UNSET:
        *steps, last = path.replace("[]", "").split(".")
        for step in steps:
            inner = inner.setdefault(step, {})
            while isinstance(inner, list):
                inner = inner[0]
        inner[last] = value
    return document
