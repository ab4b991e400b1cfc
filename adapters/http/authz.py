"""Authenticates and authorizes the API's users. A user sees the namespaces in which Kubernetes lets them list pods."""

import asyncio
import hashlib
import logging
import re
from collections.abc import Callable, Collection, Mapping
from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import web

from moorage.adapters.api_paths import kind_path
from moorage.adapters.http.access import NamespaceNeededError
from moorage.adapters.http.ttl_cache import TtlCache
from moorage.adapters.kubernetes.client import FAILURES, ApiError, Client, describe
from moorage.core.insight.questions import RefusedError
from moorage.core.model.objects import Kind
from moorage.core.visibility import EVERYTHING, Visibility

log = logging.getLogger(__name__)

_TOKEN_REVIEW: Kind[None] = Kind("authentication.k8s.io/v1", "TokenReview", "tokenreviews", namespaced=False)
_ACCESS_REVIEW: Kind[None] = Kind(
    "authorization.k8s.io/v1", "SubjectAccessReview", "subjectaccessreviews", namespaced=False
)

# Cache lifetimes. A survey takes one review for each namespace, so it is kept longer.
REVIEW_SECONDS, SURVEY_SECONDS = 10.0, 30.0
# Concurrent reviews of each kind, and within one survey, so that bad tokens or one survey hold up nobody else.
MAX_CONCURRENT_REVIEWS, _SURVEY_WORKERS = 8, 4
_TIMEOUT_SECONDS = 10.0


class User(msgspec.Struct, frozen=True):
    """A Kubernetes UserInfo."""

    username: str = ""
    uid: str = ""
    groups: tuple[str, ...] = ()
    extra: Mapping[str, list[str] | None] = {}

    @property
    def key(self) -> bytes:
        """A cache key that covers all the fields."""
        return hashlib.sha256(msgspec.msgpack.encode(self, order="deterministic")).digest()


class _ReviewStatus(msgspec.Struct, frozen=True):
    """The status of a TokenReview or of a SubjectAccessReview."""

    authenticated: bool = False
    user: User = User()
    allowed: bool = False


class _Review(msgspec.Struct, frozen=True):
    status: _ReviewStatus = _ReviewStatus()


class ReviewClient:
    """Sends TokenReviews and SubjectAccessReviews, and caches their results.

    A review changes nothing, and a standby needs them too, so the client must not be the fenced one.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._semaphores = {
            kind.name: asyncio.Semaphore(MAX_CONCURRENT_REVIEWS) for kind in (_TOKEN_REVIEW, _ACCESS_REVIEW)
        }
        self._tokens = TtlCache[_ReviewStatus](REVIEW_SECONDS)
        self._rights = TtlCache[bool](REVIEW_SECONDS)
        self._surveys = TtlCache[frozenset[str]](SURVEY_SECONDS)
        self._last_errors: dict[str, str] = {}

    async def authenticate(self, token: str) -> User | None:
        """Return the token's user, or None if the API server does not accept it."""
        key = hashlib.sha256(token.encode()).digest()
        status = await self._tokens.get(key, lambda: self._review(_TOKEN_REVIEW, {"token": token}))
        return status.user if status.authenticated else None

    async def may_list_pods(self, user: User, namespace: str) -> bool:
        """The empty namespace is the whole cluster."""
        return await self._rights.get((user.key, namespace), lambda: self._allows(user, namespace))

    async def may(self, user: User, attributes: Mapping[str, str]) -> bool:
        """Say whether the user has the right that these `resourceAttributes` describe."""
        return await self._rights.get((user.key, *attributes.items()), lambda: self._has_right(user, attributes))

    async def survey(self, user: User, namespaces: Collection[str]) -> frozenset[str]:
        """Return those in which the user may list pods. It is cached by user, so it may miss new namespaces."""
        return await self._surveys.get(user.key, lambda: self._survey(user, list(namespaces)))

    async def _survey(self, user: User, left: list[str]) -> frozenset[str]:
        allowed = set()

        async def work() -> None:
            try:
                while left:
                    if await self._allows(user, namespace := left.pop()):
                        allowed.add(namespace)
            finally:
                left.clear()

        await asyncio.gather(*(work() for _ in range(_SURVEY_WORKERS)))
        return frozenset(allowed)

    async def _allows(self, user: User, namespace: str) -> bool:
        attributes = {"namespace": namespace, "verb": "list", "version": "v1", "resource": "pods"}
        return await self._has_right(user, attributes)

    async def _has_right(self, user: User, attributes: Mapping[str, str]) -> bool:
        subject = {"user": user.username, "uid": user.uid, "groups": user.groups, "extra": user.extra}
        return (await self._review(_ACCESS_REVIEW, subject | {"resourceAttributes": attributes})).allowed

    async def _review(self, kind: Kind[None], spec: Mapping[str, Any]) -> _ReviewStatus:
        body = {"apiVersion": kind.api_version, "kind": kind.name, "spec": spec}
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS), self._semaphores[kind.name]:
                reply = await self._client.request("POST", kind_path(kind), body=body)
            status = msgspec.json.decode(reply, type=_Review).status
        except FAILURES as failure:
            raise self._unavailable(kind, failure) from None
        self._last_errors.pop(kind.name, None)
        return status

    def _unavailable(self, kind: Kind[None], failure: Exception) -> RefusedError:
        """Log a failed review, once for each new error, and return the 503 that the user gets."""
        # The API server's own words are left out, since they may quote the request, and with it a token.
        error = f"status {failure.status}" if isinstance(failure, ApiError) else describe(failure)
        if isinstance(failure, ApiError) and failure.status == HTTPStatus.FORBIDDEN:
            why = f"its role may not create {kind.plural}, which the chart's api.enabled and deploy/rbac.yaml allow"
        else:
            why = f"the API server has not answered a {kind.name}; try again"
        if self._last_errors.get(kind.name) != error:
            self._last_errors[kind.name] = error
            log.warning("questions are refused", extra={"why": why, "error": error})
        return RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, f"Moorage cannot check who may see what: {why}")


# Kubernetes cannot list the namespaces in which a user has a right, so up to this many are tried one by one.
MAX_SURVEYED = 200

_BEARER = re.compile(r"bearer +([!-~]+)", re.IGNORECASE | re.ASCII)
_NAMESPACE = re.compile(r"[-a-z0-9]{1,63}")


class Authorizer:
    """Works out what a user may see. `namespaces` returns the names of all the cluster's."""

    def __init__(self, reviews: ReviewClient, namespaces: Callable[[], Collection[str]]) -> None:
        self.reviews = reviews
        self._namespaces = namespaces

    async def by_token(self, request: web.Request, namespace: str) -> Visibility:
        """The `Authorize` of a server that takes bearer tokens."""
        if not (bearer := _BEARER.fullmatch(request.headers.get("Authorization", ""))):
            raise RefusedError(HTTPStatus.UNAUTHORIZED, "give a Kubernetes token, as Authorization: Bearer TOKEN")
        if (user := await self.reviews.authenticate(bearer[1])) is None:
            raise RefusedError(HTTPStatus.UNAUTHORIZED, "the API server does not accept this token")
        return await self.visibility(user, namespace)

    async def visibility(self, user: User, namespace: str) -> Visibility:
        """Return what the user may see, or raise RefusedError if that is nothing or excludes `namespace`."""
        if await self.reviews.may_list_pods(user, ""):
            return EVERYTHING
        # Whether the namespace exists is not checked, so that a refusal does not reveal it.
        if namespace and not (_NAMESPACE.fullmatch(namespace) and await self.reviews.may_list_pods(user, namespace)):
            raise _forbidden(user, f"in the namespace {namespace!r}")
        named = frozenset([namespace] if namespace else ())
        known = self._namespaces()
        if 0 < len(known) <= MAX_SURVEYED:
            if allowed := named | await self.reviews.survey(user, known):
                return Visibility(allowed)
            raise _forbidden(user, "in any namespace")
        if named:
            return Visibility(named)
        if not known:
            raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, "Moorage has yet to list the namespaces; try again")
        raise NamespaceNeededError(
            HTTPStatus.FORBIDDEN,
            f"the user {user.username!r} may not list pods in the whole cluster, which has too many namespaces to try "
            "each; name one, with --namespace or namespace=",
        )


def _forbidden(user: User, where: str) -> RefusedError:
    return RefusedError(HTTPStatus.FORBIDDEN, f"the user {user.username!r} may not list pods {where}")
