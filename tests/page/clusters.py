"""Simulated clusters, whose logs are served by the real API. Their time starts in 1970, far from the browser's."""

from contextlib import asynccontextmanager

from aiohttp import web

from moorage.adapters.http.access import open_to_this_machine
from moorage.adapters.http.api import add_api
from moorage.adapters.http.page import add_page
from moorage.adapters.listening import listening
from moorage.adapters.query_worker.client import query_worker
from moorage.adapters.testing import NodeBuilder, PodBuilder, QueueBuilder
from tests.support.insight import arrivals_of, logged

MODEL = "nvidia.com/gpu.product"


def gpu_node(name, model="A100", gpus=8):
    return NodeBuilder(name).allocatable(cpu=64, memory="512Gi", gpus=gpus).label(MODEL, model)


def pod(name, queue, namespace="lab", *, on="A100", **requests):
    return PodBuilder(name, namespace).queue(queue).requests(cpu=4, **requests).node_selector(MODEL, on)


def laboratory():
    """`train` waits for `warmup` from 100 s to 400 s. From 600 s, `tune` waits for quota and `giant` for a node."""
    return [
        gpu_node("a100-0"),
        gpu_node("a100-1"),
        gpu_node("t4-0", "T4", 4),
        NodeBuilder("cpu-0").allocatable(cpu=32, memory="128Gi"),
        QueueBuilder("research").guarantee(gpus=12),
        QueueBuilder("vision").spec(parent="research").guarantee(gpus=6).limit(gpus=8),
        QueueBuilder("language").spec(parent="research").guarantee(gpus=4),
        QueueBuilder("serving").guarantee(gpus=4),
        pod("warmup", "vision", gpus=8).runs_for(400),
        pod("train", "vision", gpus=8).arrives(100).time_limit("1h"),
        pod("notebook", "language", on="T4").gpu_fraction(0.5),
        pod("tune", "vision", gpus=2).arrives(600),
        pod("giant", "serving", "shop", on="T4", gpus=6).arrives(600),
    ]


class Cluster:
    """One answering process serves it throughout, whichever servers and gates come and go."""

    def __init__(self, log, ask):
        self._log, self._ask = log, ask

    def run(self, *objects, until):
        self._log.simulation.expect(arrivals_of(objects, self._log.simulation.policy))
        self._log.run(until)

    @asynccontextmanager
    async def served(self, gate=open_to_this_machine, port=0):
        """Give the page's origin."""
        app = web.Application()
        add_api(app, self._ask, gate)
        add_page(app)
        async with listening(app, "127.0.0.1", port) as address:
            yield f"http://127.0.0.1:{address['port']}"


@asynccontextmanager
async def cluster_of(directory, *objects, until=1800):
    with logged(directory, *objects) as log:
        log.run(until)
        async with query_worker(log.address, lambda: log.now) as worker:
            yield Cluster(log, worker.ask)
