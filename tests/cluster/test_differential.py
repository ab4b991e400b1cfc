"""Moorage against the real kube-scheduler, node by node."""

import random

import msgspec

from moorage.core.events import Observed
from tests.support.cases import Cases, namespaces
from tests.support.kube import collection, pod_path
from tests.support.reference import World
from tests.support.scene import Scene
from tests.support.storage_cases import storage_case
from tests.support.verdicts import verdicts_of_kube_scheduler, verdicts_of_moorage

CASES = 300
PROBES_PER_CASE = 3

SANDBOX = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "sandbox"},
    "handler": "sandbox",
    "overhead": {"podFixed": {"cpu": "500m"}},
}


class Case:
    def __init__(self, seed):
        rng = random.Random(seed)
        cases = Cases(rng, prefix=f"c{seed}")
        self.nodes = [cases.node(index).build() for index in range(rng.randint(3, 5))]
        self.residents = [
            cases.pod(f"r{index}").on(rng.choice(self.nodes)["metadata"]["name"]).build()
            for index in range(rng.randint(1, 6))
        ]
        self.fates = [
            rng.choice(["terminating", "Succeeded", "resizing", "infeasible", *["running"] * 8]) for _ in self.residents
        ]
        probes = [cases.pod(f"probe{index}", "red" if index == 0 else None) for index in range(PROBES_PER_CASE)]
        self.storage = []
        if cases.chance(0.25):
            probes[0] = probes[0].claim(cases.prefix)
            self.storage = bound_volume(cases.prefix, cases.node_selector(), completed=cases.chance(0.8))
        if seed % 2:
            objects, probe = storage_case(rng, cases.prefix, self.nodes)
            self.storage, probes = [*self.storage, *objects], [*probes, probe]
        self.probes = [probe.build() for probe in probes]


def bound_volume(name, selector, completed):
    common = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    # The API server refuses matchFields and malformed terms here, and kube-scheduler would not read them.
    terms = [
        term for term in selector["nodeSelectorTerms"] if "matchFields" not in term and "old" not in str(term)
    ] or [{}]
    volume = {
        "capacity": {"storage": "1Gi"},
        "nfs": {"server": "nfs", "path": "/"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": terms}},
    }
    metadata = {
        "name": name,
        "namespace": "red",
        "annotations": {"pv.kubernetes.io/bind-completed": "yes"} if completed else {},
    }
    claim = {"volumeName": name, "resources": {"requests": {"storage": "1Gi"}}}
    return [
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": common | volume},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": common | claim},
    ]


async def set_statuses(kube, case):
    for pod, fate in zip(case.residents, case.fates, strict=True):
        await play_kubelet(kube, pod, fate)
    for volume in (each for each in case.storage if "status" in each):
        path = f"{collection('v1', volume['kind'])}/{volume['metadata']['name']}/status"
        await kube.patch(path, {"status": volume["status"]})


async def play_kubelet(kube, pod, fate):
    path = pod_path(pod["metadata"]["name"], pod["metadata"]["namespace"])
    resized = {"name": "main", "image": "pause", "imageID": "", "ready": True, "restartCount": 0}
    if fate == "terminating":
        await kube.request("DELETE", path, gracePeriodSeconds="3600")
    elif fate == "Succeeded":
        await kube.patch(f"{path}/status", {"status": {"phase": fate}})
    elif fate == "resizing":
        resized |= {"resources": {"requests": {"cpu": "1500m"}}, "allocatedResources": {"memory": "3Gi"}}
        await kube.patch(f"{path}/status", {"status": {"containerStatuses": [resized]}})
    elif fate == "infeasible":
        resized |= {"resources": {"requests": {"cpu": "10m"}}}
        pending = {"type": "PodResizePending", "status": "True", "reason": "Infeasible"}
        await kube.patch(f"{path}/status", {"status": {"containerStatuses": [resized], "conditions": [pending]}})


async def test_every_verdict_agrees_with_kube_scheduler(plane, kube):
    cases = [Case(seed) for seed in range(CASES)]
    await kube.create(namespaces(), SANDBOX)
    await kube.create([[case.nodes, case.residents, case.storage, case.probes] for case in cases], at_once=32)
    for case in cases:
        await set_statuses(kube, case)
    names = [probe["metadata"]["name"] for case in cases for probe in case.probes]

    expected = await verdicts_of_kube_scheduler(plane, kube, names)

    live = Scene()
    for decoder in live.policy.decoders():
        kind = decoder.kind
        built_in = kind.api_version in ("v1", "storage.k8s.io/v1") and not kind.only
        for item in (await kube.request("GET", collection(kind.api_version, kind.name)))["items"] if built_in else ():
            live.record(Observed(decoder.decode(msgspec.json.encode(item)).object))
    found, reasons = verdicts_of_moorage(live)
    assert found == expected

    # The simulator is given the manifests as written, and must apply the API server's defaults itself.
    for case in cases:
        simulated = Scene(namespaces(), case.nodes, case.residents, case.storage, case.probes)
        for pod, fate in zip(case.residents, case.fates, strict=True):
            if fate != "running":
                simulated.record(Observed(live.pod(f"{pod['metadata']['namespace']}/{pod['metadata']['name']}")))
        world = World.of(simulated.state)
        for name, nodes in verdicts_of_moorage(simulated)[0].items():
            assert nodes == expected[name], name
        for pod in simulated.state.pods.values():
            if not pod.node and not pod.volume_claims:
                assert {node for node in world.nodes if world.admits(pod, node)} == expected[pod.name], pod.name

    # Agreement would mean little if the cases left a rule idle, or nearly always came out one way.
    print(f"{len(names)} pods, {sum(map(bool, expected.values()))} schedulable", *reasons.most_common(), sep="\n")
    assert 0.3 < sum(map(bool, expected.values())) / len(names) < 0.8
    rules = [
        "unschedulable",
        "taint",
        "Pod's node affinity",
        "PersistentVolume",
        "ports",
        "CPU",
        "memory",
        "GPUs",
        ": pods",
    ]
    rules += [
        "hugepages",
        "available persistent volumes",
        "free storage",
        "being provisioned",
        "max volume count",
        "ReadWriteOncePod",
        "missing required label",
        "pod affinity",
        "match pod anti-affinity",
        "existing pods anti-affinity",
    ]
    for rule in rules:
        assert sum(count for reason, count in reasons.items() if rule in reason) >= 10, rule
    assert reasons["node(s) didn't match pod topology spread constraints"] >= 10
