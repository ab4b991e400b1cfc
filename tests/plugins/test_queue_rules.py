"""A queue's rules for its users, time limits and budget; and holding a job or changing its priority."""

import pytest

from moorage.adapters.testing import JobBuilder, PodBuilder, QueueBuilder, simulate
from tests.support.dialects import priority_class
from tests.support.scene import Scene
from tests.support.shorthand import GPU, by, evicted, gang, gpu_nodes, gpu_pod, reservation, started

HOUR, DAY = 3600, 86_400


def order_of_starts(result):
    return sorted(started(result), key=started(result).get)


class TestUsers:
    def test_they_take_turns(self):
        alice, bob = (by(user, gpu_pod(user, 8, "q").runs_for(10)) for user in ("alice", "bob"))
        queue = QueueBuilder("q").spec(order="FairByUser")
        result = simulate(gpu_nodes(1), queue, alice.replicas(3), bob.arrives(1).replicas(2))
        assert order_of_starts(result) == ["alice-0", "bob-0", "alice-1", "bob-1", "alice-2"]

    def test_the_one_who_holds_least_goes_next(self):
        alice, bob = (by(user, gpu_pod(user, size, "q")) for user, size in (("alice", 4), ("bob", 1)))
        result = simulate(gpu_nodes(1), QueueBuilder("q").spec(order="FairByUser"), alice.replicas(2), bob.replicas(8))
        assert (len(started(result, "alice")), len(started(result, "bob"))) == (1, 4)

    @pytest.mark.parametrize("rule", [{"limit": {GPU: 4}}, {"maxRunning": 2}])
    def test_a_limit_binds_each_user_across_the_queues_below(self, rule):
        queues = QueueBuilder("lab").spec(perUser=rule), *(QueueBuilder(name).spec(parent="lab") for name in "ab")
        alice = [by("alice", gpu_pod(f"alice{at}", 2, queue)).runs_for(10 + at) for at, queue in enumerate("aba")]
        result = simulate(gpu_nodes(2), queues, alice, by("bob", gpu_pod("bob", 2, "a")))
        assert started(result) == {"alice0": 0, "alice1": 0, "alice2": 10, "bob": 0}

    def test_the_message_names_the_rule(self):
        queue = QueueBuilder("q").spec(perUser={"limit": {GPU: 4}})
        waiting = simulate(gpu_nodes(1), queue, by("alice", gpu_pod("p", 3, "q")).replicas(2))["p-1"]
        assert waiting.reason == "OverUserLimit"
        assert f"queue q lets each user hold 4 {GPU}; alice holds 3, and 3 more are needed" in waiting.message

    @pytest.mark.parametrize("users", [("", ""), ("system:serviceaccount:team:a", "system:serviceaccount:team:b")])
    def test_nobody_gains_by_having_no_name_or_many_service_accounts(self, users):
        pods = [gpu_pod(f"p{at}", 1, "q") for at in range(2)]
        pods = [by(user, pod) if user else pod for user, pod in zip(users, pods, strict=True)]
        assert list(started(simulate(gpu_nodes(1), QueueBuilder("q").spec(perUser={"maxRunning": 1}), pods))) == ["p0"]

    def test_a_user_at_the_limit_evicts_nobody(self):
        queue = QueueBuilder("q").spec(perUser={"limit": {GPU: 4}}, preemptionTiming="Immediate")
        there = by("alice", gpu_pod("first", 4, "q")).priority(9), by("bob", gpu_pod("bob", 4, "q"))
        assert evicted(simulate(gpu_nodes(1), queue, there, there[0].named("second").arrives(5))) == []


class TestTimeLimits:
    LAB = QueueBuilder("lab").spec(timeLimit={"default": "1h", "max": "4h"})

    @pytest.mark.parametrize(
        ("own", "asked", "ends"),
        [({}, None, HOUR), ({}, "4h", 4 * HOUR), ({"default": "2h"}, None, 2 * HOUR), ({"max": "30m"}, None, 1800)],
    )
    def test_they_are_inherited(self, own, asked, ends):
        pod = gpu_pod("p", 1, "team")
        queue = QueueBuilder("team").spec(parent="lab", timeLimit=own)
        result = simulate(gpu_nodes(1), self.LAB, queue, pod.time_limit(asked) if asked else pod)
        assert [(each.time, each.reason) for each in result.evictions] == [(ends, "TimeLimitExceeded")]

    def test_a_child_cannot_allow_more(self):
        queue = QueueBuilder("team").spec(parent="lab", timeLimit={"max": "8h"})
        waiting = simulate(gpu_nodes(1), self.LAB, queue, gpu_pod("p", 1, "team").time_limit("5h"))["p"]
        assert waiting.reason == "OverTimeLimit"
        assert "its time limit is 5h, and queue lab allows at most 4h" in waiting.message

    def test_a_new_limit_ends_nothing_that_runs(self):
        scene = Scene(gpu_nodes(1), QueueBuilder("lab"), gpu_pod("p", 1, "lab"))
        scene.plan()
        scene.add(self.LAB)
        scene.now = DAY
        scene.plan()
        assert scene.evicting() == []

    def test_the_default_lets_work_backfill(self):
        pods = gpu_pod("first", 4, "lab").time_limit("3h"), gpu_pod("large", 8, "lab").arrives(1)
        result = simulate(gpu_nodes(1), self.LAB, pods, gpu_pod("small", 4, "lab").arrives(HOUR))
        assert result["small"].started == HOUR

    @pytest.mark.parametrize("limits", [{"default": "2h", "max": "1h"}, {"max": "soon"}, {"default": "0s"}])
    def test_a_bad_one_is_named(self, limits):
        assert "spec.timeLimit" in simulate(QueueBuilder("q").spec(timeLimit=limits)).queues["q"].message


def with_budget(hours, period="Day", name="q"):
    return QueueBuilder(name).spec(budget={"period": period, "hours": {GPU: hours}})


class TestBudgets:
    # A simulation starts on Thursday, 1 January 1970.
    @pytest.mark.parametrize(("period", "renewal"), [("Day", DAY), ("Week", 4 * DAY), ("Month", 31 * DAY)])
    def test_work_that_the_rest_would_not_cover_waits_for_the_next_period(self, period, renewal):
        pods = gpu_pod("p", 4, "q").time_limit("2h").runs_for(2 * HOUR).replicas(2)
        assert started(simulate(gpu_nodes(2), with_budget(12, period), pods)) == {"p-0": 0, "p-1": renewal}

    def test_it_says_until_when(self):
        scene = Scene(gpu_nodes(2), with_budget(12), gpu_pod("p", 4, "q").time_limit("2h").replicas(2))
        scene.plan()
        assert (scene.cause("p-1").reason, "1970-01-02T00:00:00Z" in scene.cause("p-1").message) == ("OverBudget", True)

    def test_hours_that_were_not_used_are_given_back(self):
        pods = gpu_pod("p", 4, "q").time_limit("2h").runs_for(HOUR).replicas(2)
        assert started(simulate(gpu_nodes(2), with_budget(12), pods)) == {"p-0": 0, "p-1": HOUR}

    def test_a_parents_budget_binds_its_children_together(self):
        queues = with_budget(10, name="lab"), *(QueueBuilder(name).spec(parent="lab") for name in "ab")
        pods = [gpu_pod(name, 8, name).time_limit("1h").runs_for(HOUR) for name in "ab"]
        assert started(simulate(gpu_nodes(2), queues, pods)) == {"a": 0, "b": DAY}

    def test_work_with_no_time_limit_waits_unless_whole_periods_are_covered(self):
        result = simulate(gpu_nodes(2), with_budget(30), gpu_pod("endless", 1, "q").replicas(2))
        assert (started(result), result["endless-1"].reason) == ({"endless-0": 0}, "OverBudget")
        assert f"with no time limit it needs 24 {GPU} hours, for a whole day" in result["endless-1"].message

    @pytest.mark.parametrize("limit", [None, "24h"])
    def test_work_that_starts_as_a_period_ends_does_not_overspend_the_next(self, limit):
        pod = gpu_pod("p", 1, "q").runs_for(DAY - 1).arrives(DAY - 60)
        result = simulate(gpu_nodes(2), with_budget(50), (pod.time_limit(limit) if limit else pod).replicas(8))
        assert [each for each in started(result).values() if each < 2 * DAY - 61] == [DAY - 60] * 2

    def test_nothing_that_runs_is_killed(self):
        scene = Scene(gpu_nodes(2), QueueBuilder("q"), gpu_pod("endless", 8, "q"))
        scene.plan()
        scene.add(with_budget(10), gpu_pod("late", 1, "q").time_limit("1h"))
        scene.now = 3 * DAY
        assert (scene.plan(), scene.evicting(), scene.cause("late").reason) == ({}, [], "OverBudget")

    def test_a_gang_needs_the_hours_of_all_its_members(self):
        members = [pod.time_limit("1h") for pod in gang("g", 3, 4, "q")]
        result = simulate(gpu_nodes(2), with_budget(10), members)
        assert (started(result), result["g-0"].reason) == ({}, "OverBudget")

    def test_a_queue_with_no_hours_left_evicts_nobody_for_its_guarantee(self):
        pods = gpu_pod("other", 8), gpu_pod("p", 8, "q").time_limit("2h").arrives(5)
        assert evicted(simulate(gpu_nodes(1), with_budget(10).guarantee(gpus=8), pods)) == []

    def test_other_resources_are_not_bound_by_it(self):
        assert simulate(gpu_nodes(1), with_budget(0), gpu_pod("p", 0, "q").requests(cpu=1))["p"].started == 0

    def test_work_that_waits_for_its_victims_has_its_hours(self):
        pods = gpu_pod("other", 8).replicas(3), gpu_pod("p", 8, "q").time_limit("10h").arrives(5).replicas(3)
        scene = Scene(gpu_nodes(3), with_budget(80).guarantee(gpus=24), pods[0])
        scene.plan()
        scene.add(pods[1])
        scene.plan()
        (victim,) = scene.evicting()
        scene.delete(scene.pod(victim))
        assert (list(scene.plan()), scene.evicting()) == (["p-0"], [])

    def test_so_have_pods_that_come_later(self):
        def driver(name):
            pod = PodBuilder(name).queue("q").label("spark-app-selector", name).label("spark-role", "driver")
            pod = pod.annotation("moorage.dev/spark-executors", "1").time_limit("10h")
            return pod.annotation("moorage.dev/spark-executor-requests", f"{GPU}=8")

        scene = Scene(gpu_nodes(2), with_budget(80), driver("a"), driver("b"))
        assert ("a" in scene.plan(), scene.cause("b").reason) == (True, "OverBudget")

    def test_a_limit_that_could_be_restored_frees_no_hours(self):
        scene = Scene(gpu_nodes(2), with_budget(81), gpu_pod("p", 8, "q").time_limit("10h").replicas(2))
        scene.change(scene.pod("p-0"), node=scene.plan()["p-0"], annotations={"moorage.dev/time-limit": "1m"})
        assert scene.plan() == {}

    def test_parts_of_a_gpu_count(self):
        pods = PodBuilder("p").queue("q").gpu_fraction(0.5).time_limit("1h").replicas(2)
        scene = Scene(gpu_nodes(1), with_budget("0.75"), pods)
        assert list(scene.plan()) == ["p-0"]
        assert "of which 0.25 are left after running work, and it needs 0.5" in scene.cause("p-1").message


class TestAGangThatLosesAMember:
    QUEUE = QueueBuilder("q")

    def member(self, name, limit, gpus=4):
        pod = by("alice", gpu_pod(name, gpus, "q").gang("g", 2))
        return pod.time_limit(limit) if limit else pod

    def after_the_loss(self, rule, limit, replacement=None):
        scene = Scene(gpu_nodes(2), self.QUEUE, self.member("a", limit), self.member("b", limit))
        scene.plan()
        scene.add(rule)
        scene.now = 40 * HOUR
        scene.delete(scene.pod("b"))
        scene.add(replacement or self.member("c", limit))
        return scene

    @pytest.mark.parametrize("limit", [None, "48h"])
    @pytest.mark.parametrize(
        "rule",
        [
            reservation("maintenance", 50 * HOUR, 52 * HOUR),
            QUEUE.spec(timeLimit={"max": "1h"}),
            QUEUE.spec(perUser={"limit": {GPU: 4}}),
            with_budget(1),
        ],
        ids=["maintenance", "a time limit", "a user's limit", "a budget"],
    )
    def test_it_replaces_that_whatever_rule_has_come(self, rule, limit):
        scene = self.after_the_loss(rule, limit)
        assert list(scene.plan()) == ["c"]
        scene.now = 47 * HOUR
        scene.plan()
        assert scene.evicting() == []

    @pytest.mark.parametrize(("limit", "gpus"), [("48h", 8), ("99h", 4)])
    def test_a_replacement_that_asks_for_more_is_new_work(self, limit, gpus):
        scene = self.after_the_loss(with_budget(1), "48h", self.member("c", limit, gpus))
        assert (scene.plan(), scene.cause("c").reason) == ({}, "OverBudget")

    def test_it_cannot_run_for_ever_by_replacing_each_in_turn(self):
        scene = self.after_the_loss(with_budget(1), "48h")
        scene.plan()
        scene.delete(scene.pod("a"))
        scene.now = 48 * HOUR
        scene.add(self.member("d", "48h"))
        assert scene.plan() == {}


def job(name):
    return JobBuilder(name).suspend(False).scheduler().requests(gpus=8).runs_for(10)


class TestSteeringAWaitingJob:
    def test_a_held_job_is_passed_over_and_keeps_its_place(self):
        scene = Scene(gpu_nodes(1), gpu_pod("held", 8).annotation("moorage.dev/hold", "true"))
        for scene.now, name in ((1, "second"), (2, "third")):
            scene.add(gpu_pod(name, 8))
        assert (list(scene.plan()), scene.cause("held").reason) == (["second"], "Held")
        scene.change(scene.pod("held"), annotations={})
        scene.finish("second")
        assert list(scene.plan()) == ["held"]

    def test_a_jobs_annotation_sets_its_priority(self):
        urgent = job("urgent").annotation("moorage.dev/priority-class", "high").arrives(2)
        result = simulate(gpu_nodes(1), priority_class("high", 9), job("first"), job("second").arrives(1), urgent)
        assert [name.partition("-")[0] for name in order_of_starts(result)][:2] == ["first", "urgent"]

    def test_a_lone_pod_is_told_that_it_cannot(self):
        pod = gpu_pod("p").annotation("moorage.dev/priority-class", "high")
        assert "counts only on a job" in simulate(gpu_nodes(1), priority_class("high", 9), pod)["p"].message
