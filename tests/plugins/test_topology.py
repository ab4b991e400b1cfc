from collections import Counter
from types import SimpleNamespace

import pytest

from moorage.adapters.testing import NodeBuilder, simulate
from moorage.core.api import Filter, hookimpl
from tests.support.scene import Scene
from tests.support.shorthand import each, evicted, gang, gpu_pod, settings

# Rack names recur from zone to zone. Each node has one GPU.
RACKS = {"a1": 2, "a2": 4, "a3": 3, "b1": 5, "b2": 1}
NODES = [
    NodeBuilder(f"{rack}-{at}").allocatable(gpus=1).label("zone", rack[0]).label("rack", rack[1]).label("unique", rack)
    for rack, count in RACKS.items()
    for at in range(count)
]


def job(size, members=None, **topology):
    return each(gang("g", size, members=members), lambda pod: pod.topology(**topology))


def racks(result):
    return dict(Counter(node[:2] for name, node in result.nodes.items() if node and name.startswith("g")))


CASES = {
    "the tightest rack": (job(3, required="unique"), {"a3": 3}),
    "the tightest zone": (job(6, required="zone"), {"b1": 5, "b2": 1}),
    "no rack is large enough": (job(6, required="unique"), {}),
    "racks of one name in two zones differ": (job(7, required="zone,rack"), {}),
    "a preferred rack": (job(4, preferred="unique"), {"a2": 4}),
    "as few racks as will do": (job(7, preferred="unique"), {"b1": 5, "a1": 2}),
    "a rack within the zone": (job(2, required="zone", preferred="rack"), {"a1": 2}),
    "the next level up": (job(7, preferred="zone, rack"), {"a2": 4, "a3": 3}),
    "across zones if it must": (job(10, preferred="zone,rack"), {"a2": 4, "b1": 5, "b2": 1}),
    "a label that no node has is only a wish": (job(15, preferred="row"), RACKS),
    "unless it is required": (job(1, required="row"), {}),
    "room for its extras": (job(2, members=4, required="unique"), {"a2": 4}),
    "extras stay in the domain": (job(3, members=7, required="unique"), {"b1": 5}),
}


@pytest.mark.parametrize(("members", "expected"), CASES.values(), ids=CASES)
def test_where_a_gang_goes(members, expected):
    assert racks(simulate(NODES, members)) == expected


@pytest.mark.parametrize(("members", "expected"), CASES.values(), ids=CASES)
def test_it_goes_there_too_if_no_two_members_count_as_alike(members, expected):
    reads_all = SimpleNamespace(moorage_filters=hookimpl(lambda: [Filter(lambda pod, node, view: None)]))
    assert racks(simulate(NODES, members, plugins={"reads-all": reads_all})) == expected


def test_configured_levels_complete_what_a_gang_names():
    config = settings("topology", levels=["zone", "rack"])
    assert racks(simulate(NODES, job(7, preferred="rack"), config=config)) == {"a2": 4, "a3": 3}
    assert racks(simulate(NODES, job(3, required="zone"), config=config)) == {"a3": 3}


def test_tightness_goes_by_what_is_free():
    assert racks(
        simulate(NODES, gpu_pod("other").on("b1-0"), gpu_pod("more").on("a2-0"), job(4, required="unique"))
    ) == {"b1": 4}


def test_a_replacement_joins_the_running_members():
    first, second = job(2, required="unique")
    assert racks(simulate(NODES, first.on("b1-3"), second)) == {"b1": 2}


def test_the_message_speaks_of_the_domain():
    message = simulate(NODES, job(6, required="unique"))["g-0"].message
    assert message.startswith("gang default/g has room for 5 of the 6 pod(s) that must start together in one unique.")
    assert "10 node(s) were not in the unique with the most room" in message
    assert "15 node(s) didn't have the label row" in simulate(NODES, job(1, required="row"))["g-0"].message


def full_but(*free):
    names = (node.build()["metadata"]["name"] for node in NODES)
    return [gpu_pod(f"low-{name}").on(name) for name in names if name not in free]


def test_preemption_opens_the_one_domain_where_that_costs_least():
    urgent = each(job(4, required="unique"), lambda pod: pod.priority(1))
    result = simulate(NODES, full_but("a1-0", "a1-1", "b1-0", "b1-1", "a2-0"), urgent)
    assert (racks(result), evicted(result)) == ({"b1": 4}, ["low-b1-2", "low-b1-3"])


def test_a_preference_guides_preemption_but_costs_no_more_victims():
    urgent = each(job(3, preferred="unique"), lambda pod: pod.priority(1))
    assert len(racks(simulate(NODES, full_but(), urgent))) == 1
    assert len(simulate(NODES, full_but("a1-0", "b2-0"), urgent).evictions) == 1


def test_a_reservation_holds_one_domain():
    limits = {"a1": 700, "a2": 3000, "a3": 2000, "b1": 4000, "b2": 700}
    hogs = [pod.time_limit(limits[pod.build()["spec"]["nodeName"][:2]]) for pod in full_but()]
    scene = Scene(NODES, hogs, job(3, required="unique"))
    scene.now = 600
    scene.plan()
    assert scene.state.holds["default/gang/g"].nodes == {"a3-0", "a3-1", "a3-2"}
