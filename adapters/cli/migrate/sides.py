"""The two sides of a migration as the cluster has them: the other system's installation, and Moorage's."""

import time
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from typing import Any

import msgspec
from msgspec.structs import replace

from moorage.adapters.api_paths import kind_path
from moorage.adapters.cli.release.cluster import list_objects, systems_of
from moorage.adapters.cli.release.installation import DEPLOYMENT, Installation, find_moorage
from moorage.adapters.documents import parse
from moorage.adapters.registry import as_ours, load_registry
from moorage.adapters.remote.connection import Connection
from moorage.adapters.remote.paths import Manifest
from moorage.adapters.tls.ca_bundle import CONFIGURATION, CRD, OUR_API_SERVICE, CaBundleTarget, plugin_api_services
from moorage.adapters.webhook import configuration
from moorage.adapters.webhook.address import CONFIGURATION_NAME, CONVERT_PATH, Service
from moorage.adapters.webhook.ca_bundle import ca_bundle_targets
from moorage.core.config import Config, PluginConfig, parse_config
from moorage.core.errors import FieldError, MoorageError
from moorage.core.events import AnyObject
from moorage.core.framework.systems import System
from moorage.core.framework.takeover import MIGRATION_POD, Difference, Part
from moorage.core.handover.settings import honoured, unequal
from moorage.core.handover.snapshot import Snapshot
from moorage.core.handover.work import FINALIZERS_BEFORE
from moorage.core.model.objects import POD, Kind
from moorage.core.paths import get_path
from moorage.core.policy import Policy
from moorage.core.registry import Registry

_VALIDATING: Kind[None] = Kind(
    CONFIGURATION.api_version, "ValidatingWebhookConfiguration", "validatingwebhookconfigurations", namespaced=False
)


@cache
def _registry(switches: tuple[tuple[str, bool | None], ...]) -> Registry:
    """Load the plugins for a config that names these. That is slow, and a policy is built for each refused setting."""
    return load_registry(Config(plugins={name: PluginConfig(enabled) for name, enabled in switches}))


def _build(config: Config, serve: list[str], delegate: list[str], node_selector: str = "") -> Policy:
    registry = _registry(tuple((name, each.enabled) for name, each in config.plugins.items()))
    return registry.build(registry.resolve(config, node_selector, also=registry.take_up(serve, delegate)))


def _document(installation: Installation, connection: Connection) -> Any:
    documents = parse(installation.config_text(connection).encode(), f"the config of {installation}", keep_nulls=True)
    return next((each for each in documents if each is not None), None)


def _as_selector(labels: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


class Sides:
    """Reads both installations. `alone` is the policy that serves only this system, with the default settings."""

    def __init__(self, name: str) -> None:
        self.name, self.alone = name, _build(Config(), [name], [])
        self.plugin, system = next(
            (plugin, each) for plugin, each in self.alone.systems if isinstance(each, System) and each.name == name
        )
        if system.takeover is None:
            raise MoorageError(
                f"there is no migration from {name} yet. Run with --serve {name}, and then scale {name} to zero"
            )
        self.system, self.takeover = system, system.takeover

    def connect(self, connection: Connection, namespace: str | None) -> None:
        self.connection, self.moorage = connection, find_moorage(connection)
        self.namespace = namespace or self._watched_namespace
        if not self.deployments():
            labels = self._selector or _as_selector(self.system.labels[0])
            raise MoorageError(
                f"the namespace {self.namespace} has no Deployment of {self.name}'s, with the label {labels}."
                " Give --namespace if it is elsewhere"
            )

    @property
    def _selector(self) -> str:
        return _as_selector(self.takeover.labels)

    @cached_property
    def kinds(self) -> set[str]:
        """The ids of the system's own kinds. Those of its ConfigMaps depend on its settings."""
        settings = next(each.settings for each in self.policy.record.plugins if each.name == self.plugin)
        watches_one = any(kind.only for kind in self.alone.kinds.values())
        config = Config(plugins={self.plugin: PluginConfig(settings=dict(settings))}) if watches_one else Config()
        return _build(config, [self.name], []).kinds.keys() - _build(Config(), [], []).kinds.keys()

    def is_its_pod(self, labels: Mapping[str, str] | None) -> bool:
        return any(each.items() <= (labels or {}).items() for each in self.system.labels)

    def deployments(self) -> list[Manifest]:
        found = list_objects(self.connection, DEPLOYMENT, self._selector, self.namespace)
        return [each for each in found if self.is_its_pod(get_path(each, ("spec", "template", "metadata", "labels")))]

    def parts(self, *, operators: bool) -> list[Manifest]:
        """List the further Deployments to stop: the operators, or the others."""
        parts = [each for each in self.takeover.parts if each.restores_others == operators and not each.stays_for]
        found = list_objects(self.connection, DEPLOYMENT, namespace=self.namespace) if parts else ()
        return [
            each.manifest
            for each in map(Installation, found)
            if any(part.selects(each.pod_labels) for part in parts) and not self.is_its_pod(each.pod_labels)
        ]

    def has_pods(self, deployments: Iterable[Manifest]) -> bool:
        labels = [Installation(each).pod_labels for each in deployments]
        return any(each.items() <= pod["metadata"]["labels"].items() for pod in self._live_pods() for each in labels)

    @property
    def is_wanted(self) -> bool:
        """Whether the system has a Deployment that is not scaled to zero."""
        return any(each["spec"]["replicas"] for each in self.deployments())

    @property
    def is_served(self) -> bool:
        """Whether Moorage is set up to take the system's place."""
        return self.moorage is not None and self.name in self._flag("serve") and "--shadow" not in self.moorage.words

    def webhook_configurations(self) -> Iterator[tuple[Kind[None], Manifest, str]]:
        """Yield each with its kind, and with CEL for the requests that it is still to get, if any."""
        for kind in (CONFIGURATION, _VALIDATING):
            for each in list_objects(self.connection, kind, self._selector):
                if self._selector:
                    yield kind, each, ""
                elif part := self._part_behind(each):
                    yield kind, each, part.stays_for

    def _part_behind(self, configuration: Manifest) -> Part | None:
        """Labels such as `app=admission` are common, so its webhooks must also lead to the system's namespace."""
        homes = {get_path(each, ("clientConfig", "service", "namespace")) for each in configuration.get("webhooks", ())}
        labels = configuration["metadata"].get("labels") or {}
        parts = self.takeover.parts if homes == {self.namespace} else ()
        return next((each for each in parts if Part(each.webhook_labels or each.labels).selects(labels)), None)

    def leftovers(self) -> Iterator[tuple[Kind[Any], Manifest]]:
        for kind, is_left in self.takeover.leftovers:
            found = (each for each in list_objects(self.connection, kind) if is_left(each))
            yield from ((kind, each) for each in found if "deletionTimestamp" not in each["metadata"])

    def crds(self) -> list[Manifest]:
        """List those whose conversions Moorage can serve."""
        return self._find([each for each in ca_bundle_targets(self.alone) if each.kind is CRD])

    def api_services(self) -> list[Manifest]:
        return self._find(plugin_api_services(self.alone.subresources))

    def _find(self, targets: list[CaBundleTarget]) -> list[Manifest]:
        return list(filter(None, (self.connection.find(kind_path(each.kind, name=each.name)) for each in targets)))

    def our_webhooks(self) -> list[Manifest]:
        return [
            each
            for found in self._find([CaBundleTarget(CONFIGURATION, CONFIGURATION_NAME)])
            for each in found.get("webhooks", ())
        ]

    def our_conversion(self) -> Manifest:
        """Return the clientConfig for a CRD. It has the admission webhooks' address and certificates."""
        config = dict(next((each["clientConfig"] for each in self.our_webhooks()), {"service": Service()._asdict()}))
        if "url" in config:
            return config | {"url": config["url"].rpartition("/moorage/")[0] + CONVERT_PATH}
        return config | {"service": config["service"] | {"path": CONVERT_PATH}}

    def our_api(self) -> Manifest:
        """Return the spec of Moorage's own APIService, which is empty if there is none."""
        return next((dict(each["spec"]) for each in self._find([OUR_API_SERVICE])), {})

    @cached_property
    def _our_config(self) -> Config:
        try:
            document = _document(self.moorage, self.connection) if self.moorage else None
            return parse_config(as_ours(document) or {})
        except FieldError as error:
            raise MoorageError(f"the config of {self.moorage}: {error}") from None

    def _flag(self, name: str) -> list[str]:
        return self.moorage.flag(name) if self.moorage else []

    def _policy_with(self, settings: dict[str, Any] | None) -> Policy:
        """Return Moorage's policy if it served the system, with these settings or else with those that it has."""
        config = self._our_config
        if settings is not None:
            section = replace(config.plugins.get(self.plugin, PluginConfig()), settings=settings)
            config = replace(config, plugins={**config.plugins, self.plugin: section})
        delegated = [each for each in self._flag("delegate") if each != self.name]
        return _build(config, [*self._flag("serve"), self.name], delegated, "".join(self._flag("node-selector")[-1:]))

    @cached_property
    def _watched_namespace(self) -> str:
        """The namespace in which Moorage looks for the system's pods."""
        return next(each.namespace for each in systems_of(self._policy_with(None)) if each.name == self.name)

    @cached_property
    def _carried_over(self) -> tuple[dict[str, Any], list[Difference]]:
        """The settings that the system's config file stands for, and those that are left out since they are refused."""
        theirs = Installation(self.deployments()[0])
        if not isinstance(document := _document(theirs, self.connection), dict | None):
            raise MoorageError(f"the config of {theirs} is no mapping")
        settings = self.takeover.settings(document, self.namespace, theirs.container.get("image", ""), theirs.flag)
        for setting, flag in self.takeover.config_maps.items():
            for path in theirs.flag(flag)[-1:]:
                name, _ = next(theirs.config_maps_at(path), ("", ""))
                settings |= {setting: name} if name else {f"--{flag}": path}
        return honoured(settings, self._policy_with)

    @cached_property
    def policy(self) -> Policy:
        """Moorage's policy if it serves the system, or else one that has the system's settings."""
        return self._policy_with(None if self.name in self._flag("serve") else self._carried_over[0])

    def chart_values(self) -> dict[str, Any]:
        """Return the values with which the chart serves the system as it is configured."""
        settings, _ = self._carried_over
        values: dict[str, Any] = {
            "serve": sorted({*self._flag("serve"), self.name}),
            "delegate": [each for each in self._flag("delegate") if each != self.name],
            "config": {"plugins": {self.plugin: {"settings": settings}}},
        }
        if configuration.names(wanted := self._policy_with(settings)) != configuration.names(self._policy_with({})):
            address = Service(self.moorage.namespace) if self.moorage else Service()
            values["webhook"] = {
                "configuration": msgspec.json.encode(configuration.configuration(wanted, address)).decode()
            }
        return values

    def differences(self) -> Iterator[Difference]:
        """Yield those of the installations, as against those of queues and jobs."""
        settings, refused = self._carried_over
        yield from refused
        wanted, present = (
            next(each.settings for each in policy.record.plugins if each.name == self.plugin)
            for policy in (self._policy_with(settings), self.policy)
        )
        yield from unequal(wanted, present, self.takeover.own_settings)
        image = Installation(self.deployments()[0]).container.get("image")
        for each in map(Installation, self.parts(operators=False)):
            if each.container.get("image") == image:
                yield Difference(str(each), "it is a further scheduler, whose own settings would be lost", blocks=True)
        converted = {each.name for each in ca_bundle_targets(self.alone)}
        for crd in list_objects(self.connection, CRD, self._selector) if self._selector else ():
            if (name := crd["metadata"]["name"]) not in converted and get_path(crd, ("spec", "conversion", "webhook")):
                yield Difference(
                    f"{CRD.name} {name}", "nobody would convert it, so only its stored version could be read"
                )

    def problems(self) -> Iterator[str]:
        """Yield what must be mended before Moorage can take over. No flag overrides these."""
        for crd in self.crds():
            kind = self.alone.kinds[f"{crd['spec']['names']['kind']}.{crd['spec']['group']}"]
            served = {f"{crd['spec']['group']}/{each['name']}" for each in crd["spec"]["versions"] if each["served"]}
            if served.isdisjoint(kind.api_versions):
                yield f"the cluster does not serve {kind.name} as {kind.api_version}; upgrade {self.name} first"
        for name in self._lookalikes():
            yield (
                f"the pod {self.namespace}/{name} is not {self.name}'s, but has its labels, so Moorage would never"
                " begin; move it to another namespace"
            )
        values = f"`moorage migrate {self.name} --values` prints"
        if self.moorage is None:
            yield f"Moorage is not installed; install its chart with what {values}"
            return
        if not self.is_served:
            yield f"{self.moorage} does not serve {self.name}; upgrade its chart with what {values}"
            return
        if not self.moorage.is_rolled_out:
            yield f"{self.moorage} has no ready pod, or is being rolled out"
        if self._watched_namespace != self.namespace:
            yield f"Moorage looks for {self.name} in {self._watched_namespace}; upgrade its chart with what {values}"
        trusted = {each["name"] for each in self.our_webhooks() if each["clientConfig"].get("caBundle")}
        if missing := sorted(configuration.names(self.policy) - (trusted if self._flag("webhook") else set())):
            yield f"Moorage's webhook {missing[0]} is absent or has no certificate, so work could slip past queues"
        if not (self._flag("api") and self.our_api().get("caBundle")):
            for name in (each["metadata"]["name"] for each in self.api_services()):
                yield (
                    f"nobody would serve the APIService {name}, and no namespace could then be deleted;"
                    " set api.enabled in Moorage's chart, or delete that APIService"
                )

    def pods(self) -> list[Manifest]:
        """List those for which Moorage stands back."""
        return [pod for pod in self._live_pods() if self.is_its_pod(pod["metadata"]["labels"])]

    def _live_pods(self) -> Iterator[Manifest]:
        for pod in list_objects(self.connection, POD, namespace=self.namespace):
            if pod["metadata"].get("labels") and pod["status"].get("phase") not in ("Succeeded", "Failed"):
                yield pod

    def _lookalikes(self) -> Iterator[str]:
        """Name those of `pods` that would outlast the system's Deployments. Many operators have the same labels."""
        own = tuple(f"{each['metadata']['name']}-" for each in self.deployments())
        for metadata in (pod["metadata"] for pod in self.pods()):
            is_labelled = self._selector and self.takeover.labels.items() <= metadata["labels"].items()
            is_own = metadata["name"].startswith(own) or is_labelled
            if not (is_own or metadata["name"] == MIGRATION_POD):
                yield metadata["name"]

    def snapshot(self) -> Snapshot:
        """List all that the controller would watch. Pods come last, so that their jobs are known."""
        objects: list[AnyObject] = []
        manifests: dict[tuple[str, str], Manifest] = {}
        for decoder in sorted(self.policy.decoders(), key=lambda each: each.kind is POD):
            for manifest in self._objects(kind := decoder.kind):
                objects.append(decoded := decoder.decode_or_salvage(msgspec.json.encode(manifest)).object)
                if (
                    kind.id in self.kinds
                    or kind.id in self.policy.job_kinds
                    or (kind is POD and self._may_change(manifest))
                ):
                    manifests[kind.id, decoded.key] = manifest
        return Snapshot(self.policy, objects, manifests, time.time())

    def _objects(self, kind: Kind[Any]) -> Iterator[Manifest]:
        if not kind.only:
            tests = [each.is_left for each in self.takeover.leftovers if each.kind.id == kind.id]
            return (each for each in list_objects(self.connection, kind) if not any(test(each) for test in tests))
        namespace, _, name = kind.only.rpartition("/")
        return filter(None, [self.connection.find(kind_path(kind, namespace, name=name))])

    def _may_change(self, pod: Manifest) -> bool:
        """Say whether to keep the whole pod. All the pods of a large cluster would take gigabytes."""
        marks = {*self.policy.admitting_labels, *self.takeover.finalizers, FINALIZERS_BEFORE}
        return any(
            not marks.isdisjoint(pod["metadata"].get(each) or ()) for each in ("labels", "annotations", "finalizers")
        )
