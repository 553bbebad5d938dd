"""The audit checks the real ownership map and program at full size, without any values."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from zsim.checkpointing.files import missing_state
from zsim.io.errors import counted, rank_list
from zsim.job.layout import Layout
from zsim.mesh import Mesh
from zsim.model.tensors import Tensor
from zsim.partition.placement import Placement, Replicated
from zsim.program.operations import Collective, Program
from zsim.verification.order import Deadlock, EventOrder
from zsim.verification.ranks import Layouts, by_stage
from zsim.verification.tracker import GRADIENT, NORM, ONCE, PARAMETER, DataflowTracker, Violation

OWNER = "each element has one owner in a shard group"
ORDER = "every rank joins every collective, in one order"
SAVED = "the checkpoint holds every owner's state"
RULES = (OWNER, ONCE, GRADIENT, NORM, PARAMETER, ORDER, SAVED)


class Finding(NamedTuple):
    """A finding says how one of the `RULES` is broken."""

    rule: str
    detail: str


def audit(layouts: Layouts, program: Program) -> list[Finding]:
    """Return the first breach of each kind that can be judged, or nothing if all `RULES` hold."""
    findings = [fault for layout in layouts for fault in _ownership_findings(layout)][:1]
    if not findings:
        findings += [*_dataflow_findings(layouts, program)][:1]
        if missing := [name for layout in layouts for name in missing_state(layout)]:
            names = ", ".join(missing[:3]) + (", ..." if len(missing) > 3 else "")
            count = counted(len(missing), "tensor")
            findings.append(Finding(SAVED, f"the checkpoint lacks state of {count}: {names}"))
    return findings + [*_missed_collectives(layouts[0].job.mesh, program)][:1]


def _ownership_findings(layout: Layout) -> Iterator[Finding]:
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


def _dataflow_findings(layouts: Layouts, program: Program) -> Iterator[Finding]:
    mesh = layouts[0].job.mesh
    tied = [_owners_key(layout.ownership[t]) for layout in layouts for t in layout.job.tied]
    for late in (False, True):
        trackers = [DataflowTracker(own, len(set(tied)) < 2) for own in by_stage(layouts)]
        order, stage = EventOrder(program, mesh, late), 0
        race = ", if a collective that nothing waits for runs late" if late else ""
        for step in order.steps:
            try:
                for together in order.events(step):
                    for stage, event in together.items():
                        trackers[stage].follow(event)
                for stage in range(len(trackers) if step else 0):
                    trackers[stage].end_step()
            except Violation as violation:
                where = f"step {step}, stage {stage}" if len(trackers) > 1 else f"step {step}"
                yield Finding(violation.rule, f"{where}: {violation.detail}{race}")
                return
            except Deadlock as deadlock:
                yield Finding(ORDER, f"step {step}: {deadlock}")
                return


def _owners_key(placement: Placement) -> tuple[bytes, ...]:
    """Return a key that is equal for placements that give each element the same owner."""
    return tuple(np.asarray(each).tobytes() for each in placement.pieces())


def _missed_collectives(mesh: Mesh, program: Program) -> Iterator[Finding]:
    """Yield the collectives that some ranks never join, as when they skip a pass."""
    ranks = np.arange(mesh.ranks)
    for each in {(id(p.operations), id(p.ranks)): p for p in program}.values():
        calls = {op.group: op for op in each.operations[::-1] if isinstance(op, Collective)}
        for group, call in calls.items():
            name = f"{call.op} '{call.name}' in {each.phase}"
            if mesh.ranks % math.prod(group.dimensions[-1]):
                yield Finding(ORDER, f"the groups of {name} do not tile the ranks")
            elif each.ranks is not None:
                tiles = group.tile_of(ranks)
                here = mesh.coordinates("pipeline") == each.pipeline_rank
                absent = ranks[np.isin(tiles, tiles[each.ranks]) & ~each.ranks & here]
                if len(absent):
                    yield Finding(ORDER, f"ranks {rank_list(absent.tolist())} never join {name}")
