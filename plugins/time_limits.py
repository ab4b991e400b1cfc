"""Ends a workload when its moorage.dev/time-limit is up, and lets it use held room until then."""

from msgspec.structs import replace

from moorage.core.api import About, Annotator, Membership, hookimpl, parse_seconds
from moorage.plugins.keys import key_annotator

_LONGEST_DAYS = 3650


@hookimpl
def moorage_about() -> About:
    return About(rank=40)


@hookimpl
def moorage_annotators() -> list[Annotator]:
    return [key_annotator("time-limit", _with_limit)]


def _with_limit(membership: Membership, text: str) -> Membership:
    seconds = parse_seconds(text)
    if not 0 < seconds <= _LONGEST_DAYS * 86400:
        raise ValueError(f"{text!r} is not above 0 and at most {_LONGEST_DAYS}d")
    return replace(membership, time_limit=seconds)
