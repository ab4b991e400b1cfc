"""Random days of jobs on Kueue's queues, with every decision checked from the facts alone."""

import random
from collections import Counter

from msgspec.structs import replace

from moorage.adapters.simulator.arrivals import to_arrivals
from moorage.adapters.testing import NodeBuilder, PodBuilder, RayJobBuilder, TFJobBuilder
from moorage.adapters.testing.builders import merged
from moorage.adapters.testing.scenario import manifests, policy_with
from moorage.core.api import Admit, Bind, Evict, Lookup, Observed, Phase, Started
from moorage.core.events import Decision
from moorage.core.fold.jobs.building import job_info, wait_cause
from moorage.core.planning.planner import Planner
from moorage.core.simulation.manifest import manifests_of
from moorage.core.simulation.simulation import Simulation
from moorage.integrations.kueue.objects import CLUSTER_QUEUE, WORKLOAD
from moorage.integrations.kueue.settings import Settings
from moorage.integrations.kueue.workloads import workload_of
from tests.support.invariants import check_cache_is_disposable, check_indexes
from tests.support.kueue import K, cluster_queue, flavor, group, job, kueue_settings, local_queue, priorities
from tests.support.scene import decoded

FLAVORS = ("x", "y")
LAST_ARRIVAL = 300


class Quotas:
    """One cohort, by the sums that Kueue documents."""

    def __init__(self, queues):
        self.queues = queues

    @classmethod
    def drawn(cls, dice):
        return cls({f"kueue/q{index}": {name: cls._quota(dice) for name in FLAVORS} for index in range(3)})

    @staticmethod
    def _quota(dice):
        nominal = dice.randint(0, 6)
        limits = {"borrowingLimit": dice.randint(0, 6), "lendingLimit": dice.randint(0, nominal)}
        return nominal, {key: amount for key, amount in limits.items() if dice.random() < 0.3}

    def available(self, queue, name, used):
        def kept(quota):
            return quota[0] - quota[1].get("lendingLimit", quota[0])

        every = {each: quotas[name] for each, quotas in self.queues.items()}
        shared = sum(quota[0] - kept(quota) - max(used[each, name] - kept(quota), 0) for each, quota in every.items())
        own, use = every[queue], used[queue, name]
        ceiling = own[0] - kept(own) - max(use - kept(own), 0) + own[1].get("borrowingLimit", 999)
        return max(kept(own) - use, 0) + min(shared, ceiling)


def usage(state):
    """An admitted job uses what it was granted and still needs, and a stopped one what its pods hold."""
    used = Counter()
    for job_state in state.jobs.values():
        holding = [
            state.pods[key] for key in job_state.pods.by_key if state.pods[key].node and not state.pods[key].finished
        ]
        for role in (
            job_state.resolved.job.roles if job_state.admission_status and job_state.phase is not Phase.FINISHED else ()
        ):
            if grant := job_state.admission_status.grant(role.name):
                pods = sum(job_state.pods.by_key[pod.key].role == role.name for pod in holding)
                pods = max(pods, min(role.left, grant.count)) if job_state.phase is Phase.ADMITTED else pods
                used[job_state.admission_status.queue, grant.flavors["cpu"][-1]] += (
                    pods * role.template.requests["cpu"] // 1000
                )
    return used


def check_quota(quotas, state, decision):
    job_state, used, wanted = state.jobs[decision.workload], usage(state), Counter()
    for role, grant in zip(job_state.resolved.job.roles, decision.grants, strict=True):
        wanted[grant.flavors["cpu"][-1]] += min(role.left, grant.count) * role.template.requests["cpu"] // 1000
    for name, amount in wanted.items():
        assert amount <= max(quotas.available(job_state.resolved.terms.queue, name, used), 0), f"{name} is oversold"


def check_nodes(state):
    for name, node in state.nodes.items():
        pods = (
            pod for key, pod in state.pods.items() if name in (pod.node, state.assumed.get(key)) and not pod.finished
        )
        assert sum(pod.requests["cpu"] for pod in pods) <= node.allocatable["cpu"], f"{name} is oversold"


def check_only_the_admitted_run(state, bind):
    for binding in bind.bindings:
        job_state = state.jobs.get(state.members[binding.pod].job)
        if job_state and job_state.resolved.terms.queue:
            assert job_state.phase is Phase.ADMITTED
            grant = job_state.admission_status.grant(job_state.pods.by_key[binding.pod].role)
            assert state.nodes[binding.node].labels["type"] == grant.flavors["cpu"][-1], "it is outside its flavor"


def check_nothing_waits_that_fits(quotas, state):
    # A stopped queue lends nothing.
    used, stopped = (
        usage(state),
        any("stopPolicy" in each.body.spec for each in state.objects(CLUSTER_QUEUE.id).values()),
    )
    for key, job_state in () if state.holds or stopped else state.jobs.items():
        if job_state.phase is not Phase.WAITING or len(job_state.resolved.job.roles) > 1 or not job_state.expected:
            continue
        cause = wait_cause(job_state, state)
        assert cause, f"{key} has not been told why it waits"
        (role,) = job_state.resolved.job.roles
        for name in FLAVORS if cause.reason in ("OverLimit", "Unschedulable") else ():
            size, pods = role.template.requests["cpu"], min(role.left, job_state.resolved.terms.least.get("main", 99))
            nodes = (node for node in state.nodes.values() if node.labels["type"] == name)
            free = (
                node.allocatable["cpu"] - getattr(state.loads.get(node.name), "requested", {}).get("cpu", 0)
                for node in nodes
            )
            fits = sum(each // size for each in free) >= pods
            assert not (fits and pods * size <= 1000 * quotas.available(job_state.resolved.terms.queue, name, used)), (
                f"{key} waits though it fits: {cause}"
            )


def _queues(dice, quotas):
    for name, own in quotas.queues.items():
        reclaim = dice.choice(["Never", "LowerPriority", "Any", "Any"])
        preemption = {
            "withinClusterQueue": dice.choice(["Never", "LowerPriority", "LowerOrNewerEqualPriority"]),
            "reclaimWithinCohort": reclaim,
            "borrowWithinCohort": {
                "policy": "Never" if reclaim == "Never" else dice.choice(["Never", "LowerPriority"])
            },
        }
        searches = {
            when: dice.choice(["MayStopSearch", "TryNextFlavor"]) for when in ("whenCanBorrow", "whenCanPreempt")
        }
        strategy = dice.choice(["StrictFIFO", "BestEffortFIFO", "BestEffortFIFO"])
        spec = {"preemption": preemption, "flavorFungibility": searches, "queueingStrategy": strategy}
        yield (made := cluster_queue(name[-2:], groups=[group(**own)], cohort="c", **spec)), local_queue(name[-2:])
        if dice.random() < 0.2:
            stopped = dice.randint(1, LAST_ARRIVAL)
            yield made.merge({"spec": {"stopPolicy": "HoldAndDrain"}}).arrives(stopped), made.arrives(stopped + 40)


def _job(dice, name):
    cpu, pods, queue = dice.randint(1, 3), dice.randint(1, 3), f"q{dice.randrange(3)}"
    plain = PodBuilder(name).requests(cpu=cpu)
    made = dice.choice(
        [
            job(name, cpu, queue, pods=pods),
            job(name, cpu, queue, pods=pods).completions(pods + 2),
            job(name, 1, queue, pods=pods + 3).annotation(f"{K}job-min-parallelism", "2"),
            job(name, cpu, queue).label(f"{K}max-exec-time-seconds", "50"),
            TFJobBuilder(name).replicas("Chief", 1).replicas("Worker", pods).requests(cpu=1).queue(queue),
            RayJobBuilder(name).workers("g", pods).requests(cpu=1).queue(queue),
            RayJobBuilder(name).workers("g", pods).requests(cpu=1).suspend(False).scheduler(),
            plain.label(f"{K}queue-name", queue),
            plain.priority(dice.choice([0, 5])),
        ]
    )
    made = made.label(f"{K}priority-class", f"p{dice.randint(1, 3)}").grace(dice.choice([0, 5, 30]))
    return made.arrives(dice.randint(0, LAST_ARRIVAL)).runs_for(dice.randint(20, 200))


class Day(Simulation):
    """It writes Workloads as the controller would, and now and then starts afresh from those."""

    def __init__(self, seed, *, thorough=True):
        dice = self._dice = random.Random(seed)
        self._thorough, self._quotas, self._written = thorough, Quotas.drawn(dice), {}
        self.seen = Counter()
        nodes = [
            NodeBuilder(f"n{at}").allocatable(cpu=dice.randint(3, 10)).label("type", "xy"[at % 2]) for at in range(4)
        ]
        objects = [nodes, priorities(1, 2, 3), [flavor(name, nodeLabels={"type": name}) for name in FLAVORS]]
        objects += [*_queues(dice, self._quotas), *(_job(dice, f"j{index}") for index in range(dice.randint(8, 20)))]
        policy = policy_with(kueue_settings(fairSharing={} if dice.random() < 0.3 else None))
        super().__init__(to_arrivals(manifests_of(manifests(objects), "day"), policy, print), policy)

    def live(self):
        for now in self.instants():
            assert now < 50_000, "it never settles"
            check_nothing_waits_that_fits(self._quotas, self.state)
            if self._thorough:
                check_indexes(self.state, self.policy)
                self._write_workloads()
                if self._dice.random() < 0.15:
                    self._restart()
        assert not self.state.holds
        assert not [pod.key for pod in self.state.pods.values() if pod.node and not pod.finished], "it never ends"
        return self

    def record(self, event):
        if isinstance(event, Decision):
            self.seen[event.ground.value if isinstance(event, Evict) else type(event).__name__] += 1
            assert self.seen.total() < 5000, "it never settles"
            if self._thorough and not getattr(event, "review", False):
                check_cache_is_disposable(self.state, self.now, self.policy, event)
        if isinstance(event, Admit):
            check_quota(self._quotas, self.state, event)
        super().record(event)
        if isinstance(event, Bind):
            check_nodes(self.state)
            check_only_the_admitted_run(
                self.state, replace(event, bindings=[b for b in event.bindings if b.pod in self.state.pods])
            )

    def _restart(self):
        def standing():
            return {key: (each.phase, each.overrides.grants) for key, each in self.state.jobs.items()}

        before = standing()
        self._planner = Planner(self.policy)
        self.record(Started(self.policy.record))
        assert standing() == before, "a restart changes who is admitted"
        self.seen["restarts"] += 1
        self._plan()
        self._write_workloads()

    def _write_workloads(self):
        for _ in range(6):
            before = self.state
            for key in sorted(key for key, each in self.state.jobs.items() if each.resolved.terms.queue):
                self._write(self.state.jobs[key])
            if self.state is before:
                return
            self._plan()
        raise AssertionError("Workloads are written for ever")

    def _write(self, job_state):
        due = workload_of(job_info(job_state, self.state), Lookup(self.state.objects), Settings())
        if due is None or (due.body is None and due.status is None):
            return
        templates = {role.name: {"spec": {}} for role in job_state.resolved.job.roles}
        body = due.body(templates) if callable(due.body) else due.body or {}
        stored = self._written.get(due.name, {"metadata": {"namespace": "default", "uid": due.name}})
        stored = merged(merged(stored, _without_lists(body)), body)
        self._written[due.name] = stored = stored if due.status is None else {**stored, "status": due.status}
        self.record(Observed(decoded(stored, WORKLOAD)))


def _without_lists(patch):
    """A merge patch replaces a list, where a builder appends to it."""
    nested = {key: _without_lists(value) for key, value in patch.items() if isinstance(value, dict)}
    return nested | {key: None for key, value in patch.items() if isinstance(value, list)}
