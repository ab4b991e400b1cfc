"""A Kubernetes object as plain data, before it is decoded, with where it came from."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from moorage.core.errors import FieldError, MoorageError
from moorage.core.paths import get_path

if TYPE_CHECKING:
    # `moorage submit` reads manifests, and must not wait for the policy to import NumPy.
    from moorage.core.policy import Policy


@dataclass(frozen=True)
class Manifest:
    """One object's content. `origin` names its file and document, for error messages."""

    origin: str
    content: dict[str, Any]

    @property
    def kind_id(self) -> str:
        group = self.content["apiVersion"].rpartition("/")[0]
        return f"{self.content['kind']}.{group}" if group else str(self.content["kind"])

    def watched_as(self, policy: "Policy") -> str:
        """Return the `Kind.id` that it has under this policy."""
        namespace, name = (str(get_path(self.content, ("metadata", field)) or "") for field in ("namespace", "name"))
        return policy.kind_of(self.content["apiVersion"], self.content["kind"], namespace, name)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Prefix any `FieldError` raised meanwhile with this manifest's origin."""
        try:
            yield
        except FieldError as error:
            raise MoorageError(f"{self.origin}: {error}") from None


def manifests_of(documents: Iterable[Any], source: str) -> Iterator[Manifest]:
    """Yield the objects in parsed YAML or JSON documents, with lists unpacked."""
    for number, document in enumerate(documents, start=1):
        if document is not None:
            yield from _unpack(document, f"{source}, document {number}", {})


def _unpack(document: Any, origin: str, implied: dict[str, str]) -> Iterator[Manifest]:
    if isinstance(document, list):
        document = {"apiVersion": "v1", "kind": "List", "items": document}
    if not isinstance(document, dict):
        raise MoorageError(f"{origin}: expected a Kubernetes object, not {str(document)[:40]!r}")
    content = implied | document
    for field in ("kind", "apiVersion"):
        if not isinstance(content.get(field), str):
            raise MoorageError(f"{origin}: {field}: required, as text")
    kind = content["kind"]
    if not (kind == "List" or (kind.endswith("List") and "items" in content)):
        yield Manifest(origin, content)
        return
    if not isinstance(items := content.get("items", []), list):
        raise MoorageError(f"{origin}: items: expected a list")
    # The API server leaves both fields out of the items of a PodList and its like.
    implied = {} if kind == "List" else {"apiVersion": content["apiVersion"], "kind": kind.removesuffix("List")}
    for index, item in enumerate(items):
        yield from _unpack(item, f"{origin}, items[{index}]", implied)
