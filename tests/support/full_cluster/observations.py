"""What Moorage's log says that it has seen and decided. It is read from the records, and not from Moorage's state."""

from collections import defaultdict

from moorage.core.events import (
    Admit,
    Bind,
    BindFailed,
    Deferred,
    Deleted,
    Evict,
    EvictFailed,
    Held,
    Observed,
    Released,
    Started,
)
from tests.support.full_cluster.jobs import API_VERSIONS
from tests.support.full_cluster.objects import job_name_in


class Observations:
    def __init__(self, records=()):
        # By name, each job as it was last seen, or None once it was seen to be deleted.
        self.jobs = {}
        # By their job's name and their key.
        self.pods = defaultdict(dict)
        # The uids of the pods whose binds are decided.
        self.binding = set()
        # The names of the jobs that have been given room to wait for.
        self.holding = set()
        # By job: why it was last evicted, unless it has started since; and until when it is not tried.
        self.evicted = {}
        self.deferred_until = defaultdict(float)
        for record in records:
            self.add(record)

    def add(self, record):
        match event := record.event:
            case Observed(observed):
                self._see(observed.kind, observed.key, observed)
            case Deleted(kind, key):
                self._see(kind, key, None)
            case Started():
                self.binding.clear()
            case BindFailed(binding):
                self.binding.discard(binding.uid)
            case EvictFailed(victims):
                for victim in victims:
                    self.evicted.pop(job_name_in(victim.pod), None)
            case Deferred(workload, seconds):
                self.deferred_until[job_name_in(workload)] = record.time + seconds
            case _:
                self._decide(event)

    def unfinished_pods(self, job):
        return [pod for pod in self.pods[job.name].values() if not pod.finished]

    def is_pending(self, pod):
        return not (pod.node or pod.terminating or pod.uid in self.binding)

    def _see(self, kind, key, observed):
        job = job_name_in(key)
        if kind == "Pod" and observed:
            self.pods[job][key] = observed
        elif kind == "Pod":
            self.pods[job].pop(key, None)
        elif kind.partition(".")[0] in API_VERSIONS:
            self.jobs[job] = observed

    def _decide(self, event):
        job = job_name_in(getattr(event, "workload", ""))
        if isinstance(event, Bind):
            self.binding.update(binding.uid for binding in event.bindings)
        if isinstance(event, Admit | Bind):
            self.evicted.pop(job, None)
        if isinstance(event, Admit | Bind | Released):
            self.holding.discard(job)
        if isinstance(event, Held | Evict) and event.hold:
            self.holding.add(job)
        if isinstance(event, Evict):
            self.evicted |= {job_name_in(victim.pod): event.ground for victim in event.victims}
