"""The HTTPS server of the admission and conversion webhooks."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web

from moorage.adapters.kubernetes.client import Client
from moorage.adapters.listening import listening
from moorage.adapters.tls.rotation import CertificateRotator
from moorage.adapters.webhook.address import CONVERT_PATH, FAIL_OPEN
from moorage.adapters.webhook.ca_bundle import ca_bundle_targets
from moorage.adapters.webhook.configuration import names
from moorage.adapters.webhook.lookups import Listings, Namespaces, Owners
from moorage.adapters.webhook.pod_mutation import ListObjects
from moorage.adapters.webhook.reviews import AdmissionRequest, UnreadableError, answer_admission, answer_conversion
from moorage.adapters.webhook.rivals import HasRival, Rivals, no_rival
from moorage.adapters.webhook.steps import NamespaceLabels, steps
from moorage.adapters.webhook.submitting_jobs import ReadOwner
from moorage.core.policy import Policy

log = logging.getLogger(__name__)

# The API server takes no object over 3 MiB, and an update brings two. A conversion can hold a whole list.
LARGEST_ADMISSION, LARGEST_CONVERSION = 8 * 2**20, 32 * 2**20
_IF_UNCALLED = "nothing calls the webhook yet; apply the output of `moorage webhooks`"


@asynccontextmanager
async def serving_webhooks(
    host: str, port: int, client: Client, policy: Policy, temp_dir: Path
) -> AsyncIterator[Callable[[], bool]]:
    """Serve them, and yield their readiness check.

    They do not depend on the controller, whose first lists may need a conversion.
    """
    rotator = CertificateRotator(client, ca_bundle_targets(policy), temp_dir, _IF_UNCALLED)
    lookups = Namespaces(client).labels, Owners(client).read, Listings(client, policy).objects
    app = application(policy, *lookups, Rivals(client, policy).has_rival)
    async with listening(app, host, port, rotator.context) as address, asyncio.TaskGroup() as tasks:
        log.info("serving webhooks", extra=address)
        rotating = tasks.create_task(rotator.run())
        yield rotator.is_ready
        rotating.cancel()


def application(
    policy: Policy,
    namespace_labels: NamespaceLabels,
    read_owner: ReadOwner,
    list_objects: ListObjects,
    has_rival: HasRival = no_rival,
) -> web.Application:
    """Route each webhook's path to its step."""

    async def convert(body: bytes) -> dict[str, Any]:
        return answer_conversion(body, policy)

    async def refuse_unknown(request: AdmissionRequest, manifest: dict[str, Any]) -> None:
        """Refuse a webhook that this replica's policy lacks, as during a rollout that adds a system.

        To allow the object would let it bypass that system's quota.
        """
        raise UnreadableError("this replica of Moorage was started without what this needs; try again")

    app, own = web.Application(), sorted(names(policy))
    for path, step in steps(policy, namespace_labels, read_owner, list_objects, has_rival).items():
        for each in (path, *(f"{path}/{name}" for name in own)):
            app.router.add_post(each, _handler(partial(answer_admission, step=step), LARGEST_ADMISSION))
        other = step if path in FAIL_OPEN else refuse_unknown
        app.router.add_post(f"{path}/{{name}}", _handler(partial(answer_admission, step=other), LARGEST_ADMISSION))
    app.router.add_post(CONVERT_PATH, _handler(convert, LARGEST_CONVERSION))
    return app


def _handler(
    answer: Callable[[bytes], Awaitable[dict[str, Any]]], largest: int
) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handle(request: web.Request) -> web.Response:
        # aiohttp would find out only by reading that much.
        if (request.content_length or 0) > largest:
            raise web.HTTPRequestEntityTooLarge(largest, request.content_length or 0)
        try:
            review = await answer(await request.clone(client_max_size=largest).read())
        except (msgspec.DecodeError, UnicodeError, RecursionError, web.RequestPayloadError, ConnectionError) as error:
            raise web.HTTPBadRequest(text=f"the body is not a review: {error}\n") from None
        return web.Response(body=msgspec.json.encode(review), content_type="application/json")

    return handle
