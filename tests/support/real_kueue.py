"""Asks a real Kueue what it does in the cases of `kueue_cases`, on a real API server.

`KUEUE=BINARY KUEUE_CRDS=FOLDER python -m tests.support.real_kueue FIRST LAST` prints the lines of
tests/integrations/kueue_answers.txt for these seeds. Kueue listens only on loopback.
"""

import asyncio
import os
import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from tests.support.control_plane import ControlPlane, free_port, running
from tests.support.kube import administering, collection, eventually
from tests.support.kueue import VERSION, flavor, queue, thing
from tests.support.kueue_cases import BY_USAGE, ENDINGS, FLAVORS, JOBS, Arrival, case_of, outcome, shares_fairly
from tests.support.programs import find_programs

WORKLOADS = collection(VERSION, "Workload", "default")
# Kueue waits a second before it tries a cohort's jobs again.
QUIET_SECONDS = 2.0


async def answers(seeds, directory):
    """Return each seed's outcomes. All run side by side, so they must agree on fair sharing."""
    (fair,) = set(map(shares_fairly, seeds))
    cases = [case_of(seed) for seed in seeds]
    found, before = {seed: [] for seed in seeds}, {}
    with ControlPlane(find_programs(), directory) as plane:
        async with administering(plane) as kube, _kueue(plane, kube, [case.objects for case in cases], fair):
            await eventually(lambda: are_active(kube, "ClusterQueue"), 180, 1)
            await eventually(lambda: are_active(kube, "LocalQueue"), 180, 1)
            await _settled(kube)
            for step in range(JOBS + ENDINGS):
                going = [case for case in cases if step < case.steps]
                if step < JOBS:
                    await kube.create([_workload(case.arrivals[step]) for case in going], at_once=8)
                else:
                    await _delete(kube, [name for case in going for name in sorted(_of(case, before))[:1]])
                after = await _finish_step(kube, [case.arrivals[step].name for case in going if case.preempts])
                for case in going:
                    found[case.seed].append(outcome(_of(case, before), _of(case, after)))
                before = after
    return found


def _of(case, flavors):
    return {each.name: flavors[each.name] for each in case.arrivals if each.name in flavors}


async def _finish_step(kube, impatient):
    """Delete the evicted until there are none, and then the `impatient` that wait. Return the flavors of the rest."""
    while True:
        statuses = await _settled(kube)
        if not (evicted := [name for name, status in statuses.items() if _is(status, "Evicted")]):
            break
        await _delete(kube, evicted)
    admitted = {name: status["admission"] for name, status in statuses.items() if "admission" in status}
    await _delete(kube, [name for name in impatient if name not in admitted])
    return {name: each["podSetAssignments"][0]["flavors"]["cpu"] for name, each in admitted.items()}


def _is(status, condition):
    return any(each["type"] == condition and each["status"] == "True" for each in status.get("conditions", ()))


async def are_active(kube, kind):
    items = (await kube.request("GET", collection(VERSION, kind)))["items"]
    return all(_is(each.get("status", {}), "Active") for each in items)


async def _delete(kube, names):
    await asyncio.gather(*(kube.request("DELETE", f"{WORKLOADS}/{name}") for name in names))


async def _settled(kube):
    """Wait until Kueue has admitted a later job and no Workload changes any more. Return their statuses."""

    async def probe_is_admitted():
        return "admission" in (await kube.request("GET", f"{WORKLOADS}/probe")).get("status", {})

    async def statuses():
        items = (await kube.request("GET", WORKLOADS))["items"]
        return {each["metadata"]["name"]: each.get("status", {}) for each in items}

    await kube.create(_workload(Arrival("probe", "probe", 1, {"cpu": 1})))
    await eventually(probe_is_admitted, 180, 0.2)
    await _delete(kube, ["probe"])
    former = None
    while (present := await statuses()) != former:
        former = present
        await asyncio.sleep(QUIET_SECONDS)
    return present


def _workload(arrival):
    container = {"name": "main", "image": "work", "resources": {"requests": arrival.requests}}
    pod_set = {"name": "main", "count": 1, "template": {"spec": {"containers": [container]}}}
    spec = {"queueName": arrival.queue, "priority": arrival.priority, "podSets": [pod_set]}
    return thing(VERSION, "Workload", arrival.name, "default", spec=spec)


@asynccontextmanager
async def _kueue(plane, kube, objects, fair):
    """Start Kueue once the objects are there, since a Cohort does not show when it has been read."""
    port = free_port()
    await install_kueue(kube, port)
    await kube.create([flavor(name) for name in ("any", *FLAVORS)], queue("probe", 100), objects, at_once=8)
    strategies = {"preemptionStrategies": ["LessThanOrEqualToFinalShare", "LessThanInitialShare"]}
    with kueue_running(plane, port, admissionFairSharing=BY_USAGE, **({"fairSharing": strategies} if fair else {})):
        yield


async def install_kueue(kube, port):
    """Create what a Kueue whose webhooks are on this port needs in order to start."""

    async def is_served(kind):
        async with kube.session.get(collection(VERSION, kind)) as response:
            return response.ok

    await kube.create(list(_crds(port)))
    await kube.create(
        thing("v1", "Namespace", "kueue-system"), thing("v1", "Secret", "kueue-webhook-server-cert", "kueue-system")
    )
    for kind in ("Workload", "ResourceFlavor", "Cohort", "ClusterQueue", "LocalQueue"):
        await eventually(partial(is_served, kind))


def kueue_running(plane, port, **settings):
    """Give Kueue's process. The `settings` replace fields of its Configuration."""
    here = plane.directory
    for name in ("tls.crt", "tls.key"):
        (here / name).write_bytes((here / "server.pem").read_bytes())
    config = {
        "apiVersion": "config.kueue.x-k8s.io/v1beta2",
        "kind": "Configuration",
        "namespace": "kueue-system",
        "health": {"healthProbeBindAddress": "0"},
        "metrics": {"bindAddress": "0"},
        "webhook": {"host": "127.0.0.1", "port": port, "certDir": str(here)},
        "leaderElection": {"leaderElect": False},
        "clientConnection": {"qps": 10_000, "burst": 10_000},
        "featureGates": {"VisibilityOnDemand": False},
        **settings,
    }
    (here / "kueue.yaml").write_text(yaml.safe_dump(config))
    command = [os.environ["KUEUE"], f"--config={here / 'kueue.yaml'}", "--zap-log-level=error"]
    return running(command, here / "kueue.log", env={"KUBECONFIG": str(plane.admin_kubeconfig)})


def _crds(port):
    """Each has one version, so nothing is converted. But Kueue starts only once it has certified their webhook."""
    webhook = {"clientConfig": {"url": f"https://127.0.0.1:{port}/convert"}, "conversionReviewVersions": ["v1"]}
    for path in sorted(Path(os.environ["KUEUE_CRDS"]).glob("*.yaml")):
        crd = yaml.safe_load(path.read_text())
        crd["spec"]["versions"] = [each for each in crd["spec"]["versions"] if each["storage"]]
        crd["spec"]["conversion"] = {"strategy": "Webhook", "webhook": webhook}
        yield crd


if __name__ == "__main__":
    every = range(int(sys.argv[1]), int(sys.argv[2]) + 1)
    for alike in filter(None, ([seed for seed in every if shares_fairly(seed) == fair] for fair in (False, True))):
        with TemporaryDirectory() as folder:
            for seed, outcomes in asyncio.run(answers(alike, Path(folder))).items():
                print(f"{seed}: {','.join(outcomes)}", flush=True)
