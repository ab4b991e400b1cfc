"""Manifests like those that `moorage submit` and `moorage sbatch` make."""

from moorage.core.model.evictions import EVICTIONS
from moorage.integrations.kjob import keys
from moorage.integrations.slurm import keys as slurm


def metadata(name, mode, namespace=None, labels=None, annotations=None):
    own = {
        "name": name,
        "labels": ({keys.MODE: mode} if mode else {}) | (labels or {}),
        "annotations": annotations or {},
    }
    return own | ({"namespace": namespace} if namespace else {})


def pod_spec(containers=("main",), **settings):
    return {"restartPolicy": "Never", "containers": [{"name": name, "image": "lab", **settings} for name in containers]}


def job(name, mode="Job", *, namespace=None, labels=None, annotations=None, containers=("main",), **spec):
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": metadata(name, mode, namespace, labels, annotations),
        "spec": {"template": {"spec": pod_spec(containers)}, **spec},
    }


def interactive(name):
    spec = pod_spec(stdin=True, tty=True)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata(name, "Interactive"), "spec": spec}


def config_map(name, **data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


def slurm_job(job_id, name="train", *, user="ada", queue="gpu", nodes=1, array="", elements=1, at_once=None, **spec):
    """Return the Job and its children."""
    labels = {slurm.JOB_ID: str(job_id), keys.QUEUE: queue}
    annotations = {slurm.JOB_NAME: name, slurm.USER: user, slurm.NODES: str(nodes), keys.TIME_LIMIT: "5400"}
    annotations |= {EVICTIONS: ""} | ({slurm.ARRAY: array} if array else {})
    spec |= {"completionMode": "Indexed", "completions": nodes * elements, "parallelism": nodes * (at_once or elements)}
    spec |= {"backoffLimitPerIndex": 0}
    root = job(slurm.job_name(job_id), "Slurm", labels=labels, annotations=annotations, **spec)
    return root, [config_map(slurm.job_name(job_id), **{slurm.SCRIPT_KEY: "#!/bin/sh\nsrun train\n"})]
