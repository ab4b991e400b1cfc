"""Device selectors: the CEL expressions by which a claim or a device class says which devices will do.

Tenants write them, so nothing here raises, and each evaluation has a bound. A fault is a verdict with an error.
"""

from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

from moorage.core.cel.budget import MOST_STEPS, Budget, LimitError
from moorage.core.cel.device import DeviceFacts, VisiblePart
from moorage.core.cel.evaluation import Scope, evaluate
from moorage.core.cel.syntax import parse
from moorage.core.cel.values import CelError, type_name

__all__ = ["MOST_STEPS", "DeviceFacts", "DeviceSelector", "Verdict", "device_selector"]

_MOST_SELECTORS = 1024
_MOST_KINDS = 512
_LONGEST_ERROR = 160


class Verdict(NamedTuple):
    """What a selector says of a device. With an error, which is a message for users, it does not match.

    `steps` is the work of one evaluation. It is the same for a cached verdict, so that no decision depends on a cache.
    """

    matches: bool
    error: str
    steps: int


class DeviceSelector:
    """One parsed expression, with its verdicts so far."""

    def __init__(self, expression: str) -> None:
        self._refusal: Verdict | None = None
        try:
            self._tree = parse(expression)
        except CelError as error:
            self._refusal = _failure(str(error), 1)
            self._tree = parse("false")
        self._visible = VisiblePart(self._tree)
        self._verdicts: dict[Hashable, Verdict] = {}

    @property
    def problem(self) -> str:
        """Why the expression cannot be parsed, if it cannot."""
        return self._refusal.error if self._refusal else ""

    def kind_of(self, device: DeviceFacts) -> Hashable:
        """Return the part of the device that the expression can read. Devices of one kind get one verdict."""
        return self._visible.key(device)

    def judge(self, device: DeviceFacts) -> Verdict:
        """Say whether the device matches, evaluating the expression only for a new kind of device."""
        kind = self._visible.key(device)
        verdict = self._refusal or self._verdicts.get(kind)
        if verdict is None:
            if len(self._verdicts) >= _MOST_KINDS:
                self._verdicts.clear()
            verdict = self._verdicts[kind] = self._evaluate(device)
        return verdict

    def _evaluate(self, device: DeviceFacts) -> Verdict:
        budget = Budget()
        try:
            result = evaluate(self._tree, Scope({"device": self._visible.value(device, budget)}, budget))
        except (CelError, LimitError) as error:
            return _failure(str(error), budget.steps)
        except Exception as error:  # noqa: BLE001 - a fault of the evaluator must stop only the pod that met it
            return _failure(f"internal error: {type(error).__name__}", MOST_STEPS)
        if type(result) is not bool:
            return _failure(f"the result is of type {type_name(result)}, not bool", budget.steps)
        return Verdict(result, "", budget.steps)


@lru_cache(maxsize=_MOST_SELECTORS)
def device_selector(expression: str) -> DeviceSelector:
    """Return the selector of an expression. If the text cannot be parsed, every verdict has that error."""
    return DeviceSelector(expression)


def _failure(message: str, steps: int) -> Verdict:
    """Return a verdict whose error is one short line, though it may quote the expression's strings."""
    return Verdict(False, "".join(each if each.isprintable() else " " for each in message[:_LONGEST_ERROR]), steps)
