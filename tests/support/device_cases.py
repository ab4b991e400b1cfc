"""Small random clusters with DRA devices and claims, for comparing Moorage with kube-scheduler 1.34.

The cases keep clear of what that version does otherwise than later ones, and of its bugs:

- Every pool is complete and valid. 1.34 allocates from an incomplete pool, and fails the pod on an invalid one.
- It checks the capacity for a request's nth device on the nth device of the slice, whichever it has picked. So a node
  reaches one slice of each driver, with the largest devices first, and a device that can be shared is alone in it.
- It can give one request a shared device twice, so those are asked for singly.
- Its `distinctAttribute` compares addresses, and so only tells one device from another. It is used on serial numbers.
- It keeps a partition's counters when a taint or a constraint then rules the partition out, so those have neither.
- After the first device for `All` it goes on with a request's first alternative, so no later one asks for all.
- It gives an init container devices of its own, and has no implicit extended resources.
- It allocates devices for an extended resource that a device plugin serves, if the pod has a claim too. So in a case
  with a device plugin no pod has both.
- An error fails the pod on all nodes, but only if the search comes upon it. So a selector fails on all devices or on
  none, and `All` meets no constraint, since breaking one is an error.
"""

import random

from moorage.adapters.testing import (
    DeviceBuilder,
    DeviceClassBuilder,
    DeviceRequestBuilder,
    DeviceTaintRuleBuilder,
    NodeBuilder,
    PodBuilder,
    ResourceClaimBuilder,
    ResourceClaimTemplateBuilder,
    ResourceSliceBuilder,
)
from tests.support.dra import on_node

GPU, PART, SHARED, NIC = (f"{name}.example.com" for name in ("gpu", "part", "shared", "nic"))
FAST, EXTENDED = "fast.example.com", "example.com/gpu"
ROOT, SERIAL = "example.com/root", "example.com/serial"
PROBES_PER_CASE = 3

CLASSES = [
    DeviceClassBuilder(GPU).extended_resource(EXTENDED),
    DeviceClassBuilder(FAST, GPU).where(f"device.attributes['{GPU}'].model == 'h100'"),
    *map(DeviceClassBuilder, (PART, SHARED, NIC)),
]

GPU_SELECTORS = [
    f"device.attributes['{GPU}'].model == 'a100'",
    f"device.attributes['{GPU}'].model.matches('^h')",
    f"device.capacity['{GPU}'].memory.compareTo(quantity('40Gi')) >= 0",
    f"device.attributes['{GPU}'].driverVersion.isGreaterThan(semver('550.0.0'))",
    "'root' in device.attributes['example.com']",
    "device.attributes['example.com'].?root.orValue(7) == 1",
]
POLICIES = [
    None,
    {"default": "8Gi", "validRange": {"min": "4Gi", "step": "4Gi"}},
    {"default": "8Gi", "validRange": {"min": "8Gi", "max": "16Gi"}},
    {"default": "10Gi", "validValues": ["10Gi", "20Gi"]},
]
PARTITIONS = {"whole": "abcd", "low": "ab", "high": "cd", "first": "a", "second": "b", "last": "d"}
TOLERATIONS = [
    {"key": "xid", "operator": "Exists"},
    {"operator": "Exists"},
    {"key": "xid", "operator": "Equal", "value": "48"},
    {"key": "xid", "operator": "Exists", "effect": "NoExecute"},
    {"key": "drain", "operator": "Exists", "effect": "NoSchedule"},
]


class DeviceCase:
    """A few nodes with devices, some of them allocated, and pending pods that can run only on those nodes.

    Every name begins with the case's. `allocations` has the statuses to write on claims once they exist: each claim's
    name, its results, its node selector, and the name of the running pod that it is reserved for, if any.
    """

    def __init__(self, seed):
        self.name, self._rng = f"c{seed}", random.Random(seed)
        self.objects, self.allocations, self.probes = [], [], []
        self._serial, self._has_device_plugin = 0, False
        self._drivers = self._rng.choice(
            [[GPU], [GPU], [GPU, NIC], [PART], [SHARED], [GPU, SHARED], [NIC], [GPU, PART]]
        )
        self._nodes = [f"{self.name}-n{index}" for index in range(self._rng.randint(2, 3))]
        for index, node in enumerate(self._nodes):
            self._add_node(node, rack=str(index % 2))
        if NIC in self._drivers:
            self._add_network()
        self._shared_claim = None
        for index in range(PROBES_PER_CASE):
            self._add_probe(f"{self.name}-p{index}")

    def _chance(self, probability):
        return self._rng.random() < probability

    def _add_node(self, name, rack):
        node = NodeBuilder(name).label("case", self.name).label("rack", f"{self.name}-{rack}").allocatable(cpu=8)
        if GPU in self._drivers and self._chance(0.15):
            node, self._has_device_plugin = node.allocatable({EXTENDED: 2}), True
            self.objects += [PodBuilder(f"{name}-plain").requests({EXTENDED: 1}).on(name)] * self._chance(0.5)
        self.objects.append(node)
        for driver, add in ((GPU, self._add_gpus), (PART, self._add_partitions), (SHARED, self._add_shared)):
            if driver in self._drivers and self._chance(0.9):
                add(name)

    def _device(self, name):
        self._serial += 1
        device = DeviceBuilder(name)
        device = device.attribute(ROOT, self._rng.choice([0, 0, 1, 1, "1"])) if self._chance(0.9) else device
        device = device.attribute(SERIAL, self._serial) if self._chance(0.9) else device
        if self._chance(0.12):
            effect, value = self._rng.choice(["NoSchedule", "NoExecute"]), self._rng.choice(["48", "79"])
            device = device.merge({"taints": [{"key": "xid", "value": value, "effect": effect}]})
        return device

    def _add_gpus(self, node):
        rng = self._rng
        sizes = sorted(rng.choices([16, 40, 80], k=rng.randint(1, 5)), reverse=True)
        devices = [
            self._device(f"gpu-{index}")
            .attribute("model", rng.choice(["a100", "h100"]))
            .version("driverVersion", rng.choice(["535.1.0", "550.0.0", "570.2.1"]))
            .capacity("memory", f"{size}Gi")
            for index, size in enumerate(sizes)
        ]
        self.objects.append(ResourceSliceBuilder(node, GPU).devices(*devices).pool(generation=2))
        if self._chance(0.1):
            outdated = devices[0].merge({"name": "outdated"})
            self.objects.append(ResourceSliceBuilder(node, GPU, f"{node}-outdated").devices(outdated))
        if self._chance(0.12):
            selector = rng.choice([{}, {"device": "gpu-0"}, {"driver": NIC}, {"deviceClassName": FAST}])
            self.objects.append(DeviceTaintRuleBuilder(node, "drain", **{"driver": GPU, "pool": node} | selector))
        for index in range(len(sizes)):
            if self._chance(0.2):
                self._take(GPU, node, f"gpu-{index}", node, admin=self._chance(0.2))

    def _add_partitions(self, node):
        names = self._rng.sample(sorted(PARTITIONS), self._rng.randint(2, 5))
        devices = [
            DeviceBuilder(name)
            .attribute("size", len(PARTITIONS[name]))
            .consumes("gpu", dict.fromkeys(PARTITIONS[name], 1) | {"memory": f"{10 * len(PARTITIONS[name])}Gi"})
            for name in names
        ]
        counters = dict.fromkeys("abcd", 1) | {"memory": self._rng.choice(["30Gi", "40Gi", "40Gi"])}
        self.objects.append(ResourceSliceBuilder(node, PART).devices(*devices).counters("gpu", counters))
        if (taken := self._rng.choice(names)) != "whole" and self._chance(0.6):
            self._take(PART, node, taken, node)

    def _add_shared(self, node):
        device = self._device("shared").shareable().capacity("memory", "40Gi", self._rng.choice(POLICIES))
        device = device.capacity("streams", 3, {"default": "1", "validRange": {"min": "1"}})
        self.objects.append(ResourceSliceBuilder(node, SHARED).devices(device))
        for _ in range(self._rng.choice([0, 0, 1, 2])):
            consumed = {"memory": self._rng.choice(["8Gi", "16Gi", "20Gi"]), "streams": "1"}
            share = f"00000000-0000-4000-8000-{len(self.allocations):012}"
            self._take(SHARED, node, "shared", node, shareID=share, consumedCapacity=consumed)

    def _add_network(self):
        def selector(key, value):
            return {"nodeSelectorTerms": [{"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}]}

        reaches = [selector("case", self.name), *(selector("rack", f"{self.name}-{rack}") for rack in "01")]
        count, pool = self._rng.randint(1, 4), ResourceSliceBuilder(self.name, NIC)
        devices = [self._device(f"nic-{index}") for index in range(count)]
        if self._chance(0.5):
            where = [{"nodeSelector": self._rng.choice(reaches)}] * count
            pool = pool.merge({"spec": {"nodeName": None, **where[0]}})
        else:
            options = [*({"nodeSelector": each} for each in reaches), {"nodeName": self._nodes[0]}]
            where = self._rng.choices(options, k=count)
            devices = [device.merge(each) for device, each in zip(devices, where, strict=True)]
            pool = pool.merge({"spec": {"nodeName": None, "perDeviceNodeSelection": True}})
        self.objects.append(pool.devices(*devices))
        for index, each in enumerate(where):
            if self._chance(0.25):
                node = self._nodes[each.get("nodeSelector") == reaches[2]]
                self._take(NIC, self.name, f"nic-{index}", node, reach=each.get("nodeSelector"))

    def _take(self, driver, pool, device, node, *, reach=None, admin=False, **fields):
        """Add a claim that has this device, mostly with a pod on the node that uses it."""
        name, request = f"{self.name}-r{len(self.allocations)}", DeviceRequestBuilder("r", driver)
        self.objects.append(ResourceClaimBuilder(name).request(request.admin_access() if admin else request))
        pod = name if self._chance(0.7) else None
        self.objects += [PodBuilder(name).resource_claim(name).on(node)] if pod else []
        result = {"request": "r", "driver": driver, "pool": pool, "device": device, **fields}
        self.allocations.append(
            (name, [result | ({"adminAccess": True} if admin else {})], reach or on_node(node), pod)
        )

    def _add_probe(self, name):
        pod = PodBuilder(name).node_selector("case", self.name)
        if extended := GPU in self._drivers and self._chance(0.2):
            pod = pod.requests({EXTENDED: self._rng.randint(1, 2)})
            pod = pod.container({EXTENDED: 1}) if self._chance(0.3) else pod
        if extended and self._has_device_plugin:
            self.probes.append(pod)
            return
        if allocated := self.allocations and self._chance(0.15):
            pod = pod.resource_claim(self._rng.choice(self.allocations)[0])
        for index in range(self._rng.choice([0, 0, 1] if extended or allocated else [1, 1, 1, 2])):
            if index or self._chance(0.75):
                self.objects.append(self._filled(ResourceClaimTemplateBuilder(f"{name}-{index}")))
                pod = pod.claim_template(f"{name}-{index}")
                continue
            if self._shared_claim is None:
                self._shared_claim = f"{self.name}-shared"
                self.objects.append(self._filled(ResourceClaimBuilder(self._shared_claim)))
            pod = pod.resource_claim(self._shared_claim)
        self.probes.append(pod)

    def _filled(self, claim):
        """Give a claim or a template its requests and constraints."""
        rng, names = self._rng, []
        constrained = PART not in self._drivers and self._chance(0.35)
        for name in ("a", "b")[: rng.choice([1, 2] if constrained else [1, 1, 2])]:
            if self._chance(0.25):
                first, second = self._request("x", may_take_all=not constrained), self._request("y", may_take_all=False)
                claim = claim.first_available(name, first, second)
                names.append(rng.choice([name, f"{name}/x"]))
                continue
            request = self._request(name, may_take_all=not constrained)
            claim = claim.request(request.admin_access() if self._chance(0.15) else request)
            names.append(name)
        if constrained:
            scope = rng.choice([[], names, names[:1]])
            return claim.match(ROOT, scope) if self._chance(0.7) else claim.distinct(SERIAL, scope)
        if self._chance(0.04):
            missing = DeviceRequestBuilder("z", "missing.example.com")
            failing = DeviceRequestBuilder("z", self._drivers[0]).where("device.attributes['example.com'].unknown")
            return claim.request(rng.choice([missing, failing]))
        return claim

    def _request(self, name, *, may_take_all):
        rng = self._rng
        driver = rng.choice(self._drivers)
        count = 1 if driver == SHARED else rng.choice([1, 1, 1, 2])
        request = DeviceRequestBuilder(name, FAST if driver == GPU and self._chance(0.2) else driver, count)
        request = request.all() if may_take_all and self._chance(0.12) else request
        if driver == GPU and self._chance(0.3):
            request = request.where(rng.choice(GPU_SELECTORS))
        if driver == PART and self._chance(0.6):
            request = request.where(f"device.attributes['{PART}'].size {rng.choice(['== 1', '== 2', '>= 2', '< 4'])}")
        if self._chance({GPU: 0.15, SHARED: 0.8}.get(driver, 0.02)):
            request = request.capacity("memory", f"{rng.choice([1, 9, 10, 17, 20, 33, 41])}Gi")
        return request.merge({"tolerations": [rng.choice(TOLERATIONS)]}) if self._chance(0.3) else request
