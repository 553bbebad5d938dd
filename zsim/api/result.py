"""The Result that Python users hold."""

from functools import cached_property
from typing import Any

import pandas as pd

from zsim.result import tables
from zsim.result.outcome import Outcome
from zsim.result.summary import summary


class Result:
    """A simulated job. Tables are built when first asked for."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome

    @property
    def step_time(self) -> float:
        """Seconds of the steady step: all micro-batches, and no checkpoint."""
        return self._outcome.step_time

    @property
    def verdict(self) -> str:
        """`fits`, `tight`, `out-of-memory` or `unknown`, over every step and phase."""
        return self._outcome.verdict.word

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """A row per rank: what it owns, and its memory between steps and at its peaks."""
        return tables.ranks(self._outcome)

    @cached_property
    def parameters(self) -> pd.DataFrame:
        """A row per distinct tensor, in module order."""
        return tables.parameters(self._outcome)

    @cached_property
    def ownership(self) -> pd.DataFrame:
        """Ranges of each flattened tensor and their ranks, without padding."""
        return tables.ownership(self._outcome)

    @cached_property
    def collectives(self) -> pd.DataFrame:
        """The collectives that rank 0 joins, in issue order."""
        return tables.collectives(self._outcome)

    @cached_property
    def timeline(self) -> pd.DataFrame:
        """Every rank's compute, transfer and wait spans."""
        return tables.timeline(self._outcome)

    @cached_property
    def memory(self) -> pd.DataFrame:
        """What is live on each rank at each phase's peak."""
        return tables.memory(self._outcome)

    def to_dict(self) -> dict[str, Any]:
        """The figures, balance, warnings and assumptions, as `zsim run --json` prints them."""
        return summary(self._outcome)
