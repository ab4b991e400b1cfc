"""`moorage hold` and `moorage prioritize`, which set an annotation on a job of any kind."""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

import click

from moorage.adapters.api_paths import api_path, kind_path
from moorage.adapters.cli.jobs.lookup import ALL_MODES, Target, find, modes_named
from moorage.adapters.registry import load_policy
from moorage.adapters.remote.cluster import Cluster, connection_of
from moorage.adapters.remote.connection import Connection
from moorage.adapters.remote.errors import RemoteError
from moorage.adapters.remote.paths import Manifest, path_of
from moorage.core.errors import MoorageError, did_you_mean
from moorage.core.model.objects import POD, Kind
from moorage.integrations.kjob.keys import MODES

HOLD, PRIORITY_CLASS = "moorage.dev/hold", "moorage.dev/priority-class"


def annotate_jobs(
    cluster: Cluster, namespace: str, targets: Sequence[str], key: str, value: str | None, done: str
) -> None:
    """Set the annotation on each job, or with None remove it."""
    _, policy = load_policy(None, serve=None)
    every = [*([POD] if key == HOLD else []), *(each.kind for each in policy.job_kinds.values())]
    for target in targets:
        _patch_job(cluster, namespace, target, every, {"metadata": {"annotations": {key: value}}})
        click.echo(f"{target} {done}")


def _patch_job(cluster: Cluster, namespace: str, target: str, every: Sequence[Kind[Any]], patch: Manifest) -> None:
    """Patch the object KIND/NAME or, failing that, the submitted job that the target names."""
    word, slash, name = target.partition("/")
    kinds = [kind for kind in every if slash and word.lower() in (kind.name.lower(), kind.plural, kind.id.lower())]
    is_submitted = not slash or word.lower() in MODES
    if not (kinds or is_submitted) or not (name if slash else word):
        hint = did_you_mean(word, (kind.name.lower() for kind in every))
        raise click.UsageError(f"{target!r} is not KIND/NAME for a kind of job, such as job/train{hint}")
    paths = [kind_path(kind, namespace, api_version=each, name=name) for kind in kinds for each in kind.api_versions]
    if _patch_first(connection_of(cluster), paths, patch):
        return
    if not is_submitted:
        raise MoorageError(f"there is no {target} in namespace {namespace}")
    found = find(cluster, namespace, Target(modes_named(word), name) if slash else Target(ALL_MODES, word))
    root = found.whole("this can be done only to all of it")
    if root["kind"] == POD.name and POD not in every:
        raise MoorageError(f"{target} is a bare pod, whose priority cannot change")
    connection_of(cluster).request("PATCH", path_of(root), body=patch)


def require_priority_class(connection: Connection, name: str) -> None:
    """Refuse a class that does not exist. Few users may read classes, and the others' jobs then wait and say so."""
    try:
        connection.request("GET", api_path("scheduling.k8s.io/v1", "priorityclasses", name=name))
    except RemoteError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            raise MoorageError(f"there is no PriorityClass {name}") from None
        if error.status != HTTPStatus.FORBIDDEN:
            raise


def _patch_first(connection: Connection, paths: Sequence[str], patch: Manifest) -> bool:
    """Patch the first object that exists. Several kinds are called Job, and a user may have the right to only one."""
    refusals = []
    for path in paths:
        try:
            connection.request("PATCH", path, body=patch)
        except RemoteError as error:
            if error.status == HTTPStatus.FORBIDDEN and "cannot patch resource" in str(error):
                refusals.append(error)
            elif error.status != HTTPStatus.NOT_FOUND:
                raise
        else:
            return True
    if refusals and len(refusals) == len(paths):
        raise refusals[0]
    return False
