"""--reservation: keeps a job to the machines of one of Moorage's Reservations, and from starting before it does.

A submitter may not read Reservations, so it comes from the query API's list of nodes.
"""

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

from moorage.core.errors import MoorageError, did_you_mean
from moorage.integrations.slurm.machines import Asking
from moorage.integrations.slurm.placement import HOSTNAME, require
from moorage.integrations.slurm.sbatch.words import shown

Manifest = dict[str, Any]

_NOT_BEFORE = "moorage.dev/not-before"


def enter(job: Manifest, name: str, cluster: Asking | None, note: Callable[[str], None]) -> None:
    if cluster is None:
        note("--reservation: with no cluster to give its machines and its start, these objects are not kept to it")
        return
    try:
        hosts, reservation = _find(name, job["metadata"]["namespace"], cluster)
        _check_queue(job["metadata"], reservation["queues"], cluster, note)
    except MoorageError as error:
        raise MoorageError(f"--reservation={shown(name)}: {error}") from None
    require(job["spec"]["template"]["spec"], [[{"key": HOSTNAME, "operator": "In", "values": hosts}]])
    annotations = job["metadata"]["annotations"]
    start, end = (reservation[each].replace(".000Z", "Z") for each in ("start", "end"))
    annotations[_NOT_BEFORE] = max(start, annotations.get(_NOT_BEFORE, start), key=datetime.fromisoformat)
    note(f"the Reservation {name} lasts from {start} to {end}; the job is not ended with it")


def _find(name: str, namespace: str, cluster: Asking) -> tuple[list[str], Manifest]:
    """Return the hostnames of the Reservation's machines, and the Reservation."""
    hosts, known = list[str](), dict[str, Manifest]()
    for node in cluster.ask("nodes", {"namespace": namespace, "detail": HOSTNAME}):
        own = {each["name"]: each for each in node.get("reservations", ())}
        known |= own
        if name in own:
            hosts.append(node["detail"]["labels"].get(HOSTNAME, node["name"]))
    if not hosts:
        raise MoorageError(f"there is no such Reservation, or it has ended or has no nodes{did_you_mean(name, known)}")
    return hosts, known[name]


def _check_queue(metadata: Manifest, allowed: list[str], cluster: Asking, note: Callable[[str], None]) -> None:
    if not allowed:
        raise MoorageError("it is for maintenance, and no job may use it")
    whose = f"only for the queue(s) {', '.join(allowed)}"
    if "kueue.x-k8s.io/queue-name" in metadata["labels"]:
        note(f"--reservation: it is {whose}, and a job in a LocalQueue is not checked for that")
    elif set(allowed).isdisjoint(_lineage(metadata, cluster)):
        raise MoorageError(f"it is {whose}; name one with --partition")


def _lineage(metadata: Manifest, cluster: Asking) -> Iterator[str]:
    """Yield the job's queue, and those above it."""
    parents = {each["name"]: each["parent"] for each in cluster.ask("queues", {"namespace": metadata["namespace"]})}
    name = metadata["labels"].get("moorage.dev/queue", "default")
    while name:
        yield name
        name = parents.pop(name, "")
