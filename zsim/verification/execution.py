"""Trains the small job sharded and unsharded, and compares the two after every step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zsim.errors import ScenarioError
from zsim.frameworks.layout import Layout
from zsim.program.operations import Program
from zsim.simulation import program_of
from zsim.verification import snapshot
from zsim.verification.faults import Fault
from zsim.verification.machine import Machine
from zsim.verification.optimizer import QUANTITIES
from zsim.verification.order import steps_of
from zsim.verification.problem import FIRST_LOSS_SCALE, Problem
from zsim.verification.reference import Reference
from zsim.verification.rules import Values
from zsim.verification.shrink import moved, shrunk

TOLERANCE = 1e-12
"""Relative to the largest magnitude that the reference has for the quantity."""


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
    before: Layout
    after: Layout
    restored_after: int
    steps: int = 0
    """Compared so far."""
    largest_error: float = 0.0
    difference: Difference | None = None


def execute(real: Layout, fault: Fault, steps: int = 10, restore_after: int = 6) -> Execution:
    """The framework's own program first, then a save, and a restore on other ranks."""
    before, first_program = program_of(shrunk(real, max(restore_after, 1)))
    _require_whole_for_adafactor(real, before)
    after, second_program = program_of(moved(before, steps - restore_after))
    for obstacle in filter(None, (need(before) for need in fault.needs)):
        raise ScenarioError(f"this fault cannot arise here: {obstacle}", "--inject")
    problem = Problem(before.job)
    execution, reference = Execution(before, after, restore_after), Reference(problem)
    with np.errstate(all="ignore"):
        machine = fault.machine(problem, before, snapshot.fresh_state(problem), FIRST_LOSS_SCALE)
        if restore_after:
            _train(execution, machine, fault.rewrite(before, first_program), reference)
        if not execution.difference:
            state = fault.load(problem, snapshot.save(machine), after)
            machine = fault.machine(problem, after, state, float(machine.loss_scale[0]))
            _train(execution, machine, second_program, reference)
    return execution


def _require_whole_for_adafactor(*layouts: Layout) -> None:
    for layout in layouts:
        groups = (group for group in layout.job.groups if group.rule.storage == "factors")
        for tensor in (tensor for group in groups for tensor in group.trainable):
            if layout.ownership.is_split(tensor) or layout.optimizer_sees != "tensors":
                raise ScenarioError(
                    f"verify proves Adafactor on whole tensors only, and {tensor.name!r} is cut or "
                    "flattened here; use ddp, or a whole-tensor partition such as balanced",
                    "optimizer.name",
                )


def _train(execution: Execution, machine: Machine, program: Program, reference: Reference) -> None:
    problem = machine.problem
    for step, events in steps_of(program, late=True):
        if not step:
            machine.run(events)
            continue
        execution.steps += 1
        data, parameters = (
            problem.data(execution.steps, machine.network.ranks),
            reference.parameters.copy(),
        )
        machine.begin_step(data)
        machine.run(events)
        machine.end_step()
        reference.train(data)
        for quantity, found, expected, held in _pairs(machine, reference, parameters):
            errors = np.where(held, np.abs(found - expected), 0) / (np.abs(expected).max() or 1)
            if len(wrong := np.argwhere(~(errors <= TOLERANCE).T)):
                place, rank = map(int, wrong[0])
                values = float(found[rank, place]), float(expected[place])
                name = problem.tensor_at(place).name
                execution.difference = Difference(execution.steps, name, rank, quantity, *values)
                return
            execution.largest_error = max(execution.largest_error, float(errors.max()))


def _pairs(
    machine: Machine, reference: Reference, parameters: Values
) -> Iterator[tuple[str, Values, Values, Values]]:
    """A quantity's name, its values on every rank, the reference's, and which of them count."""
    size, everywhere = machine.problem.size, np.ones_like(machine.read)
    yield "parameter read in forward", machine.read, parameters, everywhere
    has_state = machine.network.owned * np.isin(np.arange(size), machine.problem.trainable) * 1.0
    expected = (reference.master, *reference.moments, np.full(size, reference.steps))
    for name, found, values in zip(QUANTITIES, machine.optimizer.state, expected, strict=True):
        yield name, found, values, has_state
    scales = machine.loss_scale[:, None] * everywhere
    yield "loss scale", scales, np.full(size, reference.loss_scale), everywhere
