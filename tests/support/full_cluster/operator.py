"""What all the model's operators share: lagging caches, a work queue that can stall, and the making of pods."""

import itertools
from collections import defaultdict

from tests.support.full_cluster.clock import later, now, timestamp
from tests.support.full_cluster.nodes import UNREACHABLE
from tests.support.full_cluster.objects import is_terminating, job_name_in, merge_patch, name_of, uid_of
from tests.support.full_cluster.watch import Watch

_TOLERATION = {"key": UNREACHABLE, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}


class Operator:
    """It is level-triggered, so what comes and goes while it is stalled is never seen."""

    kind = ""

    def __init__(self, cluster):
        self.cluster, self.api = cluster, cluster.api
        self.stalled_until = 0.0
        # The caches: jobs by name, and pods by their job's name and their own.
        self._jobs = {}
        self._pods = defaultdict(dict)
        # It does not act on a job again until its cache of pods shows its own writes.
        self._written_version = defaultdict(int)
        self._cached_version = 0
        self._queued = set()
        self._suffixes = itertools.count()
        Watch(self.api, self.kind, self._job_changed, cluster.watch_delay())
        Watch(self.api, "Pod", self._pod_changed, cluster.watch_delay())
        self.api.listen("Pod", self._note_own_write)

    def reconcile(self, job, manifest, pods):
        """`job` has the model's facts, and the manifest and the pods are from the caches."""
        raise NotImplementedError

    def clean_up(self, pods):
        """Deal with the pods of a job that is gone or going."""

    def stall(self, seconds):
        self.stalled_until = max(self.stalled_until, now() + seconds)

    def enqueue(self, name):
        if name not in self._queued:
            self._queued.add(name)
            self._work(name)

    def create_pod(self, job, owner, template, labels, name=None, **metadata):
        """Fill in what the API server's admission plugins would, too. Return None if the name is taken."""
        name = name or f"{job.name}-{next(self._suffixes):03}"
        if name in self.api.objects["Pod"]:
            return None
        reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"name": name_of(owner), "uid": uid_of(owner)}
        metadata |= {"name": name, "namespace": "default", "labels": labels}
        metadata["ownerReferences"] = [{**reference, "controller": True, "blockOwnerDeletion": True}]
        spec = {"priority": job.priority, "tolerations": [_TOLERATION]}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": {"phase": "Pending"}}
        return self.api.create(merge_patch(template, pod), self.kind)

    def delete_pods(self, pods):
        for pod in pods:
            self.api.delete(pod, self.kind)

    def set_status(self, manifest, conditions=None, **status):
        if conditions is not None:
            known = {each["type"]: each for each in manifest["status"].get("conditions", ())}
            new = {"status": "True", "lastTransitionTime": timestamp()}
            status["conditions"] = [known.get(name, {"type": name, **new}) for name in conditions]
        self.api.patch(manifest, {"status": status}, self.kind)

    def _job_changed(self, change):
        self._jobs[name_of(change.new)] = None if change.gone else change.new
        self.enqueue(name_of(change.new))

    def _pod_changed(self, change):
        pod, job = change.new, job_name_in(name_of(change.new))
        self._cached_version = int(pod["metadata"]["resourceVersion"])
        if self.cluster.jobs[job].kind == self.kind:
            self._pods[job][name_of(pod)] = pod
            if change.gone:
                del self._pods[job][name_of(pod)]
            self.enqueue(job)

    def _note_own_write(self, change):
        if change.actor == self.kind:
            self._written_version[job_name_in(name_of(change.new))] = self.api.version

    def _work(self, name):
        if (wait := self.stalled_until - now()) > 0:
            later(wait + 0.01, self._work, name)
            return
        self._queued.remove(name)
        if self._cached_version < self._written_version[name] or name not in self._jobs:
            return
        manifest, pods = self._jobs[name], list(self._pods[name].values())
        if manifest is None or is_terminating(manifest):
            self.clean_up(pods)
        else:
            self.reconcile(self.cluster.jobs[name], manifest, pods)
