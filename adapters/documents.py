"""Reads YAML and JSON as plain data, the way kubectl would."""

import json
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from moorage.core.decode.nesting import DEEPEST, MOST_EXPANSION, check_yaml
from moorage.core.errors import MoorageError

MOST_BYTES = 256 * 2**20


class _Loader(yaml.CSafeLoader):
    """A safe YAML loader that refuses duplicate keys, and reads every key as text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        # PyYAML keeps the last of two equal keys, so a forgotten `---` would silently lose an object.
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != "tag:yaml.org,2002:merge":
                if key.value in seen:
                    hint = "; is a `---` missing between two objects?" if key.value in ("apiVersion", "kind") else ""
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value} is given twice{hint}", problem_mark=key.start_mark
                    )
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


# JSON has no such types, so to Kubernetes they are text.
for _tag in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise MoorageError(f"{path}: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise MoorageError(f"{path}: larger than the limit of {MOST_BYTES // 2**20} MiB")
    return data


def read_file(path: Path, *, keep_nulls: bool = False) -> list[Any]:
    """Return the documents of a YAML or JSON file, as `parse` does."""
    return parse(read_bytes(path), str(path), is_json=path.suffix.lower() == ".json", keep_nulls=keep_nulls)


def parse(data: bytes, source: str, *, is_json: bool = False, keep_nulls: bool = False) -> list[Any]:
    """Return the documents, with None for an empty one. Keys whose value is null are left out, unless kept."""
    if len(data) > MOST_BYTES:
        raise MoorageError(f"{source}: larger than the limit of {MOST_BYTES // 2**20} MiB")
    documents: list[Any] = []
    budget = iter(range(len(data) + MOST_EXPANSION))
    try:
        if not is_json:
            _check_limits(data, source)
        for document in [json.loads(data)] if is_json else yaml.load_all(data, _Loader):
            plain = _expand(document, budget, DEEPEST + 1, keep_nulls=keep_nulls)
            documents.append(plain)
    except yaml.MarkedYAMLError as error:
        raise MoorageError(f"{source}, document {len(documents) + 1}{_describe_error(error, data)}") from None
    except (yaml.reader.ReaderError, UnicodeDecodeError) as error:
        raise MoorageError(f"{source}: not UTF-8 or UTF-16 text: {error.reason}") from None
    except (ValueError, RecursionError) as error:
        raise MoorageError(f"{source}, document {len(documents) + 1}: {error}") from None
    return documents


def _check_limits(data: bytes, source: str) -> None:
    """Refuse YAML that is nested too deep or expands too far, before it is loaded."""
    number = 0

    def events() -> Iterator[yaml.Event]:
        nonlocal number
        for event in yaml.parse(data, yaml.CSafeLoader):
            number += isinstance(event, yaml.DocumentStartEvent)
            yield event

    try:
        # Loading it will meet the same fault, and say where.
        with suppress(yaml.YAMLError):
            check_yaml(events())
    except ValueError as error:
        raise MoorageError(f"{source}, document {number}: {error}") from None


def _describe_error(error: yaml.MarkedYAMLError, data: bytes) -> str:
    """Return the end of an error message: the line number, the problem, and the line itself."""
    problem = ", ".join(filter(None, (error.context, error.problem)))
    if error.problem_mark is None:
        return f": {problem}"
    number = error.problem_mark.line
    line = b"".join(data.splitlines()[number : number + 1]).decode(errors="replace")
    # The quoted line shows what the eye misses: a tab, or a no-break space.
    return f", line {number + 1}: {problem}" + (f", in {line[:80]!r}" if line.strip() and "\0" not in line else "")


def _expand(value: Any, budget: Iterator[int], depth: int, *, keep_nulls: bool) -> Any:
    """Copy a value with its aliases expanded, within limits of depth and size. Each value uses one of `budget`."""
    if next(budget, None) is None:
        raise ValueError(f"its aliases expand to more than {MOST_EXPANSION:,} values")
    if depth == 0:
        raise ValueError(f"it is nested more than {DEEPEST} deep")
    if isinstance(value, dict):
        kept = ((key, item) for key, item in value.items() if keep_nulls or item is not None)
        return {key: _expand(item, budget, depth - 1, keep_nulls=keep_nulls) for key, item in kept}
    if isinstance(value, list):
        return [_expand(item, budget, depth - 1, keep_nulls=keep_nulls) for item in value]
    return value
