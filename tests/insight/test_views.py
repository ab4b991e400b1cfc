"""History, lists, events and what-if, and what a tenant sees of each."""

import json
from datetime import UTC, datetime

import msgspec
import pytest

from moorage.adapters.query_worker import router
from moorage.adapters.query_worker.wire import Request
from moorage.adapters.testing import JobBuilder, NodeBuilder, PodBuilder, QueueBuilder
from moorage.core.events import Wait
from moorage.core.insight.forecast import what_if
from moorage.core.insight.history import state_history
from moorage.core.insight.questions import (
    AskEvents,
    AskExplanation,
    AskHistory,
    AskNodes,
    AskOverview,
    AskQueues,
    AskUsage,
    AskWhatIf,
    AskWorkloads,
    RefusedError,
)
from moorage.core.model.pod import Mention
from moorage.core.ports import Term
from moorage.core.visibility import EVERYTHING, Visibility
from tests.support import dialects as d
from tests.support import kueue

GPU = "nvidia.com/gpu"


def node(name="n", gpus=4):
    return NodeBuilder(name).allocatable(cpu=16, gpus=gpus)


def pod(name, gpus=1, namespace="default"):
    return PodBuilder(name, namespace).requests(gpus=gpus)


def time(seconds):
    return datetime.fromtimestamp(seconds, UTC)


def names(page):
    return [each["workload"] and each["workload"]["name"] for each in page]


def history(log, kind, name, **fields):
    entries = log.ask(AskHistory(namespace="default", kind=kind, name=name, **fields))["items"]
    return [(int(datetime.fromisoformat(each["time"]).timestamp()), each["type"], each["state"]) for each in entries]


def test_a_jobs_history_from_creation_through_eviction_to_its_end(cluster):
    job = JobBuilder("j").parallelism(2).completions(2).gang().suspend(False).scheduler().requests(gpus=2).runs_for(50)
    log = cluster(node(), job, pod("j-rival", 4).priority(9).arrives(10).runs_for(20), until=15)
    assert history(log, "job", "j")[-1] == (10, "Evicted", "Waiting")
    assert history(log.run(200), "job", "j") == [
        (0, "Created", "Waiting"),
        (0, "Created", "Waiting"),
        (0, "Placed", "Running"),
        (10, "Evicted", "Waiting"),
        (40, "Deleted", "Waiting"),
        (40, "Created", "Waiting"),
        (40, "Waiting", "Waiting"),
        (60, "Placed", "Running"),
        (110, "Succeeded", "Waiting"),
        (110, "Succeeded", "Finished"),
    ]
    assert history(log, "job", "j", at=time(5))[-1] == (0, "Placed", "Running")
    assert [kind for _, kind, _ in history(log, "pod", "j-rival")] == [
        "Created",
        "Preempting",
        "Waiting",
        "Placed",
        "Succeeded",
    ]


def test_the_history_of_a_gang_that_is_gone_and_whose_pods_had_other_names(cluster, monkeypatch):
    monkeypatch.setattr(state_history, "_SEARCHED_AT_ONCE", 7)
    log = cluster(node(), [pod(name).gang("team", 2).time_limit(20) for name in ("x", "y")])
    assert history(log, "gang", "team")[-3:] == [
        (0, "Placed", "Running"),
        (20, "Evicted", "Waiting"),
        (50, "Deleted", "Gone"),
    ]


def test_queues_have_usage_against_guarantee_and_share(cluster):
    queues = [QueueBuilder("lab").limit(gpus=4), *(QueueBuilder(name).spec(parent="lab") for name in "ab")]
    queues[1] = queues[1].guarantee(gpus=1)
    log = cluster(
        node(), queues, pod("a").queue("a").replicas(3), pod("b").queue("b").replicas(3), pod("x").queue("typo")
    )
    rows = {row["name"]: row for row in log.ask(AskQueues())["items"]}
    assert [(name, row["parent"]) for name, row in rows.items()] == [("lab", ""), ("a", "lab"), ("b", "lab")]
    gpus = {name: next(each for each in row["quotas"] if each["resource"] == GPU) for name, row in rows.items()}
    assert [gpus["a"][each] for each in ("guarantee", "share", "limit")] == [1, 3, None]
    assert [gpus["lab"][each] for each in ("used", "pending", "limit")] == [4, 2, 4]
    assert (rows["lab"]["running"], rows["lab"]["waiting"]) == (4, 2)


def test_nodes_show_whole_and_shared_devices(cluster):
    shared = [PodBuilder(name).gpu_fraction(0.5) for name in "ab"]
    (row,) = cluster(node().gpu_memory(16000), shared, pod("c", 2), pod("other").scheduler("x").on("n")).ask(
        AskNodes()
    )["items"]
    assert (row["gpus"], row["used"][GPU]) == (4, 4)
    devices = dict(zip(names(row["tenants"]), (each["devices"] for each in row["tenants"]), strict=True))
    assert devices == {"a": [[0, 0.5]], "b": [[0, 0.5]], "c": [[1, 1], [2, 1]], None: [[3, 1]]}


def test_a_nodes_row_follows_its_pods(cluster):
    log = cluster(node(), pod("a").runs_for(150))
    assert [names(log.run(until).ask(AskNodes())["items"][0]["tenants"]) for until in (100, 200)] == [["a"], []]


def test_workloads_follow_the_log_and_go_back_in_time(cluster):
    objects = [
        pod("a", 4).runs_for(50),
        pod("c", 4).arrives(1),
        pod("b", 4).arrives(2),
        pod("lost").scheduler("morage"),
    ]
    log = cluster(node(), objects, pod("theirs").scheduler("default-scheduler"), until=10)
    assert names(log.ask(AskWorkloads(state="Waiting"))["items"]) == ["c", "b", "lost"]
    log.run(60)
    assert [(row["workload"]["name"], row["state"], row["place"]) for row in log.ask(AskWorkloads())["items"]] == [
        ("a", "Finished", None),
        ("b", "Waiting", 1),
        ("c", "Running", None),
        ("lost", "Waiting", None),
    ]
    assert names(log.ask(AskWorkloads(node="n", at=time(10)))["items"]) == ["a"]
    assert names(log.ask(AskWorkloads(search="OS"))["items"]) == ["lost"]
    assert [log.ask(AskOverview())[each] for each in ("running", "waiting", "used")] == [1, 2, {GPU: 4}]


def test_a_job_whose_pods_name_a_group_is_listed_once(cluster):
    job = JobBuilder("j").suspend(False).scheduler("yunikorn").requests(cpu=1)
    log = cluster(node(), job)
    assert [row["state"] for row in log.ask(AskWorkloads())["items"]] == ["Running"]
    assert log.ask(AskExplanation(namespace="default", kind="job", name="j"))["state"] == "Running"


def test_all_pages_of_a_list_are_of_one_moment(cluster):
    log = cluster([node(f"n{at}") for at in range(5)], node("a-late").arrives(200))
    first = log.ask(AskNodes(limit=3))
    second = log.run(300).ask(AskNodes(limit=3, continue_=first["continue"]))
    assert [row["name"] for row in first["items"] + second["items"]] == [f"n{at}" for at in range(5)]
    assert (second["asOf"], second["continue"], log.ask(AskNodes())["total"]) == (first["asOf"], "", 6)
    for token, status in (("x", 400), ("3-99000000-0-3", 410)):
        with pytest.raises(RefusedError) as refusal:
            log.ask(AskNodes(continue_=token))
        assert refusal.value.status == status


def test_events_go_on_from_a_cursor_with_none_lost_or_repeated(cluster):
    log = cluster(node(), [pod(f"p{at}").arrives(10 + at) for at in range(6)], until=5)
    cursor, seen = log.ask(AskEvents())["cursor"], []
    log.run(100)
    while (batch := log.ask(AskEvents(after=cursor, limit=2)))["cursor"] != cursor:
        seen, cursor = seen + [(each["type"], each["about"]["name"]) for each in batch["items"]], batch["cursor"]
    assert seen == [("Placed" if at < 4 else "Waiting", f"p{at}") for at in range(6)]
    with pytest.raises(RefusedError, match="another log"):
        log.ask(AskEvents(after=cursor.partition("-")[0] + "-1"))


def test_usage_over_a_period(cluster):
    log = cluster(node(), pod("a", 4).runs_for(1800), pod("b", 2).arrives(900), until=3600)
    whole, late = log.ask(AskUsage())["total"], log.ask(AskUsage(since=time(900), until=time(2700)))["total"]
    assert (whole["gpuHours"], whole["started"], whole["longestWait"]) == (3, 2, 900)
    assert (late["gpuHours"], late["started"]) == (1.5, 1)


def test_a_long_read_takes_turns_with_other_questions(cluster, monkeypatch):
    log = cluster(node(), [pod(f"p{at}").arrives(at).runs_for(1) for at in range(20)])
    expected = log.ask(AskUsage())
    monkeypatch.setattr(router, "TURN_SECONDS", 0)
    fresh, turns = router.Router(log.address), 0
    while (reply := fresh.reply(Request(AskUsage(), EVERYTHING, log.now))).status == 202:
        assert fresh.reply(Request(AskOverview(), EVERYTHING, log.now)).status == 200
        turns += 1
    assert (json.loads(reply.body), turns > 20) == (expected, True)


def test_it_follows_a_log_that_replaces_the_one_that_it_read(cluster):
    log, other = cluster(node("old"), pod("p")), cluster(node("new").arrives(7), pod("q").replicas(9))
    assert log.ask(AskNodes())["items"][0]["name"] == "old"
    log.store.set_aside(Term())
    log.store.claim(Term())
    log.store.append(list(other.store.records(after=0)))
    assert log.ask(AskNodes())["items"][0]["name"] == "new"


def ask_what_if(log, *objects, sees=None, **fields):
    return log.ask(AskWhatIf(manifests=[each.build() for each in objects], **fields), sees)


def test_what_if_a_job_were_submitted(cluster):
    log = cluster(node(), d.priority_class("high", 9), pod("low", 4).owner(d.OWNER))
    job = JobBuilder("j").suspend(False).scheduler().requests(gpus=1).priority_class("high")
    predicted = ask_what_if(log, job)
    assert [(each["time"], each["nodes"]) for each in predicted["starts"]] == [("1970-01-01T00:02:10.000Z", ["n"])]
    assert [names(predicted[each]) for each in ("starts", "evictions", "waits")] == [["j"], ["low"], ["low"]]


def test_what_if_nodes_were_drained_and_added(cluster):
    log = cluster(node(), pod("owned", 2).owner(d.OWNER), pod("bare", 2))
    by_file = ask_what_if(log, NodeBuilder("n").annotation("moorage.dev/what-if-drain", "true"))
    assert by_file == ask_what_if(log, drain=["n"])
    assert [names(by_file[each]) for each in ("starts", "evictions", "waits")] == [[], ["bare", "owned"], ["owned"]]
    assert ask_what_if(log, drain=["n"], clone={"n": 1})["starts"][0]["nodes"] == ["n-new-1"]
    with pytest.raises(RefusedError, match=r"no node nn \(did you mean n\?\)"):
        ask_what_if(log, NodeBuilder("nn").annotation("moorage.dev/what-if-drain", "true"))


def test_what_if_a_job_that_exists_were_changed(cluster):
    predicted = ask_what_if(cluster(kueue.roomy(), kueue.queue("q", 4), kueue.job("j", 9)), kueue.job("j", 4))
    assert (names(predicted["starts"]), predicted["notes"]) == (
        ["j"],
        ["Job default/j exists, and is taken to be deleted and submitted again"],
    )


def test_what_if_says_whom_it_delays_and_what_is_not_ours(cluster):
    log = cluster(node(), pod("a", 4).time_limit(1000).non_preemptible(), pod("b", 4).time_limit(50).arrives(1))
    waits = ask_what_if(log, pod("x", 4).priority(5).time_limit(600), JobBuilder("j").suspend(False))["waits"]
    assert [(each["workload"]["name"], each["reason"], each["time"] and each["time"][14:19]) for each in waits] == [
        ("x", "Unschedulable", "16:40"),
        ("j", "OtherScheduler", None),
        ("b", "Delayed", "26:40"),
    ]


def test_what_if_takes_what_kubectl_printed(cluster):
    log = cluster(node())
    done = JobBuilder("j").suspend(False).scheduler().condition("Complete")
    predicted = ask_what_if(log, done, pod("p").on("n").phase("Succeeded"))
    assert (names(predicted["starts"]), predicted["notes"]) == (["j", "p"], [])
    cordon = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n"}, "spec": {"unschedulable": True}}
    predicted = log.ask(AskWhatIf(manifests=[cordon, pod("p").build()]))
    assert ("unschedulable" in predicted["waits"][0]["message"], predicted["notes"]) == (True, [])


def test_what_if_refuses_bad_input_and_more_than_it_has_time_for(cluster, monkeypatch):
    log = cluster(node())
    with pytest.raises(RefusedError, match=r"^jobs\.yaml: spec\.priorityClassName: no PriorityClass absent"):
        ask_what_if(log, pod("p").priority_class("absent"), origins=["jobs.yaml"])
    with monkeypatch.context() as hurried:
        hurried.setattr(router, "_DECODING_SECONDS", 0.001)
        with pytest.raises(RefusedError, match="too long to read"):
            ask_what_if(log, *pod("p").replicas(2000))
    monkeypatch.setattr(what_if, "SECONDS", -1)
    with pytest.raises(RefusedError, match="did not come to rest"):
        ask_what_if(log, pod("p"))


def test_a_tenant_learns_no_name_of_anothers(cluster):
    theirs = [
        pod("secret-running", 3, "hidden").time_limit("2h"),
        pod("secret-gang", 2, "hidden").gang("secret-gang", 2).arrives(1).replicas(2),
        pod("secret-head", 4, "hidden").queue("strict").arrives(2),
        pod("secret-lost", 1, "hidden").queue("secret-queue"),
    ]
    ours = [pod("blocked").arrives(700), pod("behind").queue("strict").arrives(700)]
    log = cluster(
        node(), QueueBuilder("strict").spec(order="StrictFIFO"), d.priority_class("high", 9), theirs, ours, until=0
    )
    cursor = log.ask(AskEvents())["cursor"]
    log.run(750)
    about = [{"namespace": "default", "kind": "pod", "name": name} for name in ("blocked", "behind")]
    questions = [
        AskWorkloads(),
        AskNodes(),
        AskUsage(),
        AskEvents(after=cursor),
        AskWhatIf(manifests=[pod("new", 4).priority_class("high").build()]),
        *(kind(**each) for each in about for kind in (AskExplanation, AskHistory)),
    ]
    for question in questions:
        assert "secret" in str(log.ask(question)), question
        told = str(log.ask(question, sees=["default"])).replace("'hidden':", "")
        assert not any(word in told for word in ("secret", "hidden")), told
    assert [log.ask(AskWorkloads(search=each), ["default"])["hidden"] for each in ("", "secret")] == [4, 0]
    term = {"topologyKey": "zone", "labelSelector": {}, "namespaces": ["hidden"]}
    probe = pod("p").merge(
        {"spec": {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}}
    )
    what_ifs = (AskWhatIf(manifests=[each.build()]) for each in (probe, pod("p", 1, "hidden")))
    for question in (AskWorkloads(namespace="hidden"), *what_ifs):
        with pytest.raises(RefusedError) as refusal:
            log.ask(question, sees=["default"])
        assert refusal.value.status == 403


@pytest.mark.parametrize(
    ("message", "told"),
    [
        (
            "held for Job a/x, expected to start by 12:00; gang b/y z; pod a/w and 3 more. \nQuota is held.",
            "held for Job a/x, expected to start by 12:00; another workload; pod a/w and 3 more. \nQuota is held.",
        ),
        ("to make room for Job b/x of queue kueue/q", "to make room for another workload of queue kueue/q"),
        ("moved to open room for pod b/x", "moved to open room for another workload"),
        ("b/x:main:00000 (Job, expected) was not evicted", "another pod was not evicted"),
        ("b/x-0 is stuck in terminating", "another pod is stuck in terminating"),
        ("queue kueue/q is limited to 4 example.com/fpga", "queue kueue/q is limited to 4 example.com/fpga"),
    ],
)
def test_messages_in_old_logs_lose_the_names_that_are_not_visible(message, told):
    old = msgspec.convert({"type": "Wait", "workload": "a/pod/p", "pods": [], "reason": "R", "message": message}, Wait)
    assert Visibility(frozenset("a")).message_of(old.cause) == told


def test_only_the_names_that_a_message_lists_are_hidden_whatever_its_wording():
    mentions = (Mention("b", "Job b/x", "workload"), Mention("b", "Job b/x2", "workload"), Mention("a", "a/p", "pod"))
    wait = Wait("a/pod/p", (), "R", "Job b/x2 and Job b/x displace a/p; see c/d", mentions=mentions)
    seen = Visibility(frozenset("a")).message_of(wait.cause)
    assert seen == "another workload and another workload displace a/p; see c/d"
