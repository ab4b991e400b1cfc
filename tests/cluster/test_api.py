"""Who may ask what, on a real API server. The tests share two replicas, which believe themselves in a cluster."""

import asyncio
import json
import os
import re
import subprocess
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import aiohttp
import pytest
import pytest_asyncio
import trustme

from moorage.adapters.http.leader_proxy import RELAY_PATH
from moorage.adapters.http.log_copy import LOG_PATH
from moorage.adapters.http.tls import PEER_NAME
from moorage.adapters.testing import NodeBuilder, PodBuilder
from moorage.adapters.tls.certificates import Identity
from moorage.core.insight.questions import GROUP, PREFIX
from tests.support.control_plane import FRONT_PROXY
from tests.support.helm import one, rendered
from tests.support.kube import collection, condition, eventually
from tests.support.process import PROGRAM, moorage
from tests.support.researcher import Command
from tests.support.tenants import API_SERVICE, IN_A_CLUSTER, Door, binding, building_site, thing

pytestmark = pytest.mark.asyncio(loop_scope="module")

AUTHENTICATION = f"{collection('v1', 'ConfigMap', 'kube-system')}/extension-apiserver-authentication"
AS_ADMIN = [("X-Remote-User", "admin"), ("X-Remote-Group", "system:masters")]
OF_BETA = re.compile("beta|secret-rival|secret-runner")
LISTS = ["overview", "queues", "nodes", "workloads", "usage", "events"]


def pod(name, namespace, gpus):
    return PodBuilder(name, namespace).requests(gpus=gpus)


def about(name, namespace):
    return {"namespace": namespace, "kind": "Pod", "name": name}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def site(plane, tmp_path_factory):
    """Beta's rival has evicted alpha's victim, which is slow to go. Alpha's waiter cannot have the held room."""
    async with building_site(plane, tmp_path_factory.mktemp("api")) as site:
        replicas = [await site.replica(name) for name in "ab"]
        site.admin, site.alpha, site.beta = plane.admin_token, await site.tenant("alpha"), await site.tenant("beta")
        site.nobody = await site.account("nobody", "default")
        await site.add(thing("PriorityClass", "api-high", api_version="scheduling.k8s.io/v1", value=1000))
        await site.add(NodeBuilder("n").allocatable(gpus=8))

        async def elected():
            return [each for each in replicas if each.logged("leading")]

        (site.leader,) = await eventually(elected)
        (site.standby,) = (each for each in replicas if each is not site.leader)
        await site.register(site.leader)
        for each in replicas:
            await each.ready()
            await each.says("certificate in use")
        site.listen = await site.listen_door(site.leader)
        site.cursor = (await site.ask_until(200, site.listen, site.admin, "events")).json["cursor"]

        await site.add(pod("victim", "alpha", 4), pod("secret-runner", "beta", 2).priority_class("api-high"))
        await site.kube.bound("victim", "secret-runner")
        await site.add(pod("secret-rival", "beta", 6).priority_class("api-high"))

        async def evicted():
            return (await site.kube.pod("victim", "alpha"))["metadata"].get("deletionTimestamp")

        await eventually(evicted)
        await site.add(pod("waiter", "alpha", 2))

        async def waiting():
            return condition(await site.kube.pod("waiter", "alpha"))

        await eventually(waiting)
        yield site
        logs = "".join(line for each in replicas for line in each.lines)
        assert not [token for token in (site.admin, site.alpha, site.beta, site.nobody) if token[-20:] in logs]
        assert "forbidden" not in logs


@pytest.fixture(params=["listen", "api_server"])
def door(request, site):
    return getattr(site, request.param)


async def test_without_an_identity_there_are_only_the_probes_the_metrics_and_the_empty_page(site):
    direct = await site.api_door(site.leader)
    for path in LISTS:
        assert (await site.listen.ask(None, path)).status == (await direct.ask(None, path)).status == 401
    assert (await site.listen.ask(None, "whatif", {})).status == 401
    assert (await site.listen.ask("made-up", "overview")).status == 401
    assert (await site.api_server.ask("made-up", "overview")).status == 401
    assert "system:anonymous" in (await site.api_server.ask(None, "overview")).json["message"]
    assert [(await site.listen.ask(None, path)).status for path in ("/healthz", "/metrics", "/")] == [200] * 3


async def test_a_request_that_cannot_be_parsed_is_logged_without_its_token(site):
    assert (await site.listen.ask("hush" * 10_000, "overview")).status == 400
    await site.leader.says("Error handling request from 127.0.0.1")
    assert "hush" not in "".join(site.leader.lines)


async def test_a_user_without_rights_is_refused_everything(site, door):
    replies = [await door.ask(site.nobody, path) for path in LISTS]
    replies += [await door.ask(site.nobody, "events", watch="true"), await door.ask(site.nobody, "whatif", {})]
    replies += [await door.ask(site.nobody, path, **about("victim", "alpha")) for path in ("explanation", "history")]
    assert {(each.status, "may not list pods" in each.text) for each in replies} == {(403, True)}


async def test_another_namespace_is_refused_in_the_same_words_whether_or_not_it_exists(site, door):
    async def refusals(namespace):
        replies = [await door.ask(site.alpha, path, namespace=namespace) for path in LISTS]
        rival = about("secret-rival", namespace)
        replies += [await door.ask(site.alpha, path, **rival) for path in ("explanation", "history")]
        replies.append(await door.ask(site.alpha, "whatif", {"namespace": namespace}, namespace="alpha"))
        return {(each.status, each.json["message"].replace(namespace, "?")) for each in replies}

    words = "the user 'system:serviceaccount:alpha:tenant' may not list pods in the namespace '?'"
    assert await refusals("beta") == await refusals("gamma") == {(403, words)}


async def test_one_tenant_learns_none_of_the_names_that_an_administrator_does(site, door):
    newcomer = pod("newcomer", "alpha", 2).build()
    questions = [
        ("workloads", None, {}),
        ("workloads", None, {"search": "secret"}),
        ("workloads", None, {"namespace": "alpha"}),
        ("nodes", None, {}),
        ("events", None, {"after": site.cursor}),
        *((path, None, about(name, "alpha")) for path in ("explanation", "history") for name in ("victim", "waiter")),
        ("whatif", {"namespace": "alpha", "manifests": [newcomer]}, {}),
        ("whatif", {"namespace": "alpha", "drain": ["n"]}, {}),
    ]
    for path, body, params in questions:
        full, own = [await door.ask(token, path, body, **params) for token in (site.admin, site.alpha)]
        assert (full.status, own.status) == (200, 200), (path, params, full.text, own.text)
        assert OF_BETA.search(full.text), (path, params, full.text)
        assert not OF_BETA.search(own.text), (path, params, own.text)
    assert (await door.ask(site.alpha, "overview")).json["namespaces"] == ["alpha"]
    listed = (await door.ask(site.alpha, "workloads")).json["items"]
    assert sorted(each["workload"]["name"] for each in listed) == ["victim", "waiter"]


async def test_near_matches_and_manifests_reach_into_no_other_namespace(site, door):
    for path in ("explanation", "history"):
        own = await door.ask(site.beta, path, **about("secret-rivel", "beta"))
        assert (own.status, "secret-rival" in own.text) == (404, True)
        for name in ("secret-rivel", "secret-runne"):
            other = await door.ask(site.alpha, path, **about(name, "alpha"))
            assert (other.status, OF_BETA.search(other.text)) == (404, None)

    async def submitting(token, name, namespace):
        manifests = [pod(name, "beta", 1).build()]
        return await door.ask(token, "whatif", {"namespace": namespace, "manifests": manifests})

    assert (await submitting(site.beta, "unheard-of", "beta")).status == 200
    taken, free = [await submitting(site.alpha, name, "alpha") for name in ("secret-rival", "unheard-of")]
    assert (taken.status, taken.text.replace("secret-rival", "unheard-of")) == (403, free.text)


async def test_only_the_front_proxy_is_believed(site):
    async def status(certificate, headers=AS_ADMIN):
        door = await site.api_door(site.leader, certificate)
        return (await door.ask(None, "overview", headers=headers)).status

    def issued(authority, name):
        return authority.issue_cert("client.invalid", common_name=name)

    genuine = issued(site.plane.proxy_authority, FRONT_PROXY)
    assert await status(genuine, [*AS_ADMIN, *(("X-Remote-Group", f"group-{i}") for i in range(300))]) == 200
    assert await status(genuine, []) == 401
    assert await status(None) == await status(issued(site.plane.proxy_authority, "another")) == 401
    # That authority signs the certificates of the cluster's users.
    with pytest.raises(aiohttp.ClientConnectionError):
        await status(issued(site.plane.authority, FRONT_PROXY))
    assert (await site.listen.ask(None, "overview", headers=AS_ADMIN)).status == 401
    assert (await site.api_server.ask(site.nobody, "overview", headers=AS_ADMIN)).status == 403


async def test_it_follows_the_authorities_of_the_front_proxy(site):
    key, authority = "requestheader-client-ca-file", trustme.CA()
    before = (await site.kube.request("GET", AUTHENTICATION))["data"][key]
    door = await site.api_door(
        site.standby, authority.create_child_ca().issue_cert("x.invalid", common_name=FRONT_PROXY)
    )

    async def change_to(authorities):
        known = len(site.standby.logged("front proxy known"))
        await site.kube.patch(AUTHENTICATION, {"data": {key: authorities}})

        async def seen():
            return len(site.standby.logged("front proxy known")) > known

        await eventually(seen)

    try:
        await change_to(before + authority.cert_pem.bytes().decode())
        assert (await door.ask(None, PREFIX, headers=AS_ADMIN)).status == 200
    finally:
        await change_to(before)
    # First on the connection that is still open, and then on a new one.
    assert (await door.ask(None, PREFIX, headers=AS_ADMIN)).status == 401
    with pytest.raises(aiohttp.ClientConnectionError):
        await door.ask(None, PREFIX, headers=AS_ADMIN)


@pytest.mark.parametrize("path", [RELAY_PATH, LOG_PATH])
async def test_only_a_replica_may_relay_or_copy_the_log(site, tmp_path, path):
    async def relay(door, name):
        body = {"question": {"type": "AskWorkloads"}, "sight": {"namespaces": None}}
        options = {"json": body, "headers": AS_ADMIN, "ssl": door.tls, "server_hostname": name}
        async with site.session.post(door.url + path, **options) as response:
            return response.status

    genuine = site.plane.proxy_authority.issue_cert("client.invalid", common_name=FRONT_PROXY)
    anybody, proxy, stranger = [await site.api_door(site.leader, each) for each in (None, genuine, None)]
    hosts = frozenset(["moorage-api.moorage-system.svc"])
    Identity.issue(hosts, datetime.now(UTC), timedelta(hours=1)).load_into(stranger.tls, tmp_path)
    assert await relay(anybody, PEER_NAME) == await relay(proxy, None) == 401
    for door in (proxy, stranger):
        with pytest.raises(aiohttp.ClientConnectionError):
            await relay(door, PEER_NAME)
    for door in (site.api_server, site.listen):
        assert (await door.ask(site.admin, path, {})).status == 404


async def test_discovery_is_whole_and_offers_nothing_to_collect(site):
    async def discovered():
        accept = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
        groups = (await site.api_server.ask(site.nobody, "/apis", headers=[("Accept", accept)])).json["items"]
        versions = (version for each in groups if each["metadata"]["name"] == GROUP for version in each["versions"])
        return [resource for each in versions if each["freshness"] == "Current" for resource in each["resources"]]

    assert {verb for each in await eventually(discovered) for verb in each["verbs"]} == {"create"}
    (available,) = (await site.kube.request("GET", API_SERVICE))["status"]["conditions"]
    assert available["status"] == "True"


async def test_a_process_of_this_machine_alone_asks_for_no_token_but_checks_the_host(site, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    async with site.running("private", "--shadow") as process:
        await process.ready()
        door = await site.listen_door(process)
        assert (await site.ask_until(200, door, None, "overview")).json["namespaces"] is None
        refused = await door.ask(None, "overview", headers=[("Host", "rebound.invalid")])
        assert (refused.status, "Host" in refused.text) == (403, True)


async def test_without_the_right_to_review_it_schedules_and_says_why_it_refuses(site):
    role = one(rendered({"api": {"enabled": False}}, only=["rbac"]), "ClusterRole") | {"metadata": {"name": "older"}}
    await site.add(role, binding("older", {"kind": "ServiceAccount", "name": "older", "namespace": "default"}))
    kubeconfig = site.kubeconfig(await site.account("older", "default"))
    (config := site.directory / "older.yaml").write_text("schedulerNames: [older]")
    arguments = ("--config", config, "--api", "127.0.0.1:0")
    async with site.running("older", *arguments, kubeconfig=kubeconfig, env=IN_A_CLUSTER) as process:
        await process.ready()
        refused = await (await site.listen_door(process)).ask(site.admin, "overview")
        assert (refused.status, "may not create tokenreviews" in refused.text) == (503, True)
        await site.kube.create(PodBuilder("served").scheduler("older"))
        try:
            assert await site.kube.bound("served") == ["n"]
        finally:
            await site.kube.delete_pod("served")
        await process.says("questions are refused")
        await process.stop()


@asynccontextmanager
async def dashboard(site, env):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(
        PROGRAM, "dashboard", "--listen", "127.0.0.1:0", env=os.environ | env, **streams
    )
    try:
        await (command := Command(process)).says("http://")
        yield re.search(r"http://\S+", command.stdout + command.stderr)[0]
    finally:
        process.kill()
        await process.wait()


async def next_event(response):
    async with asyncio.timeout(30):
        while not (line := await response.content.readline()).startswith(b"data: "):
            assert line, "the stream has ended"
    return line.decode()


@pytest.mark.parametrize("replica", ["leader", "standby"])
async def test_a_tenant_with_only_a_kubeconfig_has_the_cli_the_page_and_the_stream(site, replica):
    await site.point_at(getattr(site, replica))
    env = {"KUBECONFIG": str(site.kubeconfig(site.alpha, "alpha"))}
    async with dashboard(site, env) as url:
        explained = await asyncio.to_thread(moorage, "explain", "pod/victim", "-o", "json", env=env)
        assert explained.returncode == 0, explained.stderr
        assert json.loads(explained.stdout)["eviction"]["by"] is None
        refused = await asyncio.to_thread(moorage, "explain", "pod/secret-rival", "-n", "beta", env=env)
        assert (refused.returncode, "may not list pods" in refused.stderr) == (1, True)

        page = Door(site.session, url.rstrip("/"))
        assert "<title>" in (await page.ask(None, "/")).text
        workloads = await page.ask(None, "workloads")
        assert ("waiter" in workloads.text, OF_BETA.search(workloads.text)) == (True, None)
        async with (
            page.request(None, "events", watch="true") as of_page,
            site.api_server.request(site.alpha, "events", watch="true") as aggregated,
        ):
            await asyncio.gather(next_event(of_page), next_event(aggregated))
            await site.add(PodBuilder(f"secret-{replica}", "beta"))
            await site.add(PodBuilder(f"after-{replica}", "alpha"))
            for stream in (of_page, aggregated):
                heard = ""
                while f"after-{replica}" not in heard:
                    heard += await next_event(stream)
                assert "secret" not in heard


async def test_sinfo_needs_no_right_beyond_a_namespace(site):
    kubeconfig = site.kubeconfig(site.alpha, "alpha")
    result = await asyncio.to_thread(moorage, "sinfo", "--kubeconfig", kubeconfig, "-o", "%#P %.5a %.6D %.6t %G %N")
    assert result.stdout.splitlines() == [
        "PARTITION AVAIL  NODES  STATE GRES NODELIST",
        "default      up      1    mix gpu:8 n",
    ]


async def test_a_standby_relays_to_the_leader_and_without_one_answers_from_its_copy(site):
    """It comes last, since it ends the leader."""
    door = await site.listen_door(site.standby)

    async def evictions():
        reply = await site.ask_until(200, door, site.alpha, "history", **about("victim", "alpha"))
        return [each["type"] for each in reply.json["items"]].count("Evicted")

    assert await evictions() == 1
    assert (await door.ask(site.alpha, "history", **about("unheard-of", "alpha"))).status == 404
    await site.standby.says("the leader's log is copied")
    await site.leader.kill()
    assert await evictions() == 1
    await site.standby.says("cannot reach the leader; answering from this replica's log")
