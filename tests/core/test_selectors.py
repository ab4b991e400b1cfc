import pytest

from moorage.core.api import Selector

LABELS = {"pool": "gpu", "example.com/generation": "10", "empty": ""}


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        ("", True), ("pool=gpu", True), ("pool == gpu", True), ("pool=cpu", False), ("pool!=gpu", False),
        ("zone!=a", True), ("pool in (cpu, gpu)", True), ("pool notin (cpu,gpu)", False), ("pool", True),
        ("!pool", False), ("!zone", True), ("empty=", True), ("pool in (a,gpu),!zone,empty", True),
        ("pool=gpu,zone", False), ("example.com/generation>9", True), ("example.com/generation<9", False),
        ("pool>1", False),
    ],
)  # fmt: skip
def test_kubectl_syntax(text, matches):
    assert Selector.parse(text).matches(LABELS) == matches


@pytest.mark.parametrize("text", ["pool: gpu", "=gpu", "a=b,", "a in b", "a=b c=d", "a>x"])
def test_other_syntax_is_refused(text):
    with pytest.raises(ValueError, match=r"cannot read|whole number"):
        Selector.parse(text)
