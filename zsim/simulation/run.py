"""The one entry point: a scenario goes in, and its outcome comes out."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from zsim.engine.garbage import collector_paused
from zsim.engine.records import Run
from zsim.engine.run import run
from zsim.gaps import Overrides
from zsim.job.job import Job
from zsim.job.layout import Layout
from zsim.result.outcome import Outcome
from zsim.scenario.loading import Scenario
from zsim.scenario.remarks import Remarks
from zsim.simulation.phases import JobProgram, write_program, write_steps
from zsim.simulation.prepare import prepare, with_micro_batch


@collector_paused()
def simulate(
    scenario: Scenario, fold: bool = True, resumes_from: tuple[Layout, ...] = ()
) -> Outcome:
    """Return the scenario's outcome. It resumes its own checkpoint, or that of `resumes_from`."""
    with scenario.origin.locating():
        job = job_of(scenario)
        layouts, finished = _run(job, partial(write_program, resumes_from=resumes_from), fold)
        extremes = _extremes_of(scenario)

    @cache
    @collector_paused()
    def simulate_at(tokens: int) -> Outcome:
        with scenario.origin.locating():
            layouts, finished = _run(_for_timing(with_micro_batch(job, tokens)), write_steps, fold)
        return Outcome(scenario, layouts, finished, extremes)

    return Outcome(scenario, layouts, finished, extremes, simulate_at if job.batches else None)


def _run(
    job: Job, write: Callable[[Job], JobProgram], fold: bool
) -> tuple[tuple[Layout, ...], Run]:
    """Write and run the job, with ever more of its first steps until the rest would repeat them."""
    while True:
        layouts, program = write(job)
        finished = run(program, job.cluster, fold)
        is_whole = len(job.written_steps) == job.settings.training.steps
        if is_whole or finished.repeats(job.first_steps):
            return layouts, finished
        job = replace(job, first_steps=4 * job.first_steps)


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
