"""The road from a scenario to its outcome."""

from zsim.engine.run import check_size, run
from zsim.frameworks.checkpoints.life import write_life
from zsim.frameworks.job import Job
from zsim.frameworks.layout import Layout
from zsim.frameworks.prepare import framework_of, list_defaults, prepare
from zsim.program.operations import Program
from zsim.result.outcome import Outcome
from zsim.scenario.loading import Scenario


def write_program(scenario: Scenario) -> tuple[Layout, Program]:
    with scenario.origin.locating():
        return program_of(prepare(scenario))


def program_of(job: Job) -> tuple[Layout, Program]:
    """The map and the program that the job's framework writes."""
    training, framework = job.settings.training, framework_of(job.settings)
    check_size(training.steps * training.accumulation * 2 * len(job.model.segments))
    loop = framework.loop(job)
    job.remarks.assumptions = list_defaults(loop.layout) | job.remarks.assumptions
    return loop.layout, write_life(loop, framework.checkpoints)


def simulate(scenario: Scenario, fold: bool = True) -> Outcome:
    layout, program = write_program(scenario)
    with scenario.origin.locating():
        return Outcome(scenario, layout, run(program, layout.job.cluster, fold))
