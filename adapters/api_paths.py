"""The URL paths of the Kubernetes API, for both the controller's client and the blocking one."""

from typing import TYPE_CHECKING, Any
from urllib.parse import quote

if TYPE_CHECKING:
    from moorage.core.model.objects import Kind


def api_path(api_version: str, plural: str, namespace: str = "", name: str = "") -> str:
    """Return the path of a collection or, given a name, of one object in it."""
    segments = filter(None, (namespace and "namespaces", namespace, plural, name))
    root = f"/{'apis' if '/' in api_version else 'api'}/{quote(api_version)}/"
    return root + "/".join(quote(segment, safe="", errors="replace") for segment in segments)


def kind_path(kind: "Kind[Any]", namespace: str = "", *, name: str = "", api_version: str = "") -> str:
    """`api_path` for a `Kind`, by default in its preferred version."""
    return api_path(api_version or kind.api_version, kind.plural, namespace, name)
