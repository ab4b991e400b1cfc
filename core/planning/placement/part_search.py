"""Finds nodes for a request whose groups of pod sets, or whose slices, each need a topology domain of their own.

Each part takes the tightest domain that it fits. If a later part then fails, a group goes on to its next domain, since
groups differ and it may have taken the only one that suits another. A slice does not, since the slices are alike.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from moorage.core.nodes.table import Mask
from moorage.core.planning.cache.node_cache import NodeCache
from moorage.core.planning.placement.gang_search import GangSearch
from moorage.core.planning.placement.parts import parts_of
from moorage.core.planning.placement.request import PlacementRequest
from moorage.core.planning.placement.topology import Domains

# How often in all a group may leave a domain that it fitted, and a `GangSearch` may spend its whole budget.
_MOST_RETREATS = 128
_MOST_SEARCHES_GIVEN_UP = 3


class PartSearch:
    """One search, to be run within `NodeCache.trial`. After a success the placements are in its `tentative`.

    `domains` lists a part's domains among some nodes, and `search` makes the search for a part that has no parts.
    `gave_up` and `passed_bound` mean what they do in a `GangSearch`.
    """

    def __init__(
        self,
        node_cache: NodeCache,
        domains: Callable[[PlacementRequest, Mask | None], Domains],
        search: Callable[[PlacementRequest, Mask | None], GangSearch],
    ) -> None:
        self._node_cache = node_cache
        self._domains = domains
        self._search = search
        self._retreats = self._searches_given_up = 0
        self.passed_bound = False

    @property
    def gave_up(self) -> bool:
        return bool(self._searches_given_up) or self._is_spent

    def place(
        self, request: PlacementRequest, within: Mask | None = None, then: Callable[[], bool] | None = None
    ) -> bool:
        """Place the request on these nodes so that `then` can place what follows. A failure leaves nothing placed."""
        parts, depth = self._parts(request), len(self._node_cache.tentative)
        for domain in self._masks(request, within):
            if self._is_spent:
                break
            if parts:
                is_hopeful = all(self._has_a_domain(part, domain) for part in parts if not part.room_for)
                if is_hopeful and self._place_all(parts, domain, then):
                    return True
            elif self._place_pods(request, domain):
                if then is None or then():
                    return True
                self._retreats += 1
            while len(self._node_cache.tentative) > depth:
                self._node_cache.unplace_last()
        return False

    def first_misfit(
        self, request: PlacementRequest, within: Mask | None = None
    ) -> tuple[PlacementRequest, Mask, tuple[str, ...]]:
        """Place parts in the request's roomiest domain until one does not fit.

        Return that part, its roomiest domain, and the labels that tell the domain.
        """
        domain, parts = self._domains(request, within).largest(), self._parts(request)
        labels = request.topology.required if request.topology else ()
        if not parts:
            return request, domain, labels
        misfit = next((part for part in parts[:-1] if not self.place(part, domain)), parts[-1])
        misfit, domain, narrower = self.first_misfit(misfit, domain)
        return misfit, domain, narrower or labels

    @property
    def _is_spent(self) -> bool:
        return self._retreats >= _MOST_RETREATS or self._searches_given_up >= _MOST_SEARCHES_GIVEN_UP

    def _parts(self, request: PlacementRequest) -> list[PlacementRequest]:
        return parts_of(request, self._node_cache.state.nodes) if request.has_parts else []

    def _masks(self, request: PlacementRequest, within: Mask | None) -> Iterable[Mask | None]:
        return self._domains(request, within) if request.topology else [within]

    def _has_a_domain(self, part: PlacementRequest, within: Mask | None) -> bool:
        return next(self._domains(part, within).viable(0), None) is not None

    def _place_all(
        self, parts: Sequence[PlacementRequest], within: Mask | None, then: Callable[[], bool] | None
    ) -> bool:
        """Place these parts in turn. Only groups recurse, since there can be thousands of slices."""
        for at, part in enumerate(parts):
            if not part.room_for:
                rest = parts[at + 1 :]
                return self.place(part, within, partial(self._place_all, rest, within, then) if rest else then)
            if not self.place(part, within):
                return False
        if then is None or then():
            return True
        self._retreats += 1
        return False

    def _place_pods(self, request: PlacementRequest, within: Mask | None) -> bool:
        search = self._search(request, within)
        placed = search.run()
        self._searches_given_up += search.gave_up
        self.passed_bound |= search.passed_bound
        return placed
