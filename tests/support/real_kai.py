"""Runs the real KAI Scheduler on a real API server.

KAI names the folder with the programs kai-scheduler, kai-binder and kai-podgrouper, and KAI_SOURCE a checkout of
kai-scheduler/KAI-Scheduler, for its CRDs. The programs listen only on loopback, and know only the given API server.
"""

import os
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import pytest
import yaml

from tests.support.control_plane import free_port, running
from tests.support.kube import KubeError, administering, collection, eventually

SCHEDULER_NAME = "kai-scheduler"
needs_kai = pytest.mark.skipif(
    not (os.environ.get("KAI") and os.environ.get("KAI_SOURCE")),
    reason="KAI names no folder of KAI's programs, nor KAI_SOURCE its source",
)
_CRDS = (
    "kai.scheduler_topologies",
    *(f"scheduling.run.ai_{each}" for each in ("bindrequests", "podgroups", "queues")),
)
_NO_LISTENERS = ("--metrics-bind-address=0", "--health-probe-bind-address=0", "--zap-log-level=error")
_UNLIMITED = ("--qps=100000", "--burst=100000")
# For each log, how much of it has been read, and the cycles in that.
_counted = {}


@asynccontextmanager
async def kai_running(plane, *, period="1s", unlimited=False, grouper=False, options=(), binder_options=()):
    """Install KAI's CRDs, and give the processes of its scheduler and binder, and with `grouper` of that too.

    The scheduler rests for `period` between cycles, and `options` are further flags for it. With `unlimited`, no
    client has a rate limit. Without the grouper, each pod must name its PodGroup in the annotation `pod-group-name`.
    """
    async with administering(plane) as kube:
        await install_kai(kube)
    with ExitStack() as stack:
        programs = [
            scheduler_running(plane, *options, period=period, unlimited=unlimited),
            binder_running(plane, *binder_options, unlimited=unlimited),
            *([grouper_running(plane, unlimited=unlimited)] if grouper else []),
        ]
        yield [stack.enter_context(each) for each in programs]


async def install_kai(kube):
    """Create the CRDs that are not there yet, and wait until all are served."""

    async def is_served(spec):
        version = next(each["name"] for each in spec["versions"] if each["storage"])
        async with kube.session.get(collection(f"{spec['group']}/{version}", spec["names"]["kind"])) as response:
            return response.ok

    folder = Path(os.environ["KAI_SOURCE"]) / "deployments/kai-scheduler/crds"
    for name in _CRDS:
        crd = yaml.safe_load((folder / f"{name}.yaml").read_text())
        try:
            await kube.create(crd)
        except KubeError as error:
            if "already exists" not in str(error):
                raise
        await eventually(partial(is_served, crd["spec"]))


def scheduler_running(plane, *options, period="1s", unlimited=False, kubeconfig=None):
    listeners = (f"--listen-address=127.0.0.1:{free_port()}", f"--plugin-server-port={free_port()}")
    flags = (*listeners, f"--schedule-period={period}", "--v=1", *options)
    return _running(plane, "kai-scheduler", unlimited, *flags, kubeconfig=kubeconfig)


def binder_running(plane, *options, unlimited=False):
    """The scheduler only writes BindRequests. It is the binder that binds."""
    return _running(plane, "kai-binder", unlimited, *_NO_LISTENERS, *options)


def grouper_running(plane, *options, unlimited=False):
    return _running(plane, "kai-podgrouper", unlimited, *_NO_LISTENERS, "--generic-karta-fallback=false", *options)


def cycles(plane):
    """Return how many cycles the scheduler has finished."""
    path = plane.directory / "kai-scheduler.log"
    read, count = _counted.get(path, (0, 0))
    with path.open("rb") as log:
        log.seek(read)
        lines, newline, _ = log.read().rpartition(b"\n")
    _counted[path] = read + len(lines + newline), count + lines.count(b"End scheduling")
    return _counted[path][1]


def _running(plane, name, unlimited, *options, kubeconfig=None):
    command = [str(Path(os.environ["KAI"]) / name), *(_UNLIMITED if unlimited else ()), *options]
    return running(
        command, plane.directory / f"{name}.log", env={"KUBECONFIG": str(kubeconfig or plane.admin_kubeconfig)}
    )
