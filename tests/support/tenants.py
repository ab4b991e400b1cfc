"""Two replicas behind the chart's APIService, and users who put questions to them."""

import json
import ssl
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

import aiohttp

from moorage.core.insight.questions import PREFIX
from tests.support.control_plane import write_kubeconfig
from tests.support.helm import one, rendered
from tests.support.kube import administering, collection, eventually
from tests.support.process import moorage_running
from tests.support.webhook import attempt

RBAC = "rbac.authorization.k8s.io"
API_SERVICE = f"{collection('apiregistration.k8s.io/v1', 'APIService')}/v1.insight.moorage.dev"
LEASE = f"{collection('coordination.k8s.io/v1', 'Lease', 'moorage-system')}/moorage"
IN_A_CLUSTER = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}


class Reply(NamedTuple):
    status: int
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class Door(NamedTuple):
    session: aiohttp.ClientSession
    url: str
    tls: ssl.SSLContext | bool = True

    def request(self, token, path, body=None, headers=(), **params):
        headers = [*headers, *([("Authorization", f"Bearer {token}")] if token else [])]
        url = self.url + (path if path.startswith("/") else f"{PREFIX}/{path}")
        method = "GET" if body is None else "POST"
        return self.session.request(method, url, json=body, params=params, headers=headers, ssl=self.tls)

    async def ask(self, *arguments, **options):
        """It waits while the log is being read, as a client does."""

        async def answered():
            async with self.request(*arguments, **options) as response:
                return response.status != 202 and Reply(response.status, await response.text())

        return await eventually(answered)


def thing(kind, name, namespace=None, api_version="v1", **fields):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def binding(role, subject, namespace=None):
    fields = {"roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": role}, "subjects": [subject]}
    return thing("RoleBinding" if namespace else "ClusterRoleBinding", role, namespace, f"{RBAC}/v1", **fields)


class Site:
    def __init__(self, plane, kube, directory, session, stack):
        self.plane, self.kube, self.directory, self.session = plane, kube, directory, session
        self.api_server = Door(session, plane.url, plane.tls)
        self.leader = self.standby = None
        self._stack = stack

    async def add(self, *objects):
        """They go with the site."""
        for made in await self.kube.create(*objects):
            path = collection(made["apiVersion"], made["kind"], made["metadata"].get("namespace"))
            name = made["metadata"]["name"]
            self._stack.push_async_callback(self.remove, f"{path}/{name}")

    async def remove(self, path):
        await attempt(self.kube.request("DELETE", path, gracePeriodSeconds="0"))

    async def account(self, name, namespace):
        """Return the token of a new service account."""
        await self.add(thing("ServiceAccount", name, namespace))
        path = f"{collection('v1', 'ServiceAccount', namespace)}/{name}/token"
        return (await self.kube.request("POST", path, {"spec": {}}))["status"]["token"]

    async def tenant(self, namespace):
        """Return the token of one who may list pods there, as a member of a group."""
        await attempt(self.kube.create(thing("Namespace", namespace)))
        self._stack.push_async_callback(self.remove, collection("v1", "Event", namespace))
        role = f"{namespace}-pod-lister"
        rules = [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}]
        await self.add(thing("ClusterRole", role, api_version=f"{RBAC}/v1", rules=rules))
        await self.add(binding(role, {"kind": "Group", "name": f"system:serviceaccounts:{namespace}"}, namespace))
        token = await self.account("tenant", namespace)
        await self.until_allowed(token, collection("v1", "Pod", namespace))
        return token

    async def until_allowed(self, token, path):
        async def allowed():
            return (await self.api_server.ask(token, path)).status == 200

        await eventually(allowed)

    def kubeconfig(self, token, namespace="default"):
        path = write_kubeconfig(self.directory / f"{token[-12:]}.yaml", self.plane.url, token, self.plane.ca)
        path.write_text(path.read_text().replace("    user: test", f"    user: test\n    namespace: {namespace}"))
        return path

    def running(self, name, *arguments, kubeconfig=None, **options):
        return moorage_running(kubeconfig or self.plane.moorage_kubeconfig, self.directory / name, arguments, **options)

    async def replica(self, name, lease="1m", api=True, env=IN_A_CLUSTER):
        arguments = ("--leader-elect", "--lease-duration", lease, *(("--api", "127.0.0.1:0") if api else ()))
        return await self._stack.enter_async_context(self.running(name, *arguments, env=env))

    async def listen_door(self, process):
        return Door(self.session, f"http://127.0.0.1:{(await process.says('listening'))['port']}")

    async def api_door(self, process, certificate=None):
        """Return the port of `--api` itself, for a client with this certificate."""
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        if certificate:
            certificate.configure_cert(tls)
        return Door(self.session, f"https://127.0.0.1:{await _api_port(process)}", tls)

    async def register(self, process):
        """Apply the chart's APIService, and wait until it leads to this process. Only a name can lead to loopback."""
        chart = rendered(only=["api"])
        service = one(chart, "Service", "moorage-api") | {"spec": {"type": "ExternalName", "externalName": "localhost"}}
        registration = one(chart, "APIService", API_SERVICE.rpartition("/")[2])
        registration["spec"]["service"]["port"] = await _api_port(process)
        await self.add(service, registration)
        await self.until_allowed(self.plane.admin_token, PREFIX)

    async def point_at(self, process):
        await self.kube.patch(API_SERVICE, {"spec": {"service": {"port": await _api_port(process)}}})

        async def arrives():
            relayed = len(self.standby.logged("question relayed"))
            reply = await self.api_server.ask(self.plane.admin_token, "overview")
            by_standby = len(self.standby.logged("question relayed")) > relayed
            return reply.status == 200 and by_standby == (process is self.standby)

        await eventually(arrives)

    async def ask_until(self, status, door, *arguments, **options):
        async def answered():
            return (reply := await door.ask(*arguments, **options)).status == status and reply

        return await eventually(answered)


async def _api_port(process):
    return (await process.says("serving the aggregated API"))["port"]


@asynccontextmanager
async def building_site(plane, directory):
    async with administering(plane) as kube, aiohttp.ClientSession() as session, AsyncExitStack() as stack:
        site = Site(plane, kube, directory, session, stack)
        await site.remove(LEASE)
        stack.push_async_callback(site.remove, LEASE)
        stack.push_async_callback(site.remove, collection("v1", "Event", "default"))
        yield site
