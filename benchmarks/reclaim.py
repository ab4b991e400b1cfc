"""What reclaim costs as the cluster grows, and what queues cost as they multiply.

Both time the planner and the fold alone, in processor time, with no API server.
"""

import argparse
import gc
import random
import statistics
import sys
import time
from collections import deque

from msgspec.structs import replace

from moorage.adapters.testing import NodeBuilder, PodBuilder, QueueBuilder
from moorage.core.api import Bind, Deleted, Evict, Observed
from tests.support.scene import Scene, decoded

GANG = 512
GPUS = 8


def cluster(nodes, *queues):
    return Scene([NodeBuilder(f"n{at:04}").allocatable(cpu=96, memory="1Ti", gpus=GPUS) for at in range(nodes)], queues)


def add_copies(scene, template, variations):
    """Copying a decoded pod keeps decoding out of the figures."""
    for fields in variations:
        scene.record(Observed(replace(template, uid=fields["name"], created=scene.now, **fields)))


def reclaim(nodes):
    """Every GPU runs a borrower of a random age. The owner then submits a gang of whole-node pods."""
    rng = random.Random(nodes)
    scene = cluster(nodes, QueueBuilder("owner").guarantee(gpus=GANG * GPUS), QueueBuilder("borrower"))
    scene.now = 100_000
    borrower = PodBuilder("b").queue("borrower").requests(cpu=8, memory="64Gi", gpus=1)
    spots = (
        {"name": f"b{at}", "node": f"n{at // GPUS:04}", "started": rng.uniform(1, scene.now)}
        for at in range(nodes * GPUS)
    )
    add_copies(scene, decoded(borrower), spots)
    scene.plan()
    member = PodBuilder("m").queue("owner").gang("train", GANG).requests(cpu=64, memory="512Gi", gpus=GPUS)
    add_copies(scene, decoded(member), ({"name": f"m{at}"} for at in range(GANG)))
    gc.collect()

    began = time.process_time()
    decision = scene.planner.decide(scene.state, scene.now)
    seconds = time.process_time() - began

    if not isinstance(decision, Evict) or len(decision.victims) != GANG * GPUS:
        sys.exit(f"expected {GANG * GPUS} evictions, and got {str(decision)[:200]}")
    scene.record(decision)
    scene.plan()
    for victim in decision.victims:
        scene.record(Deleted("Pod", victim.pod, victim.uid))
    if len(scene.plan()) != GANG:
        sys.exit("the gang did not start once its victims had gone")
    return seconds


def per_pod(queues, teams=1):
    """Return the processor time per pod of filling the cluster, and then of replacing pods as they end."""
    nodes, backlog, turnover = 1000, 16_000, 3000
    names = [f"q{at:03}" for at in range(queues)]
    parents = [QueueBuilder(f"team{at}") for at in range(teams if teams > 1 else 0)]
    leaves = [QueueBuilder(name).spec(parent=f"team{at % teams}" if parents else "") for at, name in enumerate(names)]
    scene = cluster(nodes, parents, leaves)
    scene.plan()
    pod = decoded(PodBuilder("p").requests(cpu=8, memory="64Gi", gpus=1))
    running = deque()

    def submit(numbers):
        add_copies(
            scene, pod, ({"name": f"p{at}", "labels": {"moorage.dev/queue": names[at % queues]}} for at in numbers)
        )

    def settle():
        for state, record in scene.planner.plan(scene.state, scene.now):
            scene.state = state
            running.extend(record.event.bindings if isinstance(record.event, Bind) else ())

    gc.collect()
    began = time.process_time()
    submit(range(backlog))
    settle()
    filled = time.process_time()
    random.Random(1).shuffle(running)
    for at in range(turnover):
        scene.now += 0.1
        ended = running.popleft()
        scene.record(Deleted("Pod", ended.pod, ended.uid))
        settle()
        submit([backlog + at])
        settle()
        scene.records.clear()
    if len(running) != nodes * GPUS or scene.state.evicting:
        sys.exit("the cluster is not full, or somebody was evicted")
    return (filled - began) / backlog, (time.process_time() - filled) / turnover


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = range(parser.parse_args().rounds)
    # As `moorage run` does.
    gc.set_threshold(20_000, 20, 100)

    small, large = map(statistics.median, zip(*((reclaim(1000), reclaim(5000)) for _ in rounds), strict=True))
    print(f"Reclaim for {GANG} pods: {small:.2f} s at 1,000 nodes, {large:.2f} s at 5,000 ({large / small:.2f}x)")
    missed = large > 5 * small

    layouts = {"1 queue": (1,), "1,000 queues": (1000,), "1,000 queues in 20 teams": (1000, 20)}
    runs = [{name: per_pod(*layout) for name, layout in layouts.items()} for _ in rounds]
    costs = {name: [statistics.median(run[name][at] for run in runs) for at in (0, 1)] for name in layouts}
    for name, pair in costs.items():
        ratios = [cost / base for cost, base in zip(pair, costs["1 queue"], strict=True)]
        fill, churn = (f"{cost * 1000:.2f} ms a pod ({ratio:.2f}x)" for cost, ratio in zip(pair, ratios, strict=True))
        print(f"{name}: filling {fill}, turning over {churn}")
        missed |= max(ratios) > 2
    sys.exit("a target was missed" if missed else 0)


if __name__ == "__main__":
    main()
