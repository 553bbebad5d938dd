"""One run of an nccl-tests program, and which collective over which ranks it timed."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from zsim.calibration.samples import Measurements, Sample, op_named
from zsim.io.errors import ScenarioError
from zsim.mesh import RankGroup
from zsim.scenario.cluster import MAX_RANKS

_LARGEST_TELLING_SHARE = 0.99
"""Above 100 ranks, two decimals cannot tell one count from the next."""
_RATE_ERROR = 0.011
_LEAST_TELLING_RATE = 0.1
"""In GB/s. Below it, a rate's two decimals err by over 5%."""


class Row(NamedTuple):
    bytes: int
    reduces: bool
    rooted: bool
    seconds: float
    algorithm_rate: float
    bus_rate: float


class Member(NamedTuple):
    host: str
    device: int
    group: int = 0
    """NCCL_TESTS_SPLIT makes several, which run at once."""


@dataclass
class Run:
    name: str = ""
    members: dict[int, Member] = field(default_factory=dict)
    """By rank."""
    shortened: bool = False
    """Someone put dots in place of some members."""
    rows: list[Row] = field(default_factory=list)


def measurements_of(
    runs: list[Run], path: Path, ranks: int | None, device: str | None
) -> Measurements:
    """`ranks` stands in where a run does not list all its members."""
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
        samples = (Sample(op, r.bytes, group.size, per_node, r.seconds, group.stride) for r in rows)
        found.samples += [sample for sample in samples if sample.is_usable]
    found.notes = list(dict.fromkeys(found.notes))
    if not found.samples:
        message = "no usable rows; expected nccl-tests lines with a size above 0 and a time."
        raise ScenarioError(" ".join([message, *found.notes]).removesuffix("."))
    return found


def _transfers(rows: list[Row]) -> tuple[list[Row], str]:
    """Return the rows with the times of their transfers, and what the user should be told.

    Under `-C 1` the time column is the CPU's time to enqueue, and only the rates are the link's.
    """
    if all(
        math.isclose(r.bytes / r.seconds / 1e9, r.algorithm_rate, rel_tol=0.05, abs_tol=0.01)
        for r in rows
    ):
        return rows, ""
    telling = (row for row in rows if row.algorithm_rate >= _LEAST_TELLING_RATE)
    return (
        [row._replace(seconds=row.bytes / row.algorithm_rate / 1e9) for row in telling],
        "has times that disagree with its rates, as under -C 1, so size over algbw is used",
    )


def _collective(run: Run, path: Path, asked: int | None) -> tuple[str | None, float, str]:
    """Return the op, (ranks - 1) / ranks or else 0, and what the user should be told.

    Logs before mid-2025 do not name their program, so the file's name chooses among those that
    print such rows.
    """
    ratios = [row.bus_rate / row.algorithm_rate for row in run.rows if row.algorithm_rate > 1]
    ratio, note = statistics.median(ratios or [0.0]), ""
    op = op_named(run.name)
    if not run.name and (programs := _programs(run, ratio, asked)):
        op = op_named(path.name)
        if op not in programs:
            op, hint = programs[0], "name the file after it, such as all_reduce_perf.log"
            if not ratio and run.rows[0].reduces and len(programs) > 1:
                raise ScenarioError(f"does not say which program wrote it; {hint}")
            if len(programs) > 1:
                note = f"is taken for {op}; if another program wrote it, {hint}"
    share = ratio / 2 if op == "all_reduce" else ratio
    is_telling = 0 < share < 1 and op not in ("broadcast", "reduce", "send")
    return op, share if is_telling else 0.0, note


def _programs(run: Run, ratio: float, asked: int | None) -> list[str]:
    """Return the ops whose programs print such rows, the likeliest first.

    `ratio` is the bus rate over the algorithm's, or 0 if the rates are too low to tell.
    """
    first, is_one = run.rows[0], abs(ratio - 1) < _RATE_ERROR
    groups = Counter(member.group for member in run.members.values())
    ranks = max(asked or 0, *groups.values(), 0)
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


def _placement(run: Run, share: float, asked: int | None) -> tuple[RankGroup, int | None, str]:
    """The timed group, the job's ranks per node if known, and what the user should be told."""
    members = run.members
    implied = round(1 / (1 - share)) if 0 < share < _LARGEST_TELLING_SHARE else 0
    if not members:
        return RankGroup(asked or implied), None, ""
    listed = max(members) + 1
    more_ran = share > (listed - 1) / listed + _RATE_ERROR
    is_split = len({member.group for member in members.values()}) > 1
    if len(members) < listed or run.shortened or more_ran:
        if is_split:
            raise ScenarioError("lists only some ranks of a split run; give the whole log")
        if asked and asked < listed:
            raise ScenarioError(f"lists rank {listed - 1}, so --ranks cannot be {asked}")
        if not asked and ((more_ran and not implied) or (not share and len(members) == listed)):
            raise ScenarioError("lists only its first ranks; give --ranks")
        size = asked or (implied if more_ran else listed)
        note = f"lists only some ranks, and is taken to have {size}; --ranks says otherwise"
        return RankGroup(size), _only_node_size(members, size), "" if asked else note
    per_node = -(-listed // len({member.host for member in members.values()}))
    if is_split:
        group = _first_group(members)
        return group, per_node, f"is split into groups of {group.size} ranks that ran at once"
    if share and share < (listed - 1) / listed - _RATE_ERROR:
        return RankGroup(listed), per_node, f"lists {listed} ranks, but its rates suggest {implied}"
    unused = f"lists all its {listed} ranks, so --ranks does not apply to it"
    return RankGroup(listed), per_node, unused if asked not in (None, listed) else ""


def _first_group(members: dict[int, Member]) -> RankGroup:
    own = [rank for rank in sorted(members) if members[rank].group == members[0].group]
    stride = own[1] if len(own) > 1 else 1
    if own != [*range(0, stride * len(own), stride)]:
        raise ScenarioError("its groups' ranks are not evenly spaced; split by MOD or DIV")
    return RankGroup(len(own), stride)


def _only_node_size(members: dict[int, Member], ranks: int) -> int | None:
    """The ranks per node, if just one count agrees with the hosts and devices that are listed."""

    def agrees(size: int) -> bool:
        places = {(rank // size, member.host) for rank, member in members.items()}
        return len(places) == len(dict(places)) == len({host for _, host in places})

    least = max(member.device for member in members.values()) + 1
    sizes = [n for n in range(least, min(ranks, MAX_RANKS) + 1) if ranks % n == 0 and agrees(n)]
    return sizes[0] if len(sizes) == 1 else None
