"""Jobs whose containers run a script, and what became of them.

All containers have one folder of the machine at /shared. They write there what they did, and wait there for a file that
tells them to go on, so that no test depends on how long something takes.
"""

from tests.node.cluster import GPU
from tests.node.images import BASE

JOBS, PODS = "/apis/batch/v1/namespaces/default/jobs", "/api/v1/namespaces/default/pods"
_PRELUDE = 'set -e; await() { until [ -e "/shared/$1" ]; do sleep 0.2; done; }\n'


def queue(name, **spec):
    return {"apiVersion": "moorage.dev/v1alpha1", "kind": "Queue", "metadata": {"name": name}, "spec": spec}


class Jobs:
    def __init__(self, cluster, shared):
        self._cluster, self.shared = cluster, shared
        shared.mkdir()

    def manifest(self, name, script, *, pods=1, gpus=0, labels=None, annotations=None):
        """An Indexed Job that is one gang, and that one failure fails. Only the webhook can give it our scheduler.

        Its script has the pod's index in $I, and the command `await NAME`.
        """
        container = {
            "name": "main",
            "image": BASE,
            "command": ["bash", "-c", f"I=$JOB_COMPLETION_INDEX; trap 'exit 143' TERM; {_PRELUDE}{script}"],
            "resources": {"requests": {"cpu": "10m"}, "limits": {GPU: gpus} if gpus else {}},
            "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
        }
        pod = {
            "restartPolicy": "Never",
            "subdomain": name,
            "containers": [container],
            "volumes": [{"name": "shared", "hostPath": {"path": str(self.shared)}}],
        }
        labels = {"moorage.dev/gang": name} | (labels or {"moorage.dev/queue": "default"})
        counts = {"completionMode": "Indexed", "completions": pods, "parallelism": pods, "backoffLimit": 0}
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": name, "labels": labels, "annotations": annotations or {}},
            "spec": counts | {"template": {"spec": pod}},
        }

    def let_go(self, name):
        """End `await NAME`."""
        (self.shared / name).touch()

    def lines(self, name):
        path = self.shared / name
        return path.read_text().splitlines() if path.exists() else []

    def written(self, name, count=1):
        """Wait until that file has so many lines, and return them."""
        self._cluster.until(f"{name} has {count} line(s)", lambda: len(self.lines(name)) >= count)
        return self.lines(name)

    def get(self, name):
        return self._cluster.get(f"{JOBS}/{name}")

    def pods(self, name):
        return self._cluster.get(PODS, labelSelector=f"batch.kubernetes.io/job-name={name}")["items"]

    def nodes(self, name):
        return sorted(pod["spec"].get("nodeName", "") for pod in self.pods(name))

    def waiting(self, name, count, reason):
        """Wait until the scheduler gives that reason for so many pods. While they are made, it gives others."""

        def reasons():
            conditions = (each for pod in self.pods(name) for each in pod["status"].get("conditions", ()))
            return [each.get("reason") for each in conditions if each["type"] == "PodScheduled"]

        self._cluster.until(f"{count} pod(s) of {name} wait as {reason}", lambda: reasons() == [reason] * count)

    def outcome(self, name):
        """Wait until it has ended, and return Complete, or why it failed."""

        def ended():
            conditions = {each["type"]: each for each in self.get(name)["status"].get("conditions", ())}
            return "Complete" if "Complete" in conditions else conditions.get("Failed", {}).get("reason")

        return self._cluster.until(f"{name} has ended", ended)

    def events(self, reason):
        """Wait for an Event with this reason, and return the messages of all."""
        path, selector = "/api/v1/namespaces/default/events", f"reason={reason}"
        found = self._cluster.until(
            f"an Event says {reason}", lambda: self._cluster.get(path, fieldSelector=selector)["items"]
        )
        return [each["message"] for each in found]

    def remove_all(self):
        self._cluster.request("DELETE", JOBS, params={"propagationPolicy": "Background"})
        self._cluster.request("DELETE", PODS, params={"gracePeriodSeconds": 1})
        self._cluster.until("all pods have gone", lambda: not self._cluster.get(PODS)["items"])
