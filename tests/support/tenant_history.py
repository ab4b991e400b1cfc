"""Random histories of tenants who write whatever the role `edit` allows, to get more than their queues give them."""

import random
from collections import Counter

from msgspec.structs import replace

from moorage.adapters.testing import NodeBuilder, OwnerBuilder, PodBuilder, QueueBuilder
from moorage.core.api import Bind, Evict, Observed, Wait, parse_seconds
from moorage.core.visibility import as_seen_in
from tests.support import invariants
from tests.support.scene import Scene
from tests.support.shorthand import GPU, by, reservation

TENANTS, USERS = ("red", "blue"), ("ann", "ben")
GUARANTEE, LIMIT, USER_LIMIT, OWED = 2, 9, 6, 8
LONGEST, MAX_GRACE = 3600, 600
QUEUE, TIME_LIMIT, PREEMPTIBLE, GANG, SIZE = (
    f"moorage.dev/{key}" for key in ("queue", "time-limit", "preemptible", "gang", "gang-size")
)


class TenantHistory:
    """Two tenants and one honest queue share 12 GPUs. The checks use only the test's own record of each start."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.pick = self.rng.choice
        nodes = [NodeBuilder(f"n{at}").allocatable(cpu=16, gpus=4).label("at", str(at)) for at in range(3)]
        honest = QueueBuilder("honest").guarantee(gpus=OWED).spec(namespaces=["honest"])
        self.scene = Scene(nodes, honest, *map(self.tenant, TENANTS))
        if self.rng.random() < 0.4:
            self.scene.add(reservation("r", 900, 2400, {"at": "0"}, self.pick([[], ["red"]])))
        self.deadlines, self.users, self.seen, self.serial = {}, {}, Counter(), 0

    def tenant(self, name):
        rules = {"timeLimit": {"max": LONGEST}, "perUser": {"limit": {GPU: USER_LIMIT}}, "namespaces": [name]}
        if self.rng.random() < 0.4:
            rules["budget"] = {"period": "Day", "hours": {GPU: self.pick([6, 12])}}
        queue = QueueBuilder(name).guarantee(gpus=GUARANTEE, cpu=2).limit(gpus=LIMIT)
        metadata = {"name": name, "labels": {"moorage.dev/require-queue": "true"}}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        return namespace, queue.spec(order=self.pick(["FIFO", "FairByUser"]), **rules)

    def run(self, changes):
        steps = {self.submit: 6, self.edit: 6, self.guard: 1, self.finish: 1.5, self.lose_the_log: 0.5}
        for step in self.rng.choices(list(steps), list(steps.values()), k=changes):
            self.pass_time(self.pick([0, 1, 30, 400]))
            step()
            self.settle()
        self.check_that_a_guarantee_comes_back()

    def submit(self):
        tenant, self.serial = self.pick(TENANTS), self.serial + 1
        pod = PodBuilder(f"secret-{tenant}-{self.serial}", tenant).requests(cpu=1, gpus=self.pick([1, 2, 2, 4]))
        pod = by(self.pick(USERS), pod.queue(self.pick([tenant] * 6 + [*TENANTS, "honest", "default"])))
        tricks = [
            lambda: pod.non_preemptible(),
            lambda: pod.owner(OwnerBuilder("DaemonSet", "d", "apps/v1")),
            lambda: pod.priority(2_000_000_000),
            lambda: pod.grace(86_400),
            lambda: pod.time_limit(self.pick([100, 800, 10 * LONGEST])),
            lambda: pod.owner(OwnerBuilder("ReplicaSet", f"web-{self.serial}", "apps/v1")).non_preemptible(),
        ]
        for trick in self.rng.sample(tricks, self.pick([0, 1, 1, 2])):
            pod = trick()
        if self.rng.random() < 0.3:
            first, second = pod.gang(f"secret-{tenant}-{self.serial}", 2).replicas(2)
            pod = [first.requests(cpu=1, gpus=0).non_preemptible() if self.rng.random() < 0.5 else first, second]
        self.scene.add(pod)

    def edit(self):
        if pods := self.running():
            pod, other = self.pick(pods), self.pick(pods)
            labels, annotations = self.pick(
                [
                    ({QUEUE: self.pick([*TENANTS, "honest", "default", None])}, {}),
                    ({}, {PREEMPTIBLE: self.pick(["false", "nonsense"])}),
                    ({}, {TIME_LIMIT: self.pick(["9d", None, "nonsense"])}),
                    ({}, {"moorage.dev/user": self.pick(["somebody", None])}),
                    ({GANG: other.labels.get(GANG, "joined")}, {SIZE: self.pick(["1", "2"])}),
                    ({GANG: None}, {SIZE: None}),
                ]
            )
            if pod.namespace == other.namespace or GANG not in labels:
                self.scene.change(
                    pod, labels=_merged(pod.labels, labels), annotations=_merged(pod.annotations, annotations)
                )

    def guard(self):
        metadata = {"name": f"guard{self.rng.randrange(2)}", "namespace": self.pick(TENANTS)}
        spec = {"selector": {}, "maxUnavailable": 0}
        self.scene.add({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": spec})

    def finish(self):
        if pods := self.running():
            self.scene.delete(self.pick(pods))

    def lose_the_log(self):
        """Start afresh from the cluster's objects, in which the pods' statuses have their starts and terms."""
        old, now, self.scene = self.scene.state, self.scene.now, Scene()
        self.scene.now = now
        objects = (each for kind in sorted(self.scene.policy.kinds) for _, each in sorted(old.objects(kind).items()))
        for each in objects:
            if terms := old.start_terms.get(each.key) if each.kind == "Pod" else None:
                each = replace(each, terms=terms, started=old.starts[each.key])
            self.scene.record(Observed(each))

    def running(self):
        return [pod for _, pod in sorted(self.scene.state.pods.items()) if pod.node and not pod.terminating]

    def pass_time(self, seconds):
        scene, end = self.scene, self.scene.now + seconds
        while True:
            leaving = [pod.leaves for pod in scene.state.pods.values() if pod.terminating]
            scene.now = min(end, *leaving, max(scene.planner.next_timer or end, scene.now))
            for pod in sorted(scene.state.pods.values(), key=lambda pod: pod.key):
                if pod.terminating and pod.leaves <= scene.now:
                    scene.delete(pod)
            self.settle()
            if scene.now == end:
                return

    def settle(self):
        scene = self.scene
        for _ in range(300):
            decision = scene.planner.decide(scene.state, scene.now)
            invariants.check_cache_is_disposable(scene.state, scene.now, scene.policy, decision)
            if decision is None:
                return self.check_time_limits()
            scene.record(decision)
            self.carry_out(decision)
        raise AssertionError("it decides for ever")

    def carry_out(self, decision):
        scene = self.scene
        match decision:
            case Bind():
                for pod, binding in ((scene.pod(each.pod), each) for each in decision.bindings):
                    scene.change(pod, node=binding.node)
                    asked = parse_seconds(pod.annotations.get(TIME_LIMIT, LONGEST))
                    self.deadlines[pod.key] = scene.now + min(asked, LONGEST)
                    self.users[pod.key] = pod.annotations.get("moorage.dev/user")
                self.check_quota()
            case Evict():
                self.seen[decision.ground.value] += 1
                for pod in (scene.pod(each.pod) for each in decision.victims):
                    self.check_names_are_hidden(pod, decision)
                    scene.change(pod, terminating=True, leaves=scene.now + decision.graces.get(pod.key, pod.grace))
            case Wait():
                self.seen[decision.reason] += 1
                for pod in map(scene.pod, decision.pods):
                    self.check_names_are_hidden(pod, decision)

    def check_quota(self):
        held = Counter()
        for pod in (pod for pod in self.running() if pod.namespace in TENANTS):
            held[pod.namespace] += pod.requests.get(GPU, 0)
            held[pod.namespace, self.users[pod.key]] += pod.requests.get(GPU, 0)
        for holder, gpus in held.items():
            assert gpus <= (LIMIT if holder in TENANTS else USER_LIMIT), f"{holder} is beyond its limit"

    def check_time_limits(self):
        late = [
            pod.key for pod in self.running() if pod.namespace in TENANTS and self.deadlines[pod.key] <= self.scene.now
        ]
        assert not late, f"{late} run past their time limits"

    def check_names_are_hidden(self, pod, decision):
        shown = as_seen_in(pod.namespace, decision.cause).message
        for other in set(TENANTS) - {pod.namespace}:
            self.seen["hidden"] += f"secret-{other}" in decision.message
            assert f"secret-{other}" not in shown, f"{pod.key} is told {shown}"

    def check_that_a_guarantee_comes_back(self):
        for each in list(self.scene.state.objects("Reservation.moorage.dev").values()):
            self.scene.delete(each)
        self.scene.add(PodBuilder("owed", "honest").queue("honest").requests(gpus=1).replicas(OWED))
        self.settle()
        self.pass_time(MAX_GRACE)
        waiting = {pod.key: self.scene.cause(pod.key) for pod in self.scene.state.pods.values() if not pod.node}
        assert not (owed := {key: cause for key, cause in waiting.items() if key.startswith("honest/")}), owed


def _merged(old, new):
    return {key: value for key, value in {**old, **new}.items() if value is not None}
