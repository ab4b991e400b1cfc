"""The simulator as a function."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from moorage.adapters.registry import load_registry
from moorage.adapters.simulator import report
from moorage.adapters.simulator.arrivals import to_arrivals
from moorage.adapters.simulator.report import EvictionResult, PodResult, QueueResult
from moorage.adapters.testing.builders import Builder
from moorage.core.config import parse_config
from moorage.core.errors import MoorageError
from moorage.core.framework.fit_errors import FitErrors
from moorage.core.framework.plugin import Patch
from moorage.core.framework.view import Projector
from moorage.core.model.objects import pod_key
from moorage.core.policy import Policy
from moorage.core.simulation.manifest import Manifest, manifests_of
from moorage.core.simulation.simulation import Simulation

Item = Builder | Mapping[str, Any]


class Result:
    """The outcome of `simulate`. Pods go by namespace/name, or by name alone in the namespace `default`."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation

    def __getitem__(self, pod: str) -> PodResult:
        """Give the pod's entry of `moorage simulate -o json`."""
        return report.pod_result(self._simulation, self._simulation.member(pod_key(pod)))

    @property
    def nodes(self) -> dict[str, str | None]:
        """Give each pod's node, or None if it never started."""
        keys = sorted(member.pod.key for member in self._simulation.members())
        return {key.removeprefix("default/"): self[key].node for key in keys}

    @property
    def evictions(self) -> tuple[EvictionResult, ...]:
        """Give the entries of `evictions`, whose `for` is `for_`."""
        return report.eviction_results(self._simulation)

    @property
    def queues(self) -> dict[str, QueueResult]:
        """Give the entries of `queues` by name."""
        return {queue.name: queue for queue in report.report_of(self._simulation).queues}

    @property
    def patches(self) -> list[Patch]:
        """Give what the `Projector`s would write to a cluster in the state in which the simulation ended."""
        view, projectors = self._simulation.view(), self._simulation.policy.projectors
        return [patch for _, each in projectors if isinstance(each, Projector) for patch in each.project(view)]

    def fit_errors(self, pod: str) -> FitErrors | None:
        """Say node by node why a pod still waits, or None unless a lack of nodes is why."""
        return self._simulation.fit_errors(pod_key(pod))


def simulate(
    *objects: Item | Iterable[Item],
    config: Mapping[str, Any] | None = None,
    plugins: Mapping[str, object] | None = None,
) -> Result:
    """Schedule builders, manifests or lists of either, under the installed plugins and these further ones, by name."""
    return run(manifests_of(manifests(objects), "objects"), policy_with(config, plugins))


def run(scenario: Iterable[Manifest], policy: Policy) -> Result:
    # A test gives a pod an owner that is not among its objects to make it return, not to say that the owner is gone.
    return Result(Simulation(to_arrivals(scenario, policy, refuse, partial_owners=True), policy).run())


def policy_with(config: Mapping[str, Any] | None = None, plugins: Mapping[str, object] | None = None) -> Policy:
    """Build the policy of the installed plugins and these further ones, with every dialect served."""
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
        elif isinstance(item, str) or not isinstance(item, Iterable):
            raise MoorageError(f"expected a builder, a manifest or a list of those, not {item!r}")
        else:
            yield from manifests(item)


def refuse(note: str) -> None:
    """Raise on a warning: a skipped kind or a misspelt field would make a test check something other than it says."""
    raise ValueError(note)
