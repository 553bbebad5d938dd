"""A job's phases in order: start-up, the steps, an evaluation, a save, a resume and an export."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from zsim.checkpointing.files import Saved
from zsim.checkpointing.formats import Format, Formats, bytes_read, export, format_of, mode_of
from zsim.checkpointing.loading import start_up
from zsim.checkpointing.saving import barrier
from zsim.engine.run import check_size
from zsim.frameworks.registry import framework_of
from zsim.io.errors import ScenarioError
from zsim.job.caveats import remark_on_moments
from zsim.job.job import Job, split_into_stages
from zsim.job.layout import Layout
from zsim.job.weights import allocate_beside_weights
from zsim.mesh import Counts
from zsim.program.operations import Program
from zsim.simulation.prepare import list_defaults
from zsim.training.evaluation import write_evaluation
from zsim.training.interpreter import Interpreter
from zsim.training.offload import STATES
from zsim.training.stage import Stage

_STEPS_BEHIND_A_WRITE = 2


class JobProgram(NamedTuple):
    """A job's program comes with the layouts that its framework chose, stage by stage."""

    layouts: tuple[Layout, ...]
    program: Program


def write_program(job: Job, resumes_from: Sequence[Layout] = ()) -> JobProgram:
    """Return what all stages do. They resume their own checkpoint, or that of `resumes_from`."""
    training, framework = job.settings.training, framework_of(job.settings)
    check_size(len(job.written_steps) * training.accumulation * 2 * job.pipeline.length)
    stage_hooks = [framework.build_hooks(part) for part in split_into_stages(job)]
    layouts = tuple(layout for hooks in stage_hooks for layout in hooks.stage.layouts)
    job.remarks.assumptions = list_defaults(layouts[0]) | job.remarks.assumptions
    chosen, callers = format_of(layouts[0], framework.checkpoints), _callers(job)
    _remark(layouts, framework.checkpoints)
    remark_on_moments(stage_hooks[0].stage.layouts)
    saved, resumes = chosen.of(layouts), job.settings.checkpoint.resume != "none"
    read = bytes_read(chosen, saved, resumes_from) if resumes else None
    for hooks in stage_hooks:
        hooks.stage.resumes_from = resumes_from
        _write_phases(Interpreter(hooks), chosen, saved, callers, read)
    job.remarks.drop_repeats()
    return JobProgram(layouts, tuple(each for hooks in stage_hooks for each in hooks.out.finish()))


def write_steps(job: Job) -> JobProgram:
    """Return a program of the job's steps alone, which is all that it takes to time them."""
    stage_hooks = list(map(framework_of(job.settings).build_hooks, split_into_stages(job)))
    for hooks in stage_hooks:
        trainer = Interpreter(hooks)
        hooks.out.begin(0, "init")
        hooks.start()
        allocate_beside_weights(trainer.job, hooks.out)
        trainer.reference.start()
        trainer.write_steps()
    layouts = tuple(layout for hooks in stage_hooks for layout in hooks.stage.layouts)
    return JobProgram(layouts, tuple(each for hooks in stage_hooks for each in hooks.out.finish()))


def _write_phases(
    trainer: Interpreter,
    chosen: Format,
    saved: Saved,
    callers: NDArray[np.bool_] | None,
    read: Counts | None,
) -> None:
    stage, job, out = trainer.hooks.stage, trainer.job, trainer.out
    out.begin(0, "init")
    start_up(stage, saved.layouts, trainer.hooks.start)
    allocate_beside_weights(job, out)
    trainer.reference.start()
    if trainer.engine:
        trainer.offloader.keep_only(())
        trainer.engine.start()
    trainer.write_steps()
    out.begin(trainer.step, "evaluation" if job.settings.evaluation else "save")
    trainer.offloader.keep_only(STATES)
    trainer.hooks.before_save()
    if job.settings.evaluation:
        write_evaluation(trainer)
        _begin_together(stage, trainer.step, "save")
    out.begin(trainer.step, "save", callers)
    if writing := chosen.save(stage, saved):
        for _ in range(_STEPS_BEHIND_A_WRITE):
            trainer.write_step()
        out.begin(trainer.step, "save")
        out.wait(writing)
    if read is not None:
        _begin_together(stage, trainer.step, "resume")
        trainer.offloader.keep_only(STATES)
        if chosen.resume(stage, read):
            trainer.write_step()
    if job.settings.checkpoint.export != "none":
        _begin_together(stage, trainer.step, "export")
        trainer.offloader.keep_only(STATES)
        export(stage, chosen, saved)


def _begin_together(stage: Stage, step: int, phase: str) -> None:
    """No stage runs ahead into the next phase, whose memory would then add to the last one's."""
    if stage.job.pipeline.ranks > 1:
        stage.out.begin(step, stage.out.passes[-1].phase)
        barrier(stage, "barrier")
    stage.out.begin(step, phase)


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
