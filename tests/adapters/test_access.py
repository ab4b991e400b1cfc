"""The API's authorization and what it rests on, against a stand-in for the API server's reviews."""

import asyncio
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import msgspec
import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer, make_mocked_request
from yarl import URL

from moorage.adapters.http import ttl_cache
from moorage.adapters.http.access import is_private
from moorage.adapters.http.aggregated import _advertise
from moorage.adapters.http.api import add_api
from moorage.adapters.http.authz import MAX_CONCURRENT_REVIEWS, MAX_SURVEYED, Authorizer, ReviewClient, User
from moorage.adapters.http.front_proxy import RequestHeaderConfig
from moorage.adapters.http.routing import ReplicaRouter
from moorage.adapters.http.ttl_cache import TtlCache
from moorage.adapters.kubernetes.client import ApiError
from moorage.adapters.tls.certificates import Identity, bundle_with, without_authorities
from moorage.core.insight.questions import PREFIX, AskEvents, AskNodes, AskUsage, AskWhatIf, RefusedError
from moorage.core.visibility import EVERYTHING, Visibility

ADA = User("ada", "7", ("staff",), {"example.com/scope": ["read"]})


class Reviewer:
    """It knows each token as Ada's, and lets anybody list pods in these namespaces."""

    def __init__(self, *allowed, failure=None):
        self.allowed, self.failure = allowed, failure
        self.asked = []
        self.in_flight = self.max_in_flight = 0

    async def request(self, method, path, *, body):
        self.asked.append(spec := msgspec.to_builtins(body["spec"]))
        self.in_flight += 1
        self.max_in_flight = max(self.max_in_flight, self.in_flight)
        await asyncio.sleep(0)
        self.in_flight -= 1
        if self.failure:
            raise self.failure
        if "token" in spec:
            return msgspec.json.encode({"status": {"authenticated": True, "user": ADA}})
        return msgspec.json.encode({"status": {"allowed": spec["resourceAttributes"]["namespace"] in self.allowed}})


def authorizer_with(reviewer, namespaces=3):
    return Authorizer(ReviewClient(reviewer), lambda: [f"n{index}" for index in range(namespaces)])


def bearing(token):
    return make_mocked_request("GET", "/", {"Authorization": f"Bearer {token}"})


async def refusal(asking):
    with pytest.raises(RefusedError) as refused:
        await asking
    return refused.value.status, str(refused.value)


async def test_a_review_has_the_whole_user_and_one_is_enough_for_an_administrator():
    reviewer = Reviewer("")
    assert await authorizer_with(reviewer).by_token(bearing("t"), "n1") == EVERYTHING
    pods = {"namespace": "", "verb": "list", "version": "v1", "resource": "pods"}
    user = {"user": "ada", "uid": "7", "groups": ("staff",), "extra": {"example.com/scope": ["read"]}}
    assert reviewer.asked == [{"token": "t"}, user | {"resourceAttributes": pods}]


async def test_requests_share_their_reviews_but_users_who_differ_do_not():
    reviewer = Reviewer("n0", "n2")
    authorizer = authorizer_with(reviewer)
    for _ in range(2):
        visibilities = await asyncio.gather(*(authorizer.by_token(bearing("t"), "") for _ in range(20)))
        assert (set(visibilities), len(reviewer.asked)) == ({Visibility(frozenset(["n0", "n2"]))}, 5)
    reviewer.allowed = ()
    for other in ({"uid": "8"}, {"groups": ()}, {"extra": {}}):
        assert (await refusal(authorizer.visibility(msgspec.structs.replace(ADA, **other), "")))[0] == 403


async def test_reviews_are_capped():
    reviewer = Reviewer("n0")
    authorizer = authorizer_with(reviewer, MAX_SURVEYED)
    await asyncio.gather(*(authorizer.visibility(User(f"user-{index}"), "") for index in range(12)))
    assert reviewer.max_in_flight == MAX_CONCURRENT_REVIEWS


async def test_among_many_namespaces_one_must_be_named():
    reviewer = Reviewer("n0", "n2")
    authorizer = authorizer_with(reviewer, MAX_SURVEYED + 1)
    assert await authorizer.visibility(ADA, "n2") == Visibility(frozenset(["n2"]))
    status, message = await refusal(authorizer.visibility(ADA, ""))
    assert (status, "name one" in message, len(reviewer.asked)) == (403, True, 2)


async def test_among_many_namespaces_a_what_if_names_one_in_its_body():
    app, authorizer = web.Application(), authorizer_with(Reviewer("n2"), MAX_SURVEYED + 1)
    add_api(app, lambda question, visibility: asyncio.sleep(0, b"{}"), authorizer.by_token)
    async with TestClient(TestServer(app), headers={"Authorization": "Bearer t"}) as client:
        replies = [await client.post(f"{PREFIX}/whatif", json={"namespace": each}) for each in ("n2", "n1", "")]
        replies.append(await client.get(f"{PREFIX}/nodes"))
        assert [each.status for each in replies] == [200, 403, 403, 403]


async def test_nobody_is_told_that_they_have_no_rights_before_the_namespaces_are_known():
    assert (await refusal(authorizer_with(Reviewer("n0"), 0).visibility(ADA, "")))[0] == 503


@pytest.mark.parametrize("failure", [ApiError(400, "cannot read hush"), ApiError(403, "hush"), TimeoutError()])
async def test_a_review_that_fails_lets_nobody_in_and_quotes_no_token(failure, caplog):
    authorizer = authorizer_with(Reviewer("", failure=failure))
    refusals = [
        await refusal(authorizer.by_token(bearing("hush"), "")),
        await refusal(authorizer.visibility(ADA, "n0")),
    ]
    assert [status for status, _ in refusals] == [503, 503]
    assert len(caplog.records) == 2
    assert "hush" not in str([refusals, *map(vars, caplog.records)])


async def test_what_is_remembered_expires_and_is_bounded(monkeypatch):
    monkeypatch.setattr(ttl_cache, "MAX_ENTRIES", 2)
    now, fetched = 0, []
    cache = TtlCache(10, lambda: now)

    async def get(keys):
        for key in keys:
            await cache.get(key, lambda key=key: asyncio.sleep(0, fetched.append(key)))

    await get("abacba")
    now = 11
    await get("a")
    assert "".join(fetched) == "abcaa"


async def test_one_who_gives_up_leaves_the_answer_to_the_others_and_a_crowd_is_turned_away(monkeypatch):
    monkeypatch.setattr(ttl_cache, "MAX_IN_FLIGHT", 1)
    cache, answered = TtlCache(10), asyncio.Event()
    impatient, patient = (asyncio.create_task(cache.get("a", answered.wait)) for _ in range(2))
    await asyncio.sleep(0)
    impatient.cancel()
    assert (await refusal(cache.get("b", answered.wait)))[0] == 503
    answered.set()
    assert await patient


def test_the_headers_are_those_that_the_api_server_names():
    names = {"username-headers": '["Who"]', "group-headers": '["In"]', "extra-headers-prefix": '["More-"]'}
    data = {f"requestheader-{key}": value for key, value in names.items()}
    headers = {"X-Remote-User": "root", "X-Remote-Uid": "7", "who": "ada", "In": "staff"}
    request = make_mocked_request("GET", "/", headers | {"More-Example.com%2Fscope": "read"})
    assert RequestHeaderConfig.of(data).user(request) == msgspec.structs.replace(ADA, uid="")
    assert RequestHeaderConfig.of(data | {"requestheader-uid-headers": '["X-Remote-Uid"]'}).user(request) == ADA


def test_an_authority_in_the_bundle_makes_nobody_a_replica():
    now = datetime.now(UTC)
    ours = bundle_with(b"", [Identity.issue(frozenset(["a"]), now, timedelta(hours=1)).certificate], now)
    assert without_authorities(trustme.CA().cert_pem.bytes() + ours) == ours.decode()


@pytest.mark.parametrize("other", ["", "0.0.0.0", "::", "192.0.2.1", "localhost.example.com"])
def test_one_listener_beyond_the_loopback_ends_privacy(other, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert is_private(["127.0.0.1", "::1", "localhost"])
    assert not is_private(["127.0.0.1", other])


@pytest.mark.parametrize(("host", "address"), [("0.0.0.0", "127.0.0.1:8443"), ("::1", "[::1]:8443")])
async def test_the_lease_gets_an_address_that_others_can_use(host, address, unused_udp_port):
    lease = SimpleNamespace()
    await _advertise(lease, URL(f"https://127.0.0.1:{unused_udp_port}"), host, 8443)
    assert lease.address == address


async def test_a_log_that_cannot_be_written_answers_only_about_the_past():
    router = ReplicaRouter(lambda question, visibility: asyncio.sleep(0, b"answer"), lambda: True)
    past, future = (datetime.now(UTC) + timedelta(hours=hours) for hours in (-1, 1))
    for question in (AskNodes(at=past), AskNodes(continue_="page"), AskUsage(until=past)):
        assert await router.ask(question, EVERYTHING) == b"answer"
    for question in (AskNodes(), AskNodes(at=future), AskUsage(since=past), AskEvents(), AskWhatIf()):
        status, message = await refusal(router.ask(question, EVERYTHING))
        assert (status, "cannot be written" in message) == (503, True)
