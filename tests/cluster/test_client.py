"""The controller's own way to the API server: who it says it is, and the raw HTTP connections for its writes."""

import asyncio
import base64
import json

import aiohttp
import pytest
import yaml

from moorage.adapters.kubernetes import client as client_module
from moorage.adapters.kubernetes.client import ApiError, connect
from moorage.adapters.kubernetes.objects import ObjectClient
from moorage.adapters.kubernetes.raw_http import UnreachableError
from moorage.core.errors import MoorageError
from moorage.core.model.dra import RESOURCE_CLAIM
from moorage.core.ports import ObjectRef, ObjectWrite, WriteError
from tests.support.control_plane import free_port, write_kubeconfig

MAPS = "/api/v1/namespaces/default/configmaps"


def rewritten(plane, path, server=None, user=None):
    config = yaml.safe_load(plane.admin_kubeconfig.read_text())
    config["clusters"][0]["cluster"] |= server or {}
    config["users"][0]["user"] = user or config["users"][0]["user"]
    path.write_text(yaml.safe_dump(config))
    return path


async def writes(kubeconfig):
    """Say that a large write, and so a reply in chunks, goes through, and that a refusal has the server's words."""
    async with connect(kubeconfig) as client:
        await client.send("POST", MAPS, {"metadata": {"generateName": "a-"}, "data": {"a": "é" * 100_000}})
        with pytest.raises(ApiError, match=r"422: ConfigMap .* is invalid"):
            await client.send("POST", MAPS, {"metadata": {"name": "NOT A NAME"}})
        return client.failures == {("POST", 422): 1} and await client.request("GET", MAPS, params={"limit": "1"})


@pytest.mark.parametrize("inline", [True, False])
async def test_a_client_certificate_is_presented(plane, tmp_path, inline):
    issued = plane.authority.issue_cert("a.invalid", common_name="admin", organization_name="system:masters")
    user = {}
    for field, pem in {"client-certificate": issued.cert_chain_pems[0], "client-key": issued.private_key_pem}.items():
        pem.write_to_path(tmp_path / field)
        user |= {f"{field}-data": base64.b64encode(pem.bytes()).decode()} if inline else {field: field}
    assert await writes(rewritten(plane, tmp_path / "config", user=user))


async def test_an_auth_provider_gives_the_token(plane, tmp_path):
    user = {"auth-provider": {"name": "gcp", "config": {"access-token": plane.admin_token}}}
    assert await writes(rewritten(plane, tmp_path / "config", user=user))


async def test_of_two_kubeconfigs_the_server_and_the_provider_come_from_the_same(plane, tmp_path, monkeypatch):
    def provided(token):
        return {"auth-provider": {"name": "gcp", "config": {"access-token": token}}}

    first = rewritten(plane, tmp_path / "first", user=provided(plane.admin_token))
    second = rewritten(plane, tmp_path / "second", user=provided("for another cluster"))
    second.write_text(second.read_text().replace(": test", ": other"))
    monkeypatch.setenv("KUBECONFIG", f"{first}:{second}")
    assert await writes(None)


async def test_a_kubeconfig_may_be_as_untidy_as_kubectl_allows(plane, tmp_path):
    wrapped = {"certificate-authority-data": base64.encodebytes(plane.ca.read_bytes()).decode()}
    path = rewritten(plane, tmp_path / "config", wrapped, {"token": plane.admin_token, "tokenFile": "absent"})
    config = yaml.safe_load(path.read_text())
    config["users"].append({"user": {"exec": {"command": "true"}, "password": 1234}})
    path.write_text(yaml.safe_dump(config))
    assert await writes(path)

    config["users"] = []
    path.write_text(yaml.safe_dump(config))
    with pytest.raises(ApiError, match="system:anonymous"):
        await writes(path)


async def test_a_credential_plugin_that_fails_is_heard(plane, tmp_path, capfd):
    plugin = {"apiVersion": "v1", "command": "sh", "args": ["-c", "echo log in again >&2; exit 3"]}
    with pytest.raises(MoorageError, match="exit code 3"):
        await writes(rewritten(plane, tmp_path / "config", user={"exec": plugin}))
    assert "log in again" in capfd.readouterr().err


async def test_a_placeholder_for_the_authority_is_refused(plane, tmp_path):
    with pytest.raises(MoorageError, match="certificate or key that cannot be used"):
        await writes(rewritten(plane, tmp_path / "config", {"certificate-authority-data": "<...>"}))


async def test_a_server_with_another_name_is_sent_nothing(plane, tmp_path):
    async with connect(rewritten(plane, tmp_path / "config", {"tls-server-name": "other.invalid"})) as client:
        with pytest.raises(UnreachableError, match="Hostname mismatch"):
            await client.send("POST", MAPS, {})


async def test_writes_go_through_a_proxy_too(plane, tmp_path):
    async def copy(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def tunnel(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        from_server, to_server = await asyncio.open_connection("127.0.0.1", plane.url.rpartition(":")[2])
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy(reader, to_server), copy(from_server, writer), return_exceptions=True)

    async with await asyncio.start_server(tunnel, "127.0.0.1", 0) as server:
        proxy = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        settings = {"server": f"https://127.0.0.1:{free_port()}", "proxy-url": proxy}
        assert await writes(rewritten(plane, tmp_path / "config", settings))


UNTIL_CLOSED = b"HTTP/1.1 201 Created\r\n\r\n{}"
CREATED = b"HTTP/1.1 201 Created\r\nContent-Length: 0\r\n\r\n"


@pytest.mark.parametrize(
    ("first_reply", "failure", "connections"),
    [
        (CREATED, None, 1),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + CREATED, None, 1),
        (b"HTTP/1.1 201 Created\r\nConnection: close\r\nContent-Length: 0\r\n\r\n", None, 2),
        (CREATED + b"HTTP/1.1 408 Timeout\r\nContent-Length: 0\r\n\r\n", None, 2),
        (UNTIL_CLOSED, None, 2),
        (b"HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n", ApiError, 2),
        (b"HTTP/1.1 201 Created\r\nContent-Length: 9\r\n\r\ncut", TimeoutError, 2),
        (b"SSH-2.0\r\n", aiohttp.ClientPayloadError, 2),
    ],
)
async def test_a_connection_is_used_again_only_if_its_last_reply_was_in_order(
    tmp_path, monkeypatch, first_reply, failure, connections
):
    """What a load balancer before the API server may do."""
    monkeypatch.setattr(client_module, "_REQUEST_TIMEOUT", aiohttp.ClientTimeout(total=1))
    replies, starts = [first_reply, CREATED], {}

    async def answer(reader, writer):
        while request := await reader.read(65536):
            starts[writer] = request.partition(b"\r\n")[0]
            writer.write(reply := replies.pop(0))
            if reply is UNTIL_CLOSED:
                writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/prefix/"
        async with connect(write_kubeconfig(tmp_path / "config", url, "token")) as client:
            (first,) = await asyncio.gather(client.send("POST", "/a", {}), return_exceptions=True)
            await client.send("POST", "/a", {})
    assert (type(first) if isinstance(first, Exception) else None) is failure
    assert list(starts.values()) == [b"POST /prefix/a HTTP/1.1"] * connections


@pytest.mark.parametrize("parameters", ['{"b":1,"a":2}', '{"a": 1}', '{"a":"<"}', '{"a":1.0}'])
async def test_a_claim_is_protected_and_reserved_however_its_opaque_parameters_are_spelled(plane, kube, parameters):
    claims, finalizers = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims", ["a.test/one", "a.test/two"]
    pods = [{"resource": "pods", "name": name, "uid": f"uid-of-{name}"} for name in "ab"]
    opaque = {"opaque": {"driver": "a.test", "parameters": "PARAMETERS"}}

    async def as_spelled(method, path, manifest):
        text = json.dumps(manifest).replace('"PARAMETERS"', parameters)
        options = {"data": text, "headers": {"Content-Type": "application/json"}, "raise_for_status": True}
        async with kube.session.request(method, path, **options) as response:
            return (await response.json())["metadata"]

    claim = {
        "metadata": {"generateName": "c-", "finalizers": finalizers[:1]},
        "spec": {"devices": {"config": [opaque]}},
    }
    created = await as_spelled("POST", claims, claim)
    status = {"allocation": {"devices": {"config": [{"source": "FromClaim", **opaque}]}}, "reservedFor": pods[:1]}
    await as_spelled("PUT", f"{claims}/{created['name']}/status", claim | {"metadata": created, "status": status})

    target = ObjectRef(RESOURCE_CLAIM, "default", created["name"], created["uid"])
    protect = ObjectWrite("patch", target, {"metadata": {"finalizers": finalizers[1:]}})
    reserve = ObjectWrite("patch", target, {"status": {"reservedFor": pods[1:]}}, status=True)
    async with connect(plane.moorage_kubeconfig) as client:
        for write in (protect, reserve) * 2:
            with pytest.raises(WriteError):
                await ObjectClient(client).write(write._replace(target=target._replace(uid="of-an-earlier-claim")))
            reply = await ObjectClient(client).write(write)
    assert (reply["metadata"]["finalizers"], reply["status"]["reservedFor"]) == (finalizers, pods)
