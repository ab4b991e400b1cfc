"""The objects that make the API server call us: a MutatingWebhookConfiguration, a CRD, or an APIService.

The object that makes the API server pass questions on.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from yarl import URL

from moorage.adapters.api_paths import kind_path
from moorage.adapters.kubernetes.client import Client
from moorage.adapters.kubernetes.list_watch import ObjectWatch
from moorage.core.insight.questions import GROUP, VERSION
from moorage.core.model.objects import Kind

CONFIGURATION: Kind[None] = Kind(
    "admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration", "mutatingwebhookconfigurations", namespaced=False
)
CRD: Kind[None] = Kind(
    "apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions", namespaced=False
)
API_SERVICE: Kind[None] = Kind("apiregistration.k8s.io/v1", "APIService", "apiservices", namespaced=False)


class _Wire(msgspec.Struct, frozen=True, rename="camel"):
    pass


class _Service(_Wire, frozen=True):
    namespace: str
    name: str
    path: str = ""


class ClientConfig(_Wire, frozen=True):
    url: str = ""
    service: _Service | None = None
    ca_bundle: bytes = b""

    @property
    def host(self) -> str:
        """The name that the API server looks for in the certificate, or none if the address makes no sense."""
        url = f"https://{self.service.name}.{self.service.namespace}.svc" if self.service else self.url
        with suppress(ValueError):
            return URL(url).raw_host or ""
        return ""


class _Webhook(_Wire, frozen=True):
    client_config: ClientConfig = ClientConfig()


class _Conversion(_Wire, frozen=True):
    webhook: _Webhook = _Webhook()


class _Spec(ClientConfig, frozen=True):
    """An APIService has the Service and the bundle right here."""

    conversion: _Conversion = _Conversion()


class _Metadata(_Wire, frozen=True):
    resource_version: str


class TargetObject(_Wire, frozen=True):
    """An object of any of these kinds."""

    metadata: _Metadata
    webhooks: tuple[_Webhook, ...] = ()
    spec: _Spec = _Spec()


class CaBundleTarget(NamedTuple):
    kind: Kind[None]
    name: str
    # Where the object may as well lead to another system, the path that shows that it leads to us.
    path: str = ""

    def __str__(self) -> str:
        return f"{self.kind.name}/{self.name}"

    def client_configs(self, found: TargetObject) -> Iterator[tuple[str, ClientConfig]]:
        """Yield those that lead to us, each with its JSON pointer."""
        configs = {f"/webhooks/{index}/clientConfig": each.client_config for index, each in enumerate(found.webhooks)}
        configs["/spec/conversion/webhook/clientConfig"] = found.spec.conversion.webhook.client_config
        configs["/spec"] = found.spec
        for pointer, config in configs.items():
            if config.host and (config.service.path if config.service else config.url).endswith(self.path):
                yield pointer, config

    async def follow(self, client: Client, seen: Callable[[TargetObject | None], None]) -> None:
        await ObjectWatch(client, self.kind, self.name, TargetObject, seen).run()

    async def set_bundles(self, client: Client, found: TargetObject, bundles: Mapping[str, bytes]) -> None:
        """It is a conflict if the object has changed since it was found, so that nobody's certificate is lost."""
        patch: list[dict[str, Any]] = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": found.metadata.resource_version},
            *({"op": "add", "path": f"{pointer}/caBundle", "value": bundle} for pointer, bundle in bundles.items()),
        ]
        path = kind_path(self.kind, name=self.name)
        await client.request("PATCH", path, body=patch, content_type="application/json-patch+json")


OUR_API_SERVICE = CaBundleTarget(API_SERVICE, f"{VERSION}.{GROUP}")
