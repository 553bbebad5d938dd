"""A finished run, and what it means."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from zsim.checkpointing.formats import Format, format_of
from zsim.engine.critical_path import critical_spans
from zsim.engine.records import Run, Span, StepPhase
from zsim.frameworks.framework import Framework
from zsim.frameworks.registry import framework_of
from zsim.gaps import Gap, Overrides, open_gaps
from zsim.hardware.cluster import Durations
from zsim.io.errors import ScenarioError
from zsim.job.job import Job
from zsim.job.layout import Layout
from zsim.job.moments import all_moment_bytes
from zsim.mesh import Counts
from zsim.model.breakdown import cpu_share, flops_per_token
from zsim.model.local import in_own_layers
from zsim.model.tensors import elements_of
from zsim.partition.balance import Balance, balance_of
from zsim.program.operations import STEP_PHASES
from zsim.result.doubt import deciding_gaps
from zsim.result.epoch import Epoch, Stragglers, epoch_of, lockstep_ranks, slow_shares
from zsim.result.interval import StepRange, step_range
from zsim.result.memory import Memory, Verdict, in_phases, in_step, verdict_of
from zsim.result.rl_step import RlStep, moving_seconds, rl_step_of
from zsim.result.saves import ResumeFailure, Stall, resume_failure, stall_of, timeout_of
from zsim.result.timing import CohortStep, StepParts, StepSplit, split_step, step_window
from zsim.scenario.loading import Scenario
from zsim.training.loads import Loads, loads_of


@dataclass(frozen=True)
class Outcome:
    """A simulated job. Each of its figures is worked out when it is first asked for."""

    scenario: Scenario
    layouts: tuple[Layout, ...]
    """Each pipeline stage has a layout, and a second one if its experts are sharded apart."""
    run: Run
    simulate_with: "Callable[[Overrides], Outcome]"
    """This simulates the scenario at a gap's extreme."""
    simulate_at: "Callable[[int], Outcome] | None" = None
    """Where samples vary in length, `run` has the largest micro-batch throughout, and this
    times the steps, but not their memory, with micro-batches of any other number of tokens."""

    @property
    def job(self) -> Job:
        """Return the whole job, and not one stage's part of it."""
        return self.layouts[0].job.whole

    @property
    def framework(self) -> Framework:
        """Return the framework that ran the job."""
        return framework_of(self.job.settings)

    @property
    def steady_step(self) -> int:
        """Return the number of the step that is reported, the last one before the save."""
        return self.job.settings.training.steps

    def in_steady_step(self, moment: StepPhase) -> bool:
        """Return whether the moment is the steady step's forward, backward or update."""
        return in_step(self.steady_step)(moment)

    @staticmethod
    def in_save(moment: StepPhase) -> bool:
        """Return whether the moment is part of a save."""
        return moment[1] == "save"

    @cached_property
    def steady_window(self) -> tuple[float, float]:
        """Return when the steady step starts and ends."""
        return step_window(self.run, self.steady_step)

    @property
    def step_time(self) -> float:
        """Return the seconds of the steady step, of an epoch's mean step, or of an RL step."""
        if self.rl_step:
            return self.rl_step.seconds
        return self.epoch.seconds / self.epoch.steps if self.epoch else self._simulated_step

    @property
    def _simulated_step(self) -> float:
        moving = moving_seconds(self.run, self.steady_step, STEP_PHASES) if self.job.rollout else 0
        return self.steady_window[1] - self.steady_window[0] - moving

    @property
    def typical(self) -> "Outcome":
        """Return the run that shows where a step's time goes: one of mean micro-batches."""
        batches = self.job.batches
        return self.simulate_at(batches.typical) if batches and self.simulate_at else self

    @property
    def epoch(self) -> Epoch | None:
        """Return an epoch's figures, if the samples' lengths are given. It takes further runs."""
        return None if self.job.rollout else self.drawn_steps

    @cached_property
    def rl_step(self) -> RlStep | None:
        """Return the seconds of an RL step's phases, if the job has one. It takes further runs."""
        drawn = self.drawn_steps if self.job.rollout else None
        return drawn and rl_step_of(self.job, self.run, drawn, self._update_seconds)

    @property
    def _update_seconds(self) -> float:
        start, end = self.typical.run.window(("update",), self.steady_step)
        return end - start

    @cached_property
    def drawn_steps(self) -> Epoch | None:
        """Return the figures of all the optimizer steps whose micro-batches were drawn."""
        job, typical = self.job, self.typical
        if not (batches := job.batches) or not self.simulate_at:
            return None
        step = (each for each in self.run.program if each.step == self.steady_step)
        lockstep = lockstep_ranks(step, job.mesh, job.pipeline.micro_batches)
        in_passes = float(compute_seconds(typical, ("forward", "backward")).mean())
        share = in_passes / typical.step_time
        update, slow = self._update_seconds, None
        if max(job.cluster.stragglers.values(), default=1.0) > 1 and job.mesh.size("data") > 1:
            sound = self.simulate_with({"cluster.stragglers": None})
            slow = Stragglers(slow_shares(job.cluster), sound._step_at, sound._update_seconds)
        return epoch_of(batches, job.pipeline, lockstep, self._step_at, update, share, slow)

    def _step_at(self, tokens: int) -> float:
        assert self.job.batches and self.simulate_at
        own = self if tokens == self.job.batches.largest else self.simulate_at(tokens)
        return own._simulated_step

    @cached_property
    def step_time_range(self) -> StepRange:
        """Return the 80% interval of a real run's step time."""
        own = self.typical
        seconds = own.step_time if self.rl_step else self.step_time
        found = step_range(
            own.layouts[0], own.cohort_steps, seconds, own.cpu_share, own.exposed_share
        )
        if not self.rl_step:
            return found
        return self.rl_step.range(
            found._replace(low=found.low / seconds, high=found.high / seconds)
        )

    @cached_property
    def cpu_share(self) -> float:
        """Return the share of the layers' compute in which the device waits for the CPU."""
        return cpu_share(self.layouts[0].job.model, self.job.workload, self.job.cluster.device)

    @cached_property
    def cohort_steps(self) -> list[CohortStep]:
        """Return the steady step of each cohort of equal ranks."""
        return [CohortStep(cohort, self.steady_step) for cohort in self.run.cohorts]

    @cached_property
    def step_parts(self) -> StepParts:
        """Return where the mean rank's step goes, in detail."""
        if self.rl_step:
            shares_devices = self.job.devices == self.job.cluster.ranks
            return self.rl_step.parts(self.typical.step_parts, shares_devices)
        if not (epoch := self.epoch):
            return split_step(self.run, self.cohort_steps, self.step_time)
        waiting = epoch.waiting_seconds / epoch.steps
        factor = (self.step_time - waiting) / self.typical.step_time
        return self.typical.step_parts.stretched(factor, waiting)

    @property
    def step_split(self) -> StepSplit:
        """Return the mean rank's seconds of compute, exposed communication and waiting."""
        return self.step_parts.split

    @property
    def exposed_share(self) -> float:
        """Return the share of the step in which compute stands still for a transfer."""
        return self.step_split.exposed_communication / self.step_time

    @cached_property
    def critical_spans(self) -> dict[tuple[int, int], frozenset[Span]]:
        """Return the spans on the steady step's critical path, by cohort and pass."""
        return critical_spans(self.run, self.steady_step)

    @property
    def trainable_parameters(self) -> int:
        """Return how many of the whole model's parameters are trained."""
        layers = in_own_layers(self.job.whole.model, self.job.workload.split)
        return sum(tensor.elements for tensor in layers.trainable)

    @property
    def tokens_per_second(self) -> float:
        """Return the throughput of the whole cluster, without padding."""
        return self.tokens_per_step / self.step_time

    @property
    def tokens_per_step(self) -> float:
        """Return the tokens that the mean step trains on, without padding."""
        if self.job.rollout:
            return self.job.rollout.tokens * self.job.rollout.section.epochs
        if self.epoch:
            return self.epoch.real_tokens / self.epoch.steps
        return self.job.workload.sequence_length * self.job.global_batch

    @property
    def flops_utilization(self) -> float:
        """Return the MFU: the model's FLOP/s, without recomputation, over the devices' peak."""
        cluster = self.job.cluster
        job, length = self.typical.job, self.typical.job.workload.sequence_length
        if job.batches and not job.model.traced_with:
            length = round(job.batches.attended)
        per_token = flops_per_token(job.model, length, job.settings.training.inputs)
        return per_token * self.tokens_per_second / (job.devices * cluster.device.peak_flops)

    @cached_property
    def memory(self) -> Memory:
        """Return the memory use of every rank and node."""
        return Memory(self.run, self.job.cluster)

    @cached_property
    def verdict(self) -> Verdict:
        """Return whether the job fits, over every step and phase."""
        return self.verdict_in(None)

    def verdict_in(self, phases: Collection[str] | None) -> Verdict:
        """Return whether these phases fit. None stands for all of them."""
        during = (lambda _: True) if phases is None else in_phases(phases)
        gaps = [gap for gap in self.gaps if gap.concerns(phases)]

        def verdict_with(overrides: Overrides) -> Verdict:
            return verdict_of(self.simulate_with(overrides).memory, during)

        return replace(
            verdict_of(self.memory, during),
            find_deciding_gaps=lambda as_read: deciding_gaps(as_read, gaps, verdict_with),
        )

    @property
    def gaps(self) -> list[Gap]:
        """Return the scenario's gaps and those that the simulation met, but for ignored ones."""
        settings = self.job.settings
        return open_gaps([*settings.gaps, *self.job.remarks.gaps], settings.ignore)

    @cached_property
    def checkpoint_format(self) -> Format:
        """Return the format in which the job saves."""
        return format_of(self.layouts[0], self.framework.checkpoints)

    @cached_property
    def stall(self) -> Stall:
        """Return how long a save stops training."""
        return stall_of(self.run)

    @cached_property
    def checkpoint_fault(self) -> ResumeFailure | None:
        """Return why the job could not go on from its checkpoint, if it could not."""
        return resume_failure(self.layouts, self.memory, self.verdict, self.stall)

    @property
    def warnings(self) -> list[str]:
        """Return the job's warnings, led by any failure to resume that the verdict omits."""
        fault, others = self.checkpoint_fault, self.job.remarks.warnings
        if fault and not fault.is_memory:
            return [f"The checkpoint cannot resume: {fault.reason}.", *others]
        if not fault and (late := timeout_of(self.job, self.stall)):
            return [f"At the assumed cluster.storage.bandwidth, {late}.", *others]
        return others

    @cached_property
    def least_even_layout(self) -> Layout:
        """Return the layout with the largest imbalance, which `balance` and `loads` describe."""

        def imbalance(layout: Layout) -> float:
            owned = layout.ownership.owned(layout.job.model.trainable)
            return float(owned.max() / owned.mean()) if owned.any() else 0.0

        return max(self.layouts, key=imbalance)

    @cached_property
    def balance(self) -> Balance:
        """Return how evenly the elements are owned, with ranks by their global numbers."""
        layout = self.least_even_layout
        balance = balance_of(layout.ownership, layout.job.model)
        ranks = layout.shard_group.members(int(self.job.mesh.ranks_of(layout.pipeline_rank)[0]))
        return replace(
            balance,
            busiest_rank=int(ranks[balance.busiest_rank]),
            empty_ranks=tuple(ranks[list(balance.empty_ranks)].tolist()),
        )

    @cached_property
    def loads(self) -> Loads:
        """Return each owner's bytes of optimizer state, and its update time."""
        return loads_of(self.least_even_layout)

    @cached_property
    def rank_columns(self) -> dict[str, Counts]:
        """Return the columns of the public `ranks` table."""
        cluster, memory = self.job.cluster, self.memory
        owned, master, moments, elements = np.zeros((4, cluster.ranks), dtype=np.int64)
        for layout in self.layouts:
            ranks, tensors = cluster.mesh.ranks_of(layout.pipeline_rank), layout.job.model.tensors
            positions = layout.shard_group.position_of(ranks)
            owned[ranks] += layout.ownership.owned(tensors)[positions]
            master[ranks] += layout.master_bytes()[positions]
            moments[ranks] += all_moment_bytes(layout)[positions]
            elements[ranks] += elements_of(tensors)
        return {
            "rank": np.arange(cluster.ranks),
            "node": cluster.node_of_rank,
            "owned_elements": owned,
            "master_bytes": master,
            "moment_bytes": moments,
            "resting_bytes": memory.resting(self.steady_step),
            "steady_peak_bytes": memory.peaks("device", self.in_steady_step),
            "checkpoint_peak_bytes": memory.peaks("device", self.in_save),
            "checkpoint_host_peak_bytes": memory.peaks(memory.host_space, self.in_save),
            "parameter_elements": elements,
        }


def compute_seconds(outcome: Outcome, phases: Iterable[str] = STEP_PHASES) -> Durations:
    """Return how long each rank computes in these phases of the steady step."""
    seconds = np.zeros(outcome.job.cluster.ranks)
    for step in outcome.cohort_steps:
        spans = step.spans
        rows = np.isin(spans.columns.index, spans.cohort.passes_in(phases, outcome.steady_step))
        seconds[step.ranks] = spans.seconds_by_rank(rows & spans.is_compute)
    return seconds


def checked_rank(outcome: Outcome, rank: int) -> int:
    """Return `rank` as an integer, or raise `ScenarioError` if the job has no such rank."""
    count = outcome.job.cluster.ranks
    if not isinstance(rank, int | np.integer) or not 0 <= rank < count:
        raise ScenarioError(f"there is no rank {rank!r}; the ranks are 0 to {count - 1}")
    return int(rank)
