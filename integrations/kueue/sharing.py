"""Kueue's preemption policies and its fair share."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from moorage.core.api import Amounts, Contest, QueueInfo
from moorage.integrations.kueue.objects import Preemption
from moorage.integrations.kueue.settings import Strategy

# Other queues' jobs go before a queue's own.
_OWN = 2


@dataclass(frozen=True)
class DominantShare:
    """Kueue's fair-share value: the greatest part that a queue borrows of what its tree lends, over its weight."""

    lendable: Mapping[str, int]

    def __call__(self, queue: QueueInfo) -> tuple[float]:
        return (self.of(queue, queue.usage),)

    def of(self, queue: QueueInfo, usage: Amounts) -> float:
        borrowed: Counter[str] = Counter()
        for account, amount in usage.items():
            if account in queue.path[-1].spec.limit:
                borrowed[account[1]] += max(amount - queue.guarantee.get(account, 0), 0)
        part = max(
            (1000 * amount / self.lendable[name] for name, amount in borrowed.items() if self.lendable.get(name)),
            default=0,
        )
        return part and (part / queue.spec.weight if queue.spec.weight else math.inf)


@dataclass(frozen=True)
class VictimPolicy:
    """A ClusterQueue's preemption policy, as an `Admission.judge`: it returns a victim's cost, or None if it stays.

    Attributes:
        shares: Set with fair sharing.
    """

    policy: Preemption
    shares: DominantShare | None
    strategies: tuple[Strategy, ...]

    def __call__(self, contest: Contest) -> tuple[float, ...] | None:
        priority, lower = contest.victim.priority, contest.victim.priority < contest.asker.priority
        if contest.victim.queue == contest.asker.queue:
            return (_OWN, priority) if self._within(contest) else None
        if not (self.policy.reclaim_within_cohort == "Any" or (self.policy.reclaim_within_cohort != "Never" and lower)):
            return None
        if self.shares:
            strategy = 0 if contest.entitled else self._strategy(contest, self.shares)
            if strategy is None:
                return None
            return strategy, -self.shares.of(contest.theirs, contest.their_usage), priority
        borrowing = self.policy.borrow_within_cohort
        cheap = borrowing.max_priority_threshold is None or priority <= borrowing.max_priority_threshold
        return (0, priority) if contest.entitled or (borrowing.policy != "Never" and lower and cheap) else None

    def _within(self, contest: Contest) -> bool:
        asker, victim, policy = contest.asker, contest.victim, self.policy.within_cluster_queue
        newer = victim.priority == asker.priority and victim.created > asker.created
        if policy == "Never" or not (victim.priority < asker.priority or (newer and policy != "LowerPriority")):
            return False
        nominal = all(amount <= contest.ours.guarantee.get(account, 0) for account, amount in contest.asked.items())
        return nominal or self.shares is not None or self.policy.borrow_within_cohort.policy != "Never"

    def _strategy(self, contest: Contest, shares: DominantShare) -> int | None:
        """Return the index of the first fair-sharing strategy that allows the preemption."""
        ours = shares.of(contest.ours, Counter(contest.our_usage) + Counter(contest.asked))
        final = shares.of(contest.theirs, Counter(contest.their_usage) - Counter(contest.held))
        initial = shares.of(contest.theirs, contest.their_usage)
        allows = {"LessThanOrEqualToFinalShare": ours <= final, "LessThanInitialShare": ours < initial}
        return next((place for place, strategy in enumerate(dict.fromkeys(self.strategies)) if allows[strategy]), None)
