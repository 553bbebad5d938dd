"""The one entry point: a scenario goes in, and its outcome comes out."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from zsim.engine.garbage import collector_paused
from zsim.engine.run import run
from zsim.gaps import Overrides
from zsim.job.job import Job
from zsim.job.layout import Layout
from zsim.result.outcome import Outcome
from zsim.scenario.loading import Scenario
from zsim.scenario.remarks import Remarks
from zsim.simulation.phases import write_program, write_steps
from zsim.simulation.prepare import prepare, with_micro_batch


@collector_paused()
def simulate(
    scenario: Scenario, fold: bool = True, resumes_from: tuple[Layout, ...] = ()
) -> Outcome:
    """Return the scenario's outcome. It resumes its own checkpoint, or that of `resumes_from`."""
    with scenario.origin.locating():
        job = job_of(scenario)
        layouts, program = write_program(job, resumes_from)
        finished, extremes = run(program, job.cluster, fold), _extremes_of(scenario)

    @cache
    @collector_paused()
    def simulate_at(tokens: int) -> Outcome:
        with scenario.origin.locating():
            layouts, program = write_steps(_for_timing(with_micro_batch(job, tokens)))
        return Outcome(scenario, layouts, run(program, job.cluster, fold), extremes)

    return Outcome(scenario, layouts, finished, extremes, simulate_at if job.batches else None)


def _for_timing(job: Job) -> Job:
    """Return the job without its activations, which take long to write and no time to hold.

    Of an RL step, only an optimizer step is left.
    """
    training = job.settings.training.model_copy(update={"activation_memory": 0})
    settings = job.settings.model_copy(update={"training": training})
    return replace(job, settings=settings, remarks=Remarks(), rollout=None)


def _extremes_of(scenario: Scenario) -> Callable[[Overrides], Outcome]:
    """Return a function that simulates the scenario with overrides, once for each set of them."""
    outcomes: dict[str, Outcome] = {}

    def simulate_with(overrides: Overrides) -> Outcome:
        if (key := repr(overrides)) not in outcomes:
            outcomes[key] = simulate(scenario.replace(overrides))
        return outcomes[key]

    return simulate_with


def layouts_of(scenario: Scenario) -> tuple[Layout, ...]:
    """Return the layouts of a scenario whose program can be written, without running it."""
    with scenario.origin.locating():
        return write_program(job_of(scenario)).layouts


Scenario.lay_out = layouts_of


def with_resume(scenario: Scenario) -> Scenario:
    """Return the scenario with a resume through the host, unless it says how to resume."""
    if scenario.settings.checkpoint.stated("resume"):
        return scenario
    return scenario.replace({"checkpoint.resume": "host"})


def job_of(scenario: Scenario) -> Job:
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
