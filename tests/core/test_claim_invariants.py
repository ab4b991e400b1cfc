"""The invariants for DRA's devices, capacities and counters, over random days of a full cluster."""

import random
from collections import Counter

import pytest

from moorage.adapters.simulator.arrivals import to_arrivals
from moorage.adapters.testing import (
    DeviceBuilder,
    DeviceClassBuilder,
    DeviceRequestBuilder,
    DeviceTaintRuleBuilder,
    NodeBuilder,
    PodBuilder,
    QueueBuilder,
    ResourceClaimBuilder,
    ResourceClaimTemplateBuilder,
    ResourceSliceBuilder,
)
from moorage.adapters.testing.scenario import manifests, policy_with, refuse
from moorage.core.api import GPU, RESOURCE_CLAIM, RESOURCE_SLICE
from moorage.core.fold.snapshot import Snapshot, audit
from moorage.core.planning.planner import Planner
from moorage.core.simulation.manifest import manifests_of
from moorage.core.simulation.simulation import Simulation
from tests.support.scene import Scene
from tests.support.shorthand import JOB, settings

DRIVER, NIC, LIMIT = "gpu.nvidia.com", "nic.example.com", 3
R, T = DeviceRequestBuilder, ResourceClaimTemplateBuilder


def model(name):
    return f"device.attributes['{DRIVER}'].model == '{name}'"


TEMPLATES = {
    "one": T("one").gpus(1),
    "two": T("two").gpus(2),
    "near": T("near").gpus(2).match(f"{DRIVER}/numa"),
    "all": T("all").request(R().all().where(model("plain"))),
    "half": T("half").request(R().where(model("half"))),
    "whole": T("whole").request(R().where(model("whole"))),
    "some": T("some").request(R().where(model("shared")).capacity("memory", 3)),
    "either": T("either").first_available("gpu", R("a", count=2).where(model("plain")), R("b")),
    "nic": T("nic").gpus(1).request(R("nic", NIC)),
}


def slice_of(rng, node):
    def device(name, kind):
        return DeviceBuilder(name).attribute("model", kind).attribute("numa", rng.randint(0, 1))

    found = ResourceSliceBuilder(node).devices(*(device(f"gpu-{at}", "plain") for at in range(rng.randint(1, 3))))
    if rng.random() < 0.6:
        halves = [device(f"half-{at}", "half").consumes("gpu", {"slices": 1}) for at in range(2)]
        found = found.devices(device("whole", "whole").consumes("gpu", {"slices": 2}), *halves)
        found = found.counters("gpu", {"slices": 2})
    return found.devices(device("shared", "shared").shareable().capacity("memory", 8)) if rng.random() < 0.3 else found


def some_pods(rng, name):
    pod = PodBuilder(name).queue(rng.choice(["a", "b", "limited"])).priority(rng.choice([0, 0, 5])).owner(JOB)
    pod = pod.arrives(rng.randint(0, 1500)).runs_for(seconds := rng.choice([100, 700, 2000])).grace(rng.choice([0, 30]))
    pod = pod.time_limit(seconds) if rng.random() < 0.5 else pod
    named = pod.resource_claim(f"shared-{rng.randint(0, 2)}")
    pod = rng.choice(
        [pod.requests(gpus=1), named, named, *(pod.claim_template(each) for each in rng.sample(list(TEMPLATES), 4))]
    )
    return pod.gang(name, 2).replicas(rng.choice([2, 3])) if rng.random() < 0.25 else [pod]


def world(rng):
    nodes = [[NodeBuilder(f"n{at}"), slice_of(rng, f"n{at}").arrives(rng.choice([0, 0, 0, 300]))] for at in range(3)]
    return [
        nodes,
        DeviceClassBuilder().extended_resource(GPU),
        DeviceClassBuilder(NIC),
        ResourceSliceBuilder("rack", NIC).devices(DeviceBuilder("x"), DeviceBuilder("y")).reached_from({}),
        DeviceTaintRuleBuilder("broken", "xid", pool="n0", device="gpu-0").arrives(rng.randint(0, 3000)),
        TEMPLATES.values(),
        [ResourceClaimBuilder(f"shared-{at}").gpus(at % 2 + 1) for at in range(3)],
        [QueueBuilder("a").guarantee(gpus=3), QueueBuilder("b"), QueueBuilder("limited").limit(gpus=LIMIT)],
        [some_pods(rng, f"p{at}") for at in range(20)],
    ]


def check(state):
    """By the claims' statuses and the slices alone, and not by what the fold makes of them."""
    specs = {
        (each.body.spec.driver, each.body.spec.pool.name): each.body.spec
        for each in state.objects(RESOURCE_SLICE.id).values()
    }
    users, memory, limited = Counter(), Counter(), 0
    for claim in state.objects(RESOURCE_CLAIM.id).values():
        status = claim.body.status
        pods = [
            pod
            for each in status.reserved_for
            if (pod := state.pods.get(f"default/{each.name}")) and pod.uid == each.uid
        ]
        for result in status.allocation.devices.results if status.allocation else ():
            users[result.driver, result.pool, result.device] += 1
            memory[result.pool] += int(result.consumed_capacity.get("memory", 0))
            assert result.driver == NIC or {pod.node for pod in pods} <= {result.pool, ""}, "a device is out of reach"
            limited += result.driver == DRIVER and any(_counts_in_limit(pod) for pod in pods)
    assert all(count == 1 or name == "shared" for (_, _, name), count in users.items()), "a device is oversold"
    assert max(memory.values(), default=0) <= 8, "a capacity is oversold"
    for key, spec in specs.items():
        consuming = (one for each in spec.devices if users[*key, each.name] for one in each.consumes_counters)
        assert sum(int(one.counters["slices"].value) for one in consuming) <= 2, "a counter is oversold"
    assert limited <= LIMIT, "the limit is oversold"


def _counts_in_limit(pod):
    return pod.labels.get("moorage.dev/queue") == "limited" and not pod.finished


class CheckedSimulation(Simulation):
    seen = Counter()

    def carry_out(self, decision):
        assert decision == Planner(self.policy).decide(self.state, self.now)
        self.seen[type(decision).__name__] += 1
        super().carry_out(decision)

    def complete_bind(self, key, node):
        super().complete_bind(key, node)
        check(self.state)
        pod, claims = self.state.pods[key], self.state.objects(RESOURCE_CLAIM.id)
        for name in [pod.extended_claim] if GPU in pod.requests else [each.claim for each in pod.claim_sources]:
            assert pod.uid in {each.uid for each in claims[f"default/{name}"].body.status.reserved_for}


def live(seed):
    policy = policy_with(settings("consolidation"))
    objects = manifests_of(manifests(world(random.Random(seed))), "world")
    simulation = CheckedSimulation(to_arrivals(objects, policy, refuse, partial_owners=True), policy)
    simulation.seen = Counter()
    for moments, _ in enumerate(simulation.instants()):
        assert moments < 1000, "it does not settle"
        if moments % 10 == 0:
            assert Planner(policy).decide(simulation.state, simulation.now) is None
            assert audit(simulation.state, policy) == []
            restored = Snapshot.of(simulation.state).restore(policy)
            assert dict(restored.members.items()) == dict(simulation.state.members.items())
    return simulation.seen


def test_nothing_is_oversold_and_a_cold_cache_decides_as_a_warm_one():
    seen = sum(map(live, range(4)), Counter())
    assert all(seen[what] > 5 for what in ("Bind", "Evict", "Held", "Wait")), seen


@pytest.mark.parametrize(
    ("devices", "fault"),
    [(["half-0", "half-0"], "a device"), (["half-0", "whole"], "a counter"), (["shared", "shared"], "a capacity")],
)
def test_the_check_can_fail(devices, fault):
    def claim(at, device):
        result = {"request": "gpu", "driver": DRIVER, "pool": "n", "device": device}
        result |= {"consumedCapacity": {"memory": "5"}} if device == "shared" else {}
        return ResourceClaimBuilder(f"c{at}").merge({"status": {"allocation": {"devices": {"results": [result]}}}})

    parts = [DeviceBuilder(name).consumes("gpu", {"slices": size}) for name, size in (("half-0", 1), ("whole", 2))]
    scene = Scene(ResourceSliceBuilder("n").devices(*parts), [claim(*each) for each in enumerate(devices)])
    with pytest.raises(AssertionError, match=f"{fault} is oversold"):
        check(scene.state)
