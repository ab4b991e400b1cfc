"""Workloads that others make, and AppWrappers."""

from tests.support.kueue import VERSION, K, thing

WRAPPER = "workload.codeflare.dev/v1beta2"


def template(cpu=1):
    container = {"name": "c", "image": "work", "resources": {"requests": {"cpu": cpu}}}
    return {"spec": {"containers": [container], "restartPolicy": "Never", "terminationGracePeriodSeconds": 0}}


def workload(name, cpu=1, queue="q", *, pods=1, priority=0, **pod_set):
    pod_sets = [{"name": "main", "count": pods, "template": template(cpu), **pod_set}]
    spec = {"queueName": queue, "priority": priority, "podSets": pod_sets}
    return thing(VERSION, "Workload", name, "default", spec=spec)


def controlled(builder, kind="Solver", name="s", api_version="example.com/v1", uid="u"):
    owner = {"apiVersion": api_version, "kind": kind, "name": name, "uid": uid, "controller": True}
    return builder.merge({"metadata": {"ownerReferences": [owner]}})


def wrapper(name, *components, queue="q"):
    """Each component is a builder, or a builder with its pod sets."""
    pairs = (each if isinstance(each, tuple) else (each, None) for each in components)
    listed = [{"template": each.build()} | ({"podSets": sets} if sets else {}) for each, sets in pairs]
    made = thing(WRAPPER, "AppWrapper", name, "default", spec={"components": listed})
    return made.label(f"{K}queue-name", queue) if queue else made
