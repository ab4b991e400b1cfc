"""Reads a profile, with its template and volume bundles; or makes one up for an image."""

import copy
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import msgspec

from moorage.core.errors import FieldError, MoorageError, did_you_mean
from moorage.integrations.kjob.keys import API_VERSION, INTERACTIVE, RAY_CLUSTER, RAY_JOB, Mode
from moorage.integrations.kjob.schema import SPECS, ApplicationProfile, Template, VolumeBundle
from moorage.integrations.kjob.source import Manifest, Source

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
            raise MoorageError(
                f"namespace {namespace} has no {kind} {name}{hint(source, api_version, kind, name, namespace)}"
            )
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
