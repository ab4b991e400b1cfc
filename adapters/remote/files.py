"""Profiles, templates and queues that are in files, and not in a cluster."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moorage.adapters.manifests import read_manifests
from moorage.core.errors import MoorageError
from moorage.core.model.selectors import Selector
from moorage.core.paths import get_path


class Files:
    """The objects of YAML or JSON files and folders. One that names no namespace is in every namespace."""

    def __init__(self, *paths: Path | str, namespace: str = "default") -> None:
        self.namespace = namespace
        self._objects = list(read_manifests(map(Path, paths), lambda skipped: None))
        for each in self._objects:
            if not isinstance(get_path(each.content, ("metadata", "name")), str):
                raise MoorageError(f"{each.origin}: metadata.name: required, as text")

    def get(self, api_version: str, kind: str, name: str, namespace: str = "") -> dict[str, Any] | None:
        """Of several, the last counts, as it would after `kubectl apply`."""
        found = [each for each in self.list(api_version, kind, namespace) if each["metadata"]["name"] == name]
        return found[-1] if found else None

    def list(self, api_version: str, kind: str, namespace: str = "", labels: str = "") -> Iterator[dict[str, Any]]:
        selector = Selector.parse(labels)
        for content in (each.content for each in self._objects):
            metadata = content["metadata"]
            in_reach = namespace in ("", metadata.get("namespace") or namespace)
            if (content["apiVersion"], content["kind"]) == (api_version, kind) and in_reach:
                own = metadata.get("labels")
                if selector.matches({key: str(value) for key, value in own.items()} if isinstance(own, dict) else {}):
                    yield content
