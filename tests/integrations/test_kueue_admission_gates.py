"""The annotation with which an outside controller keeps a job out of its queue."""

import pytest

from moorage.adapters.testing import PodBuilder, simulate
from moorage.core.api import Phase
from moorage.integrations.kueue.visibility import is_pending
from tests.support import kueue as k
from tests.support.job_manifests import leader_workers, template
from tests.support.kueue_mirror import Mirrored

GATED_BY = f"{k.K}admission-gated-by"


def gate(scene, name, names):
    scene.change(scene.state.objects("Job.batch")[f"default/{name}"], annotations={GATED_BY: names})
    scene.settle()


def test_a_gated_job_neither_preempts_nor_holds_up_others_until_its_gate_is_lifted():
    queue = k.queue("q", 1, queueingStrategy="StrictFIFO", preemption={"withinClusterQueue": "LowerPriority"})
    gated = k.job("gated", priority=9).annotation(GATED_BY, "example.com/sizer")
    scene = Mirrored(k.roomy(), queue, k.priorities(9), gated, k.job("low"))
    scene.settle()
    assert (scene.job("gated").phase, scene.job("low").phase) == (Phase.WAITING, Phase.ADMITTED)
    assert "example.com/sizer" in str(scene.status("gated")["conditions"])
    assert scene.conditions("gated")["QuotaReserved"] == ("False", "AdmissionGated")
    assert not any(map(is_pending, scene.planner.view(scene.state).jobs()))
    gate(scene, "gated", "")
    assert scene.job("gated").phase is Phase.ADMITTED


def test_a_job_that_has_quota_starts_whatever_its_annotation():
    scene = Mirrored(k.roomy(), k.queue("q", 1), k.job("j"))
    scene.settle()
    gate(scene, "j", "example.com/late")
    assert (scene.starts("j"), scene.job("j").resolved.terms.obstacle) == (True, None)


@pytest.mark.parametrize(("names", "node"), [("example.com/sizer", None), ("", "big")])
def test_a_plain_pod_can_be_gated_too(names, node):
    pod = PodBuilder("p").requests(cpu=1).label(f"{k.K}queue-name", "q").annotation(GATED_BY, names)
    assert simulate(k.roomy(), k.queue("q", 1), pod).nodes == {"p": node}


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet", "LeaderWorkerSet"])
@pytest.mark.parametrize(("names", "node"), [("example.com/sizer", None), ("", "big")])
def test_a_parents_gate_holds_back_its_pods(kind, names, node):
    spec = {"replicas": 1, "selector": {"matchLabels": {"a": "b"}}, "template": template()}
    made = k.thing("apps/v1", kind, "s", "default", spec=spec)
    made = leader_workers(1, 1) if kind == "LeaderWorkerSet" else made
    made = made.label(f"{k.K}queue-name", "q").annotation(GATED_BY, names)
    assert list(simulate(k.roomy(), k.queue("q", 9), made).nodes.values()) == [node]
