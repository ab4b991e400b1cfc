"""Device selectors: their answers, what they can tell apart, and their limits."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from moorage.core.cel import selector
from moorage.core.cel.selector import MOST_STEPS, DeviceSelector, device_selector

ATTRIBUTES = "device.attributes['gpu.nvidia.com']"
TOO_COSTLY = f"the expression takes more than {MOST_STEPS} steps"


class Device(NamedTuple):
    driver: str
    attributes: dict
    capacity: dict
    allow_multiple_allocations: bool = False


GPU = Device(
    "gpu.nvidia.com",
    {
        "gpu.nvidia.com/productName": ("string", "NVIDIA A100-SXM4-40GB"),
        "gpu.nvidia.com/uuid": ("string", "GPU-0"),
        "gpu.nvidia.com/index": ("int", 3),
        "gpu.nvidia.com/healthy": ("bool", True),
        "gpu.nvidia.com/driverVersion": ("version", "550.54.15"),
        "resource.kubernetes.io/pcieRoot": ("string", "pci0000:00"),
    },
    {"gpu.nvidia.com/memory": 40 * 2**30 * 1000, "gpu.nvidia.com/share": 500},
)


def gpu_with(**attributes):
    return GPU._replace(
        attributes=GPU.attributes | {f"gpu.nvidia.com/{name}": each for name, each in attributes.items()}
    )


def answers_by_topic():
    _, *topics = Path(__file__).with_name("cel_answers.txt").read_text(encoding="utf-8").split("\n\n# ")
    return [pytest.param(lines, id=title) for title, *lines in map(str.splitlines, topics)]


def answer(expression):
    verdict = device_selector(expression).judge(GPU)
    if verdict.error.startswith(("internal error", "unsupported function")):
        return verdict.error
    return "error" if verdict.error else str(verdict.matches).lower()


@pytest.mark.parametrize("lines", answers_by_topic())
def test_a_selector_answers_as_kubernetes_does(lines):
    expected = {expression: result for result, expression in (line.split(maxsplit=1) for line in lines)}
    assert {expression: answer(expression) for expression in expected} == expected


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        (f"{ATTRIBUTES}.memory == 1", "no such key: memory"),
        (f"{ATTRIBUTES}.index", "the result is of type int, not bool"),
        (f"{ATTRIBUTES}.index.startsWith('3')", "no such overload: startsWith(int, string)"),
        ("device.driver = 'a'", "syntax error at character 15"),
        ("isIP('10.0.0.1')", "unsupported function: isIP"),
        ("format.named('uri').hasValue()", "unsupported function: named"),
        ("'%.2f'.format([1.0]) == '1.00'", "unsupported function: format with %.2f of a double"),
        (rf"{ATTRIBUTES}['a\n{'b' * 5000}']", "no such key: a " + "b" * 145),
    ],
    ids=lambda text: text[:50],
)
def test_an_error_is_a_short_line_that_says_what_is_wrong(expression, error):
    assert device_selector(expression).judge(GPU)[:2] == (False, error)


@pytest.mark.parametrize(
    "expression",
    [
        f"device.driver == 'gpu.nvidia.com' && {ATTRIBUTES}.index == 3",
        f"'index' in {ATTRIBUTES} && {ATTRIBUTES}.?index.orValue(0) == 3",
        f"cel.bind(gpu, {ATTRIBUTES}, gpu.healthy && gpu.index == 3)",
        "device.attributes[device.driver].index == 3",
        f"[3, 5].exists(each, {ATTRIBUTES}['index'] == each) && device.capacity.size() == 1",
    ],
)
def test_devices_are_of_one_kind_unless_they_differ_in_what_is_read(expression):
    chosen = device_selector(expression)
    assert chosen.kind_of(gpu_with(uuid=("string", "GPU-1"))) == chosen.kind_of(GPU)
    assert chosen.judge(GPU).matches
    assert not chosen.judge(gpu_with(index=("int", 4))).matches


@pytest.mark.parametrize(
    ("expression", "other"),
    [
        (f"{ATTRIBUTES}['uu' + 'id'] == 'GPU-0'", gpu_with(uuid=("string", "GPU-1"))),
        (f"{ATTRIBUTES}.size() == 5", gpu_with(extra=("int", 1))),
        (f"{ATTRIBUTES}.healthy == true", gpu_with(healthy=("int", 1))),
        (f"{ATTRIBUTES}.driverVersion.major() == 550", gpu_with(driverVersion=("string", "550.54.15"))),
        (f"{ATTRIBUTES}.driverVersion.major() == 550", gpu_with(driverVersion=("version", "550"))),
        ("has(device.capacity['gpu.nvidia.com'].memory)", GPU._replace(capacity={})),
        ("device.driver == 'gpu.nvidia.com'", GPU._replace(driver="nic")),
        ("[device].all(each, each.driver == 'gpu.nvidia.com')", GPU._replace(driver="nic")),
        ("!device.allowMultipleAllocations", GPU._replace(allow_multiple_allocations=True)),
    ],
)
def test_one_device_does_not_get_the_cached_verdict_of_another(expression, other):
    chosen = device_selector(expression)
    assert chosen.judge(GPU).matches
    assert not chosen.judge(other).matches


def test_a_kind_is_evaluated_once_and_forgotten_when_there_are_too_many():
    expression = f"{ATTRIBUTES}.index >= 0"
    first = device_selector(expression).judge(GPU)
    assert device_selector(expression).judge(gpu_with(uuid=("string", "GPU-1"))) is first
    for index in range(1000):
        device_selector(expression).judge(gpu_with(index=("int", 10 + index)))
    assert device_selector(expression).judge(GPU) is not first


def test_steps_depend_neither_on_caches_nor_on_the_order_of_attributes():
    expression = f"{ATTRIBUTES}.exists(name, name.matches('^uu+id$'))"
    reordered = GPU._replace(attributes=dict(reversed(GPU.attributes.items())))
    assert DeviceSelector(expression).judge(GPU) == DeviceSelector(expression).judge(reordered)


def doubled(start, times, body, double="s + s"):
    return f"cel.bind(s, {start}, " + f"cel.bind(s, {double}, " * times + body + ")" * (times + 1)


def with_8_kib(body):
    return doubled("'aaaaaaaa'", 10, body)


COSTLY = {
    "nested loops": "[0, 1, 2, 3, 4, 5, 6, 7, 8, 9].all(x, " * 12 + "true" + ")" * 12,
    "nested loops of errors": "[0, 1, 2, 3, 4, 5, 6, 7, 8, 9].all(x, " * 12 + "1 / 0 == 1" + ")" * 12,
    "a huge range": "lists.range(9000000000000000000).size() > 0",
    "a limit behind ||": "lists.range(100000).size() > 0 || true",
    "a limit in an unused variable": "cel.bind(x, lists.range(100000), true)",
    "a doubled string": doubled("'a'", 24, "true"),
    "a doubled list": doubled("[1]", 24, "true"),
    "a list that holds another twice": doubled("[1]", 24, "s == s", double="[s, s]"),
    "a map that holds another twice": doubled("1", 12, "s == s", double="{1: s, 2: s, 3: s}"),
    "replace": with_8_kib("cel.bind(x, s.replace('', s), true)"),
    "join": with_8_kib("cel.bind(x, lists.range(1000).map(i, '').join(s), true)"),
    "split": with_8_kib("cel.bind(x, (s + s + s).split(''), true)"),
    "a search": with_8_kib("(s + s).lastIndexOf('ab' + s) > 0"),
    "sets": "sets.contains(lists.range(1000), lists.range(1000))",
    "distinct": "lists.range(1000).distinct() == []",
    "sort": "lists.range(3000).sort() == []",
    "a pattern of many repeats": "'a'.matches('" + "a{1000}" * 1000 + "')",
    "a pattern of optional letters": "'a'.matches('" + "a{0,1000}" * 4 + "')",
    "a pattern of many Unicode classes": "'a'.matches(r'[" + r"\pL" * 1000 + "]')",
    "a pattern of many folded ranges": "'a'.matches(r'(?i)[" + r"a-\x{ffff}" * 500 + "]')",
    "a pattern that compiles to too much": r"'a'.matches(r'(\pL{30}){30}') || true",
    "a large pattern on a long text": with_8_kib("s.matches('(a|b)*a(a|b){500}c')"),
    "a search for each letter": with_8_kib("s.findAll('a*b|a') == []"),
}


@pytest.mark.parametrize("name", COSTLY)
def test_a_costly_expression_ends_when_its_steps_are_spent(name):
    assert device_selector(COSTLY[name]).judge(GPU) == (False, TOO_COSTLY, MOST_STEPS)


REFUSED = {
    "parentheses": ("(" * 4000 + "true" + ")" * 4000, "nested too deeply"),
    "lists": ("[" * 4000 + "]" * 4000, "nested too deeply"),
    "a sum": ("1" + "+1" * 4000, "nested too deeply"),
    "fields": ("device" + ".a" * 4000, "nested too deeply"),
    "conditions": ("true?true:" * 1000 + "true", "nested too deeply"),
    "a deep value": (doubled("1", 20, "s == s", double="[[[[s]]]]"), "nested too deeply"),
    "long text": ("true" + " " * 10240, "longer than 10 KiB"),
    "long in bytes": ("'" + "é" * 6000 + "' != ''", "longer than 10 KiB"),
    "half a character": ("'\ud800' != ''", "invalid escape or character"),
    "a long number": ("9" * 9000 + " > 0", "integer overflow"),
    "a long number in a string": (f"int('{'9' * 9000}') > 0", "conversion error"),
    "a huge exponent": ("sign(quantity('1e999999999')) == 1", "out of range"),
    "a tiny exponent": ("isQuantity('1e-999999999')", "out of range"),
    "a long quantity": (f"isQuantity('{'9' * 9000}')", "out of range"),
    "a long version": (f"semver('{'9' * 9000}.0.0').major() > 0", "too large"),
    "repeats of repeats": ("'a'.matches('(((a{100}){100}){100}){100}')", "invalid regular expression"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_absurd_expression_is_an_error(name):
    expression, error = REFUSED[name]
    assert error in device_selector(expression).judge(GPU).error


@pytest.mark.parametrize(
    "expression",
    [
        " || ".join(f"{ATTRIBUTES}.uuid == 'GPU-{number}'" for number in reversed(range(150))),
        "[1].exists_one(x, " * 60 + "true" + ")" * 60,
        f"!'{'a' * 60}!'.matches('^(a+)+$')",
    ],
    ids=["many alternatives", "deep macros", "a pattern that would backtrack"],
)
def test_a_large_expression_within_the_limits_is_evaluated(expression):
    assert device_selector(expression).judge(GPU)[:2] == (True, "")


def test_a_fault_of_the_evaluator_is_an_error_of_that_selector(monkeypatch):
    monkeypatch.setattr(selector, "evaluate", None)
    assert DeviceSelector("true").judge(GPU) == (False, "internal error: TypeError", MOST_STEPS)


def test_re2_is_not_loaded_before_a_pattern_needs_it():
    code = "import sys, moorage.core.cel.selector; sys.exit('re2' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
