"""What would explain a measured step time: each cause is simulated until it gives that time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from zsim.gaps import Overrides
from zsim.io.errors import ScenarioError
from zsim.io.progress import tracking
from zsim.io.units import format_bandwidth, format_seconds
from zsim.job.job import Job
from zsim.program.operations import Copy
from zsim.result.outcome import Outcome

_CLOSE, _CLOSE_ENOUGH = 0.02, 0.1
"""A search aims at the first share of the measured time, and must come within the second."""
_MOST_TRIALS = 8


class Suspect(NamedTuple):
    """A suspect would give the measured time, and `check` tells whether it is at work."""

    cause: str
    check: str
    change: Overrides | None
    """These keys simulate it. None stands for a cause outside the simulated step."""
    step_time: float


class _Dial(NamedTuple):
    """This cause comes in degrees, from a factor of 1 for the job as read, up to `extreme`."""

    at: Callable[[float], tuple[str, Overrides]]
    extreme: float
    check: str


@dataclass(frozen=True)
class MeasuredStep:
    """This is a step's measured seconds, with the simulation of its job."""

    outcome: Outcome
    seconds: float

    @property
    def is_usual(self) -> bool:
        """Return whether the time is within the simulated range."""
        return _within_range(self.outcome, self.seconds)

    @cached_property
    def suspects(self) -> list[Suspect]:
        """Return the causes that would each explain the time alone. A usual time has none."""
        if self.is_usual:
            return []
        outcome, job = self.outcome, self.outcome.job
        is_slow = self.seconds > outcome.step_time
        settings = _slower_settings(job) if is_slow else _faster_settings(job)
        found = [
            Suspect(cause, check, change, other.step_time)
            for cause, change, check in settings
            if (other := self._simulate(change)) and _within_range(other, self.seconds)
        ]
        dials = list(_slower_parts(outcome) if is_slow else _faster_parts(job))
        with tracking(dials, "trying causes") as tracked:
            found += filter(None, map(self._turned, tracked))
        wait = format_seconds(self.seconds - outcome.step_time)
        if is_slow and job.rollout:
            cause = f"each step waits {wait} for rewards, tool calls or repeated sampling"
            check = "set the tool's own timing of each phase beside the Phases of zsim run"
        elif is_slow:
            cause = f"each step waits {wait} for data, logging or a save"
            check = "time next() on the data loader, or train on one batch over and over"
        else:
            cause = "the timer stops before the GPU has finished"
            check = "call torch.cuda.synchronize() before each reading of the clock"
        return [*found, Suspect(cause, check, None, self.seconds)]

    def figures(self) -> dict[str, Any]:
        """Return what `zsim diagnose --step-time --json` prints."""
        return {
            "measured_step_time": self.seconds,
            "step_time": self.outcome.step_time,
            **self.outcome.step_time_range.figures(),
            "suspects": [suspect._asdict() for suspect in self.suspects],
            "gaps": [gap.figures() for gap in self.outcome.gaps],
        }

    def _simulate(self, change: Overrides) -> Outcome | None:
        """Return the changed job's outcome, unless that job could not have run."""
        try:
            other = self.outcome.simulate_with(change)
        except ScenarioError:
            return None
        fails = [each.verdict.as_read == "out-of-memory" for each in (self.outcome, other)]
        return None if fails == [False, True] else other

    def _turned(self, dial: _Dial) -> Suspect | None:
        """Find the factor that gives the time, by false position: a step is nearly linear in it."""
        near, far = (1.0, self.outcome.step_time - self.seconds), None
        factor = dial.extreme
        for _ in range(_MOST_TRIALS):
            cause, change = dial.at(factor)
            if not (other := self._simulate(change)):
                return None
            suspect = Suspect(cause, dial.check, change, other.step_time)
            miss = other.step_time - self.seconds
            if abs(miss) <= _CLOSE * self.seconds:
                break
            if miss * near[1] > 0:
                near, far = (factor, miss), far and (far[0], far[1] / 2)
            else:
                far = factor, miss
            if not far:
                break
            factor = near[0] + (far[0] - near[0]) * near[1] / (near[1] - far[1])
        return suspect if abs(miss) <= _CLOSE_ENOUGH * self.seconds else None


def _within_range(outcome: Outcome, seconds: float) -> bool:
    return outcome.step_time_range.low <= seconds <= outcome.step_time_range.high


def _slower_settings(job: Job) -> Iterator[tuple[str, Overrides, str]]:
    if job.workload.recompute != "full":
        check = "print model.is_gradient_checkpointing"
        yield "activations are recomputed", {"training.recompute": "full"}, check
    if job.workload.attention != "unfused":
        check = "print model.config._attn_implementation, which would be eager"
        yield "attention is not fused", {"training.attention": "unfused"}, check
    if job.workload.precision.compute != "fp32":
        check = "print the dtype of a linear layer's output in a forward hook"
        yield "the products run in fp32", {"training.precision": "fp32"}, check


def _faster_settings(job: Job) -> Iterator[tuple[str, Overrides, str]]:
    if job.settings.training.accumulation > 1:
        check = "time from one optimizer.step() to the next"
        yield "the time is that of one micro-batch", {"training.accumulation": 1}, check
    if job.workload.recompute != "none":
        check = "print model.is_gradient_checkpointing"
        yield "nothing is recomputed", {"training.recompute": "none"}, check
    if job.workload.attention == "unfused":
        check = "print model.config._attn_implementation"
        yield "attention is fused", {"training.attention": "flash"}, check
    if not job.workload.fused:
        check = "look for Liger's or Triton's kernels in a torch.profiler trace"
        yield "the kernels are fused", {"training.kernels": "fused"}, check


def _link(name: str, key: str, bandwidth: float, extreme: float, check: str) -> _Dial:
    def at(factor: float) -> tuple[str, Overrides]:
        rates = format_bandwidth(bandwidth / factor), format_bandwidth(bandwidth)
        return f"{name} gives {rates[0]}, not {rates[1]}", {key: rates[0]}

    return _Dial(at, extreme, check)


def _networks(job: Job, between: float, inside: float) -> Iterator[_Dial]:
    cluster = job.cluster
    if cluster.nodes > 1:
        check = "run all_reduce_perf on two nodes; NCCL_DEBUG=INFO shows NET/Socket if it uses TCP"
        rate = cluster.inter_node.bandwidth
        yield _link("the link between nodes", "cluster.inter_node.bandwidth", rate, between, check)
    if min(cluster.ranks, cluster.ranks_per_node) > 1:
        check = "run all_reduce_perf on one node; see nvidia-smi topo -m and NCCL_P2P_DISABLE"
        rate = cluster.intra_node.bandwidth
        yield _link("the link inside nodes", "cluster.intra_node.bandwidth", rate, inside, check)


def _slower_parts(outcome: Outcome) -> Iterator[_Dial]:
    job, device = outcome.job, outcome.job.cluster.device
    yield from _networks(job, between=400, inside=100)

    def straggler(factor: float) -> tuple[str, Overrides]:
        cause = f"one GPU computes {factor:.1f} times as long: it is throttled or shared"
        return cause, {"cluster.stragglers": {"0": round(factor, 3)}}

    yield _Dial(straggler, 8, "run nvidia-smi -q -d PERFORMANCE,PIDS on each node during a step")
    if any(isinstance(op, Copy) for op in _steady_operations(outcome)):
        check = "compare the current and the highest link width and generation in nvidia-smi -q"
        yield _link("PCIe", "cluster.device.pcie_bandwidth", device.pcie_bandwidth, 16, check)

    def slow_cpu(factor: float) -> tuple[str, Overrides]:
        seconds = device.dispatch_seconds * factor
        cause = f"the CPU takes {format_seconds(seconds)} to issue each kernel"
        return cause, {"cluster.device.dispatch_seconds": round(seconds, 9)}

    if device.dispatch_seconds:
        yield _Dial(slow_cpu, 20, "look for gaps between kernels in a torch.profiler trace")


def _steady_operations(outcome: Outcome) -> Iterator[object]:
    steady = (p for p in outcome.run.program if outcome.in_steady_step((p.step, p.phase)))
    return (op for own in {id(p.operations): p.operations for p in steady}.values() for op in own)


def _faster_parts(job: Job) -> Iterator[_Dial]:
    length = job.workload.sequence_length
    unit = 8 * job.mesh.size("tensor") * job.mesh.size("context")

    def shorter(share: float) -> tuple[str, Overrides]:
        tokens = max(1, round(length * share / unit)) * unit
        cause = f"sequences have about {tokens:,} tokens, not {length:,}"
        return cause, {"training.sequence_length": tokens}

    if not job.batches:
        yield _Dial(
            shorter, 1 / 32, "print input_ids.shape for a few batches, and state data.lengths"
        )
    yield from _networks(job, between=1 / 16, inside=1 / 16)
