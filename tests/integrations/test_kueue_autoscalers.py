"""Whether a job that has quota and fits no node is admitted."""

import pytest

from moorage.adapters.testing import NodeBuilder
from moorage.core.api import Phase
from tests.support.kueue import VERSION, flavor, job, kueue_settings, queue, thing
from tests.support.kueue_mirror import Mirrored
from tests.support.scene import policy_with

STATUS = thing("v1", "ConfigMap", "cluster-autoscaler-status", "kube-system")
NODE_POOL = thing("karpenter.sh/v1", "NodePool", "default")
TOPOLOGY = thing(VERSION, "Topology", "t", spec={"levels": [{"nodeLabel": "rack"}]})


def too_small(*objects, **options):
    scene = Mirrored(NodeBuilder("n").allocatable(cpu=1), queue("q", 9), job("j", pods=2), objects, **options)
    scene.plan()
    return scene


@pytest.mark.parametrize("sign", [STATUS, NODE_POOL], ids=["Cluster Autoscaler", "Karpenter"])
def test_it_waits_on_fixed_nodes_and_is_admitted_once_there_is_an_autoscaler(sign):
    scene = too_small(flavor())
    assert scene.job("j").phase is Phase.WAITING
    scene.add(sign)
    scene.plan()
    assert scene.starts("j")


@pytest.mark.parametrize(
    ("objects", "settings"),
    [
        ([flavor().annotation("moorage.dev/scalable", "false"), STATUS], {}),
        ([flavor(topologyName="t"), TOPOLOGY, STATUS], {}),
        ([flavor(), STATUS], {"scalable": False}),
        ([flavor(), thing("v1", "ConfigMap", "cluster-autoscaler-status", "default")], {}),
    ],
    ids=["a fixed flavor", "a flavor with a topology", "the setting", "a tenant's ConfigMap"],
)
def test_it_must_still_fit(objects, settings):
    assert too_small(objects, policy=policy_with(kueue_settings(**settings))).job("j").phase is Phase.WAITING


def test_the_autoscalers_heartbeat_is_no_change():
    scene = too_small(flavor(), STATUS)
    before = scene.records[-1].seq, dict(scene.state.others)
    scene.add(STATUS.annotation("cluster-autoscaler.kubernetes.io/last-updated", "now"))
    assert scene.records[-1].seq > before[0]
    assert dict(scene.state.others) == before[1]
