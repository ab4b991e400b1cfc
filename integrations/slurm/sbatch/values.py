"""The values of sbatch's options. Each reader raises ValueError, saying what it expected."""

import re
from fractions import Fraction

from moorage.core.model.quantity import parse_amount
from moorage.integrations.slurm.pod import hostlists
from moorage.integrations.slurm.request import Alarm, Export
from moorage.integrations.slurm.sbatch.words import shown

MIB = 2**20
MOST_BYTES = 2**50
MOST_CPUS = 65_533
_MOST_ALARM_SECONDS = 65_535
_LAST_SIGNAL = 64

_NUMBER = "[0-9]{1,9}"
_UNITS = {"K": 2**10, "": MIB, "M": MIB, "G": 2**30, "T": 2**40}

# Linux's numbers, as the pods run there whatever the submitter's system.
_SIGNALS = {
    "HUP": 1, "INT": 2, "QUIT": 3, "ABRT": 6, "KILL": 9, "USR1": 10, "USR2": 12, "PIPE": 13, "ALRM": 14, "TERM": 15,
    "CHLD": 17, "CONT": 18, "STOP": 19, "TSTP": 20, "TTIN": 21, "TTOU": 22, "URG": 23, "XCPU": 24,
}  # fmt: skip


def whole_number(text: str) -> int:
    if not re.fullmatch(rf" *\+?{_NUMBER}", text):
        raise ValueError("expected a whole number of up to nine digits")
    return int(text)


def count(text: str) -> int:
    if number := whole_number(text):
        return number
    raise ValueError("must be at least 1")


def cpus(text: str) -> Fraction:
    """Read a count, or kjob's 500m or 1.5."""
    fractional = re.fullmatch(rf"{_NUMBER}(m|\.[0-9]{{1,3}})", text)
    amount = Fraction(parse_amount("cpu", text), 1000) if fractional else Fraction(whole_number(text))
    if not 0 < amount <= MOST_CPUS:
        raise ValueError(f"must be above 0 and at most {MOST_CPUS:,}")
    return amount


def node_counts(text: str) -> list[range]:
    """Read the sizes that a job will accept: 2, 2-4, or a list such as 1,2,4-16:4."""
    sizes = []
    for part in text.split(","):
        match = re.fullmatch(rf" *({_NUMBER}k?)(?:-({_NUMBER}k?)(?::({_NUMBER}))?)? *", part.lower())
        if not match:
            raise ValueError("expected a number of nodes, or a range such as 2-4")
        least, most = (int(end.rstrip("k")) * (1024 if "k" in end else 1) for end in (match[1], match[2] or match[1]))
        if most < least:
            raise ValueError("the range runs backwards")
        sizes.append(range(max(least, 1), count(str(most)) + 1, count(match[3] or "1")))
    return sizes


def mebibytes(text: str) -> int:
    """Read Slurm's units, which are binary and default to M, or kjob's 4Gi. Round up, as Slurm counts in MiB."""
    if match := re.fullmatch(r" *\+?([0-9]{1,18})(?:([KMGT])B?)?", text, re.IGNORECASE | re.ASCII):
        size = int(match[1]) * _UNITS[(match[2] or "").upper()]
    elif re.fullmatch(r"[0-9]{1,18}(\.[0-9]{1,9})?[KMGT]i", text):
        size = parse_amount("memory", text)
    else:
        raise ValueError("expected a whole number with K, M, G or T, such as 1500M")
    if size > MOST_BYTES:
        raise ValueError("must be at most 1024T")
    return -(-size // MIB)


def signal_number(text: str) -> int:
    name = text.upper().removeprefix("SIG")
    number = int(text) if re.fullmatch(_NUMBER, text) else _SIGNALS.get(name, 0)
    if not 0 < number <= _LAST_SIGNAL:
        raise ValueError(f"the signal is a number up to {_LAST_SIGNAL}, or one of {', '.join(_SIGNALS)}")
    return number


def alarm(text: str) -> Alarm:
    match = re.fullmatch(rf"(?:(R?B?R?):)?(?:({_NUMBER})|(?:SIG)?([A-Z12]+))(?:@({_NUMBER}))?", text.upper())
    if not match:
        raise ValueError("expected [B:]signal[@seconds], such as B:USR1@90")
    signal, seconds = signal_number(match[2] or match[3]), int(match[4] or 60)
    if seconds > _MOST_ALARM_SECONDS:
        raise ValueError(f"the signal comes at most {_MOST_ALARM_SECONDS:,} seconds before the limit")
    return Alarm(signal, seconds, to_script="B" in (match[1] or ""))


def appends(text: str) -> bool:
    if text[:1].lower() not in ("a", "t"):
        raise ValueError("expected append or truncate")
    return text[0].lower() == "a"


def requeue_mode(text: str) -> str:
    if text.lower() not in ("", "expedite"):
        raise ValueError("takes no value but expedite")
    return text.lower()


def exclusive_mode(text: str) -> None:
    if text:
        raise ValueError("a job cannot share its machines with some jobs and not others; use plain --exclusive")


def file_pattern(text: str) -> str:
    return "/dev/null" if text.lower() == "none" else text


def hosts(text: str) -> tuple[str, ...]:
    if "/" in text:
        raise ValueError("a file of hosts is not read; list them, as in gpu[01-04]")
    return tuple(dict.fromkeys(hostlists.expand(text)))


def export(text: str) -> Export:
    if text.upper() in ("NONE", "NIL"):
        return Export()
    everything, names, values = False, [], {}
    # A comma inside quotes separates nothing, and the quotes stay in the value.
    for item in re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", text):
        name, equals, value = item.partition("=")
        if item.upper() == "ALL":
            everything = True
        elif item.upper() in ("NONE", "NIL"):
            continue
        elif not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]*", name):
            raise ValueError(f"'{shown(name)}' is not the name of a variable")
        elif equals:
            values[name] = value
        else:
            names.append(name)
    return Export(everything, tuple(dict.fromkeys(names)), values)
