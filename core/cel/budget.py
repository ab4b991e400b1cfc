"""The bound on the work of one evaluation.

Work is counted in steps of about a microsecond, and not by a clock, so that a replay reaches the same verdict.
Steps are spent before the work is done, which bounds memory too.
"""

from moorage.core.cel.values import Map, Optional, Quantity, Value, Version

MOST_STEPS = 20_000
CHARACTERS_PER_STEP = 16
_DEEPEST_VALUE = 32


class LimitError(Exception):
    """An evaluation has passed a limit. Unlike a `CelError`, nothing in the expression can absorb it."""


class Budget:
    """The steps that one evaluation has taken."""

    def __init__(self) -> None:
        self.steps = 0
        # The regular expressions whose compilation has been paid for.
        self.patterns: set[str] = set()

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MOST_STEPS:
            self.steps = MOST_STEPS
            raise LimitError(f"the expression takes more than {MOST_STEPS} steps")

    def read(self, value: Value, depth: int = 0) -> None:
        """Pay for one pass over a value. A part that it holds twice is paid for twice."""
        kind = type(value)
        if kind is str or kind is bytes:
            self.spend(len(value) // CHARACTERS_PER_STEP)
        elif kind is Quantity:
            self.spend(value.nanos.bit_length() // 128)
        elif kind is Version:
            self.read(value.prerelease)
        elif kind is tuple or kind is Map or kind is Optional:
            if depth == _DEEPEST_VALUE:
                raise LimitError("a value is nested too deeply")
            parts = value if kind is tuple else value.entries.values() if kind is Map else value.values
            self.spend(len(parts))
            for part in parts:
                self.read(part, depth + 1)
