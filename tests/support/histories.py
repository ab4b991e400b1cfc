"""Histories to put in a store, as a controller would."""

from msgspec.structs import replace

from moorage.adapters.testing import NodeBuilder, PodBuilder
from moorage.core.events import Deleted, Gap, Observed, Record
from moorage.core.fold.snapshot import Snapshot
from tests.support.scene import Scene, decoded


def notes(first, last, text="note"):
    """Give records that change nothing."""
    return [Record(seq, 1.0, Deleted("Pod", text, "")) for seq in range(first, last + 1)]


def flush(scene, store):
    store.append(scene.records)
    scene.records.clear()


def churn(store, pods, seconds_apart=0):
    """Log pods that come, are placed and go."""
    scene, template = Scene(NodeBuilder("n")), decoded(PodBuilder("p").annotation("padding", "x" * 1000))
    for index in range(pods):
        scene.now += seconds_apart
        pod = replace(template, name=f"p{index}", uid=str(index))
        scene.record(Observed(pod))
        scene.plan()
        scene.delete(pod)
        if index % 10 == 9:
            flush(scene, store)
            if store.wants_snapshot():
                store.save(Snapshot.of(scene.state))
    return scene


def with_a_gap(store):
    """Log three pods being placed, of which the second is lost in a gap from 60 s to 120 s."""
    scene = Scene(NodeBuilder("n").allocatable(cpu=4), PodBuilder("before").requests(cpu=1))
    scene.plan()
    flush(scene, store)
    scene.now = 60.0
    scene.add(PodBuilder("during").requests(cpu=1))
    scene.plan()
    scene.records.clear()
    store.save(Snapshot.of(scene.state))
    scene.now = 120.0
    scene.record(Gap(60.0, "the disk is full"))
    scene.finish("before")
    scene.add(PodBuilder("after").requests(cpu=1))
    scene.plan()
    flush(scene, store)
    return scene
