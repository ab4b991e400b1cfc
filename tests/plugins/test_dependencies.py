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
        ("good,bad | ended:bad,good", 20),
        ("good+5", 15),
        ("started:good+7,started:bad+3", 7),
        ("started:good+60|good", 10),
        ("inactive:nobody", 0),
        ("inactive:bad,inactive:good", 20),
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
        ("good[0]", "InvalidWorkload", "Job/good has no elements"),
        ("good[0-3]", "InvalidWorkload", "expected [4], [each], or"),
        ("started:good[1]", "InvalidWorkload", "which of its elements have started"),
        ("good[each]+5", "InvalidWorkload", "cannot follow each element"),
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


def array(name, after=None, elements=3, size=1, at_once=None):
    made = job(name, after).indexed().completions(elements * size).parallelism((at_once or elements) * size)
    return made.pod_annotation("moorage.dev/element-size", str(size))


@pytest.mark.parametrize(
    ("after", "size", "starts"),
    [
        ("a[each]", 1, [10, 20, 30]),
        ("a[each]", 2, [10, 20, 30]),
        ("a[0=1 2=0]", 1, [20, 30, 10]),
        ("a[1-5=0]", 2, [30, 10, 20]),
        ("a[each],a[1]", 1, [20, 20, 30]),
        ("a[each]|a[1]", 2, [10, 20, 20]),
        ("ended:a[0]+3", 2, [13, 13, 13]),
        ("started:a", 1, [20, 20, 20]),
    ],
)
def test_elements_wait_for_elements(after, size, starts):
    result = simulate(NODE, array("a", size=size, at_once=1), array("b", after))
    assert [result[f"b-{index}"].started for index in range(3)] == starts


def test_an_element_whose_counterpart_failed_holds_up_no_other():
    scene = Scene(NODE, array("a"), array("b", "a[each]"), array("c", "failed:a[1]"), array("d", "a[3]"))
    stored = scene.state.objects("Job.batch")["default/a"]
    indexes = replace(stored.job.indexes, succeeded=((0, 1),), failed=((1, 2),))
    scene.change(stored, job=replace(stored.job, indexes=indexes))
    terms = {name: scene.state.jobs[f"default/Job/{name}"].resolved.terms for name in "bcd"}
    waits = terms["b"].element_waits
    assert [waits.causes[code] and waits.causes[code].message for code in waits.codes] == [
        None,
        "it waits for its counterpart in Job/a to succeed, and that has failed",
        "it waits for its counterpart in Job/a to succeed",
    ]
    assert (terms["c"].prerequisite, terms["d"].prerequisite.message) == (
        None,
        "moorage.dev/after: Job/a has no element 3; they are numbered from 0",
    )
    assert not audit(scene.state, scene.policy)


def test_an_array_that_is_admitted_whole_waits_for_every_counterpart():
    queued = array("b", "a[each]").suspend().label("kueue.x-k8s.io/queue-name", "q")
    result = simulate(NODE, kueue.flavor(), kueue.queue("q", 3), array("a", at_once=1), queued)
    assert {result[f"b-{index}"].started for index in range(3)} == {30}


@pytest.mark.parametrize("made", [job("j"), kueue.job("j")])
def test_a_delay_holds_for_a_job_with_or_without_admission(made):
    cluster = [NODE, kueue.flavor(), kueue.queue("q", 1), GOOD]
    assert simulate(cluster, made.annotation("moorage.dev/after", "good+5"))["j-0"].started == 15


@pytest.mark.parametrize("made", [job("j"), kueue.job("j")])
def test_a_job_that_can_never_start_is_cancelled_if_it_asks_for_that(made):
    doomed = made.annotation("moorage.dev/after", "bad").annotation("moorage.dev/if-never-met", "cancel")
    result = simulate(NODE, kueue.flavor(), kueue.queue("q", 1), BAD, doomed, job("next", "failed:j"))
    assert started(result) == {"bad-0": 0, "next-0": 20}


def test_a_job_that_is_deleted_unfinished_is_inactive():
    scene = Scene(GOOD, job("j", "inactive:good"))
    assert scene.state.jobs["default/Job/j"].resolved.terms.prerequisite.reason == "Dependency"
    scene.delete(scene.state.objects("Job.batch")["default/good"])
    assert scene.state.jobs["default/Job/j"].resolved.terms.prerequisite is None


def test_a_chain_of_jobs_that_name_all_earlier_ones_watches_one_each():
    names = [f"j{number:02}" for number in range(20)]
    scene = Scene(
        *(job(name, ",".join(f"inactive:Job/{each}" for each in names[:at])) for at, name in enumerate(names))
    )
    assert set(scene.state.dependents["Job.batch", "default/j00"]) == {"default/Job/j00", "default/Job/j01"}


def test_nice_orders_jobs_of_one_priority_and_evicts_nobody():
    def nice(name, value):
        return job(name).annotation("moorage.dev/nice", value)

    late = job("late").arrives(15)
    result = simulate(
        NodeBuilder("n").allocatable(cpu=1), nice("a", "200"), nice("b", "100"), job("c"), late, nice("z", "-1")
    )
    assert started(result) == {"c-0": 0, "b-0": 10, "late-0": 20, "a-0": 30}
    assert "is no number from 0" in result["z-0"].message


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
