"""The search for devices, on a problem that has been reduced to numbers.

It is kube-scheduler's: depth first through the requests, their alternatives and the devices, each in order, and the
first solution wins. Nodes with like devices in like use pose the same problem, so its answer is cached.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

# How many devices a search may try. Interchangeable ones count once, so only a contrived claim comes near it.
MOST_TRIES = 2000

# So much of each of some numbered supplies: a whole device, a capacity, a counter, or a claim's number of results.
Amounts = tuple[tuple[int, int], ...]


class Option(NamedTuple):
    """A device that one alternative could get.

    Attributes:
        takes: What that takes each time.
        counters: What it takes only the first time, since a device that is shared consumes its counters once.
        values: For each constraint that applies, the constraint's number and that of the device's value.
        like: Options with the same number are interchangeable, in every request.
    """

    device: int
    takes: Amounts
    counters: Amounts
    values: tuple[tuple[int, int], ...]
    like: int = 0


class Alternative(NamedTuple):
    needed: int
    options: tuple[Option, ...]


class Problem(NamedTuple):
    """Each request's alternatives, what is left of each supply, and whether each constraint wants distinct values."""

    requests: tuple[tuple[Alternative, ...], ...]
    left: tuple[int, ...]
    distinct: tuple[bool, ...]


class Solution(NamedTuple):
    """For each request, the alternative and the options that were chosen, by index. It is None if there is none."""

    picks: tuple[tuple[int, tuple[int, ...]], ...] | None
    gave_up: bool = False


@lru_cache(maxsize=4096)
def solve(problem: Problem) -> Solution:
    return _Search(problem).run()


class _Search:
    """One search. Each generator makes a choice, yields, and undoes the choice when it is resumed."""

    def __init__(self, problem: Problem) -> None:
        self._requests, self._distinct = problem.requests, problem.distinct
        self._left = list(problem.left)
        self._values: list[list[int]] = [[] for _ in problem.distinct]
        self._times_chosen: dict[int, int] = {}
        self._tries = 0

    def run(self) -> Solution:
        # A stack of generators, since a pod can have more requests than Python's own stack is deep.
        stack, picks = list[Iterator[tuple[int, tuple[int, ...]]]](), list[tuple[int, tuple[int, ...]]]()
        while len(picks) < len(self._requests):
            if len(stack) == len(picks):
                stack.append(self._choices(self._requests[len(picks)]))
            if (pick := next(stack[-1], None)) is not None:
                picks.append(pick)
            elif picks:
                del stack[-1], picks[-1]
            else:
                return Solution(None, gave_up=self._tries > MOST_TRIES)
        return Solution(tuple(picks))

    def _choices(self, alternatives: tuple[Alternative, ...]) -> Iterator[tuple[int, tuple[int, ...]]]:
        for at, (count, options) in enumerate(alternatives):
            yield from ((at, chosen) for chosen in self._subsets(options, 0, count))

    def _subsets(self, options: tuple[Option, ...], first: int, count: int) -> Iterator[tuple[int, ...]]:
        if not count:
            yield ()
            return
        tried = set[int]()
        for at in range(first, len(options) - count + 1):
            option = options[at]
            times = self._times_chosen.get(option.device, 0)
            if self._tries > MOST_TRIES:
                return
            if not times and option.like in tried:
                continue
            amounts = option.takes if times else option.takes + option.counters
            if self._allows(option, amounts):
                self._tries += 1
                tried.update(() if times else (option.like,))
                self._apply(option, amounts, 1)
                yield from ((at, *rest) for rest in self._subsets(options, at + 1, count - 1))
                self._apply(option, amounts, -1)

    def _allows(self, option: Option, amounts: Amounts) -> bool:
        if any(self._left[supply] < amount for supply, amount in amounts):
            return False
        for constraint, value in option.values:
            if (others := self._values[constraint]) and (value in others) == self._distinct[constraint]:
                return False
        return True

    def _apply(self, option: Option, amounts: Amounts, times: int) -> None:
        self._times_chosen[option.device] = self._times_chosen.get(option.device, 0) + times
        for supply, amount in amounts:
            self._left[supply] -= amount * times
        for constraint, value in option.values:
            if times > 0:
                self._values[constraint].append(value)
            else:
                self._values[constraint].pop()
