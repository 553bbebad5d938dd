"""A checkpoint is studied from save to resume: its files, phases, resharding and interval."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from zsim.analysis.fixes import Fix, fix_for
from zsim.analysis.goodput import Risk, risk_of
from zsim.analysis.whole_run import DAY
from zsim.checkpointing.export import bytes_gathered_on_save
from zsim.checkpointing.files import Files, missing_state, rounded
from zsim.checkpointing.formats import bytes_read
from zsim.checkpointing.resharding import blocks_between, degrees_of
from zsim.io.errors import ScenarioError
from zsim.io.schema import parse
from zsim.mesh import Counts
from zsim.program.operations import ROLLOUT_PHASES, STEP_PHASES
from zsim.result.outcome import Outcome
from zsim.result.spans import check_rows
from zsim.result.summary import fit_figures
from zsim.result.timing import phase_seconds
from zsim.scenario.loading import Scenario
from zsim.scenario.parallel import ParallelSection
from zsim.simulation.run import simulate, with_resume

if TYPE_CHECKING:
    import pandas as pd

_TRAINING = (*ROLLOUT_PHASES, *STEP_PHASES)


@dataclass(frozen=True)
class CheckpointStudy:
    """This holds the job that saves a checkpoint, and the job that loads it."""

    saving: Outcome
    resuming: Outcome | None
    """This job loads it on other ranks, mesh or strategy, if one was asked for."""

    @cached_property
    def files(self) -> Files:
        """Return the sizes of the checkpoint's files."""
        return self.saving.checkpoint_format.of(self.saving.layouts).files

    @cached_property
    def risk(self) -> Risk | None:
        """Return what saves and failures cost, or None if the checkpoint cannot resume."""
        return risk_of(self.saving)

    @cached_property
    def bytes_per_save(self) -> int:
        """Return the bytes that one save writes, with any full weights that it gathers."""
        return self.files.size + bytes_gathered_on_save(self.saving.layouts)

    @property
    def intervals(self) -> dict[str, dict[str, float]]:
        """Return what it costs to save at the `best`, `practical` and `stated` intervals."""
        if not (risk := self.risk):
            return {}
        named = {"best": risk.best_interval, "practical": risk.practical_interval} | risk.intervals
        return {name: self._costs(risk, seconds) for name, seconds in named.items() if seconds}

    def _costs(self, risk: Risk, interval: float) -> dict[str, float]:
        return {
            "interval": interval,
            "steps": max(round(interval / self.saving.step_time), 1),
            "share_saving": risk.share_saving(interval),
            "share_writing_behind": risk.share_writing_behind(interval),
            "goodput": risk.expected_goodput(interval),
            "bytes_per_day": round(self.bytes_per_save * DAY * risk.saves_per_second(interval)),
        }

    @cached_property
    def fix(self) -> Fix | None:
        """Return a fix, if the saving job runs out of memory or is tight."""
        return fix_for(self.saving)

    @cached_property
    def missing(self) -> dict[str, int]:
        """Return the tensors whose state the checkpoint lacks."""
        return missing_state(*self.saving.layouts)

    @property
    def obstacle(self) -> str | None:
        """Return why the resuming job cannot load the checkpoint, if it cannot."""
        if self.missing:
            return "the checkpoint is incomplete"
        old, new = self.saving, self.resuming or self.saving
        return old.checkpoint_format.obstacle(old.layouts, new.layouts)

    @cached_property
    def cannot_resume(self) -> str | None:
        """Return why the checkpoint cannot resume, in this job or in the new one."""
        if fault := self.saving.checkpoint_fault:
            return fault.reason
        if not self.resuming:
            return None
        if self.obstacle:
            return f"the new job cannot load it, as {self.obstacle}"
        fit = self.resuming.verdict_in(("init", "resume", *_TRAINING)).worst
        if first := fit.first_overflow:
            return f"the new job runs out of {fit.space} memory in {first.phase}"
        return None

    @cached_property
    def moves(self) -> "pd.DataFrame":
        """Return the ranges that go to the first shard group of each new data group."""
        import pandas as pd

        old, new = self.saving, self.resuming or self.saving
        blocks, rows = [], 0
        for block in blocks_between(old.layouts, new.layouts):
            check_rows(rows := rows + len(block.moves.start), "moves")
            blocks.append(block)
        counts = [len(block.moves.start) for block in blocks]
        names, regions, moves, widths = zip(*blocks, strict=True)
        start, stop, strides, old_rank, new_rank = zip(*moves, strict=True)
        elements = np.concatenate([m.elements for m in moves])
        columns = {
            "tensor": np.repeat(np.array(names, dtype=object), counts),
            "start": np.concatenate(start),
            "stop": np.concatenate(stop),
            "stride": np.repeat(strides, counts),
            "old_rank": np.concatenate(old_rank),
            "new_rank": np.concatenate(new_rank),
            "bytes": rounded(elements * np.repeat(widths, counts)),
        }
        if old.job.splits_model or new.job.splits_model:
            columns["region"] = np.repeat(np.array(regions, dtype=object), counts)
        return pd.DataFrame(columns)

    @cached_property
    def reads(self) -> Counts:
        """Return the bytes that each rank of the resuming job reads."""
        outcome = self.resuming or self.saving
        chosen, written_by = outcome.checkpoint_format, self.saving.layouts if self.resuming else ()
        return bytes_read(chosen, chosen.of(outcome.layouts), written_by)

    def phases(self) -> list[dict[str, Any]]:
        """Return a row for each phase of the saving job."""
        names = ("training" if p in _TRAINING else p for p in self.saving.run.phases)
        fault = bool(self.saving.checkpoint_fault)
        return [_phase(self.saving, name, fault) for name in dict.fromkeys(names)]

    def figures(self) -> dict[str, Any]:
        """Return the figures of `zsim checkpoint --json`."""
        outcome, settings = self.saving, self.saving.job.settings.checkpoint
        return {
            "verdict": outcome.verdict.word,
            "cannot_resume": self.cannot_resume,
            "format": outcome.checkpoint_format.call,
            "phases": self.phases(),
            "step_time": outcome.step_time,
            **outcome.step_time_range.figures(),
            "global_batch": outcome.job.global_batch,
            "stall": outcome.stall._asdict() | {"timeout": settings.timeout},
            "files": {f"{kind}_bytes": n.tolist() for kind, n in self.files._asdict().items()},
            "bytes_per_save": self.bytes_per_save,
            "missing": self.missing,
            "remedy": self.fix and self.fix.figures(),
            **self._risk_figures(),
            "reshard": self.resuming and self._reshard(self.resuming),
        }

    def _risk_figures(self) -> dict[str, Any]:
        if not (risk := self.risk):
            unknown = ("restart_time", "time_between_failures", "goodput", "bytes_per_day")
            return dict.fromkeys(unknown) | {"intervals": {}}
        seed = self.saving.job.cluster.seed
        intervals = {
            name: costs | {"simulated_goodput": risk.simulated_goodput(costs["interval"], seed)}
            for name, costs in self.intervals.items()
        }
        return {
            "restart_time": risk.restart,
            "time_between_failures": risk.time_between_failures,
            "goodput": risk.goodput,
            "bytes_per_day": self._costs(risk, risk.interval)["bytes_per_day"],
            "intervals": intervals,
        }

    def _reshard(self, resuming: Outcome) -> dict[str, Any]:
        is_unusable = bool(self.obstacle or self.saving.checkpoint_fault)
        return {
            "ranks": resuming.job.cluster.ranks,
            "parallel": degrees_of(resuming.job) | {"data": resuming.job.mesh.size("data")},
            "partition": resuming.layouts[0].partition.name,
            "allowed": not self.obstacle,
            "obstacle": self.obstacle,
            "verdict": resuming.verdict.word,
            "step_time": resuming.step_time,
            **resuming.step_time_range.figures(),
            "tokens_per_second": resuming.tokens_per_second,
            "global_batch": resuming.job.global_batch,
            "shard_group": resuming.layouts[0].shard_group.size,
            "resume": _phase(resuming, "resume", is_unusable),
            "read_bytes": self.reads.tolist(),
            "moves": self.moves.to_dict("records"),
        }


def study_checkpoint(
    scenario: Scenario,
    resume_on: int | None = None,
    partition: Any = None,
    parallel: Mapping[str, Any] | None = None,
) -> CheckpointStudy:
    """Simulate a save and a resume, through the host unless the scenario names another way.

    The resuming job may differ in its rank count, its partition, and these keys of `parallel`.
    """
    settings = scenario.settings
    if parallel is not None:
        parse(ParallelSection, parallel, "parallel")
    scenario = with_resume(scenario)
    saving = simulate(scenario)
    if resume_on is None and partition is None and not parallel:
        return CheckpointStudy(saving, None)
    if settings.checkpoint.stated("resume") and settings.checkpoint.resume in ("none", "in-place"):
        raise ScenarioError("must be host or device to resume on other ranks", "checkpoint.resume")
    name_old_ranks = (
        "cluster.stragglers",
        "cluster.slow_nodes",
        "checkpoint.target_rank",
        "checkpoint.callers",
    )
    change: dict[str, Any] = dict.fromkeys(name_old_ranks)
    change["cluster.ranks"] = settings.cluster.ranks if resume_on is None else resume_on
    change |= saving.framework.batch_in_training(saving.job) | _to_mesh(saving, parallel or {})
    if partition is not None:
        change["sharding.partition"] = partition
    moved = scenario.replace(change)
    if group := settings.sharding.shard_group:
        new = moved.settings.parallel
        tensor, pipeline = (
            getattr(new, axis) if new.stated(axis) else saving.job.mesh.size(axis)
            for axis in ("tensor", "pipeline")
        )
        along_data = moved.settings.cluster.ranks // (tensor * pipeline)
        if group == saving.job.data_group.size or along_data % group:
            moved = moved.replace({"sharding.shard_group": None})
    return CheckpointStudy(saving, simulate(moved, resumes_from=saving.layouts))


def _to_mesh(saving: Outcome, parallel: Mapping[str, Any]) -> dict[str, Any]:
    """Return the overrides for `parallel`, which drop what only suited the old pipeline."""
    dropped: tuple[str, ...] = ()
    if parallel.keys() & {"pipeline", "virtual_stages", "schedule"}:
        dropped = ("layers",)
    if parallel.get("pipeline") == 1:
        dropped += ("virtual_stages", "schedule")
    keys = dict.fromkeys(dropped) | dict(parallel)
    restated = dict.fromkeys(saving.framework.options_behind(saving.job, keys))
    return restated | {f"parallel.{key}": value for key, value in keys.items()}


def _phase(outcome: Outcome, name: str, is_unusable: bool) -> dict[str, Any]:
    """Return a phase's row. A resume is impossible, even if it fits, with nothing to load."""
    verdict = outcome.verdict_in(_TRAINING if name == "training" else (name,))
    is_moot = is_unusable and name == "resume" and verdict.worst.room >= 0
    seconds = {"training": outcome.step_time, "save": outcome.stall.total}.get(name)
    return {
        "phase": name,
        "seconds": phase_seconds(outcome.run, name) if seconds is None else seconds,
        "verdict": "impossible" if is_moot else verdict.word,
        "device": fit_figures(verdict.device),
        "host": fit_figures(verdict.host),
    }
