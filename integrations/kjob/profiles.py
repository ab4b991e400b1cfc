"""Reads a profile, with its template and volume bundles, from a cluster or from files; or makes one for an image.

The schemas have as much of kjob's objects as the builder relies on, since a file has had no API server to check it.
"""

import copy
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec

from moorage.core.errors import FieldError, MoorageError, did_you_mean
from moorage.core.model.quantity import parse_amount
from moorage.integrations.kjob.keys import API_VERSION, INTERACTIVE, RAY_CLUSTER, RAY_JOB, Mode

Manifest = dict[str, Any]


class Source(Protocol):
    """A cluster or some files. Either method may raise a MoorageError, with an HTTP `status` where there is one."""

    @property
    def namespace(self) -> str: ...

    def get(self, api_version: str, kind: str, name: str, namespace: str = "") -> Manifest | None: ...

    def list(self, api_version: str, kind: str, namespace: str = "", labels: str = "") -> Iterable[Manifest]: ...


Spec = TypeVar("Spec")


class _Fields(msgspec.Struct, rename="camel"):
    pass


class _Named(_Fields):
    name: str


class _Metadata(_Fields):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Mount(_Named):
    mount_path: str


class _Resources(_Fields):
    requests: dict[str, str | float] = {}
    limits: dict[str, str | float] = {}

    def __post_init__(self) -> None:
        for name, quantity in (*self.requests.items(), *self.limits.items()):
            parse_amount(name, quantity)


class _Container(_Named):
    working_dir: str = ""
    env: list[_Named] = []
    volume_mounts: list[_Mount] = []
    resources: _Resources | None = None


class _Pod(_Fields):
    containers: Annotated[list[_Container], msgspec.Meta(min_length=1)]
    init_containers: list[_Container] = []
    volumes: list[_Named] = []
    tolerations: list[dict[str, Any]] = []
    affinity: dict[str, dict[str, Any]] = {}
    dns_config: dict[str, list[Any]] = {}


class _Described(_Fields, Generic[Spec]):
    spec: Spec
    metadata: _Metadata | None = None


class Template(_Fields, Generic[Spec]):
    template: _Described[Spec]


class _WorkerGroup(Template[_Pod]):
    group_name: str
    replicas: int = 0
    min_replicas: int = 0
    max_replicas: int = 0


class _RayCluster(_Fields):
    head_group_spec: Template[_Pod]
    worker_group_specs: list[_WorkerGroup] = []


class _RayJob(_Fields):
    ray_cluster_spec: _RayCluster | None = None
    cluster_selector: dict[str, str] = {}
    submitter_pod_template: _Described[_Pod] | None = None


SPECS = {
    "PodTemplate": _Pod,
    "JobTemplate": Template[_Pod],
    "RayJobTemplate": _RayJob,
    "RayClusterTemplate": _RayCluster,
}


class _SupportedMode(_Named):
    template: str
    required_flags: tuple[str, ...] = ()


class _ProfileSpec(_Fields):
    supported_modes: list[_SupportedMode]
    volume_bundles: list[str] = []


class ApplicationProfile(_Fields):
    spec: _ProfileSpec


class _BundleSpec(_Fields):
    volumes: list[_Named] = []
    container_volume_mounts: list[_Mount] = []
    env_vars: list[_Named] = []


class VolumeBundle(_Fields):
    spec: _BundleSpec


T = TypeVar("T")


class Profile(NamedTuple):
    """What an ApplicationProfile gives for one mode.

    Attributes:
        template: The metadata and spec of the root object, which are the caller's to change.
        bundles: The spec of each VolumeBundle.
    """

    template: Manifest
    required_flags: tuple[str, ...] = ()
    bundles: tuple[Manifest, ...] = ()


def read_profile(source: Source, namespace: str, name: str, mode: Mode) -> Profile:
    def read(kind: str, name: str, schema: type[T]) -> tuple[Manifest, T]:
        api_version = "v1" if kind == "PodTemplate" else API_VERSION
        if (found := source.get(api_version, kind, name, namespace)) is None:
            advice = hint(source, api_version, kind, name, namespace)
            raise MoorageError(f"namespace {namespace} has no {kind} {name}{advice}")
        try:
            return copy.deepcopy(found), msgspec.convert(found, schema)
        except msgspec.ValidationError as error:
            raise MoorageError(f"{kind} {namespace}/{name}: {FieldError.of(error)}") from None

    _, profile = read("ApplicationProfile", name, ApplicationProfile)
    modes = {each.name: each for each in profile.spec.supported_modes}
    if mode.name not in modes:
        raise MoorageError(f"the profile {name} has no mode {mode.name}; it has {', '.join(modes) or 'none'}")
    bundles = tuple(read("VolumeBundle", each, VolumeBundle)[0]["spec"] for each in profile.spec.volume_bundles)
    holder: Any = Template
    template, _ = read(mode.template_kind, modes[mode.name].template, holder[SPECS[mode.template_kind]])
    return Profile(template["template"], modes[mode.name].required_flags, bundles)


def profile_of_image(image: str, mode: Mode) -> Profile:
    def pod(name: str = "main") -> Manifest:
        return {"spec": {"containers": [{"name": name, "image": image}]}}

    workers = {"groupName": "workers", "replicas": 0, "minReplicas": 0, "maxReplicas": 2**31 - 1}
    cluster = {
        "headGroupSpec": {"rayStartParams": {}, "template": pod("ray-head")},
        "workerGroupSpecs": [{**workers, "rayStartParams": {}, "template": pod("ray-worker")}],
    }
    specs = {
        INTERACTIVE: pod()["spec"],
        RAY_CLUSTER: cluster,
        RAY_JOB: {"shutdownAfterJobFinishes": True, "rayClusterSpec": cluster},
    }
    return Profile({"spec": specs.get(mode, {"backoffLimit": 0, "template": pod()})})


def hint(source: Source, api_version: str, kind: str, name: str, namespace: str = "") -> str:
    """Suggest names for an object that was not found. A user who may not list them gets no hint."""
    with suppress(MoorageError):
        names = sorted(each["metadata"]["name"] for each in source.list(api_version, kind, namespace))
        return did_you_mean(name, names) or (f" (there are: {', '.join(names[:10])})" if names else "")
    return ""
