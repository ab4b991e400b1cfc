"""The submitter's client, and that a failed submission leaves nothing."""

import asyncio
import base64
import json
import signal
import sys
import uuid

import pytest
import trustme
import yaml

from moorage.adapters.kubeconfig.files import KubeconfigError
from moorage.adapters.remote import Cluster
from moorage.adapters.remote.errors import RemoteError
from tests.support.control_plane import free_port, write_kubeconfig
from tests.support.kube import collection
from tests.support.proxy import refusal
from tests.support.submitted import config_map, job


@pytest.fixture
async def namespace(kube):
    name = f"remote-{uuid.uuid4().hex[:8]}"
    await kube.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
    yield name
    for api_version, kind in (("batch/v1", "Job"), ("v1", "ConfigMap")):
        await kube.request("DELETE", collection(api_version, kind, name), propagationPolicy="Background")


@pytest.fixture
def cluster(plane, namespace):
    with Cluster(plane.admin_kubeconfig) as cluster:
        cluster.namespace = namespace
        yield cluster


@pytest.fixture
def proxied(plane, proxy, namespace):
    proxy.kubeconfig.write_text(proxy.kubeconfig.read_text().replace(plane.moorage_token, plane.admin_token))
    with Cluster(proxy.kubeconfig) as cluster:
        cluster.namespace = namespace
        yield cluster


def names(cluster):
    found = [*cluster.list("batch/v1", "Job", cluster.namespace), *cluster.list("v1", "ConfigMap", cluster.namespace)]
    return [f"{each['kind']}/{each['metadata']['name']}" for each in found]


async def failure(cluster, root, *children):
    with pytest.raises(RemoteError) as raised:
        await asyncio.to_thread(cluster.submit, root, children)
    return raised.value


async def lose_reply(call, forward):
    await forward()


async def test_children_are_owned_by_their_root_even_from_inside_an_event_loop(cluster):
    given = job("") | {"metadata": {"generateName": "x" * 70}}
    root, (child,) = cluster.submit(given, [config_map("script")])
    name, uid = root["metadata"]["name"], root["metadata"]["uid"]
    assert len(name) == 63
    assert child["metadata"]["ownerReferences"] == [{"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}]
    assert cluster.get("batch/v1", "Job", name, cluster.namespace)["metadata"]["uid"] == uid
    assert given["metadata"] == {"generateName": "x" * 70}


def test_a_dry_run_makes_nothing_and_passes_on_warnings(cluster):
    root, _ = cluster.submit(job("a", tpyo=1), [config_map("a")], dry_run=True)
    assert root["spec"]["backoffLimit"] == 6
    assert cluster.warnings == ['unknown field "spec.tpyo"']
    assert names(cluster) == []


def test_odd_names_and_absent_kinds_are_not_found(cluster):
    cluster.submit(job("a"))
    for name in ("b", "", ".", "..", "a/status", "a?x=1", "a#", "%61", "é \n", "\udcff"):
        assert cluster.get("batch/v1", "Job", name, cluster.namespace) is None
    assert cluster.get("absent.example.com/v1", "Thing", "a", "default") is None
    assert list(cluster.list("absent.example.com/v1", "Thing")) == []


def test_a_list_goes_through_every_page(cluster, monkeypatch):
    monkeypatch.setattr("moorage.adapters.remote.connection._PAGE", "2")
    cluster.submit(job("a"), [config_map(name) for name in "abcde"])
    assert names(cluster) == ["Job/a", *(f"ConfigMap/{name}" for name in "abcde")]


async def test_an_invalid_child_takes_the_rest_with_it(cluster):
    error = await failure(cluster, job("a"), config_map("a"), config_map("Not valid"))
    assert error.status == 422
    assert "cannot create ConfigMap" in str(error)
    assert names(cluster) == []


async def test_what_was_there_before_is_left_alone(cluster):
    cluster.submit(job("a"), [config_map("b")])
    of_root, of_child = await failure(cluster, job("a")), await failure(cluster, job("b"), config_map("b"))
    assert (of_root.status, of_child.status) == (409, 409)
    assert names(cluster) == ["Job/a", "ConfigMap/b"]


@pytest.mark.parametrize("verb", ["POST jobs", "POST configmaps"])
async def test_a_lost_reply_leaves_nothing(cluster, proxied, proxy, verb):
    proxy.inject(verb, lose_reply)
    error = await failure(proxied, job("") | {"metadata": {"generateName": "a-"}}, config_map("a"))
    assert "lost the connection" in str(error)
    assert names(cluster) == []


async def test_a_lost_refusal_does_not_cost_another_their_job(cluster, proxied, proxy):
    cluster.submit(job("a"))
    proxy.inject("POST jobs", lose_reply)
    await failure(proxied, job("a"))
    assert names(cluster) == ["Job/a"]


async def test_what_cannot_be_deleted_is_named(cluster, proxied, proxy):
    proxy.inject("DELETE a", refusal(403), times=10)
    error = await failure(proxied, job("a"), config_map("b"), config_map("Not valid"))
    assert str(error).endswith(f"yours to delete: Job {cluster.namespace}/a")
    assert names(cluster) == ["Job/a"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_in_the_middle_leaves_nothing(cluster, proxied, proxy, number):
    async def interrupt(call, forward):
        process.send_signal(number)
        return await forward()

    proxy.inject("POST configmaps", interrupt)
    script = (
        "import json, signal, sys; from moorage.adapters.remote import Cluster;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "Cluster(sys.argv[1]).submit(*json.loads(sys.argv[2]))"
    )
    objects = json.dumps([job("a", namespace=cluster.namespace), [config_map("a"), config_map("b")]])
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", script, proxy.kubeconfig, objects)
    assert await process.wait() == -number
    assert len(proxy.seen("POST configmaps")) == 1
    assert names(cluster) == []


def rewritten(plane, path, cluster=None, user=None):
    config = yaml.safe_load(plane.admin_kubeconfig.read_text())
    config["clusters"][0]["cluster"] |= cluster or {}
    config["users"][0]["user"] = user or config["users"][0]["user"]
    path.write_text(yaml.safe_dump(config))
    return path


def reaches(*arguments):
    with Cluster(*arguments) as cluster:
        return cluster.get("v1", "Namespace", "default")["kind"] == "Namespace"


def test_of_several_files_the_first_wins_and_paths_are_relative_to_their_own(plane, tmp_path, monkeypatch):
    (tmp_path / "second").mkdir()
    (tmp_path / "second" / "token").write_text(f"{plane.admin_token}\n")
    second = rewritten(plane, tmp_path / "second" / "config", user={"tokenFile": "token"})
    contexts = [
        {"name": name, "context": {"cluster": "test", "user": "test", "namespace": f"of-{name}"}}
        for name in ("test", "other")
    ]
    (tmp_path / "first").write_text(yaml.safe_dump({"contexts": contexts, "users": None}))
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path / 'absent'}:{tmp_path / 'first'}::{second}")
    assert reaches()
    assert (Cluster().namespace, Cluster(context="other").namespace) == ("of-test", "of-other")
    with pytest.raises(KubeconfigError, match=r"no context 'othre' \(did you mean other"):
        Cluster(context="othre")


def test_a_pod_uses_its_service_account(plane, tmp_path, monkeypatch):
    for name, text in {"token": plane.admin_token, "ca.crt": plane.ca.read_text(), "namespace": "lab"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("moorage.adapters.kubeconfig.files._SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", plane.url.rpartition(":")[2])
    assert reaches()
    assert Cluster().namespace == "lab"
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    with pytest.raises(KubeconfigError, match="no kubeconfig at"):
        Cluster()


def test_a_plugin_is_asked_again_when_its_token_is_refused(plane, tmp_path):
    plugin = tmp_path / "log-in"
    plugin.write_text(
        '#!/bin/sh\n[ -e "$1" ] || TOKEN=stale\necho "$KUBERNETES_EXEC_INFO" > "$1"\n'
        'printf \'{"status": {"token": "%s"}}\' "$TOKEN"\n'
    )
    plugin.chmod(0o755)
    settings = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": "./log-in",
        "args": [str(tmp_path / "asked")],
        "env": [{"name": "TOKEN", "value": plane.admin_token}],
        "provideClusterInfo": True,
    }
    assert reaches(rewritten(plane, tmp_path / "config", user={"exec": settings}))
    assert json.loads((tmp_path / "asked").read_text())["spec"]["cluster"]["server"] == plane.url


def test_a_client_certificate_is_shown(plane, tmp_path):
    issued = plane.authority.issue_cert("root", common_name="root", organization_name="system:masters")
    pems = {"client-certificate-data": issued.cert_chain_pems[0], "client-key-data": issued.private_key_pem}
    user = {key: base64.b64encode(pem.bytes()).decode() for key, pem in pems.items()}
    assert reaches(rewritten(plane, tmp_path / "config", user=user))


async def test_a_proxy_url_and_a_server_name_are_used(plane, tmp_path):
    asked = []

    async def copy(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def tunnel(reader, writer):
        asked.append((await reader.readuntil(b"\r\n\r\n")).split()[:2])
        from_server, to_server = await asyncio.open_connection("127.0.0.1", plane.url.rpartition(":")[2])
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy(reader, to_server), copy(from_server, writer), return_exceptions=True)

    async with await asyncio.start_server(tunnel, "127.0.0.1", 0) as server:
        settings = {
            "server": "https://api.invalid",
            "tls-server-name": "127.0.0.1",
            "proxy-url": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}",
        }
        assert await asyncio.to_thread(reaches, rewritten(plane, tmp_path / "config", settings))
    assert asked == [[b"CONNECT", b"api.invalid:443"]]


STRANGER = base64.b64encode(trustme.CA().cert_pem.bytes()).decode()


@pytest.mark.parametrize(
    ("server", "user", "status", "message"),
    [
        ({"certificate-authority-data": STRANGER}, None, 0, "certificate verify failed"),
        ({"certificate-authority-data": "AAAA"}, None, 0, "cannot be used"),
        ({"certificate-authority": "absent.pem"}, None, 0, "cannot read .*absent.pem"),
        ({"tls-server-name": "other.invalid"}, None, 0, "Hostname mismatch"),
        ({"server": "https://127.0.0.1:port"}, None, 0, "is wrong"),
        ({"server": 1}, None, 0, "is not a kubeconfig"),
        (None, {"token": "wrong"}, 401, "does not accept"),
        (None, {"token": "two\nlines"}, 0, "line break"),
        (None, {"exec": {"apiVersion": "v1", "command": "./absent", "installHint": "Get it"}}, 0, "\nGet it"),
        (None, {"exec": {"apiVersion": "v1", "command": "false"}}, 0, "exit code 1"),
        (None, {"exec": {"apiVersion": "v1", "command": "true"}}, 0, "gave no credentials"),
    ],
)
def test_each_failure_says_what_is_wrong(plane, tmp_path, server, user, status, message):
    with pytest.raises((KubeconfigError, RemoteError), match=message) as raised:
        reaches(rewritten(plane, tmp_path / "config", server, user))
    assert getattr(raised.value, "status", 0) == status


def test_a_user_without_rights_is_told_so(plane, tmp_path):
    with pytest.raises(RemoteError, match='User "guest" cannot get') as raised:
        reaches(rewritten(plane, tmp_path / "config", user={"token": plane.admin_token, "as": "guest"}))
    assert raised.value.status == 403


def test_a_server_that_is_down_has_nothing_to_take_back(tmp_path):
    with (
        Cluster(write_kubeconfig(tmp_path / "config", f"http://127.0.0.1:{free_port()}", "token")) as cluster,
        pytest.raises(RemoteError, match=r"cannot connect to .*: Connection refused$"),
    ):
        cluster.submit(job("a"))


async def test_a_silent_server_is_given_up_on(proxied, proxy, monkeypatch):
    monkeypatch.setattr("moorage.adapters.remote.connection._SECONDS", 0.1)
    proxy.inject("GET default", lambda call, forward: asyncio.Event().wait())
    with pytest.raises(RemoteError, match="did not answer in time"):
        await asyncio.to_thread(proxied.get, "v1", "Namespace", "default")
