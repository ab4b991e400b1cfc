"""What a workload's trace tells."""

import pytest
from msgspec.structs import replace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace.sampling import DEFAULT_ON, ParentBasedTraceIdRatio

from moorage.adapters.telemetry.exporter import MOST_OF_A_NAME, SpanSink
from moorage.adapters.telemetry.traces import Traces
from moorage.adapters.testing import JobBuilder, NodeBuilder, OwnerBuilder, PodBuilder
from moorage.core.events import Bind, BindFailed, BindSucceeded, Observed, Started, Wait
from tests.support.kueue import job, priorities, queue, roomy
from tests.support.telemetry import ListenedScene

NODE = NodeBuilder("n").allocatable(cpu=4, pods=1000)
CALLER = 0x4BF92F3577B34DA6A3CE929D0E0E4736
JOB = "Job.batch"


def traceparent(flags):
    return f"00-{CALLER:x}-00f067aa0ba902b7-{flags}"


class Traced(ListenedScene):
    def __init__(self, *objects, sampler=DEFAULT_ON):
        self.spans, self._answered = [], 0
        self.traces = Traces(SpanSink(self.spans.append, sampler, Resource({})))
        super().__init__(self.traces, *objects)

    def run(self):
        """Plan, and answer the binds as the API server would."""
        self.plan()
        binds = [each.event for each in self.records[self._answered :] if isinstance(each.event, Bind)]
        self._answered = len(self.records)
        for binding in (binding for bind in binds for binding in bind.bindings):
            self.record(BindSucceeded(binding))
            self.change(self.pod(binding.pod), node=binding.node, started=self.now)

    def fail_over(self):
        self.record(Started(self.policy.record))

    def told(self, workload=None):
        spans = (span for span in self.spans if workload in (None, span.attributes["moorage.workload"]))
        return [(span.name, span.start_time / 1e9, span.end_time / 1e9) for span in spans]

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def trace_ids(self):
        return {span.context.trace_id for span in self.spans}


@pytest.mark.parametrize("failing_over", [False, True])
def test_a_pod_is_followed_from_creation_to_its_end(failing_over):
    scene = Traced(PodBuilder("p").requests(cpu=1))
    scene.plan()
    assert scene.told() == [("created", 0, 0), ("waiting", 0, 0)], "it can be found while it waits"

    scene.change(scene.pod("p"), reported=scene.cause("p"))
    for now, step in ((10, lambda: (scene.add(NODE), scene.run())), (30, lambda: scene.finish("p"))):
        scene.now = now
        if failing_over:
            scene.fail_over()
        step()
    scene.delete(scene.pod("p"))

    assert scene.told()[2:] == [
        ("queued", 0, 10),
        ("placement", 10, 10),
        ("binding", 10, 10),
        ("running", 10, 30),
        ("lifetime", 0, 30),
    ]
    assert len(scene.trace_ids()) == 1
    assert scene.traces._open_traces == {}


def test_a_job_is_one_trace_through_admission_preemption_and_failover():
    scene = Traced(
        roomy(),
        priorities(1, 2),
        queue("q", 1, preemption={"withinClusterQueue": "LowerPriority"}),
        job("low", priority=1).annotation("traceparent", traceparent("01")),
    )
    scene.now = 5
    scene.plan()
    scene.now = 10
    scene.add(job("high", priority=2))
    scene.plan()
    scene.now = 20
    scene.fail_over()
    scene.delete(scene.state.objects(JOB)["default/low"])

    low = [span for span in scene.spans if span.attributes["moorage.workload"].endswith("/low")]
    assert {span.context.trace_id for span in low} == {CALLER}
    assert [span.name for span in low][:4] == ["created", "queued", "admission", "eviction"]
    assert (low[-1].name, low[-1].attributes["moorage.outcome"]) == ("lifetime", "Deleted")
    assert [link.context for link in scene.named("preemption")[0].links] == [low[3].context]
    assert len(scene.trace_ids()) == 2


def test_a_job_outlasts_its_pods_and_ends_by_its_own_word():
    scene = Traced(NODE, JobBuilder("j").uid("u").completions(2).scheduler().suspend(False))
    for name in ("first", "second"):
        scene.add(PodBuilder(name).owner(OwnerBuilder("Job", "j", "batch/v1").uid("u")))
        scene.run()
        scene.now += 10
        scene.finish(name)
    assert scene.named("lifetime") == []

    scene.fail_over()
    found = scene.state.objects(JOB)["default/j"]
    scene.change(found, job=replace(found.job, outcome="Failed"))
    assert [each for each in scene.told() if each[0] in ("running", "lifetime")] == [
        ("running", 0, 10),
        ("running", 10, 20),
        ("lifetime", 0, 20),
    ]
    assert not scene.named("lifetime")[0].status.is_ok
    assert len(scene.trace_ids()) == 1


def test_pods_that_come_before_their_job_or_go_after_it_have_no_trace_of_their_own():
    scene = Traced(NODE, PodBuilder("p").owner(OwnerBuilder("Job", "j", "batch/v1").uid("u")))
    scene.add(JobBuilder("j").uid("u").scheduler().suspend(False))
    scene.run()
    scene.delete(scene.state.objects(JOB)["default/j"])
    scene.change(scene.pod("p"), terminating=True)
    scene.delete(scene.pod("p"))
    assert [span.attributes["moorage.outcome"] for span in scene.named("lifetime")] == ["Deleted"]
    assert len(scene.trace_ids()) == 1


def test_a_gang_keeps_its_trace_whatever_order_it_is_listed_in_and_a_namesake_has_another():
    first, member = Traced(), PodBuilder("w").gang("g", 2)
    for first.now, name in ((1, "old"), (2, "young")):
        first.add(member.named(name))
    second = Traced()
    second.now = 9
    second.fail_over()
    for name in ("young", "old"):
        second.record(Observed(first.pod(name)))
    second.plan()
    assert second.trace_ids() == first.trace_ids()

    second.fail_over()
    for name in ("old", "young"):
        second.delete(second.pod(name))
    assert second.trace_ids() == first.trace_ids()
    second.add(member)
    assert len(second.trace_ids()) == 2


def test_a_failed_bind_is_an_error_and_the_pod_is_queued_again():
    scene = Traced(NODE, PodBuilder("p"))
    scene.plan()
    scene.now = 1
    scene.record(BindFailed(scene.records[-1].event.bindings[0], "forbidden", refused=True))
    scene.now = 3
    scene.plan()
    assert scene.named("binding")[0].status.description == "forbidden"
    assert [each for each in scene.told() if each[0] == "queued"] == [("queued", 0, 0), ("queued", 1, 3)]


def test_a_large_gang_has_no_more_spans_than_a_pod():
    scene = Traced(NODE, PodBuilder("w").gang("g", 200).replicas(200))
    scene.run()
    for index in range(200):
        scene.finish(f"w-{index}")
    assert [span.name for span in scene.spans] == ["created", "queued", "placement", "binding", "running", "lifetime"]


def test_an_endless_wait_has_a_bounded_number_of_spans():
    scene = Traced(PodBuilder("p"))
    for turn in range(100):
        scene.record(Wait("default/pod/p", ("default/p",), f"Reason{turn % 2}", "x" * 10_000))
    scene.delete(scene.pod("p"))
    assert [len(span.attributes["moorage.message"]) for span in scene.named("waiting")] == [512] * MOST_OF_A_NAME
    assert scene.named("lifetime")[0].attributes["moorage.spans_left_out"] == 100 - MOST_OF_A_NAME


@pytest.mark.parametrize("text", ["", "nonsense", "00-" + "0" * 32 + "-00f067aa0ba902b7-01", "00-" * 50_000])
def test_a_malformed_traceparent_is_ignored(text):
    scene = Traced(PodBuilder("p").annotation("traceparent", text))
    scene.delete(scene.pod("p"))
    assert scene.named("lifetime")[0].parent is None


def test_the_callers_flag_decides_and_otherwise_the_sampler_takes_whole_traces():
    pods = [PodBuilder(f"flag-{flags}").annotation("traceparent", traceparent(flags)) for flags in ("00", "01")]
    scene = Traced(NODE, pods, PodBuilder("p").replicas(100), sampler=ParentBasedTraceIdRatio(0.25))
    scene.run()
    assert (len(scene.told("default/pod/flag-00")), len(scene.told("default/pod/flag-01"))) == (0, 4)
    assert 10 < len(scene.trace_ids()) < 45
    assert len(scene.spans) == 4 * len(scene.trace_ids())


def test_other_schedulers_work_is_not_traced():
    scene = Traced(NODE, PodBuilder("p").scheduler("default-scheduler"), JobBuilder("j").suspend(False))
    scene.delete(scene.pod("p"))
    scene.delete(scene.state.objects(JOB)["default/j"])
    assert scene.spans == []
