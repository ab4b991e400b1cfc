"""The invariants, over random days of jobs that must be admitted."""

from collections import Counter

import pytest

from moorage.adapters.testing import NodeBuilder, PodBuilder
from moorage.core.api import Admit, Bind, Binding, Grant, Wait
from tests.support import job_history as history
from tests.support.kueue import flavor, group, job, queue
from tests.support.scene import Scene
from tests.support.seeds import seeds


def test_every_decision_holds_up_and_a_restart_changes_nothing():
    seen = sum((history.Day(seed).live().seen for seed in seeds(16, in_ci=8)), Counter())
    assert all(seen[what] for what in ("Admit", "Preempted", "TimeLimitExceeded", "Halted", "restarts")), seen


@pytest.mark.parametrize("seed", [94, 104, 196, *range(16, 40)])
def test_a_day_settles_with_nothing_oversold_or_left_idle(seed):
    assert history.Day(seed, thorough=False).live().seen["Bind"]


@pytest.fixture
def scene():
    nodes = [NodeBuilder(name).allocatable(cpu=2).label("type", name) for name in "xy"]
    return Scene(nodes, flavor("x", nodeLabels={"type": "x"}), queue("q0", groups=[group(x=9)]), job("j", 2, "q0"))


def quotas(nominal):
    return history.Quotas({"kueue/q0": {"x": (nominal, {}), "y": (0, {})}})


def test_the_checks_of_admission_can_fail(scene):
    admit = Admit("default/Job/j", (Grant(role="main", count=1, flavors={"cpu": "kueue/x"}),))
    with pytest.raises(AssertionError, match="x is oversold"):
        history.check_quota(quotas(1), scene.state, admit)
    scene.record(Wait("default/Job/j", tuple(scene.state.members), "OverLimit", "so it says"))
    with pytest.raises(AssertionError, match="waits though it fits"):
        history.check_nothing_waits_that_fits(quotas(2), scene.state)


def test_the_checks_of_binds_can_fail(scene):
    scene.plan()
    scene.add(PodBuilder("p").requests(cpu=3).label("batch.kubernetes.io/job-name", "j"))
    bind = Bind("default/Job/j", (Binding("default/p", scene.pod("p").uid, "y"),))
    with pytest.raises(AssertionError, match="outside its flavor"):
        history.check_only_the_admitted_run(scene.state, bind)
    scene.record(bind)
    with pytest.raises(AssertionError, match="y is oversold"):
        history.check_nodes(scene.state)
