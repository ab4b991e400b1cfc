"""The invariants of queues, eviction and holds, checked from a state's facts alone and by brute force."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from moorage.core.api import Ground, Purpose, parse_amount, parse_seconds
from tests.support.reference import World

GRACE = 60


@dataclass
class Group:
    key: str
    members: list = field(default_factory=list)

    @property
    def size(self):
        return int(self.members[0].annotations.get("moorage.dev/gang-size", 1))

    @property
    def queue(self):
        return queue_of(self.members[0])

    @property
    def priority(self):
        return max(pod.priority for pod in self.members)

    @property
    def running(self):
        return [pod for pod in self.members if pod.node and not (pod.finished or pod.terminating)]

    @property
    def pending(self):
        return [pod for pod in self.members if not (pod.node or pod.finished or pod.terminating)]

    @property
    def started(self):
        return len(self.running) + sum(pod.succeeded for pod in self.members)

    @property
    def missing(self):
        return max(self.size - self.started, 0)


def queue_of(pod):
    return pod.labels.get("moorage.dev/queue", "default")


def time_limit_of(pod):
    return parse_seconds(pod.annotations.get("moorage.dev/time-limit", 10**9))


def workload_of(pod):
    gang = pod.labels.get("moorage.dev/gang")
    return f"{pod.namespace}/gang/{gang}" if gang else f"{pod.namespace}/pod/{pod.name}"


class Facts:
    def __init__(self, state):
        self.state = state
        self.pods = {
            key: replace(
                pod, node=pod.node or state.assumed.get(key, ""), terminating=pod.terminating or key in state.evicting
            )
            for key, pod in state.pods.items()
        }
        self.specs = {name: found.body.spec for name, found in state.objects("Queue.moorage.dev").items()}
        self.pools = {name: found.body.spec.node_labels for name, found in state.objects("Pool.moorage.dev").items()}
        self.world = World(
            dict(state.nodes.items()), [pod for pod in self.pods.values() if pod.node and not pod.finished], {}
        )

    @cached_property
    def groups(self):
        groups = {}
        for pod in sorted(self.pods.values(), key=lambda pod: pod.key):
            if pod.scheduler == "moorage":
                groups.setdefault(workload_of(pod), Group(workload_of(pod))).members.append(pod)
        return groups

    def path(self, queue):
        path = []
        while queue in self.specs and queue not in path:
            path.append(queue)
            queue = self.specs[queue].parent
        return path

    def quotas(self, queue, kind):
        spec = self.specs[queue]
        given = [("", getattr(spec, kind)), *((pool, getattr(quota, kind)) for pool, quota in spec.pools.items())]
        return {(pool, name): parse_amount(name, text) for pool, texts in given for name, text in texts.items()}

    def usage(self, pods, queue, pool, resource):
        def in_pool(pod):
            node = self.state.nodes.get(pod.node)
            return not pool or (node and pool in self.pools and self.pools[pool].items() <= node.labels.items())

        return sum(pod.requests.get(resource, 0) for pod in pods if self.counts_in(queue, pod) and in_pool(pod))

    def counts_in(self, queue, pod):
        """An overdue pod counts only on its node."""
        return pod.scheduler == "moorage" and queue in self.path(queue_of(pod)) and pod.key not in self.state.overdue

    def has_guarantee(self, queue):
        """A parent has its children's."""
        path = self.path(queue)
        return any(self.quotas(other, "guarantee") for other in self.specs if set(self.path(other)) & set(path))

    def is_guaranteed(self, pod, more=()):
        """Say whether its leaf's cluster-wide guarantee covers all that runs or is promised there, and these pods."""
        queue = queue_of(pod)
        if (
            queue not in self.specs
            or self.specs[queue].pools
            or any(spec.parent == queue for spec in self.specs.values())
        ):
            return False
        listed = {name: amount for (_, name), amount in self.quotas(queue, "guarantee").items() if name in pod.requests}
        limits = self.quotas(queue, "limit")
        holds = (hold for hold in self.state.holds.values() if hold.purpose is not Purpose.RESERVATION)
        promised = [self.pods[place.pod] for hold in holds for place in hold.places]
        pods = [*(each for each in self.world.placed if not each.terminating), *promised, *more]
        within = all(
            self.usage(pods, queue, "", name) <= min(most, limits.get(("", name), most))
            for name, most in listed.items()
        )
        return bool(listed) and within and all("/" not in name or name in listed for name in pod.requests)

    def broken_limit(self, world, pod):
        """Name a limit that this pod, the last to be placed, is beyond."""
        for queue in self.path(queue_of(pod)):
            for (pool, resource), limit in self.quotas(queue, "limit").items():
                if self.usage([pod], queue, pool, resource) and self.usage(world.placed, queue, pool, resource) > limit:
                    return f"{queue} {pool} {resource}"
        return None

    def keeps_topology(self, world, pod):
        label = pod.annotations.get("moorage.dev/topology-required")
        fellows = (each for each in world.placed if workload_of(each) == workload_of(pod) and not each.terminating)
        values = [world.nodes[each.node].labels.get(label) for each in fellows if each.node in world.nodes]
        return not label or (values[-1] is not None and values[-1] == next(filter(None, values)))

    def placing(self, world, pod, node):
        """Return the world with the pod on the node, or None if anything forbids that."""
        if node not in world.nodes or not world.admits(pod, node):
            return None
        after = world.with_pod(pod, node)
        return after if not self.broken_limit(after, after.placed[-1]) and self.keeps_topology(after, pod) else None

    def can_start(self, world, pods, count):
        if count <= 0:
            return True
        if len(pods) < count:
            return False
        first, *rest = pods
        worlds = filter(None, (self.placing(world, first, node) for node in world.nodes))
        return any(self.can_start(after, rest, count - 1) for after in worlds) or self.can_start(world, rest, count)

    def without(self, keys):
        return World(self.world.nodes, [pod for pod in self.world.placed if pod.key not in keys], {})

    def is_admitted(self, group):
        """Only by what the histories' queues can say against it."""
        if group.queue not in self.specs:
            return group.queue == "default"
        path, begun = self.path(group.queue), any(pod.node and not pod.finished for pod in group.members)
        if self.specs[path[-1]].parent or any(spec.parent == group.queue for spec in self.specs.values()):
            return False
        for queue in path:
            spec, limits = self.specs[queue], self.quotas(queue, "limit")
            running = {workload_of(pod) for pod in self.world.placed if self.counts_in(queue, pod)}
            if any(amount > limits.get(account, amount) for account, amount in self.quotas(queue, "guarantee").items()):
                return False
            if spec.state == "Closed" or (
                not begun and (spec.state == "Draining" or len(running) >= (spec.max_running or 999))
            ):
                return False
        return True


def check_within_limits(state, bind):
    """No overselling: of a node, a limit, a cap or a required domain."""
    facts = Facts(state)
    world, group = facts.world, facts.groups[bind.workload]
    assert facts.is_admitted(group) or bind.workload in {hold.workload for hold in state.holds.values()}, "not admitted"
    assert len(bind.bindings) >= group.missing, f"{bind.workload} is left below its minimum"
    for binding in bind.bindings:
        pod = facts.pods[binding.pod]
        assert world.admits(pod, binding.node), f"{binding.node} is oversold"
        world = world.with_pod(pod, binding.node)
        assert not (limit := facts.broken_limit(world, world.placed[-1])), f"the limit {limit} is oversold"
        assert facts.keeps_topology(world, pod), f"{pod.key} leaves its domain"


def check_gangs_stay_whole(state, evict):
    """Whole gangs: each goes whole or keeps its minimum."""
    facts = Facts(state)
    for key, count in Counter(workload_of(facts.pods[victim.pod]) for victim in evict.victims).items():
        group = facts.groups[key]
        assert count == len(group.running) or group.started - count >= group.size, f"{key} is cut below its minimum"


def check_no_gang_lingers(state, now, below_min_since):
    """Whole gangs: at rest, none has been below its minimum for longer than the grace time, unless it has an excuse."""
    for key, since in below_min_since.items():
        group = Facts(state).groups[key]
        finishing = state.below_min_since.get(key, 0) is None
        excused = (
            finishing
            or key in state.holds
            or any(state.eviction_backoff.get(pod.key, 0) > now for pod in group.running)
        )
        assert now < since + GRACE or excused, f"{key} lingers below its minimum"


def check_victims_are_fair_game(state, evict, now):
    facts = Facts(state)
    asker = facts.groups[evict.workload]
    assert not any(facts.pods[place.pod].never_preempts for place in evict.hold.places)
    for pod in (facts.pods[victim.pod] for victim in evict.victims):
        assert pod.scheduler == "moorage", f"{pod.key} is not ours"
        assert pod.annotations.get("moorage.dev/preemptible") != "false", f"{pod.key} is not preemptible"
        runtimes = (facts.specs[queue].min_runtime for queue in facts.path(queue_of(pod))[:1])
        assert now >= state.starts[pod.key] + parse_seconds(next(runtimes, 0) or 0), f"{pod.key} is too young"
        if evict.ground is Ground.PREEMPTED and queue_of(pod) == asker.queue:
            assert facts.groups[workload_of(pod)].priority < asker.priority, f"{pod.key} is not of lower priority"
        elif evict.ground is Ground.PREEMPTED and not facts.has_guarantee(asker.queue):
            assert not facts.is_guaranteed(pod), f"{pod.key} is within its guarantee"
    for budget in state.objects("PodDisruptionBudget.policy").values():
        selector = budget.body.spec.selector.selector()
        count = sum(selector.matches(facts.pods[victim.pod].labels) for victim in evict.victims)
        for_a_guarantee = evict.past_budgets and facts.has_guarantee(asker.queue)
        assert for_a_guarantee or count <= budget.body.status.disruptions_allowed, f"{budget.key} is overspent"


def check_plan_places(state, evict):
    """No needless deaths: with those that it awaits gone, the hold's pods fit where it says."""
    facts, hold = Facts(state), evict.hold
    assert set(evict.victims) <= set(hold.awaits)
    assert len(hold.places) >= facts.groups[evict.workload].missing
    world = facts.without({each.pod for each in hold.awaits})
    for place in hold.places:
        world = facts.placing(world, facts.pods[place.pod], place.node)
        assert world, f"the plan does not place {place.pod}"


def check_none_could_be_spared(state, evict):
    """No needless deaths. Other holds change what fits, and have a check of their own."""
    facts, going = Facts(state), {each.pod for each in evict.hold.awaits}
    if set(state.holds) - {evict.hold.key}:
        return False
    asker, by_group = facts.groups[evict.workload], defaultdict(set)
    pods = asker.pending if asker.missing else [facts.pods[evict.hold.places[0].pod]]
    for victim in evict.victims:
        by_group[workload_of(facts.pods[victim.pod])].add(victim.pod)
    reclaims = any(facts.groups[key].queue != asker.queue for key in by_group)
    for key, victims in by_group.items():
        group = facts.groups[key]
        # A queue's own victims may be what entitles it to the others.
        if not (reclaims and group.queue == asker.queue):
            singly = group.started - len(victims) + 1 >= group.size
            for spared in [{victim} for victim in victims] if singly else [victims]:
                assert not facts.can_start(facts.without(going - spared), pods, asker.missing or 1), (
                    f"{spared} could be spared"
                )
    return True


def check_held_room_is_kept(state, bind, now):
    """No needless deaths, and no starving: only a higher priority or a better claim takes held room."""
    facts = Facts(state)
    taker, pods = facts.groups[bind.workload], [(facts.pods[each.pod], each.node) for each in bind.bindings]
    own = [hold.seq for hold in state.holds.values() if hold.key in (bind.workload, bind.bindings[0].pod)]
    for hold in state.holds.values():
        holder = facts.groups[hold.workload]
        backfills = hold.start is not None and all(now + time_limit_of(pod) <= hold.start for pod, _ in pods)
        yields = own and (hold.purpose is Purpose.RESERVATION or hold.seq == own[0])
        at_home = taker.queue == holder.queue
        # Only a guarantee is sure to have as good a claim as any from a queue that has none.
        outranks = (
            taker.priority > holder.priority
            if at_home
            else facts.has_guarantee(taker.queue) or not _is_plainly_guaranteed(facts, hold)
        )
        if not hold.nodes or backfills or yields or outranks:
            continue
        start = -1 if hold.start is None else hold.start
        ending = {
            pod.key
            for pod in facts.world.placed
            if pod.terminating or state.starts.get(pod.key, 10**9) + time_limit_of(pod) <= start
        }
        before = after = facts.without(
            ending
            | {each.pod for each in hold.awaits if facts.pods.get(each.pod) and facts.pods[each.pod].uid == each.uid}
        )
        for pod, node in pods:
            after = after.with_pod(pod, node)
        assert _holds_out(facts, after, hold) or not _holds_out(facts, before, hold), (
            f"{bind.workload} takes {hold.key}'s room"
        )


def _is_plainly_guaranteed(facts, hold):
    pods = [facts.pods[place.pod] for place in hold.places]
    more = pods if hold.purpose is Purpose.RESERVATION else ()
    return all(facts.is_guaranteed(pod, more) for pod in pods)


def _holds_out(facts, world, hold):
    for place in hold.places:
        if place.node not in world.nodes or not world.admits(facts.pods[place.pod], place.node):
            return False
        world = world.with_pod(facts.pods[place.pod], place.node)
    return True


def check_nothing_entitled_waits(state):
    """No idling: what fits and is admitted waits only for a hold or a strict order, and says whose."""
    facts = Facts(state)
    holders = {hold.workload for hold in state.holds.values()}
    for key, group in facts.groups.items():
        for pods in [group.pending] if group.missing else [[pod] for pod in group.pending]:
            assert all(pod.key in state.causes for pod in pods), f"{key} has not been told why it waits"
            if not (pods and facts.is_admitted(group) and facts.can_start(facts.world, pods, group.missing or 1)):
                continue
            cause = state.causes[pods[0].key]
            if cause.reason in ("WaitingInLine", "OverGuarantee"):
                continue
            named = any(
                f"{name.split('/')[1]} {name.split('/')[0]}/{name.split('/')[2]}" in cause.message for name in holders
            )
            by_hold = named or (
                holders and cause.reason in ("TooManyRunning", "OverLimit", "PoolAtMaximum", "Requeued")
            )
            assert by_hold, f"{key} waits though it fits: {cause}"


def check_guarantees_are_returned(state, now):
    """No idling: a lone pod within a top-level guarantee gets the room of plain pods of queues that have none."""
    facts = Facts(state)
    if state.holds or state.preemption_backoff or any(pod.terminating for pod in facts.world.placed):
        return
    plain = {
        pod.key
        for group in facts.groups.values()
        for pod in group.running
        if len(group.members) == group.size == 1
        and not (
            facts.has_guarantee(group.queue)
            or pod.labels.get("guarded")
            or state.eviction_backoff.get(pod.key, 0) > now
        )
        and "moorage.dev/preemptible" not in pod.annotations
        and not any(facts.specs[queue].min_runtime for queue in facts.path(group.queue))
    }
    for key, group in facts.groups.items():
        pod, spec = group.members[0], facts.specs.get(group.queue)
        alone = len(group.members) == len(group.pending) == group.size == 1 and not (pod.never_preempts or pod.affinity)
        if alone and spec and not (spec.parent or spec.preemption) and facts.is_guaranteed(pod, [pod]):
            waits_for_nodes = state.causes[pod.key].reason == "Unschedulable"
            assert not (waits_for_nodes and facts.can_start(facts.without(plain), [pod], 1)), (
                f"{key} is not given its guarantee"
            )


def check_only_nodes_are_asked_for(state):
    """An autoscaler is asked for nothing that a limit would keep from running."""
    facts = Facts(state)
    for key, group in facts.groups.items():
        asking = [pod for pod in group.pending if state.causes[pod.key].reason == "Unschedulable"]
        for queue in facts.path(group.queue) if asking else ():
            for (pool, resource), limit in facts.quotas(queue, "limit").items():
                least = sum(sorted(pod.requests.get(resource, 0) for pod in asking)[: group.missing or 1])
                used = facts.usage(facts.world.placed, queue, "", resource)
                assert pool or not least or used + least <= limit, f"{key} asks for nodes beyond its limit"
