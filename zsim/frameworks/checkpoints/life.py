"""A job from start to end: start-up, the steps, one save, and a resume and an export if asked."""

import numpy as np
from numpy.typing import NDArray

from zsim.errors import ScenarioError
from zsim.frameworks.checkpoints.export import export
from zsim.frameworks.checkpoints.files import missing_state
from zsim.frameworks.checkpoints.formats import Formats, format_of, mode_of
from zsim.frameworks.checkpoints.loading import resume, start_up
from zsim.frameworks.job import Job
from zsim.frameworks.schedule import Schedule
from zsim.program.operations import Program

_STEPS_BEHIND_A_WRITE = 2


def write_life(schedule: Schedule, formats: Formats) -> Program:
    job, out, settings = schedule.job, schedule.out, schedule.job.settings.checkpoint
    saved, callers = format_of(schedule.layout, formats), _callers(job)
    _remark(schedule, formats)
    out.begin(0, "init")
    start_up(schedule)
    for _ in range(job.settings.training.steps):
        schedule.write_step()
    out.begin(schedule.step, "save", callers)
    if writing := saved.save(schedule, saved.files(schedule.layout)):
        for _ in range(_STEPS_BEHIND_A_WRITE):
            schedule.write_step()
        out.begin(schedule.step, "save")
        out.wait(writing)
    if settings.resume != "none":
        out.begin(schedule.step, "resume")
        resume(schedule, saved)
    if settings.export != "none":
        out.begin(schedule.step, "export")
        export(schedule, saved)
    return out.finish()


def _callers(job: Job) -> NDArray[np.bool_] | None:
    settings, ranks = job.settings.checkpoint, job.cluster.ranks
    for key, named in (
        ("target_rank", [settings.target_rank]),
        ("callers", settings.callers or []),
    ):
        if any(rank >= ranks for rank in named):
            raise ScenarioError(f"the ranks are 0 to {ranks - 1}", f"checkpoint.{key}")
    if not settings.callers:
        return None
    if settings.target_rank not in settings.callers:
        message = f"must include the target_rank, which is {settings.target_rank}"
        raise ScenarioError(message, "checkpoint.callers")
    return np.isin(np.arange(ranks), settings.callers)


def _remark(schedule: Schedule, formats: Formats) -> None:
    job, layout, settings = schedule.job, schedule.layout, schedule.job.settings.checkpoint
    mode = mode_of(layout, formats)
    for key, value in (("mode", mode), ("start", settings.start)):
        if not settings.stated(key):
            job.remarks.assumptions[f"checkpoint.{key}"] = value
    if mode not in formats:
        job.remarks.notes.append(
            f"{job.settings.sharding.framework} has no {mode} save of its own; "
            f"it is simulated as the {format_of(layout, formats).call}."
        )
    if lost := missing_state(layout):
        job.remarks.warnings.append(
            f"The checkpoint is incomplete: it lacks optimizer state of {len(lost):,} of "
            f"{len(job.model.trainable):,} tensors. `zsim checkpoint` lists them."
        )
