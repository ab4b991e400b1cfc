"""Quota in what devices consume: a mapping's `sources`."""

import pytest

from moorage.adapters.testing import (
    DeviceBuilder,
    DeviceClassBuilder,
    DeviceRequestBuilder,
    NodeBuilder,
    ResourceClaimTemplateBuilder,
    ResourceSliceBuilder,
    simulate,
)
from moorage.adapters.testing.scenario import policy_with
from moorage.core.api import RESOURCE_SLICE, Phase
from moorage.core.errors import MoorageError
from moorage.core.fold.snapshot import audit
from tests.support import kueue as k
from tests.support.kueue_mirror import Mirrored
from tests.support.shorthand import running

DRIVER, MEMORY = "gpu.nvidia.com", "gpu.memory"
SMALL = f"device.attributes['{DRIVER}'].size == 10"


def metered(source, name="memory", driver=DRIVER, expression=""):
    meter = {"name": name, "driver": driver, "deviceSelector": {"cel": {"expression": expression}}}
    mapping = {"name": MEMORY, "deviceClassNames": [DRIVER], "sources": [{source: meter}]}
    return k.kueue_settings(resources={"deviceClassMappings": [mapping]})


def parts(*sizes):
    devices = (
        DeviceBuilder(f"d{at}").attribute("size", size).consumes("gpu", {"memory": size})
        for at, size in enumerate(sizes)
    )
    return ResourceSliceBuilder("n").counters("gpu", {"memory": 1000}).devices(*devices)


def shared(policy=None):
    return ResourceSliceBuilder("n").devices(DeviceBuilder("d").shareable().capacity("memory", 80, policy))


def cluster(devices, request):
    """Six jobs of one device each, in a queue of 40."""
    claims = {"spec": {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "t"}]}}
    queue = k.queue("q", groups=[k.group(any=99), k.group(MEMORY, memory=40)])
    jobs = [k.job(f"j{at}").template(claims) for at in range(6)]
    setup = [NodeBuilder("n").allocatable(cpu=64), DeviceClassBuilder(), k.flavor(), k.flavor("memory"), queue]
    return [setup, devices, ResourceClaimTemplateBuilder("t").request(request), jobs]


ANY = DeviceRequestBuilder()
MIXED = parts(10, 10, 10, 10, 10, 10, 20)
STEPS = {"default": "20", "validRange": {"min": "10", "step": "10"}}


@pytest.mark.parametrize(
    ("config", "devices", "asked", "admitted"),
    [
        (metered("counter"), MIXED, ANY, 2),
        (metered("counter"), MIXED, ANY.where(SMALL), 4),
        (metered("counter", expression=SMALL), MIXED, ANY, 4),
        (metered("counter", name="cores"), MIXED, ANY, 0),
        (metered("counter", driver="other.example.com"), MIXED, ANY, 0),
        (metered("capacity"), shared(), ANY.capacity("memory", 8), 5),
        (metered("capacity"), shared(STEPS), ANY.capacity("memory", 1), 4),
        (metered("capacity"), shared(STEPS), ANY, 2),
        (metered("capacity"), shared(), ANY, 0),
        (metered("capacity", expression="false"), shared(STEPS), ANY, 0),
        (metered("capacity", name="cores"), shared(STEPS), ANY, 0),
        (metered("capacity", driver="other.example.com"), shared(STEPS), ANY, 0),
    ],
)
def test_a_device_costs_the_most_that_its_request_could_take(config, devices, asked, admitted):
    assert running(simulate(cluster(devices, asked), config=config)) == admitted


def test_prices_follow_the_devices_and_an_admitted_job_keeps_its_quota_while_they_are_withdrawn():
    def used():
        assert audit(scene.state, scene.policy) == []
        return sum(dict(member.charges).get(("kueue/memory", MEMORY), 0) for member in scene.state.members.values())

    scene = Mirrored(cluster(parts(30, 30), ANY), policy=policy_with(metered("counter")))
    scene.settle()
    assert used() == 30
    scene.add(parts(20, 20))
    scene.settle()
    assert (used(), scene.job("j1").phase) == (40, Phase.ADMITTED)
    scene.delete(*scene.state.objects(RESOURCE_SLICE.id).values())
    scene.settle()
    assert used() == 40
    assert "says how much gpu.memory it takes" in scene.status("j2")["conditions"][0]["message"]


def test_a_selector_that_cannot_be_parsed_is_refused():
    with pytest.raises(MoorageError, match="a deviceSelector cannot be read"):
        policy_with(metered("counter", expression="device.driver =="))
