"""The simulated disruption controller, which keeps each PodDisruptionBudget's status in step with its pods."""

import math
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import msgspec

from moorage.core.config import convert
from moorage.core.decode.constraints import LabelSelector
from moorage.core.errors import FieldError
from moorage.core.events import AnyObject
from moorage.core.model.pod import Pod

KIND = "PodDisruptionBudget.policy"

_Count = Annotated[int, msgspec.Meta(ge=0)] | Annotated[str, msgspec.Meta(pattern=r"^(100|[0-9]{1,2})%$")]


class _Spec(msgspec.Struct, rename="camel"):
    """A PodDisruptionBudget's spec."""

    selector: LabelSelector | None = None
    min_available: _Count | None = None
    max_unavailable: _Count | None = None


class Budget:
    """Counts one budget's pods. An evicted pod stays expected, as it does while its owner's replicas are unchanged."""

    def __init__(self, content: dict[str, Any], decode: Callable[[dict[str, Any]], AnyObject]) -> None:
        self._content = content
        self._decode = decode
        self._spec: _Spec = convert(content.get("spec", {}), _Spec, "spec")
        if self._spec.min_available is not None and self._spec.max_unavailable is not None:
            raise FieldError("spec", "minAvailable and maxUnavailable cannot both be set")
        self._selector = self._spec.selector.selector() if self._spec.selector else None
        self._expected: set[str] = set()
        self._healthy: set[str] = set()
        self._allowed: int | None = None

    def see(self, pod: Pod) -> None:
        in_namespace = pod.namespace == self._content["metadata"]["namespace"]
        if not (self._selector and in_namespace and self._selector.matches(pod.labels)):
            return
        self._expected.discard(pod.key)
        self._healthy.discard(pod.key)
        if not pod.finished:
            self._expected.add(pod.key)
            if pod.node and not pod.terminating:
                self._healthy.add(pod.key)

    def updates(self) -> Iterator[AnyObject]:
        """Yield the budget with its status, if that is new."""
        if (allowed := max(len(self._healthy) - self._desired(), 0)) != self._allowed:
            self._allowed = allowed
            generation = self._content["metadata"].get("generation", 0)
            status = {"disruptionsAllowed": allowed, "observedGeneration": generation}
            yield self._decode({**self._content, "status": status})

    def _desired(self) -> int:
        """Return how many pods must stay healthy."""
        if self._spec.max_unavailable is not None:
            return len(self._expected) - self._count(self._spec.max_unavailable)
        return len(self._expected) if self._spec.min_available is None else self._count(self._spec.min_available)

    def _count(self, given: int | str) -> int:
        return given if isinstance(given, int) else math.ceil(int(given[:-1]) * len(self._expected) / 100)
