"""Reads the output of nccl-tests, in its old and new layouts."""

import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from zsim.calibration.samples import Measurements, Sample, op_named
from zsim.errors import ScenarioError

_LAUNCHER_TAG = re.compile(r"^\s*(\[\d+,\d+\]<std\w+>:|\d+:\s)")
_RANK = re.compile(r"#\s*Rank\s+(\d+).*?\bon\s+(\S+)\s+device\s+\d+\s*(?:\[.*?\])?\s*(.*)")
_NUMBER = r"(\d+\.?\d*(?:e[-+]?\d+)?)"
_ROW = re.compile(
    rf"\s*(\d+)\s+\d+\s+[a-z]\w*(?:\s+([a-z]+))?(?:\s+(-?\d+))?"
    rf"\s+{_NUMBER}\s+(\d+\.\d+)\s+(\d+\.\d+)(?:\s|$)"
)


class _Row(NamedTuple):
    bytes: int
    reduces: bool
    rooted: bool
    seconds: float
    algorithm_rate: float
    bus_rate: float


@dataclass
class _Test:
    name: str = ""
    hosts: dict[int, str] = field(default_factory=dict)
    rows: list[_Row] = field(default_factory=list)


def read_nccl_log(path: Path, text: str, ranks: int | None) -> Measurements:
    """Fits use the out-of-place time. `ranks` stands in where the log lists no devices."""
    found, tests = Measurements(), [_Test()]
    for line in (_LAUNCHER_TAG.sub("", line) for line in text.splitlines()):
        starts = line.partition("test starting:")[2].strip()
        if starts or ("nThread" in line and tests[-1].rows):
            tests.append(_Test(starts))
        elif rank := _RANK.search(line):
            tests[-1].hosts[int(rank[1])], found.device = rank[2], rank[3].strip()
        elif row := _row(line):
            tests[-1].rows.append(row)
    for test in (test for test in tests if test.rows):
        if test.name and not op_named(test.name):
            found.notes.append(f"{path.name}: {test.name} is no collective that zsim simulates.")
        else:
            found.samples += [s for s in _samples(test, path, ranks) if s.is_usable]
    if not found.samples:
        message = "no usable rows; expected nccl-tests lines with a size above 0 and a time"
        raise ScenarioError(message, file=str(path))
    return found


def _row(line: str) -> _Row | None:
    if not (match := _ROW.match(line)) or not int(match[1]) or not float(match[4]):
        return None
    reduces, rooted = match[2] not in (None, "none"), int(match[3] or -1) >= 0
    return _Row(
        int(match[1]), reduces, rooted, float(match[4]) * 1e-6, float(match[5]), float(match[6])
    )


def _samples(test: _Test, path: Path, ranks: int | None) -> list[Sample]:
    """The bus rate is the algorithm's times a factor that gives away the op and the rank count."""
    ratios = [row.bus_rate / row.algorithm_rate for row in test.rows if row.algorithm_rate > 1]
    ratio, first = statistics.median(ratios or [0.0]), test.rows[0]
    op = op_named(test.name)
    if not op and first.rooted:
        op = "reduce" if first.reduces else "broadcast"
    elif not op and first.reduces:
        op = ("all_reduce" if ratio > 0.999 else "reduce_scatter") if ratio else op_named(path.name)
    elif not op:
        op = "all_to_all" if op_named(path.name) == "all_to_all" else "all_gather"
    share = ratio / 2 if op == "all_reduce" else ratio
    ranks = len(test.hosts) or ranks or (round(1 / (1 - share)) if 0 < share < 0.99 else 0)
    if not op or ranks < 2:
        raise ScenarioError(
            "cannot tell that two or more ranks took part; give --ranks", file=str(path)
        )
    per_node = -(-ranks // len(set(test.hosts.values()))) if test.hosts else None
    return [Sample(op, row.bytes, ranks, per_node, row.seconds) for row in test.rows]
