"""Places a pod where its volumes are or can be made, and has its claims bound before it is."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import msgspec

from moorage.core.api import (
    About,
    Allotter,
    ArrayFilter,
    Depends,
    Kind,
    Mask,
    Nodes,
    Pod,
    Precheck,
    Preparer,
    Refusal,
    Translator,
    View,
    hookimpl,
    nobody,
    parse_seconds,
)
from moorage.plugins.volumes import claims, matching
from moorage.plugins.volumes.matching import VolumeMatcher
from moorage.plugins.volumes.objects import ATTACHMENT, CAPACITY, CLAIM, CLASS, CSI_NODE, DRIVER, VOLUME

_READS = ("namespace", "volume_claims")
_MATCHED_BY = (CLAIM, VOLUME, CLASS, DRIVER, CAPACITY)


class Settings(msgspec.Struct, frozen=True):
    """How long a decided pod may wait for its claims to be bound."""

    timeout: str | float = "10m"

    def __post_init__(self) -> None:
        if parse_seconds(self.timeout) < 1:
            raise ValueError("timeout must be at least 1s")


@hookimpl
def moorage_about() -> About:
    return About(rank=130, settings=Settings)


@hookimpl
def moorage_kinds() -> list[Kind[Any]]:
    return [*_MATCHED_BY, CSI_NODE, ATTACHMENT]


@hookimpl
def moorage_translators() -> list[Translator]:
    return [Translator(claims.keep_within_reach)]


@hookimpl
def moorage_prechecks() -> list[Precheck]:
    return [
        # Apart from the other, since reading the uid gives each pod a shape of its own.
        Precheck(claims.check_ownership, when=claims.ephemeral_claims, reads=(*_READS, "uid"), uses=(CLAIM,)),
        Precheck(claims.check_usable, when=_has_claims, reads=_READS, uses=(CLAIM, VOLUME, CLASS)),
    ]


@hookimpl
def moorage_filters() -> list[ArrayFilter]:
    rule = partial(ArrayFilter, when=_has_claims, reads=_READS, helped_by=nobody)
    return [
        rule(claims.check_reach, uses=(CLAIM, VOLUME), depends=Depends.NODE),
        rule(claims.check_exclusive, uses=(CLAIM,), depends=Depends.TOPOLOGY),
        rule(_check_unbound, uses=_MATCHED_BY, depends=Depends.TOPOLOGY),
        rule(claims.check_attach_limits, uses=(CLAIM, VOLUME, CLASS, CSI_NODE, ATTACHMENT), depends=Depends.LOAD),
    ]


@hookimpl
def moorage_allotters() -> list[Allotter]:
    return [Allotter(_allot, when=_has_claims, reads=_READS, uses=_MATCHED_BY)]


@hookimpl
def moorage_preparers(settings: Settings) -> list[Preparer]:
    return [Preparer(matching.prepare, when=_has_claims, seconds=parse_seconds(settings.timeout))]


def _has_claims(pod: Pod) -> object:
    return pod.volume_claims


def _check_unbound(pod: Pod, nodes: Nodes, view: View) -> Iterator[tuple[Refusal, Mask]]:
    yield from VolumeMatcher(pod, nodes, view).refusals


def _allot(pod: Pod, nodes: Nodes, view: View) -> Mapping[str, str]:
    return VolumeMatcher(pod, nodes, view).allotment()
