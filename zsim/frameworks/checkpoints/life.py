"""A job from start to end: start-up, the steps, one save, and a resume and an export if asked."""

import numpy as np
from numpy.typing import NDArray

from zsim.errors import ScenarioError
from zsim.frameworks.caveats import remark_on_moments
from zsim.frameworks.checkpoints.export import export
from zsim.frameworks.checkpoints.files import Files, distributed_files, missing_state
from zsim.frameworks.checkpoints.formats import Formats, format_of, mode_of
from zsim.frameworks.checkpoints.loading import resume, start_up
from zsim.frameworks.job import Job
from zsim.frameworks.loop import TrainingLoop
from zsim.frameworks.weights import allocate_beside_weights
from zsim.program.operations import Program

_STEPS_BEHIND_A_WRITE = 2


def write_life(loop: TrainingLoop, formats: Formats) -> Program:
    job, out, settings = loop.job, loop.out, loop.job.settings.checkpoint
    saved, callers = format_of(loop.layout, formats), _callers(job)
    _remark(loop, formats)
    if job.pipeline_rank == 0:
        remark_on_moments(loop.layouts)
    out.begin(0, "init")
    start_up(loop)
    allocate_beside_weights(job, out)
    loop.reference.allocate()
    for _ in range(job.settings.training.steps):
        loop.write_step()
    out.begin(loop.step, "save", callers)
    files = Files(*np.sum([saved.files(layout) for layout in loop.layouts], axis=0))
    if writing := saved.save(loop, files):
        for _ in range(_STEPS_BEHIND_A_WRITE):
            loop.write_step()
        out.begin(loop.step, "save")
        out.wait(writing)
    if settings.resume != "none":
        out.begin(loop.step, "resume")
        resume(loop, saved)
    if settings.export != "none":
        out.begin(loop.step, "export")
        export(loop, saved)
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


def _remark(loop: TrainingLoop, formats: Formats) -> None:
    job, layout, settings = loop.job, loop.layout, loop.job.settings.checkpoint
    mode = mode_of(layout, formats)
    for key, value in (("mode", mode), ("start", settings.start)):
        if not settings.stated(key):
            job.remarks.assumptions[f"checkpoint.{key}"] = value
    if mode not in formats:
        job.remarks.notes.append(
            f"{job.settings.sharding.framework} has no {mode} save of its own; "
            f"it is simulated as the {format_of(layout, formats).call}."
        )
    if job.splits_model and format_of(layout, formats).files is not distributed_files:
        job.remarks.notes.append(
            f"On a mesh the {mode} save is simulated for each part of the model by itself."
        )
    if lost := missing_state(layout):
        job.remarks.warnings.append(
            f"The checkpoint is incomplete: it lacks optimizer state of {len(lost):,} of "
            f"{len(job.model.trainable):,} tensors. `zsim checkpoint` lists them."
        )
