"""Reads the values of --dependency, --kill-on-invalid-dep, --nice and --begin."""

import re
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta

from moorage.core.errors import MoorageError, did_you_mean
from moorage.integrations.slurm.request import Awaited, Dependency, parse_array

_TYPES = ("after", "afterany", "afterok", "afternotok", "aftercorr", "afterburstbuffer")
_BRACKETS = re.compile(r"\[[^][]*\]")
_ID = re.compile(r"(0*[1-9][0-9]{0,9})(?:_(\*|[0-9]+|\[[^]]*\]))?(?:\+([0-9]{1,7}))?")
_NICEST = 2147483645
_UNITS = {"": 1, "seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_CLOCK = re.compile(r"([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))? ?(am|pm)?$")
_EXPECTED_TIME = "expected a time such as 16:00, now+2hours, tomorrow or 2027-05-10T08:00"


def dependency(text: str) -> Dependency:
    if "," in _BRACKETS.sub("", text) and "?" in text:
        raise MoorageError("join its terms with commas, for all of them, or with ?, for any one, but not with both")
    words = _split(text.lower(), ",?") if text not in ("", "0") else []
    terms = tuple(term for word in words if word != "singleton" for term in _terms(word))
    return Dependency(terms, needs_one="?" in text, singleton="singleton" in words)


def _split(text: str, separators: str) -> list[str]:
    """Those between brackets are part of a list of indexes."""
    return re.split(rf"[{separators}](?![-0-9,:]{{0,4096}}\])", text)


def _terms(word: str) -> Iterator[Awaited]:
    kind, _, rest = (f"afterany:{word}" if word[:1].isdigit() else word).partition(":")
    if kind not in _TYPES or (word[:1].isdigit() and ":" in _BRACKETS.sub("", word)):
        raise MoorageError(f"expected a term such as afterok:123, or singleton{did_you_mean(kind[:40], _TYPES)}")
    for each in _split(rest, ":"):
        if not (match := _ID.fullmatch(each)):
            raise MoorageError(f"{kind} needs a job's id, and has {each[:40]!r}; sbatch --parsable prints just the id")
        if match[3] and kind != "after":
            raise MoorageError(f"only after takes a delay, and {kind} would not wait for it; use after or --begin")
        indexes = parse_array(match[2].strip("[]")).indexes if match[2] not in (None, "*") else [None]
        yield from (Awaited(kind, int(match[1]), index, int(match[3] or 0)) for index in indexes)


def kills_if_invalid(text: str) -> bool:
    if text.lower() not in ("yes", "no"):
        raise MoorageError("expected yes or no")
    return text.lower() == "yes"


def nice(text: str) -> int:
    if re.fullmatch("-0*[1-9][0-9]*", text):
        raise MoorageError("it cannot be negative; --priority names a class with a higher priority")
    if not re.fullmatch(r"(\+?[0-9]{1,10})?", text) or int(text or 0) > _NICEST:
        raise MoorageError(f"expected a number from 0 to {_NICEST}")
    return int(text or 100)


def checked_begin(text: str) -> str:
    """Return --begin as it is, for `begin_time` to read once the time of submission is known."""
    begin_time(text, datetime(2028, 1, 1, tzinfo=UTC))
    return text


def begin_time(text: str, now: datetime) -> datetime:
    """Return the time that --begin means. One without a date is the next such time, in the zone of `now`."""
    text = text.strip().lower()
    try:
        if match := re.fullmatch(r"(?:now(?:\+([0-9]{1,9}) ?([a-z]*))?)?", text):
            unit = match[2] or ""
            return now + timedelta(seconds=int(match[1] or 0) * _UNITS[unit and unit.removesuffix("s") + "s"])
        wall = _wall_clock(text, now.replace(tzinfo=None))
        # The machine's own zone knows whether summer time has begun by then.
        return wall.astimezone() if now.utcoffset() == now.astimezone().utcoffset() else wall.replace(tzinfo=now.tzinfo)
    except (KeyError, ValueError, OverflowError):
        raise MoorageError(_EXPECTED_TIME) from None


def _wall_clock(text: str, now: datetime) -> datetime:
    clock = time()
    if text in _NAMED_HOURS:
        text, clock = "", time(_NAMED_HOURS[text])
    elif match := _CLOCK.search(text):
        hour = int(match[1])
        if match[4] and not 1 <= hour <= 12:
            raise ValueError(text)
        hour = hour % 12 + 12 * (match[4] == "pm") if match[4] else hour
        text, clock = text[: match.start()].rstrip("t- "), time(hour, int(match[2]), int(match[3] or 0))
    if text:
        return datetime.combine(_date(text, now.date()), clock)
    today = datetime.combine(now.date(), clock)
    return today if today > now else today + timedelta(days=1)


def _date(text: str, today: date) -> date:
    if text in ("today", "tomorrow"):
        return today + timedelta(days=text == "tomorrow")
    if match := re.fullmatch(r"([0-9]{2})[/.]?([0-9]{2})(?:[/.]?([0-9]{2}))?", text):
        month, day = int(match[1]), int(match[2])
        year = 2000 + int(match[3]) if match[3] else today.year + ((month, day) < (today.month, today.day))
        return date(year, month, day)
    if not re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text):
        raise ValueError(text)
    return date.fromisoformat(text)
