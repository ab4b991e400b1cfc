"""A pod goes only to a node that declares the features that it needs."""

import pytest

from moorage.adapters.testing import NodeBuilder, PodBuilder, simulate
from tests.support import kueue as k
from tests.support.shorthand import running

RULES = {"restartPolicy": "Never", "restartPolicyRules": [{"action": "RestartAllContainers"}]}
RESTARTING = {"initContainers": [{"name": "watch", "image": "i", **RULES}]}


def declaring(name, *features):
    return NodeBuilder(name).allocatable(cpu=8).merge({"status": {"declaredFeatures": list(features)}})


@pytest.mark.parametrize(
    ("spec", "feature"),
    [
        (RESTARTING, "RestartAllContainersOnContainerExits"),
        ({"hostNetwork": True, "hostUsers": False}, "UserNamespacesHostNetworkSupport"),
    ],
)
def test_a_pod_needs_a_node_with_its_feature(spec, feature):
    pod, old = PodBuilder("p").merge({"spec": spec}), declaring("a", "Other")
    assert f"didn't declare the feature {feature}" in simulate(old, pod)["p"].message
    assert simulate(old, declaring("b", feature), pod)["p"].node == "b"


@pytest.mark.parametrize("spec", [{"hostNetwork": True}, {"hostUsers": False}])
def test_other_pods_need_none(spec):
    assert simulate(declaring("a"), PodBuilder("p").merge({"spec": spec}))["p"].node == "a"


def test_a_queued_job_is_admitted_only_if_such_a_node_has_room():
    objects = [k.flavor(), k.queue("q", 4), k.job("j").template({"spec": RESTARTING})]
    nodes = [declaring("a"), declaring("a", "RestartAllContainersOnContainerExits")]
    assert [running(simulate(node, *objects)) for node in nodes] == [0, 1]
