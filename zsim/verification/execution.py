"""A small job is trained sharded and unsharded, and the two are compared after every step.

Each rank has its own gradients, which depend on the parameters that it read, and NaN for whatever
it does not hold. The state is saved by canonical name, and restored under `generic` with other
ranks, another strategy and no mesh. Several steps are needed, since lost moments are invisible if
the restore comes before any state exists. The unsharded optimizer matches trajectories recorded
from torch.optim, but for LAMB, which torch lacks and which is checked by its defining property.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zsim.io.errors import ScenarioError
from zsim.job.layout import Layout
from zsim.program.operations import Program
from zsim.simulation.phases import write_program
from zsim.training.muon_lamb import blockwise
from zsim.verification.faults import Fault
from zsim.verification.optimizer import QUANTITIES
from zsim.verification.order import Deadlock, EventOrder
from zsim.verification.problem import FIRST_LOSS_SCALE, ToyProblem, UnshardedRun
from zsim.verification.ranks import Layouts, StageRanks, by_stage, original
from zsim.verification.sharded_run import ShardedRun
from zsim.verification.shrink import resharded, shrunk
from zsim.verification.stage import StageExecutor
from zsim.verification.update_rules import Mask, Values

TOLERANCE = 1e-12
"""Errors are relative to the largest magnitude that the unsharded run has for a quantity."""
_RATE_STEP = 0.25
_Pair = tuple[str, Values, Values, Mask | bool]
"""This is a quantity's name, its sharded and its unsharded values, and which of them are held."""


class Difference(NamedTuple):
    """This is the first value in which the sharded run departs from the unsharded one."""

    step: int
    tensor: str
    rank: int
    quantity: str
    sharded: float
    """This is NaN if the rank does not hold the value."""
    reference: float


@dataclass
class Execution:
    """This records how far the two runs agreed."""

    problem: ToyProblem
    before: Layout
    after: Layout
    """`before` and `after` are the first layouts of the saving and the resuming job."""
    restored_after: int
    steps: int = 0
    largest_error: float = 0.0
    difference: Difference | None = None


def execute(real: Layouts, fault: Fault, steps: int = 10, restore_after: int = 6) -> Execution:
    """Train with the framework's own program, save, resume on other ranks, and compare."""
    before, first_program = write_program(shrunk(real, max(restore_after, 1)))
    _require_whole_for_adafactor(*real, *before)
    for obstacle in filter(None, (need(before) for need in fault.needs)):
        raise ScenarioError(f"this fault cannot arise here: {obstacle}", "--inject")
    problem = _problem(before)
    resuming = resharded(before, steps - restore_after, keeps_pieces=bool(problem.blocks))
    after, second_program = write_program(resuming)
    execution = Execution(problem, before[0], after[0], restore_after)
    unsharded = UnshardedRun(problem)

    def started(layouts: Layouts, state: Values, scale: float) -> ShardedRun:
        return ShardedRun([fault.stage(problem, own, state, scale) for own in by_stage(layouts)])

    with np.errstate(all="ignore"):
        sharded = started(before, problem.fresh_state(), FIRST_LOSS_SCALE)
        if restore_after:
            _train(execution, sharded, fault.rewrite(before, first_program), unsharded)
        if not execution.difference:
            state = fault.load(problem, sharded.save(), after)
            sharded = started(after, state, float(sharded.stages[0].loss_scale[0]))
            _train(execution, sharded, second_program, unsharded)
    return execution


def _problem(layouts: Layouts) -> ToyProblem:
    blocks = {t.name: t.shape for layout in layouts for t in blockwise(layout)}
    # An overflow that all ranks see would not test their agreement.
    trainable = [t for x in layouts for t in x.job.model.trainable if t.elements][::-1]
    tied = {t for layout in layouts for t in layout.job.tied}
    overflowing = max(trainable, key=lambda t: (t not in tied, t.shape != t.whole_shape))
    return ToyProblem(layouts[0].job.whole, _RATE_STEP, blocks, original(overflowing).name)


def _require_whole_for_adafactor(*layouts: Layout) -> None:
    for layout in layouts:
        groups = (group for group in layout.job.groups if group.rule.storage == "factors")
        for tensor in (tensor for group in groups for tensor in group.trainable):
            is_cut = layout.ownership.is_split(tensor) or tensor.shape != tensor.whole_shape
            if is_cut or layout.optimizer_sees != "tensors":
                raise ScenarioError(
                    f"verify proves Adafactor on whole tensors only, and {tensor.name!r} is cut or "
                    "flattened here; use ddp, or a whole-tensor partition such as balanced, "
                    "without tensor or expert parallelism",
                    "optimizer.name",
                )


def _train(
    execution: Execution, sharded: ShardedRun, program: Program, unsharded: UnshardedRun
) -> None:
    problem, ranks = execution.problem, sharded.stages[0].ranks
    order = EventOrder(program, ranks.job.mesh, late=True)
    for step in order.steps:
        if not step:
            sharded.run(order.events(step))
            continue
        execution.steps += 1
        batch = problem.batch(execution.steps, len(ranks.ids))
        parameters = unsharded.parameters.copy()
        for stage in sharded.stages:
            stage.begin_step(batch)
        with suppress(Deadlock):  # What it leaves undone is a difference.
            sharded.run(order.events(step))
        unsharded.train(batch)
        for stage in sharded.stages:
            stage.end_step()
        pairs = (_pairs(stage, unsharded, parameters) for stage in sharded.stages)
        for quantity in zip(*pairs, strict=True):
            for stage, pair in zip(sharded.stages, quantity, strict=True):
                _compare(execution, stage.ranks, pair)
                if execution.difference:
                    return


def _compare(execution: Execution, ranks: StageRanks, pair: _Pair) -> None:
    quantity, found, whole, held = pair
    expected = whole[ranks.global_index]
    errors = np.where(held, np.abs(found - expected), 0) / (np.abs(whole).max() or 1)
    if (largest := float(errors.max(initial=0))) <= TOLERANCE:
        execution.largest_error = max(execution.largest_error, largest)
        return
    index, row = map(int, np.argwhere(~(errors <= TOLERANCE).T)[0])
    name, rank = ranks.tensor_at(index).name, int(ranks.ids[row])
    values = float(found[row, index]), float(expected[row, index])
    execution.difference = Difference(execution.steps, name, rank, quantity, *values)


def _pairs(stage: StageExecutor, unsharded: UnshardedRun, parameters: Values) -> Iterator[_Pair]:
    ranks, size = stage.ranks, stage.problem.size
    for read in stage.passes.read:
        yield "parameter read in forward", read, parameters, True
    has_state = ranks.owned & np.isin(np.arange(ranks.size), ranks.indices(ranks.trainable))
    expected = (unsharded.master, *unsharded.moments, np.full(size, unsharded.steps))
    for name, found, values in zip(QUANTITIES, stage.optimizer.state, expected, strict=True):
        yield name, found, values, has_state
    scales = np.broadcast_to(stage.loss_scale[:, None], has_state.shape)
    yield "loss scale", scales, np.full(size, unsharded.loss_scale), True
