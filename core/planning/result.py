"""Why a candidate waits, and what could change that."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from moorage.core.planning.placement.placer import NoFit


@dataclass(eq=False, kw_only=True, slots=True)
class Wakes:
    """Every wait is also ended by a change to a node, a namespace, a queue or a pool."""

    # Its failure on the nodes or at a precheck, and a key that it shares with all that are sure to fail with it there.
    failure: NoFit | None = None
    yard: Hashable = None
    # A change to the figures of these queues, to this workload, or to this hold's nodes.
    queues: set[str] = field(default_factory=set)
    workload: str | None = None
    hold: str | None = None
    # A change in the use of flavors below this top queue.
    tree: str | None = None
    # Any room that frees; the end of any reservation; anything that victims are judged by; anything at all.
    on_room: bool = False
    on_unreserved: bool = False
    on_victims: bool = False
    on_anything: bool = False
    # Asked when its queue's prospects change: whether it might now evict.
    prospect: Callable[[], bool] | None = None
    at: float = math.inf
    # The time is only that of another request for nodes, and those go on for ever.
    repeats: bool = False
    # Unlike the rest, this is the candidate's own: when it starves, or may begin to evict.
    starves_at: float = math.inf

    def by(self, time: float, *, repeats: bool = False) -> None:
        if time < self.at:
            self.at, self.repeats = time, repeats


@dataclass(eq=False, slots=True)
class Setback:
    # Candidates with the same signature, reason and `stuck` wait and wake together.
    signature: Hashable
    reason: str
    # Wording can be dear, and is seldom needed.
    message: Callable[[], str]
    wakes: Wakes
    stuck: bool = False
    # Whether the candidate keeps its hold.
    holding: bool = False
    # Why it does not, where that is not its reason for waiting.
    lapse: str = ""
