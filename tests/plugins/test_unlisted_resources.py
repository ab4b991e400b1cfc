"""What a guarantee brings of the resources that it does not list: for reclaiming, and for non-preemptible work."""

import pytest

from moorage.adapters.testing import (
    DeviceBuilder,
    DeviceClassBuilder,
    DeviceRequestBuilder,
    NodeBuilder,
    PodBuilder,
    QueueBuilder,
    ResourceClaimTemplateBuilder,
    ResourceSliceBuilder,
    simulate,
)
from tests.support.scene import Scene
from tests.support.shorthand import evicted, started

CHANNEL, TPU = "channel.example.com", "google.com/tpu"


def nodes_with_a_channel(names):
    return [
        [NodeBuilder(name).allocatable(cpu=64, gpus=4) for name in names],
        [ResourceSliceBuilder(name, CHANNEL).devices(DeviceBuilder("channel-0")) for name in names],
        DeviceClassBuilder(CHANNEL),
        ResourceClaimTemplateBuilder("channel").request(DeviceRequestBuilder("channel", CHANNEL)),
    ]


def with_channel(name, queue):
    return PodBuilder(name).queue(queue).requests(gpus=4).claim_template("channel").grace(0)


def test_a_guarantee_of_gpus_reclaims_the_channels_of_their_nodes():
    queues = QueueBuilder("owner").guarantee(gpus=12), QueueBuilder("guest")
    own = with_channel("own", "owner").gang("g", 3).arrives(5).replicas(3)
    result = simulate(nodes_with_a_channel("abcd"), queues, with_channel("guest", "guest").replicas(4), own)
    assert (len(evicted(result)), list(started(result, "own").values())) == (3, [5, 5, 5])


def test_it_takes_none_that_another_guarantee_needs():
    queues = QueueBuilder("owner").guarantee(gpus=4), QueueBuilder("guest").guarantee(gpus=1)
    guest = with_channel("guest", "guest").requests(gpus=1)
    own = with_channel("own", "owner").requests(gpus=1).arrives(5)
    assert evicted(simulate(nodes_with_a_channel("a"), queues, guest, own)) == []


def test_it_brings_no_devices_of_other_nodes():
    nodes = NodeBuilder("gpus").allocatable(gpus=4), NodeBuilder("tpus").allocatable({TPU: 4})
    queues = QueueBuilder("owner").guarantee(gpus=4), QueueBuilder("guest")
    own = [PodBuilder(f"own-{at}").requests(asked) for at, asked in enumerate([{"nvidia.com/gpu": 1}, {TPU: 4}])]
    guest = PodBuilder("guest").queue("guest").requests({TPU: 2})
    assert evicted(simulate(nodes, queues, guest, [pod.queue("owner").gang("g", 2).arrives(5) for pod in own])) == []


def test_a_guarantee_of_cpu_brings_no_gpus():
    queues = QueueBuilder("owner").guarantee(cpu=64), QueueBuilder("guest")
    guest, own = PodBuilder("guest").queue("guest").requests(gpus=2), PodBuilder("own").requests(cpu=1, gpus=4)
    result = simulate(NodeBuilder("n").allocatable(cpu=64, gpus=4), queues, guest, own.queue("owner").arrives(5))
    assert evicted(result) == []


class TestNonPreemptibleWork:
    NODE = NodeBuilder("n").allocatable(cpu=64, memory="512Gi", gpus=8)
    QUEUE = QueueBuilder("q").guarantee(gpus=2)
    POD = PodBuilder("p").queue("q").non_preemptible()

    @pytest.mark.parametrize(("asked", "figure"), [({"cpu": 60}, "16 cpu"), ({"memory": "500Gi"}, "128Gi memory")])
    def test_it_cannot_keep_other_gpus_idle_by_taking_the_rest_of_their_node(self, asked, figure):
        own = PodBuilder("own").queue("owner").requests(cpu=48, memory="384Gi", gpus=6).arrives(5)
        result = simulate(
            self.NODE, self.QUEUE, QueueBuilder("owner").guarantee(gpus=6), self.POD.requests(gpus=1, **asked), own
        )
        assert (started(result), result["p"].reason) == ({"own": 5}, "OverGuarantee")
        assert f"on these nodes brings {figure}" in result["p"].message

    def test_its_pods_have_the_proportion_together(self):
        pods = self.POD.named("a").requests(gpus=1, cpu=12), self.POD.named("b").requests(gpus=1, cpu=5).arrives(1)
        last = self.POD.named("c").requests(gpus=1, cpu=4).arrives(2)
        assert list(started(simulate(self.NODE, self.QUEUE, pods, last))) == ["a", "c"]

    def test_a_guarantee_can_list_more(self):
        result = simulate(self.NODE, self.QUEUE.guarantee(cpu=60), self.POD.requests(gpus=1, cpu=60))
        assert result["p"].started == 0

    def test_it_gets_the_channel_of_its_gpus(self):
        pod = with_channel("p", "q").non_preemptible().requests(gpus=1).replicas(2)
        assert list(started(simulate(nodes_with_a_channel("ab"), self.QUEUE, pod))) == ["p-0"]

    def test_a_gang_replaces_a_member_although_the_proportion_has_fallen(self):
        member = self.POD.requests(gpus=1, cpu=8).gang("g", 2)
        scene = Scene(self.NODE, self.QUEUE, member.named("a"), member.named("b"))
        scene.plan()
        scene.add(self.NODE.allocatable(cpu=32))
        scene.delete(scene.pod("b"))
        scene.add(member.named("c"))
        assert list(scene.plan()) == ["c"]
