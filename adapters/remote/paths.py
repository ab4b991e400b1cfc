"""API paths for objects that are known only by the text of their apiVersion, kind and name, which a user may have
typed.
"""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from moorage.adapters.api_paths import api_path
from moorage.adapters.remote.errors import RemoteError

Manifest = dict[str, Any]


def collection_path(api_version: str, kind: str, namespace: str = "") -> str:
    namespace = namespace and _checked("namespace", namespace)
    return api_path(api_version, _checked("kind", _plural(kind.lower())), namespace)


def object_path(api_version: str, kind: str, name: str, namespace: str = "") -> str:
    namespace = namespace and _checked("namespace", namespace)
    return api_path(api_version, _checked("kind", _plural(kind.lower())), namespace, _checked(kind, name))


def path_of(manifest: Mapping[str, Any]) -> str:
    metadata = manifest["metadata"]
    return object_path(manifest["apiVersion"], manifest["kind"], metadata["name"], metadata.get("namespace", ""))


def title_of(manifest: Mapping[str, Any]) -> str:
    """Name an object in a message, as in `Job default/train`."""
    metadata = manifest["metadata"]
    return f"{manifest['kind']} {'/'.join(filter(None, (metadata.get('namespace'), metadata['name'])))}"


def name_selector(name: str) -> str:
    """Return the field selector for one name."""
    escaped = name.replace("\\", "\\\\").replace(",", "\\,").replace("=", "\\=")
    return f"metadata.name={escaped}"


def _checked(what: str, name: str) -> str:
    """Return the name, unless it would change the meaning of the path."""
    # Quoting is not enough: the server unquotes a path before it splits it.
    if name in ("", ".", "..") or "/" in name or "%" in name:
        raise RemoteError(f"no {what} can be named {name!r}", HTTPStatus.NOT_FOUND)
    return name


def _plural(kind: str) -> str:
    """Guess the resource's name as Kubernetes' own tools do, which saves a discovery request."""
    if kind.endswith("y") and not kind.endswith(("ay", "ey")):
        return f"{kind[:-1]}ies"
    if kind == "endpoints":
        return kind
    return f"{kind}es" if kind.endswith("s") else f"{kind}s"
