"""Carries another system's config file over into the settings of the plugin that takes its place."""

import copy
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import msgspec

from moorage.core.errors import FieldError, MoorageError
from moorage.core.framework.takeover import Difference
from moorage.core.paths import get_path, set_path


def honoured(
    settings: dict[str, Any], load: Callable[[dict[str, Any]], object]
) -> tuple[dict[str, Any], list[Difference]]:
    """Return the settings without those that `load` refuses, and a difference for each of those."""
    settings, differences = copy.deepcopy(settings), list[Difference]()
    while True:
        try:
            load(copy.deepcopy(settings))
        except FieldError as error:
            field, _, why = re.sub(r"^plugins\.[^.]+\.settings[.:] ?", "", str(error)).partition(": ")
            path = tuple(int(step) if step.isdecimal() else step for step in re.findall(r"[^.[\]]+", field))
            if not (path and isinstance(parent := get_path(settings, path[:-1]), dict) and path[-1] in parent):
                raise MoorageError(f"its config file cannot be read: {error}") from None
            set_path(settings, path, None)
            why = "Moorage has no counterpart of this flag" if field.startswith("--") else why
            differences.append(Difference(f"setting {field}", why, blocks=True))
        else:
            return settings, differences


def unequal(
    theirs: Mapping[str, Any], ours: Mapping[str, Any], own: Collection[str], above: str = ""
) -> Iterator[Difference]:
    """Yield the settings in which the running Moorage differs from the other system, but for Moorage's `own`."""
    for name in sorted({*theirs, *ours}.difference(own)):
        wanted, present = theirs.get(name), ours.get(name)
        if isinstance(wanted, dict) and isinstance(present, dict):
            yield from unequal(wanted, present, (), f"{above}{name}.")
        elif wanted != present:
            before, after = (msgspec.json.encode(each).decode() for each in (wanted, present))
            what = f"it is {before}, and Moorage runs with {after}; --values prints what to give Moorage's chart"
            yield Difference(f"setting {above}{name}", what, blocks=True)
