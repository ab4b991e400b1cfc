"""What the stages of a scheduling cycle return. Each is an immutable value, and they are combined and never changed."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from moorage.core.events import Decision
from moorage.core.model.pod import Cause
from moorage.core.model.queue import Account
from moorage.core.model.resources import Resources
from moorage.core.planning.flavors import Assignment
from moorage.core.planning.messages import Detail, Message
from moorage.core.planning.placement.placer import NoFit

# Gives some facts for a message. Finding them may be costly, and most retries need no message.
Details = Callable[[], Sequence[Detail]]


class RetryOn(NamedTuple):
    """What would justify trying a unit again, like kube-scheduler's queueing hints. Combine them with `|`.

    A stage that turns a unit away must name everything that could change its answer, or the unit waits for ever. A
    change to a node, a namespace, a queue's spec or the unit's own pods always causes a retry, and needs no naming.

    events: any of those that `Changes.events` yields.
    at: the time of a retry. `repeats` says that it only renews a request that may fail for ever, so that a simulation
        need not wait for it.
    own_timer: the time of a retry that is this unit's alone, and not that of its equivalence class.
    no_fit: how it failed on the nodes, which says what changes there could help.
    may_preempt: asked when the entitlement of its queue changes. It is tried again if that returns True.
    next_review: when it next looks for victims, if it does not now. It is worth a retry only if it could find any.
    budget_matters: asked at each BUDGET event that it waits for. It is tried again if that returns True.
    """

    events: frozenset[Hashable] = frozenset()
    at: float = math.inf
    repeats: bool = False
    own_timer: float = math.inf
    no_fit: NoFit | None = None
    may_preempt: Callable[[], bool] | None = None
    next_review: float = math.inf
    budget_matters: Callable[[], bool] | None = None

    def __or__(self, other: RetryOn) -> RetryOn:
        if other is NEVER or self is NEVER:
            return self if other is NEVER else other
        sooner = self if self.at <= other.at else other
        return RetryOn(
            self.events | other.events,
            sooner.at,
            sooner.repeats,
            min(self.own_timer, other.own_timer),
            self.no_fit | other.no_fit if self.no_fit and other.no_fit else self.no_fit or other.no_fit,
            self.may_preempt or other.may_preempt,
            min(self.next_review, other.next_review),
            self.budget_matters or other.budget_matters,
        )


NEVER = RetryOn()


def on(*events: Hashable) -> RetryOn:
    return RetryOn(frozenset(events))


class Attempt(NamedTuple):
    """How far a cycle has come. It is over once it has a decision or a cause.

    cause: why the unit waits, if a stage has settled that and no action is to be tried.
    retry: what could change the outcome of the stages so far.
    short_of_nodes: the assignments that have their quota and lack only nodes. One that lacks both is not among them.
    notes: what the actions have to add to its message, should it wait.
    """

    decision: Decision | None = None
    cause: Cause | None = None
    retry: RetryOn = NEVER
    short_of_nodes: tuple[Assignment, ...] = ()
    notes: tuple[Details, ...] = ()

    @property
    def is_over(self) -> bool:
        return self.decision is not None or self.cause is not None

    def then(self, later: Attempt) -> Attempt:
        """Add the outcome of a later stage."""
        if later is NO_OUTCOME:
            return self
        return Attempt(
            later.decision, later.cause, self.retry | later.retry, self.short_of_nodes, self.notes + later.notes
        )


# What a stage returns if it does not apply to the unit.
NO_OUTCOME = Attempt()


# The quota of one assignment of flavors.
Choice = frozenset[tuple[Account, int]]


class Need(NamedTuple):
    """The part of a `Demand` that many units have in common.

    resource, per_pod, pods: so many of its pods must start, and each needs at least so much of this resource.
    usable: the bytes of a mask of the nodes that it could use. Without `uses_all`, each flavor has only some of them.
    quota_resource, quota: it needs at least so much quota of this resource.
    resources: all those of which it needs quota.
    moves: it may move other pods out of its way.
    choices: all that a job could be admitted with, if those are few and its queue evicts `only_by_order`.
    """

    queue: str
    priority: int
    resource: str
    per_pod: float
    pods: int
    usable: bytes
    uses_all: bool
    quota_resource: str
    quota: float
    resources: frozenset[str]
    moves: bool
    choices: frozenset[Choice]


class Demand(NamedTuple):
    """What a waiting unit needs, as numbers. `demand.py` works it out.

    requests: the quota that it needs.
    waiting_since: when it began to wait, if it evicts only at its reviews.
    """

    need: Need
    requests: Resources
    time_limit: float
    may_reserve: bool
    has_reserved: bool
    waiting_since: float | None


class Unschedulable(NamedTuple):
    """Why a unit waits, and what could change that.

    reason: that of the pods' condition PodScheduled.
    details: gives the facts that the message is made from.
    equivalence_key: units that have the same one, and the same reason, are tried again together.
    failure_key: is shared across queues by the units that lack the same nodes, if that is all that this one lacks.
    stuck: it would not start even if all other work ended, so it is no part of its queue's demand.
    keeps_hold: otherwise any hold that it has is released, for `hold_fault` or else for the reason that it waits.
    assignment: the one that the details are about, if it got as far as quota and nodes.
    demand: what it needs, if it lacks only capacity. The retry filter then spares it the retries that cannot succeed.
    """

    reason: str
    details: Details
    retry: RetryOn
    equivalence_key: Hashable
    failure_key: Hashable = None
    stuck: bool = False
    keeps_hold: bool = False
    hold_fault: Message | None = None
    assignment: Assignment | None = None
    demand: Demand | None = None
