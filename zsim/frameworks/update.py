"""The optimizer's part of a step: its state, the decisions before it, and the update itself."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from zsim.frameworks.coupled import write_coupling
from zsim.frameworks.layout import Layout
from zsim.hardware.cluster import Counts, Durations
from zsim.model.compute import orthogonalization_seconds, streaming_seconds, update_cost
from zsim.model.optimizers import ParameterGroup
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.partition.placement import Replicated
from zsim.program.operations import Category, Effect
from zsim.program.writer import Writer

SCALAR_BYTES = 4
_MATRIX_TEMPORARIES = 3 * 2  # Three 16-bit matrices in one Newton-Schulz iteration.


class Updater:
    def __init__(self, layout: Layout, out: Writer) -> None:
        self.layout, self.out = layout, out
        self.job, self.ownership = layout.job, layout.ownership
        self.settings = self.job.settings.optimizer
        self.has_moments: set[Tensor] = set()

    @property
    def must_measure(self) -> bool:
        return self.settings.clip_norm is not None or self.job.precision.scales_loss

    def allocate_master(self) -> None:
        if self.layout.master_width and not self.layout.master_is_parameter:
            size = self.layout.master_bytes()
            self.out.allocate("master copy", Category.MASTER, size, self.layout.state_space)

    def measure_whole(self) -> None:
        """Every rank has the whole gradient, so each finds norm and overflow by itself."""
        if self.must_measure:
            self._measure(Effect.MEASURE_WHOLE, self.job.model.trainable)

    def measure_shards(
        self, norms: Sequence[Tensors] | None = None, overflow: bool = False
    ) -> None:
        """No rank has the whole gradient, so the shard group agrees on norm and overflow.

        `norms` and `overflow` are all-reduces that the framework makes even when not needed.
        """
        tensors, group = self.job.model.trainable, self.layout.shard_group
        if norms is None:
            norms = [tensors] if self.settings.clip_norm else []
        overflow = overflow or self.job.precision.scales_loss
        if norms or overflow:
            self._measure(Effect.MEASURE_OWNED, tensors)
        calls = [("overflow", Effect.OVERFLOW, tensors)] if overflow else []
        for name, effect, some in calls + [("gradient norm", Effect.NORM, ts) for ts in norms]:
            self.out.wait(
                self.out.collective(
                    name, "all_reduce", SCALAR_BYTES, group, effect=effect, tensors=some
                )
            )

    def apply(self, tensors: Tensors | None = None) -> None:
        """Update the owned elements of `tensors`, or of all. The first time creates the moments."""
        tensors = self.job.model.trainable if tensors is None else tensors
        chosen, space = set(tensors), self.layout.state_space
        parts = (
            replace(g, tensors=tuple(t for t in g.tensors if t in chosen)) for g in self.job.groups
        )
        groups = [group for group in parts if group.tensors]
        for group in groups:
            if group.tensors[0] not in self.has_moments:
                self._allocate_moments(group)
            if group.rule.couples:
                write_coupling(self.layout, self.out, group, self._elementwise_seconds(group) / 2)
        size = np.max([self._temporary_bytes(group) for group in groups], axis=0)
        held = (self.out.allocate("update temporaries", Category.TEMPORARY, size, space),)
        seconds = np.sum([self._final_seconds(group) for group in groups], axis=0)
        name = "update" if space == "device" else "update on the CPU"
        self.out.compute(name, seconds, effect=Effect.UPDATE, tensors=tensors, releases=held)

    def _allocate_moments(self, group: ParameterGroup) -> None:
        self.has_moments.update(group.tensors)
        size = self.layout.state_elements(group.tensors) * self.job.precision.moment_bytes
        for moment in group.rule.moments:
            self.out.allocate(moment, Category(moment), size, self.layout.state_space)

    def _measure(self, effect: Effect, tensors: Tensors) -> None:
        count = (
            elements_of(tensors)
            if effect is Effect.MEASURE_WHOLE
            else self.ownership.owned(tensors)
        )
        # One read for the norm, then a read and a write to scale.
        seconds = (
            3
            * count
            * streaming_seconds(self.job.precision.gradient_bytes, self.job.cluster.device)
        )
        self.out.compute("gradient norm", seconds, effect=effect, tensors=tensors)

    def _elementwise_seconds(self, group: ParameterGroup) -> Durations:
        cluster = self.job.cluster
        traffic, launches = update_cost(
            group, self.settings.implementation, self.job.precision, cluster.device
        )
        per_element = streaming_seconds(traffic, cluster.device)
        if self.layout.state_space == "host":
            per_element = traffic * cluster.ranks_per_node / cluster.host_bandwidth
        elements = self.layout.state_elements(group.tensors)
        return elements * per_element + self.ownership.touched(group.tensors) * launches

    def _final_seconds(self, group: ParameterGroup) -> Durations:
        seconds = self._elementwise_seconds(group)
        if not group.rule.couples:
            return seconds
        whole = [t for t in group.tensors if not self.ownership.is_split(t)]
        if len(whole) < len(group.tensors):
            seconds /= 2  # The other half went before the coupling's collectives.
        for tensor in whole if group.rule.couples == "matrix" else ():
            seconds[self.ownership[tensor].pieces().rank] += orthogonalization_seconds(
                tensor, self.job.cluster.device
            )
        return seconds

    def _temporary_bytes(self, group: ParameterGroup) -> Counts:
        width = self.job.precision.moment_bytes
        size = np.zeros(self.ownership.ranks, dtype=np.int64)
        if group.rule.couples == "matrix":
            size = self.ownership.largest(group.tensors, whole=True) * _MATRIX_TEMPORARIES
        elif len(group.rule.moments) == 2 and self.settings.implementation == "foreach":
            size = self.layout.state_elements(group.tensors) * width
        elif len(group.rule.moments) == 2 and self.settings.implementation == "for-loop":
            size = self._for_loop_elements(group) * width
        return size

    def _for_loop_elements(self, group: ParameterGroup) -> Counts:
        """Adam's denominator and its square root, while the last tensor's is still held."""
        names = {t.name for t in group.tensors}
        peak, previous = np.zeros((2, self.ownership.ranks), dtype=np.int64)
        for name, placement in self.ownership.placements.items():
            if name in names:
                pieces = placement.pieces()
                ranks, share = pieces.rank, pieces.elements
                peak[ranks] = np.maximum(peak[ranks], 2 * share + previous[ranks])
                previous[ranks] = share
        return peak


def has_replicated(layout: Layout) -> bool:
    return any(isinstance(p, Replicated) for p in layout.ownership.placements.values())
