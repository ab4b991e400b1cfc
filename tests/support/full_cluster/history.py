"""One random history of a full cluster: ten minutes of arrivals and faults, and then calm until nothing moves."""

import random

from moorage.core.api import Evict
from tests.support.full_cluster import clock
from tests.support.full_cluster.clock import later
from tests.support.full_cluster.cluster import PRIORITIES, Queue
from tests.support.full_cluster.faults import Faults
from tests.support.full_cluster.jobs import Job
from tests.support.full_cluster.nodes import GPUS_PER_NODE
from tests.support.full_cluster.trial import Trial, errors_reported, policy

FAULTY_SECONDS = 600


def _queues(dice, gpus):
    in_kueue = dice.choice([[False] * 3, [False] * 3, [True] * 3, [False, True, True]])
    guarantees = dice.choice([(gpus // 2, gpus // 4, gpus // 4), (gpus // 2, gpus // 2, 0)])
    return [
        Queue(name, guarantee, dice.choice([max(guarantee, 8), gpus]), kueue, strict=dice.random() < 0.15)
        for name, guarantee, kueue in zip("abc", guarantees, in_kueue, strict=True)
    ]


def _job(dice, name, queues):
    queue, size = dice.choice([queues[0], *queues]), dice.choice([2, 2, 3, 4])
    kind = dice.choice(["Job", "Job", "Job", "PyTorchJob", "PyTorchJob", "RayCluster", "SparkApplication"])
    return Job(
        name,
        kind,
        queue.name,
        queue.kueue,
        priority=dice.choice([0, 0, *PRIORITIES]),
        size=size,
        gpus=2 * GPUS_PER_NODE if dice.random() < 0.01 else dice.choice([1, 2, 2, 4 if size == 2 else 2]),
        seconds=dice.randint(60, 300),
        grace=dice.choice([2, 30, 30]),
        gang=dice.random() < {"Job": 0.6, "PyTorchJob": 0.75}.get(kind, 1),
        completions=size + dice.choice([0, 0, 2]),
        backoff_limit=dice.choice([0, 6, 6]),
        restart_policy=dice.choice(["Never", "Never", "OnFailure"]),
    )


async def _live(seed, prepare):
    dice = random.Random(seed)
    nodes = dice.randint(4, 5)
    queues = _queues(dice, nodes * GPUS_PER_NODE)
    trial = Trial(dice, nodes, queues)
    faults = Faults(trial, until=FAULTY_SECONDS)
    trial.record_listeners.append(lambda record: isinstance(record.event, Evict) and faults.meet_eviction(record.event))
    for index in range(dice.randint(10, 13)):
        # The first ones fill the cluster.
        arrives = dice.uniform(1, 20 if index < 5 else FAULTY_SECONDS - 150)
        later(arrives, faults.submit, _job(dice, f"j{index:02}", queues))
    prepare(trial)
    trial.start()
    with errors_reported(trial.findings):
        await faults.run()
        await trial.settle()
    trial.findings.reached.update(f"a refused write to {each}" for each in trial.cluster.webhooks.refusals)
    return trial.findings


def run_history(seed, prepare=lambda trial: None):
    """Return its Findings. `prepare` may add listeners to the Trial before it begins."""
    # Its plugins must be imported before the clocks are replaced.
    policy()
    return clock.run(_live(seed, prepare), seed)
