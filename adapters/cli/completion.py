"""Completes names from the cluster, for the shell and for kubectl. A failure gives no names, and no message."""

from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import click

from moorage.core.errors import MoorageError
from moorage.integrations.kjob import keys
from moorage.integrations.slurm.keys import JOB_ID

_TIMEOUT_SECONDS = 2.0


def complete_profiles(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[str]:
    names = (metadata["name"] for metadata in _listed(ctx, keys.API_VERSION, "ApplicationProfile"))
    return [name for name in names if name.startswith(incomplete)]


def complete_jobs(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[str]:
    """Offer a mode and then its jobs, or for scancel the ids."""
    typed = ctx.params.get(param.name or "") or ()
    head, slash, _ = incomplete.partition("/")
    if param.name == "ids":
        choices = [each["labels"].get(JOB_ID, "") for each in _jobs(ctx, keys.SLURM)]
    elif slash and head in keys.MODES:
        choices = [f"{head}/{each['name']}" for each in _jobs(ctx, keys.MODES[head])]
    elif typed and typed[0].lower() in keys.MODES:
        choices = [each["name"] for each in _jobs(ctx, keys.MODES[typed[0].lower()])]
    else:
        choices = [] if typed else list(keys.MODES)
    return [choice for choice in choices if choice and choice.startswith(incomplete) and choice not in typed]


def _jobs(ctx: click.Context, mode: keys.Mode) -> Iterator[dict[str, Any]]:
    return _listed(ctx, mode.api_version, mode.kind, f"{keys.MODE}={mode.name}")


def _listed(ctx: click.Context, api_version: str, kind: str, labels: str = "") -> Iterator[dict[str, Any]]:
    """Yield the objects' metadata."""
    from moorage.adapters.kubeconfig.files import find_access
    from moorage.adapters.remote.connection import Connection
    from moorage.adapters.remote.paths import collection_path

    with suppress(MoorageError):
        # click drops a value that it cannot convert, and the default cluster is then not the one that was meant.
        if ctx.params.get("kubeconfig") is None and _was_typed(ctx, "kubeconfig"):
            return
        access = find_access(ctx.params.get("kubeconfig"), ctx.params.get("context"))
        path = collection_path(api_version, kind, ctx.params.get("namespace") or access.namespace)
        with closing(Connection(access, timeout=_TIMEOUT_SECONDS)) as connection:
            for page in connection.pages(path, {"labelSelector": labels}):
                yield from (item["metadata"] for item in page["items"])


def _was_typed(ctx: click.Context, name: str) -> bool:
    return ctx.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE
