"""The routes of the subresources that plugins serve through `--api`, with their groups' discovery documents."""

from collections.abc import Callable, Sequence
from functools import partial
from http import HTTPStatus
from typing import Any

from aiohttp import web

from moorage.adapters.http.api import Ask, with_status_errors
from moorage.adapters.http.authz import ReviewClient, User
from moorage.core.framework.exports import Subresource
from moorage.core.insight.questions import AskSubresource, RefusedError
from moorage.core.visibility import EVERYTHING, Visibility

_NAME = "[-a-z0-9.]{1,253}"


def add_subresources(
    app: web.Application,
    served: Sequence[Subresource],
    ask: Ask,
    identify: Callable[[web.Request], User],
    reviews: ReviewClient,
) -> None:
    """Serve each to the users whom RBAC lets `get` it. The right to list pods counts for nothing here."""

    async def answer(subresource: Subresource, request: web.Request) -> web.StreamResponse:
        user, namespace, name = identify(request), request.match_info.get("namespace", ""), request.match_info["name"]
        group, _, version = subresource.api_version.partition("/")
        attributes = {"verb": "get", "group": group, "version": version, "namespace": namespace, "name": name}
        if not await reviews.may(
            user, attributes | {"resource": subresource.resource, "subresource": subresource.name}
        ):
            what = f"{subresource.resource}/{subresource.name} of {name!r}"
            raise RefusedError(HTTPStatus.FORBIDDEN, f"the user {user.username!r} may not get {what}")
        question = AskSubresource(
            api_version=subresource.api_version,
            plural=subresource.resource,
            subresource=subresource.name,
            namespace=namespace,
            name=name,
            query=dict(request.query),
        )
        body = await ask(question, Visibility(frozenset([namespace])) if namespace else EVERYTHING)
        return web.Response(body=body, content_type="application/json", headers={"Cache-Control": "no-store"})

    async def discover(api_version: str, request: web.Request) -> web.StreamResponse:
        identify(request)
        resources = [entry for each in served if each.api_version == api_version for entry in _discovered(each)]
        listed = {"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": api_version, "resources": resources}
        return web.json_response(listed)

    for each in served:
        scope = f"/namespaces/{{namespace:{_NAME}}}" if each.namespaced else ""
        path = f"/apis/{each.api_version}{scope}/{each.resource}/{{name:{_NAME}}}/{each.name}"
        app.router.add_get(path, with_status_errors(partial(answer, each)))
    for api_version in {each.api_version for each in served}:
        app.router.add_get(f"/apis/{api_version}", with_status_errors(partial(discover, api_version)))


def _discovered(served: Subresource) -> list[dict[str, Any]]:
    """List it below a resource without verbs, so that the namespace controller finds nothing to delete."""
    shared = {"singularName": "", "namespaced": served.namespaced, "kind": served.kind}
    return [
        {"name": served.resource, "verbs": [], **shared},
        {"name": f"{served.resource}/{served.name}", "verbs": ["get"], **shared},
    ]
