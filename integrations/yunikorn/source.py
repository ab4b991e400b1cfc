"""YuniKorn's two ConfigMaps, of which the second overlays the first."""

import base64
import binascii
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from moorage.core.api import Kind, Lookup, Object, View
from moorage.integrations.shared.schema import Loose
from moorage.integrations.yunikorn.config import Config

_NAMES = ("yunikorn-defaults", "yunikorn-configs")
_POLICY_GROUP, _NO_GANGS = "service.policyGroup", "service.disableGangScheduling"
_UNIQUE_IDS = "admissionController.filtering.generateUniqueAppId"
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

    @property
    def key(self) -> str:
        """The key of its queues, unless the other ConfigMap names another."""
        return f"{self.data.get(_POLICY_GROUP, '').strip() or 'queues'}.yaml"

    def names(self) -> list[str]:
        return [*self.data, *(key.removesuffix(".gz") for key in self.binary_data)]

    def config(self, key: str) -> Config | None:
        try:
            packed = self.binary_data.get(f"{key}.gz")
            text = _unpacked(packed) if packed else self.data.get(key, "")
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
            return next((body.data[key].strip() for body in bodies if key in body.data), "")

        key = f"{setting(_POLICY_GROUP) or 'queues'}.yaml"
        try:
            config = next(filter(None, (body.config(key) for body in bodies)), None)
        except ValueError as error:
            return EffectiveConfig(_parse(_DEFAULT), problem=f"the policy group's config is refused: {error}")
        unique, gangs = setting(_UNIQUE_IDS).lower() == "true", setting(_NO_GANGS).lower() != "true"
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
    for key in found.body.names():
        if key == found.body.key:
            config = found.body.config(key)
            yield from (f"{key}: {remark}" for remark in (config.remarks if config else ()))
        elif key.endswith(".yaml"):
            yield f"{key} counts only if {_POLICY_GROUP} names it"
        elif key not in (_POLICY_GROUP, _NO_GANGS, _UNIQUE_IDS):
            yield f"{key} is not implemented"
