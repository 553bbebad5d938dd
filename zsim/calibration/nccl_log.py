"""Reads what nccl-tests prints, in its old and new layouts, behind any prefix."""

import re
from pathlib import Path

from zsim.calibration.nccl_run import Member, Row, Run, measurements_of
from zsim.calibration.samples import Measurements
from zsim.io.files import naming

_MEMBER = re.compile(
    r"#\s*Rank\s+(?P<rank>\d{1,9})\s+(?:Group\s+(?P<group>-?\d{1,9})\s)?.*?\bon\s+(?P<host>\S+)"
    r"\s+device\s+(?P<device>\d{1,9})\s*(?:\[.*?\])?\s*(?P<name>.*)"
)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_DOTS = re.compile(r"(^|[\s#:])(\.\.\.|\N{HORIZONTAL ELLIPSIS})")
_ROW = re.compile(
    r"(?<![\d.,])(?P<bytes>\d{1,20})\s+\d+\s+[a-z]\w*(?:\s+(?P<reduction>[a-z]+))?"
    r"(?:\s+(?P<root>-?\d{1,9}))?\s+(?P<time>\d+(?:\.\d*)?(?:e[-+]?\d+)?)"
    r"\s+(?P<algorithm>\d+\.\d+)\s+(?P<bus>\d+\.\d+)(?:\s|$)"
)


def read_nccl_log(path: Path, text: str, ranks: int | None) -> Measurements:
    """Fits use the out-of-place time."""
    runs, device = [Run()], None
    for line in _COLOUR.sub("", text).splitlines():
        run, starts = runs[-1], line.partition("test starting:")[2].strip()
        if starts or ("nThread" in line and run.rows):
            runs.append(Run(starts))
        elif listed := _MEMBER.search(line):
            member = Member(listed["host"], int(listed["device"]), int(listed["group"] or 0))
            run.members[int(listed["rank"])], run.shortened = member, False
            device = listed["name"].strip()
        elif row := _row(line):
            run.rows.append(row)
        elif run.members and not run.rows and _DOTS.search(line):
            run.shortened = True
    with naming(path):
        return measurements_of(runs, path, ranks, device)


def _row(line: str) -> Row | None:
    match = _ROW.search(line)
    if not match or line[: match.start()].rstrip().endswith("#"):
        return None
    row = Row(
        int(match["bytes"]),
        reduces=match["reduction"] not in (None, "none"),
        rooted=int(match["root"] or -1) >= 0,
        seconds=float(match["time"]) * 1e-6,
        algorithm_rate=float(match["algorithm"]),
        bus_rate=float(match["bus"]),
    )
    return row if row.bytes and row.seconds else None
