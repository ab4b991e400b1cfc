"""Puts a workload to the admission vote, tier by tier."""

from collections.abc import Iterator
from itertools import groupby

from moorage.core.errors import PluginError
from moorage.core.framework.plugin import names_of
from moorage.core.framework.queueing import Applicant, Vote, Voter
from moorage.core.framework.queues import QueueInfo
from moorage.core.framework.view import View
from moorage.core.model.pod import Cause
from moorage.core.policy import Policy


class Votes:
    def __init__(self, policy: Policy, view: View) -> None:
        self._view = view
        self._voters = sorted(policy.voters, key=lambda pair: pair[1].tier)
        self._tiers = [list(tier) for _, tier in groupby(self._voters, key=lambda pair: pair[1].tier)]
        self.uses = names_of(tuple(used for _, voter in self._voters for used in voter.uses))
        # Some voter may read anything.
        self.undeclared = any(voter.watches is None for _, voter in self._voters)

    def concern(self, queue: QueueInfo) -> bool:
        return any(self._asks(plugin, voter, queue) for plugin, voter in self._voters)

    def _asks(self, plugin: str, voter: Voter, queue: QueueInfo) -> bool:
        try:
            return voter.when is None or bool(voter.when(queue))
        except Exception as error:
            raise PluginError(plugin, error) from error

    def objection(self, applicant: Applicant) -> Cause | None:
        for tier in self._tiers:
            permitted = False
            for plugin, voter in (pair for pair in tier if self._asks(*pair, applicant.queue)):
                try:
                    vote = voter.vote(applicant, self._view)
                    if isinstance(vote, Cause):
                        return vote
                    if not isinstance(vote, Vote):
                        raise TypeError(f"a voter must return a Vote or a Cause, not {vote!r}")
                except Exception as error:
                    raise PluginError(plugin, error) from error
                permitted |= vote is Vote.PERMIT
            if permitted:
                break
        return None

    def watched(self, applicant: Applicant) -> Iterator[str]:
        """Name the queues on whose figures the vote hangs."""
        path = applicant.queue.path
        for plugin, voter in self._voters:
            try:
                yield from [queue.spec.name for queue in path if voter.watches and voter.watches(applicant, queue)]
            except Exception as error:
                raise PluginError(plugin, error) from error
