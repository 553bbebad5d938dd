"""Checks the real map and program at full size, following each tensor without its values."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from zsim.errors import counted, rank_list
from zsim.frameworks.checkpoints.files import missing_state
from zsim.frameworks.layout import Layout
from zsim.model.tensors import Tensor
from zsim.partition.placement import Placement, Replicated
from zsim.program.operations import Collective, Program
from zsim.verification.order import steps_of
from zsim.verification.tracker import GRADIENT, NORM, ONCE, PARAMETER, Tracker, Violation

OWNER = "each element has one owner in a shard group"
ORDER = "every rank joins every collective, in one order"
SAVED = "the checkpoint holds every owner's state"
RULES = (OWNER, ONCE, GRADIENT, NORM, PARAMETER, ORDER, SAVED)


class Finding(NamedTuple):
    rule: str
    detail: str


def audit(layout: Layout, program: Program) -> list[Finding]:
    """The first breach of each kind that can be judged; empty if all RULES hold."""
    findings = [*_ownership_faults(layout)][:1]
    if not findings:
        findings += [*_flow_faults(layout, program)][:1]
        if missing := missing_state(layout):
            names = ", ".join([*missing][:3]) + ", ..." * (len(missing) > 3)
            findings.append(
                Finding(
                    SAVED,
                    f"the checkpoint lacks state of {counted(len(missing), 'tensor')}: {names}",
                )
            )
    return findings + [*_absences(layout, program)][:1]


def _ownership_faults(layout: Layout) -> Iterator[Finding]:
    model, ownership = layout.job.model, layout.ownership
    for tensor in model.tensors:
        if tensor in ownership:
            if fault := _coverage_fault(tensor, ownership[tensor], ownership.ranks):
                yield Finding(OWNER, f"{tensor.name}: {fault}")
        elif tensor.trainable or layout.shards_parameters:
            yield Finding(OWNER, f"{tensor.name} has no owner")
        for alias in set(tensor.aliases) & ownership.placements.keys():
            yield Finding(OWNER, f"{alias} is placed apart from {tensor.name}, which it is tied to")


def _coverage_fault(tensor: Tensor, placement: Placement, ranks: int) -> str | None:
    start, stop, rank, stride = placement.pieces()
    if ((rank < 0) | (rank >= ranks)).any():
        return "an owner is outside the shard group"
    if isinstance(placement, Replicated):
        covered = placement.elements == tensor.elements and placement.ranks == ranks
    elif stride > 1:
        residues = np.arange(min(stride, tensor.elements))
        covered = np.array_equal(start, residues) and bool((stop == tensor.elements).all())
    else:
        covered = np.array_equal(np.r_[start, tensor.elements], np.r_[0, stop])
    return None if covered else "its ranges leave a gap or overlap"


def _flow_faults(layout: Layout, program: Program) -> Iterator[Finding]:
    for late in (False, True):
        tracker = Tracker(layout)
        for step, events in steps_of(program, late):
            try:
                for event in events:
                    tracker.follow(event)
                if step:
                    tracker.end_step()
            except Violation as violation:
                race = ", if a collective that nothing waits for runs late" * late
                yield Finding(violation.rule, f"step {step}: {violation.detail}{race}")
                return


def _absences(layout: Layout, program: Program) -> Iterator[Finding]:
    """All ranks run one list of operations, so only a skipped passage breaks the order."""
    ranks = np.arange(layout.job.cluster.ranks)
    for passage in program:
        calls = {op.group: op for op in passage.operations[::-1] if isinstance(op, Collective)}
        for group, call in calls.items():
            name = f"{call.op} '{call.name}' in {passage.phase}"
            if len(ranks) % (group.size * group.stride):
                yield Finding(ORDER, f"the groups of {name} do not tile the ranks")
            elif passage.ranks is not None:
                tiles = group.tile_of(ranks)
                absent = ranks[np.isin(tiles, tiles[passage.ranks]) & ~passage.ranks]
                if len(absent):
                    yield Finding(ORDER, f"ranks {rank_list(absent.tolist())} never join {name}")
