"""The parts of Kueue's Configuration that have a meaning here, under the names that it has for them."""

import math
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec

from moorage.core.api import (
    DeviceMeter,
    LabelSelector,
    ResourceTransformations,
    WaitForPodsReady,
    device_selector,
    did_you_mean,
    parse_seconds,
    parse_timeout,
)

Strategy = Literal["LessThanOrEqualToFinalShare", "LessThanInitialShare"]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=2**31)]
_FRAMEWORKS = (
    "batch/job",
    "deployment",
    "jobset.x-k8s.io/jobset",
    "leaderworkerset.x-k8s.io/leaderworkerset",
    "pod",
    "sparkoperator.k8s.io/sparkapplication",
    "statefulset",
    "trainer.kubeflow.org/trainjob",
    "workload.codeflare.dev/appwrapper",
    *(f"kubeflow.org/{name}job" for name in ("jax", "mpi", "mx", "paddle", "pytorch", "tf", "xgboost")),
    *(f"ray.io/ray{name}" for name in ("cluster", "job", "service")),
)


class _Section(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    pass


class _FairSharing(_Section, frozen=True):
    preemption_strategies: tuple[Strategy, ...] = ("LessThanOrEqualToFinalShare", "LessThanInitialShare")


class AdmissionFairSharing(_Section, frozen=True):
    """How the past usage of LocalQueues is worked out. As in Kueue, a half-life of 0 keeps none."""

    usage_half_life_time: str | float = 0
    usage_sampling_interval: str | float = "5m"
    resource_weights: Mapping[str, Annotated[float, msgspec.Meta(ge=0, le=1e18)]] = {}

    def __post_init__(self) -> None:
        if max(self.half_life, self.interval) > 2**31:
            raise ValueError("neither of its times may be longer than 68 years")

    @property
    def half_life(self) -> float:
        return parse_seconds(self.usage_half_life_time)

    @property
    def interval(self) -> float:
        return parse_seconds(self.usage_sampling_interval) or 300


class _Requeuing(_Section, frozen=True):
    timestamp: Literal["Eviction", "Creation"] = "Eviction"
    backoff_base_seconds: _Seconds = 60
    backoff_max_seconds: _Seconds = 3600
    backoff_limit_count: Annotated[int, msgspec.Meta(ge=0)] | None = None


class _WaitForPodsReady(_Section, frozen=True):
    timeout: str | float = "30m"
    # None takes `timeout`.
    recovery_timeout: str | float | None = None
    requeuing_strategy: _Requeuing = _Requeuing()
    block_admission: bool = False


class _Transformation(_Section, frozen=True):
    input: str
    outputs: Mapping[str, str | int | float] = {}
    strategy: Literal["Retain", "Replace"] = "Retain"
    multiply_by: str = ""

    def rates(self) -> dict[str, int]:
        return {name: ResourceTransformations.rate(each) for name, each in self.outputs.items()}


class _Cel(_Section, frozen=True):
    expression: str = ""


class _DeviceSelector(_Section, frozen=True):
    cel: _Cel = _Cel()


class _Meter(_Section, frozen=True):
    name: str
    driver: str
    device_selector: _DeviceSelector = _DeviceSelector()


class _Source(_Section, frozen=True):
    counter: _Meter | None = None
    capacity: _Meter | None = None

    def meter(self) -> DeviceMeter:
        if (own := self.counter or self.capacity) is None or (self.counter and self.capacity):
            raise ValueError("resources.deviceClassMappings: a source needs either a counter or a capacity")
        if (expression := own.device_selector.cel.expression) and (problem := device_selector(expression).problem):
            raise ValueError(f"resources.deviceClassMappings: a deviceSelector cannot be read: {problem}")
        return DeviceMeter(own.name, own.driver, expression, is_capacity=own is self.capacity)


class _DeviceClassMapping(_Section, frozen=True):
    name: str
    device_class_names: tuple[str, ...]
    sources: tuple[_Source, ...] = ()


class _Selector(LabelSelector, forbid_unknown_fields=True):
    """A misspelt key would otherwise select everything."""


def _selects(selector: _Selector | None, labels: Mapping[str, str]) -> bool:
    return selector is None or selector.selector().matches(labels)


class _PodOptions(_Section, frozen=True):
    namespace_selector: _Selector | None = None
    pod_selector: _Selector | None = None

    def selects(self, labels: Mapping[str, str], namespace_labels: Mapping[str, str]) -> bool:
        return _selects(self.pod_selector, labels) and _selects(self.namespace_selector, namespace_labels)


class CustomLabel(_Section, frozen=True):
    """A label that Kueue's metrics get from a label or an annotation of the object that they are about."""

    name: Annotated[str, msgspec.Meta(pattern=r"\A[a-zA-Z][a-zA-Z0-9_]*\Z")]
    source_kind: Literal["ClusterQueue", "LocalQueue", "Cohort", "Workload"] = "ClusterQueue"
    source_label_key: str = ""
    source_annotation_key: str = ""
    tracked_values: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.source_label_key and self.source_annotation_key:
            raise ValueError("give sourceLabelKey or sourceAnnotationKey, and not both")
        if self.source_kind == "Workload" and not self.tracked_values:
            raise ValueError("a label of Workloads needs trackedValues, since anybody may write those")


class _LocalQueueMetrics(_Section, frozen=True):
    enable: bool = False
    local_queue_selector: _Selector | None = None

    def selects(self, labels: Mapping[str, str]) -> bool:
        return self.enable and _selects(self.local_queue_selector, labels)


class Metrics(_Section, frozen=True):
    """What is added to Kueue's usual metrics."""

    custom_labels: tuple[CustomLabel, ...] = ()
    local_queue_metrics: _LocalQueueMetrics = _LocalQueueMetrics()

    def __post_init__(self) -> None:
        if len({each.name for each in self.custom_labels}) < len(self.custom_labels):
            raise ValueError("two customLabels have the same name")


class _WorkloadRetention(_Section, frozen=True):
    after_finished: str | float | None = None

    def __post_init__(self) -> None:
        if self.after_finished is not None and parse_seconds(self.after_finished) > 2**31:
            raise ValueError("afterFinished may not be longer than 68 years")


class _Retention(_Section, frozen=True):
    workloads: _WorkloadRetention = _WorkloadRetention()


class _Integrations(_Section, frozen=True):
    # None is every kind of job.
    frameworks: tuple[str, ...] | None = None
    label_keys_to_copy: tuple[str, ...] = ()
    pod_options: _PodOptions = _PodOptions()
    # The kinds whose own controllers make their Workloads, each as Kind.version.group.
    external_frameworks: tuple[Annotated[str, msgspec.Meta(pattern=r"^[^.]+\.[^.]+\..+$")], ...] = ()

    def __post_init__(self) -> None:
        """A misspelt name would let its jobs run without quota. One of another API group may be a plugin's."""
        groups = {each.rpartition("/")[0] for each in _FRAMEWORKS}
        for name in self.frameworks or ():
            if name not in _FRAMEWORKS and (name.rpartition("/")[0] in groups or name != name.lower()):
                raise ValueError(f"frameworks: there is no {name}{did_you_mean(name, _FRAMEWORKS)}")


class _Resources(_Section, frozen=True):
    quota_check_strategy: Literal["BlockUndeclared", "IgnoreUndeclared"] = "BlockUndeclared"
    exclude_resource_prefixes: tuple[str, ...] = ()
    transformations: tuple[_Transformation, ...] = ()
    device_class_mappings: tuple[_DeviceClassMapping, ...] = ()


class Settings(_Section, frozen=True):
    """The plugin's settings.

    Attributes:
        scalable: Whether a flavor is scalable unless it is annotated. With `auto`, that goes by the cluster.
        namespace: Where Kueue was installed.
    """

    fair_sharing: _FairSharing | None = None
    admission_fair_sharing: AdmissionFairSharing | None = None
    wait_for_pods_ready: _WaitForPodsReady | None = _WaitForPodsReady()
    resources: _Resources = _Resources()
    integrations: _Integrations = _Integrations()
    metrics: Metrics = Metrics()
    object_retention_policies: _Retention = _Retention()
    manage_jobs_without_queue_name: bool = False
    managed_jobs_namespace_selector: _Selector | None = None
    scalable: bool | Literal["auto"] = "auto"
    namespace: str = "kueue-system"

    def __post_init__(self) -> None:
        self.exchange()
        if (readiness := self.readiness()) and min(readiness.timeout, readiness.recovery) < 1:
            raise ValueError("waitForPodsReady: a timeout must be at least 1s; write never to wait for ever")

    @property
    def usage_sharing(self) -> AdmissionFairSharing | None:
        """The section `admissionFairSharing`, if it has any effect."""
        sharing = self.admission_fair_sharing
        return sharing if sharing and sharing.half_life else None

    @property
    def kept_after_finish(self) -> float | None:
        """For how many seconds a finished Workload is kept. None is for as long as its job."""
        given = self.object_retention_policies.workloads.after_finished
        return None if given is None else parse_seconds(given)

    def readiness(self) -> WaitForPodsReady | None:
        if (wait := self.wait_for_pods_ready) is None:
            return None
        timeout, again = parse_timeout(wait.timeout), wait.requeuing_strategy
        recovery = timeout if wait.recovery_timeout is None else parse_timeout(wait.recovery_timeout)
        if wait.block_admission and math.isinf(timeout):
            raise ValueError("waitForPodsReady.blockAdmission: without a timeout, one job could hold up all for ever")
        if math.isinf(min(timeout, recovery)):
            return None
        return WaitForPodsReady(
            timeout,
            recovery,
            again.backoff_base_seconds,
            again.backoff_max_seconds,
            again.backoff_limit_count,
            wait.block_admission,
            again.timestamp == "Creation",
        )

    def exchange(self) -> ResourceTransformations:
        rules = self.resources.transformations
        rates = {rule.input: rule.rates() for rule in rules}
        if len(rates) < len(rules):
            raise ValueError("resources.transformations: an input may have only one")
        replaced = tuple(rule.input for rule in rules if rule.strategy == "Replace")
        mapped = [
            (name, each.name) for each in self.resources.device_class_mappings for name in each.device_class_names
        ]
        if len(dict(mapped)) < len(mapped):
            raise ValueError("resources.deviceClassMappings: a DeviceClass may have only one mapping")
        multipliers = {rule.input: rule.multiply_by for rule in rules if rule.multiply_by}
        meters = {
            name: tuple(source.meter() for source in each.sources)
            for each in self.resources.device_class_mappings
            for name in each.device_class_names
            if each.sources
        }
        prefixes = self.resources.exclude_resource_prefixes
        return ResourceTransformations(rates, replaced, prefixes, dict(mapped), multipliers, meters)
