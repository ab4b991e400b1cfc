"""List and watch, when the API server is slow, forgetful or gone."""

import asyncio
from contextlib import AsyncExitStack

import msgspec
import pytest

from moorage.adapters.kubernetes import list_watch, watcher
from moorage.adapters.kubernetes.client import connect
from moorage.adapters.kubernetes.suspended import SuspendedJobs
from moorage.adapters.kubernetes.watcher import KubernetesWatcher
from moorage.adapters.stores.sqlite import SqliteStore
from moorage.adapters.testing import NodeBuilder, PodBuilder
from moorage.core.api import POD, Deleted, Kind
from moorage.core.decode.decoder import Decoder
from tests.support.kube import eventually
from tests.support.proxy import refusal

NODE = NodeBuilder("n1").allocatable(cpu=4)


async def test_nothing_is_decided_before_every_kind_is_listed(kube, start, proxy):
    release = asyncio.Event()

    async def held(call, forward):
        await release.wait()
        return await forward()

    proxy.inject("list nodes", held)
    await kube.create(NODE, PodBuilder("p"))
    scheduler = await start(via=proxy, ready=False)
    await scheduler.says("listed", kind="Pod")
    assert (await scheduler.status("/healthz"), await scheduler.status("/readyz")) == (200, 503)

    release.set()
    await kube.bound("p")
    assert not scheduler.logged("waiting")
    await scheduler.ready()


async def test_lists_are_paged_and_survive_throttling_and_an_expired_page(kube, start, proxy):
    count = list_watch.PAGE_SIZE + 1
    await kube.create([NodeBuilder(f"n{index:03}") for index in range(count)], at_once=32)
    await kube.create(PodBuilder("p").node_selector("kubernetes.io/hostname", f"n{count - 1}"))
    for fault in (lambda call, forward: forward(), refusal(429, **{"Retry-After": "1"}), refusal(410)):
        proxy.inject("list nodes", fault)
    await start(via=proxy)

    assert await kube.bound("p") == [f"n{count - 1}"]
    calls = proxy.seen("list nodes")
    assert ["continue" in call.query for call in calls] == [False, True, True, False, True]
    assert calls[2].time - calls[1].time >= 0.99


@pytest.mark.parametrize("inside_the_stream", [False, True], ids=["410 as a status", "410 inside the stream"])
async def test_a_relist_turns_what_vanished_or_changed_uid_into_deletions(plane, kube, start, proxy, inside_the_stream):
    hog = PodBuilder("vanishes").requests(cpu=2).on("n1")
    old = await kube.create(hog, hog.named("reborn"), NODE, PodBuilder("waiter").requests(cpu=3))
    scheduler = await start(via=proxy)
    await kube.waiting("waiter")

    async def behind_its_back(call, forward):
        await kube.delete_pod("vanishes")
        await kube.delete_pod("reborn")
        await kube.create(hog.named("reborn").requests(cpu=1))
        if not inside_the_stream:
            return await refusal(410)(call, forward)
        # A new API server has no memory of the version that the watch resumes from.
        plane.stop_api_server()
        await asyncio.to_thread(plane.start_api_server)
        return await forward()

    await proxy.cut_watch("watch pods", then=behind_its_back)
    await scheduler.says("placed")
    assert await kube.bound("waiter") == ["n1"]
    await scheduler.stop()

    assert len(proxy.seen("list pods")) >= 2
    with SqliteStore.for_reading(scheduler.data_dir) as store:
        deleted = {record.event.uid for record in store.records(after=0) if isinstance(record.event, Deleted)}
    assert deleted == {pod["metadata"]["uid"] for pod in old[:2]}


async def test_a_broken_watch_backs_off_and_resumes_without_a_relist(kube, start, proxy):
    await kube.create(NODE)
    scheduler = await start(via=proxy)
    await proxy.cut_watch("watch pods", then=refusal(503), times=3)
    await scheduler.ready(False)
    await kube.create(PodBuilder("p"))

    await kube.bound("p")
    assert len(proxy.seen("list pods")) == 1
    times = [call.time for call in proxy.seen("watch pods")]
    assert times[4] - times[3] >= 0.79


async def test_it_outlives_the_api_server(plane, kube, start):
    await kube.create(NODE)
    scheduler = await start()
    plane.stop_api_server()
    try:
        await scheduler.ready(False)
        assert await scheduler.status("/healthz") == 200
    finally:
        await asyncio.to_thread(plane.start_api_server)
    await kube.create(PodBuilder("p"))
    assert await kube.bound("p") == ["n1"]


class Notebook:
    """An observer that keeps what it is told."""

    def __init__(self):
        self.objects = None

    async def listing(self, objects):
        pass

    async def listed(self, kind, objects):
        self.objects = {each.name: each for each in objects}

    def changed(self, observed):
        self.objects[observed.name] = observed

    def deleted(self, observed):
        del self.objects[observed.name]

    def connected(self, kind, connected):
        pass

    async def holds(self, *names):
        await eventually(lambda: asyncio.sleep(0, self.objects is not None and sorted(self.objects) == list(names)))


@pytest.fixture
async def watch():
    async with AsyncExitStack() as stack:

        async def watch(kubeconfig, kind):
            notebook, client = Notebook(), await stack.enter_async_context(connect(kubeconfig))
            stack.callback(
                asyncio.create_task(KubernetesWatcher(client, SuspendedJobs()).watch(Decoder(kind), notebook)).cancel
            )
            return notebook

        yield watch


async def test_a_bookmark_moves_the_point_to_resume_from(kube, proxy, watch, monkeypatch):
    """The API server sends one just before a watch times out."""
    monkeypatch.setattr(watcher, "_VITAL_WATCH_SECONDS", (4, 4))

    async def only_ours(call, forward):
        call.query["labelSelector"] = "ours"
        return await forward()

    proxy.inject("watch pods", only_ours)
    notebook = await watch(proxy.kubeconfig, POD)
    await notebook.holds()
    (unseen,) = await kube.create(PodBuilder("unseen"))

    await eventually(lambda: asyncio.sleep(0, len(proxy.seen("watch pods")) > 1))
    assert int(proxy.seen("watch pods")[1].query["resourceVersion"]) >= int(unseen["metadata"]["resourceVersion"])
    assert (notebook.objects, len(proxy.seen("list pods"))) == ({}, 1)


async def test_a_line_may_be_larger_than_any_buffer(plane, kube, watch):
    notebook = await watch(plane.moorage_kubeconfig, POD)
    await notebook.holds()
    # Each of these characters takes six in JSON.
    await kube.create(
        PodBuilder("p").merge({"spec": {"containers": [{"name": "big", "image": "x", "args": ["<" * 900_000]}]}})
    )
    await notebook.holds("p")


async def test_a_kind_is_picked_up_when_its_crd_appears_and_dropped_when_it_goes(plane, kube, watch):
    class Spec(msgspec.Struct):
        price: int

    class Tariff(msgspec.Struct):
        spec: Spec

    notebook = await watch(
        plane.admin_kubeconfig, Kind("example.com/v1", "Tariff", "tariffs", schema=Tariff, namespaced=False)
    )
    await notebook.holds()

    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    spec = {
        "group": "example.com",
        "scope": "Cluster",
        "names": {"kind": "Tariff", "plural": "tariffs"},
        "versions": versions,
    }
    crds = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    await kube.request("POST", crds, {"metadata": {"name": "tariffs.example.com"}, "spec": spec})

    async def established():
        conditions = (await kube.request("GET", f"{crds}/tariffs.example.com"))["status"]["conditions"] or []
        return ("Established", "True") in [(each["type"], each["status"]) for each in conditions]

    await eventually(established)
    for name, price in (("day", 3), ("typo", "three")):
        await kube.create(
            {"apiVersion": "example.com/v1", "kind": "Tariff", "metadata": {"name": name}, "spec": {"price": price}}
        )
    await notebook.holds("day", "typo")
    assert notebook.objects["day"].body == Tariff(Spec(3))
    assert notebook.objects["typo"].problem == "spec.price: expected `int`, got `str`"

    await kube.request("DELETE", f"{crds}/tariffs.example.com")
    await notebook.holds()
