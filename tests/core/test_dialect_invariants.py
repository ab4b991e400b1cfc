"""The invariants, over random days on which other schedulers' places are taken."""

from collections import Counter

import pytest

from moorage.core.api import Bind, Binding, Evict, Ground
from tests.support import dialect_history as history
from tests.support.dialects import node, volcano_pod, yunikorn_pod
from tests.support.scene import Scene
from tests.support.seeds import seeds


def test_every_day_settles_and_a_cold_cache_decides_as_a_warm_one():
    seen = sum(map(history.live, seeds(24, in_ci=12)), Counter())
    assert all(seen[what] for what in ("Enqueued", "Preempted", "Gathering", "Dissolved", "Failed", "Held")), seen


def test_the_checks_can_fail():
    scene = Scene(node(cpu=1), volcano_pod("v").on("n"), yunikorn_pod("y"))
    victim, asker = (Binding(f"default/{name}", scene.pod(name).uid, "n") for name in "vy")
    with pytest.raises(AssertionError, match="another tree"):
        history.check_eviction(scene.state, Evict("default/Application/y", (victim,), Ground.PREEMPTED, ""))
    scene.record(Bind("default/Application/y", (asker,)))
    with pytest.raises(AssertionError, match="oversold"):
        history.check(scene.state, scene.policy)
