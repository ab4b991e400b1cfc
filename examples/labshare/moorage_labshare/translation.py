"""A Lab is a queue, and an Experiment's pods are a workload in it."""

from collections.abc import Iterator, Sequence
from typing import Any

from moorage.core.api import CLUSTER, GPU, INVALID_WORKLOAD, Cause, Lookup, Membership, Object, Pod, Queue, Reading
from moorage_labshare.objects import EXPERIMENT, LAB, MEMBER_OF

ROOT = "labshare"
GPUS = (CLUSTER, GPU)


def queue_name(lab: str) -> str:
    """No Kubernetes name has a slash, so this clashes with none of Moorage's own queues."""
    return f"{ROOT}/{lab}"


def queues(lookup: Lookup) -> Iterator[Queue]:
    # Labs take GPUs back from each other, but neither evict nor are evicted by the rest of the cluster.
    yield Queue(name=ROOT, apart=True)
    for lab in lookup.all(LAB):
        if lab.body is None:
            yield Queue(name=queue_name(lab.name), parent=ROOT, problem=lab.problem)
            continue
        spec = lab.body.spec
        limit = {} if spec.max_gpus is None else {GPUS: spec.max_gpus}
        yield Queue(name=queue_name(lab.name), parent=ROOT, guarantee={GPUS: spec.owned_gpus}, limit=limit)


def reading(pod: Pod, jobs: Sequence[Object[Any]], lookup: Lookup) -> Reading:
    """The lookup is tracked, so the pod is read again when its Experiment appears or changes."""
    if not (name := pod.labels.get(MEMBER_OF)):
        return held_back(f"it has no label {MEMBER_OF}")
    experiment = lookup.get(EXPERIMENT, name, pod.namespace)
    if experiment is None:
        return held_back(f"there is no Experiment {name}")
    if experiment.body is None:
        return held_back(f"Experiment {name} is invalid: {experiment.problem}")
    spec = experiment.body.spec
    group = Membership(kind=EXPERIMENT.name, name=name, minimum=spec.size)
    return Reading(queue=queue_name(spec.lab), priority=int(spec.urgent), group=group)


def held_back(why: str) -> Reading:
    return Reading(queue=ROOT, obstacle=Cause(INVALID_WORKLOAD, why))
