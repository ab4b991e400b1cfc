"""The kubelets, and the node controller that taints a dead node and deletes its pods."""

from collections import Counter

from moorage.adapters.testing import NodeBuilder
from tests.support.full_cluster.clock import later
from tests.support.full_cluster.objects import (
    RUNS_FOR,
    is_active,
    is_finished,
    is_terminating,
    job_name_in,
    name_of,
    node_of,
    uid_of,
)

GPUS_PER_NODE = 4
UNREACHABLE = "node.kubernetes.io/unreachable"
_NOTICED_AFTER_SECONDS = 40


class Nodes:
    def __init__(self, api, count, dice):
        self._api, self._dice = api, dice
        self.names = [f"n{index}" for index in range(count)]
        self.dead = set()
        # The uids of the pods whose own program failed; and by job, how many of its next pods will.
        self.crashed = set()
        self.crashes_to_come = Counter()
        for name in self.names:
            node = NodeBuilder(name).allocatable(gpus=GPUS_PER_NODE, cpu=64, memory="256Gi").label("type", "gpu")
            api.create(node.build(), "kubelet")
        api.listen("Pod", self._pod_changed)

    @property
    def alive(self):
        return [name for name in self.names if name not in self.dead]

    def kill(self, node, toleration_seconds):
        """Its kubelet never reports again, so its pods stay Terminating for ever."""
        self.dead.add(node)
        taints = [{"key": UNREACHABLE, "effect": effect} for effect in ("NoSchedule", "NoExecute")]
        patch = {"spec": {"taints": taints}, "status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
        later(_NOTICED_AFTER_SECONDS, self._api.patch, self._api.get("Node", node), patch, "node controller")
        later(_NOTICED_AFTER_SECONDS + toleration_seconds, self._delete_pods, node)

    def crash(self, pod):
        if (pod := self._reachable(pod)) and is_active(pod):
            self.crashed.add(uid_of(pod))
            self._exit(pod, "Failed")

    def _delete_pods(self, node):
        pods = list(self._api.objects["Pod"].values())
        # Spark's executors exit once they have lost their driver. Nobody deletes them while that is stuck.
        stuck = {uid_of(pod) for pod in pods if node_of(pod) == node and is_terminating(pod)}
        for pod in filter(is_active, pods):
            if node_of(pod) and any(owner["uid"] in stuck for owner in pod["metadata"].get("ownerReferences", ())):
                self.crash(pod)
        for pod in [pod for pod in pods if node_of(pod) == node and is_active(pod)]:
            self._api.delete(pod, "node controller")
        # A bind that was decided before the taint was seen may still land.
        later(60, self._delete_pods, node)

    def _pod_changed(self, change):
        old, pod = change.old, change.new
        if old is None or change.gone or not node_of(pod):
            return
        if not node_of(old):
            later(self._dice.uniform(0.2, 2), self._start, pod)
        elif is_terminating(pod) and not is_terminating(old):
            grace = pod["metadata"]["deletionGracePeriodSeconds"]
            later(self._dice.choice([min(grace, 0.5), grace]), self._terminate, pod)

    def _reachable(self, pod):
        return None if node_of(pod) in self.dead else self._api.current(pod)

    def _start(self, pod):
        if not ((pod := self._reachable(pod)) and is_active(pod)):
            return
        self._api.patch(pod, {"status": {"phase": "Running"}}, "kubelet")
        if self.crashes_to_come[job := job_name_in(name_of(pod))]:
            self.crashes_to_come[job] -= 1
            later(1, self.crash, pod)
        elif seconds := pod["metadata"].get("annotations", {}).get(RUNS_FOR):
            later(float(seconds), self._exit, pod, "Succeeded")

    def _exit(self, pod, phase):
        if (pod := self._reachable(pod)) and not is_finished(pod):
            self._api.patch(pod, {"status": {"phase": phase}}, "kubelet")

    def _terminate(self, pod):
        self._exit(pod, "Failed")
        if self._reachable(pod):
            later(0.3, lambda: self._api.delete(pod, "kubelet", grace=0))
