"""What the API server asks of an aggregated API about itself."""

from collections.abc import Callable

from aiohttp import web

from moorage.adapters.http.api import refusing
from moorage.core.insight.questions import GROUP, PREFIX, VERSION, AskWhatIf

# Clients complain of an empty list. The other questions are left out, or `kubectl get workloads` could land here.
# The garbage collector and the namespace controller pass over what cannot be listed and deleted.
_RESOURCE = {"name": AskWhatIf.resource, "singularName": "", "namespaced": False, "kind": "WhatIf", "verbs": ["create"]}
_DOCUMENTS = {
    PREFIX: {
        "kind": "APIResourceList",
        "apiVersion": "v1",
        "groupVersion": f"{GROUP}/{VERSION}",
        "resources": [_RESOURCE],
    },
    # Without them, the API server would keep asking, and log an error each time.
    "/openapi/v2": {"swagger": "2.0", "info": {"title": "Moorage", "version": VERSION}, "paths": {}},
    "/openapi/v3": {"paths": {}},
}


def add_discovery(app: web.Application, identify: Callable[[web.Request], object]) -> None:
    """Any user may have them, as with Kubernetes' own."""

    async def send(request: web.Request) -> web.StreamResponse:
        identify(request)
        return web.json_response(_DOCUMENTS[request.path])

    for path in _DOCUMENTS:
        app.router.add_get(path, refusing(send))
