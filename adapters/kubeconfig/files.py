"""Finds the server, the user and the namespace in kubeconfig files, by kubectl's rules.

No library follows those. In kubernetes-asyncio and kr8s the last of several files sets the current context, where
kubectl takes the first. kubernetes-asyncio also ignores impersonation, and it and lightkube are slow to import.
"""

import os
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from moorage.adapters.documents import read_file
from moorage.core.errors import FieldError, MoorageError, did_you_mean

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


class KubeconfigError(MoorageError):
    """The kubeconfig is missing or wrong, or its credentials cannot be had."""


class Server(msgspec.Struct, rename="kebab"):
    """A kubeconfig's `cluster`."""

    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    extensions: list[dict[str, Any]] = []

    @property
    def url(self) -> str:
        return (self.server if "://" in self.server else f"https://{self.server}").rstrip("/")

    def proxy(self) -> str | None:
        """Return `proxy-url`, or else the environment's proxy unless the server is on loopback or in $NO_PROXY."""
        url = urllib.parse.urlsplit(self.url)
        direct = url.hostname in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(url.hostname or "")
        proxy = self.proxy_url or (None if direct else urllib.request.getproxies().get(url.scheme))
        return f"http://{proxy}" if proxy and "://" not in proxy else proxy


class _EnvVar(msgspec.Struct):
    name: str
    value: str = ""


class ExecPlugin(msgspec.Struct, rename="camel"):
    """A user's `exec`: a program that prints credentials."""

    command: str = ""
    api_version: str = ""
    args: list[str] = []
    env: list[_EnvVar] = []
    install_hint: str = ""
    interactive_mode: str = "IfAvailable"
    provide_cluster_info: bool = False


class _AuthProvider(msgspec.Struct):
    """A user's legacy `auth-provider`, such as oidc."""

    name: str = ""
    config: dict[str, Any] = {}


class User(msgspec.Struct, rename="kebab"):
    """A kubeconfig's `user`."""

    token: str = ""
    token_file: str = msgspec.field(name="tokenFile", default="")
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    username: str | int = ""
    password: str | int = ""
    exec: ExecPlugin | None = None
    auth_provider: _AuthProvider | None = None
    as_user: str = msgspec.field(name="as", default="")
    as_uid: str = ""
    as_groups: list[str] = []


class _Context(msgspec.Struct):
    cluster: str = ""
    user: str = ""
    namespace: str = ""


class _Entry(msgspec.Struct):
    """An item of `clusters`, `users` or `contexts`. It sets only the field that goes with its list."""

    name: str = ""
    cluster: Server = msgspec.field(default_factory=Server)
    user: User = msgspec.field(default_factory=User)
    context: _Context = msgspec.field(default_factory=_Context)


class _File(msgspec.Struct, rename="kebab"):
    current_context: str = ""
    clusters: list[_Entry] = []
    users: list[_Entry] = []
    contexts: list[_Entry] = []


class Access(NamedTuple):
    """A context with its cluster and user looked up: all that is needed to connect."""

    server: Server
    user: User
    namespace: str


def find_access(kubeconfig: Path | str | None, context: str | None) -> Access:
    """Use the given file, else those in $KUBECONFIG, else ~/.kube/config, else the pod's service account."""
    if kubeconfig:
        return _resolve_context([Path(os.path.expanduser(kubeconfig))], context)  # noqa: PTH111 - Path's raises for ~nobody
    listed = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")  # noqa: PTH111
    if paths := [Path(each) for each in listed.split(os.pathsep) if os.path.exists(each)]:  # noqa: PTH110
        return _resolve_context(paths, context)
    if not context and os.environ.get("KUBERNETES_SERVICE_HOST") and (_SERVICE_ACCOUNT / "token").exists():
        return access_of_this_pod()
    raise KubeconfigError(f"no kubeconfig at {listed}; give --kubeconfig or set $KUBECONFIG")


def _resolve_context(paths: list[Path], name: str | None) -> Access:
    """Resolve a context. Of several files, the first that has a name or a current-context wins."""
    files = [_read(path) for path in paths]
    source = os.pathsep.join(map(str, paths))

    def first(what: str, name: str) -> _Entry:
        entries: list[_Entry] = [entry for file in files for entry in getattr(file, f"{what}s")]
        if found := next((entry for entry in entries if entry.name == name), None):
            return found
        raise KubeconfigError(f"{source} has no {what} {name!r}{did_you_mean(name, (each.name for each in entries))}")

    name = name or next((file.current_context for file in files if file.current_context), "")
    if not name:
        raise KubeconfigError(f"{source} has no current-context; give --context")
    context = first("context", name).context
    server = first("cluster", context.cluster).cluster
    if not server.server:
        raise KubeconfigError(f"{source}: the cluster {context.cluster!r} has no server")
    try:
        _ = urllib.parse.urlsplit(server.url).port
    except ValueError as error:
        raise KubeconfigError(f"{source}: the address of the cluster {context.cluster!r} is wrong: {error}") from None
    # As for kubectl, a user that is not there is anonymous.
    user = next((entry.user for file in files for entry in file.users if entry.name == context.user), User())
    return Access(server, user, context.namespace or "default")


def _read(path: Path) -> _File:
    """Parse one file, and make the paths in it absolute, since they are relative to that file."""
    try:
        file = msgspec.convert(next(iter(read_file(path)), None) or {}, _File)
    except msgspec.ValidationError as error:
        raise KubeconfigError(f"{path} is not a kubeconfig: {FieldError.of(error)}") from None
    except MoorageError as error:
        raise KubeconfigError(f"cannot read the kubeconfig {error}") from None

    def absolute(name: str) -> str:
        return name and str(path.absolute().parent / name)

    for server in (entry.cluster for entry in file.clusters):
        server.certificate_authority = absolute(server.certificate_authority)
    for user in (entry.user for entry in file.users):
        user.token_file = absolute(user.token_file)
        user.client_certificate, user.client_key = absolute(user.client_certificate), absolute(user.client_key)
        if user.exec and os.sep in user.exec.command:
            user.exec.command = absolute(user.exec.command)
    return file


def access_of_this_pod() -> Access:
    """Return the access that the pod's service account gives."""
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    url = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    namespace = _SERVICE_ACCOUNT / "namespace"
    return Access(
        Server(url, certificate_authority=str(_SERVICE_ACCOUNT / "ca.crt")),
        User(token_file=str(_SERVICE_ACCOUNT / "token")),
        namespace.read_text().strip() if namespace.exists() else "default",
    )
