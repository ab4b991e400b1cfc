"""A plugin's own actions: their place among the built-in ones, and what they cannot break."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from moorage.adapters.testing import QueueBuilder, simulate
from moorage.core.api import Action, Bind, Binding, Cause, hookimpl
from tests.support.shorthand import each, evicted, gang, gpu_nodes, gpu_pod, running

QUEUES = [QueueBuilder("urgent").spec(preemption="Never"), QueueBuilder("owner")]
URGENT = gpu_pod("urgent", 2, "urgent").arrives(10)


def plugin(*actions):
    return {"own": SimpleNamespace(moorage_tactics=hookimpl(lambda: actions))}


def scavenger(pod):
    return pod.label("class", "scavenger")


@pytest.fixture
def documented():
    manual = (Path(__file__).parents[3] / "docs" / "plugin-api.md").read_text()
    exec(re.search(r"## Actions\n.*?```python\n(.*?)```", manual, re.DOTALL)[1], names := {})
    return {"own": SimpleNamespace(moorage_tactics=names["moorage_tactics"])}


def test_the_documented_action_evicts_only_what_it_gives_a_cost(documented):
    full = gpu_nodes(1), QUEUES, gpu_pod("keep", 6, "owner"), scavenger(gpu_pod("go", 2, "owner"))
    assert evicted(simulate(full, URGENT)) == []
    result = simulate(full, URGENT, plugins=documented)
    assert (evicted(result), result["urgent"].node) == (["go"], "n0")


def test_a_gang_goes_whole(documented):
    result = simulate(gpu_nodes(1), QUEUES, each(gang("g", 4, 2, "owner"), scavenger), URGENT, plugins=documented)
    assert len(evicted(result)) == 4


@pytest.mark.parametrize(("gpus", "preemptible"), [(1, "true"), (2, "false")])
def test_nobody_is_evicted_in_vain_or_from_behind_a_shield(documented, gpus, preemptible):
    victim = scavenger(gpu_pod("go", gpus)).annotation("moorage.dev/preemptible", preemptible)
    result = simulate(gpu_nodes(1), QUEUES, victim, gpu_pod("keep", 8 - gpus, "owner"), URGENT, plugins=documented)
    assert (evicted(result), result["urgent"].node) == ([], None)


@pytest.mark.parametrize("victim", [gpu_pod("go", 8, "owner"), gpu_pod("go", 8, "urgent").priority(9)])
def test_nobody_is_evicted_who_could_take_the_capacity_straight_back(documented, victim):
    queues = QueueBuilder("urgent"), QueueBuilder("owner").guarantee(gpus=8)
    assert evicted(simulate(gpu_nodes(1), queues, scavenger(victim), URGENT, plugins=documented)) == []


def test_a_cause_ends_a_reservation():
    late = Action(lambda context: Cause("Late", "it gives up") if context.view.time > 900 else None)
    pods = gpu_pod("long", 4), gpu_pod("big", 8).arrives(1), gpu_pod("small").arrives(1000)
    assert simulate(gpu_nodes(1), pods, plugins=plugin(late))["small"].started == 1000


@pytest.mark.parametrize(("before", "evictions"), [("preempt", []), ("reserve", ["low"])])
def test_a_cause_ends_the_list_of_actions(before, evictions):
    hold_back = Action(lambda context: Cause("Patience", "it lets others finish"), before=before)
    pods = gpu_pod("low", 8), gpu_pod("high", 8).priority(9).arrives(10)
    result = simulate(gpu_nodes(1), pods, plugins=plugin(hold_back))
    assert evicted(result) == evictions
    assert (result["high"].reason == "Patience") == (not evictions)


@pytest.mark.parametrize(
    "run",
    [lambda context: {}["missing"], lambda context: Bind("default/pod/big", (Binding("default/big", "", "n0"),))],
    ids=["it raises", "it makes up a decision"],
)
def test_a_faulty_action_costs_only_the_workload_that_it_was_given(run):
    pods = gpu_pod("a", 6), gpu_pod("big", 4), gpu_pod("small", 2)
    result = simulate(gpu_nodes(1), pods, plugins=plugin(Action(run)))
    assert (running(result), result["big"].reason) == (2, "SchedulerError")
    assert "own" in result["big"].message


def test_an_unknown_place_in_the_list_is_refused():
    with pytest.raises(ValueError, match="before one of provision, consolidate"):
        Action(lambda context: None, before="evict")
