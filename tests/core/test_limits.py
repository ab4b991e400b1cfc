"""Each limit, from just inside and from just past it."""

import json

import pytest

from moorage.adapters import documents
from moorage.adapters.testing import PodBuilder, QueueBuilder
from moorage.core.api import Cause, Queue
from moorage.core.decode import nesting
from moorage.core.errors import MoorageError, did_you_mean
from moorage.core.fold.jobs import expected_pods
from moorage.core.fold.snapshot import audit
from moorage.core.planning.quota.tree import QueueTree
from moorage.integrations.shared import configs
from tests.support import absurd
from tests.support.absurd import JOB, POD, REQUIRED, Watched, asking, keys, pod_with, queued
from tests.support.dialects import kai_group, task_group, volcano_group
from tests.support.kueue import priorities
from tests.support.scene import default_policy


def ports(count):
    listed = [{"containerPort": port, "hostPort": port} for port in range(1, count + 1)]
    return [{"name": "c", "ports": listed}]


def shunning(count):
    return {"podAntiAffinity": {REQUIRED: [{"topologyKey": "k"}] * count}}


def spreading(count):
    return [{"topologyKey": "k", "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}] * count


def chain(levels):
    return [{"name": f"s{level}", "parent": f"s{level - 1}" if level else None} for level in range(levels)]


def tower(levels):
    queues = [QueueBuilder(f"l{level}").spec(parent=f"l{level - 1}" if level else "") for level in range(levels)]
    return [queues, POD.queue(f"l{levels - 1}")]


LIMITS = {
    "gang": (150_000, lambda n: POD.gang("g", n)),
    "roles": (512, absurd.job_set),
    "task groups": (512, lambda n: absurd.with_task_groups(*(task_group(f"g{i}", int(not i)) for i in range(n)))),
    "tasks": (512, lambda n: volcano_group("g", minTaskMember=keys(n, 1))),
    "minResources": (64, lambda n: volcano_group("g", minResources=keys(n, "1"))),
    "subgroups": (512, lambda n: kai_group("g", subGroups=[{"name": f"s{i}"} for i in range(n)])),
    "subgroups' levels": (16, lambda n: kai_group("g", subGroups=chain(n))),
    "queues' levels": (32, tower),
    "containers": (256, lambda n: pod_with(containers=absurd.containers(n))),
    "a template's containers": (256, lambda n: absurd.tf_job(1, containers=absurd.containers(n))),
    "resources": (64, lambda n: pod_with(**asking(**keys(n, "1")))),
    "labels": (1024, lambda n: POD.merge({"metadata": {"labels": keys(n)}})),
    "a job's labels": (1024, lambda n: JOB.merge({"metadata": {"labels": keys(n)}})),
    "a job's annotations": (1024, lambda n: JOB.merge({"metadata": {"annotations": keys(n)}})),
    "tolerations": (1024, lambda n: pod_with(tolerations=[{"key": key} for key in keys(n)])),
    "volumes": (1024, lambda n: pod_with(volumes=[{"name": key} for key in keys(n)])),
    "host ports": (1024, lambda n: pod_with(containers=ports(n))),
    "node selector": (1024, lambda n: pod_with(nodeSelector=keys(n))),
    "node affinity": (1024, lambda n: pod_with(affinity=absurd.node_terms(n))),
    "pod affinity": (1024, lambda n: pod_with(affinity=shunning(n))),
    "spread": (1024, lambda n: pod_with(topologySpreadConstraints=spreading(n))),
    "values": (10_000, lambda n: pod_with(affinity=absurd.node_terms(1, n))),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_the_refusal_names_the_limit(limit):
    most, make = LIMITS[limit]
    refusals = (f"the limit is {most:,}", f"may have {most:,}", f"more than {most} levels")
    inside, past = (Watched(make(size)).says() for size in (most, most + 1))
    assert not any(refusal in inside for refusal in (*refusals, "cannot be read"))
    assert any(refusal in past for refusal in refusals)


def test_the_largest_request():
    assert "over the limit" not in Watched(POD.requests(memory=2**53)).says()
    assert "over the limit of 8Pi" in Watched(POD.requests(memory=2**53 + 1)).says()


def test_the_pods_that_room_is_held_for(monkeypatch):
    # The real number takes seconds.
    monkeypatch.setattr("moorage.core.fold.jobs.expected_pods.MOST_EXPECTED", 4)
    monkeypatch.setattr("moorage.core.fold.jobs.members.MOST_EXPECTED", 4)
    assert Watched(queued(JOB.parallelism(4))).state.admission_statuses
    assert "at most 4 pods" in Watched(queued(JOB.parallelism(5))).says()


def test_a_running_pod_past_the_limits_keeps_its_room_and_its_ports():
    crowded = [*absurd.containers(300), *asking(cpu="16")["containers"]]
    other = POD.named("listener").on("spare").build()
    other["spec"]["containers"] = ports(2000)
    scene = Watched(pod_with(nodeName="n", containers=crowded), other, POD.named("late").host_port(2000))
    assert "default/late" not in scene.state.assumed


def test_the_number_of_queues():
    names = [f"a{index:05}" for index in range(10_001)]
    tree = QueueTree({name: Queue(name=name) for name in names}, {}, default_policy(), lambda name: None)
    assert {name: queue.problem for name, queue in tree.queue_nodes.items() if queue.problem} == {
        names[-1]: f"queue {names[-1]} is invalid: the cluster has more than 10,000 queues"
    }


def test_the_length_of_a_message():
    assert Cause("r", "m" * 8192).message == "m" * 8192
    assert Cause("r", "m" * 8193).message == "m" * 8189 + "..."


def test_a_hint_is_found_among_very_many_names():
    assert did_you_mean("team-5000x", (f"team-{index}" for index in range(10_000))) == " (did you mean team-5000?)"


def in_a_file(text):
    return documents.parse(text.encode(), "file")


def in_a_config_map(text):
    return configs.load(text, object)


@pytest.mark.parametrize("read", [in_a_file, in_a_config_map])
class TestYaml:
    def test_depth(self, read):
        assert read("- " * 100 + "a")
        for depth in (101, 200_000):
            with pytest.raises((MoorageError, ValueError), match="nested more than 100 deep"):
                read("- " * depth + "a")

    def test_expansion(self, read, monkeypatch):
        monkeypatch.setattr(nesting, "MOST_EXPANSION", 1000)
        assert read(f"[&a [b], {'*a, ' * 500}]")
        with pytest.raises((MoorageError, ValueError), match="aliases expand"):
            read(f"[&a [&b b], *b, {'*a, ' * 500}]")

    @pytest.mark.parametrize(
        "text",
        [absurd.alias_bomb(), absurd.alias_bomb(merged=True), f"[&a {'b' * 200_000}, {'*a, ' * 50_000}]"],
        ids=["lists", "merges", "text"],
    )
    def test_bombs(self, read, text):
        with pytest.raises((MoorageError, ValueError), match="more than 1,000,000 values"):
            read(text)


def test_the_size_of_a_file(monkeypatch, tmp_path):
    monkeypatch.setattr(documents, "MOST_BYTES", 2**20)
    (path := tmp_path / "config.yaml").write_text("#" * 2**20)
    assert documents.read_file(path) == []
    path.write_text("#" * (2**20 + 1))
    with pytest.raises(MoorageError, match="larger than the limit of 1 MiB"):
        documents.read_file(path)


def test_json_is_cut_only_where_it_is_too_deep():
    def document(inner):
        return '{"a": "[{\\\\\\"[", "b": ' + "[" * 99 + inner + "]" * 99 + ', "c": [1]}'

    assert nesting.pruned(document("1").encode()) == document("1").encode()
    deep = document("[" * 9000 + '"]"' + "]" * 9000 + ", {}")
    assert nesting.at_any_depth(json.loads)(deep.encode()) == json.loads(document("null, null"))


class TestExpectedPodBudget:
    @pytest.fixture(autouse=True)
    def _small(self, monkeypatch):
        monkeypatch.setattr(expected_pods, "SMALL_JOB_PODS", 2)
        monkeypatch.setattr(expected_pods, "MOST_IN_A_NAMESPACE", 10)

    @staticmethod
    def behind(scene):
        assert audit(scene.state, scene.policy) == []
        obstacles = {job.resolved.id.name: job.resolved.terms.obstacle for job in scene.state.jobs.values()}
        return {name for name, obstacle in obstacles.items() if obstacle and obstacle.reason == "WaitingInLine"}

    def test_jobs_past_the_limit_get_their_turn_as_others_leave(self):
        scene = Watched(queued(JOB.named(name).parallelism(5)) for name in "ab")
        assert self.behind(scene) == set()
        scene.watch(queued(JOB.named("c").parallelism(3)), queued(JOB.named("small")))
        assert self.behind(scene) == {"c"}
        assert "others are ahead" in scene.says()
        assert list(scene.state.admission_statuses) == ["default/Job/small"]
        scene.delete(scene.state.objects("Job.batch")["default/a"])
        scene.plan()
        assert (self.behind(scene), "default/Job/c" in scene.state.admission_statuses) == (set(), True)

    def test_an_urgent_job_goes_to_the_front(self):
        scene = Watched(priorities(9), (queued(JOB.named(name).parallelism(5)) for name in "ab"))
        scene.watch(queued(JOB.named("urgent").parallelism(5).workload_priority_class("p9")))
        assert self.behind(scene) == {"b"}

    def test_pods_that_come_later_count_by_namespace(self):
        def driver(name, namespace="default"):
            pod = PodBuilder(name, namespace).requests(cpu=9).label("spark-app-selector", name)
            return pod.label("spark-role", "driver").annotation("moorage.dev/spark-executors", "5")

        scene = Watched(map(driver, "cba"), driver("d", "other"))
        assert self.behind(scene) == {"c"}
        assert sum(member.pod.expected for member in scene.state.members.values()) == 15
        scene.delete(scene.pod("a"))
        assert self.behind(scene) == set()
