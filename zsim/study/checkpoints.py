"""One checkpoint's whole life: its files, its phases, a move to other ranks, and its interval."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from zsim.errors import ScenarioError
from zsim.frameworks.checkpoints.files import (
    Files,
    missing_state,
    rounded,
    saved_weights,
    state_widths,
)
from zsim.frameworks.checkpoints.loading import bytes_read
from zsim.hardware.cluster import Counts
from zsim.partition.reshard import moves_between
from zsim.program.operations import STEP_PHASES
from zsim.result.outcome import Outcome
from zsim.result.summary import fit_figures
from zsim.result.tables import check_rows
from zsim.result.timing import phase_seconds
from zsim.scenario.loading import Scenario
from zsim.simulation import simulate
from zsim.study.goodput import Risk, risk_of
from zsim.study.remedies import Remedy, remedy_for


@dataclass(frozen=True)
class CheckpointStudy:
    saving: Outcome
    resuming: Outcome | None
    """The job that loads it on other ranks, or under another strategy."""

    @cached_property
    def files(self) -> Files:
        return self.saving.checkpoint_format.files(self.saving.layout)

    @cached_property
    def risk(self) -> Risk:
        return risk_of(self.saving)

    @cached_property
    def remedy(self) -> Remedy | None:
        return remedy_for(self.saving)

    @cached_property
    def missing(self) -> dict[str, int]:
        return missing_state(self.saving.layout)

    @property
    def obstacle(self) -> str | None:
        """Why the format does not allow the move."""
        if self.missing:
            return "the checkpoint is incomplete"
        old, new = self.saving.layout, (self.resuming or self.saving).layout
        return (
            None if old.ownership == new.ownership else self.saving.checkpoint_format.bound_to_ranks
        )

    @cached_property
    def moves(self) -> pd.DataFrame:
        """Between the two jobs' first shard groups. Any other group repeats them."""
        old, new = self.saving.layout, (self.resuming or self.saving).layout
        parts: list[pd.DataFrame] = []
        rows = 0
        widths = state_widths(old)
        for tensor in saved_weights(old) if old.shards_parameters else widths:
            width = widths.get(tensor, 0) + old.stored_width_of(tensor) * old.shards_parameters
            moves = moves_between(old.ownership[tensor], new.ownership[tensor])
            check_rows(rows := rows + len(moves.start), "moves")
            size = rounded(moves.elements * width)
            columns = {"tensor": tensor.name, **moves._asdict(), "bytes": size}
            parts.append(pd.DataFrame(columns))
        return pd.concat(parts, ignore_index=True)

    @cached_property
    def reads(self) -> Counts:
        """Bytes that each rank of the resuming job reads."""
        outcome = self.resuming or self.saving
        return bytes_read(outcome.layout, outcome.checkpoint_format)

    def phases(self) -> list[dict[str, Any]]:
        names = ("training" if p in STEP_PHASES else p for p in self.saving.run.phases)
        return [_phase(self.saving, name) for name in dict.fromkeys(names)]

    def figures(self) -> dict[str, Any]:
        """These keys are the public JSON."""
        outcome, settings = self.saving, self.saving.job.settings.checkpoint
        intervals = {"best": self.risk.best_interval, "stated": settings.interval}
        return {
            "verdict": outcome.verdict.word,
            "format": outcome.checkpoint_format.call,
            "phases": self.phases(),
            "stall": outcome.stall._asdict() | {"timeout": settings.timeout},
            "files": {
                f"{line}_bytes": sizes.tolist() for line, sizes in self.files._asdict().items()
            },
            "missing": self.missing,
            "remedy": self.remedy and self.remedy.figures(),
            "restart_time": self.risk.restart,
            "time_between_failures": self.risk.time_between_failures,
            "intervals": {name: self._interval(s) for name, s in intervals.items() if s},
            "reshard": self.resuming and self._reshard(self.resuming),
        }

    def _interval(self, seconds: float) -> dict[str, float]:
        return {
            "interval": seconds,
            "share_saving": self.risk.share_saving(seconds),
            "goodput": self.risk.expected_goodput(seconds),
            "simulated_goodput": self.risk.simulated_goodput(seconds, self.saving.job.cluster.seed),
        }

    def _reshard(self, resuming: Outcome) -> dict[str, Any]:
        return {
            "ranks": resuming.job.cluster.ranks,
            "partition": resuming.layout.partition.name,
            "allowed": not self.obstacle,
            "obstacle": self.obstacle,
            "verdict": resuming.verdict.word,
            "shard_group": resuming.layout.shard_group.size,
            "resume": _phase(resuming, "resume"),
            "read_bytes": self.reads.tolist(),
            "moves": self.moves.to_dict("records"),
        }


def study_checkpoint(
    scenario: Scenario, resume_on: int | None = None, partition: Any = None
) -> CheckpointStudy:
    """A resume through the host is always simulated, unless the scenario names another way."""
    settings = scenario.settings
    if not settings.checkpoint.stated("resume"):
        scenario = scenario.replace({"checkpoint.resume": "host"})
    saving = simulate(scenario)
    if resume_on is None and partition is None:
        return CheckpointStudy(saving, None)
    if settings.checkpoint.stated("resume") and settings.checkpoint.resume == "none":
        raise ScenarioError("must be host or device to resume on other ranks", "checkpoint.resume")
    ranks, group = (
        settings.cluster.ranks if resume_on is None else resume_on,
        settings.sharding.shard_group,
    )
    change: dict[str, Any] = dict.fromkeys(
        ("cluster.stragglers", "checkpoint.target_rank", "checkpoint.callers")
    )
    change |= {"cluster.ranks": ranks, **saving.framework.batch_in_training(saving.job)}
    if group and (group == settings.cluster.ranks or ranks % group):
        change["sharding.shard_group"] = None
    if partition is not None:
        change["sharding.partition"] = partition
    return CheckpointStudy(saving, simulate(scenario.replace(change)))


def _phase(outcome: Outcome, name: str) -> dict[str, Any]:
    verdict = outcome.verdict_in(STEP_PHASES if name == "training" else (name,))
    seconds = {"training": outcome.step_time, "save": outcome.stall.total}.get(name)
    return {
        "phase": name,
        "seconds": phase_seconds(outcome.run, name) if seconds is None else seconds,
        "verdict": verdict.word,
        "device": fit_figures(verdict.device),
        "host": fit_figures(verdict.host),
    }
