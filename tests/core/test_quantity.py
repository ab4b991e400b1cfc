import pytest

from moorage.core.model.quantity import format_amount, parse_seconds, parse_thousandths


@pytest.mark.parametrize(
    ("quantity", "thousandths"),
    [
        ("1", 1000), ("1.", 1000), (".5", 500), ("+2", 2000), ("100m", 100), ("0.1m", 1), ("1n", 1), ("1500u", 2),
        ("1k", 10**6), ("1e3", 10**6), ("1E3", 10**6), ("1e-3", 1), ("1E", 10**21), ("1Ei", 1000 * 2**60),
        ("1.5Gi", 1000 * 1536 * 2**20), ("1536Mi", 1000 * 1536 * 2**20), ("9007199254740993", 9007199254740993000),
        (2, 2000), (0.1, 100), (1e9, 10**12),
    ],
)  # fmt: skip
def test_quantities_are_exact(quantity, thousandths):
    assert parse_thousandths(quantity) == thousandths


@pytest.mark.parametrize(
    "quantity",
    ["", "1K", "1KB", "1gi", "1 Gi", "1,5", "Gi", "1e", "1e3Mi", "٣", "nan", "1e999999999", "9" * 999],
    ids=lambda text: text[:12],
)
def test_what_is_no_quantity_is_refused(quantity):
    with pytest.raises(ValueError, match=r"not a quantity|out of range"):
        parse_thousandths(quantity)


@pytest.mark.parametrize(
    ("resource", "amount", "text"),
    [
        ("cpu", 4000, "4"),
        ("cpu", 250, "250m"),
        ("memory", 3 * 2**29, "1536Mi"),
        ("memory", 10**9, "1G"),
        ("memory", 7, "7"),
        ("memory", 0, "0"),
        ("nvidia.com/gpu", 1024, "1024"),
    ],
)
def test_amounts_are_written_as_quantities(resource, amount, text):
    assert format_amount(resource, amount) == text


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [
        ("90", 90),
        (" 2.5", 2.5),
        ("1h30m", 5400),
        ("7d", 604800),
        ("500ms", 0.5),
        ("1\N{MICRO SIGN}s", 1e-6),
        ("1ns", 1e-9),
    ],
)
def test_durations(duration, seconds):
    assert parse_seconds(duration) == seconds


@pytest.mark.parametrize("duration", ["", "-1", "inf", "nan", "1h30", "soon", "1,5", "1" * 63 + "x"])
def test_what_is_no_duration_is_refused(duration):
    with pytest.raises(ValueError, match="neither seconds nor a duration"):
        parse_seconds(duration)
