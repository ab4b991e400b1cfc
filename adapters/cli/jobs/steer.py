"""`moorage hold` and `moorage prioritize`, which set an annotation on a job of any kind."""

from collections.abc import Sequence
from http import HTTPStatus

import click

from moorage.adapters.api_paths import api_path, kind_path
from moorage.adapters.registry import load_policy
from moorage.adapters.remote.connection import Connection
from moorage.adapters.remote.errors import RemoteError
from moorage.core.errors import MoorageError, did_you_mean
from moorage.core.model.objects import POD

HOLD, PRIORITY_CLASS = "moorage.dev/hold", "moorage.dev/priority-class"


def annotate_jobs(
    connection: Connection, namespace: str, targets: Sequence[str], key: str, value: str | None, done: str
) -> None:
    """Set the annotation on each KIND/NAME, or with None remove it."""
    _, policy = load_policy(None, serve=None)
    every = [*([POD] if key == HOLD else []), *(each.kind for each in policy.job_kinds.values())]
    for target in targets:
        word, _, name = target.partition("/")
        kinds = [kind for kind in every if word.lower() in (kind.name.lower(), kind.plural, kind.id.lower())]
        if not (kinds and name):
            hint = did_you_mean(word, (kind.name.lower() for kind in every))
            raise click.UsageError(f"{target!r} is not KIND/NAME for a kind of job, such as job/train{hint}")
        paths = (
            kind_path(kind, namespace, api_version=version, name=name)
            for kind in kinds
            for version in kind.api_versions
        )
        if not any(_patch(connection, path, key, value) for path in paths):
            raise MoorageError(f"there is no {target} in namespace {namespace}")
        click.echo(f"{target} {done}")


def require_priority_class(connection: Connection, name: str) -> None:
    """Refuse a class that does not exist. Few users may read classes, and the others' jobs then wait and say so."""
    try:
        connection.request("GET", api_path("scheduling.k8s.io/v1", "priorityclasses", name=name))
    except RemoteError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            raise MoorageError(f"there is no PriorityClass {name}") from None
        if error.status != HTTPStatus.FORBIDDEN:
            raise


def _patch(connection: Connection, path: str, key: str, value: str | None) -> bool:
    try:
        connection.request("PATCH", path, body={"metadata": {"annotations": {key: value}}})
    except RemoteError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return False
        raise
    return True
