"""Lets a question name a submitted job as the other commands do: by its name alone, or by a Slurm id or job name."""

from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any, TypeVar

from moorage.adapters.cli.jobs.lookup import AmbiguousJobError, NoSuchJobError, find, one_target, pods_of
from moorage.adapters.cli.options import connected
from moorage.adapters.cli.query.client import Client
from moorage.adapters.kubeconfig.files import KubeconfigError
from moorage.adapters.remote.errors import RemoteError
from moorage.core.errors import MoorageError
from moorage.core.insight.answers import Ref
from moorage.integrations.kjob.keys import MODES
from moorage.integrations.kjob.pods import order

T = TypeVar("T")


def about_named(client: Client, options: Mapping[str, Any], ask: Callable[[Ref], T]) -> T:
    """Ask about what `words` name. KIND/NAME is first taken as it stands, since the log knows what is gone too."""
    words = options["words"]
    word, slash, _ = "/".join(words).partition("/")
    if not slash or word.lower() in ("slurm", "interactive"):
        try:
            ref = _submitted(client, options)
        except KubeconfigError:
            ref = client.ref(words)
        return ask(ref)
    try:
        return ask(client.ref(words))
    except RemoteError as unknown:
        if unknown.status != HTTPStatus.NOT_FOUND or word.lower() not in MODES:
            raise
        try:
            ref = _submitted(client, options)
        except AmbiguousJobError:
            raise
        except (KubeconfigError, RemoteError, NoSuchJobError):
            raise unknown from None
    return ask(ref)


def _submitted(client: Client, options: Mapping[str, Any]) -> Ref:
    """Find the job in the cluster. For an element of an array, that is its latest first pod, if it has one yet."""
    target = one_target(options["words"])
    with connected(options) as (cluster, _):
        job = find(cluster, client.namespace, target)
        if len(job.positions or ()) > 1:
            raise MoorageError(f"{target.name} is several elements; name one, or the whole array")
        pods = sorted(filter(job.has, pods_of(cluster, job.root)), key=order) if job.positions else []
    named = max(pods, key=lambda pod: order(pod)[1], default=job.root)
    return Ref(kind=named["kind"].lower(), namespace=client.namespace, name=named["metadata"]["name"])
