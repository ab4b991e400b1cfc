"""Turns a kubeconfig's user into headers and a TLS context."""

import base64
import os
import ssl
import subprocess
import tempfile
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from moorage.adapters.kubeconfig.files import Access, ExecPlugin, KubeconfigError, Server, User


class Credentials(NamedTuple):
    """What authenticates a request. `expires` is the Unix time that an exec plugin gave, or else 0."""

    headers: list[tuple[bytes, bytes]]
    tls: ssl.SSLContext
    expires: float


class _ExecStatus(msgspec.Struct, rename="camel"):
    """The `status` of an ExecCredential, which an exec plugin prints."""

    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _ExecCredential(msgspec.Struct):
    status: _ExecStatus


def load_credentials(access: Access, *, timeout: float | None = None) -> Credentials:
    """Read the user's files and run their exec plugin, if any. With a `timeout`, the plugin gets no terminal."""
    user = access.user
    issued = _run_plugin(user.exec, access.server, timeout) if user.exec and not user.token else _ExecStatus()
    try:
        tls = _tls(access.server, user, issued)
        expires = issued.expiration_timestamp.timestamp() if issued.expiration_timestamp else 0.0
        return Credentials(_headers(user, issued.token), tls, expires)
    except (ssl.SSLError, ValueError) as error:
        raise KubeconfigError(f"the kubeconfig has a certificate or key that cannot be used: {error}") from None
    except OSError as error:
        raise KubeconfigError(f"cannot read {error.filename}, which the kubeconfig names: {error.strerror}") from None


def _read(path: str) -> bytes:
    return Path(path).read_bytes() if path else b""


def _decode_base64(data: str) -> bytes:
    """Decode base64 strictly: a CA that silently came out empty would mean trusting the system's CAs."""
    return base64.b64decode("".join(data.split()), validate=True)


def _token(user: User) -> str:
    """`tokenFile` wins over `token`, as for kubectl, unless the file is missing or empty."""
    if user.token and not Path(user.token_file).is_file():
        return user.token
    return _read(user.token_file).decode() or user.token


def _headers(user: User, issued: str) -> list[tuple[bytes, bytes]]:
    provided = user.auth_provider.config.get("id-token", "") if user.auth_provider else ""
    token = (issued or _token(user) or provided).strip()
    authorization = token and f"Bearer {token}"
    if user.username and not token:
        authorization = "Basic " + base64.b64encode(f"{user.username}:{user.password}".encode()).decode()
    headers = [
        ("Authorization", authorization),
        ("Impersonate-User", user.as_user),
        ("Impersonate-Uid", user.as_uid),
        *(("Impersonate-Group", group) for group in user.as_groups),
    ]
    # The HTTP library's own complaint would quote the token.
    if not all(value.isprintable() for _, value in headers):
        raise KubeconfigError("the kubeconfig's token or user has a line break or another control character")
    return [(name.encode(), value.encode()) for name, value in headers if value]


def _tls(server: Server, user: User, issued: _ExecStatus) -> ssl.SSLContext:
    certificate = issued.client_certificate_data.encode() or _decode_base64(user.client_certificate_data)
    key = issued.client_key_data.encode() or _decode_base64(user.client_key_data)
    chain = (certificate or _read(user.client_certificate)) + b"\n" + (key or _read(user.client_key))
    files = None if certificate or key else (user.client_certificate, user.client_key or None)
    authority = None
    if not server.insecure_skip_tls_verify:
        authority = _decode_base64(server.certificate_authority_data) or _read(server.certificate_authority)
    has_certificate = certificate or user.client_certificate
    return _context(authority, chain if has_certificate else b"", files, server.url.startswith("http://"))


@lru_cache(maxsize=1)
def _context(
    authority: bytes | None, chain: bytes, files: tuple[str, str | None] | None, plain: bool
) -> ssl.SSLContext:
    """Build the TLS context. It is cached, since aiohttp reuses connections only for the same context object.

    An `authority` of None turns verification off. `chain` is the client's certificate and key, and `files` are the
    paths that they were read from, if any.
    """
    # The default context is strict from Python 3.13 on, and refuses the authorities of many older clusters.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if authority is None:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    elif authority:
        tls.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
    elif not plain:
        tls.load_default_certs()
    if chain and files:
        tls.load_cert_chain(*files)
    elif chain:
        # ssl takes a key only from a file.
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(chain)
            tls.load_cert_chain(file.name)
    return tls


def _run_plugin(plugin: ExecPlugin, server: Server, timeout: float | None) -> _ExecStatus:
    interactive = timeout is None and plugin.interactive_mode != "Never" and os.isatty(0)
    spec: dict[str, Any] = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _cluster_info(server)
    request = msgspec.json.encode({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec})
    variables = {each.name: each.value for each in plugin.env} | {"KUBERNETES_EXEC_INFO": request.decode()}
    title = f"the kubeconfig's credential plugin {plugin.command}"
    try:
        # Its stderr stays the user's, as that is where it asks them to log in.
        reply = subprocess.run(
            [plugin.command, *plugin.args],
            env=os.environ | variables,
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            timeout=timeout,
            check=True,
        )
        return msgspec.json.decode(reply.stdout, type=_ExecCredential).status
    except OSError as error:
        raise KubeconfigError(f"cannot run {title}: {error.strerror}\n{plugin.install_hint}".strip()) from None
    except subprocess.CalledProcessError as error:
        raise KubeconfigError(f"{title} failed with exit code {error.returncode}") from None
    except (subprocess.TimeoutExpired, ValueError, msgspec.DecodeError):
        raise KubeconfigError(f"{title} gave no credentials") from None


def _cluster_info(server: Server) -> dict[str, Any]:
    """Return `spec.cluster`, for a plugin that sets provideClusterInfo."""
    info: dict[str, Any] = msgspec.to_builtins(server)
    del info["certificate-authority"]
    for extension in info.pop("extensions"):
        if extension.get("name") == "client.authentication.k8s.io/exec":
            info["config"] = extension.get("extension")
    return {key: value for key, value in info.items() if value}
