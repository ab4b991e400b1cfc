"""Keeps a workload from starting while it has the annotation moorage.dev/hold. It keeps its place in its queue."""

from msgspec.structs import replace

from moorage.core.api import HELD, About, Annotator, Cause, Membership, hookimpl
from moorage.plugins.keys import key_annotator, parse_flag

_HELD = Cause(HELD, "it is held by its annotation moorage.dev/hold, and keeps its place until that is removed")


@hookimpl
def moorage_about() -> About:
    return About(rank=47)


@hookimpl
def moorage_annotators() -> list[Annotator]:
    return [key_annotator("hold", _with_hold)]


def _with_hold(membership: Membership, text: str) -> Membership:
    return replace(membership, obstacle=membership.obstacle or _HELD) if parse_flag(text) else membership
