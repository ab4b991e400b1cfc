"""Admission fair sharing: each LocalQueue is a tenant, whose past usage is kept in its status and read back."""

import math
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec

from moorage.core.api import (
    Field,
    Object,
    PastUsage,
    Tenant,
    TenantSource,
    View,
    format_amount,
    parse_amount,
    timestamp,
)
from moorage.integrations.kueue.objects import LOCAL_QUEUE, LocalQueueSpec, RawObject, spec_of
from moorage.integrations.kueue.settings import AdmissionFairSharing
from moorage.integrations.shared.schema import Loose, Quantity

RECORD = Field(LOCAL_QUEUE, "status.fairSharing.admissionFairSharingStatus")

# A larger figure is cut to this, so that sums stay finite.
_MOST_THOUSANDTHS = 10**24


class _Record(Loose, frozen=True):
    last_update: datetime
    consumed_resources: Mapping[str, Quantity] | None = None


def tenant_source(sharing: AdmissionFairSharing) -> TenantSource:
    return TenantSource(
        kind=LOCAL_QUEUE,
        read=_tenant_of,
        half_life=sharing.half_life,
        interval=max(sharing.interval, 1),
        entry_penalty=1 - 0.5 ** (sharing.interval / sharing.half_life),
        weights=sharing.resource_weights,
    )


def usage_status(local: Object[RawObject], view: View) -> dict[str, Any]:
    """Return the LocalQueue's `status.fairSharing`. Figures are rounded down, lest reading them back raise any."""
    usage = view.past_usage(local.key)
    consumed = {name: _quantity(name, amount) for name, amount in usage.average.items()}
    record = {"consumedResources": consumed, "lastUpdate": timestamp(usage.time or local.created, "seconds")}
    return {"admissionFairSharingStatus": record}


def _quantity(resource: str, amount: float) -> str:
    # Written as CPU, an amount is in thousandths. Those of a byte would only be hard to read.
    thousandths = math.floor(amount * 1000)
    return str(thousandths // 1000) if "memory" in resource else format_amount("cpu", thousandths)


def _tenant_of(local: Object[RawObject]) -> Tenant:
    try:
        weight = parse_amount("cpu", spec_of(local, LocalQueueSpec).fair_sharing.weight) / 1000
    except (ValueError, OverflowError):
        # It is inactive, and its status says why.
        weight = 1
    return Tenant(weight, _recorded(local))


def _recorded(local: Object[RawObject]) -> PastUsage | None:
    try:
        record = msgspec.convert(local.extra.get(RECORD.path), _Record)
        amounts = {name: parse_amount("cpu", each) for name, each in (record.consumed_resources or {}).items()}
    except ValueError:
        # It is written anew within seconds.
        return None
    average = {name: min(amount, _MOST_THOUSANDTHS) / 1000 for name, amount in sorted(amounts.items())}
    return PastUsage(time=record.last_update.timestamp(), average=average)
