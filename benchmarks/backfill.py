"""Small jobs and large gangs on one simulated cluster, under strict FIFO, plain FIFO, and reservation with backfill."""

import argparse
import math
import random
import statistics
import sys
from typing import NamedTuple

from moorage.adapters.testing import NodeBuilder, PodBuilder, QueueBuilder, simulate

HOUR = 3600
NODES, GPUS = 32, 8

POLICIES = {
    "Strict FIFO": ("StrictFIFO", False),
    "FIFO, no reservation": ("FIFO", False),
    "Reservation with backfill": ("FIFO", True),
}


class Job(NamedTuple):
    name: str
    arrival: int
    pods: int
    gpus: int
    runtime: int
    limit: int


def jobs(seed, hours, load):
    """Large gangs bring 40% of the work. Jobs arrive at random times, with limits of one to two times their runtime."""
    rng = random.Random(seed)

    def stream(kind, part, draw):
        work, serial = part * load * NODES * GPUS * hours * HOUR, 0
        while work > 0:
            pods, gpus, runtime = draw()
            limit = round(runtime * rng.uniform(1, 2))
            yield Job(f"{kind}{serial}", rng.randrange(hours * HOUR), pods, gpus, runtime, limit)
            work, serial = work - pods * gpus * runtime, serial + 1

    def between(shortest, longest):
        return round(math.exp(rng.uniform(math.log(shortest), math.log(longest))))

    yield from stream("small", 0.6, lambda: (1, rng.choice([1, 2, 4, 8]), between(600, 4 * HOUR)))
    yield from stream("large", 0.4, lambda: (rng.choice([12, 16, 24]), GPUS, between(HOUR / 2, 2 * HOUR)))


def measure(work, hours, order, reserving):
    """Return the utilisation while work arrives, the large gangs' worst wait, and the small jobs' median wait."""
    pods = []
    for job in work:
        pod = PodBuilder(job.name).gang(job.name, job.pods).requests(gpus=job.gpus).time_limit(job.limit)
        pods += pod.arrives(job.arrival).runs_for(job.runtime).replicas(job.pods)
    nodes = [NodeBuilder(f"n{at:02}").allocatable(gpus=GPUS) for at in range(NODES)]
    config = {"plugins": {"reservation": {"enabled": reserving}}}
    result = simulate(nodes, QueueBuilder("default").spec(order=order), pods, config=config)
    starts = {job: result[f"{job.name}-0"].started for job in work}
    if result.evictions or None in starts.values():
        sys.exit("some job was evicted, or never started")
    end = hours * HOUR
    used = sum(job.pods * job.gpus * max(min(job.runtime, end - start), 0) for job, start in starts.items())
    large, small = ([start - job.arrival for job, start in starts.items() if (job.pods > 1) == big] for big in (1, 0))
    return used / (NODES * GPUS * end), max(large) / HOUR, statistics.median(small) / HOUR


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--hours", type=int, nargs="+", default=[48, 144])
    parser.add_argument("--load", type=float, default=0.85, help="the work offered, as a part of the cluster")
    options = parser.parse_args()
    for hours in sorted(options.hours):
        print(f"{hours} hours of arrivals at {options.load:.0%} load, means of {options.seeds} seed(s)")
        works, means = [list(jobs(seed, hours, options.load)) for seed in range(options.seeds)], []
        for name, policy in POLICIES.items():
            used, large, small = map(
                statistics.mean, zip(*(measure(work, hours, *policy) for work in works), strict=True)
            )
            print(f"  {name}: {used:.1%} used, large gangs wait {large:.1f} h at worst, small jobs {small:.1f} h")
            means.append(used)
        gain = means[-1] - means[0]
        print(f"  backfill gains {gain * 100:.1f} points on strict FIFO")
    sys.exit("the longest run missed the target of 10 points" if gain < 0.1 else 0)


if __name__ == "__main__":
    main()
