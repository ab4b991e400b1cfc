"""What receives telemetry in tests."""

import asyncio
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import yaml
from aiohttp import web
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from moorage.adapters.listening import listening
from tests.support.control_plane import free_port, running
from tests.support.kube import eventually
from tests.support.programs import conda_programs, skipping_if_missing
from tests.support.scene import Scene

MONITORING = Path(__file__).parents[2] / "deploy" / "monitoring"


class ListenedScene(Scene):
    def __init__(self, listener, *objects, **options):
        self.listener = listener
        super().__init__(*objects, **options)

    def record(self, event):
        before = self.state
        super().record(event)
        self.listener.saw(self.records[-1], before, self.state)

    def plan(self):
        while decision := self.planner.decide(self.state, self.now):
            self.record(decision)


def text_of(holder):
    return {each.key: each.value.string_value for each in holder.attributes}


class Collector:
    """It decodes OTLP by the official protobufs."""

    def __init__(self):
        self.spans, self.metrics, self.env = [], {}, {}
        self.requests = 0
        self.answering = asyncio.Event()
        self.answering.set()

    async def receive(self, request):
        body, self.requests = await request.read(), self.requests + 1
        await self.answering.wait()
        if request.match_info["signal"] == "traces":
            for source in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.spans.extend(span for scope in source.scope_spans for span in scope.spans)
        else:
            for source in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                self.metrics |= {metric.name: metric for scope in source.scope_metrics for metric in scope.metrics}
        return web.Response()

    def about(self, workload):
        return [span for span in self.spans if text_of(span).get("moorage.workload") == workload]

    async def span(self, workload, name):
        async def found():
            return [span for span in self.about(workload) if span.name == name]

        return (await eventually(found))[-1]


@asynccontextmanager
async def collecting():
    collector, app = Collector(), web.Application(client_max_size=2**26)
    app.router.add_post("/v1/{signal}", collector.receive)
    async with listening(app, "127.0.0.1", 0) as address:
        collector.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{address['port']}",
            "OTEL_BSP_SCHEDULE_DELAY": "100",
        }
        yield collector
        collector.answering.set()


def samples(exposition):
    """Give each value by its name and then its labels' values, in the order of the labels' names."""
    found = (sample for family in text_string_to_metric_families(exposition) for sample in family.samples)
    return {(each.name, *(value for _, value in sorted(each.labels.items()))): each.value for each in found}


class Prometheus:
    def __init__(self, session):
        self._session = session

    async def get(self, path, **params):
        """Return None while it starts."""
        try:
            async with self._session.get(f"/api/v1/{path}", params=params) as response:
                assert response.status in (200, 503), await response.text()
                return (await response.json())["data"] if response.status == 200 else None
        except aiohttp.ClientConnectionError:
            return None

    async def values(self, query):
        found = await self.get("query", query=query) or {"result": []}
        return [float(each["value"][1]) for each in found["result"] if each["value"][1] != "NaN"]


@asynccontextmanager
async def prometheus_scraping(port, folder):
    with skipping_if_missing():
        program = conda_programs(["prometheus"], ["prometheus"])["prometheus"]
    target = {"targets": [f"127.0.0.1:{port}"], "labels": {"namespace": "moorage-system"}}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(MONITORING / "alerts.yaml")],
        "scrape_configs": [{"job_name": "moorage", "static_configs": [target]}],
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    command = [program, "--config.file=prometheus.yaml", "--storage.tsdb.path=tsdb", f"--web.listen-address={address}"]
    with running(command, folder / "prometheus.log", cwd=folder):
        async with aiohttp.ClientSession(f"http://{address}") as session:
            yield Prometheus(session)
