"""The objects that make the API server call us, and so need our certificate in their caBundle.

They are a MutatingWebhookConfiguration, the CRDs that we convert, and an APIService.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from yarl import URL

from moorage.adapters.api_paths import kind_path
from moorage.adapters.kubernetes.client import Client
from moorage.adapters.kubernetes.list_watch import ObjectWatch
from moorage.core.framework.exports import Subresource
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
    """A struct with camelCase fields."""


class _Service(_Wire, frozen=True):
    namespace: str
    name: str
    path: str = ""


class ClientConfig(_Wire, frozen=True):
    """Where the API server calls, and whom it trusts there."""

    url: str = ""
    service: _Service | None = None
    ca_bundle: bytes = b""

    @property
    def host(self) -> str:
        """The name that the API server looks for in the certificate, or "" if the address is invalid."""
        url = f"https://{self.service.name}.{self.service.namespace}.svc" if self.service else self.url
        with suppress(ValueError):
            return URL(url).raw_host or ""
        return ""


class _Webhook(_Wire, frozen=True):
    client_config: ClientConfig = ClientConfig()


class _Conversion(_Wire, frozen=True):
    webhook: _Webhook = _Webhook()


class _Spec(ClientConfig, frozen=True):
    """The spec of a CRD, which has a conversion, or of an APIService, which is itself a ClientConfig."""

    conversion: _Conversion = _Conversion()
    # An APIService that has this may have no caBundle.
    unverified: bool = msgspec.field(default=False, name="insecureSkipTLSVerify")


class _Metadata(_Wire, frozen=True):
    resource_version: str


class TargetObject(_Wire, frozen=True):
    """The fields that we read of an object of any of the three kinds."""

    metadata: _Metadata
    webhooks: tuple[_Webhook, ...] = ()
    spec: _Spec = _Spec()


class CaBundleTarget(NamedTuple):
    """Names one such object.

    If it might lead to another system, `path` is the URL suffix that shows it is ours, or `service` the Service's name.
    """

    kind: Kind[None]
    name: str
    path: str = ""
    service: str = ""

    def __str__(self) -> str:
        return f"{self.kind.name}/{self.name}"

    def client_configs(self, found: TargetObject) -> Iterator[tuple[str, ClientConfig]]:
        """Yield the client configs that lead to us, each with its JSON pointer."""
        configs = {f"/webhooks/{index}/clientConfig": each.client_config for index, each in enumerate(found.webhooks)}
        configs["/spec/conversion/webhook/clientConfig"] = found.spec.conversion.webhook.client_config
        configs["/spec"] = found.spec
        for pointer, config in configs.items():
            if self.service and not (config.service and config.service.name == self.service):
                continue
            if config.host and (config.service.path if config.service else config.url).endswith(self.path):
                yield pointer, config

    async def watch(self, client: Client, on_change: Callable[[TargetObject | None], None]) -> None:
        await ObjectWatch(client, self.kind, self.name, TargetObject, on_change).run()

    async def set_bundles(self, client: Client, found: TargetObject, bundles: Mapping[str, bytes]) -> None:
        """Patch caBundles by JSON pointer. It fails if the object has changed, to lose no certificate."""
        patch: list[dict[str, Any]] = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": found.metadata.resource_version},
            *({"op": "add", "path": f"{pointer}/caBundle", "value": bundle} for pointer, bundle in bundles.items()),
        ]
        path = kind_path(self.kind, name=self.name)
        await client.request("PATCH", path, body=patch, content_type="application/json-patch+json")


OUR_API_SERVICE = CaBundleTarget(API_SERVICE, f"{VERSION}.{GROUP}")


def plugin_api_services(served: Iterable[Subresource]) -> list[CaBundleTarget]:
    """List the APIServices of these. Each may be another system's, and is ours only while it names our Service."""
    names = {".".join(reversed(each.api_version.split("/"))) for each in served}
    return [CaBundleTarget(API_SERVICE, name, service="moorage-api") for name in sorted(names)]
