import pytest

from moorage.adapters.testing import NodeBuilder, PodBuilder
from moorage.core.api import BindFailed, Binding, BindSucceeded, Deleted, Started
from moorage.core.state.cluster import ChangeLog
from tests.support.scene import Scene


@pytest.fixture
def scene():
    scene = Scene(NodeBuilder("n").allocatable(cpu=4), PodBuilder("a").requests(cpu=3))
    assert scene.plan() == {"a": "n"}
    return scene


def cpu_used(state):
    return {node: load.requested["cpu"] for node, load in state.loads.items()}


def test_a_decided_bind_occupies_its_node_through_stale_updates_and_counts_once_when_confirmed(scene):
    scene.change(scene.pod("a"), labels={"written": "before the bind"})
    assert cpu_used(scene.state) == {"n": 3000}
    scene.change(scene.pod("a"), node="n")
    assert (cpu_used(scene.state), len(scene.state.assumed)) == ({"n": 3000}, 0)


def test_an_old_state_is_untouched(scene):
    before = scene.state
    scene.finish("a")
    assert (cpu_used(before), cpu_used(scene.state)) == ({"n": 3000}, {})


def test_an_outcome_moves_or_frees_the_capacity(scene):
    scene.record(BindSucceeded(Binding("default/a", scene.pod("a").uid, "elsewhere")))
    assert cpu_used(scene.state) == {"elsewhere": 3000}
    scene.record(BindFailed(Binding("default/a", scene.pod("a").uid, "n"), "no"))
    assert cpu_used(scene.state) == {}


def test_an_event_about_a_former_pod_of_the_same_name_changes_nothing(scene):
    scene.change(scene.pod("a"), uid="reborn")
    scene.record(BindFailed(Binding("default/a", "former", "n"), "no", refused=True))
    scene.record(Deleted("Pod", "default/a", "former"))
    assert (scene.pod("a").uid, scene.cause("a"), cpu_used(scene.state)) == ("reborn", None, {})


def test_a_pod_deleted_before_its_bind_frees_its_capacity_even_if_a_finalizer_keeps_it(scene):
    scene.change(scene.pod("a"), terminating=True)
    assert cpu_used(scene.state) == {}


def test_a_restart_voids_unconfirmed_binds(scene):
    scene.record(Started(scene.policy.record))
    assert scene.plan() == {"a": "n"}


def test_a_change_log_is_bounded_yet_leads_back_across_its_trimming():
    start = change_log = ChangeLog().then("Pod", "first")
    for index in range(100_000):
        before, change_log = change_log, change_log.then("Pod", str(index))
        assert change_log.since(before) == {("Pod", str(index))}
    assert change_log.length <= 20_000
    assert change_log.since(start) is None
    assert change_log.since(before.then("Pod", "a fork")) is None
