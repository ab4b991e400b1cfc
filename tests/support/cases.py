"""Seeded random nodes and pods, small and crowded enough that every rule gets to decide something."""

from moorage.adapters.testing import NodeBuilder, PodBuilder

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
NAMESPACES = {"red": {"team": "warm"}, "orange": {"team": "warm"}, "blue": {"team": "cold"}}
EFFECTS = ("NoSchedule", "NoSchedule", "NoExecute", "PreferNoSchedule")


def namespaces():
    return [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        for name, labels in NAMESPACES.items()
    ]


class Cases:
    """Cases with different prefixes can share a cluster: their names and topology keys differ."""

    def __init__(self, rng, prefix="c", strictness=1.0):
        self.rng = rng
        self.prefix = prefix
        self.strictness = strictness
        self.host, self.zone, self.rack = (f"{prefix}-{level}" for level in ("host", "zone", "rack"))

    def chance(self, probability):
        return self.rng.random() < probability

    def rule(self, probability):
        return self.chance(probability * self.strictness)

    def node_name(self, index):
        return f"{self.prefix}-n{index}"

    def node(self, index):
        pick, name = self.rng.choice, self.node_name(index)
        node = NodeBuilder(name).label("case", self.prefix).label(self.host, name)
        node = node.allocatable(
            cpu=pick([2, 4, "4500m", 8]), memory=pick(["4Gi", "8G", "16Gi"]), pods=pick([2, 4, 110, 110, 110])
        )
        optional = {self.zone: (0.9, "abc"), self.rack: (0.8, "xy"), "generation": (0.7, ["1", "5", "10", "new"])}
        for key, (probability, values) in optional.items():
            node = node.label(key, pick(values)) if self.chance(probability) else node
        if self.chance(0.6):
            node = node.allocatable({"hugepages-2Mi": "8Mi"}, gpus=pick([1, 2]))
        if self.rule(0.25):
            node = node.taint(pick(["spot", "gpu"]), pick(["", "yes"]), pick(EFFECTS))
        return node.cordoned() if self.rule(0.08) else node

    def pod(self, name, namespace=None):
        pick = self.rng.choice
        pod = PodBuilder(f"{self.prefix}-{name}", namespace or pick(["red", "red", "red", "red", "orange", "blue"]))
        pod = self._sized(pod.label("app", pick("ab")).node_selector("case", self.prefix))
        if self.chance(0.5):
            pod = pod.label("tier", pick(["web", "db"]))
        if self.chance(0.4):
            key, value = pick(
                [("", None), ("spot", None), ("spot", "yes"), ("gpu", ""), ("node.kubernetes.io/unschedulable", None)]
            )
            pod = pod.tolerates(key, value, pick(["", "", "NoSchedule", "NoExecute"]))
        if self.rule(0.1):
            pod = pod.node_selector(self.rack, pick("xy"))
        if self.rule(0.2):
            pod = pod.merge({"spec": {"affinity": {"nodeAffinity": {REQUIRED: self.node_selector()}}}})
        if self.rule(0.3):
            pod = self._with_port(pod)
        for side, probability in (("podAffinity", 0.2), ("podAntiAffinity", 0.25)):
            if self.rule(probability):
                pod = pod.merge(
                    {"spec": {"affinity": {side: {REQUIRED: [self._pod_term() for _ in range(pick([1, 1, 2]))]}}}}
                )
            if self.rule(0.1):
                pod = pod.merge(
                    {"spec": {"affinity": {side: {PREFERRED: [{"weight": 10, "podAffinityTerm": self._pod_term()}]}}}}
                )
        if self.rule(0.35):
            keys = self.rng.sample([self.host, self.zone, self.rack], pick([1, 1, 2]))
            pod = pod.merge({"spec": {"topologySpreadConstraints": [self._spread(key) for key in keys]}})
        return pod

    def node_selector(self):
        return {"nodeSelectorTerms": [self._node_term() for _ in range(self.rng.choice([1, 2]))]}

    def _sized(self, pod):
        pick = self.rng.choice
        pod = pod.requests(cpu=pick([0, "100m", "0.5", 1, 1, 2]), memory=pick([0, "100m", "1e9", "1.5Gi", "2Gi"]))
        if self.chance(0.15):
            pod = pod.requests(gpus=1)
        for _ in range(pick([0, 0, 0, 1, 2, 3])):
            pod = pick([pod.init_container, pod.sidecar, pod.container])(cpu=pick(["0.1m", "500m", 1, 2]))
        if self.chance(0.1):
            limited = {
                "name": "limited",
                "image": "pause",
                "resources": {"limits": {"cpu": pick(["1", "2"]), "hugepages-2Mi": "2Mi"}},
            }
            return pod.merge({"spec": {"containers": [limited]}})
        # The API server's own default for a pod-level request fails its own validation if it had to round.
        if self.chance(0.1) and "0.1m" not in str(pod.build()):
            return pod.merge({"spec": {"resources": {pick(["requests", "limits"]): {"cpu": "8", "memory": "8G"}}}})
        if self.chance(0.1):
            return pod.merge({"spec": {"runtimeClassName": "sandbox", "overhead": {"cpu": "500m"}}})
        return pod

    def _with_port(self, pod):
        pick = self.rng.choice
        if self.chance(0.7):
            return pod.host_port(
                pick([80, 80, 81]), pick(["TCP", "TCP", "UDP"]), pick(["", "0.0.0.0", "10.0.0.1", "10.0.0.2"])
            )
        listener = {"name": "listener", "image": "pause", "ports": [{"containerPort": 80}]}
        where = pick(
            [
                {"containers": [listener]},
                {"initContainers": [listener]},
                {"initContainers": [listener | {"restartPolicy": "Always"}]},
            ]
        )
        return pod.merge({"spec": {"hostNetwork": True, **where}})

    def _node_term(self):
        pick = self.rng.choice
        if self.chance(0.1):
            return {}
        if self.chance(0.2):
            return {
                "matchFields": [_requirement("metadata.name", pick(["In", "NotIn"]), [self.node_name(pick([0, 1]))])]
            }
        options = [
            _requirement(self.zone, pick(["In", "NotIn"]), self.rng.sample("abc", pick([1, 2]))),
            _requirement(self.rack, pick(["Exists", "DoesNotExist"])),
            _requirement("generation", pick(["Gt", "Lt"]), [pick(["1", "5", "7", "old"])]),
        ]
        return {"matchExpressions": self.rng.sample(options, pick([1, 1, 2]))}

    def _selecting(self):
        pick = self.rng.choice
        if self.chance(0.05):
            return {}
        if self.chance(0.1):
            return {"labelSelector": {}}
        if self.chance(0.15):
            return {
                "labelSelector": {
                    "matchExpressions": [pick([_requirement("tier", "NotIn", ["db"]), _requirement("tier", "Exists")])]
                }
            }
        selector = pick(
            [{"matchLabels": {"app": pick("ab")}}, {"matchExpressions": [_requirement("app", "In", ["a", "b"])]}]
        )
        return {"labelSelector": selector} | ({"matchLabelKeys": ["tier"]} if self.chance(0.2) else {})

    def _pod_term(self):
        pick = self.rng.choice
        term = {"topologyKey": pick([self.host, self.zone, self.rack]), **self._selecting()}
        if "matchLabelKeys" in term and self.chance(0.5):
            term["mismatchLabelKeys"] = term.pop("matchLabelKeys")
        if self.chance(0.2):
            term["namespaces"] = self.rng.sample(sorted(NAMESPACES), pick([1, 2]))
        if self.chance(0.25):
            term["namespaceSelector"] = pick([{}, {"matchLabels": {"team": pick(["warm", "cold"])}}])
        return term

    def _spread(self, key):
        pick = self.rng.choice
        constraint = {"topologyKey": key, "maxSkew": pick([1, 1, 1, 2]), **self._selecting()}
        if self.chance(0.15):
            return constraint | {"whenUnsatisfiable": "ScheduleAnyway"}
        for field, values in {
            "minDomains": [2, 3, 4],
            "nodeAffinityPolicy": ["Ignore"],
            "nodeTaintsPolicy": ["Honor"],
        }.items():
            constraint |= {field: pick(values)} if self.chance(0.3) else {}
        return constraint | {"whenUnsatisfiable": "DoNotSchedule"}


def _requirement(key, operator, values=()):
    return {"key": key, "operator": operator, "values": list(values)}
