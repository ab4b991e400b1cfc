"""The one path for writes, through the real executor, against the model of an API server."""

import random
import time
from types import SimpleNamespace

import pytest

from moorage.adapters.kubernetes.executor import KubernetesExecutor
from moorage.adapters.kubernetes.suspended import SuspendedJobs
from moorage.adapters.testing import NodeBuilder, PodBuilder
from moorage.adapters.testing.scenario import policy_with
from moorage.core.api import Cause, Kind, Preparer, Progress, Write, hookimpl, set_path
from moorage.core.control.informer import Informer
from moorage.core.control.prebind import PreBinder, PreBindRun
from moorage.core.control.state_store import StateStore
from moorage.core.control.writes import send
from moorage.core.fold.jobs.mutations import Changed
from moorage.core.ports import ObjectRef, ObjectWrite, WriteError
from tests.support.full_cluster.api_server import ApiServer
from tests.support.full_cluster.client import Client, Webhooks
from tests.support.scene import Scene

CLAIM = Kind("example.com/v1", "DeviceClaim", "deviceclaims")
STATUS = {"usage": {"cpu": 1, "gpu": 1}, "other": 1}


class Cluster:
    """An API server with one claim, and an executor that writes to it."""

    def __init__(self):
        self.api, self.webhooks = ApiServer(), Webhooks()
        metadata = {"name": "c", "namespace": "default"}
        self.api.create({"kind": CLAIM.name, "metadata": metadata, "spec": {}, "status": STATUS}, "user")
        self.ref = ObjectRef(CLAIM, "default", "c", self.claim["metadata"]["uid"])
        self.executor = KubernetesExecutor(Client(self, [CLAIM], random.Random(0)), SuspendedJobs())

    @property
    def claim(self):
        return self.api.get(CLAIM.name, "c")


@pytest.fixture
async def cluster():
    return Cluster()


def set_size(manifest):
    if manifest["spec"].get("size") == 2:
        return None
    manifest["spec"]["size"] = 2
    return Changed.OBJECT


async def test_an_update_that_meets_a_conflict_keeps_the_other_write(cluster):
    def change(manifest):
        cluster.api.patch(cluster.claim, {"spec": {"theirs": True}}, "user")
        return set_size(manifest)

    assert await send(cluster.executor, ObjectWrite("update", cluster.ref, change=change))
    assert cluster.claim["spec"] == {"theirs": True, "size": 2}


async def test_an_update_gives_up_on_endless_conflicts(cluster):
    def change(manifest):
        cluster.api.patch(cluster.claim, {"spec": {"theirs": cluster.api.version}}, "user")
        return set_size(manifest)

    with pytest.raises(WriteError, match="keeps changing"):
        await send(cluster.executor, ObjectWrite("update", cluster.ref, change=change))


async def test_a_dry_run_writes_nothing_but_meets_refusals(cluster):
    write = ObjectWrite("update", cluster.ref, change=set_size, dry_run=True)
    assert not await send(cluster.executor, write)
    assert cluster.claim["spec"] == {}
    cluster.webhooks.take_down(CLAIM.plural, 60)
    with pytest.raises(WriteError, match="webhook"):
        await send(cluster.executor, write)


@pytest.mark.parametrize(
    ("overwrite", "status"),
    [
        ("keys", {"usage": {"cpu": 2, "gpu": 1}, "other": 1}),
        ("fields", {"usage": {"cpu": 2}, "other": 1}),
        ("all", {"usage": {"cpu": 2}}),
    ],
)
async def test_a_merge_into_a_status_overwrites_as_much_as_it_says_of_the_right_object(cluster, overwrite, status):
    write = ObjectWrite("merge", cluster.ref, {"usage": {"cpu": 2}}, status=True, overwrite=overwrite)
    with pytest.raises(WriteError):
        await send(cluster.executor, write._replace(target=cluster.ref._replace(uid="another")))
    assert cluster.claim["status"] == STATUS
    await send(cluster.executor, write)
    assert cluster.claim["status"] == status


@pytest.mark.parametrize(("verb", "change"), [("update", set_size), ("delete", None)])
async def test_another_object_of_the_same_name_is_left_alone(cluster, verb, change):
    before = cluster.claim
    await send(cluster.executor, ObjectWrite(verb, cluster.ref._replace(uid="another"), change=change))
    assert cluster.claim == before


async def test_only_a_background_merge_may_find_its_object_gone(cluster):
    write = ObjectWrite("merge", cluster.ref._replace(name="gone"), {"spec": {}})
    await send(cluster.executor, write._replace(background=True))
    with pytest.raises(WriteError, match="404"):
        await send(cluster.executor, write)


async def test_a_preparer_writes_both_an_object_and_its_status_before_the_bind(cluster):
    def protect(claim):
        claim["metadata"]["finalizers"] = ["example.com/in-use"]

    def allocate(claim):
        set_path(claim, ("status", "allocation"), "gpu-0")
        claim["spec"]["ignored"] = True

    def prepare(pod, site):
        if "allocation" in cluster.claim["status"] and "finalizers" in cluster.claim["metadata"]:
            return Progress()
        writes = [
            Write(CLAIM, "c", "default", edit=protect, undone="the finalizer was removed"),
            Write(CLAIM, "c", "default", edit=allocate, status=True, undone="the allocation was removed"),
        ]
        return Progress(Cause("WaitingForDevice", "its claim is not allocated"), writes)

    preparer = Preparer(prepare, when=lambda pod: True, seconds=30)
    policy = policy_with(plugins={"devices": SimpleNamespace(moorage_preparers=hookimpl(lambda: [preparer]))})
    scene = Scene(NodeBuilder("n"), PodBuilder("p"), policy=policy)
    scene.plan()
    store = StateStore(scene.state, policy, None, time.time)
    prebinder = PreBinder(policy, store, Informer(store, ()), cluster.executor)

    assert await PreBindRun(prebinder, scene.records[-1].event.bindings).run(lambda: True, lambda: True, lambda: None)
    assert cluster.claim["status"] == {**STATUS, "allocation": "gpu-0"}
    assert cluster.claim["metadata"]["finalizers"] == ["example.com/in-use"]
    assert cluster.claim["spec"] == {}


def test_a_status_cannot_be_created():
    with pytest.raises(ValueError, match="needs an edit"):
        Write(CLAIM, "c", create={}, status=True, undone="")
