"""`Cluster`, the public client. It looks objects up, and creates a root object and its children, all or none."""

import random
import signal
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from moorage.adapters.kubeconfig.files import find_access
from moorage.adapters.remote.errors import RemoteError, UnsentError
from moorage.adapters.remote.last_id import record_last_id
from moorage.adapters.remote.paths import Manifest, collection_path, object_path, path_of, title_of
from moorage.core.insight.questions import PREFIX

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
        # What the server has warned of so far, each once, and any failure to record an id.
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
        A Slurm job's id is recorded, so that it does not come again.
        """
        created = Submission(self._connection, self.namespace, dry_run=dry_run).run(root, children)
        if not dry_run:
            record_last_id(self._connection, created[0])
        return created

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

    def ask(self, resource: str, query: Mapping[str, str]) -> Iterator[Manifest]:
        """Yield the rows of a list of Moorage's query API, such as `nodes`, which needs no right to read Nodes."""
        page: Manifest = {}
        while not page or page.get("continue"):
            try:
                page = self._connection.request(
                    "GET", f"{PREFIX}/{resource}", {**query, "continue": page.get("continue", "")}
                )
            except RemoteError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
                raise RemoteError(f"the cluster does not serve {PREFIX}, as the chart's api.enabled does") from None
            if "items" not in page:
                raise RemoteError("Moorage is still reading its log")
            yield from page["items"]


def connection_of(cluster: Cluster) -> "Connection":
    """Return the connection under a `Cluster`. It is for Moorage's own commands, and not public."""
    return cluster._connection


# An annotation that tells our object from another of the same name, if the reply with its uid was lost.
MARK = "moorage.dev/submission"

# The server's own rules for generateName.
_SUFFIX_LETTERS, _LONGEST_PREFIX = "bcdfghjklmnpqrstvwxz2456789", 58
_PAUSES_SECONDS = (0, 0.2, 0.5, 1)


def delete(connection: "Connection", manifest: Mapping[str, Any], cascade: str = "Background", **more: Any) -> bool:
    """Delete this very object, and no later one of its name. Return whether it was there."""
    options = {"propagationPolicy": cascade, "preconditions": {"uid": manifest["metadata"]["uid"]}, **more}
    try:
        connection.request("DELETE", path_of(manifest), body=options)
    except RemoteError as error:
        if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
            return False
        raise
    return True


class Submission:
    """One attempt to create a root object and its children, which deletes what it made if it fails.

    `_made` lists what exists or may exist. Those with no uid got no reply.
    """

    def __init__(self, connection: "Connection", namespace: str, *, dry_run: bool) -> None:
        self._connection = connection
        self._namespace = namespace
        self._dry_run = dry_run
        self._mark = uuid.uuid4().hex
        self._made: list[Manifest] = []

    def run(self, root: Mapping[str, Any], children: Sequence[Mapping[str, Any]]) -> tuple[Manifest, list[Manifest]]:
        with _signals_deferred() as signals:
            try:
                for manifest in (root, *children):
                    self._create(manifest)
                    if signals:
                        raise RemoteError("the submission was interrupted")
            except BaseException as error:
                if left := self._roll_back():
                    # Do not raise the signal again, since exiting on it would hide this error.
                    signals.clear()
                    cause = str(error) or "the submission was interrupted"
                    raise RemoteError(f"{cause}; this may be left, and is yours to delete: {', '.join(left)}") from None
                raise
        return self._made[0], self._made[1:]

    def _create(self, given: Mapping[str, Any]) -> None:
        manifest = {**given, "metadata": self._metadata(given.get("metadata") or {})}
        path = collection_path(manifest["apiVersion"], manifest["kind"], self._namespace_of(manifest["metadata"]))
        self._made.append(manifest)
        try:
            self._made[-1] = self._connection.request("POST", path, {"dryRun": "All" * self._dry_run}, manifest)
        except RemoteError as error:
            if isinstance(error, UnsentError) or 0 < error.status < HTTPStatus.INTERNAL_SERVER_ERROR:
                self._made.pop()
            cause = str(error)
            if error.status == HTTPStatus.NOT_FOUND and not cause.startswith("namespaces"):
                cause = f"the cluster has no kind {manifest['kind']} in {manifest['apiVersion']}"
            message = f"cannot create {title_of(manifest)}: {cause}"
            raise RemoteError(message, error.status) from None

    def _namespace_of(self, metadata: Mapping[str, Any]) -> str:
        default = self._made[0]["metadata"]["namespace"] if self._made else self._namespace
        return str(metadata.get("namespace") or default)

    def _metadata(self, given: Mapping[str, Any]) -> Manifest:
        """Fill in the namespace, the name and `MARK`, and make the root the owner of a child."""
        metadata = {key: value for key, value in given.items() if key != "uid"}
        metadata["namespace"] = self._namespace_of(given)
        metadata["annotations"] = {**(given.get("annotations") or {}), MARK: self._mark}
        if not given.get("name"):
            # A name that the server chose would be lost with its reply.
            prefix = given.get("generateName", "")[:_LONGEST_PREFIX]
            metadata["name"] = prefix + "".join(random.SystemRandom().choices(_SUFFIX_LETTERS, k=5))
        if self._made:
            root = self._made[0]
            owner = {key: root[key] for key in ("apiVersion", "kind")}
            owner |= {key: root["metadata"][key] for key in ("name", "uid")}
            metadata["ownerReferences"] = [*(given.get("ownerReferences") or ()), owner]
        return metadata

    def _roll_back(self) -> list[str]:
        """Delete what was made, and name what is left. The root goes first, since it is what runs."""
        left = [] if self._dry_run else list(self._made)
        try:
            for pause in _PAUSES_SECONDS:
                if left:
                    time.sleep(pause)
                    left = [each for each in left if not self._delete_if_ours(each, last=pause == _PAUSES_SECONDS[-1])]
        except KeyboardInterrupt:
            pass
        return [title_of(each) for each in left]

    def _delete_if_ours(self, manifest: Manifest, *, last: bool) -> bool:
        """Delete one object if it is ours, and return whether it is surely gone."""
        try:
            if "uid" in manifest["metadata"]:
                delete(self._connection, manifest)
            elif (found := self._connection.find(path_of(manifest))) is None:
                # The request may still be on its way through admission.
                return last
            elif found["metadata"].get("annotations", {}).get(MARK) == self._mark:
                delete(self._connection, found)
        except RemoteError:
            return False
        return True


@contextmanager
def _signals_deferred() -> Iterator[list[int]]:
    """Hold back the first signal to stop until the end, so that no request is cut short. A second one interrupts."""
    received: list[int] = []

    def hold(number: int, _: object) -> None:
        received.append(number)
        if len(received) > 1:
            raise KeyboardInterrupt

    names = ("SIGINT", "SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    handled = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    handlers = {number: signal.signal(number, hold) for number in handled}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
