"""The hooks of queues, votes and eviction, as a third party meets them."""

from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from moorage.adapters.testing import PodBuilder, QueueBuilder, simulate
from moorage.adapters.testing.scenario import policy_with
from moorage.core import api
from moorage.core.api import Cause, Vote, Voter
from tests.support.scene import Scene
from tests.support.shorthand import AT_ONCE, GPU, evicted, gang, gpu_nodes, gpu_pod, running

NO = Cause("Vetoed", "no")


def plugin(**contributions):
    hooks = {f"moorage_{hook}": api.hookimpl(lambda items=items: items) for hook, items in contributions.items()}
    return {"mine": SimpleNamespace(**hooks)}


def always(vote, tier):
    return Voter(lambda applicant, view: vote, tier=tier)


def broken(*arguments):
    raise RuntimeError("oops")


class TestVotes:
    @pytest.mark.parametrize(
        ("votes", "admitted"),
        [
            ([(Vote.ABSTAIN, 1), (Vote.ABSTAIN, 2)], True),
            ([(Vote.PERMIT, 1), (NO, 1)], False),
            ([(NO, 2), (Vote.PERMIT, 1)], True),
            ([(Vote.ABSTAIN, 1), (NO, 2)], False),
            ([(NO, 1), (Vote.PERMIT, 2)], False),
        ],
    )
    def test_tiers(self, votes, admitted):
        result = simulate(gpu_nodes(1), gpu_pod("p"), plugins=plugin(voters=[always(*each) for each in votes]))
        assert result["p"].reason == (None if admitted else "Vetoed")

    def test_no_permit_lifts_a_limit(self):
        permissive = plugin(voters=[always(Vote.PERMIT, -1)])
        assert (
            simulate(gpu_nodes(1), QueueBuilder("default").limit(gpus=0), gpu_pod("p"), plugins=permissive)["p"].reason
            == "OverLimit"
        )

    def test_a_rejected_workload_blocks_nobody_even_in_strict_order(self):
        voter = Voter(lambda applicant, view: NO if applicant.workload.name == "a" else Vote.ABSTAIN)
        pods = [gpu_pod(name) for name in "abc"]
        result = simulate(
            gpu_nodes(1), QueueBuilder("default").spec(order="StrictFIFO"), pods, plugins=plugin(voters=[voter])
        )
        assert result.nodes == {"a": None, "b": "n0", "c": "n0"}

    def test_in_queue_resources_are_the_minimum_less_what_is_held(self):
        seen = []

        def look(applicant, view):
            seen.append(
                tuple(amounts.get(GPU) for amounts in (applicant.allocated, applicant.in_queue, applicant.requests))
            )
            return Vote.ABSTAIN

        first, *rest = gang("g", 3, gpus=2, members=4)
        simulate(gpu_nodes(1), first.on("n0"), rest, plugins=plugin(voters=[Voter(look)]))
        assert seen == [(2, 4, 4), (6, None, 2)]

    def test_a_voter_that_declares_nothing_is_asked_again_when_another_queue_changes(self):
        def after_a(applicant, view):
            busy = any(queue.running for queue in view.queues() if queue.spec.name == "a")
            return NO if busy and applicant.workload.queue == "b" else Vote.ABSTAIN

        pods = [gpu_pod("a", queue="a").runs_for(10), gpu_pod("b", queue="b").arrives(1)]
        result = simulate(gpu_nodes(1), map(QueueBuilder, "ab"), pods, plugins=plugin(voters=[Voter(after_a)]))
        assert result["b"].started == 10


class Team(msgspec.Struct):
    gpus: int


TEAM = api.Kind("example.com/v1", "Team", "teams", schema=Team, namespaced=False)


def test_another_kind_can_be_translated_into_queues_and_pods_put_in_them():
    source = api.QueueSource(
        TEAM, lambda team: [api.Queue(name=f"team/{team.name}", limit={(api.CLUSTER, GPU): team.body.gpus})]
    )
    by_namespace = api.Annotator(lambda pod, membership: replace(membership, queue=f"team/{pod.namespace}"))
    team = {"apiVersion": "example.com/v1", "kind": "Team", "metadata": {"name": "ml"}, "gpus": 2}
    plugins = plugin(kinds=[TEAM], queues=[source], annotators=[by_namespace])
    result = simulate(gpu_nodes(1), team, PodBuilder("p", "ml").requests(gpus=1).replicas(3), plugins=plugins)
    assert (running(result), result["ml/p-2"].queue) == (2, "team/ml")


def test_a_subtree_names_its_own_sharing_and_preemption():
    last_name_first = api.Sharing(
        name="Reversed",
        divide=lambda account, total, wants, view: [api.Share(0, 0, want) for _, want in wants],
        order=lambda queue, view: (-ord(queue.spec.name),),
        claim=lambda queue, usage, asking: api.Claim.FAIR,
    )
    oldest_first = api.Preemption(name="Oldest", within=True, across=False, cost=lambda victim: (victim.started,))
    queues = [
        QueueBuilder("org").spec(sharing="Reversed", preemption="Oldest"),
        *(QueueBuilder(name).spec(parent="org") for name in "ab"),
    ]
    pods = [
        gpu_pod("a", 4, "a"),
        gpu_pod("old", 4, "b"),
        gpu_pod("x", 4, "b").runs_for(5),
        gpu_pod("young", 4, "b").arrives(5),
    ]
    plugins = plugin(sharing=[last_name_first], tactics=[oldest_first])
    result = simulate(gpu_nodes(1), queues, pods, gpu_pod("high", 4, "b").priority(1).arrives(9), plugins=plugins)
    assert (result["a"].node, evicted(result)) == (None, ["old"])


def test_a_shield_protects_until_the_time_that_it_names():
    shield = api.Shield(lambda victim, view: 500)
    result = simulate(
        gpu_nodes(1),
        AT_ONCE,
        gpu_pod("low", 8),
        gpu_pod("high").priority(1).arrives(1),
        plugins=plugin(shields=[shield]),
    )
    assert [eviction.time for eviction in result.evictions] == [500]


FAULTY = {
    "annotator": {
        "annotators": [api.Annotator(lambda pod, membership: broken() if pod.name == "high" else membership)]
    },
    "voter": {"voters": [Voter(lambda applicant, view: None if applicant.workload.name == "high" else Vote.ABSTAIN)]},
    "shield": {"shields": [api.Shield(broken)]},
    "budget": {"shields": [api.Budget(broken)]},
}


@pytest.mark.parametrize("contributions", FAULTY.values(), ids=FAULTY)
def test_a_plugin_that_fails_evicts_nobody_and_holds_back_one_workload(contributions):
    pods = [gpu_pod("low", 7), gpu_pod("high", 8).priority(1).arrives(1), gpu_pod("other").arrives(2)]
    result = simulate(gpu_nodes(1), pods, plugins=plugin(**contributions))
    assert (result["high"].reason, result["other"].started, evicted(result)) == ("SchedulerError", 2, [])
    assert result["high"].message.startswith("plugin mine failed")


def test_a_sharing_that_fails_stops_reclaim_and_not_scheduling():
    sharing = api.Sharing(name="Broken", divide=broken, order=broken, claim=lambda queue, usage, asking: api.Claim.FAIR)
    pods = [gpu_pod(name, 4, name).replicas(2) for name in "ab"]
    scene = Scene(
        gpu_nodes(1), map(QueueBuilder, "ab"), pods, policy=policy_with({"order": ["mine"]}, plugin(sharing=[sharing]))
    )
    assert (len(scene.plan()), scene.evicting()) == (2, [])
