"""Reads and writes byte counts as people type them."""

import math
import numbers
import re
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal

from jaxckpt.errors import ConfigError

_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS[f"{_prefix}b"] = 1000**_power
    _UNITS[f"{_prefix}ib"] = _UNITS[f"{_prefix}i"] = 1024**_power

_SIZE = re.compile(
    r"(?P<number>[+-]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*(?P<unit>[a-z]*)"
)


def parse_size(value: object, name: str) -> int:
    """Reads a size such as `2_000_000`, `2e9`, `"2GiB"`, `"2 GB"` or `"1.5gib"` as bytes.

    GB is 1000³ bytes and GiB is 1024³. `name` is the setting that an error blames.
    """
    if isinstance(value, str):
        amount = _read_text(value, name)
    elif isinstance(value, numbers.Integral) and not isinstance(value, bool):
        amount = Decimal(int(value))
    elif isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value):
        amount = Decimal(float(value))
    else:
        raise ConfigError(f"{name} must be a number of bytes or a size like '2GiB', not {value!r}.")
    if amount < 0:
        raise ConfigError(f"{name} must not be negative, but is {value!r}.")
    if 0 < amount < 1:
        # Rounding down would give 0, which means "unlimited".
        raise ConfigError(f"{name}={value!r} is less than one byte. Add a unit, as in '0.5GiB'.")
    return int(amount)


def parse_budget(value: object, name: str) -> int | str:
    """Reads a size as bytes, None as 0, and "auto", "min" or a percentage as its plain spelling."""
    text = value.strip().lower() if isinstance(value, str) else ""
    if text in ("auto", "min"):
        return text
    if not text.endswith("%"):
        return parse_size(0 if value is None else value, name)
    match = _SIZE.fullmatch(text.removesuffix("%"))
    if not (match and not match["unit"] and 0 < float(match["number"]) <= 100):
        raise ConfigError(
            f"{name}={value!r} is not a share of the free memory. Write one above 0 and up to 100, "
            "like '80%' or '92.5%'."
        )
    return f"{float(match['number']):g}%"


def _read_text(text: str, name: str) -> Decimal:
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None:
        comma = " Use a point for decimals and no thousands commas." if "," in text else ""
        raise ConfigError(
            f"{name}={text!r} is not a size. Write it like '2GiB', '1.5 GB' or '2e9'.{comma}"
        )
    unit = match["unit"]
    if unit in ("k", "m", "g", "t"):
        letter = unit.upper()
        raise ConfigError(
            f"{name}={text!r} has the ambiguous unit {letter!r}. "
            f"Write {letter}B for powers of 1000 or {letter}iB for powers of 1024."
        )
    if unit not in _UNITS:
        raise ConfigError(
            f"{name}={text!r} has the unknown unit {unit!r}. "
            "Use B, kB, MB, GB, TB, KiB, MiB, GiB or TiB."
        )
    return Decimal(match["number"]) * _UNITS[unit]


def format_size(size: float) -> str:
    """Writes a byte count with a binary unit, such as `1.50 GiB`."""
    if abs(size) < 1024:
        return f"{size:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        size /= 1024
        if abs(size) < 1024 or unit == "TiB":
            break
    return f"{size:.{2 if abs(size) < 10 else 1}f} {unit}"


def size_literal(size: int, *, round_up: bool = True) -> str:
    """Writes a byte count as Python code for a setting, such as `"1.5GiB"` with its quotes."""
    power = min((size.bit_length() - 1) // 10, 4)
    if power < 1:
        return str(size)
    number = Decimal(size) / 1024**power
    rounding = ROUND_CEILING if round_up else ROUND_FLOOR
    number = number.quantize(Decimal("0.01" if number < 10 else "0.1"), rounding)
    return f'"{float(number):g}{"KMGT"[power - 1]}iB"'
