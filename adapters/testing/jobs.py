"""Builders of jobs. Each job starts out suspended, as Kueue's webhook would leave it."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from moorage.adapters.testing.builders import ObjectBuilder, Quantity, Resources, amounts_of, merged, requirements
from moorage.core.model.meta import Path
from moorage.core.paths import get_path, set_path
from moorage.core.simulation.api_server import RUNTIME

_KUEUE = "kueue.x-k8s.io/"
_IMAGE = "registry.k8s.io/pause:non-existing"
_LONG_AGO = "2000-01-01T00:00:00Z"


class _JobBuilder(ObjectBuilder):
    """A method that takes a role changes that one's pod template or, without one, every template so far."""

    _POLICY: Path = ("spec",)

    def __init__(self, api_version: str, kind: str, name: str, namespace: str, spec: dict[str, Any]) -> None:
        metadata = {"name": name, "namespace": namespace}
        super().__init__({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})

    def clone(self) -> Self:
        """No method changes a builder, so nothing needs this."""
        return copy.deepcopy(self)

    def named(self, name: str) -> Self:
        return self.merge({"metadata": {"name": name}})

    def queue(self, name: str) -> Self:
        """Submit it to a LocalQueue of Kueue."""
        return self.label(f"{_KUEUE}queue-name", name)

    def moorage_queue(self, name: str) -> Self:
        """Submit it to a Queue of Moorage, which takes it as it comes and so not suspended."""
        return self.label("moorage.dev/queue", name).suspend(False)

    def workload_priority_class(self, name: str) -> Self:
        return self.label(f"{_KUEUE}priority-class", name)

    def prebuilt_workload_label(self, name: str) -> Self:
        return self.label(f"{_KUEUE}prebuilt-workload-name", name)

    def prebuilt_workload_annotation(self, name: str) -> Self:
        return self.annotation(f"{_KUEUE}prebuilt-workload-name", name)

    def suspend(self, suspended: bool = True) -> Self:
        return self._set((*self._POLICY, "suspend"), suspended)

    def managed_by(self, controller: str) -> Self:
        return self._set((*self._POLICY, "managedBy"), controller)

    def condition(self, kind: str, status: bool = True, *, reason: str = "", message: str = "") -> Self:
        condition = {"type": kind, "status": str(status), "reason": reason or kind, "message": message}
        return self.merge({"status": {"conditions": [condition | {"lastTransitionTime": _LONG_AGO}]}})

    def time_limit(self, duration: str | float) -> Self:
        return self.annotation("moorage.dev/time-limit", str(duration))

    def runs_for(self, seconds: float) -> Self:
        """In a simulation, let each of its pods succeed so long after it starts."""
        return self.annotation(RUNTIME, f"{seconds:f}")

    def template(self, fields: Mapping[str, Any], role: str = "") -> Self:
        """Merge in any fields, as `merge` does."""
        return self._merge_at(role, (), fields)

    def requests(self, role: str | Resources = "", resources: Resources = None, /, **named: Quantity) -> Self:
        """Add to what the first container asks for. Keywords are resource names, and `gpus` for nvidia.com/gpu."""
        role, resources = (role, resources) if isinstance(role, str) else ("", role)
        fields = {"resources": requirements(amounts_of(resources, named))}
        return self._merge_at(role, ("spec", "containers", 0), fields)

    def image(self, image: str, args: Sequence[str] = (), *, role: str = "") -> Self:
        container = ("spec", "containers", 0)
        cleared = self._merge_at(role, container, {"image": image, "args": None})
        return cleared._merge_at(role, container, {"args": list(args) or None})

    def priority_class(self, name: str) -> Self:
        return self.template({"spec": {"priorityClassName": name}})

    def scheduler(self, name: str = "moorage") -> Self:
        return self.template({"spec": {"schedulerName": name}})

    def grace(self, seconds: int) -> Self:
        return self.template({"spec": {"terminationGracePeriodSeconds": seconds}})

    def node_selector(self, key: str, value: str, *, role: str = "") -> Self:
        return self.template({"spec": {"nodeSelector": {key: value}}}, role)

    def pod_annotation(self, key: str, value: str, *, role: str = "") -> Self:
        return self.template({"metadata": {"annotations": {key: value}}}, role)

    def _templates(self) -> Iterator[tuple[str, Path]]:
        raise NotImplementedError

    def _set(self, path: Path, value: Any) -> Self:
        changed = self.clone()
        set_path(changed._content, path, value)
        return changed

    def _merge_at(self, role: str, within: Path, fields: Mapping[str, Any]) -> Self:
        templates, changed = dict(self._templates()), self
        paths = [path for name, path in templates.items() if role.lower() in ("", name.lower())]
        if not paths:
            raise ValueError(f"it has no role {role or 'yet'}; its roles are {list(templates)}")
        for path in paths:
            changed = changed._set((*path, *within), merged(get_path(self._content, (*path, *within)), fields))
        return changed


class JobBuilder(_JobBuilder):
    """A batch Job of one pod, whose role is `main`."""

    def __init__(self, name: str, namespace: str = "default") -> None:
        spec = {"suspend": True, "parallelism": 1, "template": _template()}
        super().__init__("batch/v1", "Job", name, namespace, spec)

    def parallelism(self, pods: int) -> Self:
        return self._set(("spec", "parallelism"), pods)

    def completions(self, pods: int) -> Self:
        return self._set(("spec", "completions"), pods)

    def indexed(self) -> Self:
        return self._set(("spec", "completionMode"), "Indexed")

    def backoff_limit(self, retries: int) -> Self:
        return self._set(("spec", "backoffLimit"), retries)

    def gang(self) -> Self:
        """Let all the pods that it runs at once start together."""
        return self.label("moorage.dev/gang", "true")

    def _templates(self) -> Iterator[tuple[str, Path]]:
        yield "main", ("spec", "template")


class TFJobBuilder(_JobBuilder):
    """A TFJob with no replica specs. Its roles are Chief, Master, PS, Worker and Evaluator."""

    _POLICY = ("spec", "runPolicy")
    _SPECS = ("spec", "tfReplicaSpecs")

    def __init__(self, name: str, namespace: str = "default") -> None:
        spec = {"runPolicy": {"suspend": True}, "tfReplicaSpecs": {}}
        super().__init__("kubeflow.org/v1", "TFJob", name, namespace, spec)

    def default_replicas(self) -> Self:
        """Give it one Chief, one PS and one Worker."""
        specs = {role: {"replicas": 1, "template": _template()} for role in ("Chief", "PS", "Worker")}
        return self._set(self._SPECS, specs)

    def replicas(
        self,
        role: str,
        count: int,
        *,
        name: str | None = None,
        restart_policy: str | None = None,
        annotations: Mapping[str, str] | None = None,
    ) -> Self:
        """Add the role or change it. Its container gets the name that the operator demands."""
        job = self._counted(role, count)._merge_at(role, ("spec", "containers", 0), {"name": "tensorflow"})
        job = job.template({"spec": {"restartPolicy": restart_policy}}, role) if restart_policy else job
        metadata = {key: value for key, value in (("name", name), ("annotations", annotations)) if value}
        return job.template({"metadata": metadata}, role) if metadata else job

    def parallelism(self, workers: int, ps: int) -> Self:
        return self._counted("Worker", workers)._counted("PS", ps)

    def priority_class(self, name: str) -> Self:
        """Of the whole job, in its scheduling policy."""
        return self._set((*self._POLICY, "schedulingPolicy", "priorityClass"), name)

    def min_available(self, pods: int) -> Self:
        return self._set((*self._POLICY, "schedulingPolicy", "minAvailable"), pods)

    def _counted(self, role: str, count: int) -> Self:
        spec = get_path(self._content, (*self._SPECS, role)) or {"template": _template()}
        return self._set((*self._SPECS, role), {**spec, "replicas": count})

    def _templates(self) -> Iterator[tuple[str, Path]]:
        return ((role, (*self._SPECS, role, "template")) for role in get_path(self._content, self._SPECS))


class _RayBuilder(_JobBuilder):
    """Its roles are `head` and the names of its worker groups."""

    _CLUSTER: Path = ("spec",)

    def __init__(self, kind: str, name: str, namespace: str, spec: dict[str, Any]) -> None:
        super().__init__("ray.io/v1", kind, name, namespace, spec)
        head = {"rayStartParams": {}, "template": _template("head")}
        set_path(self._content, (*self._CLUSTER, "headGroupSpec"), head)

    def workers(
        self, group: str, replicas: int, *, hosts: int = 1, least: int | None = None, most: int | None = None
    ) -> Self:
        """Add a worker group, or resize it. `least` and `most` are by default `replicas`."""
        path = (*self._CLUSTER, "workerGroupSpecs")
        groups = {each["groupName"]: each for each in get_path(self._content, path) or ()}
        least, most = replicas if least is None else least, replicas if most is None else most
        known = groups.get(group) or {"groupName": group, "rayStartParams": {}, "template": _template("worker")}
        groups[group] = {**known, "replicas": replicas, "numOfHosts": hosts, "minReplicas": least, "maxReplicas": most}
        return self._set(path, list(groups.values()))

    def autoscaling(self) -> Self:
        return self._set((*self._CLUSTER, "enableInTreeAutoscaling"), True)

    def _templates(self) -> Iterator[tuple[str, Path]]:
        yield "head", (*self._CLUSTER, "headGroupSpec", "template")
        for index, group in enumerate(get_path(self._content, (*self._CLUSTER, "workerGroupSpecs")) or ()):
            yield group["groupName"], (*self._CLUSTER, "workerGroupSpecs", index, "template")


class RayClusterBuilder(_RayBuilder):
    """A RayCluster with only a head."""

    def __init__(self, name: str, namespace: str = "default") -> None:
        super().__init__("RayCluster", name, namespace, {"suspend": True})


class RayJobBuilder(_RayBuilder):
    """A RayJob whose cluster has only a head, and goes when the job ends. It has the role `submitter` too."""

    _CLUSTER = ("spec", "rayClusterSpec")

    def __init__(self, name: str, namespace: str = "default") -> None:
        spec = {"suspend": True, "shutdownAfterJobFinishes": True, "submitterPodTemplate": _template("submitter")}
        super().__init__("RayJob", name, namespace, spec)

    def entrypoint(self, command: str) -> Self:
        return self._set(("spec", "entrypoint"), command)

    def submission_mode(self, mode: str) -> Self:
        """Only K8sJobMode, the default, has a submitter."""
        return self._set(("spec", "submissionMode"), mode)

    def shutdown_after_job_finishes(self, shutdown: bool) -> Self:
        return self._set(("spec", "shutdownAfterJobFinishes"), shutdown)

    def _templates(self) -> Iterator[tuple[str, Path]]:
        yield from super()._templates()
        yield "submitter", ("spec", "submitterPodTemplate")


class RayServiceBuilder(_RayBuilder):
    """A RayService whose cluster has only a head. It is not suspended: the clusters that it makes are."""

    _CLUSTER = _POLICY = ("spec", "rayClusterConfig")

    def __init__(self, name: str, namespace: str = "default") -> None:
        super().__init__("RayService", name, namespace, {})

    def serve_config(self, text: str) -> Self:
        return self._set(("spec", "serveConfigV2"), text)


def _template(container: str = "c") -> dict[str, Any]:
    containers = [{"name": container, "image": _IMAGE, "resources": {"requests": {}}}]
    return {"spec": {"restartPolicy": "Never", "containers": containers}}
