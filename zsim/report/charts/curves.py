"""A comparison's figures against a numeric key, with a line for each of the other values."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import cycle
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from zsim.io.errors import ScenarioError, counted, suggestion
from zsim.io.units import byte_unit, parse_bandwidth, parse_bytes, parse_large_number, parse_seconds
from zsim.report.charts.chart import (
    DASHES,
    MARKERS,
    Axis,
    Chart,
    Curve,
    Dots,
    Line,
    Mark,
    time_unit,
)
from zsim.report.charts.colours import INK, SERIES, VERMILION
from zsim.report.console import TextTable
from zsim.report.sentences import amount, capitalized, value_text
from zsim.result.summary import Row

_DRAWN = ("step_time", "imbalance", "steady_peak_bytes", "checkpoint_peak_bytes")
_NAMES = {"flops_utilization": "FLOPs utilization", "peak_bytes": "peak"}
_MEANINGS = {
    "imbalance": "the elements that the busiest rank owns, over the mean",
    "steady_peak_bytes": "the highest rank's device memory in a step",
    "checkpoint_peak_bytes": "the highest rank's device memory in a save",
}
_SECONDS = ("_time", "compute", "exposed_communication", "waiting")
_MISS = "does not fit"
_MOST_PANELS = 6
"""A second numeric key gets a panel for each value, if it has no more than this."""
_MOST_LINES = 24
_WIDE = 10
"""Values that differ by this factor or more get a log axis."""
_NEAR = 1.5
"""The capacity is drawn if it is less than this many times the highest peak."""
_STRIP = 0.07
"""Each row of failed runs takes this share of the height."""


class _Scale(NamedTuple):
    """A scale holds the number for each value of a numeric key, by the value's text."""

    key: str
    numbers: dict[str, float]
    unit: str = ""

    @property
    def is_log(self) -> bool:
        low, high = min(self.numbers.values()), max(self.numbers.values())
        return low > 0 and (self.key.endswith((".ranks", "bandwidth")) or high >= _WIDE * low)


def curves_charts(rows: Sequence[Row]) -> list[Chart]:
    """Chart step time, imbalance and both peaks, or nothing if no varied key is numeric.

    Where a figure also depends on a second numeric key, each of that key's values gets a panel.
    """
    keys = _varied_keys(rows)
    if not (scales := _scales(rows, keys)):
        return []
    others = [key for key in keys if key != scales[0].key]
    second = next((s.key for s in scales[1:] if len(s.numbers) <= _MOST_PANELS), None)
    charts = []
    for y in _DRAWN:
        if not any(_figure(row, y) > 0 for row in rows):
            continue
        plot = _Plot(rows, keys, scales[0], y)
        if second and second in plot.line_keys and len(others) > 1:
            for value in _values(rows, second):
                own = [row for row in rows if _text(row[second]) == value]
                if any(_figure(row, y) > 0 for row in own):
                    charts.append(plot.chart(own, second))
        else:
            charts.append(plot.chart(rows))
    return charts


def curve_chart(rows: Sequence[Row], y: str, x: str | None = None) -> Chart:
    """Chart the column `y` against the varied key `x`, or raise `ScenarioError`."""
    if not rows or "step_time" not in rows[0]:
        raise ScenarioError("expected the table that zsim.compare returns, with at least one row")
    keys = _varied_keys(rows)
    scales = {scale.key: scale for scale in _scales(rows, keys)}
    if not scales:
        raise ScenarioError("a curve needs a varied key that is numeric, such as cluster.ranks")
    named = [key for key in scales if x is None or f".{key}".endswith(f".{x}")]
    if not named or (x and len(named) > 1):
        raise ScenarioError(f"{x!r} is not one varied numeric key; use {' or '.join(scales)}", "x")
    figures = [name for name in rows[0] if any(not math.isnan(_figure(r, name)) for r in rows)]
    if not figures or all(_has_failed(row) for row in rows):
        raise ScenarioError(f"every run failed; the first says: {rows[0].get('error')}")
    if y not in figures:
        raise ScenarioError(f"no column of numbers is called {y!r}; {suggestion(y, figures)}", "y")
    return _Plot(rows, keys, scales[named[0]], y).chart(rows)


class _Plot:
    """This is one figure against one key. All its panels share their axes and their colours."""

    def __init__(self, rows: Sequence[Row], keys: Sequence[str], scale: _Scale, y: str) -> None:
        self.rows, self.keys, self.scale, self.y = rows, keys, scale, y
        others = sorted((k for k in keys if k != scale.key), key=lambda k: bool(_scale(rows, k)))
        self.line_keys, self.idle_keys = others, list[str]()
        for key in others[:0:-1]:  # The first keeps its lines, so that a colour means one thing.
            rest = [each for each in self.line_keys if each != key]
            if self._is_decided_by([scale.key, *rest]):
                self.line_keys, self.idle_keys = rest, [key, *self.idle_keys]
        figures = [_figure(row, y) for row in rows]
        self.low, self.high = float(np.nanmin(figures)), float(np.nanmax(figures))
        self.unit, self.size = "", 1.0
        if y.endswith("_bytes"):
            self.unit, self.size = byte_unit(self.high)
        elif y.endswith(_SECONDS):
            self.unit, per_second = time_unit(self.high)
            self.size = 1 / per_second
        self.name = _NAMES.get(y, y.removesuffix("_bytes").replace("_", " "))

    def _is_decided_by(self, keys: Sequence[str]) -> bool:
        """Return whether runs that agree on these keys have one figure, and one verdict."""
        return all(
            len({(f"{_figure(row, self.y):.3g}", _remark(row)) for row in group}) == 1
            for group in _grouped(self.rows, keys).values()
        )

    def chart(self, rows: Sequence[Row], panel_key: str | None = None) -> Chart:
        """Chart these runs, which all have one value of `panel_key`."""
        keys = [key for key in self.line_keys if key != panel_key]
        lines = list(_grouped(rows, keys).values())
        remarks = [_MEANINGS.get(self.y, "")]
        if panel_key and self._is_only_rate(panel_key):
            remarks.append(f"a panel for each {self._word(panel_key)}")
        elif any(map(self._is_only_rate, keys)):
            remarks.append(f"a line for each {' and '.join(map(self._word, keys))}")
        if self.idle_keys:
            remarks.append(f"the same for each {' and '.join(map(self._word, self.idle_keys))}")
        if len(lines) > _MOST_LINES:
            remarks.append(f"the first {_MOST_LINES} of {counted(len(lines), 'line')}")
        lines = lines[:_MOST_LINES]
        capacities = sorted(self._capacities())
        axis, strip = self._y_axis(max([self.high, *capacities]), keys)
        x_axis = self._x_axis()
        marks = list(self._marks(lines, keys, strip))
        ends = x_axis.limits or ()
        marks += [
            Line("capacity", VERMILION, ends, [c / self.size] * 2, width=1) for c in capacities
        ]
        where = f" at {self._label(rows[0], [panel_key])}" if panel_key else ""
        cells = [
            [self._label(row, [*keys, self.scale.key]), self._amount(row), _remark(row)]
            for line in lines
            for row in self._points(line)
        ]
        return Chart(
            capitalized(self.name) + where,
            "; ".join(filter(None, remarks)),
            x_axis,
            axis,
            marks,
            TextTable(("run", self.name, "remark"), cells),
            height=2.4,
        )

    def _marks(
        self, lines: list[list[Row]], keys: Sequence[str], strip: Callable[[int], float]
    ) -> Iterator[Mark]:
        """Yield each line, hollow where a run does not fit, and a cross for each failure."""
        dashes = _values(self.rows, keys[-1]) if len(keys) > 1 else []
        dashes = dashes if len(dashes) <= len(DASHES) else []
        coloured = keys[:-1] if dashes else keys
        series = list(
            dict.fromkeys(self._label(r, coloured) for r in _ordered(self.rows, coloured))
        )
        # Later markers are smaller, so that lines which coincide all show.
        sizes = np.linspace(min(9, 4.5 + 1.2 * len(series)), 5.5, len(series))
        looks = dict(zip(series, zip(cycle(SERIES), cycle(MARKERS[:-1]), sizes), strict=False))
        failures: list[tuple[Row, str]] = []
        for line in lines:
            points, name = self._points(line), self._label(line[0], coloured)
            colour, marker, size = looks[name]
            dash = DASHES[dashes.index(_text(line[0][keys[-1]])) if dashes else 0]
            tips = [self._tip(row) for row in points]
            yield Curve(name, colour, *self._places(points), marker, dash, size, tips=tips)
            if misses := [row for row in points if _remark(row) == _MISS]:
                yield Curve(name, colour, *self._places(misses), marker, None, size, hollow=True)
            failures += [(row, colour) for row in points if _has_failed(row)]
        for value, dash in zip(dashes, DASHES, strict=False):
            yield Curve(self._label({keys[-1]: value}, keys[-1:]), INK, [], [], None, dash)
        if any(_remark(row) == _MISS for line in lines for row in line):
            yield Curve(_MISS, INK, [], [], "circle", None, 6, hollow=True)
        if failures:
            yield Dots("failed", INK, [], [], "cross")
        below: list[float] = []
        for row, colour in failures:
            below.append(x := self._x(row))
            y = strip(below.count(x))
            yield Dots("failed", colour, [x], [y], "cross", tips=[self._tip(row)])

    def _points(self, line: Sequence[Row]) -> list[Row]:
        return sorted({self._x(row): row for row in line}.values(), key=self._x)

    def _x(self, row: Row) -> float:
        return self.scale.numbers[_text(row[self.scale.key])]

    def _places(self, rows: Sequence[Row]) -> tuple[list[float], list[float]]:
        return [self._x(row) for row in rows], [_figure(row, self.y) / self.size for row in rows]

    def _capacities(self) -> set[float]:
        if self.y not in ("peak_bytes", "steady_peak_bytes", "checkpoint_peak_bytes"):
            return set()
        capacities = (_figure(row, "capacity_bytes") for row in self.rows)
        return {each for each in capacities if each < _NEAR * self.high}

    def _x_axis(self) -> Axis:
        scale = self.scale
        places = sorted(set(scale.numbers.values()))
        ends = np.array([places[0], places[-1]])
        ends = np.log(ends) if scale.is_log else ends
        ends = ends + np.array([-0.07, 0.07]) * (ends[1] - ends[0])
        left, right = np.exp(ends) if scale.is_log else ends
        title = self._word(scale.key) + (f" ({scale.unit})" if scale.unit else "")
        ticks = [(place, amount(place, 6)) for place in places]
        return Axis(title, (left, right), ticks, scale.is_log)

    def _y_axis(self, top: float, keys: Sequence[str]) -> tuple[Axis, Callable[[int], float]]:
        """Return the axis, and the height of each row of the strip under it for failed runs."""
        low, top = self.low / self.size, top / self.size
        is_log = self.y.endswith(_SECONDS) and 0 < _WIDE * low <= top
        if is_log:
            ticks = [d * 10.0**p for p in range(-6, 7) for d in (1, 2, 5)]
            floor, top = math.log(low), math.log(top)
        else:
            floor = min(low, 1 if self.y == "imbalance" else 0)
            top = max(top, 1.1 if self.y == "imbalance" else top) if top > floor else floor + 1.0
            power = 10.0 ** math.floor(math.log10((top - floor) / 6))
            gap = next(d * power for d in (1, 2, 5, 10) if 6 * d * power >= top - floor)
            ticks = [gap * n for n in range(math.ceil(floor / gap), math.ceil(top / gap) + 1)]
            ticks = ticks if ticks[0] - floor < gap / 3 else [floor, *ticks]

        def height(share: float) -> float:
            place = floor + share * (top - floor)
            return math.exp(place) if is_log else place

        failed = [row for row in self.rows if _has_failed(row)]
        stacks = _grouped(failed, [self.scale.key]).values()
        depth = min(_MOST_LINES, max((len(_grouped(s, keys)) for s in stacks), default=0))
        step = min(_STRIP, 0.4 / max(depth, 1))
        named = [(t, amount(t, 6)) for t in ticks if height(-0.02) <= t <= height(1.08)]
        bottom = -0.07 if floor else 0.0
        if depth:
            named, bottom = [(height(-0.16), "failed"), *named], -0.16 - step * (depth - 1) - _STRIP
        title = self.name + (f" ({self.unit})" if self.unit else "")
        axis = Axis(title, (height(bottom), height(1.08)), named, is_log)
        return axis, lambda row: height(-0.16 - step * (row - 1))

    def _word(self, key: str) -> str:
        """Return the key's last word, with the one before it where that alone would not do."""
        words = key.replace("_", " ").split(".")
        is_shared = sum(each.endswith(key[key.rfind(".") :]) for each in self.keys) > 1
        is_shared |= key.startswith("rl.engine.")  # Its ranks are not the cluster's.
        is_vague = is_shared or words[-1] in ("bandwidth", "latency") or words[-1].isdigit()
        return " ".join(words[-2 if is_vague else -1 :]).replace(" node", "-node")

    def _is_only_rate(self, key: str) -> bool:
        """Return whether the key is a bandwidth whose values could be no other key's."""
        return [each for each in self.keys if each.endswith("bandwidth")] == [key]

    def _label(self, row: Row, keys: Sequence[str]) -> str:
        def part(key: str) -> str:
            text = _text(row[key])
            is_name = text[:1].isalpha() and text not in ("true", "false", "null")
            is_plain = is_name or key == "scenario" or self._is_only_rate(key)
            return text if is_plain else f"{self._word(key)} {text}"

        return ", ".join(map(part, keys))

    def _amount(self, row: Row) -> str:
        figure = _figure(row, self.y) / self.size
        return "" if math.isnan(figure) else f"{amount(figure, 4)} {self.unit}".strip()

    def _tip(self, row: Row) -> str:
        name = self._label(row, [*self.line_keys, self.scale.key])
        said = str(row["error"]) if _has_failed(row) else self._amount(row)
        return "\n".join(filter(None, (name, _remark(row), said)))


def _varied_keys(rows: Sequence[Row]) -> list[str]:
    """Return the keys that tell the runs apart. They come before `step_time` in a row."""
    keys = list(rows[0])[: list(rows[0]).index("step_time")]
    return [key for key in keys if len({_text(row[key]) for row in rows}) > 1]


def _scales(rows: Sequence[Row], keys: Sequence[str]) -> list[_Scale]:
    """Return the numeric keys: the one with the most values first, and ranks before its equals."""
    scales = [scale for key in keys if (scale := _scale(rows, key))]
    return sorted(scales, key=lambda s: (-len(s.numbers), not s.key.endswith(".ranks")))


def _scale(rows: Sequence[Row], key: str) -> _Scale | None:
    """Return a key's values as numbers, in the unit that they share, or None if they are not."""
    texts = list(dict.fromkeys(_text(row[key]) for row in rows))
    scale = None
    plain: Callable[[str], float] = parse_large_number if key.endswith("tokens") else float
    for parse in (plain, parse_bandwidth, parse_bytes, parse_seconds, _parse_steps):
        with suppress(ValueError):
            scale = _in_one_unit(key, {text: parse(text) for text in texts}, parse)
            break
    if not scale or key == "scenario" or not all(map(math.isfinite, scale.numbers.values())):
        return None
    return scale if len(set(scale.numbers.values())) > 1 else None


def _parse_steps(text: str) -> float:
    if not text.endswith(("step", "steps")):
        raise ValueError(text)
    return float(text.rpartition("step")[0])


def _in_one_unit(key: str, numbers: dict[str, float], parse: Callable[[str], float]) -> _Scale:
    """Return the numbers in the unit that the smallest of them was written in."""
    if parse is parse_large_number or parse is float:
        return _Scale(key, numbers)
    units = (text.lstrip("0123456789.,_+- ") for text in sorted(numbers, key=numbers.__getitem__))
    unit = next((each for each in units if each and not any(map(str.isdigit, each))), "")
    if not unit:
        return _Scale(key, numbers)
    scale = _Scale(key, numbers, "steps" if unit == "step" else unit)
    return scale._replace(numbers={t: n / parse(f"1 {unit}") for t, n in numbers.items()})


def _values(rows: Sequence[Row], key: str) -> list[str]:
    """Return a key's values as text: by size if they are numbers, or else as they were given."""
    if scale := _scale(rows, key):
        return sorted(scale.numbers, key=scale.numbers.__getitem__)
    return list(dict.fromkeys(_text(row[key]) for row in rows))


def _ordered(rows: Sequence[Row], keys: Sequence[str]) -> list[Row]:
    orders = {key: {text: n for n, text in enumerate(_values(rows, key))} for key in keys}
    return sorted(rows, key=lambda row: [orders[key][_text(row[key])] for key in keys])


def _grouped(rows: Sequence[Row], keys: Sequence[str]) -> dict[tuple[str, ...], list[Row]]:
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in _ordered(rows, keys):
        groups.setdefault(tuple(_text(row[key]) for key in keys), []).append(row)
    return groups


def _text(value: Any) -> str:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):  # pandas makes NaN of a None, and floats of its neighbours.
        return "null" if math.isnan(value) else f"{value:.12g}"
    return str(getattr(value, "__name__", "")) or value_text(value)


def _figure(row: Row, name: str) -> float:
    value = row.get(name)
    return float(value) if isinstance(value, Real) and math.isfinite(value) else math.nan


def _has_failed(row: Row) -> bool:
    return isinstance(row.get("error"), str)


def _remark(row: Row) -> str:
    if _has_failed(row):
        return "failed"
    return _MISS if row.get("verdict") == "out-of-memory" else ""
