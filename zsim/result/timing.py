"""How long a step or a phase takes, and where the step's time goes."""

from typing import NamedTuple

import numpy as np

from zsim.engine.records import Run
from zsim.program.operations import COMPUTE, STEP_PHASES, Compute


class StepSplit(NamedTuple):
    """Seconds of the mean rank. They add up to the step."""

    compute: float
    exposed_communication: float
    """Compute stood still while a transfer ran."""
    waiting: float
    """Compute stood still for a slower rank."""


def passages_of(run: Run, phases: tuple[str, ...], step: int | None = None) -> list[int]:
    return [i for i, p in enumerate(run.program) if p.phase in phases and step in (None, p.step)]


def step_window(run: Run, step: int) -> tuple[float, float]:
    """From when the last rank starts the step to when the last rank ends it."""
    passages = passages_of(run, STEP_PHASES, step)
    return run.end_of(passages[0] - 1), run.end_of(passages[-1])


def phase_seconds(run: Run, phase: str) -> float:
    """How long training stands still in a phase outside the steps."""
    return sum(run.end_of(i) - run.end_of(i - 1) for i in passages_of(run, (phase,)))


def split_step(run: Run, step: int) -> StepSplit:
    passages = set(passages_of(run, STEP_PHASES, step))
    compute = exposed = 0.0
    for cohort in run.cohorts:
        exposed += len(cohort.ranks) * sum(cohort.exposed[i] for i in passages)
        for span in cohort.spans:
            op = span.operation
            if span.passage in passages and isinstance(op, Compute) and op.stream == COMPUTE:
                end = (
                    span.own_ends(cohort.ranks).mean()
                    if isinstance(op.seconds, np.ndarray)
                    else span.end
                )
                compute += len(cohort.ranks) * float(end - span.start)
    ranks = sum(len(cohort.ranks) for cohort in run.cohorts)
    start, end = step_window(run, step)
    waiting = end - start - (compute + exposed) / ranks
    return StepSplit(compute / ranks, exposed / ranks, waiting if waiting > 1e-9 else 0.0)
