"""The annotation that says what an admission changed in a job."""

import hashlib
from collections.abc import Sequence
from typing import Any

import msgspec

from moorage.core.framework.jobs import Manifest, Path
from moorage.core.model.admission import Grant
from moorage.core.model.job import UNDO
from moorage.core.paths import get_path


class Undo(msgspec.Struct):
    grants: str
    # Each field's path, its value before, and the number that it was set to, if it was one.
    fields: list[tuple[Path, Any, int | None]]


def digest(grants: Sequence[Grant]) -> str:
    facts = sorted((grant.role, grant.count, sorted(grant.flavors.items())) for grant in grants)
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:12]


def undo_of(job: Manifest) -> Undo | None:
    if (text := get_path(job, ("metadata", "annotations", UNDO))) is None:
        return None
    try:
        return msgspec.json.decode(text, type=Undo)
    except (msgspec.DecodeError, RecursionError):
        return Undo("", [])
