"""A job from start to end: start-up, the steps, and one save."""

from zsim.errors import ScenarioError
from zsim.frameworks.checkpoints.formats import Formats
from zsim.frameworks.schedule import Schedule
from zsim.program.operations import Program


def write_life(schedule: Schedule, formats: Formats) -> Program:
    job, out = schedule.job, schedule.out
    checkpoint = job.settings.checkpoint
    mode = checkpoint.mode or next(iter(formats))
    if mode not in formats:
        raise ScenarioError(f"this framework saves {' or '.join(formats)}", "checkpoint.mode")
    if checkpoint.target_rank >= job.cluster.ranks:
        raise ScenarioError(f"the ranks are 0 to {job.cluster.ranks - 1}", "checkpoint.target_rank")
    if not checkpoint.mode:
        job.remarks.assumptions["checkpoint.mode"] = mode
    out.begin(0, "init")
    schedule.start()
    for _ in range(job.settings.training.steps):
        schedule.write_step()
    out.begin(schedule.step, "save")
    formats[mode](schedule)
    return out.finish()
