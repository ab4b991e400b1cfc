"""Records a namespace's highest Slurm job id in a ConfigMap, so that it is not given again once its Job is deleted.

The builder reads it, in integrations/slurm/retention.py.
"""

import re
from http import HTTPStatus
from typing import TYPE_CHECKING

from moorage.adapters.remote.errors import RemoteError
from moorage.adapters.remote.paths import Manifest, collection_path, path_of

if TYPE_CHECKING:
    from moorage.adapters.remote.connection import Connection

_RECORD = "slurm-last-id"
_LABEL = f"moorage.dev/{_RECORD}"
# Each conflict means that another submission has raised the record, so few tries are ever needed.
_MAX_TRIES = 50


def record_last_id(connection: "Connection", job: Manifest) -> None:
    """Raise the record to the job's last id, if it has one. The job exists by now, so a failure is only a warning."""
    if not (last_id := _number(job["metadata"].get("labels", {}).get(_LABEL, ""))):
        return
    for tries_left in reversed(range(_MAX_TRIES)):
        try:
            _raise_to(connection, job["metadata"]["namespace"], last_id)
        except RemoteError as error:
            if error.status == HTTPStatus.CONFLICT and tries_left:
                continue
            problem = f"its id may come again if the job is deleted: cannot write ConfigMap {_RECORD}: {error}"
            connection.warnings.append(problem)
        return


def _raise_to(connection: "Connection", namespace: str, last_id: int) -> None:
    metadata, data = {"name": _RECORD, "namespace": namespace}, {"id": str(last_id)}
    wanted = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}
    if (found := connection.find(path_of(wanted))) is None:
        connection.request("POST", collection_path("v1", "ConfigMap", namespace), body=wanted)
    elif _number(found.get("data", {}).get("id", "")) < last_id:
        unchanged = {"resourceVersion": found["metadata"]["resourceVersion"]}
        connection.request("PATCH", path_of(found), body={"metadata": unchanged, "data": data})


def _number(text: str) -> int:
    return int(text) if re.fullmatch("[0-9]{1,17}", text) else 0
