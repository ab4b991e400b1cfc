"""What becomes of an admitted job's topology assignment when its nodes fail, or come only after its checks."""

import pytest
from msgspec.structs import replace

from moorage.adapters.query_worker.router import Router
from moorage.adapters.query_worker.wire import LogAddress, Request
from moorage.adapters.testing import PodBuilder, simulate
from moorage.core.api import Phase, Reassign
from moorage.core.fold.jobs.domains import misdirected_pods
from moorage.core.fold.snapshot import audit
from moorage.core.insight.questions import AskExplanation
from moorage.core.planning.planner import Planner
from moorage.core.visibility import EVERYTHING
from tests.integrations.test_kueue_provisioning import autoscaled, requested
from tests.integrations.test_kueue_topology import GATE, HOSTNAME, JOB, due, node, pod_of_job, racks, sliced
from tests.support.kueue import VERSION, K, flavor, job, thing
from tests.support.kueue_mirror import Mirrored
from tests.support.scene import stored

DOWN = "node.kubernetes.io/unreachable"


def asking(pods=2, *, gang=True, **asked):
    made = job("j", pods=pods).merge({"spec": {"completionMode": "Indexed"}})
    made = made.label("moorage.dev/gang", "j") if gang else made
    for key, level in asked.items():
        made = made.pod_annotation(f"{K}podset-{key}-topology", level)
    return made


class Running(Mirrored):
    """The Job j, whose pod of rank r is `p<r>` and runs at its place. A cold planner checks each decision."""

    def __init__(self, made, *more, **sizes):
        super().__init__(racks(**sizes), made)
        self.settle()
        self.resume("j")
        self.add(*(pod_of_job(self, f"p{rank}", rank).on(name) for rank, name in enumerate(self.assigned())), *more)
        self.settle()

    def plan(self):
        cold = [record for _, record in Planner(self.policy).plan(self.state, self.now)]
        before = len(self.records)
        placed = super().plan()
        assert (self.records[before:], audit(self.state, self.policy)) == (cold, [])
        return placed

    def assigned(self):
        (role,) = self.status("j")["admission"]["podSetAssignments"]
        (only,) = role["topologyAssignment"]["slices"]
        names, counts = only["valuesPerLevel"][0]["individual"]["roots"], only["podCounts"]["individual"]
        return [name for name, count in zip(names, counts, strict=True) for _ in range(count)]

    def unhealthy(self):
        return [each["name"] for each in self.status("j").get("unhealthyNodes", ())]

    def held(self):
        return sorted(name for key, name in self.state.assumed.items() if key.startswith("default/j:"))

    def lose(self, *names):
        for name in names:
            self.delete(self.state.nodes[name])
            for pod in [pod for pod in self.state.pods.values() if pod.node == name]:
                self.delete(pod)
        self.settle()

    def ungate(self, name):
        grant = due(self)[name]
        self.change(grant.confine(self.pod(name)), gates=(), annotations=grant.annotations)

    def at(self, now):
        self.now = now
        self.settle()
        return self.conditions("j").get("Evicted")


def filler(name):
    return PodBuilder(f"on-{name}").requests(cpu=1).on(name)


@pytest.mark.parametrize(
    "failure",
    [
        lambda scene: scene.delete(scene.state.nodes["b0"]),
        lambda scene: scene.add(node("b0").taint(DOWN)),
        lambda scene: scene.add(node("b0").merge({"spec": {"unschedulable": True}})),
        lambda scene: scene.add(filler("b0")),
    ],
    ids=["deleted", "tainted", "cordoned", "filled"],
)
def test_a_failed_node_is_replaced_within_its_slices_domain_and_its_room_is_held(failure):
    scene = Running(sliced(), a=3, b=3)
    scene.delete(scene.pod("p2"))
    failure(scene)
    scene.settle()
    assert (scene.assigned(), scene.unhealthy(), scene.held()) == (["a0", "a1", "b2", "b1"], [], ["b2"])
    scene.add(pod_of_job(scene, "new", rank=2).gate(GATE))
    assert due(scene)["new"].node_labels == {HOSTNAME: "b2"}


def test_a_node_has_not_failed_while_the_jobs_pod_runs_there_and_is_replaced_once_that_is_overdue():
    scene = Running(asking(required="rack"), a=3)
    scene.add(node("a0").taint(DOWN))
    scene.settle()
    assert scene.unhealthy() == []
    scene.change(scene.pod("p0"), terminating=True, leaves=30.0)
    scene.add(pod_of_job(scene, "new", rank=0).gate(GATE))
    assert due(scene) == {}
    scene.at(89)
    assert (scene.unhealthy(), due(scene)) == (["a0"], {})
    scene.at(90)
    assert (scene.unhealthy(), due(scene)["new"].node_labels[HOSTNAME]) == ([], "a2")


def test_it_is_not_evicted_while_its_only_pod_is_leaving_and_a_replacement_is_free():
    scene = Running(asking(1, required="rack"), a=2)
    scene.add(node("a0").taint(DOWN))
    scene.change(scene.pod("p0"), terminating=True, leaves=30.0)
    scene.settle()
    assert (scene.at(89), scene.at(90), scene.assigned()) == (None, None, ["a1"])


def in_stages(status):
    """A JobSet whose role `post` gets its pod once `train` has this status."""

    def stage(name, **more):
        container = {"name": "c", "image": "i", "resources": {"requests": {"cpu": "1"}}}
        pod = {
            "metadata": {"annotations": {f"{K}podset-required-topology": "rack"}},
            "spec": {"containers": [container]},
        }
        return {"name": name, "template": {"spec": {"parallelism": 1, "completions": 1, "template": pod}}, **more}

    stages = [stage("train"), stage("post", dependsOn=[{"name": "train", "status": status}])]
    made = thing("jobset.x-k8s.io/v1alpha2", "JobSet", "j", "default", spec={"suspend": True, "replicatedJobs": stages})
    return made.label(f"{K}queue-name", "q")


def test_the_node_of_a_stage_that_has_not_begun_costs_the_job_nothing_and_is_still_replaced():
    down = node("a1").taint(DOWN).arrives(10)
    result = simulate(racks(a=2), in_stages("Complete"), down, node("a2").arrives(3000), job("other", at=3000))
    assert (result.evictions, result.nodes["j-train-0"], result.nodes["other-0"]) == ((), "a0", None)


def test_the_wait_for_a_later_stages_node_begins_with_its_pod():
    scene = Mirrored(racks(a=2), in_stages("Ready").uid("u"))
    scene.settle()
    source = scene.state.objects("JobSet.jobset.x-k8s.io")["default/j"]
    scene.change(source, job=replace(source.job, suspended=False))
    scene.add(node("a1").taint(DOWN))
    scene.settle()
    scene.now = 500
    owner = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "name": "j", "uid": "u", "controller": True}
    pod = PodBuilder("post").requests(cpu=1).gate(GATE).label("jobset.sigs.k8s.io/replicatedjob-name", "post")
    scene.add(pod.merge({"metadata": {"ownerReferences": [owner]}}))
    scene.settle()
    status = scene.job("j").admission_status
    assert (status.unhealthy, status.lacks_nodes_since, status.stop) == (("a1",), 500, None)


def test_the_room_of_a_lost_pod_is_kept_from_other_jobs_also_after_a_restart():
    scene = Running(asking(required="rack"), job("other"), a=2)
    scene.delete(scene.pod("p1"))
    for _ in range(2):
        scene.settle()
        assert (scene.held(), scene.job("other").phase) == (["a1"], Phase.WAITING)
        scene.restart()


def test_on_a_full_cluster_it_takes_each_node_of_its_domain_that_comes_free():
    scene = Running(asking(3, required="rack"), filler("a3"), filler("a4"), a=5, b=1)
    scene.lose("a0", "a1")
    scene.add(pod_of_job(scene, "new", rank=0).gate(GATE), job("other", pods=2))
    assert scene.unhealthy() == ["a0", "a1"]
    scene.delete(scene.pod("on-a3"))
    scene.restart()
    scene.settle()
    assert (scene.assigned(), scene.unhealthy(), due(scene)) == (["a3", "a1", "a2"], ["a1"], {})
    scene.delete(scene.pod("on-a4"))
    scene.settle()
    assert (scene.assigned(), scene.held(), list(due(scene))) == (["a3", "a4", "a2"], ["a3", "a4"], ["new"])
    assert scene.at(1000) is None


def test_explain_names_the_node_that_a_gated_pod_waits_to_have_replaced(tmp_path):
    scene = Running(asking(required="rack"), a=2)
    scene.lose("a0")
    scene.add(pod_of_job(scene, "new", rank=0).gate(GATE))
    with stored(scene, tmp_path):
        request = Request(AskExplanation(namespace="default", kind="Job", name="j"), EVERYTHING, scene.now)
        assert b"has yet replaced a0" in Router(LogAddress(data_dir=str(tmp_path))).reply(request).body


def test_a_node_that_comes_back_is_used_again():
    scene = Running(asking(required="rack"), a=2)
    scene.lose("a0")
    scene.add(node("a0"))
    scene.settle()
    assert (scene.unhealthy(), scene.held(), "WaitingForNodes" in scene.conditions("j")) == ([], ["a0"], False)


@pytest.mark.parametrize(("lost", "seconds"), [(["a0"], 900), (["a0", "a1"], 60)])
def test_without_a_replacement_it_is_evicted_at_a_deadline_that_a_restart_does_not_move(lost, seconds):
    scene = Running(asking(required="rack"), a=2, b=1)
    scene.now = 100
    scene.lose(*lost)
    assert scene.planner.next_timer == 100 + seconds
    scene.now = 130
    scene.restart()
    assert scene.at(99 + seconds) is None
    assert scene.at(100 + seconds) == ("True", "NodeFailures")
    assert "replaced a0" in scene.job("j").admission_status.stop.message


def test_a_job_whose_other_pods_can_work_is_not_evicted_and_those_are_still_replaced():
    scene = Running(asking(3, gang=False, required="rack"), a=3)
    scene.lose("a0")
    scene.delete(scene.pod("p1"))
    scene.add(*(pod_of_job(scene, f"new{rank}", rank).gate(GATE) for rank in (0, 1)))
    assert (scene.at(1000), list(due(scene))) == (None, ["new1"])


@pytest.mark.parametrize(
    ("made", "lost", "expected"),
    [
        (asking(preferred="rack"), ["a0"], ["b0", "a1"]),
        (asking(unconstrained="true"), ["a0"], ["b0", "a1"]),
        (asking(), ["a0"], ["b0", "a1"]),
        (asking(1, required=HOSTNAME), ["a0"], ["a1"]),
        (sliced(2), ["a0", "a1"], ["b0", "b1"]),
    ],
)
def test_only_what_is_required_confines_the_replacement(made, lost, expected):
    scene = Running(made, a=2, b=2)
    scene.lose(*lost)
    assert scene.assigned() == expected


@pytest.mark.parametrize("scheduler", ["moorage", "default-scheduler"])
def test_a_pod_whose_node_fails_between_its_ungating_and_its_bind_is_replaced(scheduler):
    scene = Running(asking(required="rack").scheduler(scheduler), a=3)
    scene.delete(scene.pod("p0"))
    scene.settle()
    scene.add(pod_of_job(scene, "sent", 0).scheduler(scheduler).gate(GATE))
    scene.ungate("sent")
    assert list(misdirected_pods(scene.state.jobs[JOB], scene.state)) == []
    scene.add(node("a0").taint(DOWN))
    scene.settle()
    assert (list(misdirected_pods(scene.state.jobs[JOB], scene.state)), scene.held()) == ([scene.pod("sent")], ["a2"])


def test_a_pods_own_choice_of_nodes_is_not_taken_for_the_place_that_it_was_sent_to():
    terms = [{"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": [name]}]} for name in ("a0", "a1")]
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    scene = Running(asking(), a=3)
    for name in ("p0", "p1"):
        scene.delete(scene.pod(name))
    scene.add(pod_of_job(scene, "either", 1).gate(GATE).merge({"spec": {"affinity": affinity}}))
    scene.ungate("either")
    scene.add(pod_of_job(scene, "never-gated", 0).merge({"spec": {"nodeSelector": {HOSTNAME: "a2"}}}))
    assert list(misdirected_pods(scene.state.jobs[JOB], scene.state)) == []


def test_no_room_is_held_for_a_rank_that_is_done():
    scene = Running(asking(required="rack"), a=2)
    scene.finish("p0")
    found = scene.state.objects("Job.batch")["default/j"]
    (role,) = found.job.roles
    scene.change(found, job=replace(found.job, roles=(replace(role, left=1),)))
    before = len(scene.records)
    scene.lose("a0")
    assert not any(isinstance(record.event, Reassign) for record in scene.records[before:])


def test_a_pod_groups_replacement_is_not_confined_to_the_node_of_the_pod_that_its_role_was_read_from():
    pod = PodBuilder("p").requests(cpu=1).label(f"{K}queue-name", "q").label(f"{K}pod-group-name", "g")
    pod = pod.annotation(f"{K}pod-group-total-count", "2").annotation(f"{K}podset-required-topology", "rack")
    pod = pod.annotation(f"{K}pod-group-serving", "true")
    first = [pod.named("p0"), pod.named("p1").runs_for(5)]
    down = node("a1").taint(DOWN).arrives(10)
    assert simulate(racks(a=3), first, down, pod.named("p2").arrives(20)).nodes["p2"] == "a2"


def provisioned(made):
    topology = thing(VERSION, "Topology", "t", spec={"levels": [{"nodeLabel": "rack"}, {"nodeLabel": HOSTNAME}]})
    rule = {"key": "booking", "valueFromProvisioningClassDetail": "Name"}
    return requested(made, topology, flavor(topologyName="t"), node("z0"), podSetUpdates={"nodeSelector": [rule]})


def delay_of(scene):
    (role,) = scene.status("j")["admission"]["podSetAssignments"]
    return role["delayedTopologyRequest"], "topologyAssignment" in role, scene.conditions("j")["Admitted"]


@pytest.mark.parametrize("made", [asking(required="rack"), sliced(2), asking()], ids=["rack", "slice", "implied"])
def test_with_a_provisioning_check_the_assignment_waits_for_the_check_and_then_for_its_nodes(made):
    scene = provisioned(made)
    scene.add(node("z1"))
    scene.restart()
    scene.now = 110
    scene.settle()
    assert delay_of(scene) == ("Pending", False, ("False", "UnsatisfiedAdmissionChecks"))
    assert autoscaled(scene, "Provisioned", provisioningClassDetails={"Name": "b"}).endswith("-1")
    scene.add(node("a0").label("booking", "b"))
    scene.restart()
    scene.settle()
    assert (delay_of(scene), scene.starts("j")) == (
        ("Pending", False, ("False", "PendingDelayedTopologyRequests")),
        False,
    )
    scene.add(node("a1").label("booking", "b"))
    for _ in range(2):
        scene.settle()
        assert (delay_of(scene), scene.starts("j")) == (("Ready", True, ("True", "Admitted")), True)
        assert sorted(scene.state.assumed.values()) == ["a0", "a1"]
        scene.restart()


def test_a_job_whose_provisioned_nodes_never_suit_it_gives_its_quota_back():
    scene = provisioned(asking(required="rack"))
    autoscaled(scene, "Provisioned")
    scene.now += 900
    scene.plan()
    assert scene.job("j").admission_status.stop.ground == "NodeFailures"
