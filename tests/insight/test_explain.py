from datetime import UTC, datetime

import pytest

from moorage.adapters.registry import load_policy
from moorage.adapters.testing import JobBuilder, NodeBuilder, PodBuilder, QueueBuilder
from moorage.core.config import LogConfig
from moorage.core.events import Observed
from moorage.core.insight.forecast import expected_start
from moorage.core.insight.forecast import explain as explain_module
from moorage.core.insight.questions import AskExplanation, RefusedError
from tests.support import dialects as d
from tests.support import kueue
from tests.support.insight import arrivals_of

GPU = "nvidia.com/gpu"


def node(name="n", gpus=4):
    return NodeBuilder(name).allocatable(cpu=16, gpus=gpus)


def pod(name, gpus=1, namespace="default"):
    return PodBuilder(name, namespace).requests(gpus=gpus)


def job(name, pods=2):
    return JobBuilder(name).parallelism(pods).completions(pods).suspend(False).scheduler().requests(gpus=1)


def explain(log, title, namespace="default", at=None, sees=None):
    kind, _, name = title.partition("/")
    at = None if at is None else datetime.fromtimestamp(at, UTC)
    return log.ask(AskExplanation(namespace=namespace, kind=kind, name=name, at=at), sees)


def changes(told):
    return [[tuple(change.values()) for change in each["changes"]] for each in told["suggestions"]]


def without_its_operator(log, made):
    for arrival in arrivals_of([made], log.simulation.policy):
        log.simulation.record(Observed(arrival.object))
    return log.run(log.now)


def test_a_limit_says_whose_of_what_and_by_how_much(cluster):
    queues = [QueueBuilder("lab").limit(gpus=5), QueueBuilder("team").spec(parent="lab").limit(gpus=8)]
    running = pod("first", 3).queue("team").time_limit("10m")
    told = explain(cluster(node(gpus=16), queues, running, pod("second", 4).queue("team").arrives(1)), "pod/second")
    assert (told["state"], told["reason"], told["queue"]) == ("Waiting", "OverLimit", "team")
    assert told["shortages"] == [
        {"queue": "lab", "resource": GPU, "pool": "", "limit": 5, "left": 2, "needed": 4, "shortBy": 2}
    ]
    assert told["expectedStart"] == "1970-01-01T00:10:00.000Z"
    assert changes(told) == [[("LowerRequest", GPU, "2")], [("RaiseLimit", "lab", GPU, "7")]]


def test_filters_are_counted_by_node(cluster):
    nodes = [node("a"), node("b"), node("c").taint("special"), node("d").cordoned()]
    told = explain(cluster(nodes, pod("busy", 3).replicas(2), pod("p", 2).arrives(1)), "pod/p")
    assert [(each["plugin"], each["nodes"]) for each in told["objections"]] == [
        ("resources", 2),
        ("cordon", 1),
        ("taints", 1),
    ]
    assert (told["nodes"], told["expectedStart"]) == (4, None)
    assert "time limit" in told["outlook"]
    assert changes(told) == [
        [("Tolerate", "special")],
        [("LowerRequest", GPU, "1")],
        [("AddNodes", "a", "1")],
        [("Uncordon", "d")],
    ]


def test_the_place_goes_by_priority_and_age_and_so_does_the_start(cluster):
    def timed(name, at):
        return pod(name, 4).time_limit(200).non_preemptible().arrives(at)

    log = cluster(node(), timed("running", 0), timed("old", 1), timed("new", 2), timed("urgent", 3).priority(5))
    told = [explain(log, f"pod/{name}") for name in ("urgent", "old", "new")]
    assert [(each["place"], each["waitingInQueue"]) for each in told] == [(1, 3), (2, 3), (3, 3)]
    assert [each["expectedStart"][14:19] for each in told] == ["03:20", "06:40", "10:00"]
    # The two ahead of it take the first two.
    assert [("AddNodes", "n", "3")] in changes(told[2])


def test_a_shorter_time_limit_lets_it_backfill(cluster):
    gang = pod("big", 4).gang("big", 2).arrives(1).replicas(2)
    log = cluster(node("a"), node("b"), pod("long", 4).time_limit("2h"), gang, pod("p").arrives(700), until=720)
    told = explain(log, "pod/p")
    assert "held for gang default/big" in told["message"]
    assert changes(told)[0] == [("SetTimeLimit", "1h47m")]


def test_what_can_never_start_says_so_and_gets_both_quota_and_nodes(cluster):
    gang = pod("g", 4).queue("q").gang("g", 2).replicas(2)
    told = explain(cluster(node(), QueueBuilder("q").limit(gpus=4), gang), "gang/g")
    assert told["outlook"] == "waiting alone will not start it"
    assert changes(told)[-2:] == [[("SetGangSize", "1")], [("RaiseLimit", "q", GPU, "8"), ("AddNodes", "n", "1")]]


@pytest.mark.parametrize(
    ("objects", "change"),
    [
        ([QueueBuilder("q").spec(state="Closed"), pod("p").queue("q")], ("OpenQueue", "q")),
        ([QueueBuilder("vision"), pod("p").queue("visoin")], ("SetQueue", "vision")),
        ([pod("p").node_selector("zone", "nowhere")], ("DropNodeSelector",)),
        ([pod("p").affinity({"app": "absent"})], ("DropPodAffinity",)),
        ([pod("p").topology(required="rack")], ("DropTopology",)),
        ([pod("p").scheduler("morage")], ("SetSchedulerName", "moorage")),
    ],
)
def test_one_thing_that_is_wrong_has_one_suggestion(cluster, objects, change):
    assert changes(explain(cluster(node(), objects), "pod/p")) == [[change]]


def test_a_priority_that_evicts_says_so_and_is_the_least_that_does(cluster):
    classes = [d.priority_class(name, value) for name, value in (("low", 1), ("mid", 6), ("top", 9))]
    told = explain(cluster(node(), classes, pod("a", 4).priority(5), pod("p", 4).arrives(1)), "pod/p")
    assert (changes(told)[0], told["suggestions"][0]["evicts"]) == ([("SetPriorityClass", "mid")], 1)


def test_a_kueue_job_is_short_of_its_flavor(cluster):
    log = cluster(
        kueue.roomy(), kueue.queue("q", 4), kueue.job("a", 3).time_limit(500), kueue.job("b", 1, pods=3, at=1)
    )
    told = explain(log, "job/b")
    assert [(each["pool"], each["left"], each["shortBy"]) for each in told["shortages"]] == [("kueue/any", 1, 2)]
    assert told["expectedStart"] == "1970-01-01T00:08:20.000Z"
    assert changes(told)[-2:] == [[("Shrink", "main", "1")], [("RaiseQuota", "kueue/q", "cpu", "kueue/any", "6")]]


@pytest.mark.parametrize(
    ("made", "title", "reason", "words"),
    [
        (pod("p").scheduler("morage"), "pod/p", "OtherScheduler", "is morage, not moorage"),
        (job("j").scheduler("default-scheduler"), "job/j", "OtherScheduler", "is default-scheduler"),
        (pod("p").scheduler("volcano"), "pod/p", "DialectNotServed", "--serve volcano"),
        (job("j").scheduler("kai-scheduler"), "jobs.batch/j", "DialectNotServed", "--serve kai"),
        (kueue.job("j").suspend(), "Job/j", "DialectNotServed", "--serve kueue"),
        (pod("p").scheduler("yunikorn"), "po/p", "Delegated", "to yunikorn itself"),
        (pod("p").gate("example.com/approval"), "pods/p", "SchedulingGated", "example.com/approval"),
        (job("j").suspend(), "job/j", "Suspended", "suspended"),
    ],
)
def test_work_that_the_planner_never_sees(cluster, made, title, reason, words):
    told = explain(cluster(node(), made, policy=load_policy(None, delegate=["yunikorn"])[1]), title)
    assert (told["state"], told["reason"], told["expectedStart"]) == ("Waiting", reason, None)
    assert words in told["message"]
    assert ([("Resume",)] in changes(told)) == (reason == "Suspended")


def test_pods_that_were_never_created(cluster):
    told = explain(without_its_operator(cluster(node()), job("j")), "job/j")
    assert (told["reason"], told["queue"], told["suggestions"]) == ("PodsNotCreated", "default", [])
    assert "ResourceQuota" in told["outlook"]


def test_an_admitted_job_whose_pods_never_came(cluster):
    log = cluster(kueue.roomy(), kueue.queue("q", 4))
    log.simulation.settle = lambda: None
    without_its_operator(log, kueue.job("j"))
    for _, record in log.simulation._planner.plan(log.simulation.state, log.simulation.now):
        log.simulation.record(record.event)
    assert explain(log.run(100), "job/j")["message"] == "it is admitted, but its operator has created none of its pods"


def test_a_group_that_is_not_let_into_its_queue(cluster):
    group = d.volcano_group("g", 2, queue="small", minResources={"cpu": 8})
    told = explain(cluster(node(), d.volcano_queue("small", capability={"cpu": 2}), group), "podgroup/g")
    assert told["state"] == "Waiting"
    assert "small" in told["message"]


def evicted_by_priority(cluster):
    return cluster(node(), pod("low", 4).priority(1), pod("high", 4, "other").priority(9).arrives(10))


def test_a_pod_that_is_gone_says_who_took_its_room(cluster):
    told = explain(evicted_by_priority(cluster), "pod/low")
    assert told["state"] == "Gone"
    assert told["eviction"] == {
        "time": "1970-01-01T00:00:10.000Z",
        "pods": 1,
        "rule": "Priority",
        "by": {"kind": "pod", "namespace": "other", "name": "high"},
        "byQueue": "default",
        "message": "evicted to make room for pod other/high of queue default; "
        "within a queue priority decides, and its own was 1, against 9",
    }


def test_a_tenant_learns_the_rule_but_not_the_rival(cluster):
    told = explain(evicted_by_priority(cluster), "pod/low", sees=["default"])
    assert (told["eviction"]["rule"], told["eviction"]["by"]) == ("Priority", None)
    assert not any(word in told["eviction"]["message"] for word in ("other/", "high", "9"))


def test_a_requeued_job_says_which_queue_reclaimed(cluster):
    queues = [QueueBuilder("lender").guarantee(gpus=3), QueueBuilder("borrower").guarantee(gpus=1)]
    log = cluster(node(), queues, job("j", 4).gang().moorage_queue("borrower"), pod("p", 3).queue("lender").arrives(10))
    told = explain(log, "job/j")
    assert (told["state"], told["eviction"]["rule"], told["eviction"]["pods"]) == ("Waiting", "Reclaim", 4)
    assert told["eviction"]["message"].endswith(
        f"queue borrower had 4 {GPU} (guarantee 1, fair share 1), "
        f"and queue lender had 0 {GPU} (guarantee 3, fair share 3)"
    )
    assert explain(log, "job/j", at=5)["eviction"] is None


def test_at_a_past_time(cluster):
    log = cluster(node(), pod("a", 4).runs_for(50), pod("b", 4).arrives(10).runs_for(20))
    assert [explain(log, "pod/b", at=at)["state"] for at in (80, 20, 60, 10)] == [
        "Finished",
        "Waiting",
        "Running",
        "Waiting",
    ]
    with pytest.raises(RefusedError, match="did not exist yet; the log has it from 1970-01-01T00:00:10"):
        explain(log, "pod/b", at=5)
    with pytest.raises(RefusedError, match="yet to come"):
        explain(log, "pod/b", at=1000)


def test_a_time_before_retention_says_how_far_back_the_log_goes(cluster):
    log = cluster(node(), [pod(f"p{at}").arrives(at) for at in (0, 4000, 9000)], limits=LogConfig(retention="1h"))
    for until in (4000, 9000):
        log.run(until).snapshot()
    with pytest.raises(RefusedError, match=r"goes back only to 1970-01-01T01:06:40\.000Z") as refusal:
        explain(log, "pod/p0", at=3999)
    assert refusal.value.status == 410
    assert explain(log, "pod/p0", at=4000)["state"] == "Running"


def test_an_unknown_name_gets_near_matches_of_its_own_namespace(cluster):
    log = cluster(node(), job("train"), pod("trian-secret", namespace="other"), policy=load_policy(None)[1])
    with pytest.raises(RefusedError, match=r"no job/trian in namespace default \(did you mean job/train") as refusal:
        explain(log, "job/trian")
    assert (refusal.value.status, "secret" in str(refusal.value)) == (404, False)
    with pytest.raises(RefusedError, match="did you mean job/train"):
        explain(log, "pytorchjob/train")
    with pytest.raises(RefusedError, match="a kind of volcano, which this controller does not serve"):
        explain(log, "vcjob/x")


def test_an_answer_whose_time_runs_out_says_so_and_spoils_no_other(cluster, monkeypatch):
    log = cluster(node(), pod("a", 4).time_limit(500), pod("b", 2).arrives(1))
    with monkeypatch.context() as hurried:
        hurried.setattr(explain_module, "_SUGGESTING_SECONDS", -1)
        hurried.setattr(expected_start, "_SECONDS", -1)
        told = explain(log, "pod/b")
    assert (told["reason"], told["complete"], told["expectedStart"]) == ("Unschedulable", False, None)
    told = explain(log, "pod/b")
    assert (told["complete"], told["expectedStart"]) == (True, "1970-01-01T00:08:20.000Z")


@pytest.mark.parametrize(
    ("first", "start", "outlook"),
    [
        (job("first").time_limit(500), "1970-01-01T00:08:20.000Z", "the jobs that it waits for end as it needs"),
        (job("first"), None, "the job that it waits for has no expected end"),
    ],
)
def test_a_dependent_job_is_expected_when_the_other_reaches_its_time_limit(cluster, first, start, outlook):
    told = explain(cluster(node(), first.grace(0), job("j").annotation("moorage.dev/after", "first")), "job/j")
    assert (told["reason"], told["expectedStart"], told["suggestions"]) == ("Dependency", start, [])
    assert "it waits for Job/first to succeed" in told["message"]
    assert outlook in told["outlook"]


def test_a_job_of_two_billion_pods_is_explained_within_the_budget(cluster, monkeypatch):
    monkeypatch.setattr(explain_module, "_SUGGESTING_SECONDS", 0.2)
    told = explain(without_its_operator(cluster(node()), job("j", 2 * 10**9).suspend()), "job/j")
    assert (told["reason"], told["complete"]) == ("Suspended", False)


def test_an_eviction_that_the_log_has_dropped_is_no_longer_told(cluster):
    pods = [pod("low", 4).owner(d.OWNER), pod("high", 4).priority(9).arrives(10)]
    log = cluster(node(), pods, [pod(f"p{at}").arrives(at) for at in (4000, 9000)], limits=LogConfig(retention="1h"))
    assert explain(log, "pod/low")["eviction"]["rule"] == "Priority"
    for until in (4000, 9000):
        log.run(until).snapshot()
    assert explain(log, "pod/low", sees=["default"])["eviction"] is None


def test_two_changes_where_one_will_not_do(cluster):
    busy = [node(), QueueBuilder("vision"), pod("a", 4).non_preemptible()]
    told = explain(cluster(busy, pod("p").queue("visoin").arrives(1)), "pod/p")
    assert changes(told) == [[("SetQueue", "vision"), ("AddNodes", "n", "1")]]
    told = explain(cluster(busy, job("j", 1).scheduler("morage").arrives(1)), "job/j")
    assert changes(told) == [[("SetSchedulerName", "moorage"), ("AddNodes", "n", "1")]]
    (lower,) = explain(cluster(node(), job("j", 1).requests(cpu=20, gpus=5)), "job/j")["suggestions"]
    assert (
        lower["message"] == f"submit it again with at most 16 cpu for each pod, and with at most 4 {GPU} for each pod"
    )


def test_a_change_that_starts_only_some_of_its_pods_says_so(cluster):
    told = explain(cluster(node(), job("j", 20)), "job/j")
    assert (told["state"], told["placed"]) == ("Running", 4)
    assert told["suggestions"][0]["message"] == "add 1 node(s) like n (it starts in part, and 12 pod(s) still wait)"


def test_an_elastic_job_is_told_when_its_further_pods_will_start(cluster):
    elastic = kueue.job("j").completions(9).uid("j").annotation(f"{kueue.K}elastic-job", "true")
    other = kueue.job("other").label(f"{kueue.K}max-exec-time-seconds", "600")
    log = cluster(kueue.roomy(), kueue.queue("q", 2), elastic, other, elastic.parallelism(2).arrives(1))
    told = explain(log, "job/j")
    assert (told["state"], told["placed"], told["place"]) == ("Running", 1, 1)
    assert told["message"].startswith("1 more of its pods wait for admission: it needs 1 cpu")
    assert told["expectedStart"] == "1970-01-01T00:10:00.000Z"
