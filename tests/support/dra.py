"""A control plane with all of Dynamic Resource Allocation (DRA) switched on, and ways to read and write its claims."""

import asyncio
from contextlib import contextmanager
from pathlib import Path

import yaml

from tests.support.control_plane import DRA_GATES, ControlPlane
from tests.support.kube import administering, collection
from tests.support.programs import find_programs, skipping_if_missing

API, ALPHA_API = "resource.k8s.io/v1", "resource.k8s.io/v1alpha3"
CLAIMS = collection(API, "ResourceClaim", "default")
CLAIM_CONTROLLER = "resourceclaim-controller"
FINALIZER = "resource.kubernetes.io/delete-protection"
RBAC = Path(__file__).parents[2] / "deploy" / "rbac.yaml"


@contextmanager
def plane_with_dra(directory):
    """Moorage's service account has the rights of deploy/rbac.yaml in it, and no others."""
    with skipping_if_missing():
        programs = find_programs()

    async def grant(plane, rbac):
        async with administering(plane) as kube:
            await kube.create(rbac)

    with ControlPlane(programs, directory, [f"--runtime-config={ALPHA_API}=true"], DRA_GATES) as plane:
        asyncio.run(grant(plane, list(yaml.safe_load_all(RBAC.read_text()))))
        yield plane


def on_node(name):
    return {"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]}]}


def consumer(pod):
    """Return the entry of a claim's `status.reservedFor` for a pod."""
    return {"resource": "pods", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]}


def devices_of(claim):
    """List a claim's devices as `pool/device`."""
    results = claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", ())
    return [f"{each['pool']}/{each['device']}" for each in results]


async def claims_by_name(kube):
    return {each["metadata"]["name"]: each for each in (await kube.request("GET", CLAIMS))["items"]}


async def allocate(kube, claim, results, node_selector=None, pods=()):
    """Write an allocation, as another scheduler would."""
    allocation = {"devices": {"results": results}, "nodeSelector": node_selector}
    status = {"allocation": allocation, "reservedFor": [consumer(pod) for pod in pods]}
    await kube.patch(f"{CLAIMS}/{claim}/status", {"status": status})
