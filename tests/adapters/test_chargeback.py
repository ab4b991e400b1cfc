"""`moorage usage --by` and `moorage queues`, as they are typed."""

import asyncio
import csv
import io
import json

import pytest

from moorage.adapters.testing import NodeBuilder, PodBuilder, QueueBuilder
from tests.support.billing import DAY, GPU, HOUR, WORK, Work, gpu_hours, site, usage_record
from tests.support.insight import logged, reservation, time_at
from tests.support.process import moorage

FORMULA = '=HYPERLINK("x","y"),\n@z\x1b[2J'


def asking(url):
    async def run(*arguments, status=0):
        result = await asyncio.to_thread(moorage, *arguments, "--server", url)
        assert result.returncode == status, result.stderr
        assert not any(each in result.stdout + result.stderr for each in ("\x1b", "Traceback"))
        return result

    return run


def lines(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


async def test_a_bill_as_a_table_json_and_csv(tmp_path):
    work = [*WORK, Work("science", FORMULA, "genes", "T4", 1, 0, 3 * HOUR)]
    records = [usage_record(0, DAY, work), usage_record(DAY, 2 * DAY, work)]
    node = NodeBuilder("other").allocatable({"example.com/fpga": 2})
    fpga = PodBuilder("f", "web").queue("shop").requests({"example.com/fpga": 2}).runs_for(HOUR)
    with logged(tmp_path, site(), records, node, fpga, start=50 * HOUR) as log:
        async with log.run(60 * HOUR).served() as url:
            run = asking(url)
            table = await run("usage", "--by", "queue")
            sheet = await run("usage", "--by", "user,queue", "-o", "csv")
            widened = await run("usage", "--by", "model", "--since", time_at(30 * HOUR), "-o", "csv")
            report = json.loads((await run("usage", "--by", "pool", "-o", "json")).stdout)
            wrong = await run("usage", "--by", "queue,usr", status=1)
            plain = await run("usage")
    gap = "1970-01-03T00:00:00Z to 1970-01-03T02:00:00Z"
    assert lines(table)[3:10] == [
        "org 183.0 170.0 340.0",
        "science 183.0 170.0 340.0",
        "(science itself) 3.0 6.0 12.0",
        "bio 130.0 114.0 228.0",
        "physics 50.0 50.0 100.0",
        "shop 92.0 92.0 184.0",
        "(all) 275.0 262.0 524.0",
    ]
    assert "\n    bio " in table.stdout
    assert (gap in table.stdout, gap in sheet.stderr, "2h" in sheet.stderr) == (True, True, True)

    billed = [row for row in csv.DictReader(io.StringIO(sheet.stdout)) if row["subtotal"] == "false"]
    as_text = r"""'=HYPERLINK("x","y"), @z\x1b[2J"""
    expected = gpu_hours("user,queue", 0, 2 * DAY, [*WORK, work[-1]._replace(user=as_text)]) | {("", "shop"): 0}
    assert {(row["user"], row["queue"]): float(row["gpuHours"]) for row in billed} == pytest.approx(expected)
    assert sum(float(row["example.com/fpga hours"]) for row in billed) == 2
    assert "whole UTC days are kept, so this is 1970-01-02T00:00:00Z to" in widened.stderr
    assert "whole UTC days" not in sheet.stderr

    assert {(each["pool"],): each["gpuHours"] for each in report["items"]} == gpu_hours("pool", 0, 2 * DAY, work)
    assert "did you mean user?" in wrong.stderr
    assert ("MEDIAN WAIT" in plain.stdout, "The log lacks 50h" in plain.stdout) == (True, True), plain.stdout


async def test_queues_show_submitters_budgets_and_warnings_and_nodes_their_reservations(tmp_path):
    objects = [
        NodeBuilder("n").allocatable(cpu=8, gpus=8),
        QueueBuilder("lab").spec(namespaces=["genes", "stars"], budget={"period": "Month", "hours": {GPU: 1000}}),
        QueueBuilder("typo").limit({"nvidia.com/gpus": 4}),
        PodBuilder("p", "genes").queue("lab").requests(gpus=4).time_limit("2h"),
        reservation("works", DAY, 2 * DAY),
    ]
    with logged(tmp_path, objects) as log:
        async with log.run(HOUR).served() as url:
            run = asking(url)
            table, sheet, nodes = await run("queues"), await run("queues", "-o", "csv"), await run("nodes")
    assert lines(table)[3].endswith(" genes, stars")
    assert f"lab {GPU} 8.0 1,000.0 1970-02-01T00:00:00Z" in lines(table)
    assert f"typo no node offers {GPU}s (did you mean {GPU}?)" in lines(table)
    submitters = {row["queue"]: row["submitters"] for row in csv.DictReader(io.StringIO(sheet.stdout))}
    assert submitters == {"lab": "genes, stars", "typo": "every namespace"}
    assert "maintenance from 1970-01-02T00:00:00Z to 1970-01-03T00:00:00Z" in nodes.stdout
