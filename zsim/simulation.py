"""The road from a scenario to its outcome."""

from dataclasses import replace

from zsim.engine.garbage import collector_paused
from zsim.engine.run import check_size, run
from zsim.frameworks.checkpoints.life import write_life
from zsim.frameworks.job import Job
from zsim.frameworks.layout import Layout
from zsim.frameworks.parallel.parts import parts_of
from zsim.frameworks.prepare import framework_of, list_defaults, prepare
from zsim.program.operations import Program
from zsim.result.outcome import Outcome
from zsim.scenario.loading import Scenario


def write_layouts(scenario: Scenario) -> tuple[Layout, ...]:
    with scenario.origin.locating():
        return layouts_and_program(_job_of(scenario))[0]


def write_program(scenario: Scenario) -> tuple[Layout, Program]:
    with scenario.origin.locating():
        return program_of(_job_of(scenario))


def with_resume(scenario: Scenario) -> Scenario:
    """Return the scenario with a resume through the host, unless it says how to resume."""
    if scenario.settings.checkpoint.stated("resume"):
        return scenario
    return scenario.replace({"checkpoint.resume": "host"})


def _job_of(scenario: Scenario) -> Job:
    """Return the job. A whole run has failures, so one that states its tokens also resumes."""
    settings = scenario.settings
    job = prepare(with_resume(scenario) if settings.training.tokens else scenario)
    origin = scenario.origin
    if job.settings.checkpoint.resume != settings.checkpoint.resume:
        job.remarks.assumptions["checkpoint.resume"] = job.settings.checkpoint.resume
    job.remarks.warnings += origin.warnings
    job.remarks.notes += origin.notes
    job.remarks.assumptions |= origin.assumed
    return job


def program_of(job: Job) -> tuple[Layout, Program]:
    """The first layout, which without a mesh is the only one, and the program."""
    layouts, program = layouts_and_program(job)
    return layouts[0], program


def layouts_and_program(job: Job) -> tuple[tuple[Layout, ...], Program]:
    """What the job's framework writes, for each pipeline rank in turn."""
    training, framework = job.settings.training, framework_of(job.settings)
    check_size(training.steps * training.accumulation * 2 * job.pipeline.length)
    loops = [framework.loop(part) for part in parts_of(job)]
    job.remarks.assumptions = list_defaults(loops[0].layout) | job.remarks.assumptions
    program = write_life(loops, framework.checkpoints)
    job.remarks.drop_repeats()
    return tuple(layout for loop in loops for layout in loop.layouts), program


@collector_paused()
def simulate(scenario: Scenario, fold: bool = True, saved_by: tuple[Layout, ...] = ()) -> Outcome:
    """Return the scenario's outcome. It resumes its own checkpoint, or that of `saved_by`."""
    with scenario.origin.locating():
        job = replace(_job_of(scenario), saved_by=saved_by)
        layouts, program = layouts_and_program(job)
        return Outcome(scenario, layouts[0], run(program, job.cluster, fold), layouts)
