"""Quantities as people write them. Inside zsim, bytes are integers and time is seconds."""

import math
import re

from zsim.io.errors import suggestion

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40

_LARGEST = 1e24
_QUANTITY = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(.*)")
_GROUPED = re.compile(
    r"[1-9]\d{0,2}([, '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}])\d{3}(?:\1\d{3})*(?!\d)"
)
_ONE_COMMA = re.compile(r"[1-9]\d{0,2},\d{3}(?![\d,.])")
DOTTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")
_DATA_UNIT = re.compile(r"([kmgtp]i?)?(bytes?|bits?|b)", re.IGNORECASE)
_SECONDS = {
    "ns": 1e-9,
    "us": 1e-6,
    "µs": 1e-6,
    "ms": 1e-3,
    "s": 1,
    "min": 60,
    "h": 3600,
    "d": 86400,
}


def parse_number(value: object) -> float:
    """Return a finite number that has no unit."""
    _refuse_one_comma(value)
    return _plain(value)


def parse_large_number(value: object) -> float:
    """Return a number that may be written as people count tokens: `300B`, `15 T`."""
    if found := re.fullmatch(r"(.*\d)\s*([kmbt])", str(value).strip().lower()):
        return parse_number(found[1]) * math.pow(1000, "kmbt".index(found[2]) + 1)
    return parse_number(value)


def parse_count(value: object) -> int:
    """Return a whole number, which may be written as `5e8` or `"1_000"`."""
    if type(value) is int and abs(value) <= _LARGEST:
        return value
    if DOTTED_THOUSANDS.fullmatch(text := str(value).strip()):
        raise ValueError(f"{text} could be {text[:-4]} or {text.replace('.', '')}; write one")
    number = _plain(value)
    if not number.is_integer():
        raise ValueError(f"expected a whole number, not {value!r}")
    return int(number)


def parse_bytes(value: object) -> int:
    """Return the bytes in a size such as `80 GiB`. A bare number is bytes."""
    number, unit = _split(value)
    if unit.endswith("b") and len(unit) > 1:
        raise ValueError(
            f"{value!r} could mean bits or bytes; write {unit[:-1].upper().replace('I', 'i')}B"
        )
    return round(number * _bytes_in(unit, value)) if unit else parse_count(value)


def parse_bandwidth(value: object) -> float:
    """Return bytes per second. A bare number is refused, since networks are sold in bits."""
    number, unit = _split(value)
    if not unit.lower().endswith(("/s", "ps")):
        raise ValueError(f"{value!r} needs a unit per second, such as '50 GB/s' or '400 Gbit/s'")
    return number * _bytes_in(unit[:-2].strip(), value)


def parse_seconds(value: object) -> float:
    """Return the seconds in a time such as `10 min`. A bare number is seconds."""
    _refuse_one_comma(value)
    number, unit = _split(value)
    if unit and unit.lower() not in _SECONDS:
        raise ValueError(f"unknown unit of time in {value!r}; {suggestion(unit, _SECONDS)}")
    return number * _SECONDS[unit.lower() or "s"]


def _refuse_one_comma(value: object) -> None:
    """Raise for a number such as `1,250`, which is as likely 1.25 as 1250."""
    if match := _ONE_COMMA.match(str(value).strip()):
        readings = " or ".join(match[0].replace(",", mark) for mark in ("", "."))
        raise ValueError(f"{match[0]} could be {readings}; write one")


def _plain(value: object) -> float:
    number, unit = _split(value)
    if unit:
        raise ValueError(f"expected a plain number, not {value!r}")
    return number


def _split(value: object) -> tuple[float, str]:
    text = str(value).strip()
    if grouped := _GROUPED.match(text):
        text = grouped[0].replace(grouped[1], "") + text[grouped.end() :]
    match = _QUANTITY.fullmatch(text)
    if match and match[2].startswith(","):
        raise ValueError(f"{value!r:.60} has a decimal comma; write a point")
    if not match or not math.isfinite(number := float(match[1].replace("_", ""))):
        raise ValueError(f"expected a finite number, not {value!r}")
    if number and not 1 / _LARGEST <= abs(number) <= _LARGEST:
        raise ValueError(f"{value!r:.60} is outside the range that zsim works in, 1e-24 to 1e24")
    return number, match[2]


def _bytes_in(unit: str, value: object) -> float:
    match = _DATA_UNIT.fullmatch(unit)
    if not match:
        raise ValueError(f"unknown unit in {value!r}; use one such as MB, GB, GiB or Gbit")
    prefix, base = match[1] or "", match[2]
    if base == "b" and not prefix[:1].isupper():
        raise ValueError(f"{value!r} could mean bits or bytes; write Gbit for bits, GB for bytes")
    power = " kmgtp".index(prefix[:1].lower() or " ")
    scale: int = (1024 if len(prefix) == 2 else 1000) ** power
    return scale / 8 if base == "b" or base.lower().startswith("bit") else scale


def format_bytes(count: float) -> str:
    """Return a size in binary units, such as `1.50 GiB`."""
    name, size = byte_unit(count)
    return f"{count / size:,.{2 if size > 1 else 0}f} {name}"


def format_seconds(seconds: float) -> str:
    """Return a time to three digits, in the unit in which it reads best."""
    name, size = time_unit(seconds)
    return f"{float(f'{seconds / size:.3g}') if seconds >= 1e-9 else 0:,g} {name}"


def time_unit(seconds: float) -> tuple[str, float]:
    """Return the name and length of the unit in which a time reads best."""
    starts = (("d", 259200), ("h", 7200), ("min", 120), ("s", 1), ("ms", 1e-3), ("us", 1e-9))
    name = next((name for name, start in starts if seconds >= start), "s")
    return name, _SECONDS[name]


def format_bandwidth(bytes_per_second: float) -> str:
    """Return a bandwidth in GB/s."""
    return f"{bytes_per_second / 1e9:.4g} GB/s"


def byte_unit(count: float) -> tuple[str, int]:
    """Return the name and size of the unit in which `count` bytes read best."""
    units = (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB))
    return next(((name, size) for name, size in units if abs(count) >= size / 1.024), ("B", 1))
