"""Says which differences between two listings of an API could break code that was written for the older."""

import ast
from itertools import zip_longest
from typing import NamedTuple

_CALLABLE = ("function", "method", "classmethod", "constructor", "tuple", "hook")


class _Parameter(NamedTuple):
    # None for one that is given by keyword alone.
    position: int | None
    by_keyword: bool
    default: str | None
    # The members of its union. None where it has no type of its own.
    types: frozenset[str] | None


def parsed(text):
    return dict(line.split(" ", 1) for line in text.splitlines() if not line.startswith("#"))


def incompatibilities(old, new):
    for name, line in old.items():
        if name not in new:
            # What is no longer abstract is easier to subclass.
            yield from () if line == "abstract" else [f"{name}: it was removed"]
        elif name == "api.Record.event":
            # The docs say that later releases may add kinds of event.
            as_aliases = (each.replace("attribute", "alias", 1) for each in (line, new[name]))
            yield from (f"{name}: {problem}" for problem in _changes(*as_aliases))
        elif line != new[name]:
            yield from (f"{name}: {problem}" for problem in _changes(line, new[name]))
    for name in new.keys() - old.keys():
        if new[name] == "abstract" and name.rsplit(".", 2)[0] in old:
            yield f"{name.removesuffix('.abstract')}: subclasses must now define it"


def _changes(old, new):
    (sort, _, before), (new_sort, _, after) = old.partition(" "), new.partition(" ")
    if sort != new_sort or before.startswith("async ") != after.startswith("async "):
        yield f"it was `{old}` and is `{new}`"
    elif sort in _CALLABLE:
        yield from _call_changes(sort, _definition(before), _definition(after))
    elif sort == "class":
        yield from (f"it is no longer a {base}" for base in before.split() if base not in after.split())
    elif sort != "alias" or not _union(_expression(before)) <= _union(_expression(after)):
        yield f"it was {before} and is {after}"


def _call_changes(sort, old, new):
    before, after = _parameters(old.args), _parameters(new.args)
    for name, parameter in before.items():
        if name in after:
            yield from (f"the parameter {name} {problem}" for problem in _parameter_changes(parameter, after[name]))
        else:
            yield f"the parameter {name} was removed or renamed"
    for name in (name for name in after if name not in before and not name.startswith("*")):
        if sort == "tuple":
            yield f"the new field {name} breaks code that unpacks it"
        # A plugin names just the arguments of a hook that it wants.
        elif sort != "hook" and after[name].default is None:
            yield f"the new parameter {name} is required"
        elif "*" in before and after[name].position is not None:
            yield f"the new parameter {name} takes an argument from the variable ones"
    # It is the plugin that returns from a hook, so that may come to allow more; anything else may promise more.
    gave, gives = (_union(each.returns) or frozenset() for each in (old, new))
    if sort == "hook":
        gave, gives = (_union(getattr(each.returns, "slice", each.returns)) for each in (new, old))
    if gave and not (gives and gives <= gave):
        yield f"it returned {ast.unparse(old.returns)} and returns {new.returns and ast.unparse(new.returns)}"


def _parameter_changes(old, new):
    if old.position is not None and old.position != new.position:
        yield "is now given by keyword alone" if new.position is None else "was moved"
    if old.by_keyword and not new.by_keyword:
        yield "can no longer be given by keyword"
    if old.default is not None and old.default != new.default:
        yield "is now required" if new.default is None else f"had the default {old.default} and has {new.default}"
    if old.types and new.types and (lost := old.types - new.types):
        yield f"no longer takes {' or '.join(sorted(lost))}"


def _definition(signature):
    return ast.parse(f"def f{signature.removeprefix('async ')}: pass").body[0]


def _expression(text):
    return ast.parse(text, mode="eval").body


def _parameters(arguments):
    def described(argument, position, by_keyword, default):
        return _Parameter(position, by_keyword, default and ast.unparse(default), _union(argument.annotation))

    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = dict(zip_longest(reversed(positional), reversed(arguments.defaults)))
    found = {
        each.arg: described(each, at, each in arguments.args, defaults[each]) for at, each in enumerate(positional)
    }
    for each, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        found[each.arg] = described(each, None, True, default)
    variable = {"*": arguments.vararg, "**": arguments.kwarg}
    return found | {stars: described(each, None, False, None) for stars, each in variable.items() if each}


def _union(node):
    if isinstance(node, ast.BinOp):
        return _union(node.left) | _union(node.right)
    return node and frozenset([ast.unparse(node)])
