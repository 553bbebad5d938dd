"""One rank's or node's memory through the run."""

from functools import cache

import numpy as np
import pandas as pd

from zsim.engine.ledger import Profile
from zsim.hardware.cluster import Durations
from zsim.mesh import Counts
from zsim.program.operations import Category
from zsim.result.memory import Memory, share_of

MOST_EVENTS = 200_000
"""Beyond this a pass gives three rows: its start, its peak and its end."""
_COLUMN = {category: column for column, category in enumerate(Category)}


def levels_table(memory: Memory, space: str, holder: int) -> pd.DataFrame:
    on_device = memory.ledgers("device")[memory.run.cohort_of_rank[holder]]
    ledger = on_device if space == "device" else memory.nodes
    place = int(np.searchsorted(ledger.holders, holder))
    in_full = sum(len(profile.changes) for _, _, profile in ledger.stretches) <= MOST_EVENTS

    @cache
    def course(profile: Profile) -> tuple[Durations, Counts]:
        """Its times from its start, and the change by category at each."""
        events = profile.changes
        times = np.array([profile.start] + [time for time, _, _ in events]) - profile.start
        changes = np.zeros((len(times), len(Category)), dtype=np.int64)
        columns = [_COLUMN[allocation.category] for _, allocation, _ in events]
        changes[np.arange(1, len(times)), columns] = [share_of(c, place) for _, _, c in events]
        if in_full:
            return times, changes
        kept = sorted({0, share_of(profile.peak.event, place), len(events)})
        return times[kept], np.diff(changes.cumsum(axis=0)[kept], axis=0, prepend=0)

    times, changes = zip(*(course(profile) for _, _, profile in ledger.stretches), strict=True)
    openings = [(start, *moment) for moment, start, _ in ledger.stretches]
    table = pd.DataFrame(openings, columns=["time", "step", "phase"])
    table = table.loc[table.index.repeat(list(map(len, times)))].reset_index(drop=True)
    table["time"] += np.concatenate(times)
    table[[category.value for category in Category]] = np.concatenate(changes).cumsum(axis=0)
    return table
