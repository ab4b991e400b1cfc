"""Reads Jobs, JobSets, Kubeflow's and Ray's jobs, services and PodGroups, and schedules each one's pods together."""

from dataclasses import replace
from functools import partial
from typing import Any

from moorage.core.api import (
    About,
    Annotator,
    Grouper,
    GroupReader,
    JobKind,
    JobSpec,
    Kind,
    Manifest,
    Projector,
    Translator,
    get_path,
    hookimpl,
)
from moorage.integrations.jobs import (
    arrays,
    batch,
    kubeflow,
    pod_group_status,
    pod_groups,
    ray,
    requeue,
    services,
    trainer,
)

_MULTI_KUEUE = "kueue.x-k8s.io/multikueue"


@hookimpl
def moorage_about() -> About:
    return About(rank=12)


@hookimpl
def moorage_jobs() -> list[JobKind]:
    """A pod that has the labels of several is the first one's."""
    kinds = [*kubeflow.KINDS, *ray.KINDS, *batch.SETS, *trainer.KINDS, *services.GANGS, *batch.JOBS, *services.APART]
    return [replace(kind, read=partial(_read_unless_remote, kind=kind)) if kind.suspend else kind for kind in kinds]


@hookimpl
def moorage_groupers() -> list[Grouper | GroupReader]:
    return [Grouper(arrays.element_of), GroupReader(pod_groups.read)]


@hookimpl
def moorage_kinds() -> list[Kind[Any]]:
    return [pod_groups.POD_GROUP, pod_groups.WORKLOAD]


@hookimpl
def moorage_projectors() -> list[Projector]:
    return [Projector(pod_group_status.statuses)]


@hookimpl
def moorage_annotators() -> list[Annotator]:
    return [Annotator(arrays.timed_alone)]


@hookimpl
def moorage_translators() -> list[Translator]:
    return [Translator(requeue.translate)]


def _read_unless_remote(job: Manifest, kind: JobKind) -> JobSpec:
    """Each of these kinds has `managedBy` beside its suspend flag."""
    if get_path(job, (*kind.suspend[:-1], "managedBy")) == _MULTI_KUEUE:
        return replace(kind.read(job), objection=f"managedBy {_MULTI_KUEUE} is not supported")
    return kind.read(job)
