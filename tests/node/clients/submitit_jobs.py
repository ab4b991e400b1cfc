"""A researcher's program that uses submitit. Its argument names what it does, and it prints the outcome as JSON."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import submitit


def square(number):
    return number**2


class Training(submitit.helpers.Checkpointable):
    """It never ends by itself, unless it is started from its checkpoint."""

    def __init__(self):
        self.starts = 0

    def __call__(self):
        self.starts += 1
        if self.starts == 1:
            Path("training").touch()
            time.sleep(600)
        return {"starts": self.starts, "restarts": os.environ.get("SLURM_RESTART_COUNT")}


def in_training(executor):
    job = executor.submit(Training())
    while not Path("training").exists():
        time.sleep(0.2)
    return job


def outcome(job):
    # Otherwise it asks sacct ever more seldom.
    while not job.done(force_check=True):
        time.sleep(1)
    error = job.exception()
    return type(error).__name__ if error else job.result()


def plain(executor):
    return [outcome(job) for job in [executor.submit(square, 7), *executor.map_array(square, [2, "three", 4])]]


def killed(executor):
    job = executor.submit(signal.raise_signal, signal.SIGKILL)
    return [outcome(job), job.state]


def cancelled(executor):
    job = in_training(executor)
    job.cancel()
    return [outcome(job), job.state]


def training(executor):
    return outcome(executor.submit(Training()))


def requeued(executor):
    job = in_training(executor)
    # This is how submitit itself imitates a preemption.
    job._interrupt()
    return outcome(job)


if __name__ == "__main__":
    executor = submitit.AutoExecutor(folder="logs")
    executor.update_parameters(timeout_min=10)
    print(json.dumps(globals()[sys.argv[1]](executor)))
