"""A workload's members as the state keeps them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from rpds import HashTrieMap

from moorage.core.model.base import Value
from moorage.core.model.gpus import cost_of
from moorage.core.model.pod import Pod, occupies_node
from moorage.core.model.resources import Resources, add
from moorage.core.model.set_choice import SetChoice, falls_short, has_choice
from moorage.core.model.workload import Conduct, Member, MemberPhase, Membership, Workload, enclosing_sets


class MemberKey(Value, frozen=True):
    """What the members of one group in `WorkloadPods` have in common."""

    membership: Membership
    phase: MemberPhase
    namespace: str
    priority: int

    @classmethod
    def of(cls, member: Member) -> MemberKey:
        assert member.membership is not None
        pod = member.pod
        return cls(member.membership, member.phase, pod.namespace, pod.priority)


def oldest_creation(members: Iterable[Member]) -> tuple[float, int]:
    """Return the earliest creation time, and how many members have it."""
    times = [member.created for member in members]
    earliest = min(times, default=math.inf)
    return earliest, times.count(earliest)


_NO_MEMBERS: HashTrieMap[str, Member] = HashTrieMap()


class WorkloadPods(Value, frozen=True):
    """A workload's members, grouped so that its totals cost the same however many pods it has."""

    groups: Mapping[MemberKey, HashTrieMap[str, Member]] = {}
    allocated: Resources = {}
    # The earliest creation time, and how many members have it.
    oldest: tuple[float, int] = (math.inf, 0)

    def with_member(self, member: Member) -> WorkloadPods:
        key = MemberKey.of(member)
        groups = {**self.groups, key: self.groups.get(key, _NO_MEMBERS).insert(member.pod.key, member)}
        created, count = self.oldest
        oldest = (created, count + 1) if member.created == created else min(self.oldest, (member.created, 1))
        return WorkloadPods(groups, self._allocated_with(member.pod, times=1), oldest)

    def without_member(self, member: Member) -> WorkloadPods:
        if len(self.groups) == 1 == len(next(iter(self.groups.values()))):
            return NO_PODS
        key = MemberKey.of(member)
        groups = dict(self.groups)
        if rest := groups.pop(key).remove(member.pod.key):
            groups[key] = rest
        created, count = self.oldest
        oldest = (created, count - (member.created == created))
        if not oldest[1]:
            oldest = oldest_creation(other for group in groups.values() for other in group.values())
        return WorkloadPods(groups, self._allocated_with(member.pod, times=-1), oldest)

    def _allocated_with(self, pod: Pod, times: int) -> Resources:
        return add(self.allocated, cost_of(pod), times) if occupies_node(pod) else self.allocated

    def workload(self) -> Workload:
        """Sum the members up as a `Workload`. If they differ in their queue, a pending member's counts."""
        first = next(iter(self.groups))
        return Workload(
            kind=first.membership.kind,
            namespace=first.namespace,
            name=first.membership.name,
            priority=self.priority,
            created=self.oldest[0],
            queue=min((key.phase is not MemberPhase.PENDING, key.membership.queue) for key in self.groups)[1],
            running=any(self.having(MemberPhase.STARTED)) and not self.below_minimum(),
            accounts=min(key.membership.accounts for key in self.groups),
            user=min((key.phase is not MemberPhase.PENDING, key.membership.user) for key in self.groups)[1],
            nice=first.membership.nice if len(self.groups) == 1 else max(key.membership.nice for key in self.groups),
        )

    @property
    def conduct(self) -> Conduct:
        """The members' `Conduct`. If they differ, one is picked in a way that does not depend on their order."""
        every = {key.membership.conduct for key in self.groups}
        return every.pop() if len(every) == 1 else min(every, key=repr)

    @property
    def priority(self) -> int:
        return max(key.priority for key in self.groups)

    def below_minimum(self, without: Iterable[Membership] = ()) -> bool:
        """Say whether the started members, less these, fall short of a minimum that one of them declares."""
        started = self.count(MemberPhase.STARTED)
        for membership in without:
            started.subtract(enclosing_sets(membership))
        # A job's roles share one tuple of pod sets, and to go through it for each would be quadratic.
        distinct = {(each.minimum, id(each.pod_sets)): each for each, _ in self.having(MemberPhase.STARTED)}
        return any(falls_short(each, started) for each in distinct.values())

    def broken_sets(self) -> set[str]:
        """Name the pod sets that run below their minimum, in a workload that has its own without them."""
        distinct = {id(each.pod_sets): each for each, _ in self.having(MemberPhase.STARTED) if has_choice(each)}
        return {
            name for each in distinct.values() for name in SetChoice(each, self.count(MemberPhase.STARTED)).broken()
        }

    def replacements(self) -> list[Membership]:
        """List the membership of each expected pod that holds a node in the place of a lost member."""
        return [each for each, group in self.having(MemberPhase.STARTED) if each.replacement for _ in range(len(group))]

    def running(self) -> list[Member]:
        """List the members that are placed and have not ended."""
        members = (member for _, group in self.having(MemberPhase.STARTED) for member in group.values())
        return sorted((member for member in members if not member.pod.finished), key=lambda member: member.pod.name)

    def holding(self) -> list[Member]:
        """List the members that hold capacity or quota and are not terminating, whatever their phase."""
        members = (member for group in self.groups.values() for member in group.values())
        staying = (member for member in members if occupies_node(member.pod) and not member.pod.terminating)
        return sorted(staying, key=lambda member: member.pod.name)

    def having(self, phase: MemberPhase) -> Iterator[tuple[Membership, HashTrieMap[str, Member]]]:
        """Yield the membership and the members of each group that is in this phase."""
        return ((key.membership, group) for key, group in self.groups.items() if key.phase is phase)

    def pending(self) -> list[Member]:
        members = (member for _, group in self.having(MemberPhase.PENDING) for member in group.values())
        return sorted(members, key=lambda member: member.pod.name)

    def count(self, phase: MemberPhase) -> Counter[str]:
        """Count the members in this phase, by pod set."""
        counts: Counter[str] = Counter()
        for membership, group in self.having(phase):
            for name in enclosing_sets(membership):
                counts[name] += len(group)
        return counts


NO_PODS = WorkloadPods()
