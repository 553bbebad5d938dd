"""A job from start to end: start-up, the steps, one save, and a resume and an export if asked."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from zsim.errors import ScenarioError
from zsim.frameworks.caveats import remark_on_moments
from zsim.frameworks.checkpoints.export import export
from zsim.frameworks.checkpoints.files import Saved
from zsim.frameworks.checkpoints.formats import Format, Formats, format_of, mode_of
from zsim.frameworks.checkpoints.loading import bytes_read, start_up
from zsim.frameworks.checkpoints.sharded import agree
from zsim.frameworks.job import Job
from zsim.frameworks.layout import Layout
from zsim.frameworks.loop import TrainingLoop
from zsim.frameworks.weights import allocate_beside_weights
from zsim.mesh import Counts
from zsim.program.operations import Program

_STEPS_BEHIND_A_WRITE = 2


def write_life(loops: Sequence[TrainingLoop], formats: Formats) -> Program:
    """Of every pipeline rank, since all share one checkpoint and one file system."""
    job, layouts = loops[0].job, [layout for loop in loops for layout in loop.layouts]
    chosen, callers = format_of(layouts[0], formats), _callers(job)
    _remark(layouts, formats)
    remark_on_moments(loops[0].layouts)
    saved = chosen.of(layouts)
    read = None if job.settings.checkpoint.resume == "none" else bytes_read(chosen, saved)
    return tuple(each for loop in loops for each in _life(loop, chosen, saved, callers, read))


def _life(
    loop: TrainingLoop,
    chosen: Format,
    saved: Saved,
    callers: NDArray[np.bool_] | None,
    read: Counts | None,
) -> Program:
    job, out = loop.job, loop.out
    out.begin(0, "init")
    start_up(loop, saved.layouts)
    allocate_beside_weights(job, out)
    loop.reference.allocate()
    for _ in range(job.settings.training.steps):
        loop.write_step()
    out.begin(loop.step, "save", callers)
    if writing := chosen.save(loop, saved):
        for _ in range(_STEPS_BEHIND_A_WRITE):
            loop.write_step()
        out.begin(loop.step, "save")
        out.wait(writing)
    if read is not None:
        _begin_together(loop, "resume")
        chosen.resume(loop, read)
    if job.settings.checkpoint.export != "none":
        _begin_together(loop, "export")
        export(loop, chosen, saved)
    return out.finish()


def _begin_together(loop: TrainingLoop, phase: str) -> None:
    """No stage runs ahead into the next phase, whose memory would then add to the last one's."""
    if loop.job.pipeline.ranks > 1:
        loop.out.begin(loop.step, loop.out.passes[-1].phase)
        agree(loop, "barrier")
    loop.out.begin(loop.step, phase)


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


def _remark(layouts: Sequence[Layout], formats: Formats) -> None:
    job, settings = layouts[0].job, layouts[0].job.settings.checkpoint
    mode, chosen = mode_of(layouts[0], formats), format_of(layouts[0], formats)
    notes = job.remarks.notes
    for key, value in (("mode", mode), ("start", settings.start)):
        if not settings.stated(key):
            job.remarks.assumptions[f"checkpoint.{key}"] = value
    if mode not in formats:
        notes.append(
            f"{job.settings.sharding.framework} has no {mode} save of its own; "
            f"it is simulated as the {chosen.call}."
        )
    if chosen.note:
        notes.append(chosen.note)
    if settings.staging and (mode != "async" or settings.only_target):
        notes.append("checkpoint.staging has no effect: the save is not async.")
    if job.splits_model and chosen.reads == "scattered state":
        notes.append(
            f"Megatron's {mode} save gathers the state of each data group on one of its ranks, "
            "not the whole model on one."
        )
