"""Kueue's topology-aware scheduling: domains, groups, slices, ranks and the gate."""

import pytest

from moorage.adapters.testing import NodeBuilder, PodBuilder, TFJobBuilder, simulate
from moorage.core.api import Grant, TopologyAssignment
from moorage.core.fold.jobs.desired import desired_edit, pods_to_ungate
from moorage.core.release.template_gates import gated_jobs
from moorage.core.state.jobs import JobId
from moorage.integrations.jobs import trainer
from moorage.integrations.kueue.assignments import read_assignment
from tests.support.job_manifests import job_set, leader_workers, replicated, template, train_job
from tests.support.kueue import VERSION, K, flavor, group, job, priorities, queue, roomy, thing
from tests.support.scene import Scene

GATE, HOSTNAME = f"{K}topology", "kubernetes.io/hostname"
JOB = "default/Job/j"


def test_a_gate_that_kueue_left_in_a_template_is_lifted_and_no_other():
    def gated(name, *gates):
        return job(name).template({"spec": {"schedulingGates": [{"name": each} for each in gates]}})

    result = simulate(roomy(), queue("q", 9), gated("j", GATE), gated("k", GATE, "example.com/own"))
    assert result.nodes == {"j-0": "big", "k-0": None}


def racks(**sizes):
    """A queue whose flavor has racks of so many nodes, each of one CPU. Those of the rack `a` are a0, a1 and so on."""
    nodes = [node(f"{rack}{at}") for rack, size in sizes.items() for at in range(size)]
    levels = [{"nodeLabel": "rack"}, {"nodeLabel": HOSTNAME}]
    policy = {"withinClusterQueue": "LowerPriority"}
    topology = thing(VERSION, "Topology", "t", spec={"levels": levels})
    return [nodes, topology, flavor(topologyName="t"), queue("q", 99, preemption=policy), priorities(9)]


def node(name):
    return NodeBuilder(name).allocatable(cpu=1).label("rack", name[0]).label(HOSTNAME, name)


def two_roles(**more):
    asked = {f"{K}podset-required-topology": "rack", **more}
    tf = TFJobBuilder("t").replicas("PS", 2, annotations=asked).replicas("Worker", 3, annotations=asked)
    return tf.requests(cpu=1).queue("q")


def racks_of(result, prefix):
    return "".join(node[0] if node else "-" for name, node in sorted(result.nodes.items()) if name.startswith(prefix))


def test_each_role_has_a_rack_of_its_own_unless_they_are_a_group():
    grouped = two_roles(**{f"{K}podset-group-name": "g"})
    assert racks_of(simulate(racks(a=2, b=3, c=5), two_roles()), "t-") == "aabbb"
    assert racks_of(simulate(racks(a=2, b=3, c=5), grouped), "t-") == "ccccc"
    assert racks_of(simulate(racks(a=2, b=3), grouped), "t-") == "-----"


def test_a_job_preempts_for_a_rack_for_each_role():
    low = [job(f"low{at}", at=at) for at in range(6)]
    result = simulate(racks(a=2, b=3, c=1), low, two_roles().workload_priority_class("p9").arrives(10))
    assert racks_of(result, "t-") == "aabbb"
    assert len(result.evictions) == 5


def sliced(pods=4, size=2, *, indexed=True):
    made = job("j", pods=pods).pod_annotation(f"{K}podset-slice-required-topology", "rack")
    made = made.pod_annotation(f"{K}podset-slice-size", str(size))
    return made.merge({"spec": {"completionMode": "Indexed"}}) if indexed else made


@pytest.mark.parametrize("scheduler", ["moorage", "default-scheduler"])
def test_ranks_get_the_places_of_their_slices_in_order(scheduler):
    result = simulate(racks(a=7, b=6, c=5), sliced(12, 6).scheduler(scheduler))
    assert [result.nodes[f"j-{rank}"] for rank in range(12)] == [f"{rack}{at}" for rack in "ab" for at in range(6)]


@pytest.mark.parametrize(
    ("sizes", "made", "expected"),
    [
        ({"a": 3, "b": 1, "c": 1}, sliced(), "----"),
        ({"a": 1, "b": 2, "c": 2}, sliced(5), "bbcca"),
        ({"a": 3, "b": 3}, sliced(indexed=False), "aabb"),
    ],
)
def test_slices_must_fit_and_a_short_one_is_the_last(sizes, made, expected):
    assert racks_of(simulate(racks(**sizes), made), "j-") == expected


def test_the_pods_of_a_group_go_by_their_index_and_stay_one_role():
    pod = PodBuilder("p").requests(cpu=1).label(f"{K}queue-name", "q").label(f"{K}pod-group-name", "g")
    pod = pod.annotation(f"{K}pod-group-total-count", "3").annotation(f"{K}podset-required-topology", "rack")
    pods = [pod.named(f"p{at}").label(f"{K}pod-group-pod-index", str(2 - at)) for at in range(3)]
    result = simulate(racks(a=2, b=3), pods)
    assert (result.nodes, len(result.evictions)) == ({"p0": "b2", "p1": "b1", "p2": "b0"}, 0)


def test_slices_nest():
    nested = f'[{{"topology": "rack", "size": 4}}, {{"topology": "{HOSTNAME}", "size": 2}}]'
    made = job("j", cpu="500m", pods=4).pod_annotation(f"{K}podset-slice-required-topology-constraints", nested)
    assert set(simulate(racks(a=1, b=2), made).nodes.values()) == {"b0", "b1"}


@pytest.mark.parametrize(
    ("made", "message"),
    [
        (sliced(size=0), "a number of pods in"),
        (sliced().pod_annotation(f"{K}podset-slice-required-topology", "row"), "no topology with the level row"),
        (job("j").pod_annotation(f"{K}podset-slice-required-topology-constraints", "[]"), "cannot be read"),
    ],
)
def test_slices_that_make_no_sense_keep_the_job_out(made, message):
    assert message in simulate(racks(a=4), made)["j-0"].message


def admitted(*more):
    """A Job of two slices that is admitted to a0, a1, b0 and b1, and has no pods yet."""
    scene = Scene(racks(a=3, b=3), sliced(), *more)
    scene.plan()
    return scene


def pod_of_job(scene, name, rank=None):
    uid = scene.state.jobs[JOB].resolved.source.uid
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": uid, "controller": True}
    pod = PodBuilder(name).requests(cpu=1).merge({"metadata": {"ownerReferences": [owner]}})
    return pod if rank is None else pod.label("batch.kubernetes.io/job-completion-index", str(rank))


def due(scene, sent=None):
    return {pod.name: grant for pod, grant in pods_to_ungate(scene.state.jobs[JOB], scene.state, sent)}


def test_a_role_that_asks_for_no_level_is_given_its_nodes_too():
    for made in (job("j", pods=2), job("j", pods=2).pod_annotation(f"{K}podset-unconstrained-topology", "true")):
        scene = Scene(racks(a=1, b=1), made)
        scene.plan()
        scene.add(pod_of_job(scene, "p", rank=1).gate(GATE))
        assert due(scene)["p"].node_labels == {HOSTNAME: "b0"}


def test_a_template_gets_with_the_gate_what_a_real_kueue_would_find_its_pods_by():
    scene = Scene(racks(a=1), made := job("j"))
    scene.plan()
    desired_edit(scene.state.jobs[JOB]).change(manifest := made.build())
    started = manifest["spec"]["template"]
    assert started["spec"]["schedulingGates"] == [{"name": GATE}]
    assert started["metadata"]["labels"] == {f"{K}podset": "main"}
    assert started["metadata"]["annotations"].pop(f"{K}workload").startswith("job-j-")
    assert started["metadata"]["annotations"] == {f"{K}podset-unconstrained-topology": "true"}


def test_beside_other_flavors_one_with_a_topology_is_only_for_those_who_ask():
    plain = [flavor("plain", nodeLabels={"rack": "z"}), node("z0")]
    mixed = [*racks(a=2)[:2], flavor("racked", topologyName="t", nodeLabels={"rack": "a"}), plain]
    asks = job("asks").pod_annotation(f"{K}podset-unconstrained-topology", "true")
    for order in ({"racked": 9, "plain": 9}, {"plain": 9, "racked": 9}):
        result = simulate(mixed, queue("q", groups=[group(**order)]), job("first", pods=1), job("second"), asks)
        assert result.nodes == {"asks-0": "a0", "first-0": "z0", "second-0": None}


def test_a_place_that_is_being_given_is_not_given_again():
    scene = admitted()
    scene.add(pod_of_job(scene, "z").gate(GATE))
    sent = {scene.pod("z").uid: due(scene)["z"]}
    scene.add(pod_of_job(scene, "y").gate(GATE))
    assert {name: grant.node_labels[HOSTNAME] for name, grant in due(scene, sent).items()} == {"z": "a0", "y": "a1"}


def test_the_last_rank_gets_its_room_even_if_it_comes_first():
    scene = admitted()
    scene.add(pod_of_job(scene, "p", rank=3).merge({"spec": {"nodeSelector": {HOSTNAME: "b1"}}}))
    assert scene.plan() == {"p": "b1"}
    assert sorted(scene.state.assumed.values()) == ["a0", "a1", "b0", "b1"]


def test_an_assignment_is_read_in_kueues_compressed_form_and_dropped_if_it_is_unsound():
    values = [{"individual": {"prefix": "node-", "roots": ["1", "2"]}}]
    field = {
        "levels": [HOSTNAME],
        "slices": [{"domainCount": 2, "valuesPerLevel": values, "podCounts": {"universal": 3}}],
    }
    found = read_assignment(field, 6, ("rack", HOSTNAME))
    assert (found.levels, found.domains) == (("rack", HOSTNAME), ((("node-1",), 3), (("node-2",), 3)))
    assert read_assignment(field, 5, ()) is None


def _with_slices(template):
    asked = {f"{K}podset-slice-required-topology": "rack", f"{K}podset-slice-size": "2"}
    template["metadata"] = {"annotations": asked}


def test_a_train_job_has_slices_and_passes_the_gate_on():
    runtime, train = (each.build() for each in train_job(4))
    _with_slices(runtime["spec"]["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"])
    train["metadata"]["labels"] = {f"{K}queue-name": "q"}
    assert racks_of(simulate(racks(a=3, b=1, c=3), runtime, train), "j-") == "aacc"
    assert racks_of(simulate(racks(a=3, b=1), runtime, train), "j-") == "----"
    assigned = TopologyAssignment(levels=("rack",), domains=((("a",), 4),), gate=GATE)
    overrides = dict(trainer.KINDS[0].adjust(train, [Grant(role="node", count=4, topology=assigned)]))
    assert overrides["spec", "podTemplateOverrides"][0]["spec"] == {"schedulingGates": [{"name": GATE}]}


def test_a_leader_worker_sets_slices_are_of_its_workers():
    made = leader_workers(1, 5).build()
    made["metadata"]["labels"] = {f"{K}queue-name": "q"}
    _with_slices(made["spec"]["leaderWorkerTemplate"]["workerTemplate"])
    assert "needs a leaderTemplate" in simulate(racks(a=5), made)["j-0-leader-0"].message
    made["spec"]["leaderWorkerTemplate"]["leaderTemplate"] = template()
    assert racks_of(simulate(racks(a=2, b=1, c=2), made), "j-") == "baacc"


def test_a_group_may_name_the_label_that_has_its_ranks():
    pod = PodBuilder("p").requests(cpu=1).label(f"{K}queue-name", "q").label(f"{K}pod-group-name", "g")
    pod = pod.annotation(f"{K}pod-group-total-count", "2").annotation(f"{K}pod-group-pod-index-label", "number")
    pods = [pod.named(f"p{at}").label("number", str(2 - at)).annotation(f"{K}pod-index-offset", "1") for at in range(2)]
    assert simulate(racks(a=2), pods).nodes == {"p0": "a1", "p1": "a0"}


def test_a_release_follows_the_train_job_whose_job_set_has_the_gate():
    runtime, train = (each.build() for each in train_job(2))
    train["metadata"]["labels"] = {f"{K}queue-name": "q"}
    scene = Scene(racks(a=2), runtime, train)
    uid = scene.state.jobs["default/TrainJob/j"].resolved.source.uid
    owner = {"apiVersion": train["apiVersion"], "kind": "TrainJob", "name": "j", "uid": uid, "controller": True}
    scene.add(job_set(replicated("node", 1)).merge({"metadata": {"ownerReferences": [owner]}}))
    (found,) = gated_jobs(scene.state, scene.policy, {JobId("JobSet", "default", "j"): frozenset([GATE])})
    assert (found.kind.name, found.gates) == ("TrainJob", {GATE})
