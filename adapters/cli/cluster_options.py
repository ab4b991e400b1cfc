"""Options of the commands that talk to a cluster."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from moorage.adapters.cli.printing.text import note

if TYPE_CHECKING:
    from moorage.adapters.remote.cluster import Cluster

_Command = TypeVar("_Command", bound=Callable[..., Any])


@contextmanager
def connected(options: Mapping[str, Any]) -> Iterator[tuple["Cluster", str]]:
    """Give the cluster and the namespace that `cluster_options` chose, and in the end print the server's warnings."""
    from moorage.adapters.remote.cluster import Cluster

    with Cluster(options["kubeconfig"], options["context"]) as cluster:
        try:
            yield cluster, options["namespace"] or cluster.namespace
        finally:
            for warning in cluster.warnings:
                note(warning)


def cluster_options(command: _Command) -> _Command:
    """Add the parameters `kubeconfig`, `context` and `namespace`, each None unless it is given."""
    return _with_cluster(command, "-n", "--namespace")


def slurm_cluster_options(command: _Command) -> _Command:
    """The same, for commands whose -n is Slurm's."""
    return _with_cluster(command, "--namespace")


def _with_cluster(command: _Command, *namespace_flags: str) -> _Command:
    command = click.option(*namespace_flags, metavar="NAME", help="By default the context's.")(command)
    command = click.option("--context", metavar="NAME", help="By default the kubeconfig's current one.")(command)
    return click.option(
        "--kubeconfig",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="By default $KUBECONFIG, ~/.kube/config, or the pod's service account.",
    )(command)
