"""A few days' work by three users, with sums and UsageRecords that are worked out without Moorage's meter."""

from collections import Counter
from typing import NamedTuple

import msgspec

from moorage.adapters.testing import NodeBuilder, PodBuilder, PoolBuilder, QueueBuilder
from moorage.core.model.usage import Consumer, DayRecord, Period, pack
from tests.support.insight import time_at

GPU, MODEL = "nvidia.com/gpu", "nvidia.com/gpu.product"
HOUR, DAY = 3600, 86400
PARENTS = {"bio": "science", "physics": "science", "science": "org"}


class Work(NamedTuple):
    """One pod, which starts as it arrives. It has two cores and 4 GiB."""

    queue: str
    user: str
    namespace: str
    model: str
    gpus: float
    start: float
    end: float

    @property
    def pool(self):
        return "fast" if self.model == "A100" else ""

    def seconds(self, since, until):
        return max(min(self.end, until) - max(self.start, since), 0)


WORK = [
    Work("bio", "ann", "genes", "A100", 4, HOUR, 30 * HOUR),
    Work("bio", "bob", "genes", "T4", 0.5, 20 * HOUR, 50 * HOUR),
    Work("physics", "ann", "stars", "A100", 2, 23 * HOUR, 100 * DAY),
    Work("physics", "cy", "stars", "T4", 1, 49 * HOUR, 49.5 * HOUR),
    Work("shop", "cy", "web", "T4", 2, 2 * HOUR, 55 * HOUR),
]


def site():
    nodes = [
        NodeBuilder(model.lower()).allocatable(cpu=64, memory="256Gi", gpus=8).label(MODEL, model).gpu_memory(16000)
        for model in ("A100", "T4")
    ]
    queues = [QueueBuilder(name).spec(parent=PARENTS.get(name, "")) for name in (*PARENTS, "org", "shop")]
    return [*nodes, PoolBuilder("fast", {MODEL: "A100"}), *queues]


def pods(work=WORK):
    def pod(at, each):
        made = PodBuilder(f"p{at}", each.namespace).queue(each.queue).annotation("moorage.dev/user", each.user)
        made = made.requests(cpu=2, memory="4Gi").node_selector(MODEL, each.model)
        made = made.gpu_fraction(each.gpus) if each.gpus < 1 else made.requests(gpus=each.gpus)
        return made.arrives(each.start).runs_for(each.end - each.start)

    return [pod(at, each) for at, each in enumerate(work)]


def gpu_hours(by, since, until, work=WORK):
    sums = Counter()
    for each in work:
        for day in range(0, int(until), DAY):
            if seconds := each.seconds(max(since, day), min(until, day + DAY)):
                key = tuple(time_at(day)[:10] if name == "day" else getattr(each, name) for name in by.split(","))
                sums[key] += each.gpus * seconds / HOUR
    return dict(sums)


def usage_record(since, through, work=WORK, *, shard="", gaps=(), parents=PARENTS, totals=None):
    """Make the manifest that a controller would write for this part of a day."""
    used = {}
    for each in work:
        if seconds := each.seconds(since, through):
            own = used.setdefault(Consumer(each.queue, each.user, each.namespace, each.pool, each.model), Counter())
            own.update({GPU: each.gpus * seconds, "cpu": 2000 * seconds, "memory": 2**32 * seconds})
    gaps = tuple(Period(*each) for each in gaps)
    record = DayRecord(
        shard=shard, since=since, through=through, gaps=gaps, parents=parents, totals=totals or pack(used)
    )
    metadata = {"name": f"{time_at(since)[:10]}{shard}"}
    spec = msgspec.json.decode(msgspec.json.encode(record))
    return {"apiVersion": "moorage.dev/v1alpha1", "kind": "UsageRecord", "metadata": metadata, "spec": spec}
