"""Figures that a plan's simulation cannot come in under, so that most plans need none."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zsim.frameworks.framework import Guarantees
from zsim.frameworks.registry import FRAMEWORKS
from zsim.hardware.collectives import collective_cost
from zsim.job.job import Job
from zsim.model.local import local_model
from zsim.model.model import Model
from zsim.model.profile import SegmentProfile, profiles_of
from zsim.model.timing import streaming_seconds
from zsim.model.workload import Workload
from zsim.parallel.arrangement import arrange
from zsim.parallel.assignment import positions_of
from zsim.parallel.schedules import Pipeline, Slot
from zsim.planner.costs import Column, State, Work, state_of, work_of
from zsim.planner.space import Family
from zsim.scenario.parallel import ParallelSection
from zsim.scenario.remarks import Remarks
from zsim.simulation.prepare import prepare

_JITTER_DEVIATIONS = 4


class Floor(NamedTuple):
    step_time: float
    peak_bytes: float
    may_fit: bool


class _Probe(NamedTuple):
    """One micro-batch of the plans that differ only in their pipeline and their sharding."""

    job: Job
    model: Model
    work: Work
    state: State


class _Deal(NamedTuple):
    pipeline: Pipeline
    chunk_of: NDArray[np.int64]
    """For each segment, its chunk's place in model order."""
    rank_of: NDArray[np.int64]
    """For each chunk."""

    def by_chunk(self, column: Column) -> Column:
        return np.bincount(self.chunk_of, column, self.pipeline.length).astype(float)

    def by_rank(self, column: Column) -> Column:
        return np.bincount(self.rank_of[self.chunk_of], column, self.pipeline.ranks).astype(float)


class Bounds:
    """Remembers what plans share. A plan that cannot be prepared raises ScenarioError."""

    def __init__(self) -> None:
        self._probes: dict[Hashable, _Probe] = {}
        self._profiled = cache(_profiled)
        self._states: dict[Hashable, State] = {}
        self._deals: dict[Hashable, _Deal] = {}

    def of_plan(self, family: Family, recompute: Any) -> Floor:
        probe = self._probe(family, recompute)
        deal, guarantees = self._deal(family, probe), _guarantees(family)
        peak = max(_peak(family, probe, deal, guarantees, r) for r in {0, deal.pipeline.ranks - 1})
        return _floor(probe.job, _step_time(family, probe, deal, guarantees), peak)

    def of_family(self, family: Family) -> Floor:
        """Under any recomputation: it only adds time, and it leaves the state as it is."""
        is_free = len(own := family.space.recomputations(family)) > 1
        probe = self._probe(family, "none" if is_free else own[0])
        deal, guarantees = self._deal(family, probe), _guarantees(family)
        peak = deal.by_rank(_resting(family, probe, guarantees)).max()
        return _floor(probe.job, _step_time(family, probe, deal, guarantees), peak)

    def _probe(self, family: Family, recompute: Any) -> _Probe:
        space, name = family.space, family.choice.framework
        flat = family.shape._replace(pipeline=1, virtual_stages=1, schedule=None)
        stack = space, name, family.is_given, family.extras, family.terms
        key = stack, flat, family.micro_batch, family.loss, recompute
        if key not in self._probes:
            overrides = dict(space.point(family, recompute, None).overrides)
            if not family.is_given:
                overrides["parallel"] = space.parallel(name, flat)
            job = prepare(space.base.replace(overrides))
            local, profiles = self._profiled(job.model, job.workload)
            if (weights := (stack, flat.tensor, flat.expert, family.loss)) not in self._states:
                self._states[weights] = state_of(job, local)
            work = work_of(job, local, profiles)
            self._probes[key] = _Probe(job, local, work, self._states[weights])
        return self._probes[key]

    def _deal(self, family: Family, probe: _Probe) -> _Deal:
        shape = family.shape._replace(tensor=1, context=1, expert=1)
        stack = family.space, family.choice.framework, family.is_given, family.extras
        if (key := (stack, shape, family.accumulation)) not in self._deals:
            pipeline = _pipeline(family, probe.job)
            chunks = np.array(list(positions_of(probe.model, pipeline.blocks).values()))
            ranks = np.array([pipeline.rank_at(place) for place in range(pipeline.length)])
            self._deals[key] = _Deal(pipeline, chunks, ranks)
        return self._deals[key]


def _profiled(model: Model, workload: Workload) -> tuple[Model, tuple[SegmentProfile, ...]]:
    """The local model does not depend on the context degree, so all degrees share one."""
    dims = workload.split.dims._replace(context=1)
    split = replace(workload.split, dims=dims, context_exchange="ring")
    local = local_model(model, replace(workload, split=split))
    return local, profiles_of(local, workload)


def _pipeline(family: Family, job: Job) -> Pipeline:
    space, name = family.space, family.choice.framework
    if family.shape.pipeline == 1 or family.is_given:
        return replace(job.pipeline, micro_batches=family.accumulation)
    sections = {
        "parallel": ParallelSection(**space.parallel(name, family.shape)),
        "training": job.settings.training.model_copy(update={"accumulation": family.accumulation}),
    }
    settings, tokens = job.settings.model_copy(update=sections), job.workload.sequence_length
    return arrange(settings, job.model, tokens, space.conventions(name), Remarks()).pipeline


def _guarantees(family: Family) -> Guarantees:
    """Nothing is promised of options that the framework's offer did not write."""
    space = family.space
    if family.is_given or any(key.startswith("sharding") for key in space.extras[family.extras]):
        return Guarantees()
    return FRAMEWORKS[family.choice.framework].search_space.guarantees(
        family.choice, family.shape, space.job
    )


def _floor(job: Job, step_time: float, peak: float) -> Floor:
    cluster, device = job.cluster, job.cluster.device
    pace = min([1.0, *cluster.stragglers.values()]) * max(
        0, 1 - _JITTER_DEVIATIONS * cluster.jitter
    )
    may_fit = peak * (1 + device.fragmentation) <= device.memory - device.reserve + 1
    return Floor(float(step_time * pace), float(peak), bool(may_fit))


def _share(family: Family, probe: _Probe) -> Column:
    """Of each segment's sharded state, what the mean rank has."""
    shape, experts, group = family.shape, probe.state.experts, family.choice.shard_group
    if not family.choice.stage:
        return np.ones_like(experts)
    holders = group * shape.tensor / (shape.expert * probe.job.workload.split.dims.expert_tensor)
    return (1 - experts) / group + experts / holders


def _step_time(family: Family, probe: _Probe, deal: _Deal, guarantees: Guarantees) -> float:
    """A rank's own passes and update, after the way in to it and before the way back out."""
    job, work, state, pipeline = probe.job, probe.work, probe.state, deal.pipeline
    device, precision, batches = job.cluster.device, job.precision, pipeline.micro_batches
    added = state.trained * 0.0
    if guarantees.whole_gradients:
        is_buffer = guarantees.whole_gradients == "always"
        width = precision.gradient_bytes if is_buffer else precision.parameter_bytes
        moved = (batches if is_buffer else batches - 1) * (precision.parameter_bytes + 2 * width)
        added = state.trained * streaming_seconds(moved, device)
    copied = state.dense_weights * streaming_seconds(2 * batches * guarantees.copies, device)
    passes = deal.by_rank(batches * (work.forward + work.backward) + added + copied)
    update = deal.by_rank(state.update * _share(family, probe) * guarantees.state_on_device)
    if pipeline.ranks == 1:
        return float(max(passes[0], _gathering(family, probe, guarantees)) + update[0])
    splits = pipeline.schedule not in ("1f1b", "gpipe")
    way = deal.by_chunk(work.forward + (work.input_half if splits else work.backward))
    around = np.r_[0.0, np.cumsum(way[: pipeline.ranks - 1])]
    # Weight gradients that a schedule puts off can fill the way out, and the next way in.
    urgent = deal.by_rank(batches * (work.forward + work.input_half)) if splits else passes
    return float(max((around + urgent).max() + update[0], (passes + update).max()))


def _gathering(family: Family, probe: _Probe, guarantees: Guarantees) -> float:
    """Seconds that a step's all-gathers take in a row."""
    if not guarantees.gathers:
        return 0.0
    sizes, counts = np.unique(probe.state.dense_weights, return_counts=True)
    cluster = probe.job.cluster
    group = probe.job.data_group.split(family.choice.shard_group)[0]
    each = [
        collective_cost(cluster, "all_gather", int(n), group).seconds if n else 0 for n in sizes
    ]
    return float(counts @ each) * guarantees.gathers * family.accumulation


def _resting(family: Family, probe: _Probe, guarantees: Guarantees) -> Column:
    """For each segment, the bytes that are there all through a steady step."""
    state, share = probe.state, _share(family, probe)
    if not guarantees.state_on_device:
        return state.weights * 0.0
    if family.choice.stage == 3:  # The master copy may be the only one.
        return (np.maximum(state.weights, state.master) + state.moments) * share
    width = probe.job.precision.gradient_bytes if guarantees.whole_gradients == "always" else 0
    return state.weights + state.trained * width + (state.master + state.moments) * share


def _peak(family: Family, probe: _Probe, deal: _Deal, guarantees: Guarantees, rank: int) -> float:
    """The highest level that the rank's first passes are sure to reach."""
    work, state, pipeline = probe.work, probe.state, deal.pipeline
    places = [pipeline.position(rank, chunk) for chunk in range(pipeline.chunks)]
    width = probe.job.precision.parameter_bytes if guarantees.whole_gradients == "once made" else 0
    whole = state.dense_weights if guarantees.whole_weights else state.weights * 0.0
    saved, held, gradients, gathered = (
        deal.by_chunk(column)[places].tolist()
        for column in (work.saved, work.held_for_weights, state.trained * width, whole)
    )
    ends = np.searchsorted(deal.chunk_of, places, "right") - 1
    rise = {
        "F": (work.forward_peak - work.saved)[ends].tolist(),
        "B": work.backward_peak[ends].tolist(),
    }
    level = peak = float(deal.by_rank(_resting(family, probe, guarantees))[rank])
    for kind, batch, chunk in _first_slots(pipeline, rank):
        if kind == "F":
            level += saved[chunk] + (0 if batch else gathered[chunk])
            peak = max(peak, level + rise["F"][chunk])
            continue
        if kind != "W":
            peak = max(peak, level + rise["B"][chunk])
        if batch == pipeline.micro_batches - 1:  # What is whole may be let go from here on.
            break
        level -= {"B": saved[chunk], "I": saved[chunk] - held[chunk], "W": held[chunk]}[kind]
        level += gradients[chunk] if kind != "I" and not batch else 0
    return peak


@lru_cache(maxsize=1024)
def _first_slots(pipeline: Pipeline, rank: int) -> list[Slot]:
    """The warm-up, and a few rounds after it."""
    return pipeline.slots(rank)[: 6 * pipeline.length]
