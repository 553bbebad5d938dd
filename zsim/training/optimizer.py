"""The optimizer's part of a step: its state, the decisions before it, and the update itself."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from zsim.hardware.cluster import Durations
from zsim.job.layout import Layout
from zsim.job.moments import is_factored, moment_of
from zsim.mesh import Counts, RankGroup
from zsim.model.optimizers import ParameterGroup, orthogonalization_seconds, update_cost
from zsim.model.precision import FP32, bytes_beside
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.model.timing import streaming_seconds
from zsim.program.operations import Category, Effect
from zsim.program.writer import Writer
from zsim.training.muon_lamb import is_coupled, largest_matrix, write_coupling

SCALAR_BYTES = 4
NORM_NAME = "gradient norm"
_MATRIX_TEMPORARIES = 3 * 2  # Three 16-bit matrices in one Newton-Schulz iteration.


class Optimizer:
    """Writes one stage's optimizer. The first layout is that of its dense tensors."""

    def __init__(self, layouts: Sequence[Layout], out: Writer) -> None:
        self.layouts, self.out, self.job = layouts, out, layouts[0].job
        self.settings = self.job.settings.optimizer
        self._updates = [_LayoutUpdate(layout, out) for layout in layouts]
        self._trainable = tuple(t for layout in layouts for t in layout.job.model.trainable)

    @property
    def must_measure(self) -> bool:
        """Return whether clipping or loss scaling needs a look at the gradients."""
        return self.settings.clip_norm is not None or self.job.precision.scales_loss

    def allocate_master(self) -> None:
        """Allocate the master copy, unless the parameter shard serves as one."""
        for layout in self.layouts:
            if layout.master_width and not layout.master_is_parameter:
                with self.out.over(layout.shard_group):
                    size = layout.master_bytes()
                    self.out.allocate("master copy", Category.MASTER, size, layout.state_space)

    def clip_whole_gradients(self, always: bool = False) -> None:
        """Clip and check for overflow, where every rank has its tensors' whole gradient.

        With `always` the model's axes agree on the norm even where nothing is clipped.
        """
        wants_norm = bool(self.settings.clip_norm) or (always and self.job.splits_model)
        if not (wants_norm or self.must_measure):
            return
        self._measure(Effect.MEASURE_WHOLE)
        self._all_reduce_over_model_axes(wants_norm, self.job.precision.scales_loss)

    def clip_sharded_gradients(
        self,
        norms: Sequence[Tensors] | None = None,
        overflow: bool = False,
        at_once: bool = False,
    ) -> None:
        """Clip and check for overflow, which the owners of the shards must all-reduce.

        `norms` and `overflow` are all-reduces that the framework makes even when not needed.
        They go axis by axis, or where there is only one copy, `at_once` over all ranks.
        """
        if norms is None:
            norms = [self._trainable] if self.settings.clip_norm else []
        overflow = overflow or self.job.precision.scales_loss
        if norms or overflow:
            self._measure(Effect.MEASURE_OWNED)
        dense, axes = self.layouts[0], map(self.job.mesh.group, ("tensor", "pipeline"))
        if not dense.zero_stage and self.job.splits_model:  # Each rank owns all that it holds.
            self._all_reduce_over_model_axes(bool(norms), overflow)
            return
        groups = [dense.shard_group, *(group for group in axes if group.size > 1)]
        if at_once and dense.replica_group.size == 1:
            groups = [self.job.cluster.world]
        self._all_reduce_checks(norms, overflow, groups)

    def step(self, tensors: Tensors | None = None) -> None:
        """Update the owned elements of `tensors`, or of all. The first time creates the moments."""
        for update in self._updates:
            own = update.job.model.trainable
            if tensors is not None:
                own = tuple(t for t in tensors if t in update.ownership)
            if own:
                with self.out.over(update.layout.shard_group):
                    update.write(own)

    def _all_reduce_checks(
        self, norms: Sequence[Tensors], overflow: bool, groups: list[RankGroup]
    ) -> None:
        for group in groups if overflow else ():
            self._all_reduce_scalar("overflow", Effect.OVERFLOW, self._trainable, group)
        for tensors in norms:
            for group in groups:
                self._all_reduce_scalar(NORM_NAME, Effect.NORM, tensors, group)

    def _all_reduce_over_model_axes(self, norm: bool, overflow: bool) -> None:
        """Experts that lie on a grid of their own have their norm summed over that."""
        mesh, trainable = self.job.mesh, self._trainable
        sums = [(NORM_NAME, trainable, mesh.group("tensor", "pipeline"))]
        if mesh.group("expert_data") != self.job.data_group or mesh.size("expert") > 1:
            dense, experts = (
                tuple(t for t in trainable if t.is_expert is e) for e in (False, True)
            )
            of_experts = mesh.group("expert_tensor", "expert", "pipeline")
            sums = [(NORM_NAME, dense, sums[0][2]), (f"experts' {NORM_NAME}", experts, of_experts)]
        sums = [(name, tensors, group) for name, tensors, group in sums if group.size > 1]
        self._all_reduce_checks([], overflow, [group for *_, group in sums])
        for name, tensors, group in sums if norm else ():
            self._all_reduce_scalar(name, Effect.NORM, tensors, group)

    def _all_reduce_scalar(
        self, name: str, effect: Effect, tensors: Tensors, group: RankGroup
    ) -> None:
        fields: dict[str, Any] = {"effect": effect, "tensors": tensors}
        self.out.wait(self.out.collective(name, "all_reduce", SCALAR_BYTES, group, **fields))

    def _measure(self, effect: Effect) -> None:
        # One read for the norm, then a read and a write to scale.
        each = 3 * streaming_seconds(self.job.precision.gradient_bytes, self.job.cluster.device)
        for layout in self.layouts:
            tensors, is_whole = layout.job.model.trainable, effect is Effect.MEASURE_WHOLE
            count = elements_of(tensors) if is_whole else layout.ownership.owned(tensors)
            with self.out.over(layout.shard_group):
                self.out.compute("gradient norm", count * each, effect=effect, tensors=tensors)


class _LayoutUpdate:
    """Writes the update of one layout's tensors."""

    def __init__(self, layout: Layout, out: Writer) -> None:
        self.layout, self.out = layout, out
        self.job, self.ownership = layout.job, layout.ownership
        self.settings = self.job.settings.optimizer
        self.has_moments: set[Tensor] = set()

    def write(self, tensors: Tensors) -> None:
        chosen, space = set(tensors), self.layout.state_space
        parts = (
            replace(g, tensors=tuple(t for t in g.tensors if t in chosen)) for g in self.job.groups
        )
        groups = [group for group in parts if group.tensors]
        for group in groups:
            if group.tensors[0] not in self.has_moments:
                self._allocate_moments(group)
            if group.rule.storage == "factors":
                self._sum_columns(group)
            if group.rule.couples:
                write_coupling(self.layout, self.out, group, self._elementwise_seconds(group) / 2)
        size = np.max([self._temporary_bytes(group) for group in groups], axis=0)
        one = min(size.max(), max(self._largest_given(group).max() for group in groups) * FP32)
        name, kind = "update temporaries", Category.TEMPORARY
        held = (self.out.allocate(name, kind, size, space, largest=int(one)),)
        seconds = np.sum([self._final_seconds(group) for group in groups], axis=0)
        name = "update" if space == "device" else "update on the CPU"
        self.out.compute(name, seconds, effect=Effect.UPDATE, tensors=tensors, releases=held)

    def _allocate_moments(self, group: ParameterGroup) -> None:
        self.has_moments.update(group.tensors)
        resident, paged = moment_of(self.layout, group)
        for moment in group.rule.moments:
            self.out.allocate(moment, Category(moment), resident, self.layout.state_space)
            if paged.any():
                self.out.allocate(f"paged {moment}", Category(moment), paged, "host")

    def _sum_columns(self, group: ParameterGroup) -> None:
        """Adafactor on rows of a matrix needs the sums of its columns, and two over all of it."""
        layout = self.layout
        split = [t for t in group.tensors if self.ownership.is_split(t) and is_factored(layout, t)]
        if split:
            size, turns = sum(t.shape[-1] + 2 for t in split) * FP32, 3 * len(split)
            self.out.wait(
                self.out.collective("factors", "all_reduce", size, layout.shard_group, calls=turns)
            )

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
        whole = [t for t in group.tensors if not is_coupled(self.layout, group, t)]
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
        if group.rule.storage == "factors":
            size = self._largest_given(group) * self._adafactor_width()
        elif group.paged or group.rule.storage == "8 bits":
            pass  # bitsandbytes updates in place.
        elif group.rule.couples == "matrix":
            size = largest_matrix(self.layout, group, group.tensors) * _MATRIX_TEMPORARIES
        elif len(group.rule.moments) == 2 and self.settings.implementation == "foreach":
            size = bytes_beside(group.tensors, width, self.layout.state_elements)
        elif len(group.rule.moments) == 2 and self.settings.implementation == "for-loop":
            size = self._for_loop_elements(group) * width
        return size

    def _largest_given(self, group: ParameterGroup) -> Counts:
        if self.layout.optimizer_sees == "flat groups":
            return np.asarray(np.max(self.layout.flat_elements(group.tensors), axis=0))
        return self.ownership.largest(group.tensors)

    def _adafactor_width(self) -> int:
        """Adafactor makes two fp32 tensors, and fp32 copies of 16-bit weights and gradients."""
        is_wide = FP32 in (self.layout.master_width, self.job.precision.parameter_bytes)
        return FP32 * (2 if is_wide else 4)

    def _for_loop_elements(self, group: ParameterGroup) -> Counts:
        """Adam makes a denominator and its square root while the last tensor's is still held."""
        peak, previous = np.zeros((2, self.ownership.ranks), dtype=np.int64)
        if self.layout.optimizer_sees == "flat groups":
            for flat in self.layout.flat_elements(group.tensors):
                peak, previous = np.maximum(peak, 2 * flat + previous), flat
            return np.asarray(peak)
        names = {t.name for t in group.tensors}
        for name, placement in self.ownership.placements.items():
            if name in names:
                pieces = placement.pieces()
                ranks, share = pieces.rank, pieces.elements
                peak[ranks] = np.maximum(peak[ranks], 2 * share + previous[ranks])
                previous[ranks] = share
        return peak
