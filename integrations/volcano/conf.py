"""volcano-scheduler.conf: its ConfigMap, its default, and what its actions and tiers mean for our plugins."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import msgspec

from moorage.core.api import Kind, Lookup, Object, View, parse_seconds
from moorage.integrations.shared.configs import load
from moorage.integrations.shared.schema import Loose

SLA = "sla-waiting-time"

_ACTIONS = ("enqueue", "allocate", "backfill", "preempt", "reclaim")
# Each plugin that is implemented, with the switches that may be turned off.
_SWITCHES = {
    "priority": ("enableJobOrder", "enableTaskOrder", "enablePreemptable"),
    "gang": ("enableJobOrder", "enableJobReady", "enableJobStarving", "enablePreemptable", "enableReclaimable"),
    "drf": ("enableJobOrder", "enablePreemptable", "enableReclaimable"),
    "proportion": ("enableJobEnqueued", "enableReclaimable"),
    "capacity": ("enableJobEnqueued", "enableReclaimable", "enableHierarchy"),
    "overcommit": ("enableJobEnqueued",),
    "binpack": ("enableNodeOrder",),
    "nodeorder": ("enableNodeOrder",),
    "sla": ("enableJobPipelined",),
    "nodegroup": ("enableHierarchy",),
    "predicates": (),
    "conformance": (),
    "network-topology-aware": (),
}
_NODE_ORDER = {"leastrequested": 1, "mostrequested": 0, "balancedresource": 1}
# What our own scorers weigh, whatever this says.
_FIXED_WEIGHTS = {"nodeaffinity": "2", "podaffinity": "2", "tainttoleration": "3", "podtopologyspread": "2"}
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class _Tier(msgspec.Struct, forbid_unknown_fields=True):
    plugins: list[dict[str, Any]] = []


class _Configuration(msgspec.Struct):
    name: str
    arguments: dict[str, Any] = {}


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    actions: str
    tiers: list[_Tier] = []
    configurations: list[_Configuration] = []
    metrics: dict[str, Any] = {}


@dataclass(frozen=True)
class Plugin:
    """One plugin's entry in the conf. `path` is its place there, for messages."""

    name: str
    tier: int
    path: str
    switches: Mapping[str, bool]
    arguments: Mapping[str, Any]

    def number(self, argument: str, default: float) -> float:
        try:
            if 0 <= (value := float(self.arguments.get(argument, default))) < math.inf:
                return value
        except (TypeError, ValueError):
            pass
        raise ValueError(f"{self.path}.arguments.{argument}: expected a number that is not negative")


class Conf:
    """A parsed and checked conf."""

    def __init__(self, text: str) -> None:
        """Raise ValueError, with the path of the bad field."""
        document = self._document = load(text, _Document)
        self.actions = [action for each in document.actions.split(",") if (action := each.strip())]
        found = (
            _plugin(given, tier, f"tiers[{tier}].plugins[{at}]")
            for tier, each in enumerate(document.tiers)
            for at, given in enumerate(each.plugins)
        )
        self.plugins = {plugin.name: plugin for plugin in found}
        if "proportion" in self.plugins and "capacity" in self.plugins:
            raise ValueError(f"{self.plugins['capacity'].path}: capacity replaces proportion, and cannot go with it")
        self.shares_by = next((name for name in ("proportion", "capacity") if name in self.plugins), "")
        self.hierarchy = self.on("capacity", "enableHierarchy", default=False)
        factor = self._number("overcommit", "overcommit-factor", 1.2)
        self.overcommit = factor if factor >= 1 else 1.2
        self.sla = self._sla()
        self.node_order = {
            name: self._number("nodeorder", f"{name}.weight", weight) * self.on("nodeorder", "enableNodeOrder")
            for name, weight in _NODE_ORDER.items()
        }
        self.binpack = self._number("binpack", "binpack.weight", 1) * self.on("binpack", "enableNodeOrder")
        self.packed = self._packed()
        self.strict_groups = self._truth("nodegroup", "strict", default=True)
        self.ranks_groups = self._truth("nodegroup", "enablePreferredOrder", default=False)

    def on(self, plugin: str, switch: str, *, default: bool = True) -> bool:
        """Say whether the plugin is listed, with this switch on."""
        return plugin in self.plugins and self.plugins[plugin].switches.get(switch, default)

    @property
    def preempts(self) -> bool:
        return "preempt" in self.actions and self.on("priority", "enablePreemptable")

    @property
    def preempts_minimums(self) -> bool:
        return self.preempts and not self.spares_minimums("enablePreemptable", "priority")

    @property
    def reclaims(self) -> bool:
        return "reclaim" in self.actions and self.on(self.shares_by, "enableReclaimable")

    @property
    def evicts_for_minimums_only(self) -> bool:
        """Whether gang has a say in which groups are starving. The first tier that has it, or priority, decides."""
        if not (self.on("gang", "enableJobStarving") and self.on("gang", "enableJobReady")):
            return False
        return self.plugins["gang"].tier <= self.plugins.get("priority", self.plugins["gang"]).tier

    def spares_minimums(self, switch: str, decider: str) -> bool:
        """Say whether gang keeps the decider from taking a group's minimum. Gang has a say only in its own tier."""
        gang, other = self.plugins.get("gang"), self.plugins.get(decider)
        return bool(gang and other and self.on("gang", switch) and gang.tier == other.tier)

    def remarks(self) -> Iterator[str]:
        """Yield a warning for each setting that has no effect here."""
        yield from (f"the action {action} is not implemented" for action in self.actions if action not in _ACTIONS)
        for name, there in (("allocate", self.actions), ("predicates", self.plugins), ("conformance", self.plugins)):
            if name not in there:
                yield f"{name} is left out, but is always on"
        for at, each in enumerate(self._document.configurations):
            yield from (f"configurations[{at}].arguments.{name} is not implemented" for name in each.arguments)
        if self._document.metrics:
            yield "metrics is not implemented"
        for plugin in self.plugins.values():
            yield from self._remarks_on(plugin)
        if "preempt" in self.actions and self.on("drf", "enablePreemptable"):
            yield f"{self.plugins['drf'].path}: drf orders jobs, but picks no victims"

    def _remarks_on(self, plugin: Plugin) -> Iterator[str]:
        if plugin.name not in _SWITCHES:
            yield f"{plugin.path}: the plugin {plugin.name} is not implemented"
            return
        for switch, on in plugin.switches.items():
            if on == (switch == "enableHierarchy") and switch not in _SWITCHES[plugin.name]:
                yield f"{plugin.path}.{switch} is not implemented for {plugin.name}"
        read = {
            "overcommit": ["overcommit-factor"],
            "sla": [SLA],
            "nodegroup": ["strict", "enablePreferredOrder"],
            "nodeorder": [f"{name}.weight" for name in _NODE_ORDER],
            "binpack": ["binpack.weight", "binpack.resources", *map(_weight_of, self.packed)],
        }
        for name, value in plugin.arguments.items():
            if name not in read.get(plugin.name, ()) and _FIXED_WEIGHTS.get(name.removesuffix(".weight")) != value:
                yield f"{plugin.path}.arguments.{name} is not implemented"

    def _number(self, plugin: str, argument: str, default: float) -> float:
        return self.plugins[plugin].number(argument, default) if plugin in self.plugins else default

    def _truth(self, plugin: str, argument: str, *, default: bool) -> bool:
        given = self.plugins[plugin].arguments.get(argument, default) if plugin in self.plugins else default
        if (truth := _TRUTHS.get(str(given).lower())) is None:
            raise ValueError(f"{self.plugins[plugin].path}.arguments.{argument}: expected true or false")
        return truth

    def _sla(self) -> float:
        if not (self.on("sla", "enableJobPipelined") and SLA in (plugin := self.plugins["sla"]).arguments):
            return math.inf
        try:
            return parse_seconds(str(plugin.arguments[SLA]))
        except ValueError as error:
            raise ValueError(f"{plugin.path}.arguments.{SLA}: {error}") from None

    def _packed(self) -> dict[str, float]:
        listed = self.plugins["binpack"].arguments.get("binpack.resources", "") if "binpack" in self.plugins else ""
        names = ["cpu", "memory", *filter(None, map(str.strip, str(listed).split(",")))]
        return {name: self._number("binpack", _weight_of(name), 1) for name in names}


def _weight_of(resource: str) -> str:
    return f"binpack.{resource}" if resource in ("cpu", "memory") else f"binpack.resources.{resource}"


def _plugin(given: Mapping[str, Any], tier: int, path: str) -> Plugin:
    name, arguments = given.get("name"), given.get("arguments", {})
    if not isinstance(name, str):
        raise ValueError(f"{path}.name: required, as text")
    if not isinstance(arguments, dict):
        raise ValueError(f"{path}.arguments: expected a mapping")
    switches = {}
    for key in sorted(given.keys() - {"name", "arguments"}):
        if not key.startswith("enable"):
            raise ValueError(f"{path}.{key}: unknown key")
        if (on := _TRUTHS.get(str(given[key]).lower())) is None:
            raise ValueError(f"{path}.{key}: expected true or false")
        switches[key] = on
    return Plugin(name, tier, path, switches, arguments)


KEY = "volcano-scheduler.conf"
_DEFAULT = """
actions: enqueue, allocate, backfill
tiers:
- plugins: [{name: priority}, {name: gang}, {name: conformance}]
- plugins: [{name: overcommit}, {name: drf}, {name: predicates}, {name: proportion}, {name: nodeorder}]
"""
_parse = lru_cache(maxsize=8)(Conf)


class _ConfigMap(Loose, frozen=True):
    data: Mapping[str, str] = {}

    def __post_init__(self) -> None:
        if KEY not in self.data:
            raise ValueError(f"data: it has no key {KEY}")
        try:
            _parse(self.data[KEY])
        except ValueError as error:
            raise ValueError(f"{KEY}: {error}") from None


@dataclass(frozen=True)
class ConfSource:
    """The ConfigMap that has the conf."""

    namespace: str
    name: str

    @cached_property
    def kind(self) -> Kind[_ConfigMap]:
        only = f"{self.namespace}/{self.name}"
        return Kind("v1", "ConfigMap", "configmaps", schema=_ConfigMap, only=only, remarks=_remarks)

    def read(self, lookup: Lookup | View) -> Conf:
        return _conf_in(lookup.get(self.kind, self.name, self.namespace))

    def problem(self, lookup: Lookup) -> str:
        """Say why there is no conf to go by, which happens if the first one that was seen is refused."""
        found = lookup.get(self.kind, self.name, self.namespace)
        return f"ConfigMap {found.key} is refused: {found.problem}" if found and found.body is None else ""


def _conf_in(found: Object[_ConfigMap] | None) -> Conf:
    return _parse(found.body.data[KEY] if found and found.body else _DEFAULT)


def _remarks(found: Object[_ConfigMap]) -> Iterator[str]:
    return (f"{KEY}: {remark}" for remark in _conf_in(found).remarks())
