"""Every setting, read from the code and the chart."""

import json

import msgspec
import yaml
from msgspec import inspect

from moorage.adapters.cli.main import main
from moorage.adapters.registry import installed, registry_of
from moorage.core.config import Config
from tests.support.helm import CHART

# They hold Kubernetes' own types, or the config file.
_WHOLE_VALUES = {"config", "env", "rbac.extraRules", "resources", "shards[].resources"}
_WHOLE_SETTINGS = {
    "nodeTerms",
    "managedJobsNamespaceSelector",
    "namespaceSelector",
    "podSelector",
    "localQueueSelector",
}


def config_keys():
    """Give each one's default by its path, in which NAME stands for any plugin and [] for each item of a list."""
    return dict(_leaves(inspect.type_info(Config), ""))


def plugin_settings():
    ours = {name: point for name, point in installed().items() if point.dist.name == "moorage"}
    registry = registry_of(ours.values())
    return {
        path: default
        for name in ours
        if (schema := registry.about(name).settings)
        for path, default in _leaves(inspect.type_info(schema), f"plugins.{name}.settings")
    }


def run_flags():
    return [flag for option in main.commands["run"].params for flag in option.opts]


def chart_values():
    schema = json.loads((CHART / "values.schema.json").read_text())
    # Helm gives it to every subchart.
    del schema["properties"]["global"]
    return dict(_values(schema, schema["definitions"], "", yaml.safe_load((CHART / "values.yaml").read_text())))


def _leaves(kind, path, default=None):
    inner = list(_structs(kind, path))
    if not inner or path.rpartition(".")[2] in _WHOLE_SETTINGS:
        yield path, default
        return
    for struct, within in inner:
        for field in struct.fields:
            given = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
            yield from _leaves(field.type, f"{within}.{field.encode_name}".lstrip("."), given)


def _structs(kind, path):
    match kind:
        case inspect.StructType():
            yield kind, path
        case inspect.UnionType(types=kinds) | inspect.TupleType(item_types=kinds):
            for each in kinds:
                yield from _structs(each, path)
        case inspect.CollectionType():
            yield from _structs(kind.item_type, f"{path}[]")
        case inspect.DictType():
            yield from _structs(kind.value_type, f"{path}.NAME")
        case inspect.Metadata():
            yield from _structs(kind.type, path)


def _values(schema, definitions, path, default):
    schema = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    if path in _WHOLE_VALUES or "properties" not in schema.get("items", schema):
        yield path, default
    elif "items" in schema:
        yield from _values(schema["items"], definitions, f"{path}[]", {})
    else:
        for key, inner in schema["properties"].items():
            yield from _values(inner, definitions, f"{path}.{key}".lstrip("."), default.get(key))
