"""KAI's subgroups of which only some are needed, its delays, its annotations on jobs, and its segments."""

import pytest
from msgspec.structs import replace

from moorage.adapters.testing import JobBuilder, OwnerBuilder, simulate
from moorage.core.api import Started
from tests.support.dialects import kai_group, kai_pod, kai_queue, node
from tests.support.kueue import thing
from tests.support.scene import Scene
from tests.support.shorthand import evicted, running

K = "kai.scheduler/"
LEVELS = thing(f"{K}v1alpha1", "Topology", "t", spec={"levels": [{"nodeLabel": "example.com/rack", "alias": "rack"}]})


def pairs(least, names="xyz", **spec):
    return kai_group("g", minSubGroup=least, subGroups=[{"name": name, "minMember": 2} for name in names], **spec)


def members(name, count=2):
    return kai_pod(name, group="g").label(f"{K}subgroup-name", name).replicas(count)


def counts(result, names="xyz"):
    return [running(result, name) for name in names]


def racks(*sizes):
    return [
        node(f"{rack}{at}", gpus=1).label("example.com/rack", rack)
        for rack, size in zip("abc", sizes, strict=False)
        for at in range(size)
    ]


@pytest.mark.parametrize(
    ("least", "gpus", "started"),
    [(2, 3, [0, 0, 0]), (2, 5, [2, 2, 0]), (2, 6, [2, 2, 2]), (0, 1, [0, 0, 0]), (0, 3, [2, 0, 0])],
)
def test_each_subgroup_starts_whole_once_enough_of_them_fit(least, gpus, started):
    assert counts(simulate(node(gpus=gpus), kai_queue("q"), pairs(least), map(members, "xyz"))) == started


def test_a_subgroup_that_lacks_pods_holds_up_no_other():
    result = simulate(node(gpus=8), kai_queue("q"), pairs(1), members("x", 1), members("y", 3))
    assert counts(result) == [0, 3, 0]
    assert result["x-0"].message == "KaiGroup default/g has too few pods in x, which start together"


@pytest.mark.parametrize(("gpus", "left"), [(1, 4), (2, 4), (3, 0)])
def test_a_preemptor_takes_spare_subgroups_whole_and_then_the_gang(gpus, left):
    urgent = kai_pod("urgent", gpus=gpus).label("priorityClassName", "build-preemptible").arrives(1)
    result = simulate(node(gpus=6), kai_queue("q"), pairs(2), map(members, "xyz"), urgent)
    assert (sorted(counts(result)), running(result, "urgent")) == ([0, left // 2, left // 2], 1)


@pytest.mark.parametrize(("least", "gone"), [(1, ["y-0"]), (2, ["x-0", "x-1", "y-0"])])
def test_a_broken_subgroup_goes_alone_if_the_gang_can_do_without_it(least, gone):
    pods = [pod.on("n") for pod in (*members("x"), *members("y", 1))]
    result = simulate(node(gpus=4), kai_queue("q"), pairs(least), pods)
    assert sorted((each.time, each.name) for each in result.evictions) == [(60, name) for name in gone]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"minSubGroup": 1}, "minSubGroup: it needs 1 subgroups, and has 0"),
        ({"preemptionDelay": "soon"}, "preemptionDelay: 'soon' is neither"),
    ],
)
def test_a_group_that_makes_no_sense_says_so(spec, message):
    with pytest.raises(Exception, match=message):
        simulate(kai_group("g", **spec))


@pytest.mark.parametrize("by_group", [True, False])
def test_a_preemption_delay(by_group):
    urgent = kai_pod("urgent").label("priorityClassName", "build-preemptible").arrives(10)
    group = kai_group("g", priorityClassName="build-preemptible", preemptionDelay="5m0s")
    asker = (
        [group, urgent.annotation("pod-group-name", "g")]
        if by_group
        else urgent.annotation(f"{K}preemption-delay", "5m")
    )
    assert [each.time for each in simulate(node(gpus=1), kai_queue("q"), kai_pod("p"), asker).evictions] == [310]


@pytest.mark.parametrize(("grace", "gone"), [("1h0m0s", [3600]), ("-1s", [])])
def test_a_staleness_grace_period(grace, gone):
    given = [kai_group("g", 2, stalenessGracePeriod=grace), kai_pod("half", group="g").on("n")]
    assert [each.time for each in simulate(node(gpus=1), kai_queue("q"), given).evictions] == gone


@pytest.mark.parametrize(("least", "gpus", "started"), [("3", 2, 0), ("3", 4, 4), ("many", 4, 0)])
def test_a_job_with_a_minimum(least, gpus, started):
    job = JobBuilder("j").parallelism(6).requests(gpus=1).suspend(False).label(f"{K}queue", "q")
    assert running(simulate(node(gpus=gpus), kai_queue("q"), job.annotation(f"{K}batch-min-member", least))) == started


@pytest.mark.parametrize(("earlier", "bound_as", "victims"), [(1, "", 0), (1, "3", 2), (0, "", 2)])
def test_an_upgrade_does_not_release_pods_that_were_started_one_by_one(earlier, bound_as, victims):
    job = JobBuilder("j").uid("u").parallelism(3).requests(gpus=1).suspend(False).scheduler("kai-scheduler")
    pod = kai_pod("j").owner(OwnerBuilder("Job", "j", "batch/v1").uid("u")).on("n")
    pods = pod.annotation("moorage.dev/gang-minimum", bound_as).replicas(2)
    scene = Scene(node(gpus=2), kai_queue("q"), job.annotation(f"{K}batch-min-member", "3"), pods)
    present = scene.policy.record
    scene.state = replace(scene.state, policy=replace(present, planner_version=present.planner_version - earlier))
    scene.record(Started(present))
    scene.now += 3600
    scene.plan()
    assert len(scene.evicting()) == victims


@pytest.mark.parametrize(("least", "started"), [("1", 2), ("2", 0)])
def test_a_job_set_with_a_minimum(least, started):
    template = {"spec": {"parallelism": 2, "template": {"spec": kai_pod("p").build()["spec"]}}}
    spec = {"replicatedJobs": [{"name": name, "template": template} for name in "ab"]}
    job = thing("jobset.x-k8s.io/v1alpha2", "JobSet", "j", "default", spec=spec).label(f"{K}queue", "q")
    assert running(simulate(node(gpus=3), kai_queue("q"), job.annotation(f"{K}batch-min-member", least))) == started


def segmented(placement):
    template = {"spec": kai_pod("p").build()["spec"]}
    roles = {role: {"replicas": count, "template": template} for role, count in (("Master", 1), ("Worker", 4))}
    job = thing("kubeflow.org/v1", "PyTorchJob", "j", "default", spec={"pytorchReplicaSpecs": roles})
    job = job.label(f"{K}queue", "q").annotation(f"{K}topology", "t").annotation(f"{K}segment-size", "2")
    return job.annotation(f"{K}segment-topology-{placement}-placement", "rack")


def test_each_segment_of_workers_is_in_one_domain():
    result = simulate(racks(1, 2, 2), LEVELS, kai_queue("q"), segmented("required"))
    assert "".join(result[f"j-worker-{at}"].node[0] for at in range(4)) in ("bbcc", "ccbb")
    assert running(simulate(racks(1, 1, 3), LEVELS, kai_queue("q"), segmented("required"))) == 0


def test_a_preferred_level_draws_each_segment_together():
    nodes = [node(f"n{at}", gpus=1).label("example.com/rack", "abc"[at % 3]) for at in range(15)]
    result = simulate(nodes, LEVELS, kai_queue("q"), segmented("preferred"))
    used = [int(result[f"j-worker-{at}"].node[1:]) % 3 for at in range(4)]
    assert (used[0], used[2], evicted(result)) == (used[1], used[3], [])
