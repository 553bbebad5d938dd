"""This module reads nccl-tests' logs and JSON, and infers which collective ran on which ranks."""

import math
import re
import statistics
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field

from zsim.calibration.measurements import Measurements, TimedCollective, op_named
from zsim.io.errors import ScenarioError
from zsim.io.files import naming
from zsim.io.schema import Count, Index, NonNegative, parse
from zsim.mesh import RankGroup
from zsim.scenario.cluster import MAX_RANKS

_LARGEST_USABLE_SHARE = 0.99
"""Above 100 ranks, two decimals cannot tell one count from the next."""
_RATE_ERROR = 0.011
_LEAST_USABLE_RATE = 0.1
"""Below this many GB/s, a rate's two decimals err by over 5%."""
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
_MOST_PER_PROCESS = 128


class _NcclRow(NamedTuple):
    bytes: int
    reduces: bool
    rooted: bool
    seconds: float
    algorithm_rate: float
    bus_rate: float


class _NcclRank(NamedTuple):
    host: str
    device: int
    group: int = 0
    """NCCL_TESTS_SPLIT makes several groups, which run at once."""


@dataclass
class _NcclRun:
    """This is the output of one nccl-tests program: its members by rank, and a row per size."""

    name: str = ""
    members: dict[int, _NcclRank] = field(default_factory=dict)
    shortened: bool = False
    """If true, someone put dots in place of some members."""
    rows: list[_NcclRow] = field(default_factory=list)


class _JsonTiming(BaseModel):
    alg_bw: NonNegative
    bus_bw: NonNegative


class _JsonResult(BaseModel):
    size: Index
    redop: str = "none"
    root: int = -1
    out_of_place: _JsonTiming


class _JsonDevice(BaseModel):
    rank: Index
    group: int = 0
    hostname: str
    pid: int | None = None
    device: Index = 0
    device_info: str | None = None


class _JsonConfig(BaseModel):
    nthreads: Annotated[Count, Field(le=_MOST_PER_PROCESS)] = 1
    ngpus: Annotated[Count, Field(le=_MOST_PER_PROCESS)] = 1
    devices: list[_JsonDevice] = []


class _JsonReport(BaseModel):
    args: list[str] = []
    config: _JsonConfig = _JsonConfig()
    results: list[_JsonResult]


def read_nccl_log(path: Path, text: str, ranks: int | None) -> Measurements:
    """Return the out-of-place times in a log of any layout, whose lines may have a prefix."""
    runs, device = [_NcclRun()], None
    for line in _COLOUR.sub("", text).splitlines():
        run, starts = runs[-1], line.partition("test starting:")[2].strip()
        if starts or ("nThread" in line and run.rows):
            runs.append(_NcclRun(starts))
        elif listed := _MEMBER.search(line):
            member = _NcclRank(listed["host"], int(listed["device"]), int(listed["group"] or 0))
            run.members[int(listed["rank"])], run.shortened = member, False
            device = listed["name"].strip()
        elif row := _log_row(line):
            run.rows.append(row)
        elif run.members and not run.rows and _DOTS.search(line):
            run.shortened = True
    with naming(path):
        return _measurements_of(runs, path, ranks, device)


def read_nccl_json(path: Path, content: Any, ranks: int | None) -> Measurements:
    """Return the out-of-place times in the JSON that nccl-tests writes under `-J`."""
    with naming(path):
        report = parse(_JsonReport, content)
        devices = report.config.devices
        run = _NcclRun(
            Path(report.args[0]).name if report.args else "",
            _json_members(report.config),
            rows=[_json_row(result) for result in report.results if result.out_of_place.alg_bw],
        )
        return _measurements_of([run], path, ranks, devices[0].device_info if devices else None)


def _measurements_of(
    runs: list[_NcclRun], path: Path, ranks: int | None, device: str | None
) -> Measurements:
    """Return the runs' timed collectives. `ranks` counts if a run lists only some members."""
    found = Measurements(device=device)
    for run in (run for run in runs if run.rows):
        op, share, guess = _collective(run, path, ranks)
        if not op:
            what = run.name or "one of its runs"
            found.notes.append(f"{path.name}: {what} is no collective that zsim simulates.")
            continue
        group, per_node, placing = _placement(run, share, ranks)
        if group.size < 2:
            raise ScenarioError("cannot tell that two or more ranks took part; give --ranks")
        rows, timing = _transfers(run.rows)
        found.notes += [f"{path.name} {note}." for note in (guess, placing, timing) if note]
        samples = (
            TimedCollective(op, r.bytes, group.size, per_node, r.seconds, group.stride)
            for r in rows
        )
        found.samples += [sample for sample in samples if sample.is_usable]
    found.notes = list(dict.fromkeys(found.notes))
    if not found.samples:
        message = "no usable rows; expected nccl-tests lines with a size above 0 and a time."
        raise ScenarioError(" ".join([message, *found.notes]).removesuffix("."))
    return found


def _transfers(rows: list[_NcclRow]) -> tuple[list[_NcclRow], str]:
    """Return the rows with the times of their transfers, and what the user should be told.

    Under `-C 1` the time column is the CPU's time to enqueue, and only the rates are the link's.
    """
    if all(
        math.isclose(r.bytes / r.seconds / 1e9, r.algorithm_rate, rel_tol=0.05, abs_tol=0.01)
        for r in rows
    ):
        return rows, ""
    usable = (row for row in rows if row.algorithm_rate >= _LEAST_USABLE_RATE)
    return (
        [row._replace(seconds=row.bytes / row.algorithm_rate / 1e9) for row in usable],
        "has times that disagree with its rates, as under -C 1, so size over algbw is used",
    )


def _collective(run: _NcclRun, path: Path, given: int | None) -> tuple[str | None, float, str]:
    """Return the op, (ranks - 1) / ranks or else 0, and what the user should be told.

    Logs before mid-2025 do not name their program, so the file's name chooses among those that
    print such rows.
    """
    ratios = [row.bus_rate / row.algorithm_rate for row in run.rows if row.algorithm_rate > 1]
    ratio, note = statistics.median(ratios or [0.0]), ""
    op = op_named(run.name)
    if not run.name and (programs := _programs(run, ratio, given)):
        op = op_named(path.name)
        if op not in programs:
            op, hint = programs[0], "name the file after it, such as all_reduce_perf.log"
            if not ratio and run.rows[0].reduces and len(programs) > 1:
                raise ScenarioError(f"does not say which program wrote it; {hint}")
            if len(programs) > 1:
                note = f"is taken for {op}; if another program wrote it, {hint}"
    share = ratio / 2 if op == "all_reduce" else ratio
    is_usable = 0 < share < 1 and op not in ("broadcast", "reduce", "send")
    return op, share if is_usable else 0.0, note


def _programs(run: _NcclRun, ratio: float, given: int | None) -> list[str]:
    """Return the ops whose programs print such rows, the likeliest first.

    `ratio` is the bus rate over the algorithm's, or 0 if the rates are too low to tell.
    """
    first, is_one = run.rows[0], abs(ratio - 1) < _RATE_ERROR
    groups = Counter(member.group for member in run.members.values())
    ranks = max(given or 0, *groups.values(), 0)
    if first.rooted:  # Gather and scatter have a root too, and a ratio under 1.
        return ["reduce"] if first.reduces else ["broadcast"] if is_one or not ratio else []
    rings = ["reduce_scatter"] if first.reduces else ["all_gather", "all_to_all"]
    if not ratio:
        return ["all_reduce"] * first.reduces + [*rings, "send"]
    if not is_one:
        return ["all_reduce"] if ratio > 1 else rings
    if ratio < 0.999 or ranks > 1000:  # With many ranks, (ranks - 1) / ranks is close to 1 too.
        return [*rings, "send"]
    return ["all_reduce"] * (first.reduces and ranks <= 2) + ["send"]


def _placement(run: _NcclRun, share: float, given: int | None) -> tuple[RankGroup, int | None, str]:
    """Return the timed group, the job's ranks per node if known, and a note for the user."""
    members = run.members
    implied = round(1 / (1 - share)) if 0 < share < _LARGEST_USABLE_SHARE else 0
    if not members:
        return RankGroup(given or implied), None, ""
    listed = max(members) + 1
    more_ran = share > (listed - 1) / listed + _RATE_ERROR
    is_split = len({member.group for member in members.values()}) > 1
    if len(members) < listed or run.shortened or more_ran:
        if is_split:
            raise ScenarioError("lists only some ranks of a split run; give the whole log")
        if given and given < listed:
            raise ScenarioError(f"lists rank {listed - 1}, so --ranks cannot be {given}")
        if not given and ((more_ran and not implied) or (not share and len(members) == listed)):
            raise ScenarioError("lists only its first ranks; give --ranks")
        size = given or (implied if more_ran else listed)
        note = f"lists only some ranks, and is taken to have {size}; --ranks says otherwise"
        return RankGroup(size), _only_node_size(members, size), "" if given else note
    per_node = -(-listed // len({member.host for member in members.values()}))
    if is_split:
        group = _first_group(members)
        return group, per_node, f"is split into groups of {group.size} ranks that ran at once"
    if share and share < (listed - 1) / listed - _RATE_ERROR:
        return RankGroup(listed), per_node, f"lists {listed} ranks, but its rates suggest {implied}"
    unused = f"lists all its {listed} ranks, so --ranks does not apply to it"
    return RankGroup(listed), per_node, unused if given not in (None, listed) else ""


def _first_group(members: dict[int, _NcclRank]) -> RankGroup:
    own = [rank for rank in sorted(members) if members[rank].group == members[0].group]
    stride = own[1] if len(own) > 1 else 1
    if own != [*range(0, stride * len(own), stride)]:
        raise ScenarioError("its groups' ranks are not evenly spaced; split by MOD or DIV")
    return RankGroup(len(own), stride)


def _only_node_size(members: dict[int, _NcclRank], ranks: int) -> int | None:
    """Return the ranks per node, if just one count agrees with the listed hosts and devices."""

    def agrees(size: int) -> bool:
        places = {(rank // size, member.host) for rank, member in members.items()}
        return len(places) == len(dict(places)) == len({host for _, host in places})

    least = max(member.device for member in members.values()) + 1
    sizes = [n for n in range(least, min(ranks, MAX_RANKS) + 1) if ranks % n == 0 and agrees(n)]
    return sizes[0] if len(sizes) == 1 else None


def _log_row(line: str) -> _NcclRow | None:
    match = _ROW.search(line)
    if not match or line[: match.start()].rstrip().endswith("#"):
        return None
    row = _NcclRow(
        int(match["bytes"]),
        reduces=match["reduction"] not in (None, "none"),
        rooted=int(match["root"] or -1) >= 0,
        seconds=float(match["time"]) * 1e-6,
        algorithm_rate=float(match["algorithm"]),
        bus_rate=float(match["bus"]),
    )
    return row if row.bytes and row.seconds else None


def _json_members(config: _JsonConfig) -> dict[int, _NcclRank]:
    """Return the members by rank. The report lists only the first device of each process."""
    devices = sorted(config.devices, key=lambda device: device.rank)
    each = config.nthreads * config.ngpus
    if each == 1 or len({(d.hostname, d.pid) for d in devices}) < len(devices):
        return {d.rank: _NcclRank(d.hostname, d.device, d.group) for d in devices}
    members = (_NcclRank(d.hostname, d.device + i, d.group) for d in devices for i in range(each))
    return dict(enumerate(members))


def _json_row(result: _JsonResult) -> _NcclRow:
    """Return a row timed by its rate, since under `-C 1` the report holds only the CPU's time."""
    timing, reduces = result.out_of_place, result.redop.strip() not in ("", "none")
    seconds = result.size / timing.alg_bw / 1e9
    return _NcclRow(result.size, reduces, result.root >= 0, seconds, timing.alg_bw, timing.bus_bw)
