"""An RL step's time by phase, from a run that has one optimizer step and few forwards of each."""

from collections.abc import Collection
from typing import NamedTuple

from zsim.engine.records import Run
from zsim.hardware.presets import RL
from zsim.job.job import Job
from zsim.program.operations import STEP_PHASES, Copy
from zsim.result.epoch import Epoch
from zsim.result.interval import StepRange
from zsim.result.timing import StepParts, StepSplit
from zsim.training.actions import scored_shapes
from zsim.training.offload import TO_DEVICE, TO_HOST

PHASES_OF = {
    "sync": ("sync",),
    "generate": ("generate",),
    "log_probs": ("log_probs",),
    "update": STEP_PHASES,
}
"""These phases of the ledger make up each phase of an RL step."""
_WHY_WIDE = (
    "only three sources' RL steps were measured; the longest response and the tool's own work "
    "decide much of the time"
)


class RlStep(NamedTuple):
    """These are the seconds of an RL step's phases. Each includes its offloading."""

    sync: float
    generate: float
    log_probs: float
    update: float
    other: float
    """Meanwhile the tool works on the host: rewards, advantages, and moving the batch."""
    overlaps: bool

    @property
    def phases(self) -> dict[str, float]:
        """Return the seconds by phase, in running order."""
        order = ("sync", "generate", "other", "log_probs", "update")
        return {name: getattr(self, name) for name in order}

    @property
    def seconds(self) -> float:
        """Return the whole step. With an asynchronous engine, the slower side sets it."""
        trainer = self.other + self.log_probs + self.update
        return self.sync + (
            max(self.generate, trainer) if self.overlaps else self.generate + trainer
        )

    def parts(self, of_update: StepParts, shares_devices: bool) -> StepParts:
        """Return where a trainer's step goes. Its passes divide as `of_update` does."""
        passes = self.log_probs + self.update
        own = of_update.stretched(passes / sum(of_update.split), 0.0)
        compute = own.split.compute + shares_devices * self.generate
        exposed = own.split.exposed_communication + self.sync
        split = StepSplit(compute, exposed, max(0.0, self.seconds - compute - exposed))
        return StepParts(split, own.bubble, own.exposed_by_axis | {"sync": self.sync})

    def range(self, of_update: StepRange) -> StepRange:
        """Return the 80% interval, given the factors that make it for an ordinary step."""
        low, high = (
            self._replace(log_probs=self.log_probs * factor, update=self.update * factor).seconds
            for factor in (end / RL["tools"]["pass_factor"] for end in of_update[:2])
        )
        usual = self.seconds * RL["range"]["high"]
        reason = f"{_WHY_WIDE}; in the updates, {of_update.reason}" if high > usual else _WHY_WIDE
        return StepRange(min(low, self.seconds * RL["range"]["low"]), max(high, usual), reason)


def moving_seconds(run: Run, step: int, phases: Collection[str]) -> float:
    """Return the longest time that a rank spends on offloading in these phases of a step."""
    return max(
        sum(
            cohort.edges[index + 1] - cohort.edges[index]
            for index in cohort.passes_in(phases, step)
            if not (each := cohort.passes[index]).label
            and any(
                isinstance(op, Copy) and op.name in (TO_HOST, TO_DEVICE) for op in each.operations
            )
        )
        for cohort in run.cohorts
    )


def rl_step_of(job: Job, run: Run, drawn: Epoch, optimizer: float) -> RlStep:
    """Return the steady RL step.

    `drawn` times many optimizer steps of the job's micro-batches, and each spends `optimizer`
    seconds after its last backward.
    """
    rollout, step, pipeline = job.rollout, job.settings.training.steps, job.pipeline
    assert rollout
    start, end = run.window(("sync",), step)
    forward, tools = _mean_forward(job, run, step), RL["tools"]
    waiting = drawn.seconds / (drawn.seconds - drawn.waiting_seconds)
    log_probs = forward * waiting * (rollout.scoring_passes + pipeline.ranks - 1)
    each = (drawn.seconds / drawn.steps - optimizer) / pipeline.micro_batches
    update = each * rollout.training_passes + optimizer * rollout.section.updates
    phases = (
        end - start,
        rollout.engine.decoding.seconds,
        tools["pass_factor"] * log_probs + moving_seconds(run, step, ("log_probs",)),
        tools["pass_factor"] * update + moving_seconds(run, step, STEP_PHASES),
    )
    other = tools["token_seconds"] * rollout.tokens
    return RlStep(*phases, other, rollout.section.engine.asynchronous)


def _mean_forward(job: Job, run: Run, step: int) -> float:
    """Return the slowest stage's seconds on a mean micro-batch of `log_probs`."""
    assert job.rollout
    shapes, slowest = scored_shapes(job, job.rollout), 0.0
    for cohort in run.cohorts:
        seconds = 0.0
        for index in cohort.passes_in(("log_probs",), step):
            if (label := cohort.passes[index].label) and label.micro_batch == len(shapes) - 1:
                seconds += cohort.edges[index + 1] - cohort.edges[index]
        slowest = max(slowest, seconds)
    sequences, length, _ = shapes[-1]
    return slowest * job.rollout.scored.typical / (sequences * length)
