"""Reads, writes and formats the field at a `Path` in a manifest."""

from typing import Any

from moorage.core.model.meta import Path


def get_path(manifest: Any, path: Path) -> Any:
    """Return the value at the path, or None where that leads nowhere."""
    for step in path:
        if isinstance(manifest, dict):
            manifest = manifest.get(step)
        elif isinstance(manifest, list) and isinstance(step, int) and step < len(manifest):
            manifest = manifest[step]
        else:
            return None
    return manifest


def set_path(manifest: Any, path: Path, value: Any) -> None:
    """Set the value, making the mappings on the way. None removes it."""
    if value is None:
        if isinstance(parent := get_path(manifest, path[:-1]), dict):
            parent.pop(path[-1], None)
        return
    for step in path[:-1]:
        if isinstance(step, str) and manifest.get(step) is None:
            manifest[step] = {}
        manifest = manifest[step]
    manifest[path[-1]] = value


def format_path(path: Path) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")
