"""A SparkApplication's pods are foreseen as Spark and its operator will make them."""

import copy

import pytest

from moorage.adapters.testing import NodeBuilder, simulate
from moorage.core.api import Grant
from moorage.core.decode.job import decode_job, read_job
from moorage.core.errors import MoorageError
from moorage.core.fold.jobs.mutations import start, stop
from tests.support.kueue import thing
from tests.support.scene import default_policy
from tests.support.shorthand import running

KIND, MIB = default_policy().jobs_by_name["SparkApplication"], 2**20
DYNAMIC = "dynamicAllocation"


def application(conf=None, **spec):
    """The keys of `conf` lack their `spark.`."""
    spec = {"driver": {}, "executor": {}, "sparkConf": {f"spark.{key}": v for key, v in (conf or {}).items()}, **spec}
    return thing("sparkoperator.k8s.io/v1beta2", "SparkApplication", "etl", "default", spec=spec).build()


def pod_specs(manifest):
    return [role.template["spec"] for role in read_job(KIND, manifest).roles]


def requests(manifest, resource):
    return tuple(role.template.requests.get(resource, 0) for role in decode_job(KIND, manifest).roles)


@pytest.mark.parametrize(
    ("conf", "spec", "first", "least"),
    [
        ({}, {}, 1, 1),
        ({"executor.instances": "5"}, {}, 5, 5),
        ({"executor.instances": "5"}, {"executor": {"instances": 2}}, 2, 2),
        ({}, {DYNAMIC: {"enabled": True}, "executor": {"instances": 3}}, 3, 0),
        ({f"{DYNAMIC}.enabled": "True", f"{DYNAMIC}.minExecutors": "6"}, {}, 6, 6),
        ({f"{DYNAMIC}.enabled": "true", f"{DYNAMIC}.initialExecutors": "4"}, {}, 4, 0),
        ({f"{DYNAMIC}.minExecutors": "6"}, {}, 1, 1),
        ({f"{DYNAMIC}.minExecutors": "6"}, {DYNAMIC: {"enabled": True}}, 6, 6),
        ({f"{DYNAMIC}.minExecutors": "6"}, {DYNAMIC: {"enabled": True, "minExecutors": 0}}, 1, 0),
        ({f"{DYNAMIC}.enabled": "true"}, {DYNAMIC: {"enabled": False, "minExecutors": 4}}, 1, 0),
    ],
)
def test_executors(conf, spec, first, least):
    executor = decode_job(KIND, application(conf, **spec)).roles[1]
    assert (executor.count, executor.minimum) == (first, least)


@pytest.mark.parametrize(
    ("conf", "spec", "driver", "executor"),
    [
        ({}, {}, 1408, 1408),
        ({"driver.memory": "10g", "executor.memory": "2048"}, {}, 11264, 2432),
        ({"driver.memory": "1073741824b", "executor.memory": " 1048577KB "}, {}, 1408, 1408),
        ({"executor.memory": "8g"}, {"executor": {"memory": "2g"}}, 1408, 2432),
        ({"executor.memoryOverhead": "1g", "driver.memoryOverhead": "0"}, {}, 1024, 2048),
        ({"executor.minMemoryOverhead": "500m"}, {}, 1408, 1524),
        ({}, {"type": "Python"}, 1433, 1433),
        ({}, {"type": "Scala", "mainApplicationFile": "local:///main.py"}, 1433, 1433),
        ({"kubernetes.memoryOverheadFactor": "1"}, {"type": "R"}, 2048, 2048),
        ({"kubernetes.memoryOverheadFactor": "1"}, {"memoryOverheadFactor": "0.5"}, 1536, 1536),
        ({"executor.memoryOverheadFactor": "2"}, {"memoryOverheadFactor": "0.5"}, 1536, 3072),
        ({"memory.offHeap.size": "1g"}, {}, 1408, 1408),
        ({"memory.offHeap.size": "1g", "memory.offHeap.enabled": "true"}, {}, 1408, 2432),
        ({"memory.offHeap.size": "2097152", "memory.offHeap.enabled": "true"}, {}, 1408, 1410),
        ({"executor.pyspark.memory": "1000"}, {"type": "Python"}, 1433, 2433),
        ({"executor.pyspark.memory": "1000"}, {"type": "Java"}, 1408, 1408),
    ],
)
def test_memory(conf, spec, driver, executor):
    assert requests(application(conf, **spec), "memory") == (driver * MIB, executor * MIB)


@pytest.mark.parametrize(
    ("conf", "own", "millicores"),
    [
        ({"executor.cores": "4"}, {}, 4000),
        ({"executor.cores": "4"}, {"cores": 2}, 2000),
        ({"kubernetes.executor.request.cores": "500m"}, {"cores": 2}, 500),
        ({"kubernetes.executor.request.cores": "500m"}, {"coreRequest": "1.5"}, 1500),
    ],
)
def test_cpu(conf, own, millicores):
    assert requests(application(conf, executor=own), "cpu") == (1000, millicores)


def test_gpus_come_from_the_field_then_the_conf_then_the_template():
    conf = {"executor.resource.gpu.amount": "2", "executor.resource.gpu.vendor": "nvidia.com"}
    main = {"name": "spark-kubernetes-executor", "resources": {"limits": {"nvidia.com/gpu": 1}}}
    own = {"template": {"spec": {"containers": [{"name": "log", "resources": {"requests": {"cpu": "3"}}}, main]}}}
    field = own | {"gpu": {"name": "nvidia.com/gpu", "quantity": 3}}
    jobs = [application(executor=own), application(conf, executor=own), application(conf, executor=field)]
    assert [requests(job, "nvidia.com/gpu") for job in jobs] == [(0, 1), (0, 2), (0, 3)]
    assert requests(jobs[0], "cpu") == (1000, 4000)


def test_node_selectors_are_merged():
    conf = {f"kubernetes.node.selector.{key}": "conf" for key in "abcd"}
    conf |= {f"kubernetes.executor.node.selector.{key}": "role's conf" for key in "cd"}
    job = application(conf, nodeSelector=dict.fromkeys("bcd", "spec"), executor={"nodeSelector": {"d": "role"}})
    assert [spec["nodeSelector"] for spec in pod_specs(job)] == [
        {"a": "conf", "b": "spec", "c": "spec", "d": "spec"},
        {"a": "conf", "b": "spec", "c": "role's conf", "d": "role"},
    ]


def test_scheduler_names():
    conf = {"kubernetes.scheduler.name": "all", "kubernetes.driver.scheduler.name": "driver's"}
    own = {"driver": {"schedulerName": "field"}}
    jobs = [application(conf), application(conf, **own), application(conf, **own, batchScheduler="batch")]
    assert [[spec["schedulerName"] for spec in pod_specs(job)] for job in jobs] == [
        ["driver's", "all"],
        ["field", "all"],
        ["batch", "batch"],
    ]


def test_an_application_that_is_all_conf_starts_whole():
    job = application({"kubernetes.scheduler.name": "moorage", "executor.instances": "3", "executor.cores": "2"})
    assert [running(simulate(NodeBuilder("n").allocatable(cpu=cpu, memory="64Gi"), job)) for cpu in (6, 7)] == [0, 4]


@pytest.mark.parametrize(
    ("key", "value", "problem"),
    [
        ("executor.memory", "4Gi", "is not a size as Spark takes it"),
        ("executor.memory", "1.5g", "is not a size as Spark takes it"),
        ("executor.instances", "-1", "is not a whole number"),
        ("driver.memoryOverheadFactor", "nan", "is not a factor"),
        (f"{DYNAMIC}.enabled", "yes", "is neither true nor false"),
        ("kubernetes.driver.request.cores", "lots", "is not an amount of CPU"),
        ("executor.resource.gpu.amount", "1", "needs spark.executor.resource.gpu.vendor"),
    ],
)
def test_a_value_that_spark_would_refuse_is_named(key, value, problem):
    with pytest.raises(MoorageError, match=f"spec.sparkConf.spark.{key}: '{value}' {problem}"):
        decode_job(KIND, application({key: value}))


@pytest.mark.parametrize("shared", [{"zone": "a"}, {}])
def test_the_shared_node_selector_moves_down_on_admission_and_back_after(shared):
    job = application(nodeSelector=shared, suspend=True)
    before, grants = copy.deepcopy(job["spec"]), [Grant(role="driver", count=1)]
    grants.append(Grant(role="executor", count=1, node_labels={"pool": "spot"}))
    while start(job, KIND, grants, ()):
        pass
    assert "nodeSelector" not in job["spec"]
    assert [job["spec"][role].get("nodeSelector", {}) for role in ("driver", "executor")] == [
        shared,
        shared | {"pool": "spot"},
    ]
    while stop(job, KIND):
        pass
    assert job["spec"] == before
