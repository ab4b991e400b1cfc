"""The schema of the config file, and its checks."""

import math
from collections.abc import Callable, Container
from typing import Annotated, Any

import msgspec

from moorage.core.errors import FieldError
from moorage.core.model.quantity import parse_seconds, parse_thousandths


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename="camel"):
    """A part of the config file, with camelCase keys and no unknown ones."""


class PluginConfig(Section, frozen=True):
    """One plugin's section.

    Attributes:
        enabled: None leaves it to the plugin.
        weight: Replaces the weight of its scorers.
    """

    enabled: bool | None = None
    weight: Annotated[int, msgspec.Meta(ge=0, le=1000)] | None = None
    settings: dict[str, Any] = {}


class LogConfig(Section, frozen=True):
    """How much of the event log is kept."""

    retention: str | float = "7d"
    max_size: str | int = "1Gi"

    @property
    def retention_seconds(self) -> float:
        return parse_seconds(self.retention)

    @property
    def max_bytes(self) -> int:
        return parse_thousandths(self.max_size) // 1000


class Config(Section, frozen=True):
    """The whole file. The plugins in `order` run first, and the rest by rank."""

    scheduler_names: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)] = ("moorage",)
    plugins: dict[str, PluginConfig] = {}
    order: tuple[str, ...] = ()
    log: LogConfig = LogConfig()


def parse_config(document: Any) -> Config:
    """Check a parsed YAML document, and raise FieldError for the first wrong field."""
    document = _with_empty_sections(document, ("plugins", "log"))
    if isinstance(document, dict) and isinstance(sections := document.get("plugins"), dict):
        sections = _with_empty_sections(sections, sections)
        document["plugins"] = {name: _with_empty_sections(each, ("settings",)) for name, each in sections.items()}
        # msgspec leaves a mapping's keys out of its error paths, so each plugin's section is checked by name first.
        for name, section in document["plugins"].items():
            convert(section, PluginConfig, f"plugins.{name}")
    config: Config = convert(document, Config, "")
    _at_least("log.retention", "1s", config.log.retention, parse_seconds)
    _at_least("log.maxSize", "1Mi", config.log.max_size, parse_thousandths)
    return config


def _with_empty_sections(parent: Any, sections: Container[str]) -> Any:
    """Return a copy with {} for those of these sections that are null, which is how YAML reads a bare heading."""
    if not isinstance(parent, dict):
        return parent
    return {key: {} if value is None and key in sections else value for key, value in parent.items()}


def parse_timeout(duration: str | float | None) -> float:
    """Read a setting that is a duration, or else `never` or null, which give infinity.

    The word is needed because tools that merge values, such as Helm, may take a null as an order to delete the key.
    """
    if duration is None or duration == "never":
        return math.inf
    try:
        return parse_seconds(duration)
    except ValueError as error:
        raise ValueError(f"{error}; for no limit, write never") from None


def _at_least(field: str, least: str, given: str | float, parse: Callable[[str | float], float]) -> None:
    try:
        if parse(given) < parse(least):
            raise ValueError(f"must be at least {least}")
    except ValueError as error:
        raise FieldError(field, str(error)) from None


def convert(document: Any, schema: Any, field: str) -> Any:
    """Convert plain data to a schema. A FieldError names the wrong field by its path below `field`."""
    try:
        return msgspec.convert(document, schema)
    except msgspec.ValidationError as error:
        raise FieldError.of(error, schema, under=field) from None
