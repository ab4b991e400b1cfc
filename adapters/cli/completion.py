"""Completes names from the cluster, for the shell and for kubectl. A failure gives no names, and no message."""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import click
from click.shell_completion import ShellComplete

from moorage.core.errors import MoorageError
from moorage.integrations.kjob import keys
from moorage.integrations.slurm.keys import JOB_ID

_PATIENCE_SECONDS = 2.0

# Cobra's directives, with which a completion ends.
_OFFER_FILES, _OFFER_NO_FILES, _OFFER_FOLDERS = 0, 4, 16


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


def complete_for_kubectl() -> None:
    """kubectl passes the words after `kubectl moorage`, of which the last is being typed."""
    from moorage.adapters.cli.main import main

    *words, incomplete = sys.argv[1:] or [""]
    directive = _OFFER_NO_FILES
    for item in ShellComplete(main, {}, "moorage", "").get_completions(words, incomplete):
        if item.type == "plain":
            click.echo("\t".join(filter(None, (item.value, (item.help or "").partition("\n")[0]))))
        else:
            directive = _OFFER_FOLDERS if item.type == "dir" else _OFFER_FILES
    click.echo(f":{directive}")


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
        with closing(Connection(access, patience=_PATIENCE_SECONDS)) as connection:
            for page in connection.pages(path, {"labelSelector": labels}):
                yield from (item["metadata"] for item in page["items"])


def _was_typed(ctx: click.Context, name: str) -> bool:
    return ctx.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE
