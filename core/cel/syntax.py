"""The parser, which turns an expression into a tree."""

from collections.abc import Callable
from typing import NamedTuple

from moorage.core.cel.tokens import Token, tokenize
from moorage.core.cel.values import CelError, Value, as_int

# Kubernetes' limit, in bytes.
_LONGEST = 10 * 1024
# The parser and all that walks a tree are recursive. This keeps them well within Python's stack.
_DEEPEST = 64
_PRECEDENCE = {
    operator: level
    for level, operators in enumerate(["||", "&&", "== != < <= > >= in", "+ -", "* / %"], start=1)
    for operator in operators.split()
}
_NAMESPACES = ("cel", "lists", "optional", "sets", "strings")


class Node(NamedTuple):
    """One operation, and its operands.

    The operation is `literal` or `name` (with a value); `[]` or `[?]` (`a.b` is `a["b"]`); `&&`, `||` or `?:`;
    `list`, `map` or `?` (an optional item of either); or `call`. A call's value is the operator or the function.
    A method's name begins with a dot, and its receiver is the first operand. A macro is a call like any other.
    """

    operation: str
    value: Value
    operands: tuple["Node", ...]
    height: int


def parse(text: str) -> Node:
    """Return the tree of an expression, or raise CelError."""
    if len(text) > _LONGEST or len(text.encode(errors="replace")) > _LONGEST:
        raise CelError("the expression is longer than 10 KiB")
    parser = _Parser(tokenize(text))
    tree = parser.expression()
    parser.expect("end")
    return tree


def _check_depth(depth: int) -> int:
    if depth > _DEEPEST:
        raise CelError("the expression is nested too deeply")
    return depth


def _node(operation: str, *operands: Node, value: Value = None) -> Node:
    return Node(operation, value, operands, _check_depth(1 + max((each.height for each in operands), default=0)))


class _Parser:
    """A recursive descent, with one method for each level of CEL's grammar."""

    def __init__(self, tokens: list[Token]) -> None:
        self._tokens = tokens[::-1]
        self._depth = 0

    def expect(self, kind: str) -> Value:
        if self._tokens[-1].kind != kind:
            raise CelError(f"syntax error at character {self._tokens[-1].position + 1}")
        return self._tokens.pop().value

    def _take(self, kind: str) -> bool:
        found = self._tokens[-1].kind == kind
        if found:
            self._tokens.pop()
        return found

    def expression(self) -> Node:
        self._depth = _check_depth(self._depth + 1)
        tree = self._binary(1)
        if self._take("?"):
            then = self._binary(1)
            self.expect(":")
            tree = _node("?:", tree, then, self.expression())
        self._depth -= 1
        return tree

    def _binary(self, lowest: int) -> Node:
        left = self._unary()
        while (level := _PRECEDENCE.get(operator := self._tokens[-1].kind, 0)) >= lowest:
            self._depth = _check_depth(self._depth + 1)
            # A run of `||` or `&&` is one node, so that a long list of alternatives is not deep.
            operands = [left]
            while self._take(operator):
                operands.append(self._binary(level + 1))
                if operator not in ("&&", "||"):
                    left = _node("call", *operands, value=operator)
                    break
            else:
                left = _node(operator, *operands)
            self._depth -= 1
        return left

    def _unary(self) -> Node:
        operator = "!" if self._tokens[-1].kind == "!" else "-"
        count = 0
        while self._take(operator):
            count += 1
        if operator == "-" and count % 2 and type(self._tokens[-1].value) in (int, float):
            # The sign is part of the literal: the least int has no positive counterpart.
            self._tokens[-1] = self._tokens[-1]._replace(value=-self._tokens[-1].value)
            count = 0
        operand = self._member()
        return _node("call", operand, value=operator) if count % 2 else operand

    def _member(self) -> Node:
        tree = self._primary()
        while True:
            if self._take("["):
                tree = _node("[?]" if self._take("?") else "[]", tree, self.expression())
                self.expect("]")
            elif self._take("."):
                optional = self._take("?")
                name = self.expect("name")
                if optional or not self._take("("):
                    tree = _node("[?]" if optional else "[]", tree, _node("literal", value=name))
                elif tree.operation == "name" and tree.value in _NAMESPACES:
                    tree = _node("call", *self._items(")", self.expression), value=f"{tree.value}.{name}")
                else:
                    tree = _node("call", tree, *self._items(")", self.expression), value=f".{name}")
            else:
                return tree

    def _primary(self) -> Node:
        if self._tokens[-1].kind == "literal":
            value = self.expect("literal")
            return _node("literal", value=as_int(value) if type(value) is int else value)
        if self._take("("):
            tree = self.expression()
            self.expect(")")
            return tree
        if self._take("["):
            return _node("list", *self._items("]", self._element))
        if self._take("{"):
            return _node("map", *self._items("}", self._entry))
        self._take(".")
        name = self.expect("name")
        if self._take("("):
            return _node("call", *self._items(")", self.expression), value=name)
        return _node("name", value=name)

    def _items(self, closing: str, item: Callable[[], Node]) -> list[Node]:
        items = []
        while not self._take(closing):
            items.append(item())
            if not self._take(","):
                self.expect(closing)
                break
        return items

    def _element(self) -> Node:
        return _node("?", self.expression()) if self._take("?") else self.expression()

    def _entry(self) -> Node:
        """Parse an entry of a map as a list of its key and its value, which may be optional."""
        optional = self._take("?")
        key = self.expression()
        self.expect(":")
        value = self.expression()
        return _node("list", key, _node("?", value) if optional else value)
