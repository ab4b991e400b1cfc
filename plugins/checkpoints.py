"""Reads when a workload saves its work. What is saved is not lost by an eviction, so that makes it a cheaper victim."""

from datetime import datetime

from msgspec.structs import replace

from moorage.core.api import About, Annotator, Membership, hookimpl, parse_seconds
from moorage.plugins.keys import key_annotator


@hookimpl
def moorage_about() -> About:
    return About(rank=45)


@hookimpl
def moorage_annotators() -> list[Annotator]:
    return [key_annotator("checkpoint-interval", _with_interval), key_annotator("last-checkpoint", _with_last)]


def _with_interval(membership: Membership, text: str) -> Membership:
    return replace(membership, checkpoint_interval=parse_seconds(text))


def _with_last(membership: Membership, text: str) -> Membership:
    """A number or a duration counts from the epoch, which is where a simulation begins."""
    try:
        return replace(membership, last_checkpoint=parse_seconds(text))
    except ValueError:
        pass
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        time = None
    if time is None or time.tzinfo is None:
        raise ValueError(f"{text[:64]!r} is not a time with a zone, such as 2026-03-01T14:20:00Z")
    return replace(membership, last_checkpoint=time.timestamp())
