"""Label selectors and node selector terms."""

import re
from collections.abc import Mapping
from typing import Literal

from moorage.core.model.base import Value

# The last is our own: the label's words spell one of the values, whatever the case and punctuation.
Operator = Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt", "Spells"]

_KEY = r"[A-Za-z0-9][-A-Za-z0-9_./]*"
_VALUE = r"[-A-Za-z0-9_.]*"
_CLAUSE = re.compile(
    rf"!\s*(?P<absent>{_KEY})"
    rf"|(?P<key>{_KEY})(?:\s*(?P<sign>==|=|!=|>|<)\s*(?P<value>{_VALUE})"
    rf"|\s+(?P<word>in|notin)\s*\((?P<values>[-A-Za-z0-9_.,\s]*)\))?"
)
_OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(("=", "==", "in"), "In"),
    **dict.fromkeys(("!=", "notin"), "NotIn"),
    ">": "Gt",
    "<": "Lt",
}


class Requirement(Value, frozen=True, cache_hash=True):
    """A test of one label."""

    key: str
    operator: Operator
    values: tuple[str, ...] = ()

    def accepts(self, value: str | None) -> bool:
        """Test the label's value, which is None where the label is absent."""
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
            case "Spells":
                return any(_spells(value or "", name) for name in self.values)
        found, bound = _int64(value), _int64(self.values[0] if len(self.values) == 1 else None)
        if found is None or bound is None:
            return False
        return found > bound if self.operator == "Gt" else found < bound

    @property
    def well_formed(self) -> bool:
        """Whether it has as many values as its operator takes."""
        if self.operator in ("Gt", "Lt"):
            return len(self.values) == 1 and _int64(self.values[0]) is not None
        return bool(self.values) == (self.operator in ("In", "NotIn", "Spells"))


class Selector(Value, frozen=True, cache_hash=True):
    """Matches labels that meet every requirement. With none, it matches all."""

    requirements: tuple[Requirement, ...] = ()

    @classmethod
    def of(cls, labels: Mapping[str, str]) -> "Selector":
        """Return the selector that demands these labels."""
        return cls(tuple(Requirement(key, "In", (value,)) for key, value in sorted(labels.items())))

    @classmethod
    def parse(cls, text: str) -> "Selector":
        """Read kubectl's syntax, such as `pool=gpu,zone in (a,b),!spot`."""
        clauses = re.split(r",(?![^()]*\))", text) if text.strip() else []
        return cls(tuple(_parse_clause(clause.strip()) for clause in clauses))

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(requirement.accepts(labels.get(requirement.key)) for requirement in self.requirements)


class NodeTerm(Value, frozen=True):
    """A NodeSelectorTerm. It decodes straight from Kubernetes JSON; `Nodes.matching` evaluates it."""

    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()

    def matches(self, name: str, labels: Mapping[str, str]) -> bool:
        """Test one node. A term that is empty or malformed matches none."""
        tests = [(each, labels.get(each.key)) for each in self.match_expressions]
        tests += [(each, name) for each in self.match_fields]
        return bool(tests) and all(each.well_formed and each.accepts(value) for each, value in tests)


def _int64(text: str | None) -> int | None:
    if text is None or len(text) > 63 or not re.fullmatch(r"[+-]?[0-9]+", text):
        return None
    return int(text) if -(2**63) <= int(text) < 2**63 else None


def _parse_clause(clause: str) -> Requirement:
    match = _CLAUSE.fullmatch(clause)
    if match is None:
        raise ValueError(f"cannot read {clause!r} as a label selector, such as pool=gpu or 'zone in (a,b)'")
    if match["absent"]:
        return Requirement(match["absent"], "DoesNotExist")
    if match["word"]:
        values = tuple(value.strip() for value in match["values"].split(","))
        return Requirement(match["key"], _OPERATORS[match["word"]], values)
    if not match["sign"]:
        return Requirement(match["key"], "Exists")
    requirement = Requirement(match["key"], _OPERATORS[match["sign"]], (match["value"],))
    if not requirement.well_formed:
        raise ValueError(f"{clause!r} needs a whole number after {match['sign']}")
    return requirement


def _spells(label: str, name: str) -> bool:
    """Each word of the name must be some consecutive words of the label, so a10 is no A100 and rtx4090 is RTX-4090."""
    words, wanted = (re.findall("[a-z0-9]+", text.lower()[:63]) for text in (label, name))
    runs = {"".join(words[first:end]) for end in range(len(words) + 1) for first in range(end)}
    return bool(wanted) and runs.issuperset(wanted)
