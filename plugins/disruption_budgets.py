"""Evicts no more of a PodDisruptionBudget's pods, over a whole plan, than its status allows."""

import msgspec

from moorage.core.api import About, Budget, Kind, LabelSelector, Object, Pod, View, hookimpl


class _Metadata(msgspec.Struct, frozen=True):
    generation: int = 0


class _Spec(msgspec.Struct, frozen=True):
    # None selects no pod.
    selector: LabelSelector | None = None


class _Status(msgspec.Struct, frozen=True, rename="camel"):
    disruptions_allowed: int = 0
    observed_generation: int = 0


class _Budget(msgspec.Struct, frozen=True):
    metadata: _Metadata = _Metadata()
    spec: _Spec = _Spec()
    status: _Status = _Status()


BUDGET = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets", schema=_Budget)


@hookimpl
def moorage_about() -> About:
    return About(rank=310)


@hookimpl
def moorage_kinds() -> list[Kind[_Budget]]:
    return [BUDGET]


@hookimpl
def moorage_shields() -> list[Budget]:
    return [Budget(_allowances, uses=(BUDGET,))]


def _allowances(pod: Pod, view: View) -> dict[str, int]:
    budgets = [budget for budget in view.objects(BUDGET, pod.namespace) if _covers(budget, pod)]
    # The API server refuses to evict a pod that has two.
    return {budget.key: _allowed(budget.body) if len(budgets) == 1 else 0 for budget in budgets}


def _covers(budget: Object[_Budget], pod: Pod) -> bool:
    """Say whether the budget selects the pod. One that cannot be read is taken to select all."""
    if budget.body is None:
        return True
    selector = budget.body.spec.selector
    return selector is not None and selector.selector().matches(pod.labels)


def _allowed(budget: _Budget | None) -> int:
    """Return how many evictions it allows: none while its status is out of date."""
    current = budget is not None and budget.status.observed_generation >= budget.metadata.generation
    return budget.status.disruptions_allowed if budget and current else 0
