"""As much of a run's timeline as files of a size that can still be opened have room for."""

from typing import NamedTuple

import pandas as pd

from zsim.program.operations import STEP_PHASES
from zsim.report.views.lanes import Sample, sample_of
from zsim.result import tables
from zsim.result.outcome import Outcome

MOST_CLASSES = 16
MOST_SPANS = 60_000
"""About 30 MB of trace.json, with their waits and the memory counters."""


class Excerpt(NamedTuple):
    """What trace.json, timeline.csv and collectives.csv hold."""

    sample: Sample
    steady_phases: tuple[str, ...] | None
    """Of the steady step; None for the whole run."""
    remark: str
    """What is left out, if anything."""

    def within(self, table: pd.DataFrame, steady_step: int) -> pd.DataFrame:
        """The rows whose `step` and `phase` are kept."""
        if self.steady_phases is None:
            return table
        return table[(table["step"] == steady_step) & table["phase"].isin(self.steady_phases)]

    @property
    def loses_something(self) -> bool:
        """Beyond ranks that are like one that is kept."""
        return bool(self.sample.left_out or self.steady_phases)


def excerpt_of(outcome: Outcome) -> Excerpt:
    """The whole run; failing that the steady step, of fewer and fewer ranks; or just its update."""

    def has_room(sample: Sample, phases: tuple[str, ...] | None) -> bool:
        return tables.span_count(outcome, sample.ranks, phases) <= MOST_SPANS

    sample = sample_of(outcome, MOST_CLASSES)
    if has_room(sample, None):
        return _excerpt(outcome, sample, None, "")
    step, fewer = f"step {outcome.steady_step}", sample
    while not (enough := has_room(fewer, STEP_PHASES)) and len(fewer.classes) > 1:
        fewer = sample_of(outcome, len(fewer.classes) - 1)
    if enough:
        return _excerpt(outcome, fewer, STEP_PHASES, step)
    return _excerpt(outcome, fewer, ("update",), f"the update of {step}")


def _excerpt(
    outcome: Outcome, sample: Sample, phases: tuple[str, ...] | None, part: str
) -> Excerpt:
    shown, ranks, limits = len(sample.classes), outcome.job.cluster.ranks, []
    if part:
        limits.append(f"only {part}, to stay within {MOST_SPANS:,} spans")
    if shown < ranks:
        kinds = "some kinds" if sample.left_out else "each kind"
        limits.append(f"one rank of {kinds}: {shown} of {ranks:,}")
    remark = f"timeline.csv and trace.json hold {', and '.join(limits)}." if limits else ""
    calls = f"collectives.csv is rank 0's{f', in {part}' if part else ''}." if limits else ""
    return Excerpt(sample, phases, " ".join(filter(None, (remark, sample.remark, calls))))
