"""Jobs that wait for other jobs, or for a time."""

import pytest
from msgspec.structs import replace

from moorage.adapters.testing import JobBuilder, NodeBuilder, PodBuilder, TFJobBuilder, simulate
from moorage.core.events import Started
from moorage.core.fold.jobs.desired import desired_edit
from moorage.core.fold.snapshot import Snapshot, audit
from tests.support import kueue
from tests.support.scene import Scene
from tests.support.shorthand import started

NODE = NodeBuilder("n").allocatable(cpu=8)


def job(name, after=None, seconds=10):
    made = JobBuilder(name).suspend(False).scheduler().requests(cpu=1).grace(0).runs_for(seconds)
    return made if after is None else made.annotation("moorage.dev/after", after)


GOOD, BAD = job("good"), job("bad", seconds=99).time_limit(20)


@pytest.mark.parametrize(
    ("after", "start"),
    [
        ("good", 10),
        (" Job/good , job/good,", 10),
        ("started:good", 0),
        ("ended:good,ended:bad", 20),
        ("failed:bad", 20),
        ("bad | good", 10),
        ("", 0),
    ],
)
def test_it_starts_once_its_terms_are_met(after, start):
    assert simulate(NODE, GOOD, BAD, job("j", after))["j-0"].started == start


@pytest.mark.parametrize(
    ("after", "reason", "message"),
    [
        ("good,bad", "DependencyNeverSatisfied", "it waits for Job/bad to succeed, and that has failed"),
        ("failed:good|bad", "DependencyNeverSatisfied", "Job/good to fail, and that has succeeded"),
        ("j", "DependencyNeverSatisfied", "a cycle: Job/j waits for Job/j"),
        ("loop", "DependencyNeverSatisfied", "a cycle: Job/j waits for Job/loop waits for Job/j"),
        ("good,nobody", "Dependency", "namespace default has no job nobody"),
        ("elsewhere", "Dependency", "has no job elsewhere"),
        ("twin", "InvalidWorkload", "twin could be TFJob/twin or Job/twin"),
        ("good,bad|loop", "InvalidWorkload", "but not with both"),
        ("afterok:7", "InvalidWorkload", "'afterok:7' is not a job"),
        (",".join(["good"] * 1001), "InvalidWorkload", "it may name 1,000 jobs"),
    ],
    ids=lambda each: each[:20],
)
def test_one_that_cannot_start_says_why(after, reason, message):
    twins = [job("twin"), TFJobBuilder("twin").replicas("Worker", 1)]
    elsewhere = JobBuilder("elsewhere", "other").suspend(False).scheduler().runs_for(1)
    pod = simulate(NODE, GOOD, BAD, twins, elsewhere, job("loop", "j"), job("j", after))["j-0"]
    assert (pod.started, pod.reason) == (None, reason)
    assert message in pod.message


def test_it_holds_back_arrays_gangs_and_admission_and_keeps_no_room():
    array = job("array", "good").indexed().pod_annotation("moorage.dev/element-size", "1")
    queued = kueue.job("queued").annotation("moorage.dev/after", "good")
    cluster = [NODE, kueue.flavor(), kueue.queue("q", 1), GOOD, kueue.job("other", at=1).runs_for(2)]
    result = simulate(cluster, array, queued, job("gang", "good").gang())
    assert started(result) == {"good-0": 0, "other-0": 1, "array-0": 10, "queued-0": 10, "gang-0": 10}


def test_a_term_stays_met_when_the_other_job_is_deleted_before_that_is_written():
    scene = Scene(GOOD, job("j", "good"))
    good = scene.state.objects("Job.batch")["default/good"]
    scene.change(good, job=replace(good.job, outcome="Succeeded"))
    scene.delete(good)
    scene.record(Started(scene.policy.record))
    assert not audit(scene.state, scene.policy)
    waiting = Snapshot.of(scene.state).restore(scene.policy).jobs["default/Job/j"]
    desired_edit(waiting).change(manifest := {"metadata": {}})
    assert (waiting.resolved.terms.prerequisite, manifest["metadata"]["annotations"]) == (
        None,
        {"moorage.dev/after-met": f"{waiting.resolved.source.uid} good"},
    )
    scene.delete(waiting.resolved.source)
    assert not scene.state.notes


def test_a_copy_of_a_job_waits_again():
    copy = job("j", "good").annotation("moorage.dev/after-met", "the-uid-of-the-original *")
    assert simulate(NODE, GOOD, copy)["j-0"].started == 10


def test_an_edit_does_not_hold_back_a_job_that_has_started():
    scene = Scene(job("j", ""))
    for fields, after in (({"ready": True}, ""), ({"ready": False}, "nobody")):
        stored = scene.state.objects("Job.batch")["default/j"]
        scene.change(stored, job=replace(stored.job, **fields), annotations={"moorage.dev/after": after})
    assert scene.state.jobs["default/Job/j"].resolved.terms.prerequisite is None


def test_a_note_that_has_been_written_is_read_from_the_job_alone():
    scene = Scene(GOOD, job("j", "good,other"))
    good, waiting = (scene.state.objects("Job.batch")[f"default/{name}"] for name in ("good", "j"))
    scene.change(good, job=replace(good.job, outcome="Succeeded"))
    for met, waits in (("good", True), ("good,other", False)):
        scene.change(waiting, annotations={**waiting.annotations, "moorage.dev/after-met": f"{waiting.uid} {met}"})
        assert (bool(scene.state.jobs["default/Job/j"].resolved.terms.prerequisite), len(scene.state.notes)) == (
            waits,
            0,
        )


@pytest.mark.parametrize(
    "made",
    [
        PodBuilder("p-0").annotation("moorage.dev/after", "good"),
        PodBuilder("p-0").annotation("moorage.dev/after", "good").label("kueue.x-k8s.io/queue-name", "q"),
        job("p").pod_annotation("moorage.dev/after", "good"),
    ],
)
def test_a_pod_cannot_wait_for_a_job(made):
    pod = simulate(NODE, GOOD, kueue.flavor(), kueue.queue("q", 1), made)["p-0"]
    assert (pod.started, pod.reason) == (None, "InvalidWorkload")


@pytest.mark.parametrize("made", [job("j"), kueue.job("j"), PodBuilder("j-0")])
def test_it_does_not_start_before_its_time(made):
    def run(time):
        return simulate(NODE, kueue.flavor(), kueue.queue("q", 1), made.annotation("moorage.dev/not-before", time))[
            "j-0"
        ]

    assert run("1970-01-01T02:00:30+01:00").started == 3630
    assert "a time with its zone" in run("1970-01-01T01:00:00").message
