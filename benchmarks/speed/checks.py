"""What a watch sees of the binds, and what must hold after them."""

import time
from collections import Counter
from contextlib import asynccontextmanager

import click
import msgspec

from moorage.core.model.quantity import parse_thousandths
from tests.support.kube import Kube, eventually


class _Metadata(msgspec.Struct):
    name: str = ""


class _Object(msgspec.Struct):
    metadata: _Metadata


class _Change(msgspec.Struct):
    type: str
    object: _Object


@asynccontextmanager
async def watching_binds(kube: Kube):
    version = (await kube.request("GET", "/api/v1/pods", limit="1"))["metadata"]["resourceVersion"]
    bound = {"watch": "true", "fieldSelector": "spec.nodeName!=", "resourceVersion": version}
    async with kube.session.get("/api/v1/pods", params=bound) as watch:
        yield watch


async def sightings(watch, count: int, change_type: str = "ADDED") -> dict[str, float]:
    """Return when the watch showed such a change to each of so many objects, in that order."""
    times, decode = {}, msgspec.json.Decoder(_Change).decode
    async for line in watch.content:
        if (change := decode(line)).type == change_type:
            times.setdefault(change.object.metadata.name, time.monotonic())
        if len(times) == count:
            return times
    raise click.ClickException(f"the watch ended after {len(times)} changes")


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


async def check_placement(kube: Kube) -> None:
    """No node is oversold, and no two replicas that shun each other share one."""
    offered = {node["metadata"]["name"]: node["status"]["allocatable"] for node in await kube.items("Node")}
    used, replicas = Counter(), Counter()
    for pod in await kube.items("Pod"):
        spec = pod["spec"]
        for resource, quantity in (spec["containers"][0]["resources"]["requests"] | {"pods": "1"}).items():
            used[spec["nodeName"], resource] += parse_thousandths(quantity)
        if "podAntiAffinity" in spec.get("affinity", ()):
            replicas[spec["nodeName"], pod["metadata"]["labels"]["app"]] += 1
    if oversold := [key for key, amount in used.items() if amount > parse_thousandths(offered[key[0]].get(key[1], 0))]:
        raise click.ClickException(f"oversold: {oversold}")
    if together := [key for key, count in replicas.items() if count > 1]:
        raise click.ClickException(f"not kept apart: {together}")
