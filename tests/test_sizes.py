import numpy as np
import pytest

from jaxckpt import ConfigError
from jaxckpt.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("2GiB", 2 * 2**30),
        ("2 GB", 2 * 10**9),
        ("1.5gib", 3 * 2**29),
        ("2e9", 2 * 10**9),
        (2e9, 2 * 10**9),
        (" 512 MiB\n", 2**29),
        ("512\u00a0Mi", 2**29),
        ("1_000 bytes", 1000),
        (".5kB", 500),
        ("8.2 GB", 8_200_000_000),
        (np.int64(7), 7),
        (0, 0),
    ],
)
def test_sizes_are_read_as_typed(typed, size):
    assert parse_size(typed, "budget") == size


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        (-1, "negative"),
        ("-2GiB", "negative"),
        ("2 gigs", "unknown unit 'gigs'"),
        ("2G", "ambiguous"),
        ("1,5 GB", "point for decimals"),
        ("", "not a size"),
        (0.5, "less than one byte"),
        (float("nan"), "number of bytes"),
        (float("inf"), "number of bytes"),
        (True, "number of bytes"),
        (None, "number of bytes"),
    ],
)
def test_bad_sizes_are_refused_by_name(typed, cause):
    with pytest.raises(ConfigError, match=f"budget.*{cause}"):
        parse_size(typed, "budget")


def test_written_sizes_read_back():
    assert format_size(3 * 2**29) == "1.50 GiB"
    for size in (0, 1023, 1024, 123_456, 7 * 10**9, 2**55):
        assert parse_size(format_size(size), "size") == pytest.approx(size, rel=0.005)
