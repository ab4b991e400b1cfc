"""Acts on a Slurm job that runs, through `control.sh` in its first pod: `scontrol requeue` and `scancel --signal`."""

from collections.abc import Sequence

from moorage.adapters.cli.jobs.slurm import Criteria, SlurmJobs
from moorage.adapters.cli.printing.text import complain
from moorage.adapters.remote.cluster import Cluster, connection_of
from moorage.adapters.remote.execution import Command, output_of
from moorage.core.errors import MoorageError
from moorage.integrations.kjob.pods import index_of, status
from moorage.integrations.kjob.status import nodes_of
from moorage.integrations.slurm.elements import Element, JobId, State, id_of

_FOLDER = "/slurm/scripts"
_NOT_RUNNING = {State.PENDING: "Job is pending execution", State.COMPLETING: "Job is completing"}


def control_command(element: Element, *words: str) -> Command:
    """Return the call of `control.sh` with these words. Raise MoorageError if the element does not run."""
    first = element.position * nodes_of(element.job)
    pod = next((pod for pod in element.pods if (index_of(pod) or 0) == first), None)
    if why := why_none_runs([element]):
        raise MoorageError(why)
    if pod is None or status(pod).get("phase") != "Running":
        raise MoorageError("its first node is not running")
    for container in pod["spec"]["containers"]:
        if f"{_FOLDER}/entrypoint.sh" in container.get("command", ()):
            return Command(dict(pod), container["name"], ["bash", f"{_FOLDER}/control.sh", *words])
    raise MoorageError("it has no container that runs a script")


def control(cluster: Cluster, element: Element, *words: str) -> None:
    code, said = output_of(connection_of(cluster), control_command(element, *words))
    if code:
        raise MoorageError(said.strip()[-500:] or f"control.sh exited with {code}")


def name_of(element: Element) -> str:
    return f"{id_of(element.job)}" + ("" if element.array_index is None else f"_{element.array_index}")


def control_each(cluster: Cluster, namespace: str, criteria: Criteria, *words: str) -> bool:
    """Do so for each matching element that runs. Return whether that worked, and each id had such an element."""
    listing = SlurmJobs(cluster, namespace, criteria._replace(states=set(State)))
    found, worked = [each for elements in listing.elements() for each in elements], listing.report_unknown()
    for element in found:
        if element.state is State.RUNNING and element.state in criteria.states:
            try:
                control(cluster, element, *words)
            except MoorageError as error:
                complain(f"job {name_of(element)}: {error}")
                worked = False
    for job_id, named in listing.named.items():
        own = [each for each in found if named and each.job is named[0] and each.position in named[1]]
        if own and (why := why_none_runs(own)):
            complain(f"job {job_id.text}: {why}")
            worked = False
    return worked


def why_none_runs(elements: Sequence[Element]) -> str:
    states = {each.state for each in elements}
    if State.RUNNING in states:
        return ""
    return next((why for state, why in _NOT_RUNNING.items() if state in states), "Job has already finished")


def requeue(cluster: Cluster, namespace: str, ids: Sequence[JobId]) -> bool:
    return control_each(cluster, namespace, Criteria(ids, None, None, None, {State.RUNNING}), "requeue")
