"""queues.yaml as it is written."""

import re
from collections.abc import Mapping
from typing import Annotated

import msgspec

from moorage.integrations.shared.schema import LARGEST_AMOUNT

Count = Annotated[int, msgspec.Meta(ge=0)]

_QUANTITY = re.compile(r"([0-9]{1,20})\s*(m|[kMGTPE]|[KMGTPE]i)?")
_FACTORS = {"": 1} | {prefix: 1000**power for power, prefix in enumerate("kMGTPE", start=1)}
_FACTORS |= {f"{prefix}i": 1024**power for power, prefix in enumerate("KMGTPE", start=1)}


class _Strict(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Amounts(_Strict, frozen=True):
    guaranteed: Mapping[str, str] = {}
    max: Mapping[str, str] = {}


class Limit(_Strict, frozen=True):
    limit: str = ""
    users: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    maxresources: Mapping[str, str] = {}
    maxapplications: Count = 0


class Template(_Strict, frozen=True):
    maxapplications: Count = 0
    properties: Mapping[str, str] = {}
    resources: Amounts = Amounts()


class Queue(Template, frozen=True, kw_only=True):
    name: str
    parent: bool = False
    submitacl: str = ""
    adminacl: str = ""
    limits: tuple[Limit, ...] = ()
    childtemplate: Template | None = None
    queues: "tuple[Queue, ...]" = ()


class Filter(_Strict, frozen=True):
    type: str = "allow"
    users: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()


class Rule(_Strict, frozen=True):
    name: str
    create: bool = False
    value: str = ""
    parent: "Rule | None" = None
    filter: Filter = Filter()


class NodeSorting(_Strict, frozen=True):
    type: str = "fair"
    resourceweights: Mapping[str, Annotated[float, msgspec.Meta(ge=0, le=1e9)]] = {}


class Preemption(_Strict, frozen=True):
    enabled: bool = True
    quotapreemptionenabled: bool = False


class Partition(_Strict, frozen=True):
    name: str = "default"
    nodesortpolicy: NodeSorting = NodeSorting()
    preemption: Preemption = Preemption()
    placementrules: tuple[Rule, ...] = ()
    limits: tuple[Limit, ...] = ()
    queues: tuple[Queue, ...] = ()
    usergroupresolver: Mapping[str, str] = {}


class Document(_Strict, frozen=True):
    partitions: tuple[Partition, ...]
    checksum: str = ""


def resource_name(name: str) -> str:
    return "cpu" if name == "vcore" else name


def resources(given: Mapping[str, str], path: str) -> dict[str, int]:
    """Raise ValueError, with the path. `cpu` limits nothing in YuniKorn, and a map of zeros is unset."""
    found = {}
    for name, text in given.items():
        match = _QUANTITY.fullmatch(text.strip())
        if match is None or (match[2] == "m" and name not in ("vcore", "cpu")):
            example = "2 or 500m" if name == "vcore" else "2, 500M or 4Gi"
            raise ValueError(f"{path}.{name}: {text[:64]!r} is not a whole quantity, such as {example}")
        amount = int(match[1]) * (1 if match[2] == "m" else _FACTORS[match[2] or ""] * (1000 if name == "vcore" else 1))
        if name != "cpu":
            found[resource_name(name)] = min(amount, LARGEST_AMOUNT)
    return found if any(found.values()) else {}
