"""Explanations, what-ifs and lists under Reservations, time limits, budgets, limits for each user and holds."""

import pytest

from moorage.adapters.testing import JobBuilder, NodeBuilder, PodBuilder, QueueBuilder
from moorage.core.insight.questions import AskExplanation, AskNodes, AskQueues, AskWhatIf
from tests.support.insight import reservation, time_at

GPU = "nvidia.com/gpu"
HOUR, DAY = 3600, 86400
NO_USE_WAITING = "waiting alone will not start it"


def node(name="n", gpus=8):
    return NodeBuilder(name).allocatable(cpu=16, gpus=gpus).label("rack", name)


def queue(name="q", **spec):
    return QueueBuilder(name).spec(**spec)


def pod(name, gpus=4, user="", queue="q"):
    made = PodBuilder(name).queue(queue).requests(gpus=gpus)
    return made.annotation("moorage.dev/user", user) if user else made


def job(name, pods=4):
    made = JobBuilder(name).parallelism(pods).completions(pods).suspend(False).scheduler().requests(gpus=1)
    return made.label("moorage.dev/queue", "q").annotation("moorage.dev/gang-size", str(pods))


def daily(hours):
    return {"period": "Day", "hours": {GPU: hours}}


def explain(log, name, kind="pod"):
    return log.ask(AskExplanation(namespace="default", kind=kind, name=name))


def verdict(told):
    return told["reason"], told["expectedStart"]


def advice(told):
    return [each["message"] for each in told["suggestions"]]


def what_if(log, *objects):
    return log.ask(AskWhatIf(manifests=[each if isinstance(each, dict) else each.build() for each in objects]))


def waits(prediction):
    return [(each["workload"]["name"], each["reason"], each["time"]) for each in prediction["waits"]]


def test_work_that_would_run_into_maintenance_starts_after_it_or_with_a_shorter_limit(cluster):
    log = cluster(node(), queue(), reservation("works", 2 * HOUR, 5 * HOUR), pod("p").time_limit("3h"), until=600)
    told = explain(log, "p")
    assert verdict(told) == ("NodesReserved", time_at(5 * HOUR))
    assert advice(told) == ["set its annotation moorage.dev/time-limit to 1h49m"]
    assert log.run(DAY).simulation.runs["default/p"].started == 5 * HOUR


def test_a_reservation_is_no_obstacle_to_its_own_queue(cluster):
    log = cluster(node(), queue(), queue("paper"), reservation("deadline", 0, HOUR, queues=["paper"]))
    prediction = what_if(log, pod("ours", queue="paper"), pod("theirs"))
    assert [each["workload"]["name"] for each in prediction["starts"]] == ["ours"]
    assert waits(prediction) == [("theirs", "NodesReserved", time_at(HOUR))]


def test_what_if_there_were_a_reservation(cluster):
    log = cluster(node(), queue(), pod("a", 8).time_limit("1h"), pod("b", 8).time_limit("2h").arrives(1))
    late = what_if(log, reservation("works", 2 * HOUR, 4 * HOUR))
    assert (waits(late), late["notes"]) == ([("b", "Delayed", time_at(4 * HOUR))], [])
    assert what_if(log, reservation("works", 1800, HOUR))["notes"] == [
        "1 pod(s) that run now may still be on the nodes of Reservation works at 1970-01-01T00:30:00Z"
    ]
    harmless = [reservation("ours", 1800, HOUR, queues=["q"]), reservation("elsewhere", 1800, HOUR, {"rack": "z"})]
    assert what_if(log, *harmless)["notes"] == []


def test_a_forecast_goes_by_the_default_time_limit_of_a_parent(cluster):
    queues = [queue("top", timeLimit={"default": "30m"}), queue(parent="top")]
    log = cluster(node(), queues, pod("a", 8), pod("b", 8).arrives(1))
    assert verdict(explain(log, "b")) == ("Unschedulable", time_at(1800))
    assert waits(what_if(log, pod("c", 8))) == [("c", "Unschedulable", time_at(HOUR))]


def test_too_long_a_time_limit(cluster):
    queues = [queue("top", timeLimit={"max": "2h"}), queue(parent="top")]
    told = explain(cluster(node(), queues, job("j").time_limit("3h")), "j", "job")
    assert (*verdict(told), told["outlook"]) == ("OverTimeLimit", None, NO_USE_WAITING)
    assert advice(told) == [
        "set its annotation moorage.dev/time-limit to 2h",
        "raise the longest time limit of queue top to 3h",
    ]


def test_work_waits_until_its_budget_renews(cluster):
    spender = pod("a").time_limit("2h")
    log = cluster(node(), queue(budget=daily(10)), spender, pod("b").time_limit("1h").arrives(1))
    told = explain(log, "b")
    assert verdict(told) == ("OverBudget", time_at(DAY))
    assert advice(told) == [
        "set its annotation moorage.dev/time-limit to 30m",
        f"submit it again with at most 2 {GPU} for each pod",
        f"raise the budget of queue q to 12 {GPU} hours",
    ]
    assert waits(what_if(log, pod("c").time_limit("2h"))) == [("c", "OverBudget", time_at(2 * DAY))]
    assert [each["workload"]["name"] for each in what_if(log, queue(budget=daily(12)))["starts"]] == ["b"]
    # Looking days ahead has left the present as it was.
    assert explain(log, "b") == told
    (row,) = log.ask(AskQueues())["items"]
    assert row["budgets"] == [{"resource": GPU, "period": "Day", "hours": 10, "used": 8, "renews": time_at(DAY)}]
    assert log.run(2 * DAY).simulation.runs["default/b"].started == DAY


def test_a_budget_of_cores_is_raised_by_whole_hours(cluster):
    budget = {"period": "Week", "hours": {"cpu": 3}}
    told = explain(cluster(node(), queue(budget=budget), pod("p").requests(cpu="2500m").time_limit("90m")), "p")
    assert advice(told)[-1] == "raise the budget of queue q to 4 cpu hours"


@pytest.mark.parametrize(
    ("spec", "reason"), [({"budget": daily(7)}, "OverBudget"), ({"perUser": {"limit": {GPU: 3}}}, "OverUserLimit")]
)
def test_work_that_a_rule_never_allows_does_not_blame_other_work(cluster, spec, reason):
    log = cluster(node(), queue(**spec), queue("other"), pod("endless", queue="other"), job("j").time_limit("2h"))
    told = explain(log, "j", "job")
    assert (*verdict(told), told["outlook"]) == (reason, None, NO_USE_WAITING)
    assert any("queue q" in each for each in advice(told))


@pytest.mark.parametrize(
    ("per_user", "lifted"),
    [
        ({"limit": {GPU: 4}}, f"let each user of queue top hold 6 {GPU}"),
        ({"maxRunning": 1}, "let each user of queue top run 2 workloads at a time"),
    ],
)
def test_a_user_waits_for_their_own_work(cluster, per_user, lifted):
    queues = [queue("top", perUser=per_user), queue(parent="top")]
    running = [pod("a", 4, "ann").time_limit("1h"), pod("z", 1, "zoe").time_limit("10m")]
    log = cluster(node(), queues, running, pod("b", 2, "ann").time_limit("1h").arrives(1))
    told = explain(log, "b")
    assert (*verdict(told), advice(told)) == ("OverUserLimit", time_at(HOUR), [lifted])
    named = what_if(log, pod("c", 3, "ann"), pod("d", 1, "bob"))
    assert (waits(named), named["notes"]) == ([("c", "OverUserLimit", time_at(2 * HOUR))], [])
    (note,) = what_if(log, pod("c", 3))["notes"]
    assert "moorage.dev/user" in note


def test_a_held_job_needs_releasing_and_keeps_nobody_waiting(cluster):
    log = cluster(node(), queue(), job("j", 8).annotation("moorage.dev/hold", "true"))
    told, release = explain(log, "j", "job"), "release it, with `moorage hold --release`"
    assert (*verdict(told), told["outlook"], advice(told)) == ("Held", None, NO_USE_WAITING, [release])
    prediction = what_if(log, pod("p"), pod("held").annotation("moorage.dev/hold", "true"))
    assert ([each["workload"]["name"] for each in prediction["starts"]], waits(prediction)) == (
        ["p"],
        [("held", "Held", None)],
    )
    assert f"{release}, and add 1 node(s) like n" in advice(explain(log.add(pod("p")), "j", "job"))


def test_nodes_list_their_reservations_until_those_end(cluster):
    calendar = [reservation("all", 2 * HOUR, 3 * HOUR), reservation("one", 50, HOUR, {"rack": "a"}, ["q"])]
    log = cluster(node("a"), node("b"), queue(), calendar)

    def listed():
        return [[each["name"] for each in row["reservations"]] for row in log.ask(AskNodes())["items"]]

    assert listed() == [["one", "all"], ["all"]]
    log.run(HOUR)
    assert listed() == [["all"], ["all"]]


def test_who_may_submit_is_narrowed_down_the_tree_and_hides_other_namespaces(cluster):
    def namespace(name, **labels):
        return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}

    queues = [
        queue("open"),
        queue("any-label", namespaceSelector={}),
        queue("shut", namespaces=[]),
        queue("science", namespaceSelector={"matchLabels": {"in": "science"}}),
        queue("bio", parent="science", namespaces=["genes", "shop"]),
    ]
    namespaces = [namespace("genes", **{"in": "science"}), namespace("stars", **{"in": "science"}), namespace("shop")]
    log = cluster(node(), queues, namespaces)

    def submitters(sees):
        return {each["name"]: each["submitters"] for each in log.ask(AskQueues(), sees)["items"]}

    common = {"open": "every namespace", "any-label": "every namespace", "shut": "no namespace"}
    assert submitters(None) == common | {"science": "genes, stars", "bio": "genes"}
    assert submitters(["stars"]) == common | {"science": "stars, 1 more", "bio": "1 other namespace(s)"}
