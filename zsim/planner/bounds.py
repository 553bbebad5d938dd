"""These lower bounds on a plan's time and memory let a search skip most simulations.

Time counts a rank's kernels, the collectives inside its layers, its update, and the way into and
out of the pipeline; under `fsdp` also its all-gathers in a row. With jitter it allows for four
standard deviations. Memory counts the state that a rank must hold, and the activations that its
schedule keeps in flight.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zsim.frameworks.framework import Guarantees
from zsim.frameworks.registry import FRAMEWORKS
from zsim.hardware.collectives import collective_cost
from zsim.job.job import Job
from zsim.model.local import local_model
from zsim.model.model import Model
from zsim.model.optimizers import update_cost
from zsim.model.precision import FP32
from zsim.model.profile import ModuleWork, SegmentProfile, profiles_of
from zsim.model.tape import LayerCollective
from zsim.model.tensors import Tensor
from zsim.model.timing import streaming_seconds, timer_of
from zsim.model.workload import Workload
from zsim.parallel.arrangement import arrange
from zsim.parallel.assignment import positions_of
from zsim.parallel.schedules import Pipeline, Slot
from zsim.planner.space import CandidateGroup
from zsim.result.epoch import simulated_tokens
from zsim.samples.batches import Batches, draw_batches
from zsim.scenario.parallel import ParallelSection
from zsim.scenario.remarks import Remarks
from zsim.simulation.prepare import prepare, with_micro_batch

BySegment = NDArray[np.float64]
_JITTER_DEVIATIONS = 4
_INTERPOLATION = 0.98
"""Plans interpolate between slightly different sizes, which may gain them this factor."""


class _PassCosts(NamedTuple):
    """One micro-batch costs each segment these three times in seconds, and then these bytes."""

    forward: BySegment
    backward: BySegment
    backward_input: BySegment
    """This is backward without the weights' gradients."""
    saved: BySegment
    held_for_weights: BySegment
    forward_peak: BySegment
    backward_peak: BySegment
    """This comes on top of what forward saved."""


class _StateCosts(NamedTuple):
    """A rank's segments cost this before sharding over data, in bytes unless stated."""

    trained: BySegment
    """This counts the trainable elements."""
    weights: BySegment
    dense_weights: BySegment
    """This is the part of `weights` that belongs to a block, and to no expert."""
    experts: BySegment
    """This is the fraction of `weights` that belongs to experts."""
    master: BySegment
    moments: BySegment
    update: BySegment
    """This is the optimizer's time in seconds."""


class LowerBound(NamedTuple):
    """A plan's simulation cannot come in under these figures."""

    step_time: float
    peak_bytes: float
    may_fit: bool
    steps: float = 1
    """With `data.lengths`, an epoch takes at least so many such steps."""
    phase: str = "forward"
    """The peak is this phase's."""


class _Probe(NamedTuple):
    """Plans that differ only in their pipeline and their sharding share these costs."""

    job: Job
    model: Model
    passes: _PassCosts
    state: _StateCosts
    evaluation: tuple[int, int]
    """These are the bytes of the head's peak in an evaluation, and of a sample's kept logits."""
    steps: float = 1


class _Drawn(NamedTuple):
    """A plan's micro-batches have so many tokens, and fill so many steps."""

    weights: dict[int, float]
    """The slowest rank's mean micro-batch is this mixture of the sizes that are simulated."""
    largest: int
    steps: float


class _LayerAssignment(NamedTuple):
    pipeline: Pipeline
    chunk_of_segment: NDArray[np.int64]
    rank_of_segment: NDArray[np.int64]

    def by_chunk(self, values: BySegment) -> NDArray[np.float64]:
        return np.bincount(self.chunk_of_segment, values, self.pipeline.length).astype(float)

    def by_rank(self, values: BySegment) -> NDArray[np.float64]:
        return np.bincount(self.rank_of_segment, values, self.pipeline.ranks).astype(float)


class Bounds:
    """This computes lower bounds, and caches what plans share. Bad plans raise `ScenarioError`."""

    def __init__(self) -> None:
        self._probes: dict[Hashable, _Probe] = {}
        self._profiled = cache(_profiled)
        self._states: dict[Hashable, _StateCosts] = {}
        self._draws: dict[Hashable, _Drawn] = {}
        self._shapes: dict[Hashable, _PassCosts] = {}
        self._assignments: dict[Hashable, _LayerAssignment] = {}

    def of_plan(self, group: CandidateGroup, recompute: Any) -> LowerBound:
        """Return the bound of the group's plan that has this recomputation."""
        plan = self._estimator(group, recompute)
        peaks = map(plan.peak, {0, plan.layers.pipeline.ranks - 1})
        return plan.bound(max(peaks))

    def of_group(self, group: CandidateGroup) -> LowerBound:
        """Return a bound for all the group's plans. Recomputation adds time, and saves no state."""
        own = group.space.recomputations(group)
        plan = self._estimator(group, "none" if len(own) > 1 else own[0])
        return plan.bound(plan.resting_bytes().max())

    def _estimator(self, group: CandidateGroup, recompute: Any) -> "_Estimator":
        probe, dims = self._probe(group, recompute), group.dims
        setup = group.space, group.choice.framework, group.is_given, group.extras
        key = setup, dims._replace(tensor=1, context=1, expert=1), group.accumulation
        if key not in self._assignments:
            pipeline = _pipeline(group, probe.job)
            chunks = np.array(list(positions_of(probe.model, pipeline.blocks).values()))
            ranks = np.array([pipeline.rank_at(position) for position in range(pipeline.length)])
            self._assignments[key] = _LayerAssignment(pipeline, chunks, ranks[chunks])
        return _Estimator(group, probe, self._assignments[key])

    def _probe(self, group: CandidateGroup, recompute: Any) -> _Probe:
        space, name = group.space, group.choice.framework
        dims = group.dims._replace(pipeline=1, virtual_stages=1, schedule=None)
        leaner = tuple(each for each in group.reliefs if each.name.startswith("evaluation."))
        group = (whole := group)._replace(reliefs=leaner)
        setup = space, name, group.is_given, group.extras, group.constraints, leaner
        key = setup, dims, group.micro_batch, group.loss, recompute
        if key not in self._probes:
            overrides = dict(space.point(group, recompute, None).overrides)
            if not group.is_given:
                overrides["parallel"] = space.parallel_section(name, dims)
            job = prepare(space.base.replace(overrides))
            local, profiles = self._profiled(job.model, job.workload)
            if (weights := (setup, dims.tensor, dims.expert, group.loss)) not in self._states:
                self._states[weights] = _state_costs(job, local)
            passes, state = _pass_costs(job, local, profiles), self._states[weights]
            self._probes[key] = _Probe(job, local, passes, state, _evaluation_bytes(job))
        return self._as_drawn(self._probes[key], whole)

    def _as_drawn(self, probe: _Probe, group: CandidateGroup) -> _Probe:
        """Return the probe with the slowest rank's mean time, and the largest shape's memory."""
        if not (batches := probe.job.batches):
            return probe
        ranks, sure = group.space.ranks // group.dims.ranks_per_replica, _guarantees(group)
        is_whole = group.choice.shard_group >= ranks * group.dims.context
        plan = ranks, group.accumulation, is_whole and (sure.meets or sure.gathers > 0)
        if (key := (batches.data, batches.loader, plan)) not in self._draws:
            self._draws[key] = _drawn(batches, *plan)
        weights, largest, steps = self._draws[key]
        times = sum(w * np.array(self._costs_at(probe, size)[:3]) for size, w in weights.items())
        passes = _PassCosts._make([*np.asarray(times), *self._costs_at(probe, largest)[3:]])
        return probe._replace(passes=passes, steps=steps)

    def _costs_at(self, probe: _Probe, tokens: int) -> _PassCosts:
        if tokens == probe.job.workload.tokens:
            return probe.passes
        if (key := (id(probe), tokens)) not in self._shapes:
            job = with_micro_batch(probe.job, tokens)
            self._shapes[key] = _pass_costs(job, *self._profiled(job.model, job.workload))
        return self._shapes[key]


class _Estimator:
    """This adds up one plan's segment costs, as far as its framework guarantees them."""

    def __init__(self, group: CandidateGroup, probe: _Probe, layers: _LayerAssignment) -> None:
        self.group, self.layers, self.guarantees = group, layers, _guarantees(group)
        self.job, _, self.passes, self.state, self.evaluation, self.steps = probe

    def bound(self, in_step: float) -> LowerBound:
        peak = max(in_step, self.evaluation_peak())
        cluster, device = self.job.cluster, self.job.cluster.device
        fastest = min([1.0, *cluster.stragglers.values()])
        pace = fastest * max(0, 1 - _JITTER_DEVIATIONS * cluster.jitter)
        may_fit = peak * (1 + device.fragmentation) <= device.memory - device.reserve + 1
        seconds, phase = self._step_time() * pace, "evaluation" if peak > in_step else "forward"
        return LowerBound(float(seconds), float(peak), bool(may_fit), self.steps, phase)

    def _sharded_share(self) -> BySegment:
        """Return the share of each segment's sharded state that the mean rank has."""
        dims, experts, size = self.group.dims, self.state.experts, self.group.choice.shard_group
        if not self.group.choice.stage:
            return np.ones_like(experts)
        holders = size * dims.tensor / (dims.expert * self.job.workload.split.dims.expert_tensor)
        return (1 - experts) / size + experts / holders

    def _step_time(self) -> float:
        """Return the time of a rank's passes and update, plus the pipeline's fill and drain."""
        passes, state, layers, guarantees = self.passes, self.state, self.layers, self.guarantees
        device, precision, pipeline = self.job.cluster.device, self.job.precision, layers.pipeline
        batches, added = pipeline.micro_batches, state.trained * 0.0
        if guarantees.whole_gradients:
            is_buffer = guarantees.whole_gradients == "always"
            width = precision.gradient_bytes if is_buffer else precision.parameter_bytes
            additions = batches if is_buffer else batches - 1
            moved = additions * (precision.parameter_bytes + 2 * width)
            added = state.trained * streaming_seconds(moved, device)
        copied = state.dense_weights * streaming_seconds(2 * batches * guarantees.copies, device)
        busy = layers.by_rank(batches * (passes.forward + passes.backward) + added + copied)
        update = layers.by_rank(state.update * self._sharded_share() * guarantees.state_on_device)
        if any(relief.offloads for relief in self.group.reliefs):
            # The host reads and writes the moments of all its ranks.
            cluster = self.group.space.cluster
            each = 2 * cluster.ranks_per_node / cluster.host_bandwidth
            update = layers.by_rank(state.moments * self._sharded_share() * each)
        if pipeline.ranks == 1:
            return float(max(busy[0], self._gather_seconds()) + update[0])
        splits = pipeline.schedule not in ("1f1b", "gpipe")
        critical = passes.forward + (passes.backward_input if splits else passes.backward)
        bubble = np.r_[0.0, np.cumsum(layers.by_chunk(critical)[: pipeline.ranks - 1])]
        # Weight gradients that a schedule puts off can fill the bubble.
        urgent = layers.by_rank(batches * critical) if splits else busy
        return float(max((bubble + urgent).max() + update[0], (busy + update).max()))

    def _gather_seconds(self) -> float:
        if not self.guarantees.gathers:
            return 0.0
        sizes, counts = np.unique(self.state.dense_weights, return_counts=True)
        ranks = self.job.data_group.split(self.group.choice.shard_group)[0]
        gather = partial(collective_cost, self.job.cluster, "all_gather")
        each = [gather(int(size), ranks).seconds if size else 0 for size in sizes]
        return float(counts @ each) * self.guarantees.gathers * self.group.accumulation

    def resting_bytes(self) -> NDArray[np.float64]:
        """Return the bytes that each pipeline rank holds all through a steady step."""
        state, share, by_rank = self.state, self._sharded_share(), self.layers.by_rank
        if not self.guarantees.state_on_device:
            is_whole = self.group.choice.stage < 3 and not self.group.is_given
            return by_rank(state.weights * (is_whole and bool(self.group.reliefs)))
        if self.group.choice.stage == 3:  # The master copy may be the only one.
            return by_rank((np.maximum(state.weights, state.master) + state.moments) * share)
        width = self.job.precision.gradient_bytes * (self.guarantees.whole_gradients == "always")
        optimizer = (state.master + state.moments) * share
        return by_rank(state.weights + state.trained * width + optimizer)

    def evaluation_peak(self) -> float:
        """Return the memory that the head's rank is sure to reach in an evaluation."""
        (head, each), section, group = self.evaluation, self.job.evaluation, self.group
        at_once = section.micro_batch * group.space.ranks // group.dims.ranks_per_replica
        samples = section.samples or at_once
        kept = samples * each * (2 if samples > at_once else 1)
        return float(self.resting_bytes()[self.layers.rank_of_segment[-1]] + max(head, kept))

    def peak(self, rank: int) -> float:
        """Return the memory that a pipeline rank's first passes are sure to reach."""
        passes, state, guarantees = self.passes, self.state, self.guarantees
        pipeline = self.layers.pipeline
        positions = [pipeline.position(rank, chunk) for chunk in range(pipeline.chunks)]
        width = self.job.precision.parameter_bytes * (guarantees.whole_gradients == "once made")
        whole = state.dense_weights * guarantees.whole_weights
        saved, held, gradients, gathered = (
            self.layers.by_chunk(values)[positions].tolist()
            for values in (passes.saved, passes.held_for_weights, state.trained * width, whole)
        )
        ends = np.searchsorted(self.layers.chunk_of_segment, positions, "right") - 1
        forward_rise = (passes.forward_peak - passes.saved)[ends].tolist()
        backward_rise = passes.backward_peak[ends].tolist()
        level = peak = float(self.resting_bytes()[rank])
        for kind, batch, chunk in _first_slots(pipeline, rank):
            if kind == "F":
                level += saved[chunk] + (0 if batch else gathered[chunk])
                peak = max(peak, level + forward_rise[chunk])
                continue
            if kind != "W":
                peak = max(peak, level + backward_rise[chunk])
            if batch == pipeline.micro_batches - 1:  # Unsharded tensors may be freed from here on.
                break
            level -= {"B": saved[chunk], "I": saved[chunk] - held[chunk], "W": held[chunk]}[kind]
            level += gradients[chunk] if kind != "I" and not batch else 0
        return peak


def _drawn(batches: Batches, ranks: int, accumulation: int, meets: bool) -> _Drawn:
    """Return what a plan with these data ranks draws of the same samples."""
    loader = batches.loader._replace(ranks=ranks, accumulation=accumulation)
    own = draw_batches(batches.lengths, batches.data, loader)
    tokens, count = own.tokens, own.tokens.shape[1]
    slowest = tokens.max(axis=2)
    if not meets:  # A step takes no less than its rank with the most tokens does.
        busiest = np.add.reduceat(tokens, np.arange(0, count, accumulation), axis=1).argmax(axis=2)
        chosen = np.repeat(busiest, accumulation, axis=1)[:, :count, None]
        slowest = np.take_along_axis(tokens, chosen, axis=2)
    sizes = simulated_tokens(batches)
    weights = [np.interp(slowest, sizes, one).mean() for one in np.eye(len(sizes))]
    largest = max(size for size in (own.rounded(1), *sizes) if size <= own.largest)
    steps = _INTERPOLATION * count / accumulation
    return _Drawn({s: w for s, w in zip(sizes, weights, strict=True) if w}, largest, steps)


def _evaluation_bytes(job: Job) -> tuple[int, int]:
    """Return the head's peak in an evaluation, and the bytes of one sample's kept logits."""
    if not job.settings.evaluation:
        return 0, 0
    section, workload = job.evaluation, job.evaluation_workload
    rows = min(section.micro_batch, section.samples or section.micro_batch)
    head = _profiled(job.model, replace(workload, micro_batch=rows))[1][-1]
    return head.forward_peak.bytes, section.keeps_logits * FP32 * head.logits // rows


def _profiled(model: Model, workload: Workload) -> tuple[Model, tuple[SegmentProfile, ...]]:
    """Return one rank's model, which all context degrees share, and its segments' profiles."""
    dims = workload.split.dims._replace(context=1)
    split = replace(workload.split, dims=dims, context_exchange="ring")
    local = local_model(model, replace(workload, split=split))
    return local, profiles_of(local, workload)


def _pipeline(group: CandidateGroup, job: Job) -> Pipeline:
    space, name = group.space, group.choice.framework
    if group.dims.pipeline == 1 or group.is_given:
        return replace(job.pipeline, micro_batches=group.accumulation)
    sections = {
        "parallel": ParallelSection(**space.parallel_section(name, group.dims)),
        "training": job.settings.training.model_copy(update={"accumulation": group.accumulation}),
    }
    settings, tokens = job.settings.model_copy(update=sections), job.length_limit
    return arrange(settings, job.model, tokens, space.conventions(name), Remarks()).pipeline


def _guarantees(group: CandidateGroup) -> Guarantees:
    """Return the framework's guarantees, which hold only for the options that it wrote itself."""
    space, choice = group.space, group.choice
    if group.is_given or any(key.startswith("sharding") for key in space.extras[group.extras]):
        return Guarantees()
    usual = FRAMEWORKS[choice.framework].search_space.guarantees(choice, group.dims, space.job)
    keys = [key for relief in group.reliefs for key, _ in relief.change]
    if any("offload" in key for key in keys):
        return Guarantees(gathers=usual.gathers)
    is_synced = any(key.startswith("sharding") for key in keys)
    return usual._replace(whole_gradients=None) if is_synced else usual


@lru_cache(maxsize=1024)
def _first_slots(pipeline: Pipeline, rank: int) -> list[Slot]:
    """Return the schedule's warm-up, and a few rounds after it."""
    return pipeline.slots(rank)[: 6 * pipeline.length]


def _pass_costs(job: Job, model: Model, profiles: Sequence[SegmentProfile]) -> _PassCosts:
    """Return the costs of one rank's model, as if each collective had the links to itself."""
    cluster, counts_memory = job.cluster, job.settings.training.activation_memory is None

    @cache
    def exchange_seconds(exchange: LayerCollective) -> float:
        group = cluster.mesh.group(*exchange.axes)
        return collective_cost(cluster, exchange.op, int(exchange.bytes), group).seconds

    @cache
    def figures(profile: SegmentProfile, has_backward: bool) -> tuple[float, ...]:
        forward, _ = _seconds(job, profile.forward, exchange_seconds)
        again, _ = _seconds(job, profile.recompute, exchange_seconds)
        backward, backward_input = _seconds(job, profile.backward, exchange_seconds)
        times = (
            (forward, again + backward, again + backward_input) if has_backward else (forward, 0, 0)
        )
        if not (counts_memory and has_backward):
            return *times, 0, 0, 0, 0
        calls = (*profile.recompute, *profile.backward)
        highest = max([0, *(level.bytes for c in calls for level in (c.lead, c.peak) if level)])
        held = min(profile.held_for_weights, profile.saved.activations)
        return *times, profile.saved.bytes, held, profile.forward_peak.bytes, highest

    first = next(n for n, s in enumerate(model.segments) if any(t.trainable for t in s.tensors))
    rows = [figures(profile, number >= first) for number, profile in enumerate(profiles)]
    return _PassCosts(*np.array(rows, float).T)


def _seconds(
    job: Job, calls: Sequence[ModuleWork], exchange_seconds: Callable[[LayerCollective], float]
) -> tuple[float, float]:
    """Return a pass's time through a segment, with and without the weights' gradients."""
    device = job.cluster.device

    def overlapped(compute: float, exchanges: Sequence[LayerCollective]) -> float:
        transfers = [exchange_seconds(exchange) for exchange in exchanges]
        if not compute or not transfers:
            return compute + sum(transfers)
        longest = max(transfers)
        return max(compute + min(compute, longest) * device.overlap_slowdown, longest)

    whole = half = 0.0
    for spans in timer_of(device, job.workload).spans(calls):
        for seconds, weight_seconds, exchanges in spans:
            whole += overlapped(seconds + weight_seconds, exchanges)
            half += overlapped(seconds, exchanges)
    return whole, half


def _state_costs(job: Job, model: Model) -> _StateCosts:
    """Return the state's costs. A tied weight counts once, and paged moments do not count."""
    precision, device, optimizer = job.precision, job.cluster.device, job.settings.optimizer
    moments: dict[Tensor, int] = {}
    traffic: dict[Tensor, int] = {}
    for group in optimizer.build(model):
        width = 0 if group.paged else len(group.rule.moments) * group.moment_width(precision)
        touched, _ = update_cost(group, optimizer.implementation, precision, device)
        moments |= dict.fromkeys(group.trainable, width)
        traffic |= dict.fromkeys(group.trainable, touched)
    rows, seen = [], set()
    for segment in model.segments:
        own = [t for t in dict.fromkeys(segment.tensors) if t not in seen]
        seen.update(own)
        trained = [t for t in own if t.trainable]
        elements, weights = sum(t.elements for t in trained), precision.weight_bytes(own)
        experts = precision.weight_bytes([t for t in own if t.is_expert])
        dense = weights - experts if segment.is_block else 0
        share, master = experts / weights if weights else 0, elements * precision.master_bytes
        moment_bytes = sum(t.elements * moments[t] for t in trained)
        update = streaming_seconds(sum(t.elements * traffic[t] for t in trained), device)
        rows.append((elements, weights, dense, share, master, moment_bytes, update))
    return _StateCosts(*np.array(rows, float).T)
