"""The topology domains, such as racks or zones, that a request could go to, the tightest first."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from moorage.core.framework.rules import ArrayFilter, Depends, Refusal, nobody
from moorage.core.model.workload import Topology
from moorage.core.nodes.table import NO_VALUE, IntArray, Mask, NodeTable
from moorage.core.planning.placement.request import PlacementRequest
from moorage.core.planning.placement.shapes import Applied, AppliedFilter

_OUTSIDE = Refusal("node(s) were outside the workload's topology domain")


def filter_for_domain(mask: Mask | None, refusal: Refusal = _OUTSIDE) -> AppliedFilter | None:
    """Return a filter that refuses the nodes outside the mask, or None if there is no mask."""

    def check(*_: Any) -> list[tuple[Refusal, Mask]]:
        return [] if mask is None else [(refusal, ~mask)]

    rule = ArrayFilter(check, reads=(), depends=Depends.TOPOLOGY, helped_by=nobody)
    return None if mask is None else Applied("topology", rule, None)


class Domains:
    """A request's topology domains. It iterates over them as node masks, in the order in which to try them.

    At depth 0 a domain's nodes share the required labels, and at each depth beyond, one more of the preferred. `slots`
    has, for each pod class, at most how many of its pods each node can take. A domain's size is its slots for the main
    class, which is the one with the most pods. Only the nodes `within` count, if that is given.
    """

    def __init__(
        self, request: PlacementRequest, table: NodeTable, slots: Sequence[IntArray], within: Mask | None = None
    ) -> None:
        self._within = within
        self._request = request
        self._table = table
        self._slots = slots
        self._topology = request.topology or Topology()
        # Pods with a volume each are a class each, yet compete for the same slots, so they count as one here.
        keys, alike = [each.tobytes() for each in slots], Counter[bytes]()
        for key, pod_class in zip(keys, request.pod_classes, strict=True):
            alike[key] += len(pod_class.pods)
        commonest, self._main_pods = alike.most_common(1)[0]
        self._main = keys.index(commonest)
        self._main_pods = max(self._main_pods, request.room_for)
        self._anchors = [row for each in request.anchors if (row := table.rows.get(each.node)) is not None]
        self.depths = range(len(self._topology.preferred), -1, -1)

    def __iter__(self) -> Iterator[Mask]:
        for depth in self.depths:
            for mask in self.viable(depth):
                if depth < len(self._topology.preferred) and ((narrow := self._narrowed(mask, depth)) != mask).any():
                    yield narrow
                yield mask

    def viable(self, depth: int, by: IntArray | None = None) -> Iterator[Mask]:
        """Yield the domains of a depth that could take the request: the smallest first, or by their sums of `by`."""
        codes = self._codes(depth)
        fitting = sum(
            np.minimum(_sums(codes, slots), len(pod_class.pods))
            for pod_class, slots in zip(self._request.pod_classes, self._slots, strict=True)
        )
        enough = np.flatnonzero(np.asarray(fitting) >= self._request.size)
        sizes = _sums(codes, self._slots[self._main] if by is None else by)[enough]
        if by is None:
            # A domain that is too small for the pods beyond the minimum comes after all others, the largest first.
            sizes = np.where(sizes >= self._main_pods, sizes, 2 * sizes.max(initial=0) + 1 - sizes)
        return (codes == domain for domain in enough[np.argsort(sizes, kind="stable")])

    def largest(self) -> Mask:
        codes = self._codes(0)
        sizes = _sums(codes, self._slots[self._main])
        present = _sums(codes, np.ones_like(codes)) > 0
        mask: Mask = codes == (sizes + present).argmax()
        return mask

    def _codes(self, depth: int) -> IntArray:
        """Number the domains from 0. A node that is in none, or not in the running members', has NO_VALUE."""
        required, preferred = self._topology.required, self._topology.preferred[:depth]
        codes = self._combined((*required, *preferred), (*required, *preferred[-1:]))
        wide = self._combined(required, required) if depth else codes
        if anchored := [wide[row] for row in self._anchors if wide[row] != NO_VALUE]:
            codes = np.where((wide == anchored[0]) & np.isin(codes, codes[self._anchors]), codes, NO_VALUE)
        return codes if self._within is None else np.where(self._within, codes, NO_VALUE)

    def _combined(self, labels: Sequence[str], essential: Sequence[str]) -> IntArray:
        """Number the nodes by all these labels together, since a rack's name may recur in another zone.

        A node that lacks one of the `essential` labels has NO_VALUE.
        """
        codes = np.zeros(len(self._table), np.int64)
        for label in labels:
            column = self._table.label(label)
            _, codes = np.unique(codes * (len(column.numbers) + 1) + column.codes + 1, return_inverse=True)
        for label in essential:
            codes[self._table.label(label).codes == NO_VALUE] = NO_VALUE
        return codes

    def _narrowed(self, mask: Mask, depth: int) -> Mask:
        """Keep as few of the narrower domains as will do: the largest, and then the tightest that takes the rest."""
        slots = self._slots[self._main]
        wanted = min(self._main_pods, self._request.size)
        for level in range(depth + 1, len(self._topology.preferred) + 1):
            labels = self._topology.preferred[:level]
            codes = np.where(mask, self._combined(labels, labels[-1:]), NO_VALUE)
            sizes = _sums(codes, slots)
            if sizes.sum() < wanted:
                continue
            order = np.argsort(-sizes, kind="stable")
            whole = int(np.searchsorted(sizes[order].cumsum(), wanted))
            rest, others = wanted - sizes[order[:whole]].sum(), order[whole:]
            last = min(others[sizes[others] >= rest], key=lambda domain: (sizes[domain], domain))
            mask = np.isin(codes, [*order[:whole], last])
        return mask


def _sums(codes: IntArray, amounts: IntArray) -> IntArray:
    """Add up the nodes' amounts for each domain."""
    return np.bincount(codes - NO_VALUE, weights=amounts, minlength=2)[1:].astype(np.int64)
