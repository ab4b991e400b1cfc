"""The public client: it looks objects up, and submits them."""

from collections.abc import Iterator, Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from moorage.adapters.kubeconfig.files import find_access
from moorage.adapters.remote.errors import RemoteError
from moorage.adapters.remote.paths import Manifest, collection_path, object_path
from moorage.adapters.remote.submission import Submission

if TYPE_CHECKING:
    from moorage.adapters.remote.connection import Connection


class Cluster:
    """A Kubernetes cluster, found as kubectl finds it. Every failure is a RemoteError.

    Calls block and use no event loop, so they work in a notebook too.
    """

    def __init__(self, kubeconfig: Path | str | None = None, context: str | None = None) -> None:
        # Those who only read files need no HTTP library.
        from moorage.adapters.remote.connection import Connection

        access = find_access(kubeconfig, context)
        self._connection = Connection(access)
        # The context's, or else `default`.
        self.namespace = access.namespace
        # What the server has warned of so far, each once.
        self.warnings = self._connection.warnings

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._connection.close()

    def submit(
        self, root: Mapping[str, Any], children: Sequence[Mapping[str, Any]] = (), *, dry_run: bool = False
    ) -> tuple[Manifest, list[Manifest]]:
        """Create the root and then its children, which it owns, and return them as the server has them.

        If that fails or is interrupted, what was made is deleted, and the error names anything that could not be.
        """
        return Submission(self._connection, self.namespace, dry_run=dry_run).run(root, children)

    def get(self, api_version: str, kind: str, name: str, namespace: str = "") -> Manifest | None:
        """Return None if there is no such object, or no such kind. Only a cluster-wide kind needs no namespace."""
        try:
            path = object_path(api_version, kind, name, namespace)
        except RemoteError:
            return None
        return self._connection.find(path)

    def list(
        self, api_version: str, kind: str, namespace: str = "", labels: str = "", fields: str = ""
    ) -> Iterator[Manifest]:
        """Yield the objects that match the selectors, from all namespaces if none is given."""
        path = collection_path(api_version, kind, namespace)
        try:
            for page in self._connection.pages(path, {"labelSelector": labels, "fieldSelector": fields}):
                yield from page["items"]
        except RemoteError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise


def connection_of(cluster: Cluster) -> "Connection":
    """For Moorage's own commands."""
    return cluster._connection
