"""Objects of any size, and a scene that takes them as a watch would: with none of the simulator's own checks."""

import msgspec

from moorage.adapters.testing import JobBuilder, NodeBuilder, PodBuilder
from moorage.adapters.testing.scenario import manifests
from moorage.core.events import Observed
from moorage.core.fold.jobs.building import wait_cause
from tests.support.dialects import in_task_group, kai_queue, yunikorn_pod
from tests.support.kueue import K, flavor, queue, thing
from tests.support.scene import Scene

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
JSON = {"Content-Type": "application/json"}
POD = PodBuilder("x").requests(cpu=1)
TEMPLATE = {"spec": POD.build()["spec"]}
JOB = JobBuilder("x").requests(cpu=1).scheduler().suspend(False)
OF_JOB = POD.label("batch.kubernetes.io/job-name", "x")
OF_TF_JOB = POD.label("training.kubeflow.org/job-name", "x").label("training.kubeflow.org/replica-type", "worker")
OF_JOB_SET = POD.label("jobset.sigs.k8s.io/jobset-name", "x").label("jobset.sigs.k8s.io/replicatedjob-name", "r0")


class Watched(Scene):
    def __init__(self, *objects):
        node = NodeBuilder("n").allocatable(cpu=16, gpus=4, memory="64Gi")
        super().__init__(node, NodeBuilder("spare").allocatable(cpu=8, gpus=2), flavor(), queue("q", 4), kai_queue("q"))
        self.watch(*objects)

    def watch(self, *objects):
        decoders = {decoder.kind.id: decoder for decoder in self.policy.decoders()}
        for manifest in manifests(objects):
            metadata = {"uid": manifest["kind"] + manifest["metadata"]["name"], **manifest["metadata"]}
            names = (manifest["apiVersion"], manifest["kind"], metadata.get("namespace", ""), metadata["name"])
            raw = msgspec.json.encode({**manifest, "metadata": metadata})
            self.record(Observed(decoders[self.policy.kind_of(*names)].decode_or_salvage(raw).object))
        self.plan()

    def says(self):
        """Give all the reasons why anything waits or cannot be read."""
        causes = [*self.state.causes.values(), *(wait_cause(job, self.state) for job in self.state.jobs.values())]
        problems = (each.problem for objects in self.state.others.values() for each in objects.values())
        return "\n".join([*(cause.message for cause in causes if cause), *problems]).strip()


def nested(depth):
    return msgspec.Raw(b"[" * depth + b"]" * depth)


def pod_with(**spec):
    manifest = POD.build()
    return manifest | {"spec": manifest["spec"] | spec}


def asking(**requests):
    return {"containers": [{"name": "c", "image": "i", "resources": {"requests": requests}}]}


def containers(count):
    return [{"name": f"c{index}", "image": "i"} for index in range(count)]


def node_terms(count, values=1):
    def term(index):
        listed = [f"v{each}" for each in range(values)]
        return {"matchExpressions": [{"key": f"k{index}", "operator": "NotIn", "values": listed}]}

    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [term(index) for index in range(count)]}}}


def keys(count, value="v"):
    return {f"example.com/k{index}": value for index in range(count)}


def queued(job):
    return job.label(f"{K}queue-name", "q").merge({"spec": {"suspend": True}})


def tf_job(replicas, name="x", **spec):
    worker = {"replicas": replicas, "template": {"spec": TEMPLATE["spec"] | spec}}
    return thing("kubeflow.org/v1", "TFJob", name, "default", spec={"tfReplicaSpecs": {"Worker": worker}})


def job_set(roles, size=1):
    template = {"spec": {"parallelism": size, "template": TEMPLATE}}
    jobs = [{"name": f"r{index}", "replicas": size, "template": template} for index in range(roles)]
    return thing("jobset.x-k8s.io/v1alpha2", "JobSet", "x", "default", spec={"replicatedJobs": jobs})


def with_task_groups(*groups):
    return in_task_group(yunikorn_pod("x"), "g0", *groups)


def alias_bomb(merged=False):
    form = "{{<<: [{}]}}" if merged else "[{}]"
    levels = (f"l{level + 1}: &l{level + 1} {form.format(', '.join([f'*l{level}'] * 9))}" for level in range(12))
    return "\n".join(["l0: &l0 {a: b}", *levels])
