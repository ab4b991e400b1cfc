"""Reads Moorage's own keys. It is no plugin itself."""

from collections.abc import Callable

from msgspec.structs import replace

from moorage.core.api import INVALID_WORKLOAD, Annotator, Cause, Membership, Pod

PREFIX = "moorage.dev/"
REQUIRE_QUEUE = "moorage.dev/require-queue"


def key_annotator(name: str, apply: Callable[[Membership, str], Membership], *, label: bool = False) -> Annotator:
    """Return an annotator that reads the annotation, or the label, `moorage.dev/<name>`.

    `apply` raises ValueError for a malformed value. That, or a key in the wrong place, holds the workload back.
    """
    key = PREFIX + name

    def annotate(pod: Pod, membership: Membership) -> Membership:
        value = (pod.labels if label else pod.annotations).get(key)
        try:
            if value is None:
                raise ValueError(f"it must be {'a label' if label else 'an annotation'}")
            return apply(membership, value.strip())
        except ValueError as error:
            cause = Cause(INVALID_WORKLOAD, f"pod {pod.name} has a bad {key}: {error}")
            return replace(membership, obstacle=membership.obstacle or cause)

    return Annotator(annotate, key)


def parse_flag(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(f"{text[:64]!r} is neither true nor false")
    return text.lower() == "true"
