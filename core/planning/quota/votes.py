"""Asks the plugins' voters whether a workload may start in its queue."""

from collections.abc import Iterator
from itertools import groupby

from moorage.core.errors import blame
from moorage.core.framework.plugin import names_of
from moorage.core.framework.queueing import Applicant, Vote, Voter
from moorage.core.framework.queues import QueueInfo
from moorage.core.framework.view import View
from moorage.core.model.pod import Cause
from moorage.core.policy import Policy


class Votes:
    """The voters, in their tiers.

    Attributes:
        uses: The kinds and the slices that they read.
        undeclared: Some voter does not say which queues it reads, so any change may alter its vote.
        any_custom: There is a voter beyond tier 0, which may go by who submitted a workload.
    """

    def __init__(self, policy: Policy, view: View) -> None:
        self._view = view
        self._voters = sorted(policy.voters, key=lambda pair: pair[1].tier)
        self._tiers = [list(tier) for _, tier in groupby(self._voters, key=lambda pair: pair[1].tier)]
        self.uses = names_of(tuple(used for _, voter in self._voters for used in voter.uses))
        self.any_custom = any(voter.tier for _, voter in self._voters)
        self.undeclared = any(voter.watches is None for _, voter in self._voters)

    def apply_to(self, queue: QueueInfo) -> bool:
        return any(self._applies(plugin, voter, queue) for plugin, voter in self._voters)

    def _applies(self, plugin: str, voter: Voter, queue: QueueInfo) -> bool:
        if voter.when is None:
            return True
        with blame(plugin):
            return bool(voter.when(queue))

    def rejection(self, applicant: Applicant) -> Cause | None:
        """Return the first rejection, if any. A permit in one tier means that later tiers are not asked."""
        for tier in self._tiers:
            permitted = False
            for plugin, voter in (pair for pair in tier if self._applies(*pair, applicant.queue)):
                with blame(plugin):
                    vote = voter.vote(applicant, self._view)
                    if isinstance(vote, Cause):
                        return vote
                    if not isinstance(vote, Vote):
                        raise TypeError(f"a voter must return a Vote or a Cause, not {vote!r}")
                permitted |= vote is Vote.PERMIT
            if permitted:
                break
        return None

    def watched(self, applicant: Applicant) -> Iterator[str]:
        """Name the queues whose usage the vote depends on."""
        path = applicant.queue.path
        for plugin, voter in self._voters:
            with blame(plugin):
                yield from [queue.spec.name for queue in path if voter.watches and voter.watches(applicant, queue)]
