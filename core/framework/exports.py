"""What a plugin shows of the state without writing it to the cluster: metrics, and read-only APIs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from moorage.core.framework.jobs import JobInfo, Lookup
from moorage.core.framework.view import View
from moorage.core.model.meta import Manifest


class Metric(NamedTuple):
    """A metric under a name of the plugin's choice. Prometheus adds `_total` to a counter's.

    Attributes:
        labels: The names of its labels.
        bounds: For a histogram, the upper bounds of its buckets.
    """

    name: str
    kind: Literal["gauge", "counter", "histogram"]
    description: str
    labels: tuple[str, ...] = ()
    bounds: tuple[float, ...] = ()


class Sample(NamedTuple):
    """A gauge's value, a counter's rise or a histogram's observation, with the values of the metric's labels."""

    metric: Metric
    labels: tuple[str, ...]
    value: float = 1


@dataclass(frozen=True, kw_only=True)
class MetricSource:
    """Adds metrics to Moorage's own. Anybody who reaches `/metrics` reads them, so they should name no tenant's work.

    Attributes:
        gauges: Is asked at each collection, on the leader. A counter's sample of 0 makes that series exist.
        count: Is given a job that needs admission, before and after each change of its phase, and as its checks pass.
        relabel: Replaces each sample of `count` by any number of others, whose labels may come from other objects.
    """

    gauges: Callable[[View], Iterable[Sample]]
    count: Callable[[JobInfo, JobInfo], Iterable[Sample]]
    relabel: Callable[[Sample, JobInfo, Lookup], Iterable[Sample]] | None = None


class ApiRequest(NamedTuple):
    """A GET of one object's subresource, which Kubernetes' RBAC has allowed.

    Attributes:
        waiting: The jobs that wait for admission, each queue's in the order in which they are tried.
    """

    namespace: str
    name: str
    query: Mapping[str, str]
    view: View
    waiting: Sequence[JobInfo]


@dataclass(frozen=True, kw_only=True)
class Subresource:
    """A read-only subresource that `--api` serves, behind the APIService of its `api_version`.

    Attributes:
        resource, name: The plural of what it belongs to, and its own name. A user needs `get` on RESOURCE/NAME.
        kind: That of its answers.
        answer: Returns the answer without `apiVersion` and `kind`, or None if there is no such object. It may raise
            ValueError for a bad query.
    """

    api_version: str
    resource: str
    name: str
    kind: str
    namespaced: bool
    answer: Callable[[ApiRequest], Manifest | None]
