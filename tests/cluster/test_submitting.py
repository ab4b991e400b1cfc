"""From the command line to bound pods, with the real Job controller."""

import asyncio
import json
import sys
from pathlib import Path

import pytest
import yaml

from moorage.adapters.testing import NodeBuilder
from tests.support.actors import acting, kubelets
from tests.support.kube import collection, eventually
from tests.support.kueue import flavor, queue
from tests.support.pods import Pods
from tests.support.process import PROGRAM
from tests.support.researcher import knowing
from tests.support.webhook import attempt, delete_kueue_objects, install_kueue_crds, printed, put

PROFILE = Path(__file__).parents[2] / "examples" / "submitting" / "profile.yaml"
JOBS = collection("batch/v1", "Job", "default")


@pytest.fixture(scope="module", autouse=True)
def _controllers(plane):
    with plane.controller_manager("job-controller"):
        yield


@pytest.fixture(autouse=True)
async def _children_go(kube):
    yield
    await kube.request("DELETE", collection("v1", "Secret", "default"))
    await kube.request("DELETE", collection("v1", "Service", "default"), labelSelector="kjobctl.x-k8s.io/mode")


@pytest.fixture
async def profile(kube):
    for crd in printed("crds", "kjob"):
        await put(kube, crd)
    objects = list(yaml.safe_load_all(PROFILE.read_text()))
    paths = [collection(each["apiVersion"], each["kind"], "default") for each in objects]
    for path, each in zip(paths, objects, strict=True):
        await eventually(lambda path=path: attempt(kube.request("GET", path)))
        await kube.request("POST", path, each, fieldValidation="Strict")
    yield
    for path in paths:
        await kube.request("DELETE", path)


async def pods_of(kube, count):
    async def pods():
        found = await kube.items("Pod")
        return len(found) == count and sorted(pod["metadata"]["name"] for pod in found)

    return await eventually(pods)


async def test_each_mode_is_submitted_from_a_profile_in_the_cluster(kube, researcher, kubelet, profile):
    async with knowing(kube, ("ray.io/v1", "RayJob"), ("ray.io/v1", "RayCluster")):
        shell = await researcher.start("submit", "interactive", "-p", "lab")
        await kubelet.start(*await pods_of(kube, 1))
        attachment = await asyncio.wait_for(kubelet.attachments.get(), 30)
        await attachment.write(b"hello\n")
        await kubelet.end(*await pods_of(kube, 1), code=3)
        await attachment.close()
        assert (await shell.result(), shell.stdout.splitlines()[-1]) == (3, "hello")
        for words in (
            ["job", "--cmd", "true"],
            ["rayjob", "--cmd", "a"],
            ["raycluster"],
            ["slurm", "--", "-t1", "--wrap=a"],
        ):
            for dry_run in ("client", "server", "none"):
                researcher.run("submit", words[0], "-p", "lab", "--dry-run", dry_run, *words[1:])
        made = [name.rpartition("-")[0] for name in researcher.run("list", "-p", "lab", "-o", "name").stdout.split()]
    assert made == [
        "job.batch/lab-job",
        "pod/lab-interactive",
        "rayjob.ray.io/lab-rayjob",
        "raycluster.ray.io/lab-raycluster",
        "job.batch/slurm",
    ]


async def test_a_dry_run_from_the_cluster_imports_nothing_heavy(researcher, profile):
    words = ("-X", "importtime", PROGRAM, "submit", "job", "-p", "lab", "--cmd", "true", "--dry-run", "server")
    command = await researcher.start(*words, program=sys.executable)
    assert await command.result() == 0
    assert [name for name in ("click", "numpy", "kubernetes_asyncio") if f" {name}\n" in command.stderr] == ["click"]


async def test_a_script_goes_from_sbatch_to_a_bound_gang_and_its_result(kube, researcher, kubelet, start, tmp_path):
    (script := tmp_path / "train.sh").write_text(
        "#!/bin/bash\n#SBATCH -N2 --gres=gpu:h100:8 -t 10\nsrun -l printenv SLURM_NODEID | sort; exit 4\n"
    )

    def node(name, model="NVIDIA-H100-PCIe"):
        return (
            NodeBuilder(name).allocatable(cpu=1, gpus=8).label("nvidia.com/gpu.product", model).taint("nvidia.com/gpu")
        )

    await kube.create(node("a"), node("other", "NVIDIA-L4"))
    await start()
    command = await researcher.start("sbatch", "--image", "trainer", "--parsable", "--wait", script)
    names = await pods_of(kube, 2)
    await kube.waiting(names[0])
    assert set((await kube.nodes_of_pods()).values()) == {None}
    await kube.create(node("b"))
    assert sorted(await kube.bound(*names)) == ["a", "b"]

    kinds = (("batch/v1", "Job"), ("v1", "ConfigMap"), ("v1", "Secret"), ("v1", "Service"))
    name = names[0].rsplit("-", 2)[0]
    job, *children = [await kube.request("GET", f"{collection(*kind, 'default')}/{name}") for kind in kinds]
    assert [child["metadata"]["ownerReferences"][0]["uid"] for child in children] == [job["metadata"]["uid"]] * 3
    pods = Pods([job, *children], tmp_path).start()
    statuses = await asyncio.to_thread(pods.wait)
    assert pods.log() == "0: 0\n1: 1\n"
    for pod, status in reversed(list(zip(names, statuses, strict=True))):
        await kubelet.end(pod, status)
    assert (await command.result(), command.stdout) == (4, f"{pods.id}\n")


async def test_an_element_that_runs_out_of_time_leaves_the_others(kube, researcher, start):
    await kube.create(NodeBuilder("n").allocatable(cpu=2))
    listed = json.loads(researcher.run("sbatch", "--image=i", "--dry-run", "-a1-2", "-N2", "-t1", "--wrap=a").stdout)
    job, *children = listed["items"]
    job["metadata"]["annotations"]["moorage.dev/time-limit"] = "1"
    path = f"{JOBS}/{researcher.submit(job, children)['metadata']['name']}"

    async def ended():
        job = await kube.request("GET", path)
        return job["status"].get("failedIndexes") == "0-3" and job

    await start()
    async with acting(kube, kubelets):
        job = await eventually(ended, 60)
    timed_out = [event for event in await kube.items("Event") if event["reason"] == "TimeLimitExceeded"]
    assert {event["involvedObject"]["kind"] for event in timed_out} == {"Pod"}
    assert ("activeDeadlineSeconds" in job["spec"], "moorage.dev/ended" in job["metadata"]["annotations"]) == (
        False,
        False,
    )


async def test_submissions_at_once_get_ids_of_their_own(researcher):
    commands = [await researcher.start("sbatch", "--image=i", "-Q", "--parsable", "--wrap=a") for _ in range(4)]
    assert [await command.result() for command in commands] == [0] * 4
    array = researcher.run("sbatch", "--image=i", "-a1-1000%1", "--wrap=a").stdout.split()
    after = researcher.run("sbatch", "--image=i", "--parsable", "--wrap=a").stdout
    assert (len({command.stdout for command in commands}), array[:3]) == (4, ["Submitted", "batch", "job"])
    assert int(after) == int(array[3]) + 1000


async def test_a_partition_is_looked_up_and_a_refused_job_leaves_nothing(kube, researcher, start):
    await install_kueue_crds(kube)
    await kube.create(flavor(), queue("gpu", 1))
    try:
        assert "(did you mean gpu?)" in researcher.run("sbatch", "--image=i", "-pgpus", "--wrap=a", code=1).stderr
        refused = researcher.run("sbatch", "--image=i", "--pod-template-label", "a=b c", "--wrap=a", code=1)
        assert "spec.template.labels: Invalid value" in refused.stderr
        researcher.run("submit", "slurm", "--image=i", "--dry-run=server", "--", "-N2", "--wrap=a")
        assert ((await kube.request("GET", JOBS))["items"], await kube.items("Secret")) == ([], [])
        researcher.run("sbatch", "--image=i", "-pgpu", "--wrap=a")
        (job,) = (await kube.request("GET", JOBS))["items"]
        assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "gpu"
        await kube.create(NodeBuilder("n").allocatable(cpu=1))
        await start("--serve", "kueue")
        assert await kube.bound(*await pods_of(kube, 1)) == ["n"]
    finally:
        await delete_kueue_objects(kube)


async def test_wait_shows_the_log_and_rm_deletes_what_timed_out(kube, researcher, kubelet):
    command = await researcher.start("submit", "job", "--image=i", "--wait", "--rm")
    (pod,) = await pods_of(kube, 1)
    kubelet.log(pod).append("working\n")
    await kubelet.end(pod)
    assert (await command.result(), command.stdout.splitlines()[-1]) == (0, "working")
    late = await researcher.start("submit", "job", "--image=i", "--wait", "--rm", "--wait-timeout=0.2")
    assert (await late.result(), len((await kube.request("GET", JOBS))["items"])) == (1, 1)
