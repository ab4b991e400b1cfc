"""Records a namespace's highest Slurm job id in a ConfigMap, so that it is not given again once its Job is deleted."""

from http import HTTPStatus

from moorage.adapters.cli.printing.text import note
from moorage.adapters.remote.cluster import Cluster, connection_of
from moorage.adapters.remote.errors import RemoteError
from moorage.adapters.remote.paths import Manifest, collection_path, path_of
from moorage.integrations.slurm.retention import ID_RECORD, id_record, recorded_id

# Each conflict means that another submission has raised the record, so few tries are ever needed.
_MAX_TRIES = 50


def record_last_id(cluster: Cluster, namespace: str, last_id: int) -> None:
    """Raise the record to this id. The job exists by now, so a failure is only reported."""
    for tries_left in reversed(range(_MAX_TRIES)):
        try:
            return _raise_to(cluster, id_record(namespace, last_id))
        except RemoteError as error:
            if error.status != HTTPStatus.CONFLICT or not tries_left:
                return note(f"its id may come again if the job is deleted: cannot write ConfigMap {ID_RECORD}: {error}")
    return None


def _raise_to(cluster: Cluster, wanted: Manifest) -> None:
    connection, namespace = connection_of(cluster), wanted["metadata"]["namespace"]
    if (found := connection.find(path_of(wanted))) is None:
        connection.request("POST", collection_path("v1", "ConfigMap", namespace), body=wanted)
    elif recorded_id(found) < recorded_id(wanted):
        unchanged = {"resourceVersion": found["metadata"]["resourceVersion"]}
        connection.request("PATCH", path_of(found), body={"metadata": unchanged, "data": wanted["data"]})
