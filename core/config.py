"""The config file."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from moorage.core.errors import FieldError
from moorage.core.model.quantity import parse_seconds, parse_thousandths


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename="camel"):
    pass


class PluginConfig(Section, frozen=True):
    # None leaves it to the plugin.
    enabled: bool | None = None
    weight: Annotated[int, msgspec.Meta(ge=0, le=1000)] | None = None
    settings: dict[str, Any] = {}


class LogConfig(Section, frozen=True):
    retention: str | float = "7d"
    max_size: str | int = "1Gi"

    @property
    def retention_seconds(self) -> float:
        return parse_seconds(self.retention)

    @property
    def max_bytes(self) -> int:
        return parse_thousandths(self.max_size) // 1000


class Config(Section, frozen=True):
    scheduler_names: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)] = ("moorage",)
    plugins: dict[str, PluginConfig] = {}
    order: tuple[str, ...] = ()
    log: LogConfig = LogConfig()


def parse_config(document: Any) -> Config:
    # msgspec leaves a mapping's keys out of its error paths, so each plugin's section is checked by name first.
    if isinstance(document, dict) and isinstance(sections := document.get("plugins"), dict):
        for name, section in sections.items():
            convert(section, PluginConfig, f"plugins.{name}")
    config: Config = convert(document, Config, "")
    _at_least("log.retention", "1s", config.log.retention, parse_seconds)
    _at_least("log.maxSize", "1Mi", config.log.max_size, parse_thousandths)
    return config


def _at_least(field: str, least: str, given: str | float, parse: Callable[[str | float], float]) -> None:
    try:
        if parse(given) < parse(least):
            raise ValueError(f"must be at least {least}")
    except ValueError as error:
        raise FieldError(field, str(error)) from None


def convert(document: Any, schema: Any, field: str) -> Any:
    try:
        return msgspec.convert(document, schema)
    except msgspec.ValidationError as error:
        raise FieldError.of(error, schema, under=field) from None
