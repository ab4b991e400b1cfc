"""The objects that the builder makes, and what the scheduler then does with them."""

import json
import re
from datetime import UTC, datetime
from pathlib import Path

import pytest

from moorage.adapters.remote import Files
from moorage.adapters.testing import NodeBuilder, PodBuilder, QueueBuilder, simulate
from moorage.core.errors import MoorageError
from moorage.integrations.kjob import Builder
from tests.support.kueue import K, local_queue, priorities, queue, roomy, thing
from tests.support.shorthand import gpu_nodes

PROFILE = Path(__file__).parents[2] / "examples" / "submitting" / "profile.yaml"
NOON = datetime(2026, 1, 2, 12, tzinfo=UTC)
SCRIPT = "#!/bin/bash\ntrue\n"


@pytest.fixture
def notes():
    return []


@pytest.fixture
def lab(tmp_path, notes):
    def lab(mode, *objects, edit=lambda text: text):
        (tmp_path / "profile.yaml").write_text(edit(PROFILE.read_text()))
        (tmp_path / "others.json").write_text(json.dumps([each.build() for each in objects]))
        files = Files(tmp_path / "profile.yaml", tmp_path / "others.json")
        builder = Builder(files, NOON, environment={"USER": "ada"}, note=notes.append).profile("lab").mode(mode)
        return (
            builder.command("true")
            if mode == "Job"
            else builder.script(SCRIPT).time_limit("1")
            if mode == "Slurm"
            else builder
        )

    return lab


def slurm(*options, runs=None):
    builder = Builder(Files(), NOON, environment={}, note=print).mode("Slurm").image("i").skip_local_queue_validation()
    root, _ = builder.script(SCRIPT).sbatch_options(*options).build()
    root["metadata"]["annotations"] |= {"moorage.dev/simulate-runtime": str(runs)} if runs else {}
    return root


def pod_of(job):
    return job["spec"]["template"]["spec"]


def test_a_job_has_its_template_its_bundle_and_its_flags(lab):
    builder = lab("Job", local_queue("q"), *priorities(9)).local_queue("q").priority("p9").time_limit("1-2:30")
    builder = (
        builder.command("python -c 'print(1, 2)'")
        .requests({"cpu": 2, "nvidia.com/gpu": 1})
        .parallelism(2)
        .completions(6)
    )
    job, children = builder.pod_template_labels({"a": "b"}).pod_template_annotations({"c": "d"}).build()
    assert (children, job["kind"], job["spec"]["parallelism"], job["spec"]["completions"]) == ([], "Job", 2, 6)
    assert job["metadata"] == {
        "generateName": "lab-job-",
        "namespace": "default",
        "labels": {
            "team": "lab",
            "kjobctl.x-k8s.io/profile": "lab",
            "kjobctl.x-k8s.io/mode": "Job",
            f"{K}queue-name": "q",
            f"{K}priority-class": "p9",
            f"{K}max-exec-time-seconds": "95400",
        },
        "annotations": {"moorage.dev/time-limit": "95400"},
    }
    assert job["spec"]["template"]["metadata"] == {
        "labels": {"cost-centre": "research", "a": "b"},
        "annotations": {"c": "d"},
    }
    (container,) = pod_of(job)["containers"]
    assert container["command"] == ["python", "-c", "print(1, 2)"]
    assert container["resources"] == {
        "requests": {"cpu": "2", "nvidia.com/gpu": "1"},
        "limits": {"nvidia.com/gpu": "1"},
    }
    assert {each["name"]: each["value"] for each in container["env"]} == {
        "HF_HOME": "/home/lab/models",
        "USER_ID": "ada",
        "TASK_NAME": "default_lab",
        "TASK_ID": "ada_2026-01-02T12:00:00Z_default_lab",
        "PROFILE": "default_lab",
        "TIMESTAMP": "2026-01-02T12:00:00Z",
    }
    assert [each["mountPath"] for each in container["volumeMounts"]] == ["/home/lab", "/dev/shm"]
    assert pod_of(job)["volumes"][-1]["emptyDir"] == {"medium": "Memory"}
    assert pod_of(job)["tolerations"] == [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
    assert (pod_of(job)["schedulerName"], pod_of(job)["restartPolicy"]) == ("moorage", "Never")


def test_neither_a_builder_nor_its_source_is_changed_by_use(lab):
    plain = lab("Job")
    first = plain.build()
    plain.parallelism(9).requests({"nvidia.com/gpu": 1}).build()
    assert plain.build() == first
    assert "tolerations" not in pod_of(first[0])


def test_an_interactive_pod_has_a_terminal_and_its_template_s_labels(lab):
    pod, _ = lab("Interactive").namespace("ml").image("other").pod_template_labels({"a": "b"}).build()
    (container,) = pod["spec"]["containers"]
    assert (pod["kind"], pod["metadata"]["namespace"], pod["metadata"]["generateName"]) == (
        "Pod",
        "ml",
        "lab-interactive-",
    )
    assert (container["tty"], container["stdin"], container["image"], container["command"]) == (
        True,
        True,
        "other",
        ["bash"],
    )
    assert pod["metadata"]["labels"].items() >= {"team": "lab", "a": "b"}.items()


@pytest.mark.parametrize("mode", ["RayJob", "RayCluster"])
def test_ray_s_groups_are_sized_by_name(lab, mode):
    root, _ = lab(mode).replicas({"gpu": 3}).min_replicas({"gpu": 2}).max_replicas({"gpu": 4}).build()
    cluster = root["spec"].get("rayClusterSpec", root["spec"])
    (group,) = cluster["workerGroupSpecs"]
    assert (root["kind"], group["replicas"], group["minReplicas"], group["maxReplicas"]) == (mode, 3, 2, 4)
    assert [pod["template"]["spec"]["volumes"][0]["name"] for pod in (cluster["headGroupSpec"], group)] == ["home"] * 2
    root["metadata"]["name"] = "ray"
    del group["template"]["spec"]["volumes"][0], cluster["headGroupSpec"]["template"]["spec"]["volumes"][0]
    assert [sum(map(bool, simulate(gpu_nodes(1, gpus), root).nodes.values())) > 0 for gpus in (2, 3)] == [False, True]


def test_a_ray_job_on_a_cluster_that_is_there(lab):
    job, _ = lab("RayJob").ray_cluster("shared").command(["python", "a b.py"]).build()
    assert (job["spec"]["clusterSelector"], job["spec"]["entrypoint"]) == (
        {"ray.io/cluster": "shared"},
        "python 'a b.py'",
    )
    assert "rayClusterSpec" not in job["spec"]


@pytest.mark.parametrize(
    ("mode", "change", "message"),
    [
        ("Job", lambda b: b.profile("lav"), "namespace default has no ApplicationProfile lav (did you mean lab?)"),
        ("Job", lambda b: b.profile(""), "no profile specified"),
        ("Job", lambda b: b.mode("Slrum"), "there is no mode Slrum (did you mean slurm?)"),
        ("Job", lambda b: b.local_queue("team-b"), "there is no LocalQueue team-b (did you mean team-a?)"),
        ("Job", lambda b: b.queue("team-a"), "there is no Queue team-a"),
        ("Job", lambda b: b.local_queue("../x"), "is no name"),
        ("Job", lambda b: b.priority("top"), "there is no PriorityClass or WorkloadPriorityClass top"),
        ("Job", lambda b: b.time_limit("1h"), "--time: expected minutes"),
        ("Job", lambda b: b.command("echo 'a"), "--cmd: no closing quotation"),
        ("Job", lambda b: b.requests({"cpu": "two"}), "--request cpu: 'two' is not a quantity"),
        ("Job", lambda b: b.requests({"gpu": 1}), "did you mean nvidia.com/gpu?"),
        ("Job", lambda b: b.parallelism(-1), "--parallelism must be from 0"),
        ("Job", lambda b: b.replicas({"gpu": 1}), "the mode Job takes no --replicas"),
        ("Interactive", lambda b: b.mode("Job"), "no cmd specified; the profile lab needs --cmd"),
        ("Interactive", lambda b: b.mode("Slurm").script(SCRIPT), "no time specified"),
        ("Interactive", lambda b: b.mode("Slurm"), "no script specified"),
        ("RayJob", lambda b: b.replicas({"gpus": 1}), "no worker group gpus (did you mean gpu?)"),
        ("RayJob", lambda b: b.ray_cluster("c").local_queue("team-a"), "cannot go with --localqueue"),
        ("Slurm", lambda b: b.sbatch_options(partition="nope"), "--partition: there is no Queue or LocalQueue nope"),
        ("Slurm", lambda b: b.sbatch_options(nodse=2), "did you mean --nodes?"),
        ("Slurm", lambda b: b.worker_containers(["mian"]), "no container mian (did you mean main?)"),
        ("Slurm", lambda b: b.worker_containers(["a", "b"]), "the script runs once"),
        ("Slurm", lambda b: b.script(SCRIPT + "#" * 1_000_000), "a ConfigMap has room for"),
        ("Slurm", lambda b: b.script(SCRIPT, ["a\0"]), "NUL"),
    ],
)
def test_what_is_refused(lab, mode, change, message):
    with pytest.raises(MoorageError, match=re.escape(message)):
        change(lab(mode, local_queue("team-a"))).build()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "    - {name: Job, template: batch, requiredFlags: [cmd]}\n",
            "",
            "has no mode Job; it has Slurm, Interactive",
        ),
        ("volumeBundles: [home]", "volumeBundles: [data]", "has no VolumeBundle data (there are: home)"),
        (
            "  name: batch\ntemplate:",
            "  name: batch\nspec:",
            "JobTemplate default/batch: object missing required field `template`",
        ),
        ("{team: lab}", "{team: 7}", "template.metadata.labels[...]: expected `str`, got `int`"),
        ("memory: 2Gi", "memory: 2GB", "'2GB' is not a quantity"),
    ],
)
def test_a_broken_profile_is_refused_by_name(lab, old, new, message):
    with pytest.raises(MoorageError, match=re.escape(message)):
        lab("Job", edit=lambda text: text.replace(old, new)).build()


def test_checks_can_be_skipped_and_a_directive_counts_as_a_required_flag(lab):
    builder = lab("Interactive").mode("Slurm").script("#!/bin/sh\n#SBATCH -t 5\n").local_queue("q").priority("p")
    job, _ = builder.skip_local_queue_validation().skip_priority_validation().build()
    assert [job["metadata"]["labels"][K + key] for key in ("queue-name", "priority-class")] == ["q", "p"]


def test_a_partition_is_whichever_queue_has_its_name_and_a_priority_likewise(lab):
    high = thing("scheduling.k8s.io/v1", "PriorityClass", "high", value=9)
    builder = lab("Slurm", local_queue("kueue"), QueueBuilder("own"), high)
    for partition, key in (("kueue", f"{K}queue-name"), ("own", "moorage.dev/queue"), ("default", "moorage.dev/queue")):
        job, _ = builder.sbatch_options(partition=partition).priority("high").build()
        assert {name: value for name, value in job["metadata"]["labels"].items() if "queue" in name} == {key: partition}
        assert pod_of(job)["priorityClassName"] == "high"


def test_ids_follow_the_clock_and_those_that_an_array_has_taken(lab):
    array, children = lab("Slurm").sbatch_options(array="1-50", nodes=2).build()
    assert [each["metadata"]["name"] for each in (array, *children)] == ["slurm-129600"] * 4
    taken = thing("batch/v1", "Job", "a", "default").merge({"metadata": {"labels": array["metadata"]["labels"]}})
    assert lab("Slurm", taken).build()[0]["metadata"]["name"] == "slurm-129650"


@pytest.mark.parametrize(
    ("options", "requests", "limits"),
    [
        ("", {"cpu": "1", "memory": "2Gi"}, None),
        ("-n2 --mem=4G", {"cpu": "2", "memory": "4Gi"}, {"memory": "4Gi"}),
        ("-N2 -n3 -c2 --mem-per-cpu=1000", {"cpu": "4", "memory": "4000Mi"}, {"memory": "4000Mi"}),
        ("-c500m --gres=gpu:1g.5gb:2", {"cpu": "500m", "memory": "2Gi"}, {"nvidia.com/mig-1g.5gb": "2"}),
        (
            "-N2 -n6 -c4 --gpus-per-task=amd.com/gpu:1 --mem-per-gpu=8Gi",
            {"cpu": "12"},
            {"amd.com/gpu": "3", "memory": "24Gi"},
        ),
    ],
)
def test_a_slurm_pod_is_sized_for_the_fullest_node(lab, options, requests, limits):
    resources = pod_of(lab("Slurm").sbatch_options(*options.split()).build()[0])["containers"][0]["resources"]
    assert (resources["requests"], resources.get("limits")) == (requests | (limits or {}), limits)


@pytest.mark.parametrize(
    ("options", "lost"),
    [("", []), ("-o /dev/null", []), ("-D /tmp", ["/tmp/slurm-%j.out"]), ("-o a -e ../lab2/e", ["/home/lab2/e"])],
)
def test_output_that_no_volume_keeps_gives_a_warning(lab, notes, options, lost):
    lab("Slurm").sbatch_options(*options.split()).build()
    assert notes == [f"no volume keeps {path}, so the output lasts only as long as the pod's log" for path in lost]


def test_a_job_of_several_nodes_is_a_gang_that_tolerates_the_gpu_taint():
    nodes = [node.taint("nvidia.com/gpu") for node in gpu_nodes(3)]
    job = slurm("-N3", "--gres=gpu:8")
    assert [len({*simulate(nodes[:count], job).nodes.values()} - {None}) for count in (2, 3)] == [0, 3]


@pytest.mark.parametrize(
    ("model", "node"),
    [("a100", "a100"), ("A10", "a10"), ("a100_80gb", "a100"), ("rtx4090", "rtx"), ("a100-40gb", None), ("100", None)],
)
def test_a_type_of_gpu_is_a_model(model, node):
    products = {"a10": "NVIDIA-A10", "a100": "NVIDIA-A100-SXM4-80GB", "rtx": "NVIDIA-GeForce-RTX-4090"}
    nodes = [
        NodeBuilder(name).allocatable(cpu=1, gpus=8).label("nvidia.com/gpu.product", each)
        for name, each in products.items()
    ]
    assert list(simulate(nodes, gpu_nodes(1), slurm(f"--gres=gpu:{model}:1")).nodes.values()) == [node]


def test_nodes_can_be_named_and_left_out():
    nodes = [node.label("kubernetes.io/hostname", node.build()["metadata"]["name"]) for node in gpu_nodes(3)]
    names = [node.build()["metadata"]["name"] for node in nodes]
    for option in (f"-w{names[2]}", f"-x{names[0]},{names[1]}"):
        assert list(simulate(nodes, slurm(option)).nodes.values()) == [names[2]]


def times(result, field="started"):
    return [
        getattr(result[f"slurm-129600-{index}"], field) for index in range(sum("slurm" in key for key in result.nodes))
    ]


def test_the_elements_of_an_array_are_gangs_that_take_turns():
    assert times(simulate(gpu_nodes(3), slurm("-a1-3", "-N2", "--gres=gpu:8", runs=10))) == [0, 0, 10, 10, 20, 20]
    assert times(simulate(gpu_nodes(3), slurm("-a1-5%2", runs=10))) == [0, 0, 10, 10, 20]


@pytest.mark.parametrize("admitted", [False, True])
def test_each_element_has_its_own_time_limit(admitted):
    job = slurm("-a1-3%2", "-t1")
    job["metadata"]["labels"] |= {f"{K}queue-name": "q"} if admitted else {}
    result = simulate(roomy(), queue("q", 9), job)
    assert (times(result), times(result, "finished")) == ([0, 0, 90], [90, 90, 180])


def test_an_array_wider_than_its_kueue_quota_runs_in_turns(lab):
    builder = lab(
        "Slurm", local_queue("q"), edit=lambda text: text.replace("[home]", "[]").replace(", memory: 2Gi", "")
    )
    job, _ = builder.sbatch_options(partition="q", array="1-4").build()
    job["metadata"]["annotations"]["moorage.dev/simulate-runtime"] = "10"
    assert times(simulate(roomy(), queue("q", 2), job)) == [0, 0, 10, 10]


@pytest.mark.parametrize(("limit", "start"), [("5", 700), ("50", 1100)])
def test_the_time_limit_lets_a_job_use_held_room(limit, start):
    first = PodBuilder("first").requests(gpus=4).time_limit(1000).runs_for(1000)
    starved = PodBuilder("starved").requests(gpus=8).arrives(1).runs_for(100)
    job = slurm("--gres=gpu:4", f"-t{limit}", runs=10)
    job["metadata"]["annotations"]["moorage.dev/simulate-arrival"] = "700"
    assert times(simulate(gpu_nodes(1), first, starved, job)) == [start]


def test_a_bad_element_size_is_named():
    pod = PodBuilder("p").annotation("moorage.dev/element-size", "2")
    assert "it is not of an Indexed Job" in simulate(gpu_nodes(1), pod)["p"].message
