"""Finds the Deployment or StatefulSet that runs a controller, and reads its flags and its config file."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from moorage.adapters.api_paths import kind_path
from moorage.adapters.cli.release.cluster import list_objects
from moorage.adapters.remote.connection import Connection
from moorage.adapters.remote.paths import Manifest
from moorage.core.errors import MoorageError
from moorage.core.model.objects import Kind
from moorage.core.paths import get_path

DEPLOYMENT: Kind[None] = Kind("apps/v1", "Deployment", "deployments")
_STATEFUL_SET: Kind[None] = Kind("apps/v1", "StatefulSet", "statefulsets")
_CONFIG_MAP: Kind[None] = Kind("v1", "ConfigMap", "configmaps")
OUR_LABEL = "app.kubernetes.io/name=moorage"


class Installation(NamedTuple):
    """A Deployment or a StatefulSet whose first container is a controller."""

    manifest: Manifest

    def __str__(self) -> str:
        return f"{self.manifest['kind']} {self.namespace}/{self.manifest['metadata']['name']}"

    @property
    def namespace(self) -> str:
        return str(self.manifest["metadata"]["namespace"])

    @property
    def pod_spec(self) -> dict[str, Any]:
        return dict(self.manifest["spec"]["template"]["spec"])

    @property
    def pod_labels(self) -> dict[str, str]:
        return dict(get_path(self.manifest, ("spec", "template", "metadata", "labels")) or {})

    @property
    def container(self) -> dict[str, Any]:
        return dict(self.pod_spec["containers"][0])

    @property
    def words(self) -> list[str]:
        return [*self.container.get("command", ()), *self.container.get("args", ())]

    def flag(self, name: str) -> list[str]:
        """Return the values that its command line gives a flag, as `--name=value` or as `--name value`."""
        words = [part for word in self.words for part in (word.split("=", 1) if word.startswith("--") else [word])]
        return [value for word, value in pairwise(words) if word == f"--{name}"]

    @property
    def is_rolled_out(self) -> bool:
        """Whether some of its pods are ready, and all are of its present template."""
        status = self.manifest.get("status") or {}
        is_current = status.get("observedGeneration") == self.manifest["metadata"].get("generation")
        return bool(is_current and status.get("readyReplicas") and status.get("updatedReplicas") == status["replicas"])

    def config_text(self, connection: Connection) -> str:
        """Return the file that `--config` names, from the ConfigMap that is mounted there. Without the flag, ""."""
        if not (given := self.flag("config")):
            return ""
        for name, key in self.config_maps_at(given[-1]):
            found = connection.find(kind_path(_CONFIG_MAP, self.namespace, name=name))
            if (text := get_path(found, ("data", key))) is not None:
                return str(text)
        raise MoorageError(f"{self} reads {given[-1]}, which is in no ConfigMap that it mounts")

    def config_maps_at(self, file_path: str) -> Iterator[tuple[str, str]]:
        """Yield the name of each ConfigMap that is mounted at or above this path, with the key that would be there."""
        path, volumes = PurePosixPath(file_path), {each["name"]: each for each in self.pod_spec.get("volumes", ())}
        for mount in self.container.get("volumeMounts", ()):
            source = get_path(volumes, (mount["name"], "configMap"))
            if source and path.is_relative_to(mount["mountPath"]):
                file = str(PurePosixPath(mount.get("subPath", "")) / path.relative_to(mount["mountPath"]))
                yield (
                    source["name"],
                    next((each["key"] for each in source.get("items", ()) if each["path"] == file), file),
                )


def find_moorage(connection: Connection) -> Installation | None:
    """Return what runs `moorage run` without a shard, even if it is scaled to zero.

    Anybody could label a Deployment so. Only the one in the namespace of Moorage's ClusterRoleBinding counts.
    """
    binding = connection.find("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/moorage")
    namespace = get_path(binding, ("subjects", 0, "namespace"))
    for kind in (DEPLOYMENT, _STATEFUL_SET) if namespace else ():
        for each in map(Installation, list_objects(connection, kind, OUR_LABEL, namespace)):
            if "run" in each.words and not each.flag("shard"):
                return each
    return None
