"""Each field of Volcano's, KAI's and Kueue's CRDs is honoured, or else reported to whoever sets it.

A field counts as reported if setting it gives a warning that names it. It counts as honoured if the schema has it and
the dialect's code reads that attribute outside its warnings, or if it changes the job that the object is read as.
"""

import ast
import dataclasses
import json
import os
from functools import cache
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect

from moorage.adapters.testing import simulate
from moorage.adapters.testing.scenario import policy_with
from moorage.core.decode.decoder import Decoder
from moorage.core.model.meta import kind_id
from moorage.core.model.objects import warnings_for
from moorage.integrations.kueue import objects as kueue
from tests.support import dialects, peer_fields

ROOT = Path(__file__).parents[2]
# Kueue's queue objects are kept whole, and read later by these.
KUEUE_SPECS = {
    "AdmissionCheck": kueue.AdmissionCheckSpec,
    "ClusterQueue": kueue.ClusterQueueSpec,
    "Cohort": kueue.CohortSpec,
    "LocalQueue": kueue.LocalQueueSpec,
    "ProvisioningRequestConfig": kueue.ProvisioningConfigSpec,
    "ResourceFlavor": kueue.FlavorSpec,
    "Topology": kueue.TopologySpec,
}
# What the entries of these lists must have. Most others need a name.
REQUIRED = {"levels": {"nodeLabel": "rack"}, "podSets": {"template": {"spec": {"containers": [{"name": "c"}]}}}}
# These decide nothing in the real one either.
WITHOUT_EFFECT = {
    "volcano": {"Queue spec.type"},
    "kai": {"Queue spec.displayName"},
    "kueue": {
        "WorkloadPriorityClass description",
        "ResourceFlavor spec.nodeTaints[].timeAdded",
        *(f"Workload spec.priorityClassRef.{name}" for name in ("group", "kind", "name")),
    },
}


@cache
def policy():
    return policy_with()


@cache
def attributes_read(system):
    """Return the names of the attributes that are read, other than to check them or to warn of them."""
    names = set()

    def visit(node):
        is_check = isinstance(node, ast.FunctionDef) and any(each in node.name for each in ("remarks", "_on_group"))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            names.add(node.attr)
        for child in () if is_check or getattr(node, "name", "") == "__post_init__" else ast.iter_child_nodes(node):
            visit(child)

    files = [*(ROOT / "integrations" / system).glob("*.py"), ROOT / "core/model/node.py"]
    for path in (each for each in files if each.stem not in ("delegate", "takeover")):
        visit(ast.parse(path.read_text()))
    return names


def attribute_at(schema, steps):
    """Return the name of the schema's attribute for a path, or None."""
    expected, name = inspect.type_info(schema), None
    for step in steps:
        structs = [each for each in _within(expected) if isinstance(each, inspect.StructType)]
        field = next((field for each in structs for field in each.fields if field.encode_name == step), None)
        if field is None:
            return None
        expected, name = field.type, field.name
    return name


def _within(expected):
    for each in getattr(expected, "types", [expected]):
        yield from _within(each.item_type) if hasattr(each, "item_type") else [each]


def with_value(steps, value):
    for step in reversed(steps):
        name, is_list, _ = step.partition("[]")
        entry = REQUIRED.get(name, {"name": "n"}) | value if isinstance(value, dict) else value
        value = {name: [entry] if is_list else value}
    return value


def decoded(kind, fields):
    manifest = {"apiVersion": kind.api_version, "kind": kind.name, "metadata": {"name": "x"}, **fields}
    return Decoder(kind, job=policy().job_kinds.get(kind.id)).decode_or_salvage(json.dumps(manifest).encode()).object


def complaints(kind, found):
    said = [message for _, message in warnings_for(found, kind)]
    if kind.schema and issubclass(kind.schema, kueue.RawObject):
        try:
            kueue.spec_of(found, KUEUE_SPECS[kind.name])
        except kueue.InactiveError as error:
            said.append(str(error))
        except ValueError:
            pass
    return [each for each in said if "not implemented" in each or "not supported" in each]


def is_accounted_for(system, kind, path, value):
    steps, plain = path.split("."), path.replace("[]", "").split(".")
    found = decoded(kind, with_value(steps, value))
    named = [".".join(plain[:length]) for length in range(1, len(plain) + 1)]
    if any(each.replace("[]", "").split()[0].rstrip(":") in named for each in complaints(kind, found)):
        return True
    if found.job and found.job != decoded(kind, with_value(steps, None)).job:
        return True
    is_raw = issubclass(kind.schema, kueue.RawObject)
    attribute = attribute_at(KUEUE_SPECS[kind.name], plain[1:]) if is_raw else attribute_at(kind.schema, plain)
    return attribute in attributes_read(system)


def kinds_of(system):
    for name, fields in peer_fields.listed()[system].items():
        api_version, kind = name.split()
        assert kind_id(api_version, kind) in policy().kinds, f"{name} is not watched"
        yield policy().kinds[kind_id(api_version, kind)], fields


@pytest.mark.parametrize("system", peer_fields.SOURCES)
def test_each_field_is_honoured_or_reported(system):
    ignored = {
        f"{kind.name} {path}"
        for kind, fields in kinds_of(system)
        for path, value in fields.items()
        if not is_accounted_for(system, kind, path, value)
    }
    assert ignored == WITHOUT_EFFECT[system]


@pytest.mark.parametrize("system", peer_fields.SOURCES)
def test_a_field_of_a_later_version_is_reported(system):
    for kind, _ in kinds_of(system):
        # An AdmissionCheck's spec is for its own controller.
        if kind.name != "AdmissionCheck":
            required = {"tier": 1} if kind.name == "HyperNode" else {}
            fields = {"value": 1, "later": 1} if kind == kueue.PRIORITY else {"spec": {"later": 1, **required}}
            assert any("later" in each for each in complaints(kind, decoded(kind, fields))), kind.name


def test_the_check_sees_a_field_that_is_skipped_and_one_that_is_declared_and_never_read():
    class Spec(msgspec.Struct):
        padding: int = 0

    kind = next(kind for kind, _ in kinds_of("kai") if kind.name == "Queue")
    padded = dataclasses.replace(kind, schema=msgspec.defstruct("Queue", [("spec", Spec)]))
    assert is_accounted_for("kai", kind, "spec.later", 1)
    assert not is_accounted_for("kai", dataclasses.replace(kind, exhaustive=False), "spec.later", 1)
    assert not is_accounted_for("kai", padded, "spec.padding", 1)


def test_a_simulation_names_a_nested_field_but_not_one_that_is_empty():
    with pytest.raises(ValueError, match=r"spec.subGroups\[\].later is not implemented"):
        simulate(dialects.kai_group("g", subGroups=[{"name": "a", "later": False}]))
    simulate(dialects.kai_group("g", later={}))


@pytest.mark.parametrize("system", peer_fields.SOURCES)
def test_the_list_has_the_fields_of_the_real_crds(system):
    if (variable := peer_fields.SOURCES[system][0]) not in os.environ:
        pytest.skip(f"{variable} is not set")
    assert peer_fields.listed()[system] == peer_fields.in_source(system)
