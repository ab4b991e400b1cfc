"""Each tenant's past usage as it was last sampled, and the score by which it takes its turn.

Usage changes all the time. Only sampling it leaves the order of tenants the same between two known moments, so that
a parked unit need not be tried in between.
"""

import math

from moorage.core.fold.past_usage import ledger_of, tenant_of
from moorage.core.model.past_usage import PastUsage, UsageLedger
from moorage.core.planning.cache.changes import Changes
from moorage.core.policy import Policy
from moorage.core.state.cluster import ClusterState

_NO_USAGE = PastUsage(time=0.0)


class Tenants:
    """The tenants of one state and time.

    Attributes:
        reordered: The last `catch_up` may have changed some score.
        _samples: How many intervals have passed since the epoch.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._source = policy.tenant_source
        self._state = ClusterState()
        self._ledger = UsageLedger()
        self._samples = 0
        self._scores: dict[str, float] = {}
        self._weights: dict[str, float] = {}
        self.reordered = False

    @property
    def next_sample(self) -> float:
        return (self._samples + 1) * self._source.interval if self._source and self._ledger.tenants else math.inf

    def catch_up(self, state: ClusterState, changes: Changes, now: float) -> None:
        if (source := self._source) is None:
            return
        samples = int(now // source.interval)
        # The division may round the very time of `next_sample` down.
        samples += (samples + 1) * source.interval <= now
        if edited := source.kind.id in changes.kinds:
            self._weights.clear()
        self.reordered = edited or samples != self._samples or ledger_of(state) is not self._ledger
        self._state, self._ledger, self._samples = state, ledger_of(state), samples
        if self.reordered:
            self._scores.clear()
            changes.victims_changed = True

    def usage(self, tenant: str) -> PastUsage:
        """Return it as of the last sample or, if that is later, of the last change in what the tenant holds."""
        if self._source is None:
            return _NO_USAGE
        found = self._ledger.tenants.get(tenant)
        return found.at(self._samples * self._source.interval, self._source.half_life) if found else _NO_USAGE

    def score(self, tenant: str) -> float:
        if tenant not in self._scores:
            source = self._source
            self._scores[tenant] = source.score(self.usage(tenant).average, self._weight(tenant)) if source else 0.0
        return self._scores[tenant]

    def score_of_holder(self, workload: str) -> float:
        """Return the score of the tenant that a running workload counts for."""
        return self.score(holding.tenant) if (holding := self._ledger.holdings.get(workload)) else 0.0

    def final_score(self, tenant: str) -> float:
        """Return the score that it tends to, for as long as it holds what it does."""
        return self._source.score(self.usage(tenant).present, self._weight(tenant)) if self._source else 0.0

    def _weight(self, tenant: str) -> float:
        if tenant not in self._weights and self._source:
            found = self._state.objects(self._source.kind.id).get(tenant)
            self._weights[tenant] = tenant_of(found, self._policy).weight
        return self._weights[tenant]
