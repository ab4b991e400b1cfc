"""Makes a Spark driver and its executors one workload, and holds room for the executors as the driver starts."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from moorage.core.api import (
    About,
    Grant,
    Job,
    JobKind,
    JobSpec,
    Manifest,
    Path,
    Pod,
    PodJobKind,
    Role,
    RoleSpec,
    get_path,
    hookimpl,
    parse_amount,
)
from moorage.integrations.jobs.reading import count, field, items, kind, outcome, text
from moorage.integrations.jobs.spark_conf import SparkConf

APPLICATION = kind("sparkoperator.k8s.io/v1beta2", "SparkApplication")

_APP_SELECTOR, _ROLE = "spark-app-selector", "spark-role"
_EXECUTORS, _REQUESTS = "moorage.dev/spark-executors", "moorage.dev/spark-executor-requests"
_SHARED_SELECTOR = ("spec", "nodeSelector")
# The operator adds a role's own to those of its template.
_APPENDED = ("tolerations", "initContainers")


@hookimpl
def moorage_about() -> About:
    # After the dialects, whose own groups of pods come first.
    return About(rank=500)


@hookimpl
def moorage_jobs() -> list[JobKind | PodJobKind]:
    return [
        JobKind(
            APPLICATION,
            _read_application,
            label="sparkoperator.k8s.io/app-name",
            suspend=("spec", "suspend"),
            adjust=_move_node_selector,
            webhook_names_scheduler=True,
        ),
        PodJobKind(name="Spark", label=_APP_SELECTOR, name_of=lambda pod: pod.labels[_APP_SELECTOR], read=_read_pods),
    ]


def _read_application(job: Manifest) -> JobSpec:
    conf, state = SparkConf(job), text(job, ("status", "applicationState", "state"))
    executors, least = conf.executors()
    return JobSpec(
        roles=[
            _role(job, conf, "driver", leads=True, replaceable=False, blocks_restart=True),
            _role(job, conf, "executor", count=executors, minimum=least, fewest=1, later=True),
        ],
        outcome=outcome({state}, "COMPLETED", "FAILED"),
        ready=state == "RUNNING",
        start_only=True,
        objection="an application with dynamicAllocation would outgrow its quota" if conf.is_dynamic else "",
    )


def _role(job: Manifest, conf: SparkConf, name: str, **fields: Any) -> RoleSpec:
    """Build the pod in the order that it is built: the role's template, then Spark, then the operator's webhook."""
    path, template = ("spec", name), ("spec", name, "template")
    spec = {
        **_mapping(job, (*template, "spec")),
        **{key: value for key in ("affinity", "priorityClassName") if (value := get_path(job, (*path, key)))},
        **{key: _list(job, (*template, "spec", key)) + _list(job, (*path, key)) for key in _APPENDED},
        "containers": _containers(job, conf, name),
        "nodeSelector": {
            **_mapping(job, (*template, "spec", "nodeSelector")),
            **conf.under("spark.kubernetes.node.selector."),
            **conf.under(f"spark.kubernetes.{name}.node.selector."),
            **_mapping(job, (*path, "nodeSelector")),
        },
        "schedulerName": text(job, ("spec", "batchScheduler"))
        or text(job, (*path, "schedulerName"))
        or conf.text(f"spark.kubernetes.{name}.scheduler.name")
        or conf.text("spark.kubernetes.scheduler.name")
        or text(job, (*template, "spec", "schedulerName")),
    }
    metadata = {
        keys: {
            **_mapping(job, (*template, "metadata", keys)),
            **conf.under(f"spark.kubernetes.{name}.{keys.removesuffix('s')}."),
            **_mapping(job, (*path, keys)),
        }
        for keys in ("labels", "annotations")
    }
    pod = {"metadata": _without_empty(metadata), "spec": _without_empty(spec)}
    return RoleSpec(name=name, template=pod, path=path, labels={_ROLE: name}, **fields)


def _containers(job: Manifest, conf: SparkConf, role: str) -> list[dict[str, Any]]:
    """Spark's own is the template's container of the usual name, or else its first."""
    path, name = ("spec", role), f"spark-kubernetes-{role}"
    containers = items(job, (*path, "template", "spec", "containers"))
    places = sorted(containers, key=lambda at: text(job, (*at, "name")) != name)
    main: dict[str, Any] = _mapping(job, places[0]) if places else {"name": name}
    requests, limits = (
        _mapping(job, (*places[0], "resources", key)) if places else {} for key in ("requests", "limits")
    )
    requests |= conf.requests(role)
    if (device := text(job, (*path, "gpu", "name"))) and (quantity := count(job, (*path, "gpu", "quantity"), 0)):
        requests[device] = quantity
    # A limit counts only where it stands in for a request.
    main["resources"] = {"requests": limits | requests}
    return [main, *(get_path(job, at) for at in places[1:]), *_list(job, (*path, "sidecars"))]


def _move_node_selector(job: Manifest, grants: Sequence[Grant]) -> Iterator[tuple[Path, Any]]:
    """Move `spec.nodeSelector` into the roles, since the operator refuses an application that has one in both."""
    if get_path(job, _SHARED_SELECTOR) is None or not any(grant.node_labels for grant in grants):
        return
    conf, shared = SparkConf(job), _mapping(job, _SHARED_SELECTOR)
    flavors = {grant.role: grant.node_labels for grant in grants}
    yield _SHARED_SELECTOR, None
    for role in ("driver", "executor"):
        overridden = conf.under(f"spark.kubernetes.{role}.node.selector.")
        moved = {key: value for key, value in shared.items() if key not in overridden}
        path = ("spec", role, "nodeSelector")
        yield path, {**moved, **_mapping(job, path), **flavors.get(role, {})} or None


def _mapping(job: Manifest, path: Path) -> dict[str, Any]:
    return dict(field(job, path, dict[str, Any], dict[str, Any]()))


def _list(job: Manifest, path: Path) -> list[Any]:
    return [get_path(job, each) for each in items(job, path)]


def _without_empty(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value not in ("", [], {})}


def _read_pods(pods: Collection[Pod]) -> Job:
    """spark-submit makes no object, and its driver's pod says nothing of the executors unless it is annotated."""
    driver = next((pod for pod in pods if pod.labels.get(_ROLE) == "driver"), None)
    if driver is None:
        return Job(minimum=1)
    least = driver.annotations.get(_EXECUTORS, "1").strip()
    if not re.fullmatch(r"[0-9]{1,9}", least):
        raise ValueError(f"{_EXECUTORS} is {least[:64]!r}, which is no number of executors")
    guess = Pod(
        name="executor",
        namespace=driver.namespace,
        scheduler=driver.scheduler,
        priority=driver.priority,
        requests=_requests(driver.annotations[_REQUESTS]) if _REQUESTS in driver.annotations else driver.requests,
        tolerations=driver.tolerations,
        node_terms=driver.node_terms,
    )
    executor = next((pod for pod in pods if pod.labels.get(_ROLE) == "executor"), guess)
    roles = (
        Role.like(driver, "driver", 1, labels={_ROLE: "driver"}),
        replace(Role.like(executor, "executor", int(least), labels={_ROLE: "executor"}), later=True),
    )
    return Job(
        roles=roles, start_only=True, outcome="Succeeded" if driver.succeeded else "Failed" if driver.finished else ""
    )


def _requests(listed: str) -> dict[str, int]:
    requests = {"pods": 1}
    for name, equals, quantity in (each.partition("=") for each in listed.split(",", 32) if each.strip()):
        try:
            if not (equals and name.strip()):
                raise ValueError("write it as cpu=2,memory=4Gi")
            if amount := min(parse_amount(name.strip(), quantity), 2**53):
                requests[name.strip()] = amount
        except ValueError as error:
            raise ValueError(f"{_REQUESTS}: {error}") from None
    return requests
