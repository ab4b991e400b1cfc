"""The options that commands share, the types of their values, and the connection that the cluster options choose."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from moorage.adapters.cli.printing.text import note
from moorage.adapters.webhook.address import Address, Service
from moorage.core.model.quantity import parse_seconds
from moorage.core.model.selectors import Selector

if TYPE_CHECKING:
    from moorage.adapters.remote.cluster import Cluster

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

kubeconfig_option = click.option(
    "--kubeconfig", type=EXISTING_FILE, help="By default $KUBECONFIG, ~/.kube/config, or the pod's service account."
)
context_option = click.option("--context", metavar="NAME", help="By default the kubeconfig's current one.")
config_option = click.option("--config", type=EXISTING_FILE, help="A file that enables, orders and configures plugins.")
output_option = click.option("-o", "--output", type=click.Choice(["table", "json"]), default="table", show_default=True)
why_option = click.option("--why", metavar="[NAMESPACE/]POD", help="Instead, say node by node why this pod waits.")
serve_option = click.option(
    "--serve", metavar="NAME", multiple=True, help="Take the place of this system, such as kueue. Repeatable."
)
delegate_option = click.option(
    "--delegate", metavar="NAME", multiple=True, help="Prepare jobs for this system, and leave them to it. Repeatable."
)


class Listen(click.ParamType[tuple[str, int]]):
    """HOST:PORT, as a tuple. An empty host means every address."""

    name = "host:port"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[str, int]:
        match = re.fullmatch(r"(.*):([0-9]{1,5})", value)
        if match is None or int(match[2]) > 65535:
            self.fail(f"{value!r} is not HOST:PORT, such as 127.0.0.1:8080 or :8080", param, ctx)
        return match[1].strip("[]"), int(match[2])


class DnsLabel(click.ParamType[str]):
    """A name of the form of a DNS label, or an empty one."""

    name = "name"

    def __init__(self, longest: int) -> None:
        self._longest = longest

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if len(value) > self._longest or not re.fullmatch("([a-z0-9]([-a-z0-9]*[a-z0-9])?)?", value):
            self.fail(f"{value!r} is no name of up to {self._longest} small letters, digits and hyphens", param, ctx)
        return str(value)


class Seconds(click.ParamType[float]):
    """Seconds, or a duration such as 1h30m."""

    name = "seconds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return parse_seconds(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


class LeaseSeconds(click.ParamType[int]):
    """A lease's duration, in whole seconds."""

    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        seconds = 0.0
        with suppress(ValueError):
            seconds = parse_seconds(value)
        if not (seconds.is_integer() and 2 <= seconds <= 3600):
            self.fail(f"{value!r} is no whole number of seconds from 2s to 1h", param, ctx)
        return int(seconds)


class ServiceName(click.ParamType[Service]):
    """The Service in front of the webhook."""

    name = "namespace/name[:port]"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Service:
        label = r"[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?"
        match = re.fullmatch(rf"({label})/({label})(?::([0-9]{{1,5}}))?", value)
        if match is None or not 0 < (port := int(match[3] or Service().port)) <= 65535:
            self.fail(f"{value!r} is not NAMESPACE/NAME[:PORT], such as moorage-system/moorage", param, ctx)
        return Service(match[1], match[2], port)


class HttpsUrl(click.ParamType[str]):
    """The webhook's address outside the cluster."""

    name = "https://host[:port]"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        match = re.fullmatch(r"(https://(?:[-A-Za-z0-9.]{1,253}|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?)/?", value)
        if match is None or not 0 < int(match[2] or 443) <= 65535:
            self.fail(f"{value!r} is not https://HOST[:PORT], such as https://moorage.example.com:9443", param, ctx)
        return match[1]


def one_address(service: Service | None, url: str | None) -> Address | None:
    """Return whichever of `--service` and `--url` was given."""
    if service and url:
        raise click.UsageError("give --service or --url, not both")
    return service or url


class SelectorText(click.ParamType[str]):
    """A label selector, which is validated but stays text."""

    name = "selector"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            Selector.parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)
        return str(value)


class PointInLog(click.ParamType[int | float]):
    """A sequence number as an int, or a time as a float."""

    name = "seq|time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int | float:
        if re.fullmatch(r"[0-9]{1,18}", value):
            return int(value)
        try:
            return parse_time(value, "a record's number").timestamp()
        except ValueError as error:
            self.fail(str(error), param, ctx)


def parse_time(text: str, otherwise: str) -> datetime:
    """Parse a time that has a zone. `otherwise` says, for the error, what else the text could have been."""
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text!r} is neither {otherwise} nor a time such as 2026-03-01T09:30:00Z") from None
    if time.tzinfo is None:
        raise ValueError(f"{text!r} has no time zone; write it as {time.isoformat()}Z for UTC, or with an offset")
    return time


class Duration(click.ParamType[float]):
    """Seconds, or a duration such as 1h30m."""

    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return parse_seconds(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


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
    return kubeconfig_option(context_option(command))
