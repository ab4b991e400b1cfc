"""What a plan to leave is made of."""

from typing import Any, NamedTuple

from moorage.core.fold.jobs.mutations import Mutation
from moorage.core.model.meta import Meta
from moorage.core.model.objects import Kind


class Step(NamedTuple):
    kind: Kind[Any]
    target: Meta
    action: str
    # It is made on the live object until it changes nothing more. None deletes the object.
    change: Mutation | None = None


class Left(NamedTuple):
    """Something that stays as it is."""

    object: str
    why: str


def title(kind: str, target: Meta) -> str:
    return f"{kind} {target.key}"
