"""Where cohorts meet: an operation goes ahead when its last member arrives."""

from dataclasses import dataclass, field

import numpy as np
import simpy

from zsim.engine.folding import parties
from zsim.errors import DeadlockError, ranks_named
from zsim.hardware.cluster import Counts, RankGroup
from zsim.program.operations import Collective, Timed


@dataclass
class Meeting:
    operation: Timed
    party: tuple[int, ...]
    over: simpy.Event
    arrived: set[int] = field(default_factory=set)


class Rendezvous:
    def __init__(self, env: simpy.Environment, cohorts: Counts, groups: set[RankGroup]) -> None:
        self.env, self.cohorts = env, cohorts
        self.parties = {group: parties(cohorts, group) for group in groups}
        self.open: dict[tuple[int, int], Meeting] = {}

    def arrive(
        self, serial: int, operation: Timed, party: tuple[int, ...], cohort: int
    ) -> tuple[bool, simpy.Event]:
        """Whether `cohort` is the last to arrive, and the event that the last one must fire."""
        key = serial, party[0]
        if key not in self.open:
            self.open[key] = Meeting(operation, party, self.env.event())
        meeting = self.open[key]
        meeting.arrived.add(cohort)
        if last := len(meeting.arrived) == len(party):
            del self.open[key]
        return last, meeting.over

    def check_none_stuck(self) -> None:
        if not self.open:
            return
        meeting = self.open[min(self.open)]
        operation, missing = meeting.operation, sorted(set(meeting.party) - meeting.arrived)
        name = (
            f"{operation.op} '{operation.name}'"
            if isinstance(operation, Collective)
            else f"'{operation.name}'"
        )
        absent = np.flatnonzero(np.isin(self.cohorts, missing)).tolist()
        present = np.flatnonzero(np.isin(self.cohorts, list(meeting.arrived))).tolist()
        raise DeadlockError(
            f"deadlock in {name}: it is called on {ranks_named(present)} and never on "
            f"{ranks_named(absent)}. Every rank must make this call.",
            collective=operation.name,
            absent=absent,
        )
