"""What a pod keeps when its job is deleted before it."""

from moorage.core.model.base import Value
from moorage.core.model.workload import Charges


class Orphan(Value, frozen=True, kw_only=True):
    """The terms that a pod had from an owner that is gone or being deleted.

    Without them the pod would fall into the queue `default`, which has no limit, and lose its time limit.
    """

    # The owner's `Kind.id` and name.
    kind: str
    name: str
    # `Membership` and `Member` describe these.
    queue: str
    time_limit: float | None = None
    preemptible: bool = True
    accounts: tuple[str, ...] = ()
    charges: Charges = ()
    priority: int = 0
