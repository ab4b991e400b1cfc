"""Self-signed certificates, and the bundles in which the API server trusts them."""

import ipaddress
import re
import secrets
import ssl
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from pathlib import Path
from tempfile import NamedTemporaryFile

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

MAX_BUNDLE_ENTRIES = 32
# The API server's clock may be behind ours.
_BACKDATING = timedelta(hours=1)
_PEM = serialization.Encoding.PEM
# A standby is the leader's client.
_USES = (ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH)


@dataclass(frozen=True)
class Identity:
    """A private key, and its self-signed certificate for some hosts."""

    hosts: frozenset[str]
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def issue(cls, hosts: frozenset[str], now: datetime, lifetime: timedelta) -> "Identity":
        """Make a new one. It is not a CA, so to trust it is to trust this one key for these hosts."""
        key = ec.generate_private_key(ec.SECP256R1())
        # Verifiers look a certificate up by its subject, so each has its own.
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"moorage-{secrets.token_hex(8)}")])
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
            .not_valid_before(now - _BACKDATING)
            .not_valid_after(now + lifetime)
            .add_extension(x509.SubjectAlternativeName(map(_alternative_name, sorted(hosts))), critical=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage(_USES), critical=False)
            .sign(key, hashes.SHA256())
        )
        return cls(hosts, key, certificate)

    @property
    def expiry(self) -> datetime:
        return self.certificate.not_valid_after_utc

    def load_into(self, context: ssl.SSLContext, temp_dir: Path) -> None:
        """Give it to a context. `ssl` takes a key only from a file, so that is encrypted with a one-time password."""
        password = secrets.token_hex().encode()
        encryption = serialization.BestAvailableEncryption(password)
        with NamedTemporaryFile(dir=temp_dir, buffering=0) as file:
            file.write(self.key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, encryption))
            file.write(self.certificate.public_bytes(_PEM))
            context.load_cert_chain(file.name, password=password)


def bundle_with(bundle: bytes, ours: Sequence[x509.Certificate], now: datetime) -> bytes | None:
    """Return the bundle with our certificates last, or None if it can stay as it is.

    A full bundle drops its first entries. A live process moves its own back to the end once they leave the newer half,
    so a process that keeps restarting pushes out only its own old certificates.
    """
    valid = [each for each in _certificates(bundle) if each.not_valid_after_utc > now]
    if all(each in valid[-MAX_BUNDLE_ENTRIES // 2 :] for each in ours):
        return None
    kept = [*(each for each in valid if each not in ours), *ours][-MAX_BUNDLE_ENTRIES:]
    return b"".join(each.public_bytes(_PEM) for each in kept)


@lru_cache(maxsize=1)
def without_authorities(bundle: bytes) -> str:
    """Return the bundle's certificates that are not CAs. A CA that someone added may have signed for anybody."""
    single = x509.BasicConstraints(ca=False, path_length=None)
    kept = (each for each in _certificates(bundle) if any(part.value == single for part in each.extensions))
    return b"".join(each.public_bytes(_PEM) for each in kept).decode()


def _certificates(bundle: bytes) -> Iterator[x509.Certificate]:
    """Parse a bundle's entries one by one, so that a broken one does not lose the others."""
    for block in re.findall(rb"-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----", bundle):
        with suppress(ValueError, x509.InvalidVersion):
            yield x509.load_pem_x509_certificate(block)


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
