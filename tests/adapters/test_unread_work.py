"""`moorage simulate` warns about work that is not read as a job, and about nothing else."""

import pytest
import yaml

from moorage.adapters.testing import JobBuilder, NodeBuilder, OwnerBuilder, PodBuilder
from moorage.adapters.testing.scenario import manifests
from tests.support.kueue import thing

POD, SOLVER = PodBuilder("p"), OwnerBuilder("Solver", "s", "example.com/v1").uid("u")
GROUPED = {"spec": {"schedulingGroup": {"podGroupName": "g"}}}
JOB = JobBuilder("j").parallelism(2).suspend(False).scheduler()
QUEUE_NAME = "kueue.x-k8s.io/queue-name"


def unknown(api_version="example.com/v1", kind="Solver"):
    return thing(api_version, kind, "s", "default")


@pytest.fixture
def notes(cli):
    def notes(objects):
        result = cli("simulate", "-", stdin=yaml.safe_dump_all(manifests([NodeBuilder("n"), objects])))
        assert result.exit_code == 0, result.stderr
        return [line for line in result.stderr.splitlines() if "Moorage" in line]

    return notes


@pytest.mark.parametrize(
    ("objects", "said"),
    [
        (POD.owner(SOLVER).replicas(3), "does not read a Solver.example.com as a job, so its pods start"),
        (
            POD.owner(OwnerBuilder("RayCluster", "r", "ray.io/v9").uid("u")),
            "only as ray.io/v1, and this one is ray.io/v9",
        ),
        (POD.merge(GROUPED).gang("g", 2).replicas(2), "does not go by the scheduling group g, since its pods' labels"),
        (JOB.template(GROUPED).label(QUEUE_NAME, "q"), "job is admitted and placed by its queue"),
        (unknown().label("moorage.dev/queue", "q"), "its label moorage.dev/queue does not queue it"),
        (unknown().label(QUEUE_NAME, "q"), f"its label {QUEUE_NAME} does not queue it"),
        (unknown("example.com/v1", "Wrapper").label(QUEUE_NAME, "q"), "does not queue it"),
        (unknown("sparkoperator.k8s.io/v1alpha1", "SparkConnect").label(QUEUE_NAME, "q"), "does not queue it"),
        (unknown("jobset.x-k8s.io/v9", "JobSet"), "this one is jobset.x-k8s.io/v9"),
    ],
)
def test_it_is_said_once(notes, objects, said):
    (note,) = notes(objects)
    assert said in note


@pytest.mark.parametrize(
    "objects",
    [
        POD.owner(OwnerBuilder("DaemonSet", "d", "apps/v1").uid("u")),
        POD.owner(SOLVER).gang("g", 1),
        POD.owner(SOLVER).scheduler("default-scheduler"),
        POD.owner(SOLVER).scheduler("volcano").annotation("scheduling.k8s.io/group-name", "g"),
        POD.owner(SOLVER).on("n"),
        POD.merge(GROUPED).owner(SOLVER),
        JOB.template(GROUPED).gang(),
        unknown(),
        unknown("v1", "ConfigMap").label(QUEUE_NAME, "q"),
        unknown("kubeflow.org/v1", "MPIJob"),
    ],
)
def test_nothing_is_said_of_work_that_is_understood_or_is_not_ours(notes, objects):
    assert notes(objects) == []
