"""The client of the query API: through the API server with the kubeconfig, or straight to a `--server`."""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from http import HTTPStatus
from typing import Any, TypeVar

import click
import msgspec
from msgspec.structs import replace

from moorage.adapters.cli.options import connected
from moorage.adapters.kubeconfig.files import Access, KubeconfigError, Server, User, find_access
from moorage.adapters.remote.cluster import connection_of
from moorage.adapters.remote.connection import Connection
from moorage.adapters.remote.errors import PlainTextError, RemoteError
from moorage.core.errors import FieldError, MoorageError
from moorage.core.insight.answers import Page, Ref
from moorage.core.insight.questions import PREFIX, AskWhatIf, Paged, Question

T = TypeVar("T")

_MOST_RETRIES = 2


class Client:
    """Sends questions and decodes answers. It is `direct` if it bypasses the API server."""

    def __init__(self, connection: Connection, namespace: str, *, direct: bool) -> None:
        self.namespace = namespace
        self._connection = connection
        self._direct = direct
        self._is_confined = False

    def ask(self, question: Question, answer: type[T]) -> T:
        """Ask again for as long as the log is still being read, and a few times while the controller is busy."""
        retries = 0
        while True:
            try:
                if (found := self.send(question)).get("kind") != "Status":
                    return msgspec.convert(found, answer)
            except msgspec.ValidationError as error:
                raise MoorageError(f"the answer is not Moorage's: {FieldError.of(error)}") from None
            except RemoteError as error:
                if not error.status or not error.is_transient or (retries := retries + 1) > _MOST_RETRIES:
                    raise
                time.sleep(1)

    def send(self, question: Question) -> dict[str, Any]:
        """Send a question once. If one about all namespaces is forbidden, ask about the client's own from then on."""
        if not (question.namespace or self._is_confined):
            try:
                return self._send(question)
            except RemoteError as error:
                if error.status != HTTPStatus.FORBIDDEN:
                    raise
        found = self._send(replace(question, namespace=question.namespace or self.namespace))
        self._is_confined |= not question.namespace
        return found

    def _send(self, question: Question) -> dict[str, Any]:
        fields, path = msgspec.to_builtins(question), f"{PREFIX}/{question.resource}"
        query = {name: str(value) for name, value in fields.items() if value is not None and name != "type"}
        try:
            if isinstance(question, AskWhatIf):
                return self._connection.request("POST", path, body=fields)
            return self._connection.request("GET", path, query)
        except RemoteError as error:
            raise self._explained(error) from None

    def all_of(self, question: Paged, row: type[T]) -> Page[T]:
        """Fetch every page of a list."""
        kind = Page[row]  # type: ignore[valid-type]
        page = self.ask(question, kind)
        while page.continue_:
            more = self.ask(replace(question, continue_=page.continue_), kind)
            page = replace(more, items=[*page.items, *more.items])
        return page

    def ref(self, words: tuple[str, ...]) -> Ref:
        """Take KIND/NAME or KIND NAME, as kubectl does."""
        kind, _, name = "/".join(words).partition("/")
        if not (kind and name) or len(words) > 2 or (len(words) == 2 and "/" in words[0]):
            raise click.UsageError("name one workload as KIND/NAME, such as job/train or pod/train-0")
        return Ref(kind=kind, namespace=self.namespace, name=name)

    def _explained(self, error: RemoteError) -> RemoteError:
        """Reword an error that comes from the way to Moorage, with what to do about it."""
        if self._direct and error.status == HTTPStatus.UNAUTHORIZED:
            return RemoteError("that server needs a valid Kubernetes token, in --token or MOORAGE_TOKEN", error.status)
        if error.status == HTTPStatus.NOT_FOUND and ("page not found" in str(error) or "could not find" in str(error)):
            hint = "install the chart with api.enabled, or give the controller's --listen address as --server"
            return RemoteError(f"the cluster does not serve {PREFIX}; {hint}", error.status)
        if error.status == HTTPStatus.SERVICE_UNAVAILABLE and isinstance(error, PlainTextError):
            return RemoteError(f"the API server cannot reach Moorage: {error}", error.status)
        return error


@contextmanager
def connect(options: Mapping[str, Any]) -> Iterator[Client]:
    """Make a client from the command's options. The kubeconfig's credentials are never sent to a `--server`."""
    if not options.get("server"):
        with connected(options) as (cluster, namespace):
            yield Client(connection_of(cluster), namespace, direct=False)
        return
    url = options["server"] if "://" in options["server"] else f"http://{options['server']}"
    with closing(Connection(Access(Server(url), User(token=options["token"] or ""), ""))) as connection:
        yield Client(connection, options["namespace"] or _usual_namespace(options), direct=True)


def _usual_namespace(options: Mapping[str, Any]) -> str:
    """Return the kubeconfig's namespace. There need be no kubeconfig, unless the options name one."""
    with nullcontext() if options["kubeconfig"] or options["context"] else suppress(KubeconfigError):
        return find_access(options["kubeconfig"], options["context"]).namespace
    return "default"
