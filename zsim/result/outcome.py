"""A finished run. Everything here is worked out when it is first asked for."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from zsim.checkpointing.formats import Format, format_of
from zsim.engine.critical_path import critical_spans
from zsim.engine.records import Run, Span, StepPhase
from zsim.frameworks.framework import Framework
from zsim.frameworks.registry import framework_of
from zsim.job.job import Job
from zsim.job.layout import Layout
from zsim.job.moments import all_moment_bytes
from zsim.mesh import Counts
from zsim.model.breakdown import cpu_share, flops_per_token
from zsim.model.tensors import elements_of
from zsim.partition.balance import Balance, balance_of
from zsim.program.operations import STEP_PHASES
from zsim.result.interval import StepRange, step_range
from zsim.result.memory import Memory, in_phases
from zsim.result.resuming import Fault, fault_of
from zsim.result.stall import Stall, stall_of
from zsim.result.timing import CohortStep, StepParts, StepSplit, split_step, step_window
from zsim.result.verdict import Verdict, judge
from zsim.scenario.loading import Scenario
from zsim.training.loads import Loads, loads_of


@dataclass(frozen=True)
class Outcome:
    scenario: Scenario
    layouts: tuple[Layout, ...]
    """One for each pipeline stage, and a second where its experts are sharded apart."""
    run: Run

    @property
    def job(self) -> Job:
        return self.layouts[0].job.whole

    @property
    def framework(self) -> Framework:
        return framework_of(self.job.settings)

    @property
    def steady_step(self) -> int:
        return self.job.settings.training.steps

    def in_steady_step(self, moment: StepPhase) -> bool:
        return moment[0] == self.steady_step and moment[1] in STEP_PHASES

    @staticmethod
    def in_save(moment: StepPhase) -> bool:
        return moment[1] == "save"

    @cached_property
    def steady_window(self) -> tuple[float, float]:
        return step_window(self.run, self.steady_step)

    @property
    def step_time(self) -> float:
        return self.steady_window[1] - self.steady_window[0]

    @cached_property
    def step_time_range(self) -> StepRange:
        return step_range(self)

    @cached_property
    def cpu_share(self) -> float:
        """Of the layers' compute, the share in which the device waits for the CPU."""
        return cpu_share(self.layouts[0].job.model, self.job.workload, self.job.cluster.device)

    @cached_property
    def cohort_steps(self) -> list[CohortStep]:
        return [CohortStep(cohort, self.steady_step) for cohort in self.run.cohorts]

    @cached_property
    def step_parts(self) -> StepParts:
        return split_step(self.run, self.cohort_steps, self.step_time)

    @property
    def step_split(self) -> StepSplit:
        return self.step_parts.split

    @property
    def exposed_share(self) -> float:
        """Of the step, the share in which compute stands still for a transfer."""
        return self.step_split.exposed_communication / self.step_time

    @cached_property
    def critical_spans(self) -> dict[tuple[int, int], frozenset[Span]]:
        """Of the steady step, by cohort and pass."""
        return critical_spans(self.run, self.steady_step)

    @property
    def tokens_per_second(self) -> float:
        return self.job.workload.sequence_length * self.job.global_batch / self.step_time

    @property
    def flops_utilization(self) -> float:
        """The model's own operations, without recomputation, over the devices' peak."""
        cluster = self.job.cluster
        per_token = flops_per_token(self.job.model, self.job.workload.sequence_length)
        return per_token * self.tokens_per_second / (cluster.ranks * cluster.device.peak_flops)

    @cached_property
    def memory(self) -> Memory:
        return Memory(self.run, self.job.cluster)

    @cached_property
    def verdict(self) -> Verdict:
        return judge(self.memory, self.job.knows_activations)

    def verdict_in(self, phases: Collection[str]) -> Verdict:
        knows = self.job.knows_activations or set(STEP_PHASES).isdisjoint(phases)
        return judge(self.memory, knows, in_phases(phases))

    @cached_property
    def checkpoint_format(self) -> Format:
        return format_of(self.layouts[0], self.framework.checkpoints)

    @cached_property
    def stall(self) -> Stall:
        return stall_of(self.run)

    @cached_property
    def checkpoint_fault(self) -> Fault | None:
        """Return why the job could not go on from its checkpoint, if it could not."""
        return fault_of(self)

    @property
    def warnings(self) -> list[str]:
        fault, others = self.checkpoint_fault, self.job.remarks.warnings
        if not fault or fault.is_memory:
            return others
        return [f"The checkpoint cannot resume: {fault.reason}.", *others]

    @cached_property
    def least_even_layout(self) -> Layout:
        """The one that `balance` and `loads` describe."""

        def imbalance(layout: Layout) -> float:
            owned = layout.ownership.owned(layout.job.model.trainable)
            return float(owned.max() / owned.mean()) if owned.any() else 0.0

        return max(self.layouts, key=imbalance)

    @cached_property
    def balance(self) -> Balance:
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
        return loads_of(self.least_even_layout)

    @cached_property
    def rank_columns(self) -> dict[str, Counts]:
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
