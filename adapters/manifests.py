"""Gathers manifests from files, folders and standard input, each with where it came from."""

import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from moorage.adapters.documents import MOST_BYTES, parse, read_file
from moorage.core.simulation.manifest import Manifest, manifests_of

Note = Callable[[str], None]

_SUFFIXES = (".yaml", ".yml", ".json")


def read_manifests(paths: Iterable[Path], note: Note) -> Iterator[Manifest]:
    for path in paths:
        if str(path) == "-":
            yield from manifests_of(parse(sys.stdin.buffer.read(MOST_BYTES + 1), "standard input"), "standard input")
        elif path.is_dir():
            yield from _read_folder(path, note)
        else:
            yield from manifests_of(read_file(path), str(path))


def _read_folder(folder: Path, note: Note) -> Iterator[Manifest]:
    for path in sorted(folder.rglob("*")):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if hidden or path.suffix.lower() not in _SUFFIXES or path.is_dir():
            continue
        documents = read_file(path)
        if all(isinstance(each, dict) and not {"apiVersion", "kind", "metadata"} & each.keys() for each in documents):
            note(f"{path}: skipped, as it holds no Kubernetes object")
        else:
            yield from manifests_of(documents, str(path))
