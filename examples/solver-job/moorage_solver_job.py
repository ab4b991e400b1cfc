"""Schedules Solvers, a made-up kind of job with one coordinator and a number of ranks.

Its operator would create the pods, label each with its role, and delete them while `spec.paused` is true.
"""

from typing import Annotated, Any

import msgspec

from moorage.core.api import JobKind, JobSpec, Kind, Manifest, RoleSpec, hookimpl

ROLE = "example.com/solver-role"

Count = Annotated[int, msgspec.Meta(ge=1)]


class Spec(msgspec.Struct, rename="camel"):
    # Pod templates.
    coordinator: dict[str, Any]
    rank: dict[str, Any]
    ranks: Count
    # It can start with so many, and takes the rest as room appears.
    min_ranks: Count | None = None


class Status(msgspec.Struct):
    phase: str = ""


class Solver(msgspec.Struct):
    spec: Spec
    status: Status = msgspec.field(default_factory=Status)


@hookimpl
def moorage_jobs() -> list[JobKind]:
    return [JobKind(Kind("example.com/v1", "Solver", "solvers"), read, suspend=("spec", "paused"))]


def read(manifest: Manifest) -> JobSpec:
    """Whatever this raises is reported on the one job."""
    solver = msgspec.convert(manifest, Solver)
    spec, phase = solver.spec, solver.status.phase
    if spec.min_ranks and spec.min_ranks > spec.ranks:
        raise ValueError(f"spec.minRanks: {spec.min_ranks} is more than spec.ranks")
    return JobSpec(
        roles=[
            role("coordinator", spec.coordinator, leads=True),
            role("rank", spec.rank, count=spec.ranks, minimum=spec.min_ranks),
        ],
        ready=phase == "Solving",
        outcome="Succeeded" if phase == "Converged" else "Failed" if phase == "Diverged" else "",
    )


def role(name: str, template: Manifest, **fields: Any) -> RoleSpec:
    # The path lets Moorage write a scheduler name and a flavor's node selector into the template.
    return RoleSpec(name=name, template=template, path=("spec", name, "spec"), labels={ROLE: name}, **fields)
