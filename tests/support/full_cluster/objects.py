"""Questions about Kubernetes manifests, which are plain dictionaries here."""

import re

GPU = "nvidia.com/gpu"
JOB_TRACKING = "batch.kubernetes.io/job-tracking"
# The model's kubelets let a pod with this annotation succeed after so many seconds. Any other runs until it is deleted.
RUNS_FOR = "example.com/runs-for"


def name_of(manifest):
    return manifest["metadata"]["name"]


def uid_of(manifest):
    return manifest["metadata"]["uid"]


def finalizers_of(manifest):
    return manifest["metadata"].get("finalizers") or []


def owners_of(manifest):
    return manifest["metadata"].get("ownerReferences") or []


def is_terminating(manifest):
    return "deletionTimestamp" in manifest["metadata"]


def node_of(pod):
    return pod["spec"].get("nodeName", "")


def phase_of(pod):
    return pod["status"]["phase"]


def is_finished(pod):
    return phase_of(pod) in ("Succeeded", "Failed")


def is_active(pod):
    return not (is_finished(pod) or is_terminating(pod))


def job_name_in(text):
    """Jobs are named j00, j01 and so on, and that is part of the names of their pods, Workloads and workload keys."""
    found = re.search(r"\bj\d\d\b", text)
    return found[0] if found else ""


def merge_patch(target, patch):
    """Apply a JSON merge patch to a copy, which shares whatever is unchanged."""
    if not isinstance(patch, dict):
        return patch
    result = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merge_patch(result.get(key), value)
    return result
