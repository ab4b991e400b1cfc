"""Jobs that are not to be requeued, in the simulator."""

import pytest

from moorage.adapters.testing import JobBuilder, NodeBuilder, TFJobBuilder, simulate
from tests.support import kueue
from tests.support.shorthand import started

NODE = NodeBuilder("n").allocatable(cpu=1)
QUEUE = kueue.queue("q", 1, preemption={"withinClusterQueue": "LowerPriority"})


def native(name):
    return JobBuilder(name).suspend(False).scheduler().requests(cpu=1).grace(0)


@pytest.mark.parametrize(
    ("low", "high"),
    [
        (native("low"), native("high").priority_class("urgent").arrives(5)),
        (kueue.job("low", 1).grace(0), kueue.job("high", 1, priority=9, at=5)),
    ],
)
def test_an_eviction_fails_it(low, high):
    urgent = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}, "value": 9}
    cluster = [NODE, urgent, kueue.flavor(), kueue.priorities(9), QUEUE, high.runs_for(10)]
    after = native("after").annotation("moorage.dev/after", "failed:low")
    result = simulate(cluster, low.runs_for(99).annotation("moorage.dev/requeue", "false"), after)
    assert started(result) == {"low-0": 0, "high-0": 5, "after-0": 15}


@pytest.mark.parametrize(
    ("job", "value", "message"),
    [
        (native("j"), "never", "'never' is neither true nor false"),
        (TFJobBuilder("j").replicas("Worker", 1).suspend(False).scheduler(), "false", "it counts only on a Job"),
    ],
)
def test_a_value_that_would_not_be_honoured_holds_it_back(job, value, message):
    result = simulate(NODE, job.annotation("moorage.dev/requeue", value))
    pod = result[min(result.nodes)]
    assert (pod.reason, message in pod.message) == ("InvalidWorkload", True)


def test_it_is_refused_in_the_template():
    assert (
        "not on its pods" in simulate(NODE, native("j").pod_annotation("moorage.dev/requeue", "false"))["j-0"].message
    )
