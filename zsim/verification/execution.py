"""Trains the small job sharded and unsharded, and compares the two after every step."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from zsim.io.errors import ScenarioError
from zsim.job.layout import Layout
from zsim.program.operations import Program
from zsim.simulation.phases import write_program
from zsim.training.muon_lamb import blockwise
from zsim.verification import snapshot
from zsim.verification.faults import Fault
from zsim.verification.machine import Machine
from zsim.verification.network import Network
from zsim.verification.optimizer import QUANTITIES
from zsim.verification.order import Deadlock, Order
from zsim.verification.pieces import Layouts, by_stage, original
from zsim.verification.problem import FIRST_LOSS_SCALE, Problem
from zsim.verification.reference import Reference
from zsim.verification.rules import Values
from zsim.verification.shrink import moved, shrunk
from zsim.verification.stage import StageRanks

TOLERANCE = 1e-12
"""Relative to the largest magnitude that the reference has for the quantity."""
_RATE_STEP = 0.25
Held = NDArray[np.bool_] | bool


class Difference(NamedTuple):
    step: int
    tensor: str
    rank: int
    quantity: str
    sharded: float
    """NaN if the rank does not hold the value."""
    reference: float


@dataclass
class Execution:
    problem: Problem
    before: Layout
    after: Layout
    """With `before`, the first of each run."""
    restored_after: int
    steps: int = 0
    """Compared so far."""
    largest_error: float = 0.0
    difference: Difference | None = None


def execute(real: Layouts, fault: Fault, steps: int = 10, restore_after: int = 6) -> Execution:
    """The framework's own program first, then a save, and a restore on other ranks."""
    before, first_program = write_program(shrunk(real, max(restore_after, 1)))
    _require_whole_for_adafactor(*real, *before)
    for obstacle in filter(None, (need(before) for need in fault.needs)):
        raise ScenarioError(f"this fault cannot arise here: {obstacle}", "--inject")
    problem = _problem(before)
    after, second_program = write_program(
        moved(before, steps - restore_after, keeps_pieces=bool(problem.blocks))
    )
    execution = Execution(problem, before[0], after[0], restore_after)
    reference = Reference(problem)

    def started(layouts: Layouts, state: Values, scale: float) -> Machine:
        return Machine([fault.stage(problem, own, state, scale) for own in by_stage(layouts)])

    with np.errstate(all="ignore"):
        machine = started(before, snapshot.fresh_state(problem), FIRST_LOSS_SCALE)
        if restore_after:
            _train(execution, machine, fault.rewrite(before, first_program), reference)
        if not execution.difference:
            state = fault.load(problem, snapshot.save(machine), after)
            machine = started(after, state, float(machine.stages[0].loss_scale[0]))
            _train(execution, machine, second_program, reference)
    return execution


def _problem(layouts: Layouts) -> Problem:
    blocks = {t.name: t.shape for layout in layouts for t in blockwise(layout)}
    # An overflow that all ranks see would not test their agreement.
    trainable = [t for x in layouts for t in x.job.model.trainable if t.elements][::-1]
    tied = {t for layout in layouts for t in layout.job.tied}
    overflowing = max(trainable, key=lambda t: (t not in tied, t.shape != t.whole_shape))
    return Problem(layouts[0].job.whole, _RATE_STEP, blocks, original(overflowing).name)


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


def _train(execution: Execution, machine: Machine, program: Program, reference: Reference) -> None:
    problem, network = execution.problem, machine.stages[0].network
    order = Order(program, network.job.mesh, late=True)
    for step in order.steps:
        if not step:
            machine.run(order.happenings(step))
            continue
        execution.steps += 1
        batch = problem.batch(execution.steps, len(network.ranks))
        parameters = reference.parameters.copy()
        for stage in machine.stages:
            stage.begin_step(batch)
        with suppress(Deadlock):  # What it leaves undone is a difference.
            machine.run(order.happenings(step))
        reference.train(batch)
        for stage in machine.stages:
            stage.end_step()
        for quantity in zip(
            *(_pairs(s, reference, parameters) for s in machine.stages), strict=True
        ):
            for stage, pair in zip(machine.stages, quantity, strict=True):
                _compare(execution, stage.network, *pair)
                if execution.difference:
                    return


def _compare(
    execution: Execution, network: Network, quantity: str, found: Values, whole: Values, held: Held
) -> None:
    expected = whole[network.in_whole]
    errors = np.where(held, np.abs(found - expected), 0) / (np.abs(whole).max() or 1)
    if (largest := float(errors.max(initial=0))) <= TOLERANCE:
        execution.largest_error = max(execution.largest_error, largest)
        return
    place, row = map(int, np.argwhere(~(errors <= TOLERANCE).T)[0])
    name, rank = network.tensor_at(place).name, int(network.ranks[row])
    values = float(found[row, place]), float(expected[row, place])
    execution.difference = Difference(execution.steps, name, rank, quantity, *values)


def _pairs(
    stage: StageRanks, reference: Reference, parameters: Values
) -> Iterator[tuple[str, Values, Values, Held]]:
    """A quantity's name, its values on every rank, the reference's, and which of them count."""
    network, size = stage.network, stage.problem.size
    for read in stage.passes.read:
        yield "parameter read in forward", read, parameters, True
    has_state = network.owned & np.isin(np.arange(network.size), network.places(network.trainable))
    expected = (reference.master, *reference.moments, np.full(size, reference.steps))
    for name, found, values in zip(QUANTITIES, stage.optimizer.state, expected, strict=True):
        yield name, found, values, has_state
    scales = np.broadcast_to(stage.loss_scale[:, None], has_state.shape)
    yield "loss scale", scales, np.full(size, reference.loss_scale), True
