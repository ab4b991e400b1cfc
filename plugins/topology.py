"""Keeps a gang in one domain of moorage.dev/topology-required, and if it can, of moorage.dev/topology-preferred."""

import re
from functools import partial
from typing import Annotated

import msgspec
from msgspec.structs import replace

from moorage.core.api import About, Annotator, Membership, Topology, hookimpl
from moorage.plugins.keys import key_annotator

_MOST_LEVELS = 16
_LABEL = r"([a-z0-9][-a-z0-9.]{0,252}/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"


class Settings(msgspec.Struct, frozen=True):
    """The plugin's settings.

    Attributes:
        levels: The cluster's node labels from wide to narrow. A gang that names one of them is then packed by the
            others too.
    """

    levels: Annotated[
        tuple[Annotated[str, msgspec.Meta(pattern=f"^{_LABEL}$")], ...], msgspec.Meta(max_length=_MOST_LEVELS)
    ] = ()


@hookimpl
def moorage_about() -> About:
    return About(rank=45, settings=Settings)


@hookimpl
def moorage_annotators(settings: Settings) -> list[Annotator]:
    return [
        key_annotator("topology-required", partial(_require, levels=settings.levels)),
        key_annotator("topology-preferred", partial(_prefer, levels=settings.levels)),
    ]


def _require(membership: Membership, text: str, levels: tuple[str, ...]) -> Membership:
    required = _labels(text)
    if required[-1] not in levels:
        return replace(membership, topology=Topology(required))
    return replace(membership, topology=Topology(required, levels[levels.index(required[-1]) + 1 :]))


def _prefer(membership: Membership, text: str, levels: tuple[str, ...]) -> Membership:
    required, preferred = (membership.topology or Topology()).required, _labels(text)
    if len(preferred) == 1 and preferred[0] in levels:
        preferred = levels[: levels.index(preferred[0]) + 1]
    others = tuple(label for label in preferred if label not in required)
    return replace(membership, topology=Topology(required, others))


def _labels(text: str) -> tuple[str, ...]:
    labels = [label.strip() for label in text.split(",", _MOST_LEVELS)]
    if len(labels) > _MOST_LEVELS:
        raise ValueError(f"it has more than {_MOST_LEVELS} levels")
    for label in labels:
        if not re.fullmatch(_LABEL, label):
            raise ValueError(f"{label[:64]!r} is not the key of a node label, such as topology.kubernetes.io/zone")
    return tuple(dict.fromkeys(labels))
