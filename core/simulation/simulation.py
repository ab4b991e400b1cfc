"""A discrete-event simulation of a cluster, around the controller's own fold and planner.

It stands in for everything else: the API server, kubelets, operators, volume and claim controllers and the clock.
"""

import dataclasses
import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.events import (
    Bind,
    BindFailed,
    Decision,
    Deleted,
    Event,
    Evict,
    Held,
    Observed,
    Overdue,
    Started,
    Wait,
)
from moorage.core.fold.devices.needs import pod_with_needs
from moorage.core.fold.events import advance
from moorage.core.framework.fit_errors import FitErrors
from moorage.core.framework.view import View
from moorage.core.model.admission import Ground
from moorage.core.model.dra import CLAIM_TEMPLATE
from moorage.core.model.objects import POD
from moorage.core.model.pod import KUBE_SCHEDULER, Allotment, Cause, Pod, persisted_part
from moorage.core.model.workload import Member
from moorage.core.planning.planner import Planner
from moorage.core.policy import Policy
from moorage.core.ports import RecordListener
from moorage.core.simulation.api_server import Arrival
from moorage.core.simulation.budgets import Budget
from moorage.core.simulation.claims import ClaimController, without_generated_claims
from moorage.core.simulation.jobs import JobControllers
from moorage.core.simulation.kubelet import Kubelets
from moorage.core.simulation.storage import Storage, with_own_claims
from moorage.core.state.cluster import ClusterState
from moorage.core.state.site import ClusterSite

# Times are rounded, so that a pod that ends at 0.1 + 0.2 frees capacity for one that comes at 0.3.
_DIGITS = 6
# A claim for extended resources takes the most: it is created, allocated, and named in its pod's status.
_MOST_ROUNDS_OF_WRITES = 3


class Eviction(NamedTuple):
    """An eviction, with the name of the workload that it was decided for, and when each victim had started, by key."""

    time: float
    evict: Evict
    workload: str
    starts: Mapping[str, float]


class Simulation:
    """A cluster on a virtual clock. `run` takes it to its end, and `running` one moment at a time.

    Results, besides `state`:
    - `runs`: when and where each pod ran.
    - `evictions`: in the order of time.
    - `promises`: by pod, the first start that its reservation expected.
    - `absent`: by pod, why one that is not there at the end never had a node.

    A subclass may override these methods, and no others:
    - `create` and `update`: a pod is created, or changes.
    - `arrival_of`: how long a pod runs, how long it takes to terminate, and what replaces it.
    - `carry_out`, and within it `evict_victims`: the planner has made a decision.
    - `complete_bind`, `finish_pod` and `remove_pod`: a pod gets its node, ends by itself, or disappears.
    - `record` and `running`: any event is folded, or time passes.
    """

    def __init__(
        self,
        arrivals: Iterable[Arrival],
        policy: Policy,
        *,
        state: ClusterState | None = None,
        planner: Planner | None = None,
        now: float = 0.0,
    ) -> None:
        self.policy = policy
        self.state = state or ClusterState()
        self.now = now
        self.listener: RecordListener | None = None
        self._kubelets = Kubelets(policy.devices)
        self.runs = self._kubelets.runs
        self.evictions: list[Eviction] = []
        self.promises: dict[str, float] = {}
        self.absent: dict[str, Cause] = {}
        self._deleted: dict[str, Member] = {}
        self.jobs = JobControllers(self, policy)
        self._storage = Storage(self.record)
        self._claims = ClaimController(self)
        self._planner = planner or Planner(policy)
        self.pod_arrivals: dict[str, Arrival] = {}
        self._unsent_binds: dict[str, str] = {}
        self._budgets: dict[str, Budget] = {}
        self._serial = count()
        self._timeline: list[tuple[float, int, Callable[[], None]]] = []
        self._manifest_pods: set[str] = set()
        self._removals_by_down_node: dict[str, list[Callable[[], None]]] = {}
        self.expect(arrivals)

    def expect(self, arrivals: Iterable[Arrival]) -> None:
        """Schedule the creation of these objects."""
        for arrival in arrivals:
            if isinstance(arrival.object, Pod):
                self._manifest_pods.add(arrival.object.key)
            self.schedule(arrival.time, partial(self._arrive, arrival))

    def instants(self, until: float = math.inf) -> Iterator[float]:
        """Run from the start to the end or until this time, yielding each moment once nothing more happens in it."""
        self.record(Started(self.policy.record))
        yield from self.running(until)
        self.review()
        for member, cause in self.jobs.uncreated():
            if member.pod.key not in self.runs:
                self._deleted[member.pod.key], self.absent[member.pod.key] = member, cause

    def running(self, until: float = math.inf) -> Iterator[float]:
        """Go on from the present, as `instants` does, through the last moment that is no later than `until`."""
        while not self.is_over:
            event, timer = self._timeline[0][0] if self._timeline else math.inf, self._planner.next_timer
            # A pod that ends as its time limit does has finished in time.
            if (moment := event if timer is None or event <= round(timer, _DIGITS) else timer) > until:
                return
            self.now = max(self.now, moment)
            self.settle()
            yield self.now

    def settle(self) -> None:
        """Do all that is due now: scheduled actions, then the operators' work and the planner's."""
        self.arrive()
        self._plan()

    def arrive(self) -> None:
        """Run the scheduled actions that are due now, but neither the planner nor the operators."""
        while self._timeline and self._timeline[0][0] <= round(self.now, _DIGITS):
            _, _, action = heapq.heappop(self._timeline)
            action()

    def review(self) -> None:
        """Refresh the reasons of the pods that wait."""
        for pod in self._planner.waiting(self.state, self.now):
            if wait := self._planner.review(self.state, self.now, pod):
                self.record(wait)

    def run(self, until: float = math.inf) -> "Simulation":
        for _ in self.instants(until):
            pass
        return self

    @property
    def is_over(self) -> bool:
        """Whether nothing more can happen."""
        return not self._timeline and self._planner.settled

    def member(self, key: str) -> Member:
        """Return the latest pod of this name, even if it has gone."""
        return self.state.members.get(key) or self._deleted[key]

    def members(self) -> list[Member]:
        members = map(self.member, {*self.state.pods, *self._deleted})
        return sorted(members, key=lambda member: (member.pod.namespace, member.pod.name))

    def view(self) -> View:
        return self._planner.view(self.state)

    def fit_errors(self, pod: str) -> FitErrors | None:
        return self._planner.fit_errors(self.state, self.now, pod)

    def record(self, event: Event) -> None:
        """Fold an event into the state, and tell the listener."""
        before = self.state
        self.state, record = advance(before, event, self.now, self.policy)
        if self.listener:
            self.listener.saw(record, before, self.state)

    def ours(self, pod: Pod) -> Pod:
        """Give a pod of kube-scheduler to Moorage, since no kube-scheduler runs here to bind what was admitted."""
        return replace(pod, scheduler=self.policy.record.scheduler_names[0]) if pod.scheduler == KUBE_SCHEDULER else pod

    def is_taken(self, pod: str) -> bool:
        """Say whether a pod has this key, or one from the manifests will."""
        return pod in self._manifest_pods or pod in self.state.pods

    def create(self, arrival: Arrival) -> None:
        """Create a pod now, perhaps in the place of an earlier one of its name."""
        pod = arrival.object
        assert isinstance(pod, Pod)
        pod = without_generated_claims(with_own_claims(pod, arrival))
        self.pod_arrivals[pod.key] = arrival
        self.runs.pop(pod.key, None)
        self.absent.pop(pod.key, None)
        pod = replace(pod, uid=f"{pod.uid}/{next(self._serial)}", created=self.now)
        self.update(pod := self._claims.with_claims(pod))
        self._storage.create_claims(pod, arrival)

    def update(self, pod: Pod) -> None:
        """Record a pod's new version, and let its operator, the budgets and the kubelets react."""
        self.record(Observed(pod))
        self.jobs.see(pod)
        for budget in self._budgets.values():
            budget.see(pod)
        if pod.node and pod.key not in self.runs:
            self._kubelets.start(self.state.members[pod.key].pod, self.state.nodes.get(pod.node), self.now)
            if not pod.finished and (runtime := self.arrival_of(pod).runtime) is not None:
                self.schedule(self.now + runtime, partial(self.finish_pod, pod.key, pod.uid))
        if pod.node and pod.finished:
            self._kubelets.stop(pod, self.now)
            self._claims.delete_claims(pod)

    def delete(self, pod: Pod, cause: Cause, grace: float | None = None) -> None:
        """Delete a pod: at once if it has no node, and otherwise after this grace period or its own."""
        returns = cause.reason != Ground.TIME_LIMIT
        if not pod.node:
            self.absent[pod.key] = cause
            self.remove_pod(pod.key, pod.uid, returns=returns)
            return
        leaves = self.now + (grace or self.arrival_of(pod).grace)
        self.update(replace(pod, terminating=True, leaves=leaves))
        self.runs[pod.key].evicted = cause
        self.schedule(leaves, partial(self.remove_pod, pod.key, pod.uid, returns=returns))

    def fail(self, pod: Pod, cause: Cause) -> None:
        """Fail a pod that has no node. Its job does not retry it, or that could go on for ever."""
        self.absent[pod.key] = cause
        self.update(replace(pod, finished=True))
        self.jobs.see(pod, for_good=True)

    def pods_of(self, kind: str, key: str) -> list[str]:
        """Name every pod that a job from the manifests has had. A pod has itself."""
        return [key] if kind == POD.id else self.jobs.pods_of(kind, key)

    def purge(self, kind: str, key: str) -> None:
        """Delete a pod, or a job with its pods, at once. Nothing is kept of them, so that memory stays bounded."""
        pods = self.pods_of(kind, key)
        self.jobs.forget(kind, key)
        for each, name in [*((POD.id, pod) for pod in pods), (kind, key)]:
            if found := self.state.objects(each).get(name):
                self.record(Deleted(each, name, found.uid))
        for pod in pods:
            self._kubelets.forget(pod)
            self._manifest_pods.discard(pod)
            for kept in (self.pod_arrivals, self._deleted, self.absent):
                kept.pop(pod, None)

    def _plan(self) -> None:
        """Run the operators and the planner until both are idle.

        Binds complete only once the planner is idle, so that it can still withdraw one, as in a real cluster.
        """
        self._operate()
        while True:
            for budget in self._budgets.values():
                for updated in budget.updates():
                    self.record(Observed(updated))
            if decision := self._planner.decide(self.state, self.now):
                self.carry_out(decision)
            elif self._unsent_binds:
                for key in list(self._unsent_binds):
                    self.complete_bind(key, self._unsent_binds.pop(key))
            elif not self._operate():
                return

    def complete_bind(self, key: str, node: str) -> None:
        """Bind the pod's volumes, allocate its claims, and put it on its node."""
        allotted = self._prepare(key)
        self.update(replace(self.state.pods[key], node=node, allotted=allotted, reported=None, nominated=""))

    def _prepare(self, key: str) -> Allotment:
        """Make the preparers' writes for a placed pod, and return the part of its allotment that outlasts the bind."""
        allotted = self.state.members[key].pod.allotted
        for _, preparer in self.policy.preparers if allotted else ():
            # A share needs nothing here, and a volume that an edit of the manifests has taken away stays unbound.
            with suppress(ValueError):
                for _ in range(_MOST_ROUNDS_OF_WRITES):
                    before, pod = self.state, self.state.members[key].pod
                    site = ClusterSite(before, self.policy.node_selector)
                    for write in preparer.prepare(pod, site).writes if preparer.when(pod) else ():
                        self._storage.write(write, before.nodes[pod.node])
                        self._claims.write(write, pod)
                    if self.state is before:
                        break
        return persisted_part(allotted)

    def _operate(self) -> bool:
        """Run the job and claim controllers until they are idle, and say whether they changed anything."""
        before = self.state
        while self.jobs.step() or self._claims.release():
            pass
        return self.state is not before

    def carry_out(self, decision: Decision) -> None:
        """Record a decision, and do what the controller's writes would."""
        self.record(decision)
        match decision:
            case Bind(bindings=bindings):
                self._unsent_binds |= {each.pod: each.node for each in bindings if each.pod in self.state.pods}
            case Wait(pods=pods):
                nominations = self.state.nominations(decision)
                for pod in filter(None, map(self.state.pods.get, pods)):
                    if pod.nominated != (nominated := nominations.get(pod.key, "")):
                        self.record(Observed(replace(pod, nominated=nominated)))
            case Evict():
                self.evict_victims(decision)
            case Overdue(pods=overdue):
                # Their operators replace them, as the Job controller does with a pod that is terminating.
                for each in overdue:
                    self.jobs.see(self.state.pods[each.pod], gone=True)
            case Held(hold=hold) if hold.start is not None:
                for place in hold.places:
                    self.promises.setdefault(place.pod, round(hold.start, _DIGITS))

    def evict_victims(self, evict: Evict) -> None:
        """Delete the victims of a recorded eviction, or withdraw their binds if those are unsent."""
        state, workload_pods = self.state, self.state.workloads.get(evict.workload)
        victims = [victim for victim in evict.victims if victim.pod in state.pods]
        if workload_pods:
            bound = tuple(victim for victim in victims if victim.pod not in self._unsent_binds)
            workload, time = workload_pods.workload(), round(self.now, _DIGITS)
            starts = {each.pod: self.runs[each.pod].started for each in bound if each.pod in self.runs}
            name = f"{workload.namespace}/{workload.name}"
            self.evictions.append(Eviction(time, replace(evict, victims=bound), name, starts))
        for job in sorted({state.members[victim.pod].job for victim in victims} - {""}):
            self.jobs.evicting(job, evict)
        for victim in victims:
            if self._unsent_binds.pop(victim.pod, None):
                self.record(BindFailed(victim, "its room was taken before the bind was sent"))
            else:
                self.delete(self.state.pods[victim.pod], evict.cause, evict.graces.get(victim.pod))

    def _arrive(self, arrival: Arrival) -> None:
        if isinstance(pod := arrival.object, Pod):
            # A pod that already runs needs a device, and its node may come after it in the manifests.
            if pod.node and (pod.claim_sources or (pod.share and not (pod.allotted or pod.share.problem))):
                self.schedule(self.now, partial(self.add_pod, pod, arrival, allot=True))
            else:
                self.add_pod(pod, arrival)
        elif arrival.stored:
            self._storage.arrive(arrival)
        elif arrival.job:
            self.jobs.arrive(arrival)
        elif arrival.budget:
            self._budgets[arrival.object.key] = arrival.budget
            for known in self.state.pods.values():
                arrival.budget.see(known)
        else:
            self.record(Observed(arrival.object))
            if arrival.object.kind == CLAIM_TEMPLATE.id:
                self._claims.template_arrived(arrival.object.key)
            for remove in self._removals_by_down_node.pop(arrival.object.key, ()):
                remove()

    def add_pod(self, pod: Pod, arrival: Arrival, *, allot: bool = False) -> None:
        """Add a pod as it is, with its own uid and age. `allot` first gives it devices on its node."""
        pod, self.pod_arrivals[pod.key] = self._claims.with_claims(pod), arrival
        if allot:
            with_needs = pod_with_needs(pod, self.state, self.policy)
            allotted = self._planner.allot(self.state, with_needs, pod.node)
            if with_needs.devices and pod.node in self.state.nodes and not pod.finished:
                self.record(Observed(replace(pod, allotted=allotted)))
                self._prepare(pod.key)
            pod = replace(
                self.state.pods.get(pod.key, pod) if with_needs.devices else pod, allotted=persisted_part(allotted)
            )
        self.update(pod)
        self._storage.create_claims(pod, arrival)
        self.jobs.offer(pod)

    def finish_pod(self, key: str, uid: str) -> None:
        """End a pod's run, if that very pod is still there."""
        if (pod := self.state.pods.get(key)) and pod.uid == uid:
            self.update(replace(pod, finished=True, succeeded=True))

    def arrival_of(self, pod: Pod) -> Arrival:
        """Return the arrival that a pod came from, which has its runtime and its grace period."""
        return self.pod_arrivals[pod.key]

    def remove_pod(self, key: str, uid: str, *, returns: bool) -> None:
        """Take a deleted pod out of the cluster. If it `returns` and has an owner, it is replaced."""
        pod = self.state.pods.get(key)
        # A pod that finished within its grace period stays, as finished pods do.
        if pod is None or pod.uid != uid or pod.finished:
            return
        if (node := self.state.nodes.get(pod.node)) and node.is_down:
            retry = partial(self.remove_pod, key, uid, returns=returns)
            self._removals_by_down_node.setdefault(node.name, []).append(retry)
            return
        if pod.node and key in self.runs:
            self._kubelets.stop(pod, self.now)
        first, member = self.arrival_of(pod), self.state.members[key]
        if pod.node and (job := self.state.jobs.get(member.job)) and not job.resolved.terms.requeue:
            returns = False
        self._deleted[key] = member
        self.record(Deleted(POD.id, key, pod.uid))
        self._storage.delete_claims(pod)
        self._claims.delete_claims(pod)
        self.jobs.see(pod, gone=True, for_good=not returns)
        if returns and pod.owners and not self.jobs.replaces(member):
            self.create(dataclasses.replace(first, object=replace(first.object, node="", allotted=(), nominated="")))

    def schedule(self, time: float, action: Callable[[], None]) -> None:
        """Have an action run at a virtual time."""
        heapq.heappush(self._timeline, (round(time, _DIGITS), next(self._serial), action))
