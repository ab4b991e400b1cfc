import subprocess
import sys
import traceback
from itertools import count
from types import SimpleNamespace

import pytest
import yaml

from moorage.adapters.testing import MoorageError, NodeBuilder, PodBuilder
from moorage.core import api

NODES = [NodeBuilder(name).allocatable(cpu=4) for name in "xy"]
POD = PodBuilder("p")

UNRELATED_AND_FAILING = """
import sys

def test_unrelated():
    loaded = {name for name in sys.modules if name.startswith(("moorage", "numpy", "msgspec"))}
    assert loaded == {"moorage", "moorage.adapters", "moorage.adapters.pytest_plugin"}

def test_failing(moorage_simulate):
    assert moorage_simulate("../cluster.yaml")["p"].node
"""


def plugin(**contributions):
    hooks = {f"moorage_{hook}": api.hookimpl(lambda items=items: items) for hook, items in contributions.items()}
    return {"mine": SimpleNamespace(**hooks)}


def test_it_loads_nothing_for_an_unrelated_test_and_shows_a_failed_ones_pods(tmp_path):
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump_all([NODES[0].build(), POD.requests(cpu=5).build()]))
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "test_it.py").write_text(UNRELATED_AND_FAILING)
    printed = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True).stdout
    assert "test_it.py .F" in printed
    assert "Plugins that are not built in: none\np never starts: Unschedulable: no nodes with enough" in printed


def broken(*arguments):
    raise KeyError("oops")


@pytest.mark.parametrize(
    "contributions",
    [
        {"filters": [api.Filter(broken)]},
        {"groupers": [api.Grouper(broken)]},
        {"slices": [api.StateSlice("broken", type=int, initial=0, reduce=broken)]},
    ],
    ids=["while planning", "while folding", "with no effect on any pod"],
)
def test_a_plugin_that_raises_fails_the_test_with_its_traceback(moorage_simulate, contributions):
    with pytest.raises(AssertionError, match="plugin mine failed: KeyError: 'oops'") as caught:
        moorage_simulate(NODES, POD, plugins=plugin(**contributions))
    assert traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].name == "broken"


FLAG = api.Kind("example.com/v1", "Flag", "flags", namespaced=False)
LATE_FLAG = {
    "apiVersion": "example.com/v1",
    "kind": "Flag",
    "metadata": {"name": "f", "annotations": {"moorage.dev/simulate-arrival": "1"}},
}
BUSY = api.Refusal("node(s) were busy")
# Each is wrong as a rule of the Node alone, and right with what follows it.
RULES = {
    "a scorer of the pod": (api.Scorer, lambda pod, info, view: len(pod.name), {"reads": ("name",)}),
    "a filter of the load": (
        api.Filter,
        lambda pod, info, view: BUSY if info.pods else None,
        {"depends": api.Depends.LOAD},
    ),
    "an array filter of the load": (
        api.ArrayFilter,
        lambda pod, nodes, view: [(BUSY, nodes.requested("pods") > 0)],
        {"depends": api.Depends.LOAD},
    ),
    "an array scorer of other nodes": (
        api.ArrayScorer,
        lambda pod, nodes, view: nodes.free("cpu") + len(view.pods()),
        {"depends": api.Depends.TOPOLOGY},
    ),
    "a scorer of a kind": (api.Scorer, lambda pod, info, view: len(view.objects(FLAG)), {"uses": (FLAG,)}),
}


@pytest.mark.parametrize(("rule", "function", "mended"), RULES.values(), ids=RULES)
def test_a_wrong_declaration_fails_the_test_and_a_right_one_does_not(moorage_simulate, rule, function, mended):
    def nodes(**declared):
        hook = "filters" if "Filter" in rule.__name__ else "scorers"
        plugins = plugin(kinds=[FLAG], **{hook: [rule(function, **declared)]})
        return moorage_simulate(NODES, POD, LATE_FLAG, PodBuilder("late").arrives(2), plugins=plugins).nodes

    wrong = {"reads": (), "depends": api.Depends.NODE}
    with pytest.raises(AssertionError, match=f"plugin mine reads more .* on ., its {rule.__name__} gave .* at 2 s"):
        nodes(**wrong)
    assert nodes(**wrong | mended) == nodes()


def test_a_rule_that_is_not_pure_fails_the_test(moorage_simulate):
    calls = count()
    fickle = api.Precheck(lambda pod, view: api.Cause(f"Call{next(calls)}", "no"), reads=())
    with pytest.raises(AssertionError, match=r"is not pure: its Precheck gave 'Call\d+' for p-0 at 0 s and 'Call"):
        moorage_simulate(NODES, POD.replicas(2), plugins=plugin(prechecks=[fickle]))


def test_a_declaration_that_betters_the_search_is_not_taken_for_a_fault(moorage_simulate):
    nodes = [NodeBuilder(name).label("rack", name[0]).allocatable(cpu=1) for name in ("a1", "b1", "b2", "c1", "c2")]
    gang = POD.requests(cpu=1).gang("g", 4).topology(preferred="rack").replicas(4)
    harmless = api.Filter(lambda pod, info, view: None, reads=(), depends=api.Depends.NODE)
    assert "a1" not in moorage_simulate(nodes, gang, plugins=plugin(filters=[harmless])).nodes.values()


@pytest.mark.parametrize(
    ("objects", "options", "message"),
    [
        (["nowhere.yaml"], {}, "nowhere.yaml: .*[Nn]o such file"),
        ([POD, 7], {}, "expected a builder, a manifest or a list of those, not 7"),
        ([["in-a-list.yaml"]], {}, "expected a builder, .* not 'in-a-list.yaml'"),
        ([NODES, POD.requests(cpu="lots")], {}, "argument 2, .*'lots' is not a quantity"),
        ([POD], {"config": {"plugins": {"uninstalled": {}}}}, "no such plugin is installed"),
    ],
)
def test_bad_input_is_named_without_the_simulators_frames(moorage_simulate, objects, options, message):
    with pytest.raises(MoorageError, match=message) as caught:
        moorage_simulate(*objects, **options)
    assert len(caught.traceback) == 2
