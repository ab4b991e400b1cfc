"""queues.yaml, checked and with what each queue inherits; and its two ConfigMaps, of which the second overlays."""

import base64
import binascii
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from moorage.core.api import Kind, Lookup, Object, Resources, View, parse_seconds
from moorage.integrations.shared.configs import load
from moorage.integrations.shared.schema import Loose
from moorage.integrations.yunikorn import schema
from moorage.integrations.yunikorn.identity import User
from moorage.integrations.yunikorn.keys import ROOT
from moorage.integrations.yunikorn.rules import check_rule, fixed_path

NAME = re.compile(r"[a-zA-Z0-9_:#/@-]{1,64}")

_DEEPEST = 30
_SORT, _SORT_BY_PRIORITY, _DELAY = "application.sort.policy", "application.sort.priority", "preemption.delay"
_PRIORITY, _OFFSET, _PREEMPTION = "priority.policy", "priority.offset", "preemption.policy"
_CHOICES = {
    _SORT: ("fifo", "fair"),
    _SORT_BY_PRIORITY: ("enabled", "disabled"),
    _PRIORITY: ("default", "fence"),
    _PREEMPTION: ("default", "fence", "disabled"),
}


class Limit(NamedTuple):
    """The most that one user or group may have in a queue. Zero applications means no limit."""

    resources: Resources
    applications: int


@dataclass(frozen=True)
class QueueEntry:
    """A queue of the file with what it inherits, or the template of the dynamic queues below one.

    Attributes:
        user_limits, group_limits: By name, or `*`.
        users, groups: Who may submit to it, by its own lists or those above it.
    """

    path: str
    leaf: bool = True
    guaranteed: Resources = field(default_factory=dict)
    most: Resources = field(default_factory=dict)
    applications: int = 0
    fair: bool = False
    by_priority: bool = True
    offset: int = 0
    priority_fence: bool = False
    preemption: str = "default"
    delay: float = 30.0
    user_limits: Mapping[str, Limit] = field(default_factory=dict)
    group_limits: Mapping[str, Limit] = field(default_factory=dict)
    users: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()
    template: "QueueEntry | None" = None

    def admits(self, who: User) -> bool:
        admits_all = "*" in self.users or "*" in self.groups
        return admits_all or who.user in self.users or not self.groups.isdisjoint(who.groups)


class Config:
    """A parsed and checked queues.yaml. `remarks` has a warning for each setting that has no effect here."""

    def __init__(self, text: str) -> None:
        """Raise ValueError, with the path of the bad field."""
        self.remarks: list[str] = []
        self.entries: dict[str, QueueEntry] = {}
        partition, path = self._partition(load(text, schema.Document))
        self.rules = partition.placementrules or (schema.Rule("provided"),)
        for at, rule in enumerate(partition.placementrules):
            check_rule(rule, f"{path}.placementrules[{at}]")
        sorting = partition.nodesortpolicy
        if sorting.type not in ("", "fair", "binpacking"):
            raise ValueError(f"{path}.nodesortpolicy.type: expected fair or binpacking")
        self.packs, self.preempts = sorting.type == "binpacking", partition.preemption.enabled
        weights = sorting.resourceweights or {"vcore": 1, "memory": 1}
        self.node_weights = {schema.resource_name(name): weight for name, weight in weights.items()}
        unread = {"preemption.quotapreemptionenabled": partition.preemption.quotapreemptionenabled}
        unread["usergroupresolver"] = bool(partition.usergroupresolver.get("type"))
        self.remarks += [f"{path}.{name} is not implemented" for name, given in unread.items() if given]
        self._add_root(partition, path)
        for at, rule in enumerate(partition.placementrules):
            self._check_target(fixed_path(rule), f"{path}.placementrules[{at}]", create=rule.create)
        self.has_limits = any(entry.user_limits or entry.group_limits for entry in self.entries.values())

    def ancestry(self, path: str) -> Iterator[QueueEntry]:
        """Yield the queues of the file that are at or above this path, the nearest first."""
        while path:
            if entry := self.entries.get(path):
                yield entry
            path = path.rpartition(".")[0]

    def entry(self, path: str) -> QueueEntry:
        """Return the queue at this path. One that is not in the file is a leaf, made from the template above it."""
        nearest = next(self.ancestry(path))
        return nearest if nearest.path == path else replace(nearest.template or QueueEntry(""), path=path)

    def _check_target(self, path: str, where: str, *, create: bool) -> None:
        if (nearest := next(self.ancestry(path), None)) is None:
            return
        # YuniKorn lets a rule name a parent that is one only by having children, and passes over it.
        if path == ROOT or (nearest.leaf and nearest.path != path):
            raise ValueError(f"{where}: {path} {'would be below a leaf' if nearest.leaf else 'is not a leaf'}")
        if nearest.path != path and not create:
            raise ValueError(f"{where}: there is no queue {path}, and create is false")

    def _partition(self, document: schema.Document) -> tuple[schema.Partition, str]:
        ours = [at for at, each in enumerate(document.partitions) if each.name.lower() in ("default", "")]
        if len(ours) != 1:
            raise ValueError("partitions: exactly one must be named default")
        others = (at for at in range(len(document.partitions)) if at not in ours)
        self.remarks += [f"partitions[{at}]: only the partition default is used" for at in others]
        return document.partitions[ours[0]], f"partitions[{ours[0]}]"

    def _add_root(self, partition: schema.Partition, path: str) -> None:
        if not (given := partition.queues):
            raise ValueError(f"{path}.queues: required")
        where = path
        if len(given) == 1 and given[0].name.lower() == ROOT:
            root, where = given[0], f"{path}.queues[0]"
        else:
            root = schema.Queue(name=ROOT, queues=given)
        if root.resources != schema.Amounts():
            raise ValueError(f"{where}.resources: root has the whole cluster, and may set none")
        if root.limits and partition.limits and root.limits != partition.limits:
            raise ValueError(f"{path}.limits: they differ from those of the root queue, which they stand for")
        limits, limits_at = (root.limits, where) if root.limits else (partition.limits, path)
        entry = self._entry(root, QueueEntry("", leaf=False), where)
        self._add(root, self._with_limits(replace(entry, path=ROOT, leaf=False), limits, limits_at), {}, where)

    def _add(self, queue: schema.Queue, entry: QueueEntry, ceiling: Resources, where: str) -> Counter[str]:
        """Return what it guarantees, itself or below it. `ceiling` is the least maximum above it."""
        _check_within(entry.guaranteed, entry.most, f"{where}.resources.guaranteed", "its max")
        _check_within(entry.most, ceiling, f"{where}.resources.max", "the max above it")
        self.entries[entry.path], below, ceiling = entry, Counter[str](), {**ceiling, **entry.most}
        if entry.path.count(".") >= _DEEPEST:
            raise ValueError(f"{where}: it is more than {_DEEPEST} levels deep")
        for at, child in enumerate(queue.queues):
            here = f"{where}.queues[{at}]"
            own = self._with_limits(self._entry(child, entry, here), child.limits, here)
            if own.path in self.entries:
                raise ValueError(f"{here}.name: {child.name} is there twice")
            if entry.applications and not 0 < own.applications <= entry.applications:
                raise ValueError(f"{here}.maxapplications: it must be from 1 to its parent's {entry.applications}")
            below += self._add(child, own, ceiling, here)
        for bounds, whose in ((entry.guaranteed, "its guaranteed"), (ceiling, "its max")):
            _check_within(below, bounds, f"{where}.queues", whose, what="their guarantees together are")
        return Counter(entry.guaranteed) | below

    def _entry(self, queue: schema.Queue, parent: QueueEntry, where: str) -> QueueEntry:
        if not NAME.fullmatch(queue.name):
            raise ValueError(f"{where}.name: {queue.name[:80]!r} is not 1 to 64 of a-z, A-Z, 0-9 and _:#/@-")
        users, groups = parent.users, parent.groups
        for name, acl in (("submitacl", queue.submitacl), ("adminacl", queue.adminacl)):
            if len(lists := ["*"] if acl.strip() == "*" else acl.rstrip().split(" ")) > 2:
                raise ValueError(f"{where}.{name}: expected users and groups, as two lists with one space between")
            users, groups = (
                known | set(filter(None, each.split(",")))
                for known, each in zip((users, groups), [*lists, ""], strict=False)
            )
        inherited = QueueEntry(
            f"{parent.path}.{queue.name.lower()}",
            leaf=not (queue.parent or queue.queues),
            fair=parent.fair,
            by_priority=parent.by_priority,
            delay=parent.delay,
            preemption="disabled" if parent.preemption == "disabled" else "default",
            users=users,
            groups=groups,
            template=self._with_template(QueueEntry(""), queue.childtemplate, f"{where}.childtemplate")
            if queue.childtemplate
            else parent.template,
        )
        return self._with_template(inherited, queue, where)

    def _with_template(self, entry: QueueEntry, given: schema.Template, where: str) -> QueueEntry:
        properties = dict(self._properties(given.properties, f"{where}.properties"))
        return replace(
            entry,
            guaranteed=self._resources(given.resources.guaranteed, f"{where}.resources.guaranteed"),
            most=self._resources(given.resources.max, f"{where}.resources.max"),
            applications=given.maxapplications,
            fair=properties[_SORT] == "fair" if _SORT in properties else entry.fair,
            by_priority=properties[_SORT_BY_PRIORITY] == "enabled"
            if _SORT_BY_PRIORITY in properties
            else entry.by_priority,
            offset=int(properties.get(_OFFSET, 0)),
            priority_fence=properties.get(_PRIORITY) == "fence",
            preemption=properties.get(_PREEMPTION, entry.preemption),
            delay=parse_seconds(properties[_DELAY]) if _DELAY in properties else entry.delay,
        )

    def _properties(self, given: Mapping[str, str], where: str) -> Iterator[tuple[str, str]]:
        """Yield the known properties. YuniKorn takes the default for a value that it cannot read, and so do we."""
        for name, text in given.items():
            value = text if name == _SORT else text.strip().lower()
            if name not in (*_CHOICES, _OFFSET, _DELAY):
                self.remarks.append(f"{where}.{name} is not implemented")
            elif _is_valid(name, value):
                yield name, value
            else:
                self.remarks.append(f"{where}.{name}: {text[:64]!r} is no value of it, so the default counts")
                yield name, _CHOICES[name][0] if name in _CHOICES else "30s" if name == _DELAY else "0"

    def _resources(self, given: Mapping[str, str], where: str) -> Resources:
        if "cpu" in given:
            self.remarks.append(f"{where}.cpu limits nothing; YuniKorn's name for it is vcore")
        return schema.resources(given, where)

    def _with_limits(self, entry: QueueEntry, limits: tuple[schema.Limit, ...], where: str) -> QueueEntry:
        users, groups = dict[str, Limit](), dict[str, Limit]()
        for at, given in enumerate(limits):
            here = f"{where}.limits[{at}]"
            limit = Limit(self._resources(given.maxresources, f"{here}.maxresources"), given.maxapplications)
            if not (given.users or given.groups) or not (given.maxresources or given.maxapplications):
                raise ValueError(f"{here}: it needs users or groups, and maxresources or maxapplications")
            _check_within(limit.resources, entry.most, f"{here}.maxresources", "the queue's max")
            if entry.applications and limit.applications > entry.applications:
                raise ValueError(f"{here}.maxapplications: it is above the queue's {entry.applications}")
            for kind, names, known in (("users", given.users, users), ("groups", given.groups, groups)):
                for name in names:
                    if name in known or "*" in known:
                        raise ValueError(f"{here}.{kind}: {name} is there twice, or comes after *")
                    known[name] = limit
        if list(groups) == ["*"]:
            raise ValueError(f"{where}.limits: the group * needs a named group beside it")
        return replace(entry, user_limits=users, group_limits=groups)


def _is_valid(name: str, value: str) -> bool:
    try:
        if name == _OFFSET:
            return -(2**31) <= int(value) < 2**31
        return parse_seconds(value) > 0 if name == _DELAY else value in _CHOICES[name]
    except ValueError:
        return False


def _check_within(amounts: Resources, bounds: Resources, where: str, whose: str, what: str = "it is") -> None:
    for name, amount in sorted(amounts.items()):
        if amount > bounds.get(name, amount):
            raise ValueError(f"{where}: in {'vcore' if name == 'cpu' else name}, {what} above {whose}")


_NAMES = ("yunikorn-defaults", "yunikorn-configs")
_POLICY_GROUP, _NO_GANGS = "service.policyGroup", "service.disableGangScheduling"
_UNIQUE_IDS = "admissionController.filtering.generateUniqueAppId"
_TRUE, _FALSE = ("true", "t", "1"), ("false", "f", "0")
_MOST_BYTES = 16 * 2**20
_DEFAULT = """
partitions:
- placementrules: [{name: tag, value: namespace, create: true}]
  queues: [{name: root, submitacl: '*'}]
"""


class _ConfigMap(Loose, frozen=True):
    data: Mapping[str, str] = {}
    binary_data: Mapping[str, str] = {}

    def __post_init__(self) -> None:
        self.config(self.key)
        for key in (_NO_GANGS, _UNIQUE_IDS):
            if (text := self.text(key).strip()) and text.lower() not in (*_TRUE, *_FALSE):
                raise ValueError(f"{key}: {text[:64]!r} is neither true nor false")

    @property
    def key(self) -> str:
        """The key of its queues, unless the other ConfigMap names another."""
        return f"{self.text(_POLICY_GROUP).strip() or 'queues'}.yaml"

    def has(self, key: str) -> bool:
        return key in self.data or f"{key}.gz" in self.binary_data

    def text(self, key: str) -> str:
        try:
            return _unpacked(packed) if (packed := self.binary_data.get(f"{key}.gz")) else self.data.get(key, "")
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None

    def config(self, key: str) -> Config | None:
        text = self.text(key)
        try:
            return _parse(text) if text.strip() else None
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None


class EffectiveConfig(NamedTuple):
    """What the two ConfigMaps say together.

    Attributes:
        problem: Why there is no config to go by, which happens if the first one that was seen is refused.
        given: False for the config that is built in.
    """

    config: Config
    unique_ids: bool = False
    gangs: bool = True
    problem: str = ""
    given: bool = False


@dataclass(frozen=True)
class ConfigSource:
    """The two ConfigMaps in YuniKorn's namespace."""

    namespace: str

    @cached_property
    def kinds(self) -> tuple[Kind[_ConfigMap], ...]:
        return tuple(
            Kind("v1", "ConfigMap", "configmaps", schema=_ConfigMap, only=f"{self.namespace}/{name}", remarks=_remarks)
            for name in _NAMES
        )

    def read(self, lookup: Lookup | View) -> EffectiveConfig:
        found = [lookup.get(kind, name, self.namespace) for kind, name in zip(self.kinds, _NAMES, strict=True)]
        if refused := next((each for each in found if each and each.body is None), None):
            return EffectiveConfig(_parse(_DEFAULT), problem=f"ConfigMap {refused.key} is refused: {refused.problem}")
        bodies = [each.body for each in reversed(found) if each and each.body]

        def setting(key: str) -> str:
            return next((body.text(key).strip() for body in bodies if body.has(key)), "")

        key = f"{setting(_POLICY_GROUP) or 'queues'}.yaml"
        try:
            config = next(filter(None, (body.config(key) for body in bodies)), None)
        except ValueError as error:
            return EffectiveConfig(_parse(_DEFAULT), problem=f"the policy group's config is refused: {error}")
        unique, gangs = setting(_UNIQUE_IDS).lower() in _TRUE, setting(_NO_GANGS).lower() not in _TRUE
        return EffectiveConfig(config or _parse(_DEFAULT), unique, gangs, given=config is not None)


_parse = lru_cache(maxsize=8)(Config)


@lru_cache(maxsize=4)
def _unpacked(packed: str) -> str:
    stream = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16)
    try:
        text = stream.decompress(base64.b64decode(packed), _MOST_BYTES).decode()
    except (binascii.Error, zlib.error, UnicodeDecodeError) as error:
        raise ValueError(f"it is not gzipped text: {error}") from None
    if not stream.eof:
        raise ValueError(f"it is cut short, or unpacks to more than {_MOST_BYTES // 2**20} MiB")
    return text


def _remarks(found: Object[_ConfigMap]) -> Iterator[str]:
    assert found.body is not None
    packed = found.body.binary_data
    yield from (f"binaryData.{key} is not read, since its name lacks .gz" for key in packed if not key.endswith(".gz"))
    for key in (*found.body.data, *(key.removesuffix(".gz") for key in packed if key.endswith(".gz"))):
        if key == found.body.key:
            config = found.body.config(key)
            yield from (f"{key}: {remark}" for remark in (config.remarks if config else ()))
        elif key.endswith(".yaml"):
            yield f"{key} counts only if {_POLICY_GROUP} names it"
        elif key not in (_POLICY_GROUP, _NO_GANGS, _UNIQUE_IDS):
            yield f"{key} is not implemented"
