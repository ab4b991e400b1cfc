"""What one more pod costs the fold and the planner, in clusters of several sizes. There is no API server."""

import gc
import time
from collections.abc import Iterable

import click
from msgspec.structs import replace

from benchmarks.speed.clusters import nodes, pods, running_pods, unplaceable_pods
from benchmarks.speed.figures import Figures, Rounds
from moorage.core.api import Binding, BindSucceeded, Observed, Pod
from tests.support.scene import Scene, decoded

TIMED_PODS = 500
PODS_PER_NODE = 30
COST, WITH_ENDS = "CPU, ms a pod", "with its end"
SMALL, LARGE, CROWDED = "15,000 on 500", "150,000 on 5,000", "and 50,000 waiting"


def race(rounds: int) -> dict[str, Figures]:
    results = Rounds("Placing one more pod")
    scenes = {SMALL: _scene(500), LARGE: _scene(5000), CROWDED: _scene(5000, waiting=50_000)}
    arriving = _decoded(pods(TIMED_PODS * (rounds + 1)))
    gc.freeze()
    for number in range(rounds + 1):
        for name, scene in scenes.items():
            figures = _place(scene, arriving[number * TIMED_PODS :][:TIMED_PODS])
            # The first round warms the cache, as months of running would have.
            if number:
                results.add(name, figures)
    gc.unfreeze()
    return results.medians()


def _decoded(builders: Iterable) -> list[Pod]:
    return [replace(pod, uid=pod.name) for pod in map(decoded, builders)]


def _scene(node_count: int, waiting: int = 0) -> Scene:
    scene = Scene(nodes(node_count))
    for pod in _decoded((*running_pods(node_count * PODS_PER_NODE, node_count), *unplaceable_pods(waiting))):
        scene.record(Observed(pod))
    if scene.plan() or len(scene.state.causes) != waiting:
        raise click.ClickException("the unplaceable pods do not all wait")
    scene.records.clear()
    return scene


def _place(scene: Scene, arriving: list[Pod]) -> Figures:
    """Each pod has all the records that the controller would give it, and the planner comes to rest after each."""
    began = time.process_time()
    for pod in arriving:
        scene.record(Observed(pod))
        node = scene.plan()[pod.name]
        scene.record(BindSucceeded(Binding(pod.key, pod.uid, node)))
        scene.change(pod, node=node)
        scene.plan()
    placed = time.process_time()
    for pod in arriving:
        scene.delete(pod)
        scene.plan()
    ended = time.process_time()
    return {COST: 1000 * (placed - began) / len(arriving), WITH_ENDS: 1000 * (ended - began) / len(arriving)}
