"""Moorage against the real kube-scheduler on DRA claims, node by node."""

import asyncio
from collections import Counter, defaultdict

import msgspec
import pytest

from moorage.adapters.testing import ResourceClaimBuilder
from moorage.core.api import DRA_KINDS, NODE, POD
from moorage.core.events import Observed
from tests.support.device_cases import CLASSES, DeviceCase
from tests.support.dra import ALPHA_API, API, allocate, plane_with_dra
from tests.support.kube import administering, collection, pod_path
from tests.support.scene import Scene
from tests.support.verdicts import verdicts_of_kube_scheduler, verdicts_of_moorage

SEEDS = range(300)
REFUSALS = [
    "didn't have enough devices of class",
    "that match the request's selectors and capacity",
    "without an untolerated taint",
    "with the attribute",
    *(f'enough free devices of class "{name}.' for name in ("gpu", "fast", "part", "shared", "nic")),
    "meet all the requests and constraints together",
    "couldn't reach the devices of a claim that is already allocated",
    "from their device plugin",
    "which does not exist",
    "a selector of its claim fails",
]


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with plane_with_dra(tmp_path_factory.mktemp("plane")) as plane:
        yield plane


async def generate_claims(kube, pod, templates):
    """Make a pod's claims from their templates, as the claim controller does."""
    name, statuses = pod["metadata"]["name"], []
    owner = {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": pod["metadata"]["uid"], "controller": True}
    for entry in pod["spec"].get("resourceClaims", ()):
        if template := entry.get("resourceClaimTemplateName"):
            fields = {"metadata": {"ownerReferences": [owner]}, "spec": templates[template]["spec"]["spec"]}
            await kube.create(ResourceClaimBuilder(f"{template}-generated").merge(fields))
            statuses.append({"name": entry["name"], "resourceClaimName": f"{template}-generated"})
    if statuses:
        await kube.patch(f"{pod_path(name)}/status", {"status": {"resourceClaimStatuses": statuses}})


async def create(kube, cases):
    turns = asyncio.Semaphore(8)

    async def create_one(case):
        async with turns:
            created = await kube.create(case.objects, case.probes)
            pods, templates = (
                {each["metadata"]["name"]: each for each in created if each["kind"] == kind}
                for kind in ("Pod", "ResourceClaimTemplate")
            )
            for pod in pods.values():
                await generate_claims(kube, pod, templates)
            for claim, results, reach, pod in case.allocations:
                await allocate(kube, claim, results, reach, [pods[pod]] if pod else [])

    await kube.patch(
        "/api/v1/namespaces/default", {"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}}
    )
    await kube.create(CLASSES)
    await asyncio.gather(*map(create_one, cases))


async def stored_objects(kube):
    """Return the objects as Moorage reads them from the API server, by case, with the classes under "classes"."""
    by_case, policy = defaultdict(list), Scene().policy
    for kind in (NODE, *DRA_KINDS, POD):
        version = ALPHA_API if kind.name == "DeviceTaintRule" else API if kind in DRA_KINDS else "v1"
        for item in (await kube.request("GET", collection(version, kind.name)))["items"]:
            found = policy.decoder(kind).decode(msgspec.json.encode(item)).object
            by_case["classes" if kind.name == "DeviceClass" else found.name.partition("-")[0]].append(found)
    return by_case


async def test_every_verdict_on_claims_agrees_with_kube_scheduler(plane):
    cases = [DeviceCase(seed) for seed in SEEDS]
    names = [probe.build()["metadata"]["name"] for case in cases for probe in case.probes]
    async with administering(plane) as kube:
        await create(kube, cases)
        stored = await stored_objects(kube)
        expected = await verdicts_of_kube_scheduler(plane, kube, names, ("Unschedulable", "SchedulerError"))

    found, reasons = {}, Counter()
    for case in cases:
        scene = Scene()
        for each in (*stored["classes"], *stored[case.name]):
            scene.record(Observed(each))
        verdicts, refusals = verdicts_of_moorage(scene)
        found |= verdicts
        reasons += refusals
    assert {name: (found[name], nodes) for name, nodes in expected.items() if found[name] != nodes} == {}

    # Agreement would mean little if the cases left a rule idle, or nearly always came out one way.
    print(f"{len(names)} pods, {sum(map(bool, expected.values()))} schedulable", *reasons.most_common(), sep="\n")
    assert 0.3 < sum(map(bool, expected.values())) / len(names) < 0.8
    for refusal in REFUSALS:
        assert sum(count for reason, count in reasons.items() if refusal in reason) >= 5, refusal
