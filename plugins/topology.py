"""Keeps a gang in one domain of moorage.dev/topology-required, and if it can, of moorage.dev/topology-preferred.

moorage.dev/topology-slices and moorage.dev/topology-roles give runs of its ranks, and its roles, a domain each.
"""

import re
from functools import partial
from typing import Annotated

import msgspec
from msgspec.structs import replace

from moorage.core.api import About, Annotator, Membership, PodSetGroup, Slice, Topology, hookimpl
from moorage.plugins.keys import key_annotator

_MOST_LEVELS = 16
_MOST_SLICES, _MOST_GROUPS = 3, 32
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
        key_annotator("topology-slices", partial(_slice, levels=settings.levels)),
        key_annotator("topology-roles", partial(_group, levels=settings.levels)),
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


def _slice(membership: Membership, text: str, levels: tuple[str, ...]) -> Membership:
    slices = []
    for labels, size in _entries(text, _MOST_SLICES, "rack=4"):
        if not re.fullmatch("[1-9][0-9]{0,8}", size):
            raise ValueError(f"{size[:64]!r} is no number of pods")
        slices.append(Slice(_with_wider(_labels(labels), levels), int(size)))
    return replace(membership, topology=replace(membership.topology or Topology(), slices=tuple(slices)))


def _group(membership: Membership, text: str, levels: tuple[str, ...]) -> Membership:
    whole, known, groups = membership.topology or Topology(), [each.name for each in membership.pod_sets], []
    for roles, labels in _entries(text, _MOST_GROUPS, "leader+worker=rack"):
        names = tuple(name.strip() for name in roles.split("+"))
        if unknown := [name for name in names if name not in known]:
            has = f"has only {', '.join(known[:8])}" if known else "is not divided into roles"
            raise ValueError(f"{unknown[0][:64]!r} is no role of its gang, which {has}")
        groups.append(PodSetGroup(names, Topology(_with_wider(_labels(labels), levels), slices=whole.slices)))
    return replace(membership, topology=replace(whole, groups=tuple(groups)))


def _entries(text: str, most: int, example: str) -> list[tuple[str, str]]:
    """Split entries such as `a=b; c=d`."""
    entries = [entry.partition("=") for entry in text.split(";", most)]
    if len(entries) > most or not all(sign for _, sign, _ in entries):
        raise ValueError(f"it must be up to {most} entries such as {example}, with semicolons between them")
    return [(left.strip(), right.strip()) for left, _, right in entries]


def _with_wider(labels: tuple[str, ...], levels: tuple[str, ...]) -> tuple[str, ...]:
    """Add the cluster's wider levels to one that is named alone, since its values may recur."""
    return levels[: levels.index(labels[0]) + 1] if len(labels) == 1 and labels[0] in levels else labels


def _labels(text: str) -> tuple[str, ...]:
    labels = [label.strip() for label in text.split(",", _MOST_LEVELS)]
    if len(labels) > _MOST_LEVELS:
        raise ValueError(f"it has more than {_MOST_LEVELS} levels")
    for label in labels:
        if not re.fullmatch(_LABEL, label):
            raise ValueError(f"{label[:64]!r} is not the key of a node label, such as topology.kubernetes.io/zone")
    return tuple(dict.fromkeys(labels))
