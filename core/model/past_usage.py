"""A tenant's past usage: a moving average of what its jobs have held, in which the older counts for less."""

from collections.abc import Mapping

from msgspec.structs import replace

from moorage.core.model.base import Value


class PastUsage(Value, frozen=True, kw_only=True):
    """The `average` as it was at `time`, in cores, bytes or devices, and the thousandths of those `held` ever since.

    Any later average follows from those, so nothing need be logged as time passes, and no job is too short to count.
    """

    time: float
    average: Mapping[str, float] = {}
    held: Mapping[str, int] = {}

    @property
    def present(self) -> dict[str, float]:
        """What is held, in the units of the average."""
        return {name: amount / 1000 for name, amount in self.held.items()}

    def at(self, time: float, half_life: float) -> "PastUsage":
        """Return it as of a later time. An earlier one changes nothing."""
        if time <= self.time:
            return self
        kept, present = 0.5 ** ((time - self.time) / half_life), self.present
        average = {
            name: self.average.get(name, 0) * kept + present.get(name, 0) * (1 - kept)
            for name in sorted({*self.average, *self.held})
        }
        return replace(self, time=time, average=average)


class Holding(Value, frozen=True):
    """The quota that a workload holds, in thousandths, and the tenant that it got that for. No edit changes whose."""

    tenant: str
    held: Mapping[str, int]


class UsageLedger(Value, frozen=True):
    """The past usage of each tenant, and the holding of each workload that counts in that."""

    tenants: Mapping[str, PastUsage] = {}
    holdings: Mapping[str, Holding] = {}
