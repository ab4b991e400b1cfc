"""Kubernetes' own PodGroups and their pods, in short."""

from moorage.adapters.testing import PodBuilder
from tests.support.kueue import thing


def pod_group(name="g", size=None, version="v1beta1", **spec):
    policy = {"gang": {"minCount": size}} if size else {"basic": {}}
    return thing(f"scheduling.k8s.io/{version}", "PodGroup", name, "default", spec={"schedulingPolicy": policy, **spec})


def in_group(name="g"):
    return {"spec": {"schedulingGroup": {"podGroupName": name}}}


def member(group="g"):
    return PodBuilder(group).requests(cpu=1).grace(0).merge(in_group(group))


def evicted_whole(version):
    return {"disruptionMode": "PodGroup" if version == "v1alpha2" else {"all": {}}}
