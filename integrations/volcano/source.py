"""The ConfigMap that has Volcano's conf, and the conf that holds without one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from moorage.core.api import Kind, Lookup, Object, View
from moorage.integrations.shared.schema import Loose
from moorage.integrations.volcano.conf import Conf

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
class Source:
    namespace: str
    name: str

    @cached_property
    def kind(self) -> Kind[_ConfigMap]:
        only = f"{self.namespace}/{self.name}"
        return Kind("v1", "ConfigMap", "configmaps", schema=_ConfigMap, only=only, remarks=_remarks)

    def read(self, lookup: Lookup | View) -> Conf:
        return _conf_in(lookup.get(self.kind, self.name, self.namespace))

    def problem(self, lookup: Lookup) -> str:
        """Say why there is no conf to go by: the first that was seen is refused."""
        found = lookup.get(self.kind, self.name, self.namespace)
        return f"ConfigMap {found.key} is refused: {found.problem}" if found and found.body is None else ""


def _conf_in(found: Object[_ConfigMap] | None) -> Conf:
    return _parse(found.body.data[KEY] if found and found.body else _DEFAULT)


def _remarks(found: Object[_ConfigMap]) -> Iterator[str]:
    return (f"{KEY}: {remark}" for remark in _conf_in(found).remarks())
