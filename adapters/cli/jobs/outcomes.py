"""The state and the exit code that `moorage list` shows for each job."""

from collections.abc import Sequence
from typing import NamedTuple

from moorage.adapters.cli.jobs.lookup import config_map_of, mode_of, pods_by_job
from moorage.adapters.remote.cluster import Cluster
from moorage.adapters.remote.paths import Manifest
from moorage.integrations.kjob import keys
from moorage.integrations.kjob.pods import failure_code
from moorage.integrations.kjob.status import Phase, progress
from moorage.integrations.slurm.elements import State, array_of, cancelled_in, elements_of

# An array is in the first of these that any of its elements is in.
_TELLING_FIRST = (
    *(State.RUNNING, State.COMPLETING, State.PENDING),
    *(State.OUT_OF_MEMORY, State.FAILED, State.TIMEOUT, State.NODE_FAIL, State.PREEMPTED),
    *(State.CANCELLED, State.COMPLETED),
)


class Outcome(NamedTuple):
    """A job's state, and its exit code, which is empty unless it is known."""

    state: str
    code: int | str


def outcomes_of(cluster: Cluster, roots: Sequence[Manifest]) -> dict[str, Outcome]:
    """Return those of the Jobs and pods, by uid. Ray's kinds have states of their own, and no exit code."""
    pods = pods_by_job(cluster, [root for root in roots if root["kind"] == "Job"])
    return {
        root["metadata"]["uid"]: _outcome(cluster, root, pods.get(root["metadata"]["uid"], [root]))
        for root in roots
        if root["kind"] in ("Job", "Pod")
    }


def _outcome(cluster: Cluster, root: Manifest, pods: Sequence[Manifest]) -> Outcome:
    if mode_of(root) is not keys.SLURM:
        now = progress(root, pods)
        is_known = now.phase is Phase.SUCCEEDED or (now.phase is Phase.FAILED and any(map(failure_code, pods)))
        return Outcome(now.phase.upper(), now.result if is_known else "")
    elements = elements_of(root, pods, cancelled_in(config_map_of(cluster, root)) if array_of(root) else ())
    state = min((each.state for each in elements), key=_TELLING_FIRST.index)
    has_no_code = state not in (State.COMPLETED, State.FAILED, State.OUT_OF_MEMORY)
    return Outcome(state.name, "" if has_no_code else max(each.exit_code for each in elements))
