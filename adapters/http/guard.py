"""Lets a Kubernetes user see the namespaces in which they may list pods."""

import re
from collections.abc import Callable, Collection
from http import HTTPStatus

from aiohttp import web

from moorage.adapters.http.access import NamespaceNeededError
from moorage.adapters.http.reviews import Reviews, User
from moorage.core.insight.questions import RefusedError
from moorage.core.visibility import EVERYTHING, Visibility

# Kubernetes cannot say where a user has a right, only whether they have it in one place.
MOST_SURVEYED = 200

_BEARER = re.compile(r"bearer +([!-~]+)", re.IGNORECASE | re.ASCII)
_NAMESPACE = re.compile(r"[-a-z0-9]{1,63}")


class Guard:
    def __init__(self, reviews: Reviews, namespaces: Callable[[], Collection[str]]) -> None:
        self._reviews = reviews
        self._namespaces = namespaces

    async def by_token(self, request: web.Request, namespace: str) -> Visibility:
        if not (bearer := _BEARER.fullmatch(request.headers.get("Authorization", ""))):
            raise RefusedError(HTTPStatus.UNAUTHORIZED, "give a Kubernetes token, as Authorization: Bearer TOKEN")
        if (user := await self._reviews.owner(bearer[1])) is None:
            raise RefusedError(HTTPStatus.UNAUTHORIZED, "the API server does not accept this token")
        return await self.visibility(user, namespace)

    async def visibility(self, user: User, namespace: str) -> Visibility:
        if await self._reviews.may_list_pods(user, ""):
            return EVERYTHING
        # Whether it exists is not looked at, so a refusal cannot tell.
        if namespace and not (_NAMESPACE.fullmatch(namespace) and await self._reviews.may_list_pods(user, namespace)):
            raise _forbidden(user, f"in the namespace {namespace!r}")
        named, known = frozenset([namespace] if namespace else ()), self._namespaces()
        if 0 < len(known) <= MOST_SURVEYED:
            if allowed := named | await self._reviews.survey(user, known):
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
