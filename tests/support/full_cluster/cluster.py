"""All of the model but Moorage, with the facts that the checks go by."""

from typing import NamedTuple

from moorage.adapters.testing import QueueBuilder
from tests.support.full_cluster.api_server import ApiServer
from tests.support.full_cluster.client import Webhooks
from tests.support.full_cluster.clock import now
from tests.support.full_cluster.garbage_collector import GarbageCollector
from tests.support.full_cluster.job_controller import JobController
from tests.support.full_cluster.jobs import Job
from tests.support.full_cluster.nodes import GPUS_PER_NODE, Nodes
from tests.support.full_cluster.objects import GPU, is_finished, is_terminating, job_name_in, name_of, node_of, uid_of
from tests.support.full_cluster.ray_and_spark import RayOperator, SparkOperator
from tests.support.full_cluster.training_operator import TrainingOperator
from tests.support.kueue import cluster_queue, flavor, local_queue, thing

PRIORITIES = (0, 1, 2)


class Queue(NamedTuple):
    """Its amounts are GPUs. One of Kueue's is a ClusterQueue in a cohort with the others, and a LocalQueue."""

    name: str
    guarantee: int
    limit: int
    kueue: bool = False
    strict: bool = False
    immediate: bool = False

    def builders(self):
        if not self.kueue:
            queue = QueueBuilder(self.name).guarantee(gpus=self.guarantee).limit(gpus=self.limit)
            timing = "Immediate" if self.immediate else "WhenWorthIt"
            return [queue.spec(order="StrictFIFO" if self.strict else "FIFO", preemptionTiming=timing)]
        resources = [
            {"name": GPU, "nominalQuota": self.guarantee, "borrowingLimit": self.limit - self.guarantee},
            {"name": "cpu", "nominalQuota": 1000},
            {"name": "memory", "nominalQuota": "10Ti"},
        ]
        group = {"coveredResources": [GPU, "cpu", "memory"], "flavors": [{"name": "gpu", "resources": resources}]}
        spec = {
            "preemption": {"withinClusterQueue": "LowerPriority", "reclaimWithinCohort": "Any"},
            "queueingStrategy": "StrictFIFO" if self.strict else "BestEffortFIFO",
        }
        return [cluster_queue(self.name, groups=[group], cohort="all", **spec), local_queue(self.name)]


class Failure(NamedTuple):
    """A pod's end that an operator has held against its job, and the actor that brought that about."""

    job: Job
    pod: str
    what: str
    actor: str


class Cluster:
    def __init__(self, dice, nodes, queues):
        self._dice = dice
        self.api = ApiServer()
        self.webhooks = Webhooks()
        self.queues = {queue.name: queue for queue in queues}
        self.jobs = {}
        # The Events that Moorage has written, each with its time.
        self.events = []
        self.failure_listeners = []
        self.nodes = Nodes(self.api, nodes, dice)
        GarbageCollector(self.api, lag=dice.choice([0.2, 3, 20]))
        self.operators = {
            each.kind: each(self) for each in (JobController, TrainingOperator, RayOperator, SparkOperator)
        }
        builders = [thing("v1", "Namespace", "default"), flavor("gpu", nodeLabels={"type": "gpu"})]
        builders += [thing("scheduling.k8s.io/v1", "PriorityClass", f"p{value}", value=value) for value in PRIORITIES]
        for builder in [*builders, *(builder for queue in queues for builder in queue.builders())]:
            self.api.create(builder.build(), "admin")

    def watch_delay(self):
        """Return the delays of a new watch. Some watches are slower than others."""
        longest = self._dice.choice([0.02, 0.02, 0.3, 2])
        return lambda: self._dice.uniform(0.001, longest)

    def submit(self, job):
        self.jobs[job.name], job.submitted = job, now()
        self.api.create(job.manifest(), "owner")

    def cancel(self, job, propagation):
        job.cancelled = propagation
        self.api.delete(self.manifest_of(job), "owner", propagation=propagation)

    def resize(self, job, size):
        job.size, job.resized, manifest = size, True, self.manifest_of(job)
        self.api.patch(manifest, job.resizing(manifest), "owner")

    def suspend(self, job, suspended=True):
        self.api.patch(self.manifest_of(job), job.suspension(suspended), "owner")

    def count_failure(self, job, pod, what, actor=None):
        actor = actor or ("itself" if uid_of(pod) in self.nodes.crashed else self.api.deleted_by[uid_of(pod)])
        for listener in self.failure_listeners:
            listener(Failure(job, name_of(pod), what, actor))

    def manifest_of(self, job):
        return self.api.get(job.kind, job.name)

    def job_of(self, pod):
        return self.jobs[job_name_in(name_of(pod))]

    def pods_of(self, job):
        return [pod for name, pod in self.api.objects["Pod"].items() if name.startswith(job.name)]

    def placed_pods(self):
        """List the pods that take room on a node."""
        return [pod for pod in self.api.objects["Pod"].values() if node_of(pod) and not is_finished(pod)]

    def is_stuck(self, pod):
        return is_terminating(pod) and node_of(pod) in self.nodes.dead and not is_finished(pod)

    def gpus_of(self, pods):
        return sum(self.job_of(pod).gpus for pod in pods)

    def free_gpus(self, node):
        return GPUS_PER_NODE - self.gpus_of(pod for pod in self.placed_pods() if node_of(pod) == node)
