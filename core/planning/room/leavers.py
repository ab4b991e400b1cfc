"""The pods that a plan may count on going, and those that it so far does."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from moorage.core.model.pod import Pod

Cost = tuple[float, ...]


class Unit(NamedTuple):
    """Pods that go together or not at all."""

    pods: Mapping[str, Pod]
    cost: Cost
    # How many pods it costs, and what settles a tie.
    size: int
    tiebreak: float = 0.0


class Leavers(ABC):
    # How many nodes' offers to compare before the best so far will do.
    patience: int

    def __init__(self) -> None:
        self.taken: dict[str, Pod] = {}

    @abstractmethod
    def stream(self) -> Iterator[Pod]:
        """Yield the pods that may be able to go, roughly the cheapest first."""

    @abstractmethod
    def unit(self, pod: Pod) -> Unit | None:
        """Return what must go if this pod does, or None if that may not, beside what is taken."""

    def might_go(self, pod: Pod) -> bool:
        """A quick test, which every pod that has a unit passes."""
        return True

    def take(self, pods: Collection[Pod]) -> None:
        self.taken.update((pod.key, pod) for pod in pods)

    def give_back(self, pods: Collection[Pod]) -> None:
        for pod in pods:
            del self.taken[pod.key]

    def coherent(self, given_back: Iterable[Pod]) -> bool:
        """Say whether these may stay while the rest go."""
        return True

    def gangs(self) -> Iterator[list[Pod]]:
        """Yield the taken pods of each gang that goes whole."""
        return iter(())

    def justified(self) -> bool:
        """Say whether the asker is entitled to all that is taken."""
        return True

    def justifies(self, pod: Pod) -> bool:
        """Say whether taking this pod too would add to its entitlement."""
        return False
