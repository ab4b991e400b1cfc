import json
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from moorage.adapters.stores.sqlite import FORMAT_VERSION, SqliteStore
from moorage.core import replay
from moorage.core.api import Started
from moorage.core.config import LogConfig
from moorage.core.events import PLANNER_VERSION, Released
from moorage.core.fold.events import advance
from moorage.core.planning.planner import Planner
from moorage.core.replay import Replay
from tests.support.scene import default_policy

STATES = {
    "v1": ({"big": "Waiting", "rich": "Succeeded", "w-0": "Decided", "w-1": "Decided"}, [{}, {"cpu": "4"}], []),
    "v2": (
        {
            "big": "Waiting",
            "giant": "Waiting",
            "half-0": "Terminating",
            "low": "Bound",
            "owner": "Succeeded",
            "tpu": "Waiting",
        },
        [{"nvidia.com/gpu": "4"}],
        [("default/pod/big", "1970-01-01T01:00:00Z")],
    ),
    "v3": (
        {f"borrower-{index}": "Terminating" for index in range(3)}
        | dict.fromkeys(("driver", "head", "sharer"), "Decided"),
        [{}, {"cpu": "8"}],
        [("default/TFJob/owner", None)],
    ),
    "v4": ({"after": "Decided", "before": "Succeeded", "during": "Decided"}, [{"cpu": "2"}], []),
    "v5": (
        {"last": "Waiting", "next": "Decided", "orphan": "Bound", "stuck": "Terminating"},
        [{"cpu": "1"}, {"cpu": "2"}],
        [],
    ),
    "v6": ({"p1": "Bound"}, [{"cpu": "1"}, {"cpu": "1"}], []),
}


@pytest.fixture(params=[f"v{number}" for number in range(1, FORMAT_VERSION + 1)])
def version(request, tmp_path):
    with closing(sqlite3.connect(tmp_path / "log.sqlite")) as db:
        db.executescript((Path(__file__).parent / "logs" / f"{request.param}.sql").read_text())
    return request.param


@pytest.fixture
def stored_events(version, tmp_path):
    with closing(sqlite3.connect(tmp_path / "log.sqlite")) as db:
        return [json.loads(event) for (event,) in db.execute("SELECT event FROM records ORDER BY seq")]


def test_no_stored_field_is_lost(stored_events, tmp_path):
    with SqliteStore.for_reading(tmp_path) as store:
        assert [json.loads(msgspec.json.encode(record.event)) for record in store.records(after=0)] == stored_events


@pytest.mark.parametrize("how", [[], ["--verify"]], ids=["from its snapshot", "from its start"])
def test_it_folds_to_the_same_state(cli, version, how):
    state = json.loads(cli("replay", "--data-dir", ".", "-o", "json", *how).stdout)
    stages, requested, holds = STATES[version]
    assert {pod["name"]: pod["state"] for pod in state["pods"]} == stages
    assert [node["requested"] for node in state["nodes"]] == requested
    assert [(hold["workload"], hold["expectedStart"]) for hold in state["holds"]] == holds


def test_it_can_be_run_again(cli, version):
    Path("c.yaml").write_text("{}")
    comparison = json.loads(cli("replay", "--data-dir", ".", "--config", "c.yaml", "-o", "json").stdout)
    recorded, rerun = (comparison[run]["total"] for run in ("recorded", "rerun"))
    assert recorded["started"] > 0
    assert all(rerun[field] == recorded[field] for field in ("started", "longestWait", "evictedPods", "waiting"))


def test_a_controller_carries_on_from_it_in_the_current_format(cli, version, tmp_path):
    policy = default_policy()
    with SqliteStore.for_writing(tmp_path, LogConfig()) as store:
        resumed = Replay(store, lambda _: policy).run()
        state, started = advance(resumed, Started(policy.record), resumed.time + 1, policy)
        decisions = [record for _, record in Planner(policy).plan(state, state.time)]
        store.append([started, *decisions])
    with closing(sqlite3.connect(tmp_path / "log.sqlite")) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (FORMAT_VERSION,)
    verification = json.loads(cli("replay", "--data-dir", ".", "-o", "json", "--verify").stdout)
    assert (verification["seq"], verification["verification"]["mismatches"]) == (
        resumed.seq + 1 + len(decisions),
        [],
    )


def reword_last_wait(planner_version=None):
    """Give the log's last Wait a message that this planner would not write. Return the number of its record."""
    with closing(sqlite3.connect("log.sqlite")) as db, db:
        (seq,) = db.execute("SELECT max(seq) FROM records WHERE event ->> 'type' = 'Wait'").fetchone()
        db.execute("UPDATE records SET event = json_set(event, '$.message', 'in other words') WHERE seq = ?", [seq])
        if planner_version:
            marked = "json_set(event, '$.policy.plannerVersion', ?)"
            db.execute(f"UPDATE records SET event = {marked} WHERE event ->> 'type' = 'Started'", [planner_version])
    return seq


def verified(cli):
    result = cli("replay", "--data-dir", ".", "--verify", "-o", "json")
    return result.exit_code, json.loads(result.stdout)["verification"]


def test_it_verifies_without_a_fault(cli, version):
    status, found = verified(cli)
    assert (status, found["mismatches"], found["unsound_indexes"]) == (0, [], [])


@pytest.mark.parametrize("version", ["v1", "v5"], indirect=True)
class TestADecisionThatDiffers:
    @pytest.mark.parametrize("made_by", [0, PLANNER_VERSION + 1], ids=["older", "newer"])
    def test_is_no_fault_if_another_version_made_it(self, cli, version, made_by):
        seq = reword_last_wait(made_by)
        status, found = verified(cli)
        assert (status, found["mismatches"], found["planner_version"]) == (0, [], PLANNER_VERSION)
        assert {each["record"]["seq"]: each["planner_version"] for each in found["version_differences"]}[seq] == made_by

        result = cli("replay", "--data-dir", ".", "--verify")
        assert result.exit_code == 0
        assert "was decided otherwise by another version." in result.stdout
        assert f"(planner version {made_by}; this is {PLANNER_VERSION}). That is expected" in result.stdout

    def test_is_a_fault_if_this_version_made_it(self, cli, version):
        seq = reword_last_wait(PLANNER_VERSION)
        status, found = verified(cli)
        assert (status, found["version_differences"]) == (1, [])
        assert seq in [each["record"]["seq"] for each in found["mismatches"]]

    def test_is_judged_by_the_version_in_force_at_its_record(self, cli, version, tmp_path):
        old = reword_last_wait()
        policy = default_policy()
        with SqliteStore.for_writing(tmp_path, LogConfig()) as store:
            resumed = Replay(store, lambda _: policy).run()
            state, started = advance(resumed, Started(policy.record), resumed.time + 1, policy)
            _, wrong = advance(state, Released("default/pod/none", "none", "made up"), state.time, policy)
            store.append([started, wrong])
        status, found = verified(cli)
        assert (status, [each["record"]["seq"] for each in found["mismatches"]]) == (1, [wrong.seq])
        assert old in [each["record"]["seq"] for each in found["version_differences"]]


def test_an_unsound_index_is_a_fault_whichever_version_wrote_the_log(cli, version, monkeypatch):
    monkeypatch.setattr(replay, "audit", lambda state, policy: ["loads"])
    status, found = verified(cli)
    assert (status, found["unsound_indexes"]) == (1, ["loads"])


def test_an_old_decision_does_not_differ_merely_because_it_lists_no_mentions(cli, version):
    for each in verified(cli)[1]["version_differences"]:
        assert {**each["record"]["event"], "mentions": []} != {**(each["replanned"] or {}), "mentions": []}
