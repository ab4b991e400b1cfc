"""All that public_api.txt lists has been released, and must go on working."""

import sys
from types import ModuleType

import pytest

from moorage.core import api
from tests.support.api_changes import incompatibilities, parsed
from tests.support.api_listing import LISTING, Describer, current, documented, update

IMPORTS = """
import abc, enum, msgspec, os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol
"""


def test_the_api_is_compatible_with_its_listing():
    assert list(incompatibilities(parsed(LISTING.read_text()), current())) == []


def test_nothing_is_stable_that_is_not_listed():
    assert current() == parsed(LISTING.read_text()), "if it is meant to last, run `python -m tests.support.api_listing`"


def test_every_name_for_plugins_is_documented_as_either_stable_or_provisional():
    assert sorted(documented("Stable") + documented("Provisional")) == sorted(api.__all__)


@pytest.fixture
def described(monkeypatch):
    def describe(source):
        """All of its names are exported but `Inner`, and `hook` is a hook."""
        module, describer = ModuleType("sample"), Describer("sample")
        monkeypatch.setitem(sys.modules, "sample", module)
        exec(IMPORTS, vars(module))
        imported = {*vars(module), "Inner"}
        exec(source, vars(module))
        for name in (name for name in vars(module) if name not in imported and not name.startswith("_")):
            if name == "hook":
                describer.add_method(name, "hook", module.hook)
            else:
                describer.add(name, getattr(module, name))
        return describer.lines()

    return describe


STRUCT = "class C(msgspec.Struct): "
DATA = "@dataclass\nclass C: "
TUPLE = "class C(NamedTuple): "
ENUM = "class C(enum.Enum): "
PLAIN = "class C:\n "
ABSTRACT = "class C(abc.ABC):\n "
INNER = "\ndef f() -> Inner: ..."

INCOMPATIBLE = {
    "a name goes": ("def f(): ...", "", "f: it was removed"),
    "a constant changes": ("N = 1", "N = 2", "it was 1 and is 2"),
    "a function becomes a constant": ("def f(): ...", "f = 1", "is `value 1`"),
    "a function becomes a coroutine": ("def f(): ...", "async def f(): ...", "async"),
    "a parameter goes": ("def f(a, b=1): ...", "def f(a): ...", "b was removed"),
    "a parameter is renamed": ("def f(a=1): ...", "def f(b=1): ...", "a was removed or renamed"),
    "parameters swap": ("def f(a, b): ...", "def f(b, a): ...", "a was moved"),
    "an optional one comes first": ("def f(a=1): ...", "def f(b=1, a=1): ...", "a was moved"),
    "a required parameter comes": ("def f(a): ...", "def f(a, b): ...", "b is required"),
    "a required keyword comes": ("def f(a): ...", "def f(a, *, b): ...", "b is required"),
    "a parameter needs its keyword": ("def f(a): ...", "def f(*, a): ...", "by keyword alone"),
    "a parameter loses its keyword": ("def f(a): ...", "def f(a, /): ...", "no longer be given by keyword"),
    "a default goes": ("def f(a=None): ...", "def f(a): ...", "a is now required"),
    "a default changes": ("def f(*, a=1): ...", "def f(*, a=2): ...", "had the default 1 and has 2"),
    "variable arguments go": ("def f(*a): ...", "def f(): ...", "* was removed"),
    "variable keywords go": ("def f(**a): ...", "def f(): ...", "** was removed"),
    "variable arguments shift": ("def f(*a): ...", "def f(b=1, *a): ...", "from the variable ones"),
    "a parameter takes less": ("def f(a: int | str): ...", "def f(a: int): ...", "no longer takes str"),
    "a choice goes": ("def f(a: Literal['x', 'y']): ...", "def f(a: Literal['x']): ...", "no longer takes 'y'"),
    "a result may be None": ("def f() -> int: ...", "def f() -> int | None: ...", "returns int | None"),
    "an alias loses a member": ("A = int | str | bytes", "A = int | str", "and is int | str"),
    "a struct's field goes": (STRUCT + "a: int; b: int = 0", STRUCT + "a: int", "C.b: it was removed"),
    "a struct's fields swap": (STRUCT + "a: int; b: int", STRUCT + "b: int; a: int", "a was moved"),
    "a struct needs a new field": (STRUCT + "a: int", STRUCT + "a: int; b: int", "b is required"),
    "a struct's default changes": (STRUCT + "a: object = []", STRUCT + "a: object = {}", "default [] and has {}"),
    "a field changes its type": (DATA + "a: int", DATA + "a: str", "C.a: it was int and is str"),
    "a callback is given more": (DATA + "a: Callable[[int], int]", DATA + "a: Callable[[int, str], int]", "C.a: it"),
    "a factory changes": (
        DATA + "a: object = field(default_factory=list)",
        DATA + "a: object = field(default_factory=dict)",
        "default [] and has {}",
    ),
    "a tuple grows": (TUPLE + "a: int", TUPLE + "a: int; b: int = 0", "unpacks"),
    "a tuple becomes a dataclass": (TUPLE + "a: int", DATA + "a: int", "no longer a tuple"),
    "a member goes": (ENUM + "A = 1; B = 2", ENUM + "A = 1", "C.B: it was removed"),
    "a member's value changes": (ENUM + "A = 1", ENUM + "A = 2", "C.A: it was 1 and is 2"),
    "a method goes": (PLAIN + "def m(self): ...", PLAIN + "def _m(self): ...", "C.m: it was removed"),
    "a method needs more": (PLAIN + "def m(self): ...", PLAIN + "def m(self, a): ...", "a is required"),
    "iteration goes": (PLAIN + "def __iter__(self): ...", PLAIN + "pass", "C.__iter__: it was removed"),
    "a constructor needs more": (PLAIN + "pass", PLAIN + "def __init__(self, a): ...", "a is required"),
    "a property becomes a method": (PLAIN + "@property\n def m(self): ...", PLAIN + "def m(self): ...", "is `method"),
    "a class method needs an instance": (PLAIN + "@classmethod\n def m(c): ...", PLAIN + "def m(c): ...", "is `method"),
    "an inherited method goes": ("class _B:\n def m(self): ...\nclass C(_B): ...", PLAIN + "pass", "C.m: it was"),
    "an abstract method comes": (ABSTRACT + "pass", ABSTRACT + "@abc.abstractmethod\n def m(self): ...", "must now"),
    "a method becomes abstract": (
        ABSTRACT + "def m(self): ...",
        ABSTRACT + "@abc.abstractmethod\n def m(self): ...",
        "C.m: subclasses must now define it",
    ),
    "a protocol grows": ("class C(Protocol): ...", "class C(Protocol):\n def m(self): ...", "C.m: subclasses must"),
    "an error changes its base": ("class C(ValueError): ...", "class C(Exception): ...", "no longer a ValueError"),
    "a class that is only returned changes": (
        "class Inner(msgspec.Struct): a: int" + INNER,
        "class Inner(msgspec.Struct): b: int" + INNER,
        "reached.Inner.a: it was removed",
    ),
    "a hook goes": ("def hook(self) -> int: ...", "", "hook: it was removed"),
    "a hook's argument goes": ("def hook(self, a) -> int: ...", "def hook(self) -> int: ...", "a was removed"),
    "a hook accepts less": (
        "def hook(self) -> Iterable[int | str]: ...",
        "def hook(self) -> Iterable[int]: ...",
        "returns Iterable[int]",
    ),
}
COMPATIBLE = {
    "a name comes": ("", "def f(a): ..."),
    "an optional parameter comes last": ("def f(a): ...", "def f(a, b=1, *, c=2): ..."),
    "a parameter gets a default": ("def f(a): ...", "def f(a=1): ..."),
    "keywords swap": ("def f(*, a, b): ...", "def f(*, b, a): ..."),
    "a keyword becomes optional to give": ("def f(*, a): ...", "def f(a): ..."),
    "a parameter takes more": ("def f(a: int): ...", "def f(a: int | None): ..."),
    "a result is never None": ("def f() -> int | None: ...", "def f() -> int: ..."),
    "an alias gains a member": ("A = int | str", "A = int | str | bytes"),
    "a field comes with a default": (STRUCT + "a: int", STRUCT + "a: int; b: int = 0"),
    "a member comes": (ENUM + "A = 1", ENUM + "A = 1; B = 2"),
    "a method comes": (PLAIN + "pass", PLAIN + "def m(self, a): ..."),
    "a method is no longer abstract": (ABSTRACT + "@abc.abstractmethod\n def m(s): ...", ABSTRACT + "def m(s): ..."),
    "a hook offers more": ("def hook(self) -> Iterable[int]: ...", "def hook(self, a) -> Iterable[int | str]: ..."),
}


@pytest.mark.parametrize(("old", "new", "problem"), INCOMPATIBLE.values(), ids=INCOMPATIBLE)
def test_an_incompatible_change_is_caught(described, old, new, problem):
    assert problem in "\n".join(incompatibilities(described(old), described(new)))


@pytest.mark.parametrize(("old", "new"), COMPATIBLE.values(), ids=COMPATIBLE)
def test_a_compatible_change_is_seen_and_allowed(described, old, new):
    assert described(old) != described(new)
    assert list(incompatibilities(described(old), described(new))) == []


def test_the_environment_stays_out_of_the_listing(described):
    assert described("def f(a=os.environ): ...") == {"f": "function (a=_Environ())"}


def test_updating_the_listing_records_additions_and_cannot_hide_a_break(described, tmp_path):
    (listing := tmp_path / "listing.txt").touch()
    update(listing, described("def f(a): ..."))
    with pytest.raises(SystemExit, match="f: the parameter a was removed"):
        update(listing, described("def f(): ..."))
    assert parsed(listing.read_text()) == {"f": "function (a)"}
