"""The evaluation of a tree: the operations and macros that decide which of their operands are evaluated."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from moorage.core.cel.budget import Budget
from moorage.core.cel.functions.lists import sort_by
from moorage.core.cel.functions.table import call, require
from moorage.core.cel.syntax import Node
from moorage.core.cel.values import (
    ABSENT,
    NUMBERS,
    TYPE_NAMES,
    CelError,
    List,
    Map,
    Optional,
    Type,
    Value,
    no_overload,
    type_name,
)

_TYPES = {name: Type(name) for name in TYPE_NAMES.values()}


class Scope(NamedTuple):
    """The variables that an expression sees, and the budget that it spends."""

    variables: dict[str, Value]
    budget: Budget

    def bind(self, name: Node, value: Value) -> "Scope":
        if name.operation != "name":
            raise CelError("a macro's variable must be a simple name")
        self.budget.spend(1)
        return Scope({**self.variables, name.value: value}, self.budget)


def evaluate(node: Node, scope: Scope) -> Value:
    """Return the value of a tree, or raise CelError or LimitError."""
    scope.budget.spend(1)
    return _OPERATIONS[node.operation](node, scope)


def _name(node: Node, scope: Scope) -> Value:
    if node.value not in scope.variables:
        if node.value in _TYPES:
            return _TYPES[node.value]
        raise CelError(f"undeclared reference to {node.value}")
    value = scope.variables[node.value]
    if type(value) is CelError:
        raise CelError(*value.args)
    return value


def _find(container: Value, key: Value, budget: Budget) -> tuple[()] | tuple[Value]:
    """Return what a map, a list or an optional of either has under a key. Other values have nothing."""
    budget.read(key)
    if type(container) is Optional:
        if not container.values:
            return ()
        container = container.values[0]
    if type(container) is Map:
        return container.find(key)
    if type(container) is not tuple:
        return ()
    if type(key) in NUMBERS and key % 1 == 0:
        return (container[int(key)],) if 0 <= key < len(container) else ()
    raise no_overload("index", container, key)


def _index(node: Node, scope: Scope) -> Value:
    container, key = evaluate(node.operands[0], scope), evaluate(node.operands[1], scope)
    found = _find(container, key, scope.budget)
    if node.operation == "[?]" or type(container) is Optional:
        return Optional(found)
    if not found:
        raise CelError(f"index out of bounds: {key}" if type(container) is tuple else f"no such key: {key}")
    return found[0]


def _has(scope: Scope, field: Node) -> bool:
    if field.operation != "[]":
        raise CelError("has() takes a field, as in has(a.b)")
    return bool(_find(evaluate(field.operands[0], scope), evaluate(field.operands[1], scope), scope.budget))


def _test(node: Node, scope: Scope) -> bool:
    value = evaluate(node, scope)
    if type(value) is not bool:
        raise CelError(f"no such overload: expected bool, not {type_name(value)}")
    return value


def _decide(decisive: bool, tests: Iterable[tuple[Node, Scope]]) -> bool:
    """Evaluate `||` (where true decides) or `&&`. An error counts only if no other operand decides."""
    errors = []
    for node, scope in tests:
        try:
            if _test(node, scope) is decisive:
                return decisive
        except CelError as error:
            scope.budget.spend(2 + node.height)
            errors.append(error.args)
    if errors:
        raise CelError(*errors[0])
    return not decisive


def _logic(node: Node, scope: Scope) -> bool:
    return _decide(node.operation == "||", ((operand, scope) for operand in node.operands))


def _conditional(node: Node, scope: Scope) -> Value:
    condition, then, otherwise = node.operands
    return evaluate(then if _test(condition, scope) else otherwise, scope)


def _optional(node: Node, scope: Scope) -> Optional:
    value = evaluate(node, scope)
    if type(value) is not Optional:
        raise CelError(f"no such overload: expected an optional, not {type_name(value)}")
    return value


def _list(node: Node, scope: Scope) -> List:
    items: list[Value] = []
    for item in node.operands:
        items += _optional(item.operands[0], scope).values if item.operation == "?" else (evaluate(item, scope),)
    return tuple(items)


def _map(node: Node, scope: Scope) -> Map:
    pairs = [pair for pair in _list(node, scope) if len(pair) == 2]
    scope.budget.read(tuple(key for key, _ in pairs))
    return Map(pairs)


def _call(node: Node, scope: Scope) -> Value:
    if macro := _MACROS.get((node.value, len(node.operands))):
        return macro(scope, *node.operands)
    require(node.value)
    return call(node.value, [evaluate(operand, scope) for operand in node.operands], scope.budget)


def _bind(scope: Scope, name: Node, definition: Node, body: Node) -> Value:
    try:
        value = evaluate(definition, scope)
    except CelError as error:
        # It is raised only where the variable is used.
        scope.budget.spend(2 + definition.height)
        value = CelError(*error.args)
    return evaluate(body, scope.bind(name, value))


def _or(scope: Scope, first: Node, second: Node) -> Optional:
    found = _optional(first, scope)
    return found if found.values else _optional(second, scope)


def _or_value(scope: Scope, first: Node, default: Node) -> Value:
    values = _optional(first, scope).values
    return values[0] if values else evaluate(default, scope)


def _opt_map(scope: Scope, source: Node, name: Node, body: Node) -> Optional:
    values = _optional(source, scope).values
    return Optional((evaluate(body, scope.bind(name, values[0])),)) if values else ABSENT


def _opt_flat_map(scope: Scope, source: Node, name: Node, body: Node) -> Optional:
    values = _optional(source, scope).values
    return _optional(body, scope.bind(name, values[0])) if values else ABSENT


def _rounds(scope: Scope, source: Node, *names: Node) -> Iterator[tuple[Value, Scope]]:
    """Yield each round of a loop: its first variable's value, and its scope.

    One variable takes a list's items or a map's keys. Two take the index or key, and the value.
    """
    container = evaluate(source, scope)
    if type(container) not in (tuple, Map):
        raise CelError(f"no such overload: expected a list or a map, not {type_name(container)}")
    for key, value in container.entries.values() if type(container) is Map else enumerate(container):
        if len(names) == 2:
            yield key, scope.bind(names[0], key).bind(names[1], value)
        else:
            item = key if type(container) is Map else value
            yield item, scope.bind(names[0], item)


def _all(scope: Scope, *operands: Node) -> bool:
    return _decide(False, ((operands[-1], inner) for _, inner in _rounds(scope, *operands[:-1])))


def _exists(scope: Scope, *operands: Node) -> bool:
    return _decide(True, ((operands[-1], inner) for _, inner in _rounds(scope, *operands[:-1])))


def _exists_one(scope: Scope, *operands: Node) -> bool:
    return len(_filter(scope, *operands)) == 1


def _filter(scope: Scope, *operands: Node) -> List:
    return tuple([item for item, inner in _rounds(scope, *operands[:-1]) if _test(operands[-1], inner)])


def _transformed(scope: Scope, loop: tuple[Node, ...], bodies: tuple[Node, ...]) -> list[tuple[Value, Value]]:
    """Return each round's first variable and the value of the last body. A body before that one is a filter."""
    return [
        (key, evaluate(bodies[-1], inner))
        for key, inner in _rounds(scope, *loop)
        if len(bodies) == 1 or _test(bodies[0], inner)
    ]


def _map_items(scope: Scope, *operands: Node) -> List:
    return tuple(value for _, value in _transformed(scope, operands[:2], operands[2:]))


def _transform_list(scope: Scope, *operands: Node) -> List:
    return tuple(value for _, value in _transformed(scope, operands[:3], operands[3:]))


def _transform_map(scope: Scope, *operands: Node) -> Map:
    return Map(_transformed(scope, operands[:3], operands[3:]))


def _transform_map_entry(scope: Scope, *operands: Node) -> Map:
    pairs: list[tuple[Value, Value]] = []
    for entries in _transform_list(scope, *operands):
        if type(entries) is not Map:
            raise no_overload("transformMapEntry", entries)
        scope.budget.read(entries)
        pairs += entries.entries.values()
    merged = Map(pairs)
    if len(merged) < len(pairs):
        raise CelError("insert failed: a key already exists")
    return merged


def _sort_by(scope: Scope, source: Node, name: Node, key: Node) -> List:
    return sort_by(scope.budget, _transformed(scope, (source, name), (key,)))


_OPERATIONS: dict[str, Callable[[Node, Scope], Value]] = {
    "literal": lambda node, _: node.value,
    "name": _name,
    "[]": _index,
    "[?]": _index,
    "&&": _logic,
    "||": _logic,
    "?:": _conditional,
    "list": _list,
    "map": _map,
    "call": _call,
}

# By name and number of operands, the receiver included.
_MACROS: dict[tuple[str, int], Callable[..., Value]] = {
    ("has", 1): _has,
    ("cel.bind", 3): _bind,
    (".or", 2): _or,
    (".orValue", 2): _or_value,
    (".optMap", 3): _opt_map,
    (".optFlatMap", 3): _opt_flat_map,
    (".all", 3): _all,
    (".all", 4): _all,
    (".exists", 3): _exists,
    (".exists", 4): _exists,
    (".exists_one", 3): _exists_one,
    (".exists_one", 4): _exists_one,
    (".existsOne", 3): _exists_one,
    (".existsOne", 4): _exists_one,
    (".filter", 3): _filter,
    (".map", 3): _map_items,
    (".map", 4): _map_items,
    (".transformList", 4): _transform_list,
    (".transformList", 5): _transform_list,
    (".transformMap", 4): _transform_map,
    (".transformMap", 5): _transform_map,
    (".transformMapEntry", 4): _transform_map_entry,
    (".transformMapEntry", 5): _transform_map_entry,
    (".sortBy", 3): _sort_by,
}
