import json
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from moorage.adapters.stores.sqlite import SqliteStore

LOGS = sorted((Path(__file__).parent / "logs").glob("*.sql"))


@pytest.fixture(params=LOGS, ids=lambda path: path.stem)
def stored_events(request, tmp_path):
    with closing(sqlite3.connect(tmp_path / "log.sqlite")) as db:
        db.executescript(request.param.read_text())
        return [json.loads(event) for (event,) in db.execute("SELECT event FROM records ORDER BY seq")]


def test_no_stored_field_is_lost(stored_events, tmp_path):
    with SqliteStore.for_reading(tmp_path) as store:
        assert [json.loads(msgspec.json.encode(record.event)) for record in store.records(after=0)] == stored_events


@pytest.mark.usefixtures("stored_events")
@pytest.mark.parametrize("how", [[], ["--verify"]], ids=["from its snapshot", "from its start"])
def test_it_folds_to_the_same_state(cli, how):
    state = json.loads(cli("replay", "--data-dir", ".", "-o", "json", *how).stdout)
    stages = {pod["name"]: pod["state"] for pod in state["pods"]}
    assert stages == {"big": "Waiting", "rich": "Succeeded", "w-0": "Decided", "w-1": "Decided"}
    assert [node["requested"] for node in state["nodes"]] == [{}, {"cpu": "4"}]
