"""Kueue's objects, in short."""

from moorage.adapters.testing import JobBuilder, NodeBuilder
from moorage.adapters.testing.builders import ObjectBuilder

K = "kueue.x-k8s.io/"
VERSION = f"{K}v1beta2"


def thing(api_version, kind, name, namespace=None, **fields):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return ObjectBuilder({"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields})


def flavor(name="any", **spec):
    return thing(VERSION, "ResourceFlavor", name, spec=spec)


def group(resource="cpu", **flavors):
    """Each flavor has its nominal quota, or that with more fields."""

    def quota(given):
        nominal, more = given if isinstance(given, tuple) else (given, {})
        return {"name": resource, "nominalQuota": nominal, **more}

    listed = [{"name": name, "resources": [quota(given)]} for name, given in flavors.items()]
    return {"coveredResources": [resource], "flavors": listed}


def cluster_queue(name, cpu=None, *, borrow=None, lend=None, cohort=None, groups=None, **spec):
    limits = {key: value for key, value in (("borrowingLimit", borrow), ("lendingLimit", lend)) if value is not None}
    spec = {"namespaceSelector": {}, "resourceGroups": groups or [group(any=(cpu, limits))], **spec}
    return thing(VERSION, "ClusterQueue", name, spec=spec | ({"cohortName": cohort} if cohort else {}))


def local_queue(name, cluster=None, **spec):
    return thing(VERSION, "LocalQueue", name, "default", spec={"clusterQueue": cluster or name, **spec})


def queue(name, cpu=None, **spec):
    """A ClusterQueue and a LocalQueue of one name."""
    return [cluster_queue(name, cpu, **spec), local_queue(name)]


def cohort(name, **spec):
    return thing(VERSION, "Cohort", name, spec=spec)


def admission_check(name, controller="example.com/check", active="True", **spec):
    condition = {"type": "Active", "status": active, "reason": "Set", "lastTransitionTime": "2020-01-01T00:00:00Z"}
    status = {"status": {"conditions": [condition | {"message": "so it says"}]}} if active else {}
    return thing(VERSION, "AdmissionCheck", name, spec={"controllerName": controller, **spec}, **status)


def provisioning_check(name="grow", **config):
    parameters = {"apiGroup": K[:-1], "kind": "ProvisioningRequestConfig", "name": name}
    return [
        admission_check(name, f"{K}provisioning-request", active=None, parameters=parameters),
        thing(VERSION, "ProvisioningRequestConfig", name, spec={"provisioningClassName": "queued", **config}),
    ]


def checked_by(*names, **more):
    """The fields of a ClusterQueue that has these checks."""
    return {"admissionChecksStrategy": {"admissionChecks": [{"name": name, **more} for name in names]}}


def priorities(*values):
    return [thing(VERSION, "WorkloadPriorityClass", f"p{value}", value=value) for value in values]


def job(name, cpu=1, queue="q", *, pods=1, priority=None, at=0):
    made = JobBuilder(name).parallelism(pods).completions(pods).requests(cpu=cpu).queue(queue).grace(0).arrives(at)
    return made if priority is None else made.workload_priority_class(f"p{priority}")


def roomy():
    """More nodes than any quota here, and a flavor for all of them."""
    return [NodeBuilder("big").allocatable(cpu=1000, memory="1Ti"), flavor()]


def kueue_settings(**values):
    return {"plugins": {"kueue": {"settings": values}}}
