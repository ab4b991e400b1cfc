"""Ray's jobs: what starts together, and what their worker groups' roles are called."""

import pytest

from moorage.adapters.testing import NodeBuilder, RayClusterBuilder, RayJobBuilder, RayServiceBuilder, simulate
from moorage.core.decode.job import read_job
from moorage.core.errors import MoorageError
from tests.support import kueue as k
from tests.support.scene import default_policy
from tests.support.shorthand import running


def node(gpus):
    return NodeBuilder("n").allocatable(cpu=64, memory="64Gi", gpus=gpus)


def elastic(builder):
    return builder.workers("g", 3, least=1, most=8).requests("g", gpus=1).scheduler().suspend(False)


def role_names(builder):
    manifest = builder.build()
    return [role.name for role in read_job(default_policy().jobs_by_name[manifest["kind"]], manifest).roles]


@pytest.mark.parametrize("builder", [RayJobBuilder, RayClusterBuilder, RayServiceBuilder])
def test_without_autoscaling_all_replicas_start_together(builder):
    result = simulate(node(4), elastic(builder("a")), elastic(builder("b")))
    assert (running(result, "a-g"), running(result, "b")) == (3, 0)


def test_with_autoscaling_the_least_replicas_start_together():
    job = elastic(RayClusterBuilder("a")).autoscaling()
    assert [running(simulate(node(gpus), job)) for gpus in (0, 1)] == [0, 2]


def test_a_ray_job_that_failed_validation_holds_no_quota():
    invalid = RayJobBuilder("bad").requests(cpu=1).queue("q")
    failed = invalid.merge({"status": {"jobDeploymentStatus": "ValidationFailed"}})
    others = [k.roomy(), k.queue("q", 2), k.job("next", at=1)]
    assert [running(simulate(*others, job), "next") for job in (invalid, failed)] == [0, 1]


@pytest.mark.parametrize("groups", [["head"], ["submitter"], ["Head", "head"], ["gpu", "GPU", "Gpu"], ["headgroup"]])
@pytest.mark.parametrize("queued", [False, True])
def test_a_worker_group_may_have_any_name(groups, queued):
    job = RayJobBuilder("j").scheduler()
    for group in groups:
        job = job.workers(group, 2)
    manifest = (job.queue("q") if queued else job.suspend(False)).build()
    for group in manifest["spec"]["rayClusterSpec"]["workerGroupSpecs"]:
        group["template"]["spec"] |= {"schedulerName": "moorage"}
        group["template"]["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "1"}}

    def started_on(cpu):
        return running(simulate(NodeBuilder("n").allocatable(cpu=cpu), k.flavor(), k.queue("q", 9), manifest))

    assert started_on(2 * len(groups)) == 2 * len(groups) + 2
    assert started_on(2 * len(groups) - 2) == 0


def test_a_role_has_its_groups_name_unless_an_earlier_role_does():
    assert role_names(RayClusterBuilder("j").workers("GPU", 1).workers("submitter", 1)) == ["head", "gpu", "submitter"]
    assert role_names(RayJobBuilder("j").submission_mode("HTTPMode").workers("submitter", 1)) == ["head", "submitter"]
    names = role_names(RayJobBuilder("j").workers("GPU", 1).workers("gpu", 1))
    assert names[:2] + names[3:] == ["head", "gpu", "submitter"]
    assert names[2].startswith("gpu-")


def test_two_groups_of_one_name_are_refused():
    manifest = RayClusterBuilder("j").workers("g", 1).build()
    manifest["spec"]["workerGroupSpecs"] *= 2
    with pytest.raises(MoorageError, match=r"workerGroupSpecs\[1\].groupName: another group is named 'g'"):
        simulate(node(1), manifest)
