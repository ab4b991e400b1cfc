import pytest

from moorage.adapters.testing import MoorageError, NodeBuilder, PodBuilder

NODE = NodeBuilder("n1").allocatable(cpu=8, gpus=4)
COORDINATOR = PodBuilder("coordinator").requests(cpu=1).runs_for(60)
RANK = PodBuilder("rank").requests(gpus=1)


def solver(name, labels=None, **spec):
    templates = {"coordinator": COORDINATOR.build(), "rank": RANK.build()}
    metadata = {"name": name, "labels": labels or {}}
    return {"apiVersion": "example.com/v1", "kind": "Solver", "metadata": metadata, "spec": templates | spec}


def test_no_pod_starts_unless_all_can(moorage_simulate):
    result = moorage_simulate(NODE, solver("flow", ranks=5))
    assert list(result.nodes.values()) == [None] * 6


def test_it_starts_with_its_minimum_and_as_many_more_as_fit(moorage_simulate):
    result = moorage_simulate(NODE, solver("flow", ranks=5, minRanks=2))
    assert list(result.nodes.values()) == ["n1"] * 5 + [None]


def test_it_ends_with_its_coordinator_and_the_next_one_gets_its_room(moorage_simulate):
    result = moorage_simulate(NODE, solver("first", ranks=3), solver("second", ranks=3))
    assert [result[f"{name}-rank-0"].started for name in ("first", "second")] == [0, 60]


def test_kueue_admits_it_on_quota_and_confines_it_to_its_flavor(moorage_simulate):
    spot = NodeBuilder("spot").label("capacity", "spot").allocatable(cpu=64, gpus=16)
    queued = [solver(name, {"kueue.x-k8s.io/queue-name": "physics"}, ranks=3) for name in ("first", "second")]
    result = moorage_simulate("kueue.yaml", NODE, spot, queued)
    assert set(result.nodes.values()) == {"spot"}
    assert [result[f"{name}-rank-0"].started for name in ("first", "second")] == [0, 60]


@pytest.mark.parametrize(
    ("spec", "message"),
    [({"ranks": 0}, "spec.ranks: expected `int` >= 1"), ({"ranks": 2, "minRanks": 3}, "3 is more than spec.ranks")],
)
def test_a_senseless_one_is_refused_by_its_field(moorage_simulate, spec, message):
    with pytest.raises(MoorageError, match=message):
        moorage_simulate(NODE, solver("flow", **spec))
