"""Finds nodes for an ask, as the memo stands."""

from moorage.core.model.pod import Binding
from moorage.core.nodes.table import IntArray
from moorage.core.planning.ask import Ask
from moorage.core.planning.batches import Batch, can_be_helped, find_helpers
from moorage.core.planning.domains import Domains, within
from moorage.core.planning.judge import Judge
from moorage.core.planning.memo import Memo
from moorage.core.planning.queues.fence import Fence
from moorage.core.planning.search import Search
from moorage.core.planning.shapes import AppliedFilter

# Each has had a whole budget.
_MOST_SEARCHES_GIVEN_UP = 3


class Fitter:
    def __init__(self, memo: Memo, judge: Judge) -> None:
        self.memo = memo
        self.judge = judge
        # Whether the last failure proved nothing.
        self.gave_up = False

    def fit(self, ask: Ask, fence: Fence | None = None) -> tuple[Binding, ...] | None:
        self.gave_up = False
        if not (ask.shortfall or ask.topology):
            return self._fit_one(ask.batches[0], fence)
        given_up = 0
        for mask in self.domains(ask, fence) if ask.topology else [None]:
            with self.memo.trial():
                depth, search = len(self.memo.tentative), self.search(ask, fence, within(mask))
                if search.run():
                    return tuple(map(Binding.of, self.memo.tentative[depth:]))
            self.gave_up |= search.gave_up
            if (given_up := given_up + search.gave_up) >= _MOST_SEARCHES_GIVEN_UP:
                break
        return None

    def search(self, ask: Ask, fence: Fence | None, confining: AppliedFilter | None) -> Search:
        batches = ask.fresh(self._applied(fence), confining)
        find_helpers(batches, self.memo.selected_label_keys)
        return Search(self.memo, self.judge, batches, ask.missing)

    def domains(self, ask: Ask, fence: Fence | None = None) -> Domains:
        ask = ask.confined
        return Domains(ask, self.memo.table, [self.slots(batch) for batch in ask.fresh(self._applied(fence))])

    def slots(self, batch: Batch) -> IntArray:
        """Return at most how many of the batch each node can take, whatever its fellow members do."""
        return self.judge.slots(batch.pods[0], [each for each in batch.shape.filters if not can_be_helped(each)])

    def _applied(self, fence: Fence | None) -> AppliedFilter | None:
        return fence.on(self.memo) if fence else None

    def _fit_one(self, batch: Batch, fence: Fence | None) -> tuple[Binding, ...] | None:
        pod, shape = batch.pods[0], batch.shape
        feasible = self.judge.feasible(pod, (*shape.filters, fence.on(self.memo)) if fence else shape.filters)
        if (row := self.judge.best(pod, shape, feasible)) is None:
            return None
        return (Binding(pod.key, pod.uid, self.memo.table.nodes[row].name, self.judge.allot(pod, shape, row)),)
