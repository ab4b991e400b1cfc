import asyncio
import os
import signal
import socket
import subprocess
from datetime import datetime

import aiohttp
import pytest

from moorage.adapters.cli.demo.driver import HOUR, DemoCluster
from moorage.adapters.cli.demo.workloads import STREAMS
from moorage.core.insight.history.usage import UsageMeter
from moorage.core.insight.questions import PREFIX
from moorage.core.state.cluster import ClusterState
from tests.support.kube import eventually
from tests.support.process import PROGRAM, moorage
from tests.support.scene import default_policy


async def test_it_serves_an_hour_of_every_dialect_goes_on_and_cleans_up(tmp_path):
    process = await asyncio.create_subprocess_exec(
        *(PROGRAM, "demo", "--listen", "127.0.0.1:0"),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    )
    try:
        url = (await asyncio.wait_for(process.stdout.readline(), 120)).decode().split()[-1]
        async with aiohttp.ClientSession(url, raise_for_status=True) as session:

            async def get(resource):
                async with session.get(f"{PREFIX}/{resource}") as response:
                    return await response.json()

            async def moves_on():
                return (await get("overview"))["asOf"]["seq"] > first["asOf"]["seq"]

            assert (await session.get("/")).content_type == "text/html"
            first, workloads = await get("overview"), (await get("workloads"))["items"]
            await eventually(moves_on, seconds=60)
        assert list(tmp_path.iterdir())
    finally:
        process.send_signal(signal.SIGTERM)
        _, complaints = await asyncio.wait_for(process.communicate(), 30)
    assert (process.returncode, b"Traceback" in complaints, list(tmp_path.iterdir())) == (0, False, [])
    assert (datetime.fromisoformat(first["now"]) - datetime.fromisoformat(first["oldest"])).total_seconds() >= HOUR
    assert first["used"]["nvidia.com/gpu"] / first["capacity"]["nvidia.com/gpu"] > 0.8
    trees = {each["queue"].partition("/")[0] for each in workloads if each["state"] == "Running"}
    assert trees >= {"pretraining", "hpc", "kueue", "volcano", "kai", "yunikorn"}
    assert {each["reason"] for each in workloads} >= {"OverLimit", "Unschedulable", "WaitingForGang", "InvalidQueue"}


def test_nothing_is_kept_of_work_that_has_been_deleted():
    cluster = DemoCluster(0.0, UsageMeter(ClusterState(), 0.0, default_policy().devices))
    for stream in STREAMS:
        cluster.open(stream, 0.0, until=0.0)
    cluster.leap(0.0)
    assert cluster.runs
    for hour in range(1, 16):
        cluster.leap(hour * HOUR)
    held = {name: value for owner in (cluster, cluster.jobs) for name, value in vars(owner).items()}
    assert [name for name, value in held.items() if isinstance(value, dict | set) and value] == []
    assert [*cluster.state.members, *cluster.state.jobs] == []


@pytest.mark.parametrize("address", [":0", "0.0.0.0:0"])
def test_it_listens_on_loopback_alone(cli, address):
    result = cli("demo", "--listen", address)
    assert (result.exit_code, "must be loopback" in result.stderr) == (2, True)


def test_a_port_that_is_taken_is_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = moorage("demo", "--listen", f"127.0.0.1:{taken.getsockname()[1]}")
    assert (result.returncode, result.stderr.startswith("Error: cannot listen on")) == (1, True)
