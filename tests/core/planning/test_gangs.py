from types import SimpleNamespace

import pytest

from moorage.adapters.testing import NodeBuilder, PodBuilder, simulate
from moorage.core.api import Depends, Filter, Grouper, Membership, PodSet, Refusal, hookimpl
from tests.support.scene import Scene


def nodes(*cpus):
    return [NodeBuilder(f"n{index}").allocatable(cpu=cpu) for index, cpu in enumerate(cpus)]


def gang(*cpus, size=None):
    return [PodBuilder(f"m{index}").gang("g", size or len(cpus)).requests(cpu=cpu) for index, cpu in enumerate(cpus)]


def test_a_gang_that_does_not_fit_takes_nothing_and_blocks_nobody():
    result = simulate(nodes(4), gang(2, 2, 2), PodBuilder("small").requests(cpu=4))
    assert result.nodes == {"m0": None, "m1": None, "m2": None, "small": "n0"}
    assert (result["m0"].reason, result["m0"].workload) == ("Unschedulable", "g")


def test_a_gang_starts_when_its_last_member_exists_and_is_ungated():
    first, second = gang(1, 1)
    assert simulate(nodes(4), first, second.arrives(7))["m0"].started == 7
    assert simulate(nodes(4), first, second.gate("x"))["m0"].reason == "WaitingForGang"


def test_gangs_of_one_name_in_two_namespaces_are_two():
    assert simulate(nodes(4), PodBuilder("a", "x").gang("g", 2), PodBuilder("a", "y").gang("g", 2)).nodes == {
        "x/a": None,
        "y/a": None,
    }


def test_members_beyond_the_size_start_one_by_one():
    result = simulate(nodes(3), gang(1, 1, 1, 1, size=2))
    assert list(result.nodes.values()) == ["n0", "n0", "n0", None]


def test_the_minimum_is_made_of_whichever_members_fit():
    assert simulate(nodes(4), gang(4, 3, 1, size=2)).nodes == {"m0": None, "m1": "n0", "m2": "n0"}


def test_unlike_members_are_fitted_where_greed_would_fail():
    result = simulate(nodes(10, 10), gang(5, 4, 4, 3, 2, 2))
    assert None not in result.nodes.values()


@pytest.mark.parametrize(("phase", "node"), [("Succeeded", "n0"), ("Failed", None)])
def test_a_succeeded_member_counts_and_a_failed_one_does_not(phase, node):
    ended, last = gang(1, 1)
    assert simulate(nodes(1), ended.on("n0").phase(phase), last)["m1"].node == node


def test_a_partly_bound_gang_goes_first_unless_it_cannot_be_completed():
    urgent = PodBuilder("urgent").priority(100).requests(cpu=2)
    bound, missing = gang(2, 2)
    urgent = urgent.merge({"spec": {"preemptionPolicy": "Never"}})
    assert simulate(nodes(4), bound.on("n0"), missing, urgent)["urgent"].node is None
    assert simulate(nodes(4), bound.on("n0"), missing.requests(cpu=3), urgent)["urgent"].started == 0


def test_a_gang_has_the_priority_of_its_highest_member():
    low, high = gang(1, 1)
    result = simulate(nodes(2), low, high.priority(10), PodBuilder("between").priority(5).requests(cpu=1))
    assert result["between"].node is None


class TestMembersSeeEachOther:
    member = PodBuilder("m").gang("g", 3).label("app", "x").requests(cpu=1)

    @pytest.mark.parametrize(
        "apart", [member.anti_affinity({"app": "x"}), member.host_port(80), member.spread({"app": "x"})]
    )
    def test_kept_apart(self, apart):
        assert sorted(simulate(nodes(9, 9, 9), apart.replicas(3)).nodes.values()) == ["n0", "n1", "n2"]

    def test_kept_together_in_the_only_one_of_many_racks_with_room(self):
        racks = [
            NodeBuilder(f"n{index:03}").allocatable(cpu=1).label("rack", str(min(index // 2, 199)))
            for index in range(401)
        ]
        result = simulate(racks, self.member.affinity({"app": "x"}, "rack").replicas(3))
        assert sorted(result.nodes.values()) == ["n398", "n399", "n400"]

    def test_followers_named_before_their_leader(self):
        leader = self.member.named("z").label("role", "leader")
        result = simulate(nodes(1, 2, 3), self.member.affinity({"role": "leader"}).replicas(2), leader)
        assert set(result.nodes.values()) == {"n2"}


@pytest.mark.parametrize("large_rack", [0, 9])
def test_like_members_find_the_one_rack_that_is_wide_enough_for_their_spread(large_rack):
    racks = [
        NodeBuilder(f"r{rack}-{index}").label("rack", str(rack))
        for rack in range(10)
        for index in range(8 + (rack == large_rack))
    ]
    member = PodBuilder("m").gang("g", 9).label("app", "x").affinity({"app": "x"}, "rack").spread({"app": "x"})
    assert sorted(simulate(racks, member.replicas(9)).nodes.values()) == [
        f"r{large_rack}-{index}" for index in range(9)
    ]


@pytest.mark.parametrize("order", [[], ["pod-affinity"]], ids=["by rank", "before the resources filter"])
def test_nodes_without_the_key_leave_the_bound_on_anti_affinity_intact(order):
    def zone(name, racks):
        node = NodeBuilder("").label("zone", name).allocatable(cpu=1)
        racked = [node.label("rack", f"{name}{index // 2}") for index in range(2 * racks)]
        return [each.merge({"metadata": {"name": f"{name}{index}"}}) for index, each in enumerate([node, *racked])]

    member = PodBuilder("m").gang("g", 10).label("app", "x").requests(cpu=1)
    members = member.affinity({"app": "x"}, "zone").anti_affinity({"app": "x"}, "rack").replicas(10)
    result = simulate(zone("a", 8), zone("b", 9), members, config={"order": order})
    assert {(node or "-")[0] for node in result.nodes.values()} == {"b"}


def test_a_spread_that_cannot_be_met_is_refuted_with_no_search():
    zones = [node.label("zone", str(index)) for index, node in enumerate(nodes(5, 100))]
    members = PodBuilder("m").gang("g", 12).label("app", "x").requests(cpu=1).spread({"app": "x"}, "zone").replicas(12)
    assert "has room for 11 of the 12 pod(s) that must start together. " in simulate(zones, members)["m-0"].message


def test_a_search_too_deep_for_recursion_and_too_wide_to_finish_says_so():
    full = Filter(
        lambda pod, info, view: Refusal("full") if len(info.pods) >= 550 else None, reads=(), depends=Depends.LOAD
    )
    plugin = SimpleNamespace(moorage_filters=hookimpl(lambda: [full]))
    members = PodBuilder("m").gang("g", 1101).replicas(1101)
    message = simulate([node.allocatable(pods=2000) for node in nodes(1, 1)], members, plugins={"full": plugin})[
        "m-0"
    ].message
    assert "has room for 1100 of the 1101 pod(s) that must start together, though the search was too large" in message


def test_a_wait_says_what_became_of_the_other_members():
    first, second = gang(2, 2)
    scene = Scene(nodes(3), first.on("n0"), second)
    scene.plan()
    assert "is partly bound, and has room for 0 of the 1" in scene.cause("m1").message
    assert "not counting 1 gated, failed or terminating" in simulate(nodes(4), first, second.gate("x"))["m0"].message
    assert simulate(nodes(4), first, second.claim("c"))["m0"].message.startswith(
        "gang default/g waits for m1: persistent"
    )


class TestPodSets:
    @staticmethod
    def place(cpu, *roles):
        sets = (
            PodSet("ps", 1),
            PodSet("compute", 2),
            PodSet("gpu", 1, parent="compute"),
            PodSet("cpu", 0, parent="compute"),
        )
        grouper = Grouper(
            lambda pod: Membership(kind="job", name="j", minimum=3, pod_sets=sets, pod_set=pod.labels["role"])
        )
        pods = [PodBuilder(f"{role}-{index}").label("role", role).requests(cpu=1) for index, role in enumerate(roles)]
        return simulate(
            nodes(cpu), pods, plugins={"roles": SimpleNamespace(moorage_groupers=hookimpl(lambda: [grouper]))}
        )

    def test_each_nested_minimum_is_met(self):
        result = self.place(3, "cpu", "cpu", "cpu", "gpu", "ps")
        assert sorted(name.partition("-")[0] for name, node in result.nodes.items() if node) == ["cpu", "gpu", "ps"]

    def test_an_absent_role_is_named(self):
        assert (
            self.place(9, "cpu", "cpu", "ps")["ps-2"].message
            == "job default/j has 0 of the 1 pods that it needs in gpu"
        )
