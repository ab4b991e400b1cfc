"""Keeps each tenant's past usage, from the pods that each record has changed.

It goes by the pods, expected ones included, and not by their jobs, so what a deleted job leaves running still counts.
Usage outlasts the tenant's object too, so that making that anew clears nothing. What that object has recorded, as
after the loss of the log, can only raise it.
"""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from moorage.core.counters import plugin_failures
from moorage.core.events import Admit, Deleted, Event, Observed, Started
from moorage.core.framework.tenants import LEDGER, Tenant, TenantSource
from moorage.core.model.objects import POD, Object
from moorage.core.model.past_usage import Holding, PastUsage, UsageLedger
from moorage.core.model.pod import occupies_node
from moorage.core.model.resources import accrue, add
from moorage.core.model.workload import Member
from moorage.core.policy import Policy
from moorage.core.state.cluster import JOB, ClusterState

log = logging.getLogger(__name__)

# A tenant that is gone is forgotten once it has less than this of every resource.
_NEGLIGIBLE = 1e-6
# Two ways to work out one average may differ by this factor.
_ROUNDING = 1 + 1e-9


def meter_tenants(before: ClusterState, state: ClusterState, event: Event, policy: Policy) -> ClusterState:
    """Bring the ledger up to date with an event, which has turned `before` into `state`."""
    if (source := policy.tenant_source) is None:
        # One that nobody has kept for a while would be wrong.
        return replace(state, slices=state.slices.discard(LEDGER.name))
    former, now = ledger_of(state), state.time
    ledger = _with_holdings(former, _changed_holdings(before, state), now, source)
    match event:
        case Admit(workload=key) if (holding := ledger.holdings.get(key)) and key not in former.holdings:
            ledger = _with_entry_penalty(ledger, holding, now, source)
        case Observed(Object() as found) if found.kind == source.kind.id:
            if recorded := tenant_of(found, policy).recorded:
                # Of an object that is seen for the first time, all counts, since its jobs may have run on meanwhile.
                # Of any other, only what is sure to be left by now does, so a record of our own changes nothing.
                left = recorded.at(now, source.half_life) if found.key in before.objects(found.kind) else recorded
                ledger = _with_at_least(ledger, found.key, left.average, now, source)
        case Deleted(kind=source.kind.id) | Started():
            ledger = _without_the_gone(ledger, state, source)
    return state if ledger is former else replace(state, slices=state.slices.insert(LEDGER.name, ledger))


def ledger_of(state: ClusterState) -> UsageLedger:
    ledger: UsageLedger = state.slices.get(LEDGER.name, LEDGER.initial)
    return ledger


def tenant_of(found: Object[Any] | None, policy: Policy) -> Tenant:
    """Read a tenant's object. Without one, or if its plugin fails, the tenant has the defaults."""
    plugin, source = policy.tenants[0]
    try:
        tenant = source.read(found) if found else Tenant()
        return Tenant(float(tenant.weight), tenant.recorded)
    except Exception:
        plugin_failures[plugin] += 1
        log.exception("a tenant cannot be read, and has the weight 1", extra={"plugin": plugin})
        return Tenant()


def is_only_a_new_record(former: Object[Any] | None, found: Object[Any] | None, policy: Policy) -> bool:
    """Say whether all that differs in a tenant's object is its recorded usage, which no job depends on."""
    if not (former and found and policy.tenant_source and found.kind == policy.tenant_source.kind.id):
        return False
    return replace(former, extra=found.extra) == found


def _changed_holdings(before: ClusterState, state: ClusterState) -> dict[str, Holding]:
    """Return what each workload holds that has a tenant and may have changed. Only a new one's pods are all visited."""
    former, changes = ledger_of(state).holdings, state.change_log.since(before.change_log)
    if changes is None:
        keys = sorted({*state.workloads, *former})
        tenants = {key: former[key].tenant if key in former else _tenant_of_job(key, state) for key in keys}
        return {key: Holding(tenant, _held_by(key, state)) for key, tenant in tenants.items() if tenant}
    held: dict[str, dict[str, int]] = {}
    # The workloads that may have begun to hold, each with the tenant that its pods had in another, as orphans do.
    new = {key: "" for kind, key in changes if kind == JOB}
    for pod in sorted(key for kind, key in changes if kind == POD.id):
        tenant = ""
        for member, times in ((before.members.get(pod), -1), (state.members.get(pod), 1)):
            if not (member and member.charges and (key := member.workload_key)):
                continue
            if holding := former.get(key):
                accrue(held.setdefault(key, dict(holding.held)), _thousandths([member]), times)
                tenant = holding.tenant
            else:
                new[key] = new.get(key) or tenant
    changed = {key: Holding(former[key].tenant, amounts) for key, amounts in held.items()}
    for key, inherited in sorted(new.items()):
        if key not in former and (tenant := _tenant_of_job(key, state) or inherited):
            changed[key] = Holding(tenant, _held_by(key, state))
    return changed


def _tenant_of_job(key: str, state: ClusterState) -> str:
    return job_state.resolved.terms.tenant if (job_state := state.jobs.get(key)) else ""


def _held_by(key: str, state: ClusterState) -> dict[str, int]:
    if (workload_pods := state.workloads.get(key)) is None or not workload_pods.allocated:
        return {}
    return _thousandths(member for group in workload_pods.groups.values() for member in group.values())


def _thousandths(members: Iterable[Member]) -> dict[str, int]:
    """Add up the quota that these pods hold, in all flavors. Whole numbers leave no error when taken off again."""
    held: dict[str, int] = {}
    for member in members:
        for (_, name), amount in member.charges if occupies_node(member.pod) else ():
            accrue(held, {name: round(amount if name == "cpu" else amount * 1000)}, 1)
    return held


def _with_holdings(ledger: UsageLedger, new: Mapping[str, Holding], now: float, source: TenantSource) -> UsageLedger:
    former = {key: ledger.holdings[key].held if key in ledger.holdings else {} for key in new}
    if not (changed := [key for key in new if new[key].held != former[key]]):
        return ledger
    tenants, holdings = dict(ledger.tenants), {**ledger.holdings, **new}
    for key in changed:
        usage = _usage_at(tenants, new[key].tenant, now, source)
        tenants[new[key].tenant] = replace(usage, held=add(add(usage.held, former[key], -1), new[key].held))
    for key in (key for key in new if not new[key].held):
        del holdings[key]
    return UsageLedger(tenants, holdings)


def _usage_at(tenants: Mapping[str, PastUsage], tenant: str, now: float, source: TenantSource) -> PastUsage:
    return tenants.get(tenant, PastUsage(time=now)).at(now, source.half_life)


def _with_entry_penalty(ledger: UsageLedger, holding: Holding, now: float, source: TenantSource) -> UsageLedger:
    """Without this, a tenant with a backlog would get all that is free before its average had risen at all."""
    average, part = _usage_at(ledger.tenants, holding.tenant, now, source).average, source.entry_penalty
    raised = {name: average.get(name, 0) + amount / 1000 * part for name, amount in holding.held.items()}
    return _with_average(ledger, holding.tenant, raised, now, source)


def _with_at_least(
    ledger: UsageLedger, tenant: str, least: Mapping[str, float], now: float, source: TenantSource
) -> UsageLedger:
    average = _usage_at(ledger.tenants, tenant, now, source).average
    raised = {name: amount for name, amount in least.items() if amount > average.get(name, 0) * _ROUNDING}
    return _with_average(ledger, tenant, raised, now, source) if raised else ledger


def _with_average(
    ledger: UsageLedger, tenant: str, amounts: Mapping[str, float], now: float, source: TenantSource
) -> UsageLedger:
    usage = _usage_at(ledger.tenants, tenant, now, source)
    return replace(ledger, tenants={**ledger.tenants, tenant: replace(usage, average={**usage.average, **amounts})})


def _without_the_gone(ledger: UsageLedger, state: ClusterState, source: TenantSource) -> UsageLedger:
    def matters(tenant: str) -> bool:
        usage = _usage_at(ledger.tenants, tenant, state.time, source)
        return bool(usage.held) or max(usage.average.values(), default=0) > _NEGLIGIBLE

    existing = state.objects(source.kind.id)
    kept = {tenant: usage for tenant, usage in ledger.tenants.items() if tenant in existing or matters(tenant)}
    return replace(ledger, tenants=kept)
