"""The lists that the webhook makes for outfitters, when the API server fails."""

import asyncio

import pytest

from moorage.adapters.kubernetes.client import ApiError
from moorage.adapters.webhook.lookups import Listings
from moorage.adapters.webhook.reviews import UnreadableError
from moorage.plugins.gpus.runtime import RUNTIME_CLASS
from tests.support.scene import default_policy

NVIDIA = b'{"items": [{"metadata": {"name": "nvidia"}}]}'


class Replying:
    """A client that gives these replies in turn, and raises those that are errors."""

    def __init__(self, *replies):
        self._replies = iter(replies)

    async def request(self, method, path):
        await asyncio.sleep(0)
        if isinstance(reply := next(self._replies), Exception):
            raise reply
        return reply


async def test_a_failure_refuses_the_pod_only_while_nothing_was_ever_listed():
    down = ApiError(500, "etcd is down")
    listings = Listings(Replying(down, NVIDIA, down), default_policy())
    with pytest.raises(UnreadableError, match="cannot list runtimeclasses"):
        await listings.objects(RUNTIME_CLASS)
    assert [list(await listings.objects(RUNTIME_CLASS)) for _ in range(2)] == [["nvidia"]] * 2


async def test_a_forbidden_kind_has_no_objects():
    assert await Listings(Replying(ApiError(403, "forbidden")), default_policy()).objects(RUNTIME_CLASS) == {}


async def test_a_burst_of_pods_makes_one_request():
    listings = Listings(Replying(NVIDIA), default_policy())
    found = await asyncio.gather(*(listings.objects(RUNTIME_CLASS) for _ in range(3)))
    assert list(map(list, found)) == [["nvidia"]] * 3
