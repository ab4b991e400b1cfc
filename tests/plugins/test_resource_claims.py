"""Which devices a claim gets, and why a pod with claims waits."""

import pytest

from moorage.adapters.testing import (
    DeviceBuilder,
    DeviceClassBuilder,
    DeviceRequestBuilder,
    DeviceTaintRuleBuilder,
    MoorageError,
    NodeBuilder,
    PodBuilder,
    ResourceClaimBuilder,
    ResourceClaimTemplateBuilder,
    ResourceSliceBuilder,
    simulate,
)

GPU, NIC = "gpu.nvidia.com", "nic.example.com"
ROOT = "resource.kubernetes.io/pcieRoot"
CLASS, R, T = DeviceClassBuilder(), DeviceRequestBuilder, ResourceClaimTemplateBuilder
H100 = f"device.attributes['{GPU}'].model == 'h100'"


def nodes(names="a"):
    return [NodeBuilder(name).label("zone", name).allocatable(cpu=8) for name in names]


def asking(name, template, *, at=0):
    """A pod with a template of its own name."""
    return [template(T(name)), PodBuilder(name).claim_template(name).arrives(at)]


def one(name, request, *, at=0):
    return asking(name, lambda template: template.request(request), at=at)


def got(result, pod):
    return [each.rpartition("/")[2] for each in result[pod].claimed]


def test_each_device_goes_to_one_claim_and_passes_on_when_its_pod_ends():
    pods = PodBuilder("p").claim_template("two").runs_for(10).replicas(3)
    result = simulate(nodes(), CLASS, ResourceSliceBuilder("a").gpus(5), T("two").gpus(2), pods)
    runs = [(result[pod].started, result[pod].devices) for pod in ("p-0", "p-1", "p-2")]
    assert runs == [(0, (0, 1)), (0, (2, 3)), (10, (0, 1))]


def test_a_selector_picks_the_node_and_the_device():
    slices = [ResourceSliceBuilder("a").gpus(2, model="a100"), ResourceSliceBuilder("b").gpus(1, model="a100")]
    slices[1] = slices[1].gpus(1, model="h100")
    assert simulate(nodes("ab"), CLASS, slices, one("p", R().where(H100)))["p"].claimed == (f"{GPU}/b/gpu-1",)


def test_a_constraint_backtracks_across_drivers():
    gpus = ResourceSliceBuilder("a").gpus(1, **{ROOT: "A"}).gpus(1, **{ROOT: "B"})
    nics = ResourceSliceBuilder("a", NIC).devices(DeviceBuilder("n0").attribute(ROOT, "B"))
    pod = asking("p", lambda template: template.gpus(1).request(R("nic", NIC)).match(ROOT))
    assert got(simulate(nodes(), CLASS, DeviceClassBuilder(NIC), gpus, nics, pod), "p") == ["gpu-1", "n0"]


def test_a_value_of_another_type_is_no_match():
    gpus = ResourceSliceBuilder("a").gpus(1, numa=1).gpus(1, numa=True).gpus(1, numa="1")
    result = simulate(nodes(), CLASS, gpus, asking("p", lambda template: template.gpus(2).match(f"{GPU}/numa")))
    assert "meet all the requests and constraints together" in result["p"].message


def test_distinct_values():
    gpus = ResourceSliceBuilder("a").gpus(2, numa=0).gpus(2, numa=1)
    result = simulate(nodes(), CLASS, gpus, asking("p", lambda template: template.gpus(2).distinct(f"{GPU}/numa")))
    assert got(result, "p") == ["gpu-0", "gpu-2"]


def test_like_devices_do_not_make_the_search_give_up():
    gpus = ResourceSliceBuilder("a").gpus(15, model="h100").gpus(17, model="a100")
    pod = asking("p", lambda template: template.gpus(17).request(R("fast", count=15).where(H100)))
    assert got(simulate(nodes(), CLASS, gpus, pod), "p")[17:] == [f"gpu-{index}" for index in range(15)]


def test_a_search_that_cannot_end_is_given_up():
    gpus = ResourceSliceBuilder("a").devices(
        *(DeviceBuilder(f"d{index}").attribute("x", index // 2).attribute("y", index) for index in range(40))
    )
    pod = asking("p", lambda template: template.gpus(21).distinct(f"{GPU}/x").distinct(f"{GPU}/y"))
    result = simulate(nodes(), CLASS, gpus, pod, one("q", R()))
    assert "too many combinations" in result["p"].message
    assert result["q"].node == "a"


def test_an_alternative_must_leave_enough_for_the_other_requests():
    pod = asking("p", lambda each: each.first_available("a", R("three", count=3), R("one")).request(R("b")))
    assert len(got(simulate(nodes(), CLASS, ResourceSliceBuilder("a").gpus(3), pod), "p")) == 2


def test_the_node_with_the_earlier_alternative_wins_over_packing():
    slices = [ResourceSliceBuilder("a").gpus(1, model="a100"), ResourceSliceBuilder("b").gpus(8, model="h100")]
    pod = asking("p", lambda each: each.first_available("gpu", R("best").where(H100), R("any")))
    assert simulate(nodes("ab"), CLASS, slices, pod)["p"].node == "b"


def test_all_needs_every_matching_device_to_be_free():
    slices = [ResourceSliceBuilder("a").gpus(2), ResourceSliceBuilder("b").gpus(3)]
    template, first = one("first", R())
    result = simulate(
        nodes("abc"), CLASS, slices, template, first.on("a"), one("p", R().all()), one("q", R().all(), at=1)
    )
    assert (result["p"].node, len(got(result, "p")), result["q"].node) == ("b", 3, None)


def test_admin_access_gets_taken_devices_and_takes_none():
    admin = R().all().admin_access()
    pods = [one("before", admin), one("p", R(count=2), at=1), one("after", admin, at=2)]
    result = simulate(nodes(), CLASS, ResourceSliceBuilder("a").gpus(2), pods)
    assert [got(result, pod) for pod in ("before", "p", "after")] == [["gpu-0", "gpu-1"]] * 3
    assert result.queues["default"].allocated == {"nvidia.com/gpu": "2"}


@pytest.mark.parametrize(
    ("device", "rules"),
    [
        (DeviceBuilder("gpu-0").taint("xid"), []),
        (DeviceBuilder("gpu-0").taint("xid", "NoExecute"), []),
        (DeviceBuilder("gpu-0"), [DeviceTaintRuleBuilder("drain", "xid", pool="a")]),
    ],
)
def test_a_taint_needs_a_toleration(device, rules):
    pods = [one("p", R()), one("q", R().tolerates("xid"), at=1)]
    result = simulate(nodes(), CLASS, ResourceSliceBuilder("a").devices(device), rules, pods)
    assert "without an untolerated taint" in result["p"].message
    assert result["q"].node == "a"


def test_a_taint_that_only_informs_and_a_rule_for_another_pool_bar_nothing():
    gpus = ResourceSliceBuilder("a").devices(DeviceBuilder("gpu-0").taint("xid", "None"))
    assert simulate(nodes(), CLASS, gpus, DeviceTaintRuleBuilder("r", "xid", pool="b"), one("p", R()))["p"].node


@pytest.mark.parametrize("apart", [False, True])
def test_partitions_share_their_counters(apart):
    def part(name, *slices):
        return DeviceBuilder(name).attribute("size", len(slices)).consumes("gpu", dict.fromkeys(slices, 1))

    def sized(name, size, at):
        return one(name, R().where(f"device.attributes['{GPU}'].size == {size}"), at=at)

    devices, counters = (part("whole", "lo", "hi"), part("low", "lo"), part("high", "hi")), {"lo": 1, "hi": 1}
    slices = [ResourceSliceBuilder("a").devices(*devices).counters("gpu", counters)]
    if apart:
        slices = [
            ResourceSliceBuilder("a", name="devices").devices(*devices).pool(slices=2),
            ResourceSliceBuilder("a", name="counters").counters("gpu", counters).pool(slices=2),
        ]
    result = simulate(nodes(), CLASS, slices, sized("p", 1, 0), sized("q", 2, 1), sized("r", 1, 2))
    assert [got(result, pod) for pod in "pqr"] == [["low"], [], ["high"]]


def test_capacity_is_rounded_up_and_summed():
    policy = {"default": "8Gi", "validRange": {"min": "4Gi", "step": "4Gi"}}
    gpus = ResourceSliceBuilder("a").devices(DeviceBuilder("gpu-0").shareable().capacity("memory", "40Gi", policy))
    asked = [R().capacity("memory", "10Gi"), R(), R().capacity("memory", "21Gi"), R().capacity("memory", "20Gi")]
    result = simulate(nodes(), CLASS, gpus, [one(f"p{at}", each, at=at) for at, each in enumerate(asked)])
    assert result.nodes == {"p0": "a", "p1": "a", "p2": None, "p3": "a"}


def test_all_leaves_out_a_shared_device_that_has_too_little_left():
    devices = [DeviceBuilder(f"gpu-{index}").shareable().capacity("memory", "40Gi") for index in range(2)]
    pods = [one("p", R().capacity("memory", "30Gi")), one("q", R().all().capacity("memory", "20Gi"), at=1)]
    assert got(simulate(nodes(), CLASS, ResourceSliceBuilder("a").devices(*devices), pods), "q") == ["gpu-1"]


def test_admin_access_needs_the_capacity_and_the_counters_of_its_device():
    shared = DeviceBuilder("shared").shareable().capacity("memory", "40Gi")
    gpus = ResourceSliceBuilder("a").devices(shared, DeviceBuilder("part").consumes("s", {"c": 1}))
    pods = [one("p", R(count=2)), one("admin", R().admin_access(), at=1)]
    assert simulate(nodes(), CLASS, gpus.counters("s", {"c": 1}), pods).nodes == {"p": "a", "admin": None}


def test_capacity_only_filters_a_device_that_is_not_shared():
    sizes = [DeviceBuilder(f"gpu-{size}").capacity("memory", f"{size}Gi") for size in (16, 80)]
    pods = [one(name, R().capacity("memory", "20Gi"), at=at) for at, name in enumerate("pq")]
    result = simulate(nodes(), CLASS, ResourceSliceBuilder("a").devices(*sizes), pods)
    assert (got(result, "p"), got(result, "q")) == (["gpu-80"], [])


def test_pods_that_share_a_claim_go_to_its_node_and_it_is_freed_by_the_last():
    slices = [ResourceSliceBuilder(name).gpus(1) for name in "ab"]
    sharers = [PodBuilder(f"s{at}").resource_claim("c").requests(cpu=3).runs_for(10 * (at + 1)) for at in range(3)]
    template, later = one("later", R(), at=1)
    result = simulate(
        nodes("ab"),
        CLASS,
        slices,
        ResourceClaimBuilder("c").gpus(1),
        sharers,
        template,
        later.node_selector("zone", "a"),
    )
    assert [(result[f"s{at}"].node, result[f"s{at}"].started) for at in range(3)] == [("a", 0), ("a", 0), ("a", 10)]
    assert result["later"].started == 40


def test_a_network_device_is_taken_on_every_node_that_reaches_it():
    nics = ResourceSliceBuilder("rack", NIC).devices(DeviceBuilder("n0"), DeviceBuilder("n1")).reached_from({})
    pods = PodBuilder("p").claim_template("nic").requests(cpu=8).replicas(3)
    result = simulate(nodes("abc"), DeviceClassBuilder(NIC), nics, T("nic").request(R("nic", NIC)), pods)
    assert [got(result, f"p-{at}") for at in range(3)] == [["n0"], ["n1"], []]


def test_a_gang_shares_a_network_claim_among_the_nodes_that_reach_it():
    cluster = [node.label("rack", "1" if at else "2") for at, node in enumerate(nodes("abc"))]
    nics = ResourceSliceBuilder("rack", NIC).devices(DeviceBuilder("n0")).reached_from({"rack": "1"})
    pods = PodBuilder("p").resource_claim("c").requests(cpu=8).gang("g", 2).replicas(2)
    result = simulate(cluster, DeviceClassBuilder(NIC), nics, ResourceClaimBuilder("c").request(R("nic", NIC)), pods)
    assert result.nodes == {"p-0": "b", "p-1": "c"}


def test_a_claim_that_is_allocated_to_nobody_keeps_its_device_for_its_own_pod():
    results = [{"request": "gpu", "driver": GPU, "pool": "a", "device": "gpu-0"}]
    claim = ResourceClaimBuilder("c").gpus(1).merge({"status": {"allocation": {"devices": {"results": results}}}})
    pods = [one("p", R()), one("q", R(), at=1), PodBuilder("own").resource_claim("c").arrives(2)]
    result = simulate(nodes(), CLASS, ResourceSliceBuilder("a").gpus(2), claim, pods)
    assert [got(result, pod) for pod in ("p", "q", "own")] == [["gpu-1"], [], ["gpu-0"]]


def test_only_the_newest_generation_of_a_pool_counts():
    old, new = ResourceSliceBuilder("a", name="old").gpus(4), ResourceSliceBuilder("a").gpus(1).pool(generation=2)
    assert simulate(nodes(), CLASS, old, new, one("p", R(count=2)), one("q", R())).nodes == {"p": None, "q": "a"}


BACKED = CLASS.extended_resource("nvidia.com/gpu")


def test_a_plain_request_runs_on_a_node_of_either_sort_and_competes_with_claims():
    cluster = [*nodes("a"), NodeBuilder("b").allocatable(gpus=1)]
    pods = [one("claim", R()), PodBuilder("p").requests(gpus=1).arrives(1).replicas(3)]
    result = simulate(cluster, BACKED, ResourceSliceBuilder("a").gpus(2), pods)
    runs = sorted((result[f"p-{at}"].node or "", got(result, f"p-{at}")) for at in range(3))
    assert runs == [("", []), ("a", ["gpu-1"]), ("b", [])]


def test_an_init_container_reuses_the_devices_of_later_ones():
    pod = PodBuilder("p").requests(gpus=1).container(gpus=1).init_container(gpus=3).sidecar(gpus=1)
    assert len(got(simulate(nodes(), BACKED, ResourceSliceBuilder("a").gpus(4), pod), "p")) == 3


def test_every_class_answers_to_its_implicit_resource():
    pod = PodBuilder("p").requests({f"deviceclass.resource.kubernetes.io/{GPU}": 2})
    result = simulate(nodes(), CLASS, ResourceSliceBuilder("a").gpus(2), pod)
    assert (got(result, "p"), result.queues["default"].allocated) == (["gpu-0", "gpu-1"], {"nvidia.com/gpu": "2"})


def test_where_a_device_plugin_has_the_resource_it_alone_serves_plain_requests():
    pods = [PodBuilder("p").requests(gpus=1).replicas(2), one("claim", R(count=2), at=1)]
    result = simulate(NodeBuilder("a").allocatable(gpus=1), BACKED, ResourceSliceBuilder("a").gpus(2), pods)
    assert result.nodes == {"p-0": "a", "p-1": None, "claim": "a"}


GPUS = ResourceSliceBuilder("a").gpus(2, model="h100")
COSTLY = "[0,1,2,3,4,5,6,7,8,9].all(a, [0,1,2,3,4,5,6,7,8,9].all(b, [0,1,2,3,4,5,6,7,8,9].all(c, {})))"
WAITS = {
    "a missing class": ([GPUS, one("p", R(device_class="gone"))], 'deviceclass "gone", which does not exist'),
    "a missing template": ([GPUS, PodBuilder("p").claim_template("t")], 'resourceclaimtemplate "t" not found'),
    "a missing claim": ([GPUS, PodBuilder("p").resource_claim("c")], 'resourceclaim "c" not found'),
    "an incomplete pool": ([GPUS.pool(slices=2), one("p", R())], f"a pool of driver {GPU} that is incomplete"),
    "a device listed twice": ([GPUS.devices(DeviceBuilder("gpu-0")), one("p", R())], "lists a device twice"),
    "an unknown counter": ([GPUS.devices(DeviceBuilder("x").consumes("s", {"c": 1})), one("p", R())], "a counter"),
    "an unknown attribute": ([GPUS, one("p", R().where(H100.replace("model", "mode")))], "no such key: mode"),
    "an expression that is no boolean": ([GPUS, one("p", R().where("device.driver"))], f"on device {GPU}/a/gpu-0"),
    "an expression that cannot be read": ([GPUS, one("p", R().where("device."))], "a selector of its claim fails"),
    "a costly expression": ([GPUS, one("p", R().where(COSTLY.format(COSTLY.format("true"))))], "steps"),
    "a class that fails": (
        [GPUS, DeviceClassBuilder("bad", GPU).where("1 / 0 == 1"), one("p", R(device_class="bad"))],
        'a selector of deviceclass "bad" fails',
    ),
    "too many devices": ([GPUS, one("p", R(count=33))], "more than 32 devices"),
    "an unknown mode": ([GPUS, one("p", R().merge({"allocationMode": "Some"}))], "unknown allocationMode 'Some'"),
    "a wrong quantity": ([GPUS, one("p", R().capacity("memory", "lots"))], "'lots' is not a quantity"),
    "a resource that no class serves": ([GPUS, PodBuilder("p").requests(gpus=1)], "only to claims"),
    "a share": ([GPUS, PodBuilder("p").gpu_fraction(0.5)], "offered their GPUs through DRA"),
}


@pytest.mark.parametrize(("objects", "cause"), WAITS.values(), ids=WAITS)
def test_bad_input_holds_back_its_own_pod_with_the_cause(objects, cause):
    result = simulate(
        nodes("ab"),
        CLASS,
        objects,
        ResourceSliceBuilder("b", NIC).devices(DeviceBuilder("n0")),
        DeviceClassBuilder(NIC),
        one("other", R("nic", NIC)),
    )
    assert result.nodes == {"other": "b", "p": None}
    assert cause in result["p"].message


def test_a_selector_that_is_costly_on_each_of_many_devices_is_stopped():
    uuid = f"device.attributes['{GPU}'].uuid"
    devices = [DeviceBuilder(f"gpu-{index}").attribute("uuid", f"GPU-{index}") for index in range(128)]
    pods = [one("p", R().where(COSTLY.format(f"{uuid} != ''"))), one("q", R().where(f"{uuid} == 'GPU-99'"))]
    result = simulate(nodes(), CLASS, ResourceSliceBuilder("a").devices(*devices), pods)
    assert "take too many steps on this cluster's devices" in result["p"].message
    assert got(result, "q") == ["gpu-99"]


def test_a_pod_with_very_many_alternatives_is_stopped_before_any_node_is_tried():
    template = T("p")
    for at in range(32):
        template = template.first_available(f"r{at}", *(R(f"a{index}") for index in range(8)))
    result = simulate(
        nodes(), CLASS, ResourceSliceBuilder("a").gpus(128), template, PodBuilder("p").claim_template("p")
    )
    assert "too many requests and alternatives" in result["p"].message


def test_a_claim_without_requests_needs_no_device():
    empty = {**ResourceClaimBuilder("c").build(), "spec": {"devices": {"requests": None}}}
    assert simulate(nodes(), empty, PodBuilder("p").resource_claim("c"))["p"].node == "a"


def test_a_slice_must_say_which_nodes_reach_its_devices():
    with pytest.raises(MoorageError, match="device gpu-0 needs a nodeName"):
        simulate(nodes(), CLASS, GPUS.merge({"spec": {"nodeName": None}}))


def test_an_error_on_a_node_that_the_pod_cannot_use_does_not_count():
    template, pod = one("p", R().where(H100))
    slices = [GPUS, ResourceSliceBuilder("b").gpus(1)]
    assert simulate(nodes("ab"), CLASS, slices, template, pod.node_selector("zone", "a"))["p"].node == "a"


@pytest.mark.parametrize("late", range(3))
def test_a_pod_starts_once_what_it_lacked_arrives(late):
    objects = [CLASS, GPUS, T("t").request(R().where(H100))]
    objects[late] = objects[late].arrives(5)
    assert simulate(nodes(), objects, PodBuilder("p").claim_template("t"))["p"].started == 5
