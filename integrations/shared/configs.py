"""Reads the YAML in a ConfigMap as the Go programs that it was written for do: a value's type is its field's."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
import re2
import yaml

from moorage.core.api import DEEPEST, FieldError, check_yaml

T = TypeVar("T")

_MOST_VALUES = 1_000_000


def load(text: str, schema: type[T]) -> T:
    """Read YAML into a schema, or raise ValueError with the path of the bad field."""
    try:
        check_yaml(yaml.parse(text, yaml.CSafeLoader), _MOST_VALUES)
        document = _plain(yaml.compose(text, yaml.CSafeLoader), iter(range(_MOST_VALUES)), DEEPEST + 1)
        return msgspec.convert(document or {}, schema, strict=False)
    except yaml.MarkedYAMLError as error:
        # The parser puts the end of the text on a line of its own.
        line = f"line {min(error.problem_mark.line + 1, len(text.splitlines()))}: " if error.problem_mark else ""
        raise ValueError(f"{line}{error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"it is not YAML: {error}") from None
    except msgspec.ValidationError as error:
        raise ValueError(str(FieldError.of(error, schema))) from None


def _plain(node: yaml.Node | None, budget: Iterator[int], depth: int) -> Any:
    """Turn a YAML node into plain data. Every scalar stays text, and what is null is left out."""
    if next(budget, None) is None or not depth:
        raise ValueError(f"it has more than {_MOST_VALUES:,} values, or is nested more than {DEEPEST} deep")
    if isinstance(node, yaml.SequenceNode):
        return [item for each in node.value if (item := _plain(each, budget, depth - 1)) is not None]
    if isinstance(node, yaml.MappingNode):
        return _mapping(node, budget, depth)
    return None if node is None or node.tag.endswith(":null") else node.value


def _mapping(node: yaml.MappingNode, budget: Iterator[int], depth: int) -> dict[str, Any]:
    merged, own = dict[str, Any](), dict[str, Any]()
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode) or key.value in own:
            raise ValueError(f"line {key.start_mark.line + 1}: a key must be text, and be given once")
        item = _plain(value, budget, depth - 1)
        if key.tag.endswith(":merge"):
            for each in item if isinstance(item, list) else [item]:
                for name, inherited in each.items() if isinstance(each, dict) else ():
                    merged.setdefault(name, inherited)
        else:
            own[key.value] = item
    return {key: item for key, item in (merged | own).items() if item is not None}


@lru_cache(maxsize=1024)
def go_pattern(text: str) -> Callable[[str], object]:
    """Return a search by a regular expression in Go's syntax, or raise ValueError."""
    options = re2.Options()
    options.log_errors = False
    try:
        search: Callable[[str], object] = re2.compile(text, options).search
    except re2.error as error:
        raise ValueError(f"it is no regular expression: {error.args[0].decode(errors='replace')}") from None
    return search
