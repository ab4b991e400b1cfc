"""The simulator as a function."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from moorage.adapters.manifests import manifests_of
from moorage.adapters.registry import load_registry
from moorage.adapters.simulator.arrivals import admit
from moorage.adapters.simulator.report import (
    EvictionResult,
    PodResult,
    QueueResult,
    eviction_results,
    pod_result,
    report_of,
)
from moorage.adapters.simulator.simulation import Simulation
from moorage.adapters.testing.builders import Builder
from moorage.core.config import parse_config
from moorage.core.model.objects import pod_key
from moorage.core.planning.fit_errors import FitErrors
from moorage.core.policy import Policy

Item = Builder | Mapping[str, Any]


class Result:
    """Pods go by namespace/name, or by name alone in the namespace `default`."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation

    def __getitem__(self, pod: str) -> PodResult:
        """Give the pod's entry of `moorage simulate -o json`."""
        return pod_result(self._simulation, self._simulation.member(pod_key(pod)))

    @property
    def nodes(self) -> dict[str, str | None]:
        """Give each pod's node, or None if it never started."""
        keys = sorted(member.pod.key for member in self._simulation.members())
        return {key.removeprefix("default/"): self[key].node for key in keys}

    @property
    def evictions(self) -> tuple[EvictionResult, ...]:
        """Give the entries of `evictions`, whose `for` is `for_`."""
        return eviction_results(self._simulation)

    @property
    def queues(self) -> dict[str, QueueResult]:
        """Give the entries of `queues` by name."""
        return {queue.name: queue for queue in report_of(self._simulation).queues}

    def fit_errors(self, pod: str) -> FitErrors | None:
        """Say node by node why a pod still waits, or None unless a lack of nodes is why."""
        return self._simulation.fit_errors(pod_key(pod))


def simulate(
    *objects: Item | Iterable[Item],
    config: Mapping[str, Any] | None = None,
    plugins: Mapping[str, object] | None = None,
) -> Result:
    """Schedule builders, manifests or lists of either, under the installed plugins and these further ones, by name."""
    policy = policy_with(config, plugins)
    return Result(Simulation(admit(manifests_of(manifests(objects), "objects"), policy, _refuse), policy).run())


def policy_with(config: Mapping[str, Any] | None = None, plugins: Mapping[str, object] | None = None) -> Policy:
    parsed = parse_config(dict(config or {}))
    registry = load_registry(parsed, also_known=plugins or ())
    for name, plugin in (plugins or {}).items():
        registry.register(name, plugin, version="")
    return registry.build(registry.resolve(parsed, also=registry.take_up(None)))


def manifests(objects: Iterable[Item | Iterable[Item]]) -> Iterator[dict[str, Any]]:
    for item in objects:
        if isinstance(item, Builder):
            yield item.build()
        elif isinstance(item, Mapping):
            yield dict(item)
        else:
            yield from manifests(item)


def _refuse(note: str) -> None:
    """A skipped kind or a misspelt field would make a test check something other than it says."""
    raise ValueError(note)
