"""Meters what each pod holds, for budgets and chargeback.

The UsageRecords have the totals up to some time. What was used after that is in the state: in the pods that run, and in
the runs that have ended. Every replica keeps those, so whichever leads can add exactly the time that the records lack.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace
from rpds import HashTrieMap

from moorage.core.events import Started
from moorage.core.fold.queues import translate
from moorage.core.model.gpus import cost_of
from moorage.core.model.objects import Object
from moorage.core.model.queue import Pool
from moorage.core.model.usage import (
    DAY,
    USAGE_RECORD,
    Consumer,
    DayRecord,
    Period,
    Run,
    Totals,
    add_usage,
    day_of,
    unpack,
)
from moorage.core.model.workload import Member, MemberPhase
from moorage.core.policy import Policy
from moorage.core.state.cluster import ENDED_RUN, ClusterState

# A handover between replicas leaves a shorter pause, in which the watches miss nothing.
_SHORTEST_GAP_SECONDS = 1.0
# A list that ends so soon after a gap is the first after it.
_LISTING_SECONDS = 600.0
# Where no records are written, the runs are merged each time that there are so many more, and kept for the longest
# period of a budget.
_MERGE_EVERY, _UNRECORDED_SECONDS = 20_000, 32 * DAY


def note_restart(state: ClusterState, started: Started, time: float) -> ClusterState:
    """Begin to meter, or else note the time since the last record as a gap."""
    if not (state.policy.planner_version and started.policy.planner_version):
        return replace(state, metered_since=time)
    if time - state.time < _SHORTEST_GAP_SECONDS:
        return state
    recent = {key: gap for key, gap in state.usage_gaps.items() if gap.until > time - _UNRECORDED_SECONDS}
    return replace(state, usage_gaps=HashTrieMap(recent | {str(state.seq): Period(state.time, time)}))


def end_run(state: ClusterState, old: Member, new: Member | None, policy: Policy) -> ClusterState:
    """Keep the run of a pod that has ceased to count in its queue. A bind that failed is no run."""
    if old.pod.expected or (new and new.phase is MemberPhase.PENDING):
        return state
    gap = max(state.usage_gaps.values()) if state.usage_gaps else None
    end = new.pod.ended if gap and new and gap.since - 1 <= new.pod.ended < gap.until else state.time
    return _with_run(state, old.pod.key, run_of(old, state.starts[old.pod.key], end), policy)


def end_missed_run(state: ClusterState, key: str, policy: Policy) -> ClusterState:
    """End the run of a pod that went while no controller watched. It is charged until it was last known to run."""
    gap = max(state.usage_gaps.values(), default=None)
    if gap is None or state.time - gap.until > _LISTING_SECONDS or state.starts.get(key, gap.until) >= gap.until:
        return state
    state = _with_run(state, key, run_of(state.members[key], state.starts[key], gap.since), policy)
    return replace(state, starts=state.starts.remove(key))


def end_unseen_run(state: ClusterState, finished: Member, policy: Policy) -> ClusterState:
    """Keep the run of a pod that had finished when it was first seen, as after the loss of the log."""
    pod = state.pods.get(finished.pod.key)
    if not (pod and finished.membership and 0 < pod.started < pod.ended):
        return state
    return _with_run(state, pod.key, run_of(finished, pod.started, pod.ended), policy)


def run_of(member: Member, start: float, end: float) -> Run:
    pod, membership = member.pod, member.membership
    assert membership is not None
    flavors = "+".join(sorted({flavor for (flavor, _), _ in member.charges})) if member.charges else ""
    resources = {name: float(amount) for name, amount in cost_of(pod).items()}
    return Run(Consumer(membership.queue, membership.user, pod.namespace, flavors), start, end, resources, pod.node)


def _with_run(state: ClusterState, pod: str, run: Run, policy: Policy) -> ClusterState:
    key = f"{pod}/{state.seq}"
    runs = state.ended_runs.insert(key, run)
    if len(runs) % _MERGE_EVERY == 0:
        runs, key = HashTrieMap(_merged(runs.values(), state, policy)), ""
    return replace(state, ended_runs=runs, change_log=state.change_log.then(ENDED_RUN, key))


def _merged(runs: Iterable[Run], state: ClusterState, policy: Policy) -> dict[str, Run]:
    """Replace the runs by one for each consumer and day, which has their average."""
    since = max(recorded_through(state, policy), state.time - _UNRECORDED_SECONDS)
    merged, runs = {}, _in_order(runs)
    pools = translate(state, policy).pools
    for day in range(int(day_of(max(since, runs[0].start))), int(state.time) + 1, DAY):
        start, end = max(since, day), min(day + DAY, state.time)
        for at, (consumer, seconds) in enumerate(sorted(_sum(runs, start, end, state, policy, pools).items())):
            average = {name: amount / (end - start) for name, amount in seconds.items()}
            merged[f"{day}/{at}"] = Run(consumer, start, end, average)
    return merged


def drop_recorded(state: ClusterState, observed: Object[Any], policy: Policy) -> ClusterState:
    """Forget the runs and the gaps that this UsageRecord has."""
    if observed.body is None or (record := observed.body.spec).shard != (policy.record.shard or ""):
        return state
    runs = {key: run for key, run in state.ended_runs.items() if run.end > record.through}
    gaps = {key: gap for key, gap in state.usage_gaps.items() if gap.until > record.through}
    return replace(state, ended_runs=HashTrieMap(runs), usage_gaps=HashTrieMap(gaps))


def day_records(state: ClusterState) -> Iterator[DayRecord]:
    """Yield every shard's records that can be read."""
    return (each.body.spec for _, each in sorted(state.objects(USAGE_RECORD.id).items()) if each.body)


def recorded_through(state: ClusterState, policy: Policy) -> float:
    """Return the time from which this shard's usage is in the state alone."""
    shard = policy.record.shard
    own = (record.through for record in day_records(state) if shard in (None, record.shard))
    return max(own, default=state.metered_since)


def unwatched(state: ClusterState, since: float, until: float) -> list[Period]:
    """List the parts of a period in which no controller of this log watched, or whose runs may be dropped."""
    gaps = (
        Period(since, max(state.metered_since, state.time - _UNRECORDED_SECONDS)),
        *sorted(state.usage_gaps.values()),
    )
    clipped = (Period(max(gap.since, since), min(gap.until, until)) for gap in gaps)
    return [gap for gap in clipped if gap.since < gap.until]


def live_usage(state: ClusterState, policy: Policy, since: float, until: float) -> Totals:
    """Add up the running pods and the ended runs, over a period that begins no sooner than `recorded_through`."""
    members = ((state.members[key], start) for key, start in state.starts.items())
    running = (run_of(member, start, until) for member, start in members if not member.pod.expected)
    runs = _in_order((*state.ended_runs.values(), *running))
    return _sum(runs, since, until, state, policy, translate(state, policy).pools)


def usage_of_day(state: ClusterState, policy: Policy, day: float, until: float) -> Totals:
    """Return what was used in a day, up to a time that is no sooner than `recorded_through`."""
    totals: Totals = {}
    for record in (each for each in day_records(state) if day_of(each.since) == day):
        add_usage(totals, unpack(record.totals) or ())
    if (since := max(recorded_through(state, policy), day)) < (until := min(until, day + DAY)):
        add_usage(totals, live_usage(state, policy, since, until).items())
    return totals


def _in_order(runs: Iterable[Run]) -> list[Run]:
    """Sort them, since a sum of floats depends on its order and a replay must give the same."""
    return sorted(runs, key=lambda run: (run.start, run.end, run.consumer, run.node, *sorted(run.resources.items())))


def _sum(
    runs: Iterable[Run], since: float, until: float, state: ClusterState, policy: Policy, pools: Mapping[str, Pool]
) -> Totals:
    totals: Totals = {}
    places: dict[str, tuple[str, str]] = {}
    for run in runs:
        if seconds := run.seconds_within(since, until):
            consumer = run.consumer
            if node := state.nodes.get(run.node):
                if node.name not in places:
                    inside = (name for name, pool in pools.items() if pool.covers(node.labels))
                    places[node.name] = "+".join(sorted(inside)), policy.devices.model_on(node)
                consumer = consumer._replace(pool=consumer.pool or places[node.name][0], model=places[node.name][1])
            add_usage(totals, [(consumer, run.resources)], seconds)
    return totals
