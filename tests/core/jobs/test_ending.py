"""A job that is marked as ending, which its owner can do too."""

from msgspec.structs import replace

from moorage.adapters.testing import OwnerBuilder, PodBuilder
from moorage.core.fold.jobs.timed_out import due_edit, is_about_to_fail
from moorage.core.model.job import ENDED, ENDING
from tests.support import kueue
from tests.support.job_manifests import node
from tests.support.scene import Scene


def test_the_marks_do_not_keep_a_job_running_without_admission():
    job = kueue.job("j").annotation(ENDED, "forged").annotation(ENDING, "true")
    pod = PodBuilder("j-0").requests(cpu=1).owner(OwnerBuilder("Job", "j", "batch/v1").uid("Job.batch/default/j"))
    scene = Scene(kueue.flavor(), kueue.queue("q", 0), node(1), job, pod.on("n"))
    source = scene.state.objects("Job.batch")["default/j"]
    scene.change(source, job=replace(source.job, suspended=False))
    running = scene.state.jobs["default/Job/j"]
    assert (due_edit(running).reason, is_about_to_fail(running)) == ("Stopped", False)
    scene.delete(scene.pod("j-0"))
    assert due_edit(scene.state.jobs["default/Job/j"]).reason == "Ended"
