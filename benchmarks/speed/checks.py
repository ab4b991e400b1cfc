"""What a watch sees of the binds, and what must hold after them."""

import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

import click
import msgspec

from benchmarks.speed.clusters import HOSTNAME, ZONE, ZONES
from moorage.core.model.quantity import parse_thousandths
from tests.support.kube import Kube, eventually


class _Metadata(msgspec.Struct, rename="camel"):
    name: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None


class _Object(msgspec.Struct):
    metadata: _Metadata


class _Change(msgspec.Struct):
    type: str
    object: _Object


_decode = msgspec.json.Decoder(_Change).decode


@asynccontextmanager
async def watching(kube: Kube, path: str, selector: str = ""):
    """Give the changes from now on. The server drops a watcher that lags, and it then goes on where it was."""
    version = (await kube.request("GET", path, limit="1"))["metadata"]["resourceVersion"]

    async def changes(version: str) -> AsyncIterator[_Change]:
        while True:
            params = {"watch": "true", "fieldSelector": selector, "resourceVersion": version}
            async with kube.session.get(path, params=params, raise_for_status=True) as watch:
                async for line in watch.content:
                    if (change := _decode(line)).type == "ERROR":
                        raise click.ClickException(f"the watch failed: {line.decode()}")
                    version = change.object.metadata.resource_version
                    yield change

    async with aclosing(changes(version)) as watch:
        yield watch


def watching_binds(kube: Kube):
    return watching(kube, "/api/v1/pods", "spec.nodeName!=")


async def sightings(watch: AsyncIterator[_Change], count: int, change_type: str = "ADDED") -> dict[str, float]:
    """Return when the watch showed such a change to each of so many objects, in that order."""
    times = {}
    while len(times) < count:
        if (change := await anext(watch)).type == change_type:
            times.setdefault(change.object.metadata.name, time.monotonic())
    return times


async def events_arrived(kube: Kube, count: int) -> float:
    """Return when there were so many Events."""

    async def enough() -> bool:
        page = await kube.request("GET", "/api/v1/namespaces/default/events", limit="1")
        return len(page["items"]) + page["metadata"].get("remainingItemCount", 0) >= count

    await eventually(enough, seconds=300, every=0.2)
    return time.monotonic()


async def check_told(kube: Kube, pod_count: int) -> None:
    told = {event["involvedObject"]["name"] for event in await kube.items("Event", fieldSelector="reason=Scheduled")}
    if len(told) != pod_count:
        raise click.ClickException(f"only {len(told)} pods have their Scheduled Event")


async def check_placement(kube: Kube, prefix: str = "") -> None:
    """Judge every constraint that the benchmarks' pods have. Only those whose names have the prefix count."""
    nodes = {node["metadata"]["name"]: node for node in await kube.items("Node")}
    used, services, faults = Counter(), defaultdict(list), []
    for pod in (pod for pod in await kube.items("Pod") if pod["metadata"]["name"].startswith(prefix)):
        spec, node = pod["spec"], nodes[pod["spec"]["nodeName"]]
        for resource, quantity in (spec["containers"][0]["resources"]["requests"] | {"pods": "1"}).items():
            used[spec["nodeName"], resource] += parse_thousandths(quantity)
        if not _may_run(spec, node):
            faults.append(f"{pod['metadata']['name']} may not run on its node")
        if "topologySpreadConstraints" in spec:
            services[pod["metadata"]["labels"]["app"]].append(node["metadata"]["labels"])
    for (name, resource), amount in used.items():
        if amount > parse_thousandths(nodes[name]["status"]["allocatable"].get(resource, 0)):
            faults.append(f"{name} is oversold in {resource}")
    faults += [f"{service} is not spread" for service, labels in services.items() if not _is_spread(labels)]
    if faults:
        raise click.ClickException(", ".join(faults[:10]))


def _may_run(spec: dict, node: dict) -> bool:
    tolerated = {each.get("key") for each in spec.get("tolerations", ())}
    is_selected = spec.get("nodeSelector", {}).items() <= node["metadata"]["labels"].items()
    return is_selected and all(taint["key"] in tolerated for taint in node["spec"].get("taints", ()))


def _is_spread(labels: list[dict]) -> bool:
    zones = Counter(each[ZONE] for each in labels).values()
    is_even = len(zones) == ZONES and max(zones) - min(zones) <= 1
    return is_even and len({each[HOSTNAME] for each in labels}) == len(labels)
