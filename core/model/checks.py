"""Admission checks: controllers other than the planner that must agree before a job that has quota may start."""

from collections.abc import Iterable, Sequence

from moorage.core.model.admission import AdmissionStatus, Grant, grants_digest
from moorage.core.model.base import Value
from moorage.core.model.pod import Cause
from moorage.core.model.quantity import timestamp


class Check(Value, frozen=True, kw_only=True):
    """A check that a job must pass if it is granted one of these flavors or, with none listed, any.

    Attributes:
        brings_nodes: It asks for new nodes, so none that exist are held for the job meanwhile.
    """

    name: str
    flavors: tuple[str, ...] = ()
    brings_nodes: bool = False


class CheckVerdict(Value, frozen=True, kw_only=True):
    """What the checks say of one reservation of quota.

    The cluster may still show an earlier reservation than the job's latest, so a verdict names the one that it is for.

    Attributes:
        since, grants: The time and the `grants_digest` of that reservation.
        pending: The checks that have not passed.
        updates: What those that have passed add to the roles' grants.
        retry: Why the job must give its quota back, if it must.
        retry_at: When it may then be tried again.
    """

    since: float
    grants: str
    pending: tuple[str, ...] = ()
    updates: tuple[Grant, ...] = ()
    retry: Cause | None = None
    retry_at: float = 0.0

    def is_for(self, status: AdmissionStatus) -> bool:
        """The cluster keeps times in whole seconds."""
        same_time = timestamp(self.since, "seconds") == timestamp(status.since, "seconds")
        return status.holds_quota and same_time and self.grants == grants_digest(status.grants)

    def applied(self, grants: Sequence[Grant]) -> tuple[Grant, ...]:
        updates = {update.role: update for update in self.updates}
        return tuple(grant.plus(updates[grant.role]) if grant.role in updates else grant for grant in grants)


def checks_for(checks: Iterable[Check], grants: Sequence[Grant]) -> list[Check]:
    """Select the checks that apply to a job with these grants."""
    granted = {flavor for grant in grants for flavor in grant.flavors.values()}
    return [check for check in checks if not check.flavors or not granted.isdisjoint(check.flavors)]
