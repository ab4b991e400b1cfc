"""Jobs whose admission the API server would not take."""

from moorage.core.api import Deferred, Phase
from moorage.core.fold.snapshot import audit
from moorage.integrations.kueue.templates import bare_template
from tests.support.kueue import job, priorities, queue, roomy
from tests.support.kueue_mirror import Mirrored


def given_up(scene, name):
    scene.record(Deferred(f"default/Job/{name}", 120, unwritten="it is refused"))
    scene.plan()


def test_a_workload_has_the_last_value_of_a_repeated_env_name():
    env = [{"name": "A", "value": "1"}, {"name": "B", "value": "2"}, {"name": "A", "value": "3"}]
    spec = bare_template({"spec": {"containers": [{"env": env}], "initContainers": [{"env": env}]}})["spec"]
    assert spec["containers"] == spec["initContainers"] == [{"env": [env[2], env[1]]}]


def test_a_job_that_was_given_up_preempts_nobody_until_its_workload_is_written_and_its_backoff_is_over():
    scene = Mirrored(roomy(), priorities(1), queue("q", 1, preemption={"withinClusterQueue": "LowerPriority"}))
    scene.add(job("bad", priority=1), job("next"))
    scene.plan()
    given_up(scene, "bad")
    assert (scene.job("bad").phase, scene.job("next").phase) == (Phase.WAITING, Phase.ADMITTED)
    scene.now = 1000
    scene.plan()
    assert scene.job("next").phase is Phase.ADMITTED
    scene.settle()
    assert scene.job("bad").phase is Phase.ADMITTED
    given_up(scene, "bad")
    scene.settle()
    assert scene.status("bad")["requeueState"] == {"count": 2, "requeueAt": "1970-01-01T00:18:40Z"}
    assert scene.job("bad").phase is Phase.WAITING
    assert not audit(scene.state, scene.policy)


def test_a_job_that_has_started_is_never_given_up():
    scene = Mirrored(roomy(), queue("q", 1), job("j"))
    scene.settle()
    scene.resume("j")
    given_up(scene, "j")
    assert scene.job("j").phase is Phase.ADMITTED
