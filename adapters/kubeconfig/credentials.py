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

from moorage.adapters.kubeconfig.files import Access, KubeconfigError, Plugin, Server, User


class Credentials(NamedTuple):
    headers: list[tuple[bytes, bytes]]
    tls: ssl.SSLContext
    # When a plugin said that they would, or else 0.
    expires: float


class _Issued(msgspec.Struct, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _ExecCredential(msgspec.Struct):
    status: _Issued


def obtain(access: Access, *, patience: float | None = None) -> Credentials:
    """With `patience`, a plugin gets that many seconds and no terminal."""
    user = access.user
    issued = _run(user.exec, access.server, patience) if user.exec and not user.token else _Issued()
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


def _unwrapped(data: str) -> bytes:
    """It must be strict: an authority that came out empty would mean the system's."""
    return base64.b64decode("".join(data.split()), validate=True)


def _token(user: User) -> str:
    is_missing = user.token and not Path(user.token_file).is_file()
    return user.token if is_missing else _read(user.token_file).decode() or user.token


def _headers(user: User, issued: str) -> list[tuple[bytes, bytes]]:
    provided = user.auth_provider.config.get("id-token", "") if user.auth_provider else ""
    token = (issued or _token(user) or provided).strip()
    basic = base64.b64encode(f"{user.username}:{user.password}".encode()).decode()
    headers = [
        ("Authorization", f"Bearer {token}" if token else f"Basic {basic}" if user.username else ""),
        ("Impersonate-User", user.as_user),
        ("Impersonate-Uid", user.as_uid),
        *(("Impersonate-Group", group) for group in user.as_groups),
    ]
    # The HTTP library's own complaint would quote the token.
    if not all(value.isprintable() for _, value in headers):
        raise KubeconfigError("the kubeconfig's token or user has a line break or another control character")
    return [(name.encode(), value.encode()) for name, value in headers if value]


def _tls(server: Server, user: User, issued: _Issued) -> ssl.SSLContext:
    given = issued.client_certificate_data.encode() or _unwrapped(user.client_certificate_data)
    given_key = issued.client_key_data.encode() or _unwrapped(user.client_key_data)
    chain = (given or _read(user.client_certificate)) + b"\n" + (given_key or _read(user.client_key))
    files = None if given or given_key else (user.client_certificate, user.client_key or None)
    authority = None
    if not server.insecure_skip_tls_verify:
        authority = _unwrapped(server.certificate_authority_data) or _read(server.certificate_authority)
    return _context(
        authority, chain if given or user.client_certificate else b"", files, server.url.startswith("http://")
    )


@lru_cache(maxsize=1)
def _context(
    authority: bytes | None, chain: bytes, files: tuple[str, str | None] | None, plain: bool
) -> ssl.SSLContext:
    """While it stays the same object, so do the connections. With None for authority, nothing is verified."""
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


def _run(plugin: Plugin, server: Server, patience: float | None) -> _Issued:
    interactive = patience is None and plugin.interactive_mode != "Never" and os.isatty(0)
    spec: dict[str, Any] = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _told(server)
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
            timeout=patience,
            check=True,
        )
        return msgspec.json.decode(reply.stdout, type=_ExecCredential).status
    except OSError as error:
        raise KubeconfigError(f"cannot run {title}: {error.strerror}\n{plugin.install_hint}".strip()) from None
    except subprocess.CalledProcessError as error:
        raise KubeconfigError(f"{title} failed with exit code {error.returncode}") from None
    except (subprocess.TimeoutExpired, ValueError, msgspec.DecodeError):
        raise KubeconfigError(f"{title} gave no credentials") from None


def _told(server: Server) -> dict[str, Any]:
    told: dict[str, Any] = msgspec.to_builtins(server)
    del told["certificate-authority"]
    for extension in told.pop("extensions"):
        if extension.get("name") == "client.authentication.k8s.io/exec":
            told["config"] = extension.get("extension")
    return {key: value for key, value in told.items() if value}
