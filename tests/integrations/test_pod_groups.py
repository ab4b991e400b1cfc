"""Kubernetes' own gang API, in each of its versions."""

import pytest

from moorage.adapters.testing import JobBuilder, NodeBuilder, PodBuilder, QueueBuilder, simulate
from moorage.core.errors import MoorageError
from tests.support.dialects import node, priority_class
from tests.support.kueue import thing
from tests.support.pod_groups import evicted_whole, in_group, member, pod_group
from tests.support.shorthand import running

VERSIONS = ("v1beta1", "v1alpha3", "v1alpha2")
ONE_RACK = {"topology": [{"key": "rack"}]}
URGENT = PodBuilder("urgent").requests(cpu=1).priority(10).arrives(10)


def conditions(result):
    (patch,) = (each for each in result.patches if each.kind.name == "PodGroup")
    return patch.kind.api_version, {each["type"]: (each["status"], each["reason"]) for each in patch.body["conditions"]}


def victims(result):
    return len(result.evictions)


@pytest.mark.parametrize("version", VERSIONS)
def test_its_minimum_starts_together_and_its_condition_says_so(version):
    short, enough = (simulate(node(cpu=cpu), pod_group("g", 3, version), member().replicas(4)) for cpu in (2, 3))
    assert (running(short), running(enough)) == (0, 3)
    scheduled = "PodGroupScheduled" if version == "v1alpha2" else "PodGroupInitiallyScheduled"
    assert conditions(short) == (f"scheduling.k8s.io/{version}", {scheduled: ("False", "Unschedulable")})
    assert conditions(enough)[1] == {scheduled: ("True", "Scheduled")}


def test_each_replica_of_a_workloads_group_is_a_gang():
    groups = [{"name": "a", "policy": {"gang": {"minCount": 2}}}]
    workload = thing("scheduling.k8s.io/v1alpha1", "Workload", "w", "default", spec={"podGroups": groups})

    def pods(name, group):
        named = {"name": "w", "podGroup": group, "podGroupReplicaKey": name}
        return PodBuilder(name).requests(cpu=1).merge({"spec": {"workloadRef": named}}).replicas(2)

    result = simulate(node(cpu=3), workload, pods("x", "a"), pods("y", "a"), pods("z", "b"))
    assert [running(result, name) for name in "xyz"] == [2, 0, 0]
    assert "Workload default/w has no group b" in result["z-0"].message


def test_pods_wait_for_their_group():
    assert "PodGroup default/g of scheduling.k8s.io is gone" in simulate(node(cpu=1), member())["g"].message
    assert simulate(node(cpu=1), member(), pod_group().arrives(30))["g"].started == 30


def test_a_bad_minimum_is_named():
    with pytest.raises(MoorageError, match="minCount"):
        simulate(pod_group(size=-1))


def test_the_group_takes_the_place_of_its_jobs_gang_unless_it_asks_for_nothing():
    job = JobBuilder("j").parallelism(3).requests(cpu=1).suspend(False).scheduler().template(in_group())
    cases = [(job, 3), (job.gang(), 2), (job.gang(), None), (job, None)]
    assert [running(simulate(node(cpu=2), each, pod_group(size=size))) for each, size in cases] == [0, 2, 0, 2]


@pytest.mark.parametrize("keys", [{}, {"moorage.dev/topology-required": "zone"}])
def test_its_pods_share_a_domain_whatever_else_they_require(keys):
    sizes = {"a": 2, "b": 1}
    nodes = [
        NodeBuilder(rack).allocatable(cpu=cpu).label("rack", rack).label("zone", "z") for rack, cpu in sizes.items()
    ]
    pods = member().merge({"metadata": {"annotations": keys}}).replicas(3)
    assert running(simulate(nodes, pod_group(size=3), pods)) == 3
    assert running(simulate(nodes, pod_group(size=3, schedulingConstraints=ONE_RACK), pods)) == 0


@pytest.mark.parametrize("version", ["v1beta1", "v1alpha2"])
def test_its_disruption_mode_says_whether_a_pod_may_go_alone(version):
    modes = ({}, evicted_whole(version))
    results = (
        simulate(node(cpu=3), pod_group("g", 2, version, **each), member().replicas(3), URGENT) for each in modes
    )
    assert [victims(each) for each in results] == [1, 3]


@pytest.mark.parametrize("keeper", [{"moorage.dev/preemptible": "false"}, {}])
def test_one_member_within_a_guarantee_does_not_protect_a_group_that_goes_whole(keeper):
    queues = QueueBuilder("a").guarantee(cpu=1, gpus=1), QueueBuilder("b").guarantee(cpu=3)
    first = PodBuilder("first").queue("a").merge(in_group()).merge({"metadata": {"annotations": keeper}})
    first = first.requests(cpu=1) if keeper else first.requests(gpus=1)
    group = pod_group(**evicted_whole("v1beta1")), first, member().queue("a").arrives(1).replicas(3)
    owner = PodBuilder("owner").queue("b").requests(cpu=3).arrives(100)
    assert simulate(node(cpu=4, gpus=1), queues, group, owner)["owner"].started == 100


def test_its_class_and_policy_count_in_place_of_its_pods():
    held = PodBuilder("held").requests(cpu=1).priority(5).grace(0)
    given = node(cpu=1), held, priority_class("low", 1), priority_class("high", 10), member().priority(10).arrives(10)
    high = {"priorityClassName": "high"}
    specs = [{"priorityClassName": "low"}, high, high | {"preemptionPolicy": "Never"}]
    assert [victims(simulate(given, pod_group(**each))) for each in specs] == [0, 1, 0]


@pytest.mark.parametrize(("name", "priority"), [("high", 10), ("system-node-critical", 2_000_001_000)])
def test_it_cannot_raise_its_pods_priority(name, priority):
    group = pod_group(priorityClassName=name, priority=priority)
    assert f"give it priorityClassName {name} too" in str(simulate(node(cpu=1), group, member())["g"].message)


def test_the_group_of_another_schedulers_pods_is_not_written():
    result = simulate(node(cpu=1), pod_group(), member().scheduler("default-scheduler").on("n"))
    assert not [each for each in result.patches if each.kind.name == "PodGroup"]


@pytest.mark.parametrize(
    ("field", "value"),
    [("resourceClaims", [{"name": "c", "resourceClaimName": "c"}]), ("parentCompositePodGroupName", "p")],
)
def test_what_is_not_honoured_is_reported(field, value):
    with pytest.raises(ValueError, match=f"spec.{field} is not implemented"):
        simulate(pod_group(**{field: value}))
