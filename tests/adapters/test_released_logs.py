import json
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from moorage.adapters.stores.sqlite import FORMAT_VERSION, SqliteStore
from moorage.core.api import Started
from moorage.core.config import LogConfig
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
