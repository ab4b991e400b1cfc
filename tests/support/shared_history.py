"""Random histories of a small, crowded cluster that several queues share."""

import random
from collections import Counter
from functools import cache

from msgspec.structs import replace

from moorage.adapters.testing import NodeBuilder, OwnerBuilder, PodBuilder, PoolBuilder, QueueBuilder
from moorage.adapters.testing.scenario import policy_with
from moorage.core.api import Bind, BindFailed, Binding, Evict, EvictFailed, Held, Observed, Started, Wait
from moorage.core.fold.snapshot import plain_slices
from tests.support import invariants, sharing
from tests.support.scene import Scene

LEAVES = ("a", "b", "c", "d")
CONFIGS = (
    {},
    {"reservation": {"settings": {"after": 30}}},
    {"reservation": {"settings": {"after": 0, "depth": 2}}, "consolidation": {"enabled": True}},
    {"reservation": {"settings": {"after": 60}}, "fair-share": {"settings": {"halfLife": 300}}},
)


@cache
def policy(variant):
    return policy_with({"plugins": CONFIGS[variant]})


class SharedHistory:
    def __init__(self, seed, *, checking=True):
        self.checking = checking
        self.rng = rng = random.Random(seed)
        self.pick = rng.choice
        # How much beyond plain queues and priorities this history has.
        self.spice = rng.choice([0, 0.5, 1, 1])
        pools = [PoolBuilder(model, {"model": model}) for model in "xy"]
        if self.chance(0.15):
            pools[1] = pools[1].scales_to(cpu=32, gpus=8, timeout="200s")
        queues = [self.queue(name) for name in ("top", *LEAVES)]
        self.scene = Scene(pools, queues, [self.node(index) for index in range(3)], policy=policy(seed % len(CONFIGS)))
        self.seen = Counter()
        self.evicted = Counter()
        self.below_min_since = {}

    def chance(self, probability):
        return self.rng.random() < probability * self.spice

    def some(self, things):
        things = sorted(things, key=lambda thing: thing.key)
        return [self.pick(things)] if things else []

    def run(self, changes):
        weights = {
            self.submit_pods: 7, self.submit_gang: 5, self.end_pod: 5, self.victim_leaves: 7, self.refuse_eviction: 1,
            self.settle_binds: 4, self.edit_queue: 2, self.change_node: 1.5, self.foreign_pod: 0.7, self.restart: 0.4,
            self.edit_budget: 0.6 * self.spice,
        }  # fmt: skip
        for change in self.rng.choices(list(weights), list(weights.values()), k=changes):
            self.scene.now += self.pick([0, 0, 1, 10, 40, 200])
            change()
            self.plan(steps=self.pick([0, 1, 200, 200, 200]))
        self.check_that_it_settles()

    def crowd(self, arrivals):
        for _ in range(arrivals):
            self.scene.now += 1
            self.pick([self.submit_pods, self.submit_gang])()
            self.plan(steps=200)
            self.settle_binds(most=1000, failing=0)
        self.check_that_it_settles()

    def plan(self, steps):
        """Say whether it came to rest."""
        scene = self.scene
        for _ in range(steps):
            self.follow_gangs()
            state, decision = scene.state, scene.planner.decide(scene.state, scene.now)
            if self.checking:
                invariants.check_cache_is_disposable(state, scene.now, scene.policy, decision)
                self.check(state, decision)
            if decision is None:
                return True
            self.carry_out(decision)
        self.follow_gangs()
        assert steps < 200, "it decides for ever"
        return False

    def check(self, state, decision):
        now = self.scene.now
        match decision:
            case None:
                self.check_rest()
            case Bind():
                sharing.check_within_limits(state, decision)
                sharing.check_held_room_is_kept(state, decision, now)
            case Evict(hold=None):
                sharing.check_gangs_stay_whole(state, decision)
            case Evict():
                sharing.check_gangs_stay_whole(state, decision)
                sharing.check_victims_are_fair_game(state, decision, now)
                sharing.check_plan_places(state, decision)
                self.seen["minimal"] += sharing.check_none_could_be_spared(state, decision)

    def carry_out(self, decision):
        scene = self.scene
        scene.record(decision)
        match decision:
            case Evict():
                self.seen[decision.ground.value] += 1
                self.evicted.update(victim.pod for victim in decision.victims if decision.hold)
            case Held():
                self.seen[decision.hold.purpose.value] += 1
            case Wait():
                self.seen[decision.reason] += 1
                nominations = scene.state.nominations(decision)
                for pod in map(scene.pod, decision.pods):
                    if pod.nominated != nominations.get(pod.key, ""):
                        scene.change(pod, nominated=nominations.get(pod.key, ""))
            case _:
                self.seen[type(decision).__name__] += 1

    def check_rest(self):
        scene = self.scene
        for pod in scene.planner.waiting(scene.state, scene.now):
            if wait := scene.planner.review(scene.state, scene.now, pod):
                scene.record(wait)
        sharing.check_nothing_entitled_waits(scene.state)
        sharing.check_guarantees_are_returned(scene.state, scene.now)
        sharing.check_only_nodes_are_asked_for(scene.state)
        sharing.check_no_gang_lingers(scene.state, scene.now, self.below_min_since)
        invariants.check_indexes(scene.state, scene.policy)

    def follow_gangs(self):
        groups = sharing.Facts(self.scene.state).groups if self.checking else {}
        short = [key for key, group in groups.items() if group.running and group.missing]
        self.below_min_since = {key: self.below_min_since.get(key, self.scene.now) for key in short}

    def check_that_it_settles(self):
        """With no more input, victims go, and come back if they have an owner, until nothing is decided any more."""
        scene = self.scene
        self.evicted.clear()
        for _ in range(100):
            self.plan(steps=200)
            self.settle_binds(most=1000, failing=0)
            if leaving := [member.pod for member in scene.state.members.values() if member.pod.terminating]:
                scene.now += 30
                for pod in sorted(leaving, key=lambda pod: pod.key):
                    self.remove(pod)
            elif scene.planner.decide(scene.state, scene.now) is None:
                if scene.planner.settled:
                    assert max(self.evicted.values(), default=0) <= 4, f"evicted again and again: {self.evicted}"
                    return
                scene.now = scene.planner.next_timer
        raise AssertionError(f"it never settles: {self.evicted}")

    def node(self, index):
        node = NodeBuilder(f"n{index}").allocatable(
            cpu=self.pick([4, 8, 8]), memory=self.pick([4, 8]), gpus=self.pick([2, 4, 4])
        )
        return node.label("model", self.pick("xy")).label("rack", self.pick("rs"))

    def queue(self, name):
        pick, queue = self.pick, QueueBuilder(name).spec(weight=self.pick([1, 1, 2, 3]))
        if name in "ab":
            queue = queue.spec(parent="top")
        if self.rng.random() < 0.5:
            queue = queue.guarantee(pick([{"gpus": 2}, {"gpus": 4}, {"cpu": 4}, {"gpus": 3, "cpu": 6}]))
        options = [
            (0.3, lambda: queue.limit(pick([{"gpus": 4}, {"gpus": 6}, {"cpu": 8}]))),
            (0.15, lambda: queue.limit(pool=pick("xy"), gpus=pick([0, 2, 3]))),
            (0.15, lambda: queue.guarantee(pool=pick("xy"), gpus=2)),
            (0.1, lambda: queue.spec(priority=1)),
            (0.3, lambda: queue.spec(order=pick(["StrictFIFO", "Fair"]))),
            (0.1, lambda: queue.spec(maxRunning=2)),
            (0.06, lambda: queue.spec(state=pick(["Closed", "Draining"]))),
            (0.1 * (name != "top"), lambda: queue.spec(minRuntime=50)),
            (0.1, lambda: queue.spec(preemption=pick(["Never", "WithinQueue", "AcrossQueues"]))),
            (0.02, lambda: queue.spec(parent=pick(["a", "nobody"]))),
        ]
        for probability, option in options:
            queue = option() if self.chance(probability) else queue
        return queue

    def pod(self):
        pick = self.pick
        pod = (
            PodBuilder(f"p{self.scene.state.seq}")
            .queue(pick([*LEAVES, "a", "c", "default"]))
            .priority(pick([0, 0, 1, 2]))
        )
        pod = pod.requests(cpu=pick([1, 1, 2, 4]), memory=pick([0, 0, 1, 3]), gpus=pick([0, 1, 1, 1, 2, 4]))
        if self.rng.random() < 0.7:
            pod = pod.owner(OwnerBuilder("Job", f"job{self.scene.state.seq}", "batch/v1").uid(""))
        options = [
            (0.5, lambda: pod.time_limit(pick([50, 150, 400, 1000]))),
            (0.15, lambda: pod.node_selector("model", pick("xy"))),
            (0.05, lambda: pod.non_preemptible()),
            (0.05, lambda: pod.merge({"spec": {"preemptionPolicy": "Never"}})),
            (0.2, lambda: pod.label("guarded", "yes")),
            (0.08, lambda: pod.host_port(80)),
            (
                0.06,
                lambda: pod.label("shy", "yes").anti_affinity({"shy": "yes"}, pick(["rack", "kubernetes.io/hostname"])),
            ),
        ]
        for probability, option in options:
            pod = option() if self.chance(probability) else pod
        return pod

    def submit_pods(self):
        self.scene.add(self.pod().replicas(self.pick([1, 1, 2, 4])))

    def submit_gang(self):
        size = self.pick([1, 2, 2, 3])
        member = self.pod().gang(f"g{self.scene.state.seq}", size)
        if self.chance(0.3):
            member = member.topology(**{self.pick(["required", "preferred"]): "rack"})
        first, *rest = member.replicas(size + self.pick([0, 0, 0, 1, 2]))
        self.scene.add(first.requests(cpu=1, gpus=0) if self.chance(0.3) else first, rest)

    def foreign_pod(self):
        self.scene.add(self.pod().scheduler("other").on(f"n{self.rng.randrange(4)}"))

    def end_pod(self):
        for pod in self.some(pod for pod in self.scene.state.pods.values() if not pod.succeeded):
            fate = self.pick(["deleted", "succeeded", "succeeded", "failed"])
            if fate == "deleted" or not pod.node:
                self.scene.delete(pod)
            else:
                self.scene.change(pod, finished=True, succeeded=fate == "succeeded")

    def victim_leaves(self):
        state = self.scene.state
        for _ in range(self.pick([1, 3])):
            for pod in self.some(member.pod for member in self.scene.state.members.values() if member.pod.terminating):
                if pod.key in state.evicting and self.rng.random() < 0.5:
                    self.scene.change(self.scene.pod(pod.key), terminating=True, leaves=self.scene.now + 30)
                else:
                    self.remove(pod)

    def remove(self, pod):
        scene = self.scene
        timed_out = scene.state.starts.get(pod.key, scene.now) + sharing.time_limit_of(pod) <= scene.now
        scene.delete(pod)
        if pod.owners and not (timed_out or pod.finished) and pod.scheduler == "moorage":
            fresh = {
                "uid": f"u{scene.state.seq}",
                "node": "",
                "terminating": False,
                "leaves": 0.0,
                "nominated": "",
                "created": scene.now,
            }
            scene.record(Observed(replace(pod, **fresh)))

    def refuse_eviction(self):
        pods = [self.scene.pod(key) for key in sorted(self.scene.state.evicting)]
        if victims := tuple(Binding(pod.key, pod.uid, pod.node) for pod in pods):
            self.scene.record(EvictFailed(victims, (victims[0].pod,), "no"))

    def settle_binds(self, most=4, failing=0.1):
        for key, node in sorted(self.scene.state.assumed.items())[:most]:
            if self.rng.random() < failing:
                self.scene.record(BindFailed(Binding(key, self.scene.pod(key).uid, node), "no"))
            else:
                self.scene.change(self.scene.pod(key), node=node, nominated="")

    def edit_queue(self):
        if self.rng.random() < 0.85:
            self.scene.add(self.queue(self.pick(["top", *LEAVES])))
        else:
            for queue in self.some(self.scene.state.objects("Queue.moorage.dev").values()):
                self.scene.delete(queue)

    def change_node(self):
        if self.rng.random() < 0.6:
            self.scene.add(self.node(self.rng.randrange(4)))
            return
        for node in self.some(self.scene.state.nodes.values()):
            self.scene.delete(node)
            self.plan(steps=self.pick([0, 200]))
            for pod in sorted(
                self.scene.state.loads[node.name].pods if node.name in self.scene.state.loads else (),
                key=lambda pod: pod.key,
            ):
                self.remove(pod)

    def edit_budget(self):
        self.scene.add(
            {
                "apiVersion": "policy/v1",
                "kind": "PodDisruptionBudget",
                "metadata": {"name": "guard"},
                "spec": {"selector": {"matchLabels": {"guarded": "yes"}}},
                "status": {"disruptionsAllowed": self.pick([0, 1, 2])},
            }
        )

    def restart(self):
        self.scene.record(Started(self.scene.policy.record, slices=plain_slices(self.scene.state)))
        self.below_min_since = {}
