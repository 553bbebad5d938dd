"""Says why a run stopped short."""

import numpy as np

from zsim.engine.records import CohortRecord
from zsim.engine.streams import Arrivals, World
from zsim.io.errors import DeadlockError, ranks_named
from zsim.program.operations import Collective, Message, Timed


def deadlock(world: World, records: list[CohortRecord]) -> DeadlockError:
    """Return an error that blames a call that a finished rank skipped, or the earliest open one."""

    def absent_from(arrivals: Arrivals) -> set[int]:
        return set(arrivals[0][1].met) - {cohort.number for cohort, _ in arrivals}

    def suspicion(arrivals: Arrivals) -> tuple[bool, int]:
        (cohort, span), absent = arrivals[0], absent_from(arrivals)
        traces = [*records[cohort.number].traces, cohort.trace]
        running = all(len(records[n].traces) < len(records[n].passes) for n in absent)
        return running, next(i for i, trace in enumerate(traces) if span in trace.spans)

    def ranks_in(cohorts: set[int]) -> list[int]:
        found: list[int] = np.sort(np.concatenate([records[n].ranks for n in cohorts])).tolist()
        return found

    arrivals = min(world.meetings.values(), key=suspicion)
    operation, missing = arrivals[0][1].operation, absent_from(arrivals)
    present, absent = ranks_in({cohort.number for cohort, _ in arrivals}), ranks_in(missing)
    if isinstance(operation, Message):
        answer = "receives" if operation.op == "send" else "sends"
        elsewhere = [
            span.operation
            for others in world.meetings.values()
            for cohort, span in others
            if cohort.number in missing
        ]
        why = f"pipeline rank {operation.peer} ({ranks_named(absent)}) never {answer} it"
        why += f", being held up in {_call(elsewhere[0])}." if elsewhere else "."
    else:
        why = f"never on {ranks_named(absent)}. Every rank must make this call."
    return DeadlockError(
        f"deadlock in {_call(operation)}: it is called on {ranks_named(present)} and {why}",
        collective=operation.name,
        absent=absent,
    )


def _call(operation: Timed) -> str:
    op = f"{operation.op} " if isinstance(operation, Collective) else ""
    return f"{op}'{operation.name}'"
