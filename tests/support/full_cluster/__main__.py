"""Runs many histories by hand, or prints one: `python -m tests.support.full_cluster --help`."""

from collections import Counter, defaultdict
from functools import partial

import click

from moorage.core.events import Deleted, Observed
from tests.support.full_cluster.clock import now
from tests.support.full_cluster.findings import Check
from tests.support.full_cluster.history import run_history
from tests.support.full_cluster.objects import name_of


def _differences(old, new, path=""):
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted((old.keys() | new.keys()) - {"resourceVersion"}):
            yield from _differences(old.get(key), new.get(key), key)
    elif old != new:
        yield f"{path}={new}"


def _print_everything(trial):
    def written(change):
        what = "deleted" if change.gone else " ".join(_differences(change.old, change.new)) if change.old else "created"
        print(f"{now():8.2f} {change.actor}: {change.new['kind']} {name_of(change.new)} {what}")
        if change.old is None and (job := trial.cluster.jobs.get(name_of(change.new))):
            print(f"{now():8.2f} {job}")

    def logged(record):
        event = record.event
        if isinstance(event, Observed | Deleted):
            print(f"{now():8.2f} log: {type(event).__name__} {getattr(event, 'object', event).key}")
        else:
            print(f"{now():8.2f} log: {str(event)[:600]}")

    print(*trial.cluster.queues.values(), sep="\n")
    trial.cluster.api.listen("*", written)
    trial.record_listeners.append(logged)


@click.command()
@click.argument("first", type=int)
@click.argument("count", type=int, default=1)
@click.option("--trace", is_flag=True, help="Print every write to the cluster, and every record of Moorage's log.")
def main(first, count, trace):
    """Run COUNT histories from the seed FIRST, and say on which seeds each check fails."""
    run = partial(run_history, prepare=_print_everything) if trace else run_history
    failing, reached = defaultdict(list), Counter()
    for seed in range(first, first + count):
        findings = run(seed)
        reached += findings.reached
        for check, detail in findings.violations.items():
            failing[check].append(seed)
            print(f"seed {seed}: {check.name} {detail}", flush=True)
    print(*(f"{times:6} x {case}" for case, times in sorted(reached.items())), sep="\n")
    for check in Check:
        print(f"{len(failing[check]):4} of {count}: {check} {failing[check][:12] or ''}")
    raise SystemExit(any(failing.values()))


if __name__ == "__main__":
    main()
