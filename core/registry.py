"""The plugin registry, which builds a policy from the plugins and a config."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import pluggy

from moorage.core.config import Config, PluginConfig, convert
from moorage.core.errors import FieldError, MoorageError, did_you_mean
from moorage.core.events import PLANNER_VERSION, PluginRecord, PolicyRecord
from moorage.core.framework.eviction import Action, Budget, Consolidation, GangRelease, Preemption, Reservation, Shield
from moorage.core.framework.exports import MetricSource, Subresource
from moorage.core.framework.hookspecs import PROJECT, Hooks
from moorage.core.framework.jobs import JobKind, JobProjector, PodJobKind, Translator
from moorage.core.framework.plugin import About, Field, StateSlice, Subscriber
from moorage.core.framework.pod_keeping import PodKeeper
from moorage.core.framework.preparation import Preparer
from moorage.core.framework.queueing import QueueForest, QueueSource, Sharing, Voter
from moorage.core.framework.rules import (
    SELECTED_LABELS,
    Allotter,
    ArrayFilter,
    ArrayScorer,
    Filter,
    Precheck,
    Rule,
    Scorer,
    ScoreRule,
)
from moorage.core.framework.systems import BookingSource, NodeLabeller, System
from moorage.core.framework.tenants import LEDGER, TenantSource
from moorage.core.framework.view import Projector
from moorage.core.framework.webhooks import Converter, Delegate, Identity, Mutator, Outfitter
from moorage.core.framework.workloads import Annotator, Grouper, GroupReader, Order
from moorage.core.model.gpus import DeviceType, DeviceTypes
from moorage.core.model.objects import NAMESPACE, NODE, POD, Kind
from moorage.core.model.pod import Pod
from moorage.core.policy import Policy
from moorage.core.sharding import node_selector_of

CONTRIBUTIONS: dict[str, tuple[type, ...]] = {
    "kinds": (Kind,),
    "devices": (DeviceType,),
    "fields": (Field,),
    "slices": (StateSlice,),
    "groupers": (Grouper, GroupReader),
    "annotators": (Annotator,),
    "jobs": (JobKind, PodJobKind),
    "translators": (Translator,),
    "systems": (System, BookingSource, NodeLabeller),
    "orders": (Order,),
    "queues": (QueueSource, QueueForest),
    "sharing": (Sharing,),
    "tenants": (TenantSource,),
    "voters": (Voter,),
    "prechecks": (Precheck,),
    "filters": (Filter, ArrayFilter),
    "scorers": (Scorer, ArrayScorer),
    "allotters": (Allotter,),
    "preparers": (Preparer,),
    "tactics": (Preemption, Consolidation, Reservation, GangRelease, Action),
    "shields": (Shield, Budget),
    "projectors": (Projector, JobProjector, PodKeeper, MetricSource, Subresource),
    "webhooks": (Mutator, Converter, Delegate, Identity, Outfitter),
    "subscribers": (Subscriber,),
}
_READABLE = {*Pod.__struct_fields__, SELECTED_LABELS}
# A path may not pass through the first, nor end at the second, which have the first inside them.
_CONFIDENTIAL = {"env", "command", "args", "exec", "httpHeaders", "annotations", "managedFields"}
_ENCLOSING = {"metadata", "spec", "template", "containers", "initContainers", "ephemeralContainers", "lifecycle"}
_ENCLOSING |= {"postStart", "preStop", "livenessProbe", "readinessProbe", "startupProbe", "httpGet"}


class Registry:
    """The loaded plugins. `resolve` settles which run, as a record for the log, and `build` makes that a `Policy`.

    `devices` are the device types that every policy knows, whichever plugins run.
    """

    def __init__(self, version: str, devices: Sequence[DeviceType]) -> None:
        self._version, self._devices = version, devices
        self._versions: dict[str, str] = {}
        # One for each, since a plugin is called with its own settings, and in an order that the config sets.
        self._managers: dict[str, pluggy.PluginManager] = {}

    def register(self, name: str, plugin: object, version: str) -> None:
        manager = pluggy.PluginManager(PROJECT)
        manager.add_hookspecs(Hooks)
        with blaming(name):
            manager.register(plugin, name)
            manager.check_pending()
            for hook in (each for each in vars(Hooks) if each.startswith(PROJECT) and hasattr(plugin, each)):
                if not getattr(manager.hook, hook).get_hookimpls():
                    raise TypeError(f"{hook} lacks the decorator @hookimpl")
        self._managers[name], self._versions[name] = manager, version

    def __contains__(self, name: str) -> bool:
        return name in self._versions

    def version(self, name: str) -> str:
        return self._versions[name]

    def summary(self, name: str) -> str:
        """Return the first line of the plugin's docstring."""
        return (self._managers[name].get_plugin(name).__doc__ or "").strip().partition("\n")[0]

    def hooks(self, name: str) -> list[str]:
        """Name the hooks that the plugin implements."""
        return [hook for hook in CONTRIBUTIONS if self._hook(name, hook).get_hookimpls()]

    def ordered(self, config: Config) -> list[str]:
        """Name every registered plugin, in the order that the config gives them."""
        by_rank = sorted(self._versions, key=lambda name: (self.about(name).rank, name))
        return list(dict.fromkeys([*(name for name in config.order if name in self), *by_rank]))

    def take_up(self, serve: Collection[str] | None, delegate: Collection[str] = ()) -> list[str]:
        """Name the plugins that serve these outside systems, or all with None, and that delegate to those."""
        served = {about.serves: name for name in self._versions if (about := self.about(name)).serves}
        delegated = {about.delegates: name for name in self._versions if (about := self.about(name)).delegates}
        if both := sorted({*(serve or ())} & {*delegate}):
            raise MoorageError(f"{both[0]} cannot be both served and delegated to")
        for verb, names, known in (("serves", serve or (), served), ("delegates to", delegate, delegated)):
            for name in (name for name in names if name not in known):
                hint = did_you_mean(name, known) or f" (there are: {', '.join(sorted(known)) or 'none'})"
                raise MoorageError(f"no enabled plugin {verb} {name}{hint}")
        return [*(served[name] for name in (served if serve is None else serve)), *map(delegated.__getitem__, delegate)]

    def resolve(self, config: Config, node_selector: str = "", also: Collection[str] = ()) -> PolicyRecord:
        """Settle which plugins run and how, defaults included, so that a later change of defaults spoils no replay."""
        plugins = []
        for name in self.ordered(config):
            section = config.plugins.get(name, PluginConfig())
            # As they will be read back from the log.
            settings = msgspec.json.decode(msgspec.json.encode(self._settings(name, self._read(name, section)))) or {}
            if section.weight is not None and "scorers" not in self.hooks(name):
                raise FieldError(f"plugins.{name}.weight", "this plugin has no scorer to weigh")
            if (self.about(name).enabled or name in also) if section.enabled is None else section.enabled:
                plugins.append(PluginRecord(name, self._versions[name], section.weight, settings))
        served = (system.scheduler for plugin in plugins for system in self.systems(plugin))
        return PolicyRecord(
            version=self._version,
            planner_version=PLANNER_VERSION,
            plugins=tuple(plugins),
            scheduler_names=tuple(dict.fromkeys([*config.scheduler_names, *filter(None, served)])),
            node_selector=node_selector,
        )

    def systems(self, plugin: PluginRecord) -> list[System]:
        settings = self._settings(plugin.name, dict(plugin.settings))
        with blaming(plugin.name):
            return [each for each in self._contributions(plugin, "systems", settings) if isinstance(each, System)]

    def build(self, record: PolicyRecord) -> Policy:
        """Call every hook of the recorded plugins, and check what they contribute."""
        kinds: dict[str, Kind[Any]] = {kind.id: kind for kind in (NODE, NAMESPACE, POD)}
        found: dict[str, list[tuple[str, Any]]] = {hook: [] for hook in CONTRIBUTIONS}
        for plugin in record.plugins:
            settings = self._settings(plugin.name, dict(plugin.settings))
            with blaming(plugin.name):
                for hook in CONTRIBUTIONS:
                    for item in self._contributions(plugin, hook, settings):
                        _check(item, kinds, found)
                        found[hook].append((plugin.name, item))
                        if isinstance(kind := item.kind if isinstance(item, JobKind) else item, Kind):
                            kinds[kind.id] = _merged(kinds.get(kind.id, kind), kind)
        for _, each in found["webhooks"]:
            if isinstance(each, Delegate) and each.scheduler in record.scheduler_names:
                problem = f"{each.scheduler} is delegated to, so its pods are not ours to bind"
                raise FieldError("schedulerNames", problem)
        for hook in ("scorers", "allotters"):
            found[hook] = [(plugin, _confined(rule, plugin, found["systems"])) for plugin, rule in found[hook]]
        found["slices"] += [(plugin, LEDGER) for plugin, _ in found["tenants"][:1]]
        devices = DeviceTypes(*self._devices, *(each for _, each in found.pop("devices")))
        contributed: dict[str, Any] = {hook: tuple(items) for hook, items in found.items() if hook != "kinds"}
        selector = node_selector_of(record)
        return Policy(record=record, node_selector=selector, kinds=kinds, devices=devices, **contributed)

    def _contributions(self, plugin: PluginRecord, hook: str, settings: Any) -> Iterator[Any]:
        for items in self._hook(plugin.name, hook)(settings=settings):
            for item in items:
                if not isinstance(item, CONTRIBUTIONS[hook]):
                    wanted = " or ".join(allowed.__name__ for allowed in CONTRIBUTIONS[hook])
                    raise TypeError(f"moorage_{hook} must give {wanted}, not {type(item).__name__}")
                weighted = isinstance(item, ScoreRule) and plugin.weight is not None
                yield dataclasses.replace(item, weight=plugin.weight) if weighted else item  # type: ignore[type-var]

    def _hook(self, name: str, hook: str) -> pluggy.HookCaller:
        caller: pluggy.HookCaller = getattr(self._managers[name].hook, f"moorage_{hook}")
        return caller

    def about(self, name: str) -> About:
        with blaming(name):
            about = next(iter(self._hook(name, "about")()), About())
            if not isinstance(about, About):
                raise TypeError("moorage_about must return About")
        return about

    def _read(self, name: str, section: PluginConfig) -> dict[str, Any]:
        try:
            return self.about(name).read_settings(section.settings)
        except FieldError as error:
            raise FieldError("", f"plugins.{name}.settings.{error}") from None

    def _settings(self, name: str, given: dict[str, Any]) -> Any:
        schema, field = self.about(name).settings, f"plugins.{name}.settings"
        with blaming(name):
            known = [declared.encode_name for declared in msgspec.structs.fields(schema)] if schema else []
        refuse_unknown(given, known, field, "unknown key")
        return convert(given, schema, field) if schema else None


@contextmanager
def blaming(plugin: str) -> Iterator[None]:
    """Turn whatever is raised into a start-up error that names the plugin."""
    try:
        yield
    except Exception as error:
        raise MoorageError(f"plugin {plugin} cannot start: {type(error).__name__}: {error}") from error


def refuse_unknown(names: Iterable[str], known: Sequence[str], field: str, problem: str) -> None:
    for name in names:
        if name not in known:
            raise FieldError(f"{field}.{name}", problem + did_you_mean(name, known))


def _confined(rule: Rule, plugin: str, systems: list[tuple[str, Any]]) -> Rule:
    """Keep a scorer or an allotter from the pods of the systems that do without it."""
    spared = {each.scheduler for _, each in systems if isinstance(each, System) and plugin in each.unscored_by}

    def when(pod: Pod) -> object:
        return pod.scheduler not in spared and (rule.when is None or rule.when(pod))

    return dataclasses.replace(rule, when=when) if spared else rule


def _merged(known: Kind[Any], asked: Kind[Any]) -> Kind[Any]:
    """Combine two plugins' requests to watch the same kind."""
    kept = known if known.schema else asked
    others = (each for each in (*known.other_versions, *asked.other_versions) if each != kept.api_version)
    optional = known.optional and asked.optional
    return dataclasses.replace(kept, optional=optional, other_versions=tuple(dict.fromkeys(others)))


def _clashes(known: Kind[Any] | None, asked: Kind[Any]) -> bool:
    """Say whether a kind cannot share the watch that there is. One that needs no schema can share any."""
    return bool(known and known.schema and asked.schema and known != asked) or asked.id in (POD.id, NODE.id)


def _check(item: object, kinds: dict[str, Kind[Any]], found: dict[str, list[tuple[str, Any]]]) -> None:
    """Raise if a contribution is malformed, unsafe, or in conflict with those that were found before it."""
    match item:
        case JobKind() | PodJobKind() if any(item.name == other.name for _, other in found["jobs"]):
            raise ValueError(f"there is already a job kind named {item.name}")
        case JobKind(kind):
            _check(kind, kinds, found)
        case Mutator() if not (
            item.label or item.namespace_label or (item.name and (item.namespaces or item.annotation))
        ):
            raise ValueError("a mutator needs a label or a namespace label, since it may match only our own work")
        case QueueForest() if unwatched := [kind.id for kind in item.kinds if kind.id not in kinds]:
            raise ValueError(f"{unwatched[0]} is not watched")
        case Kind() if (item.api_version, item.name) == ("v1", "Secret"):
            raise ValueError("Secrets may not be watched, since all that is watched is logged")
        case Kind() if _clashes(kinds.get(item.id), item):
            raise ValueError(f"{item.id} is already watched with another schema; ask for a Field of it instead")
        case Field(kind) | QueueSource(kind) | BookingSource(kind=kind) | NodeLabeller(kind) if kind.id not in kinds:
            raise ValueError(f"{kind.id} is not watched")
        case Field(path=path) if _CONFIDENTIAL & set(path.split(".")) or path.split(".")[-1] in _ENCLOSING:
            raise ValueError(f"the field {path} could hold env values or commands, which never enter the log")
        case StateSlice(name) if any(name == owned.name for _, owned in found["slices"]):
            raise ValueError(f"there is already a slice named {name}")
        case Rule(reads=str()):
            raise TypeError("reads must be a tuple of names; is a comma missing?")
        case Rule(reads=reads) if reads and (unknown := sorted(set(reads) - _READABLE)):
            raise ValueError(f"reads {unknown[0]!r}, which is no field of Pod{did_you_mean(unknown[0], _READABLE)}")
