"""One placement rule: the path that it gives an application."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from moorage.integrations.shared.configs import go_pattern
from moorage.integrations.yunikorn.identity import User
from moorage.integrations.yunikorn.keys import ROOT
from moorage.integrations.yunikorn.schema import Filter, Rule

_SPECIAL = re.compile(r"[\^$*+?()\[{}|]")


class Application(NamedTuple):
    """What a placement rule is given.

    Attributes:
        queue: The queue that its first pod asks for.
        tags: What its namespace gives.
    """

    user: User
    queue: str
    tags: Mapping[str, str]


def check_rule(rule: Rule, where: str) -> None:
    if (name := rule.name.lower()) not in ("provided", "user", "fixed", "tag"):
        raise ValueError(f"{where}.name: expected provided, user, fixed or tag")
    if name in ("fixed", "tag") and not rule.value:
        raise ValueError(f"{where}.value: a {name} rule needs one")
    if rule.filter.type.lower() not in ("", "allow", "deny"):
        raise ValueError(f"{where}.filter.type: expected allow or deny")
    for field, names in (("users", rule.filter.users), ("groups", rule.filter.groups)):
        try:
            _matches(names, [""])
        except ValueError as error:
            raise ValueError(f"{where}.filter.{field}: {error}") from None
    if rule.parent:
        check_rule(rule.parent, f"{where}.parent")


def fixed_path(rule: Rule) -> str:
    """Return the path that a rule always gives, or nothing if that depends on the application."""
    if rule.name.lower() != "fixed":
        return ""
    if f"{(path := rule.value.lower())}.".startswith(f"{ROOT}."):
        return path
    parent = fixed_path(rule.parent) if rule.parent else ROOT
    return parent and f"{parent}.{path}"


def path_by(rule: Rule, application: Application, is_leaf: Callable[[str], bool | None]) -> str:
    """Return nothing to leave it to the next rule, or raise ValueError to reject it.

    `is_leaf` gives None for a queue that the file does not have.
    """
    name = rule.name.lower()
    tag = application.tags.get(rule.value.lower(), "")
    path = {"provided": application.queue, "user": application.user.user, "fixed": rule.value, "tag": tag}[name].lower()
    if not (path and _allows(rule.filter, application.user)):
        return ""
    if name == "user" or not (path.startswith(f"{ROOT}.") or (name, path) == ("fixed", ROOT)):
        parent = path_by(rule.parent, application, is_leaf) if rule.parent else ROOT
        if not parent:
            return ""
        if is_leaf(parent):
            raise ValueError(f"a parent rule gives {parent}, which is a leaf")
        path = f"{parent}.{path if name == 'fixed' else path.replace('.', '_dot_')}"
    return path if rule.create or is_leaf(path) is not None else ""


def _allows(given: Filter, who: User) -> bool:
    named = not (given.users or given.groups) or _matches(given.users, [who.user]) or _matches(given.groups, who.groups)
    return named != (given.type.lower() == "deny")


def _matches(listed: Sequence[str], names: Sequence[str]) -> bool:
    if len(listed) == 1 and _SPECIAL.search(listed[0]):
        return any(map(go_pattern(listed[0]), names))
    return any(name in listed for name in names)
