"""Answers about a cluster whose GPUs come through DRA."""

import asyncio

from moorage.adapters.testing import (
    DeviceClassBuilder,
    DeviceRequestBuilder,
    NodeBuilder,
    PodBuilder,
    ResourceClaimTemplateBuilder,
    ResourceSliceBuilder,
)
from moorage.core.insight.questions import AskExplanation, AskNodes, AskWhatIf
from tests.support.insight import time_at
from tests.support.process import moorage
from tests.support.shorthand import AT_ONCE, GPU

H100 = DeviceRequestBuilder().where("device.attributes['gpu.nvidia.com'].model == 'h100'")
CLUSTER = [
    NodeBuilder("n").allocatable(cpu=8),
    DeviceClassBuilder(),
    ResourceSliceBuilder("n").gpus(2, model="a100").gpus(1, model="h100"),
    ResourceClaimTemplateBuilder("h100").request(H100),
    PodBuilder("first").claim_template("h100").time_limit(1000).grace(0),
]


def test_a_node_shows_which_of_its_devices_are_claimed(cluster):
    (row,) = cluster(CLUSTER).ask(AskNodes())["items"]
    assert (row["gpus"], row["used"][GPU], row["tenants"][0]["devices"]) == (3, 1, [[2, 1.0]])


async def test_the_tables_show_devices_that_are_no_gpus(cluster):
    nic = "nic.example.com"
    template = ResourceClaimTemplateBuilder("nic").request(DeviceRequestBuilder("nic", nic))
    objects = [DeviceClassBuilder(nic), ResourceSliceBuilder("n", nic).gpus(2), template]
    async with cluster(CLUSTER, objects, PodBuilder("p").claim_template("nic")).served() as url:
        nodes, queues = [await asyncio.to_thread(moorage, each, "--server", url) for each in ("nodes", "queues")]
    assert (f"{nic} 1 / 2" in nodes.stdout, nic in queues.stdout) == (True, True)


def test_a_pod_is_expected_to_start_when_its_device_is_free_or_with_a_node_like_that(cluster):
    log = cluster(CLUSTER, PodBuilder("next").claim_template("h100").arrives(1))
    told = log.ask(AskExplanation(namespace="default", kind="pod", name="next"))
    assert 'enough free devices of class "gpu.nvidia.com"' in str(told)
    assert time_at(1000) in str(told["expectedStart"])
    assert "AddNodes" in [change["action"] for each in told["suggestions"] for change in each["changes"]]


def test_what_if_evicts_for_a_claim_that_does_not_exist_yet(cluster):
    manifest = PodBuilder("urgent").claim_template("h100").priority(9).build()
    answer = cluster(CLUSTER, AT_ONCE).ask(AskWhatIf(manifests=[manifest]))
    assert [[each["workload"]["name"] for each in answer[part]] for part in ("starts", "evictions")] == [
        ["urgent"],
        ["first"],
    ]
