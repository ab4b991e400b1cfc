"""What owners do to their jobs, and what goes wrong in the cluster: at random, and just as an eviction is decided."""

import asyncio
from dataclasses import replace

from tests.support.full_cluster.clock import later, now
from tests.support.full_cluster.jobs import API_VERSIONS, is_suspended
from tests.support.full_cluster.objects import is_active, job_name_in, node_of, phase_of

_PLURALS = {kind: f"{kind.lower()}s" for kind in API_VERSIONS}
_POD_WRITES = ("pods", "pods/eviction", "pods/binding")
_MOST_DEAD_NODES = 2
# For an owner to delete the pods that it has orphaned.
_ORPHAN_SECONDS = 200


class Faults:
    def __init__(self, trial, until):
        self._trial, self._cluster, self._dice, self._until = trial, trial.cluster, trial.dice, until
        self._reached = trial.findings.reached
        self._restarting = None
        self._twin_names = iter(["j90", "j91", "j92"])
        # When the last fault that has begun will be over.
        self._ends = until

    async def run(self):
        """Return once they have all stopped."""
        weights = {
            self._cancel: 3,
            self._resize: 3,
            self._suspend: 2,
            self._crash_pod: 4,
            self._kill_node: 1,
            self._refuse_writes: 2,
            self._stall_operator: 1,
            self._freeze_watch: 1,
            self._restart: 1,
        }
        while now() < self._until:
            await asyncio.sleep(self._dice.expovariate(1 / 30))
            self._dice.choices(list(weights), list(weights.values()))[0]()
        self._until = now()
        await asyncio.sleep(max(self._ends - now(), 0) + 1)
        if self._restarting:
            await self._restarting

    def submit(self, job):
        if self._dice.random() < 0.1:
            # Its pods are then seen first.
            self._freeze_watch(job.kind)
        self._cluster.submit(job)

    def meet_eviction(self, evict):
        """Faults at random times would seldom meet one."""
        if now() >= self._until or not evict.victims:
            return
        victim = self._cluster.jobs[job_name_in(evict.victims[0].pod)]
        if self._dice.random() < 0.3:
            later(0, self._submit_twin, victim)
        if self._dice.random() < 0.3:
            return
        preemptor = self._cluster.jobs[job_name_in(evict.workload)]
        soon = self._dice.uniform(0, 0.08)
        delay, fault, *arguments = self._dice.choice(
            [
                (0, self._refuse_writes, _PLURALS[victim.kind]),
                (0, self._refuse_writes, _PLURALS[victim.kind]),
                (soon, self._refuse_writes, "pods"),
                (soon, self._refuse_writes, "pods/eviction"),
                (0, self._stall_operator, victim.kind),
                (0, self._stall_operator, victim.kind),
                (soon, self._cancel, preemptor),
                (soon, self._restart),
            ]
        )
        self._reached[f"{fault.__name__.strip('_').replace('_', ' ')} during an eviction"] += 1
        later(delay, fault, *arguments)

    def _submit_twin(self, job):
        """A younger job of the same queue and shape competes with the victim for its place."""
        if (name := next(self._twin_names, None)) is not None:
            fresh = {"cancelled": "", "outcome": "", "succeeded": set(), "backoff_until": 0.0, "resized": False}
            self._cluster.submit(replace(job, name=name, seconds=60, **fresh))

    def _lasting(self, *choices):
        seconds = self._dice.choice(choices)
        self._ends = max(self._ends, now() + seconds)
        return seconds

    def _some_job(self, wanted=lambda job: True):
        jobs = [job for job in self._cluster.jobs.values() if not job.is_over and wanted(job)]
        return self._dice.choice(jobs) if jobs else None

    def _runs(self, job):
        return any(is_active(pod) and node_of(pod) for pod in self._cluster.pods_of(job))

    def _cancel(self, job=None):
        if (job := job or self._some_job()) is None or job.is_over:
            return
        propagation = self._dice.choice(["Background", "Foreground", "Orphan"])
        self._reached[f"{propagation.lower()} delete of a {'running' if self._runs(job) else 'waiting'} job"] += 1
        self._cluster.cancel(job, propagation)
        if propagation == "Orphan":
            later(self._lasting(_ORPHAN_SECONDS), self._delete_orphans, job)

    def _delete_orphans(self, job):
        for pod in self._cluster.pods_of(job):
            self._cluster.api.delete(pod, "owner")

    def _resize(self):
        # To edit a SparkApplication is to submit it again.
        if job := self._some_job(lambda job: job.kind != "SparkApplication"):
            size = self._dice.choice([job.size + 1, job.size + 2, max(job.size - 1, 2)])
            if size != job.size and self._runs(job):
                self._reached[f"a running job is scaled {'up' if size > job.size else 'down'}"] += 1
            self._cluster.resize(job, size)

    def _suspend(self):
        # In Kueue's queues, `suspend` is not the owner's to set.
        if job := self._some_job(lambda job: not (job.kueue or is_suspended(self._cluster.manifest_of(job)))):
            self._reached["an owner suspends a job"] += 1
            self._cluster.suspend(job)
            later(self._lasting(1, 40, 120), lambda: job.is_over or self._cluster.suspend(job, False))

    def _crash_pod(self):
        if running := [pod for pod in self._cluster.placed_pods() if is_active(pod) and phase_of(pod) == "Running"]:
            job = self._cluster.job_of(pod := self._dice.choice(running))
            self._reached[f"a {job.kind}'s pod fails"] += 1
            if job.kind == "Job":
                # Four failures in a row make the backoff outlast a minute.
                self._cluster.nodes.crashes_to_come[job.name] = self._dice.choice([0, 3, 4])
            self._cluster.nodes.crash(pod)

    def _kill_node(self):
        if len((nodes := self._cluster.nodes).dead) < _MOST_DEAD_NODES:
            self._reached["a node dies"] += 1
            nodes.kill(self._dice.choice(nodes.alive), toleration_seconds=self._lasting(30, 300))

    def _refuse_writes(self, resource=None):
        resource = resource or self._dice.choice([*_PLURALS.values(), *_POD_WRITES, "workloads"])
        self._trial.disturb(seconds := self._lasting(2, 20, 180))
        self._cluster.webhooks.take_down(resource, seconds)

    def _stall_operator(self, kind=None):
        self._cluster.operators[kind or self._dice.choice(list(API_VERSIONS))].stall(self._lasting(5, 40, 150))

    def _freeze_watch(self, kind=None):
        kind, scheduler = kind or self._dice.choice([*API_VERSIONS, "Pod", "Workload"]), self._trial.scheduler
        if watch := scheduler and scheduler.watcher.watches.get(kind):
            self._reached["one of Moorage's watches falls behind"] += 1
            watch.freeze(self._lasting(5, 25))

    def _restart(self):
        if self._restarting and not self._restarting.done():
            return
        keep_log, killed = self._dice.random() < 0.6, self._dice.random() < 0.8
        self._reached[f"a restart {'with' if keep_log else 'without'} the log"] += 1
        restart = self._trial.restart(self._lasting(1, 15), killed=killed, keep_log=keep_log)
        self._restarting = asyncio.create_task(restart)
