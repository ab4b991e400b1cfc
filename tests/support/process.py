"""The `moorage` program, run as a user runs it."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp

from tests.support.kube import eventually

PROGRAM = Path(sys.executable).with_name("moorage")


def moorage(*arguments, program=PROGRAM, env=None, **options):
    command = [program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=120, **options)


@asynccontextmanager
async def moorage_running(kubeconfig, data_dir, arguments, env=None, program=PROGRAM, **options):
    command = [
        program,
        "run",
        "--kubeconfig",
        kubeconfig,
        "--data-dir",
        data_dir,
        "--listen",
        "127.0.0.1:0",
        "--log-level",
        "debug",
        *arguments,
    ]
    process = await asyncio.create_subprocess_exec(
        *map(str, command), stderr=subprocess.PIPE, env=os.environ | (env or {}), limit=2**22, **options
    )
    running = Running(process, data_dir)
    try:
        yield running
    finally:
        await running.kill()
        print(*running.lines, sep="")
    assert not [line for line in running.lines if not line.startswith("{")], "every line of the log must be JSON"


class Running:
    def __init__(self, process, data_dir):
        self.process = process
        self.data_dir = data_dir
        self.lines = []
        self._reading = asyncio.create_task(self._read())

    async def _read(self):
        async for line in self.process.stderr:
            self.lines.append(line.decode())

    def logged(self, message, **fields):
        entries = (json.loads(line) for line in self.lines if line.startswith("{"))
        return [entry for entry in entries if entry.items() >= {"message": message, **fields}.items()]

    async def says(self, message, **fields):
        async def found():
            assert self.process.returncode is None, self.lines
            return self.logged(message, **fields)

        return (await eventually(found))[-1]

    async def get(self, path):
        port = (await self.says("listening"))["port"]
        async with aiohttp.request("GET", f"http://127.0.0.1:{port}{path}") as response:
            return response.status, await response.text()

    async def status(self, path):
        return (await self.get(path))[0]

    async def ready(self, ready=True):
        async def answers():
            return await self.status("/readyz") == (200 if ready else 503)

        await eventually(answers, seconds=60)

    async def stop(self):
        self.process.send_signal(signal.SIGTERM)
        await asyncio.wait_for(self._reading, 30)
        assert await self.process.wait() == 0

    async def kill(self):
        if self.process.returncode is None:
            self.process.kill()
        await self._reading
        await self.process.wait()

    def replayed(self, *arguments, **options):
        """Return the state that the log holds, having verified its decisions."""
        result = moorage("replay", "--data-dir", self.data_dir, "--verify", "-o", "json", *arguments, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return json.loads(result.stdout)
