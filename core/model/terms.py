"""How a job is to be treated, as plugins translate its labels and the objects round it."""

from collections.abc import Mapping
from typing import NamedTuple

from moorage.core.model.base import Value
from moorage.core.model.pod import Cause
from moorage.core.model.resources import Resources, add
from moorage.core.model.tenure import Grant, Tenure
from moorage.core.model.workload import Charges, Topology


class Exchange(NamedTuple):
    """How requests become quota."""

    # The thousandths of each output that a whole unit of an input costs.
    rates: Mapping[str, Mapping[str, int]] = {}
    # Names, and prefixes of names, that cost nothing themselves.
    free: tuple[str, ...] = ()
    free_prefixes: tuple[str, ...] = ()

    def quota(self, requests: Resources) -> Resources:
        if not any(self):
            return requests
        counted = {name: amount for name, amount in requests.items() if not name.startswith(self.free_prefixes)}
        quota: Resources = {name: amount for name, amount in counted.items() if name not in self.free}
        for name, amount in counted.items():
            for output, rate in self.rates.get(name, {}).items():
                quota = add(quota, {output: -(-amount * rate * _unit(output) // (1000 * _unit(name)))})
        return quota

    def charges(self, requests: Resources, grant: Grant | None) -> Charges:
        flavors = grant.flavors if grant else {}
        quota = sorted(self.quota(requests).items()) if flavors else ()
        return tuple(((flavors[name], name), amount) for name, amount in quota if name in flavors)


class Readiness(NamedTuple):
    """In seconds: how long an admitted job's pods may take to be ready, at first and after a failure."""

    timeout: float
    recovery: float
    # The pause before it is admitted again, which doubles up to `longest`. After `retries` of them, it is ended.
    backoff: float = 60.0
    longest: float = 3600.0
    retries: int | None = None


class Terms(Value, frozen=True, kw_only=True):
    # If set, it waits for this cause.
    obstacle: Cause | None = None
    # In place of its pods' priority; and the priority that its templates imply.
    priority: int | None = None
    implied_priority: int = 0
    # In place of the job's own.
    minimum: int | None = None
    # By role, in place of the template's requests.
    sizes: Mapping[str, Resources] = {}
    # It is to get these labels and be suspended, for somebody else to admit.
    hand_over: Mapping[str, str] = {}
    # The system that is to schedule it. The `JobProjector`s are then asked about it.
    delegate: str = ""
    # The name of its group in that scheduler.
    delegate_group: str = ""

    # If set, it must be admitted to this queue. The rest applies only then.
    queue: str = ""
    # It must not run, even if it has been admitted.
    halt: Cause | None = None
    # The least count of each role that may be admitted in part.
    least: Mapping[str, int] = {}
    # The roles that it names share one domain.
    topology: Topology | None = None
    topology_roles: tuple[str, ...] = ()
    # Seconds of admission, over all its admissions.
    time_limit: float | None = None
    readiness: Readiness | None = None
    exchange: Exchange = Exchange()
    # For a job that cannot be suspended: the scheduling gate that holds its pods, and the labels that they get instead.
    gate: str = ""
    marks: Mapping[str, str] = {}
    # Its admission as the cluster has it. That counts until this process has decided otherwise.
    recorded: Tenure | None = None


def _unit(resource: str) -> int:
    return 1000 if resource == "cpu" else 1
