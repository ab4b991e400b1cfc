"""Tenants on a real API server, who have the ClusterRole `edit` in the namespace `default` and nothing else."""

import copy
from contextlib import AsyncExitStack, asynccontextmanager

import yaml

from moorage.adapters.testing import PodBuilder
from tests.support.kube import administering, collection, eventually
from tests.support.webhook import attempt, dry_run, printed, put

VERSION = "moorage.dev/v1alpha1"
KINDS = ("Queue", "Pool", "Reservation", "UsageRecord")
_RBAC = "rbac.authorization.k8s.io"


def kubeconfig_as(plane, user, *groups):
    config = yaml.safe_load(plane.admin_kubeconfig.read_text())
    config["users"][0]["user"] |= {"as": user, "as-groups": list(groups)}
    path = plane.directory / f"as-{user.replace(':', '-')}.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


def trusted_controllers(plane, *controllers):
    """Run kube-controller-manager under its real name, which the webhooks trust."""
    trusted = copy.copy(plane)
    trusted.admin_kubeconfig = kubeconfig_as(plane, "system:kube-controller-manager", "system:masters")
    return trusted.controller_manager(*controllers)


async def install_crds(kube):
    for crd in printed("crds"):
        await put(kube, crd)
    for kind in KINDS:
        await eventually(lambda kind=kind: attempt(kube.request("GET", collection(VERSION, kind))))


async def delete_own_objects(kube):
    """Delete the objects of Moorage's kinds, with no controller there to take its finalizer off."""
    for path in (collection(VERSION, kind) for kind in KINDS):
        for each in (await attempt(kube.request("GET", path)) or {}).get("items", ()):
            await attempt(kube.patch(f"{path}/{each['metadata']['name']}", {"metadata": {"finalizers": None}}))
            await attempt(kube.request("DELETE", f"{path}/{each['metadata']['name']}"))


@asynccontextmanager
async def editing(plane, kube, *users):
    """Give a client for each user. `edit` is empty until the clusterrole-aggregation-controller has run."""
    binding = {
        "apiVersion": f"{_RBAC}/v1",
        "kind": "RoleBinding",
        "metadata": {"name": "tenants", "namespace": "default"},
        "roleRef": {"apiGroup": _RBAC, "kind": "ClusterRole", "name": "edit"},
        "subjects": [{"kind": "User", "name": user} for user in users],
    }
    async with AsyncExitStack() as stack:
        await kube.create(binding)
        stack.push_async_callback(
            kube.request, "DELETE", f"{collection(f'{_RBAC}/v1', 'RoleBinding', 'default')}/tenants"
        )
        clients = [await stack.enter_async_context(administering(plane)) for _ in users]
        for user, client in zip(users, clients, strict=True):
            client.session.headers["Impersonate-User"] = user
        await eventually(lambda: attempt(dry_run(clients[0], PodBuilder("probe").build())))
        yield clients


async def own_object(kube, kind, name):
    return await attempt(kube.request("GET", f"{collection(VERSION, kind)}/{name}"))


async def status_shows(kube, kind, name, holds):
    """Wait until the status of this object of Moorage's satisfies the predicate, and return the status."""
    seen = {}

    async def shown():
        seen["status"] = (await own_object(kube, kind, name)).get("status")
        return seen["status"] and holds(seen["status"])

    try:
        await eventually(shown)
    except AssertionError as error:
        raise AssertionError(f"{kind} {name} has {seen['status']}") from error
    return seen["status"]
