"""`moorage list`, `describe`, `delete`, `squeue` and `scancel`, and the completion of names."""

import json
import re
from datetime import UTC, datetime

import pytest
import yaml

from moorage.adapters.remote import Cluster
from moorage.core.model.job import ENDED
from moorage.integrations.kjob import Builder, keys
from moorage.integrations.kjob.pods import condition
from tests.support.control_plane import free_port, write_kubeconfig
from tests.support.kube import collection, eventually, pod_path
from tests.support.kubelet import serving_kubelet
from tests.support.process import PROGRAM, moorage
from tests.support.researcher import knowing
from tests.support.submitted import interactive, job, slurm_job

JOBS, CONFIG_MAPS = collection("batch/v1", "Job", "default"), collection("v1", "ConfigMap", "default")


async def names(kube, path=JOBS):
    return [each["metadata"]["name"] for each in (await kube.request("GET", path))["items"]]


@pytest.fixture
def several(researcher):
    researcher.submit(job("foreign", mode=""))
    researcher.submit(job("b", labels={keys.QUEUE: "native"}))
    researcher.submit(interactive("shell"))
    researcher.submit(*slurm_job(7))
    return researcher.submit(job("a", labels={keys.PROFILE: "train", keys.LOCAL_QUEUE: "lab", "team": "x"}))


async def test_list_has_kjobs_columns_and_filters(researcher, several):
    await researcher.conclude(several)
    assert [row[:-1] for row in researcher.table("list", "job")] == [
        ["NAME", "PROFILE", "LOCAL", "QUEUE", "COMPLETIONS", "DURATION", "STATE", "EXIT"],
        ["a", "train", "lab", "1/1", "0s", "SUCCEEDED", "0"],
        ["b", "-", "native", "0/1", "-", "WAITING", "-"],
    ]
    assert [row[0] for row in researcher.table("list") if row] == [
        *("NAME", "job/a", "job/b", "NAME", "interactive/shell", "NAME", "slurm/slurm-7")
    ]
    assert researcher.table("list", "interactive", "-A")[1][:-1] == [
        "default",
        "shell",
        "-",
        "-",
        "Pending",
        "WAITING",
        "-",
    ]
    for flags, found in [
        (["-p", "train"], "job.batch/a"),
        (["-q", "lab"], "job.batch/a"),
        (["-q", "native"], "job.batch/b"),
        (["-l", "team in (x,y)"], "job.batch/a"),
        (["--field-selector", "status.phase=Pending"], "pod/shell"),
        (["-p", "train,team=x"], ""),
        (["-n", "kube-public"], ""),
    ]:
        assert researcher.run("list", "-o", "name", *flags).stdout.strip() == found
    document = json.loads(researcher.run("list", "slurm", "-o", "json").stdout)
    assert [(each["kind"], each["metadata"]["name"]) for each in document["items"]] == [("Job", "slurm-7")]
    assert yaml.safe_load(researcher.run("list", "slurm", "-o", "yaml").stdout) == document
    assert "a selector is wrong" in researcher.run("list", "-l", "(", code=1).stderr


def test_one_without_rights_is_not_told_that_there_are_no_jobs(researcher):
    researcher.kubeconfig.write_text(researcher.kubeconfig.read_text().replace("as: ada", "as: guest"))
    for command in (["list"], ["describe", "a"], ["squeue"]):
        assert 'User "guest" cannot' in researcher.run(*command, code=1).stderr


async def test_describe_says_why_it_waits_and_shows_the_script(kube, researcher):
    root = researcher.submit(*slurm_job(7, "é\x1b[2J\nName: forged"))
    await researcher.unschedulable(await researcher.pod_for(root), "no GPU is free")
    about = {"kind": "Job", "name": "slurm-7", "namespace": "default", "uid": root["metadata"]["uid"]}
    event = {"involvedObject": about, "type": "Normal", "reason": "Admitted", "message": "by queue gpu"}
    await kube.create({"apiVersion": "v1", "kind": "Event", "metadata": {"name": "e", "namespace": "default"}, **event})
    for words in (["slurm", "7"], ["slurm/slurm-7"], ["7"], ["slurm"], ["slurm", "-A"]):
        printed = researcher.run("describe", *words).stdout
        assert re.search(r"^Status: +waiting: Unschedulable: no GPU is free$", printed, re.MULTILINE)
    assert re.search(r"slurm-7-0 +Pending +- +\w+ +no GPU is free", printed)
    assert re.search(r"Normal +Admitted +job/slurm-7 +by queue gpu", printed)
    assert "é\\x1b[2J\\nName: forged\n" in printed
    assert printed.endswith("Script:\n  #!/bin/sh\n  srun train\n")
    assert "did you mean slurm?" in researcher.run("describe", "slrum", "7", code=2).stderr


async def test_delete_touches_only_our_jobs_of_that_mode(kube, researcher, several):
    for flag, remark in (("client", "(dry run)"), ("server", "(server dry run)")):
        assert researcher.run("delete", "job", "a", f"--dry-run={flag}").stdout == f"job.batch/a deleted {remark}\n"
    result = researcher.run("delete", "job", "foreign", "slurm-7", "absent", "", "../pods/shell", "a", code=1)
    assert result.stdout == "job.batch/a deleted\n"
    assert [line.partition("default")[2] for line in result.stderr.splitlines()] == [
        *("; the Job of that name has no mode label", "; the Job of that name has the mode Slurm", "", "", "")
    ]
    assert "give the name" in researcher.run("delete", "job", code=2).stderr
    assert "did you mean slurm?" in researcher.run("delete", "slrum", "b", code=2).stderr
    assert await names(kube) == ["b", "foreign", "slurm-7"]
    researcher.run("delete", "pod/shell", "slurm/7")
    assert (await names(kube), await kube.items("Pod")) == (["b", "foreign"], [])
    researcher.run("delete", "b", "--cascade", "orphan")
    assert (await kube.request("GET", f"{JOBS}/b"))["metadata"]["finalizers"] == ["orphan"]
    await kube.patch(f"{JOBS}/b", {"metadata": {"finalizers": None}})


@pytest.fixture
async def busy(kube, researcher, kubelet):
    """A gang that runs, an array of which some run, a job that waits, and one that ran out of time."""
    gang = researcher.submit(*slurm_job(10, "a-long-name", nodes=2))
    async with serving_kubelet(kube, "node-2") as other:
        await kubelet.start(await researcher.pod_for(gang, 0))
        await other.start(await researcher.pod_for(gang, 1))
    array = researcher.submit(*slurm_job(20, "sweep", array="3-9", elements=7, at_once=2))
    await kubelet.end(await researcher.pod_for(array, 0))
    await kubelet.start(await researcher.pod_for(array, 1))
    await researcher.unschedulable(await researcher.pod_for(array, 2), "no GPU is free")
    await researcher.report(array, completedIndexes="0", succeeded=1, active=2)
    researcher.submit(*slurm_job(30, "\x1b[2J", user="bob", queue="cpu", suspend=True))
    await researcher.conclude(researcher.submit(*slurm_job(40)), failed="deadline")
    await kube.patch(f"{JOBS}/slurm-40", {"metadata": {"annotations": {ENDED: "its time is up"}}})


async def test_squeue_looks_like_slurms(researcher, busy):
    assert re.sub(r"0:\d\d", "0:00", researcher.run("squeue").stdout).splitlines() == [
        "             JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)",
        "                30       cpu  \\x1b[2J      bob PD       0:00      1 (JobHeldUser)",
        "        20_[5-9%2]       gpu    sweep      ada PD       0:00      1 (Resources)",
        "                10       gpu a-long-n      ada  R       0:00      2 node-[1-2]",
        "              20_4       gpu    sweep      ada  R       0:00      1 node-1",
    ]
    for flags, found in [
        (["--me"], "20_[5-9%2] 10 20_4"),
        (["-u", "bob,eve"], "30"),
        (["-u", ""], ""),
        (["-p", "cpu"], "30"),
        (["-n", "sweep", "-t", "pd", "-r"], "20_5 20_6 20_7 20_8 20_9"),
        (["-j", "10,20_[4,6],99"], "20_[6%2] 10 20_4"),
        (["-j", "22"], "20_4"),
        (["-t", "completed,TO"], "20_3 40"),
    ]:
        assert researcher.run("squeue", "-h", "-o", "%i", *flags).stdout.split() == found.split()
    layout = "%A|%F|%K|%5T|%.9l|%B|%r|%C|%m|%b|100%%"
    assert (
        researcher.run("squeue", "-hj20_4", "-o", layout).stdout == "22|20|4|RUNNI|  1:30:00|node-1|None|1|0|N/A|100%\n"
    )
    assert researcher.table("squeue", "-l", "-j", "40", "-t", "all")[2][4:] == [
        *("TIMEOUT", "0:00", "1:30:00", "1", "(TimeLimit)")
    ]
    for flags, message in [(["-j99"], "Invalid job id"), (["-o", "%y"], "'%y'"), (["-tx"], "not a state")]:
        assert message in researcher.run("squeue", *flags, code=1).stderr


async def test_scancel_takes_only_what_was_asked_for(kube, researcher, busy):
    researcher.run("scancel", code=2)
    researcher.run("scancel", "-u", "")
    researcher.run("scancel", "10", "-t", "PENDING")
    assert "not a job id" in researcher.run("scancel", "10", "20_[9-1]", code=1).stderr
    assert researcher.run("scancel", "99", "10_0", "20_2", code=1).stderr.count("Invalid job id") == 3
    assert "has finished" in researcher.run("scancel", "40").stderr
    assert await names(kube) == ["slurm-10", "slurm-20", "slurm-30", "slurm-40"]

    researcher.run("scancel", "20_[3,8-12]")
    assert (await kube.request("GET", f"{CONFIG_MAPS}/slurm-20"))["data"]["cancelled"] == "8\n9\n"
    researcher.run("scancel", "-n", "sweep", "-t", "PD")
    assert (await kube.request("GET", f"{CONFIG_MAPS}/slurm-20"))["data"]["cancelled"] == "5\n6\n7\n8\n9\n"
    assert [name for name in await kube.nodes_of_pods() if "-20-" in name] == ["slurm-20-0", "slurm-20-1"]
    researcher.run("scancel", "20_4")
    states = researcher.run("squeue", "-h", "-j20", "-tall", "-o%K:%t").stdout.split()
    assert states == ["5:CA", "6:CA", "7:CA", "8:CA", "9:CA", "3:CD", "4:CG"]
    researcher.run("scancel", "--me")
    assert researcher.run("squeue", "-h", "-j10,30,40", "-tall", "-o%i:%t").stdout.split() == [
        "30:PD",
        "10:CG",
        "40:TO",
    ]


async def test_a_cancelled_job_fails_loses_its_pods_and_stays(plane, kube, researcher, kubelet):
    researcher.submit(*slurm_job(10, suspend=True))
    researcher.submit(*slurm_job(20, array="0-3", elements=4, at_once=3))

    async def three():
        return len(pods := await kube.nodes_of_pods()) == 3 and sorted(pods)

    async def all_failed():
        return all(condition(each, "Failed") for each in (await kube.request("GET", JOBS))["items"])

    with plane.controller_manager("job"):
        failing, running, _ = await eventually(three)
        await kubelet.start(running)
        await kubelet.end(failing, 3)
        researcher.run("scancel", "10", "20")
        await kubelet.end(running, 143)
        await kube.request("DELETE", pod_path(running), gracePeriodSeconds=0)
        await eventually(all_failed)
    assert list(await kube.nodes_of_pods()) == [failing]
    assert researcher.run("squeue", "-h", "-tall", "-o%i:%t:%N").stdout.split() == [
        *("10:CA:", "20_1:CA:node-1", "20_2:CA:", "20_3:CA:", "20_0:F:node-1")
    ]
    assert "failed: cancelled by ada" in researcher.run("wait", "10", code=1).stderr


def test_an_id_does_not_come_again_when_its_job_is_deleted(researcher):
    def submit(*flags):
        return int(researcher.run("sbatch", "--image=lab", "--parsable", *flags, "--wrap=true").stdout)

    for flags, size in (([], 1), (["--array=0-999"], 1000), ([], 1)):
        first = submit(*flags)
        researcher.run("delete", first)
        assert submit() >= first + size
    with Cluster(researcher.kubeconfig) as cluster:
        builder = Builder(cluster, datetime.now(UTC), note=print).mode("Slurm").image("lab").script("true")
        name = cluster.submit(*builder.build())[0]["metadata"]["name"]
        researcher.run("delete", name)
        assert builder.build()[0]["metadata"]["name"] != name
    kept = json.loads(researcher.run("list", "-o", "json").stdout)["items"]
    assert {each["spec"]["ttlSecondsAfterFinished"] for each in kept} == {14 * 24 * 3600}


async def test_with_real_controllers_an_element_fails_alone_and_a_job_goes_whole(plane, kube, researcher, kubelet):
    researcher.submit(*slurm_job(20, array="4,8-11", elements=5, at_once=2))

    async def both():
        return len(pods := await kube.nodes_of_pods()) == 2 and sorted(pods)

    async def failed_indexes():
        return (await kube.request("GET", f"{JOBS}/slurm-20"))["status"].get("failedIndexes")

    async def nothing_left():
        return not await names(kube, CONFIG_MAPS) and not await kube.items("Pod")

    with plane.controller_manager("job", "garbagecollector"):
        first, _ = await eventually(both)
        researcher.run("scancel", "20_[8-11]")
        assert await eventually(failed_indexes) == "1-4"
        assert "deletionTimestamp" not in (await kube.request("GET", pod_path(first)))["metadata"]
        assert researcher.run("squeue", "-ho%i").stdout == "20_[4%2]\n"
        await kubelet.end(first)
        assert await (await researcher.start("wait", "20")).result() != 0
        created = [event["message"] for event in await kube.items("Event") if event["reason"] == "SuccessfulCreate"]
        assert [message for message in created if re.search("slurm-20-[2-4]-", message)] == []
        researcher.run("delete", "20")
        await eventually(nothing_left)


async def test_names_are_completed_for_the_shell_and_for_kubectl(kube, researcher, several, tmp_path):
    def for_kubectl(*words):
        result = moorage(*words, program=PROGRAM.with_name("kubectl_complete-moorage"), env=researcher.environment)
        assert (result.returncode, result.stderr) == (0, "")
        return [line.partition("\t")[0] for line in result.stdout.splitlines()]

    typed = {"_MOORAGE_COMPLETE": "bash_complete", "COMP_WORDS": "moorage delete job a ", "COMP_CWORD": "4"}
    assert moorage(env=researcher.environment | typed).stdout == "plain,b\n"
    assert for_kubectl("sq") == ["squeue", ":4"]
    assert for_kubectl("logs", "ray") == ["rayjob", "raycluster", ":4"]
    assert for_kubectl("describe", "interactive/") == ["interactive/shell", ":4"]
    assert for_kubectl("scancel", "") == ["7", ":4"]
    assert for_kubectl("wait", "--kubeconfig", "") == [":0"]
    down = write_kubeconfig(tmp_path / "down.yaml", f"http://127.0.0.1:{free_port()}", "token")
    for kubeconfig in (down, tmp_path / "absent"):
        assert for_kubectl("wait", "--kubeconfig", kubeconfig, "job", "") == [":4"]
    async with knowing(kube, (keys.API_VERSION, "ApplicationProfile")):
        own = {"name": "train", "namespace": "default"}
        spec = {"supportedModes": [{"name": "Job", "template": "t"}]}
        await kube.create({"apiVersion": keys.API_VERSION, "kind": "ApplicationProfile", "metadata": own, "spec": spec})
        assert for_kubectl("list", "--profile=t") == ["train", ":4"]


def test_talking_to_a_cluster_imports_no_machinery(researcher):
    result = moorage("list", env=researcher.environment | {"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, "httpx2" in loaded) == (0, True)
    assert not {"numpy", "kubernetes_asyncio", "aiohttp"} & loaded
