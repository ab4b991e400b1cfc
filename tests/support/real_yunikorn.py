"""Runs the real YuniKorn on a `ControlPlane`. `YUNIKORN` names the folder that has `yunikorn-scheduler`."""

import os
import socket
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from moorage.adapters.testing import PodBuilder
from tests.support.control_plane import running
from tests.support.kube import KubeError, collection, eventually
from tests.support.kueue import thing
from tests.support.webhook import attempt, dry_run

NAMESPACE = "yunikorn"
_REST_PORT, _ADMISSION_PORT = 9080, 9089
_MUTATIONS = (
    "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/yunikorn-admission-controller-mutations"
)


def program(name):
    """Return the path of one of YuniKorn's programs, or None."""
    folder = os.environ.get("YUNIKORN")
    return path if folder and (path := Path(folder, name)).exists() else None


async def install_yunikorn(kube, *, unlimited=True, interval="50ms", data=None):
    """Create its namespace and `yunikorn-defaults`. The queues go in `data`, or in a `yunikorn-configs` of your own."""
    rate = {"kubernetes.qps": "100000", "kubernetes.burst": "100000"} if unlimited else {}
    rest = {"admissionController.webHook.schedulerServiceAddress": f"127.0.0.1:{_REST_PORT}"}
    settings = {"service.schedulingInterval": interval, "log.level": "WARN", **rate, **rest, **(data or {})}
    try:
        await kube.create(thing("v1", "Namespace", NAMESPACE))
    except KubeError as error:
        if "already exists" not in str(error):
            raise
    await kube.request(
        "DELETE", collection("v1", "ConfigMap", NAMESPACE), fieldSelector="metadata.name=yunikorn-defaults"
    )
    await kube.create(thing("v1", "ConfigMap", "yunikorn-defaults", NAMESPACE, data=settings))


@contextmanager
def scheduler_running(plane):
    """Give the scheduler's process, at once, and with its REST service off.

    That service would listen on every address, and has no switch. It gives up if its port is taken, and the
    scheduler goes on.
    """
    with socket.socket() as taken:
        taken.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        taken.bind(("127.0.0.1", _REST_PORT))
        with running([program("yunikorn-scheduler")], _log(plane), env=_environment(plane)) as process:
            yield process


@asynccontextmanager
async def yunikorn_running(plane, kube, **options):
    """Install YuniKorn with the options of `install_yunikorn`, and give its processes."""
    await install_yunikorn(kube, **options)
    with scheduler_running(plane) as scheduler:
        yield [scheduler]


def has_own_network():
    return not Path("/proc/self/net/route").read_text().splitlines()[1:]


@asynccontextmanager
async def admission_running(plane, kube):
    """Run the admission controller until the API server calls it. It listens on every address."""
    assert has_own_network(), "run this with `unshare --net`"
    service = {"type": "ExternalName", "externalName": "localhost"}
    await kube.create(
        thing("v1", "Secret", "admission-controller-secrets", NAMESPACE),
        thing("v1", "Service", "yunikorn-admission-controller-service", NAMESPACE, spec=service),
    )
    port = [{"op": "add", "path": "/webhooks/0/clientConfig/service/port", "value": _ADMISSION_PORT}]

    async def is_called():
        pod = await attempt(dry_run(kube, PodBuilder("probe").scheduler("default-scheduler").build()))
        return pod and pod["spec"]["schedulerName"] == "yunikorn"

    log = plane.directory / "yunikorn-admission.log"
    with running([program("yunikorn-admission")], log, env=_environment(plane)) as process:
        await eventually(lambda: attempt(kube.request("PATCH", _MUTATIONS, port, "application/json-patch+json")), 120)
        await eventually(is_called)
        yield process


def _log(plane):
    return plane.directory / "yunikorn-scheduler.log"


def _environment(plane):
    return {"KUBECONFIG": str(plane.admin_kubeconfig), "NAMESPACE": NAMESPACE}
