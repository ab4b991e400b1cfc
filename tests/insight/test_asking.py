"""The API over HTTP and the commands, with the answering process behind them."""

import asyncio
import csv
import io
import json

import aiohttp
import psutil
import pytest
import yaml

from moorage.adapters.query_worker import client as worker_client
from moorage.adapters.testing import NodeBuilder, PodBuilder, QueueBuilder
from moorage.core.insight.questions import PREFIX, AskOverview, RefusedError
from moorage.core.visibility import EVERYTHING, Visibility
from tests.support.process import moorage

HOSTILE = "=cmd|'/c calc'!A1\x1b[2J\u202e"


@pytest.fixture
def log(cluster):
    def pod(name, at):
        return PodBuilder(name).queue("q").requests(gpus=4).time_limit("10m").arrives(at)

    node = NodeBuilder("n").allocatable(gpus=8).label("nvidia.com/gpu.product", HOSTILE)
    odd = PodBuilder("odd").scheduler(HOSTILE)
    return cluster(node, QueueBuilder("q").limit(gpus=4), pod("a", 0), pod("b", 10), pod("late", 200), odd)


async def next_message(response):
    lines = (await response.content.readuntil(b"\n\n")).decode().splitlines()
    fields = dict(line.split(": ", 1) for line in lines if ": " in line)
    return (fields["id"], json.loads(fields["data"])["items"]) if fields else await next_message(response)


async def test_the_commands(log, tmp_path):
    (path := tmp_path / "queue.yaml").write_text(yaml.safe_dump(QueueBuilder("q").limit(gpus=8).build()))
    async with log.served() as url:

        async def run(*arguments, fails=False):
            result = await asyncio.to_thread(moorage, *arguments, "--server", url)
            assert bool(result.returncode) == fails, result.stderr
            assert not any(each in result.stdout + result.stderr for each in ("\x1b", "\u202e", "Traceback"))
            return result.stderr if fails else result.stdout

        told = await run("explain", "pod/b")
        assert "4 nvidia.com/gpu: it needs 4, and queue q has 0 left of 4" in told
        assert "1970-01-01T00:10:00Z (in 8m20s)" in told
        assert "raise the limit of queue q to 8 nvidia.com/gpu" in told
        assert r"A1\x1b[2J\u202e" in await run("explain", "pod", "odd")
        assert (
            json.loads(await run("explain", "pod/a", "--at", "1970-01-01T00:00:05Z", "-o", "json"))["state"]
            == "Running"
        )
        assert "did you mean pod/odd?" in await run("explain", "pod/od", fails=True)
        assert (await run("what-if", "-f", path)).split()[-5:] == ["default/b", "q", "1", "now", "n"]
        assert "OverLimit" in await run("history", "pod/b")
        assert " ".join((await run("queues")).split()[-11:]) == "q 1 1 nvidia.com/gpu 4 - 4 4 4 every namespace"
        (node,) = csv.DictReader(io.StringIO(await run("nodes", "-o", "csv")))
        assert (node["gpuModel"][:5], node["nvidia.com/gpu used"]) == ("'=cmd", "4")
        (queue,) = csv.DictReader(io.StringIO(await run("usage", "-o", "csv")))
        assert (queue["queue"], float(queue["gpuHours"])) == ("q", pytest.approx(4 * 100 / 3600, abs=0.001))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["explain", "train", "--server", "http://127.0.0.1:1"], "KIND/NAME"),
        (["queues", "--at", "yesterday"], "neither a duration ago"),
        (["usage", "--since", "2026-03-01T09:30"], "no time zone"),
        (["what-if"], "give -f"),
        (["dashboard", "--listen", "0.0.0.0:0"], "loopback"),
    ],
)
def test_a_command_that_makes_no_sense(arguments, words):
    result = moorage(*arguments)
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr


async def test_requests_that_are_refused_and_a_stream_that_resumes(log):
    async with log.served() as url, aiohttp.ClientSession(f"{url}{PREFIX}/") as session:
        for method, path, options, status, words in [
            ("GET", "nodes?limit=0", {}, 400, "limit"),
            ("GET", "nodes?colour=red", {}, 400, "colour: unknown key"),
            ("GET", "nodes?at=2026-01-01T00:00:00", {}, 400, "timezone"),
            ("GET", "explanation?kind=pod&name=a", {}, 400, "namespace"),
            ("GET", "overview?at=0001-01-01T00:00:00%2B23:00", {}, 400, "cannot be read"),
            ("GET", "events?watch=true", {"headers": {"Last-Event-ID": "1" * 600}}, 400, "after"),
            ("POST", "whatif", {"json": {"manifests": [{"a": 10**30}]}}, 400, "cannot be read"),
            ("DELETE", "nodes", {}, 404, "this API has GET"),
            ("GET", "nodes", {"headers": {"Host": "evil.example"}}, 403, "Host"),
            ("POST", "whatif", {"data": "{}"}, 415, "application/json"),
            ("POST", "whatif", {"json": {"manifests": [{"kind": 1}]}}, 422, "kind: required"),
            ("POST", "whatif", {"json": {"drain": ["n" * 500] * 7000}}, 413, "3 MiB"),
            ("GET", "events?watch=true&after=1-77", {}, 410, "goes back to"),
        ]:
            async with session.request(method, path, **options) as response:
                assert (response.status, words in (await response.json())["message"]) == (status, True), path

        async with session.get("events?watch=true") as response:
            cursor, items = await next_message(response)
            log.run(300)
            _, live = await next_message(response)
        async with session.get("events?watch=true", headers={"Last-Event-ID": cursor}) as response:
            _, resumed = await next_message(response)
    assert (items, resumed) == ([], live)
    assert [(each["type"], each["about"]["name"]) for each in live] == [("Waiting", "late")]


async def test_askers_take_turns_up_to_a_cap_and_a_dead_process_is_replaced(log, monkeypatch):
    async with worker_client.query_worker(log.address, lambda: log.now) as worker:
        order = []

        async def ask(visibility):
            await worker.ask(AskOverview(), visibility)
            order.append(visibility)

        tenant = Visibility(frozenset(["default"]))
        asks = [*(ask(EVERYTHING) for _ in range(worker_client.MOST_OF_ONE + 3)), ask(tenant)]
        refusals = [each for each in await asyncio.gather(*asks, return_exceptions=True) if each]
        assert ([each.status for each in refusals], order.index(tenant)) == ([429] * 3, 1)

        process = psutil.Process(worker._process.pid)
        assert process.nice() > psutil.Process().nice()
        process.suspend()
        asking = asyncio.create_task(ask(tenant))
        await asyncio.sleep(0.05)
        process.kill()
        with pytest.raises(RefusedError, match="has failed"):
            await asking
        monkeypatch.setattr(worker_client, "IDLE_SECONDS", 0.2)
        await ask(tenant)
        await asyncio.wait_for(worker._process.wait(), 30)
