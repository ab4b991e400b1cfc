"""The totals for chargeback, against sums that are made without Moorage's meter."""

from datetime import UTC, datetime

import pytest

from moorage.adapters.testing import QueueBuilder
from moorage.core.events import Started
from moorage.core.insight.questions import USAGE_KEYS, AskTotals, AskUsage, RefusedError
from tests.support.billing import DAY, HOUR, WORK, Work, gpu_hours, pods, site, usage_record
from tests.support.insight import time_at

NOW = 60 * HOUR
TWO_DAYS = [usage_record(0, DAY), usage_record(DAY, 2 * DAY)]


def totals(log, by="queue", since=None, until=None, sees=None):
    since, until = (None if each is None else datetime.fromtimestamp(each, UTC) for each in (since, until))
    return log.ask(AskTotals(by=by, since=since, until=until), sees)


def rows(report, subtotal=False):
    chosen = (each for each in report["items"] if each["subtotal"] == subtotal)
    return pytest.approx({tuple(each[key] for key in report["by"]): each["gpuHours"] for each in chosen})


def lacks(report):
    return [(each["since"], each["until"]) for each in report["lacks"]]


@pytest.fixture
def log(cluster):
    """The records are written as time passes, and the last has only a part of its day."""
    log = cluster(site(), pods(), until=0)
    for since, through in [(0, 10 * HOUR), (0, DAY), (DAY, 2 * DAY), (2 * DAY, 49.25 * HOUR)]:
        log.run(through).add(usage_record(since, through))
    return log.run(NOW)


@pytest.mark.parametrize("by", [*USAGE_KEYS, "user,queue", "day,model,namespace"])
def test_records_and_the_state_add_up(log, by):
    report = totals(log, by)
    assert rows(report) == gpu_hours(by, 0, NOW)
    hours, total = sum(each.seconds(0, NOW) for each in WORK) / HOUR, report["total"]
    assert (total["cpuHours"], total["memoryGibHours"]) == pytest.approx((2 * hours, 4 * hours))
    assert (report["since"], report["until"], report["missing"]) == (time_at(0), time_at(NOW), 0)


def test_any_period_is_exact_while_the_log_has_it(log, cluster):
    times = [0, 5 * HOUR, 12 * HOUR, DAY, 29.5 * HOUR, 49.1 * HOUR, 49.4 * HOUR, NOW]
    for each in (log, cluster(site(), pods(), until=NOW)):
        for since, until in ((since, until) for since in times for until in times if since <= until):
            assert rows(totals(each, "user", since, until)) == gpu_hours("user", since, until), (since, until)


def test_parents_sum_up_their_subtrees_and_come_first(log):
    report, own = totals(log), gpu_hours("queue", 0, NOW)
    order = [(each["queue"], each["parent"]) for each in report["items"]]
    assert order == [("org", ""), ("science", "org"), ("bio", "science"), ("physics", "science"), ("shop", "")]
    science = own["bio",] + own["physics",]
    assert rows(report, subtotal=True) == {("org",): science, ("science",): science}
    assert report["total"]["gpuHours"] == pytest.approx(sum(own.values()))
    by_user = gpu_hours("user", 0, NOW, [each for each in WORK if each.queue != "shop"])
    expected = {(queue, user): hours for (user,), hours in by_user.items() for queue in ("org", "science")}
    assert rows(totals(log, "queue,user"), subtotal=True) == expected


def test_moving_a_queue_does_not_change_a_past_bill(log):
    before = totals(log, until=2 * DAY)
    log.add(QueueBuilder("shop").spec(parent="org"), QueueBuilder("bio").spec(parent=""))
    assert totals(log, until=2 * DAY) == before
    parents = {each["queue"]: each["parent"] for each in totals(log)["items"]}
    assert (parents["shop"], parents["bio"]) == ("org", "")


def test_other_namespaces_and_their_users_have_no_names(log):
    report = totals(log, "namespace,user", sees=["genes"])
    seen = [
        each if each.namespace == "genes" else each._replace(namespace="(others)", user="(others)") for each in WORK
    ]
    assert rows(report) == gpu_hours("namespace,user", 0, NOW, seen)
    everything = str(totals(log, ",".join(USAGE_KEYS), sees=["genes"]))
    assert [name for name in ("'cy'", "stars", "web", "bob") if name in everything] == ["bob"]


def test_after_the_loss_of_the_log_whole_days_remain_and_the_rest_is_reported(cluster):
    log = cluster(site(), TWO_DAYS, start=50 * HOUR, until=NOW)
    report = totals(log, "queue,day")
    assert rows(report) == gpu_hours("queue,day", 0, 2 * DAY)
    assert (report["missing"], lacks(report)) == (2 * HOUR, [(time_at(2 * DAY), time_at(50 * HOUR))])
    widened = totals(log, "user", 26 * HOUR, 28 * HOUR)
    assert (widened["since"], widened["until"], widened["missing"]) == (time_at(DAY), time_at(2 * DAY), 0)
    assert rows(widened) == gpu_hours("user", DAY, 2 * DAY)
    plain = log.ask(AskUsage())
    assert (plain["missing"], lacks(plain)) == (50 * HOUR, [(time_at(0), time_at(50 * HOUR))])


def test_each_kind_of_gap_is_reported(cluster):
    records = [
        usage_record(HOUR, DAY, gaps=[(3 * HOUR, 4 * HOUR)]),
        usage_record(2 * DAY, 3 * DAY),
        usage_record(3 * DAY, 4 * DAY, totals=b"damaged"),
        usage_record(4 * DAY, 5 * DAY),
    ]
    log = cluster(site(), records, start=5 * DAY, until=5 * DAY + HOUR)
    log.simulation.now += 2 * HOUR
    log.simulation.record(Started(log.simulation.policy.record))
    report = totals(log.run(6 * DAY), since=0)
    gaps = [(0, HOUR), (3 * HOUR, 4 * HOUR), (DAY, 2 * DAY), (3 * DAY, 4 * DAY), (5 * DAY, 5 * DAY + 2 * HOUR)]
    assert lacks(report) == [(time_at(since), time_at(until)) for since, until in gaps]
    assert report["missing"] == sum(until - since for since, until in gaps)
    assert totals(log, since=2 * DAY, until=3 * DAY)["lacks"] == []


def test_a_period_before_anything_is_kept_is_empty_and_says_so(cluster):
    log = cluster(site(), start=10 * DAY, until=11 * DAY)
    assert totals(log, until=DAY)["items"] == []
    early = totals(log, since=DAY, until=3 * DAY)
    assert (early["items"], early["missing"]) == ([], 2 * DAY)
    assert log.ask(AskTotals(since=datetime.min.replace(tzinfo=UTC)))["lacks"][0]["until"] == time_at(10 * DAY)


def test_other_shards_are_counted(log):
    theirs = [Work("shop", "dee", "web", "T4", 8, 0, DAY)]
    log.add(usage_record(0, DAY, theirs, shard="east"))
    assert rows(totals(log, "user")) == gpu_hours("user", 0, NOW, WORK + theirs)
    assert totals(log)["lacks"] == []
    log.add(usage_record(2 * DAY, 49 * HOUR, theirs, shard="east"))
    assert lacks(totals(log)) == [(time_at(DAY), time_at(2 * DAY))]


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"by": "usr"}, "did you mean user?"),
        ({"by": ""}, "is not one of queue, user"),
        ({"since": DAY, "until": HOUR}, "ends before it begins"),
        ({"since": 9 * DAY}, "ends before it begins"),
    ],
)
def test_a_question_that_makes_no_sense(log, asked, words):
    with pytest.raises(RefusedError) as refused:
        totals(log, **asked)
    assert (refused.value.status, words in str(refused.value)) == (400, True), refused.value
