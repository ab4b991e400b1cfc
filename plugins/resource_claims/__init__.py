"""Allocates the devices of Dynamic Resource Allocation (DRA) claims, and writes that on the claims before the bind."""

from functools import partial
from typing import Any

import msgspec

from moorage.core.api import (
    DEVICE_CLASS,
    DEVICE_TAINT_RULE,
    DRA_KINDS,
    RESOURCE_CLAIM,
    RESOURCE_SLICE,
    About,
    Allotter,
    ArrayFilter,
    Depends,
    Filter,
    Kind,
    Pod,
    Precheck,
    Preparer,
    Scorer,
    hookimpl,
    nobody,
    parse_seconds,
)
from moorage.plugins.resource_claims import binding, rules, selectors

_READS = ("devices", "allotted")
_INVENTORY = (DEVICE_CLASS, RESOURCE_SLICE, DEVICE_TAINT_RULE)


class Settings(msgspec.Struct, frozen=True):
    """How long a decided pod may wait for its claims: to be generated, or for their devices' binding conditions."""

    timeout: str | float = "10m"

    def __post_init__(self) -> None:
        if parse_seconds(self.timeout) < 1:
            raise ValueError("timeout must be at least 1s")


@hookimpl
def moorage_about() -> About:
    # Before `resources`, which would only say that a node has too few.
    return About(rank=145, settings=Settings)


@hookimpl
def moorage_kinds() -> list[Kind[Any]]:
    return list(DRA_KINDS)


@hookimpl
def moorage_prechecks() -> list[Precheck]:
    return [
        Precheck(rules.check_claims, when=lambda pod: pod.devices and pod.devices.waits, reads=("devices",)),
        Precheck(selectors.check, when=selectors.could_fail, reads=("devices", "node_terms"), uses=_INVENTORY),
    ]


@hookimpl
def moorage_filters() -> list[Filter | ArrayFilter]:
    local = partial(Filter, when=_is_local, reads=_READS, helped_by=nobody)
    return [
        local(rules.check_empty_node, depends=Depends.NODE),
        local(rules.check_node, depends=Depends.LOAD),
        ArrayFilter(
            rules.check_across_nodes,
            when=_crosses_nodes,
            reads=_READS,
            uses=(*_INVENTORY, RESOURCE_CLAIM),
            depends=Depends.TOPOLOGY,
            helped_by=nobody,
        ),
    ]


@hookimpl
def moorage_scorers() -> list[Scorer]:
    # An earlier alternative is worth more than all that packing can give.
    scorer = partial(Scorer, rules.score, reads=_READS, weight=10)
    return [
        scorer(when=lambda pod: _has_alternatives(pod) and _is_local(pod), depends=Depends.LOAD),
        scorer(when=lambda pod: _has_alternatives(pod) and _crosses_nodes(pod), depends=Depends.TOPOLOGY),
    ]


@hookimpl
def moorage_allotters() -> list[Allotter]:
    return [Allotter(rules.allot, when=lambda pod: pod.devices, reads=_READS)]


@hookimpl
def moorage_preparers(settings: Settings) -> list[Preparer]:
    seconds = parse_seconds(settings.timeout)
    return [Preparer(binding.prepare, when=lambda pod: pod.devices, seconds=seconds, undo=binding.undo)]


def _is_local(pod: Pod) -> bool:
    return bool(pod.devices and not pod.devices.crosses_nodes)


def _crosses_nodes(pod: Pod) -> bool:
    return bool(pod.devices and pod.devices.crosses_nodes)


def _has_alternatives(pod: Pod) -> bool:
    return any(len(each) > 1 for claim in (pod.devices.claims if pod.devices else ()) for each in claim.requests)
