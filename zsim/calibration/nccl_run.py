"""One run of an nccl-tests program, and which collective over which ranks it timed."""

import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from zsim.calibration.samples import Measurements, Sample, op_named
from zsim.errors import ScenarioError
from zsim.hardware.cluster import RankGroup
from zsim.scenario.cluster import MAX_RANKS

_LARGEST_TELLING_SHARE = 0.99
"""Above 100 ranks, two decimals cannot tell one count from the next."""
_RATE_ERROR = 0.011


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
        if run.name and not op_named(run.name):
            found.notes.append(f"{path.name}: {run.name} is no collective that zsim simulates.")
            continue
        op, share = _collective(run, path)
        group, per_node, note = _placement(run, share, ranks)
        if not op or group.size < 2:
            raise ScenarioError("cannot tell that two or more ranks took part; give --ranks")
        if note and (note := f"{path.name} {note}.") not in found.notes:
            found.notes.append(note)
        samples = (
            Sample(op, r.bytes, group.size, per_node, r.seconds, group.stride) for r in run.rows
        )
        found.samples += [sample for sample in samples if sample.is_usable]
    if not found.samples:
        raise ScenarioError(
            "no usable rows; expected nccl-tests lines with a size above 0 and a time"
        )
    return found


def _collective(run: Run, path: Path) -> tuple[str | None, float]:
    """The op, and (ranks - 1) / ranks or else 0: the ratio of the two rates gives both away."""
    ratios = [row.bus_rate / row.algorithm_rate for row in run.rows if row.algorithm_rate > 1]
    ratio, first = statistics.median(ratios or [0.0]), run.rows[0]
    op = op_named(run.name)
    if not op and first.rooted:
        op = "reduce" if first.reduces else "broadcast"
    elif not op and first.reduces:
        op = ("all_reduce" if ratio > 0.999 else "reduce_scatter") if ratio else op_named(path.name)
    elif not op:
        op = "all_to_all" if op_named(path.name) == "all_to_all" else "all_gather"
    share = ratio / 2 if op == "all_reduce" else ratio
    return op, share if 0 < share < 1 and not first.rooted else 0.0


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
