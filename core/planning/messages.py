"""The structured details of why a unit waits, and the messages that are made from them.

A message that names another workload or pod lists it among its `mentions`. That is how the name is hidden from other
tenants, so put a name in a message only by way of a `Mention`.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from moorage.core.framework.fit_errors import summarize
from moorage.core.model.pod import Mention
from moorage.core.model.quantity import format_amount, timestamp
from moorage.core.model.queue import Account, spoken
from moorage.core.model.usage import HOUR_UNITS

_MOST_NAMES = 3


class Message(NamedTuple):
    """Text for users, with the names in it that belong to some namespace. It also serves as a detail with no fields."""

    text: str
    mentions: tuple[Mention, ...] = ()

    def message(self) -> "Message":
        return self


class Detail(Protocol):
    """One fact about a wait, which makes one sentence of its message."""

    def message(self) -> Message: ...


def message_of(details: Iterable[Detail]) -> Message:
    *first, last = messages = [detail.message() for detail in details]
    text = ". \n".join([*(each.text.rstrip(".") for each in first), last.text])
    return Message(text, tuple(mention for each in messages for mention in each.mentions))


class BehindHead(NamedTuple):
    """Another workload is ahead of it in a StrictFIFO queue."""

    queue: str
    head: Mention
    admits_jobs: bool

    def message(self) -> Message:
        does = "admits its jobs" if self.admits_jobs else "starts its workloads"
        return Message(f"queue {self.queue} {does} strictly in order, and {self.head.name} is ahead", (self.head,))


class Holder(NamedTuple):
    """A workload that capacity is held for, and when it is expected to start."""

    workload: Mention
    start: float | None


class NodesHeld(NamedTuple):
    """It would fit, but for capacity that is held for others."""

    holders: Sequence[Holder]

    def message(self) -> Message:
        return _naming("the room that it would fit is held for", self.holders)


class Shortage(NamedTuple):
    """A limit that leaves too little. With no queue it is the cluster's size, less the guarantees that are not lent.

    `limit - left` is worded as taken. `explain` shows these fields, and core/insight/forecast/suggestions.py offers to
    raise the limit by `short_by`. A rule that means something else needs a detail of its own.
    """

    queue: str
    account: Account
    limit: int
    left: int
    needed: int

    @property
    def short_by(self) -> int:
        return self.needed - self.left

    @property
    def subject(self) -> str:
        amount = spoken(self.account, self.limit)
        return f"queue {self.queue} is limited to {amount}" if self.queue else f"the cluster has {amount}"

    def message(self) -> Message:
        taken, needed = (format_amount(self.account[1], each) for each in (self.limit - self.left, self.needed))
        how = "taken" if self.queue else "taken or kept by other queues' lending limits"
        return Message(f"{self.subject}, of which {taken} are {how}, and {needed} more are needed")


class QuotaHeld(NamedTuple):
    """A limit leaves enough, but for quota that is held for others."""

    shortage: Shortage
    holders: Sequence[Holder]

    def message(self) -> Message:
        return _naming(f"{self.shortage.subject}, and what is left of that is held for", self.holders)


class FlavorShortage(NamedTuple):
    """A limit in a flavor that leaves too little."""

    shortage: Shortage

    def message(self) -> Message:
        queue, (flavor, resource), limit, left, needed = self.shortage
        figures = f"{format_amount(resource, max(left, 0))} left of its {format_amount(resource, limit)}"
        return Message(f"it needs {spoken(('', resource), needed)} of {flavor}, and queue {queue} has {figures}")


class NodeShortage(NamedTuple):
    """How many nodes refuse a pod, by plugin and reason. `member` names the pod if it is one of a gang."""

    refusals: Mapping[tuple[str, str], int]
    member: str = ""

    def message(self) -> Message:
        by_reason: Counter[str] = Counter()
        for (_, reason), nodes in self.refusals.items():
            by_reason[reason] += nodes
        return Message((f"For {self.member}, " if self.member else "") + summarize(by_reason))


class GangShortage(NamedTuple):
    """How many of a gang's pods found nodes, in one domain of the `topology` labels if it has any."""

    title: str
    partly_bound: bool
    fitted: int
    needed: int
    topology: Sequence[str]
    gave_up: bool

    def message(self) -> Message:
        subject = f"{self.title} is partly bound, and" if self.partly_bound else self.title
        where = f" in one {' and '.join(self.topology)}" if self.topology else ""
        caveat = ", though the search was too large to finish" if self.gave_up else ""
        return Message(
            f"{subject} has room for {self.fitted} of the {self.needed} pod(s) that must start together{where}{caveat}"
        )


class NotYetWorthIt(NamedTuple):
    """Evicting so many pods would start it, but would destroy more work than its wait justifies until `time`.

    Both amounts of work are in hours of one unit of the resource, such as one GPU or one core. With `in_part`
    they leave out the victims that a guarantee takes back.
    """

    pods: int
    resource: str
    lost: float
    justified: float
    time: float
    in_part: bool = False

    def message(self) -> Message:
        lost, justified = (f"{hours:,.{0 if hours >= 10 else 2}f}" for hours in (self.lost, self.justified))
        unit, _ = HOUR_UNITS.get(self.resource, (self.resource, 1))
        when = timestamp(self.time, "seconds")
        beyond = " beyond what its guarantee takes back" if self.in_part else ""
        return Message(
            f"Evicting {self.pods} pod(s) would start it, but would destroy work equal to {lost} {unit} hours{beyond}, "
            f"and its wait justifies {justified}. If nothing changes, it evicts them at {when}."
        )


class OverBudget(NamedTuple):
    """A budget of so many `hours` a period has too few left. `until` is infinite if a new period would not help."""

    until: float
    queue: str
    period: str
    resource: str
    hours: float
    left: float
    needed: float
    is_endless: bool = False

    def message(self) -> Message:
        unit, scale = HOUR_UNITS.get(self.resource, (self.resource, 1))
        hours, left, needed = (
            f"{round(float(each) / scale, 2):,.12g}" for each in (self.hours, self.left, self.needed)
        )
        budget = f"queue {self.queue}'s budget is {hours} {unit} hours a {self.period.lower()}"
        if self.is_endless:
            whole = f"with no time limit it needs {needed} {unit} hours, for a whole {self.period.lower()}"
            advice = "Give it the annotation moorage.dev/time-limit, or its queue a timeLimit.default"
            return Message(f"{whole}; {budget}, of which {left} are left after running work. {advice}")
        if self.needed > self.hours:
            return Message(f"it needs {needed} {unit} hours, and {budget}. Give it a shorter time limit")
        when = (
            f"until {timestamp(self.until, 'seconds')}"
            if self.until < math.inf
            else "for work with no time limit to end"
        )
        return Message(f"{budget}, of which {left} are left after running work, and it needs {needed}. It waits {when}")


class Reserved(NamedTuple):
    """Capacity on so many nodes, or else only quota, is reserved for it."""

    nodes: int
    start: float | None

    def message(self) -> Message:
        what = f"Room on {self.nodes} node(s)" if self.nodes else "Quota"
        when = _expected(self.start) or ", but not all that it waits for has a time limit"
        return Message(f"{what} is held for it{when}.")


def _naming(lead: str, holders: Sequence[Holder]) -> Message:
    named = holders[:_MOST_NAMES]
    names = "; ".join(holder.workload.name + _expected(holder.start) for holder in named)
    more = f" and {len(holders) - len(named)} more" if len(holders) > len(named) else ""
    return Message(f"{lead} {names}{more}", tuple(holder.workload for holder in named))


def _expected(start: float | None) -> str:
    return "" if start is None else f", expected to start by {timestamp(start, 'seconds')}"
