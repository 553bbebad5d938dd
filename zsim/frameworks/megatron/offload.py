"""Megatron's HybridDeviceOptimizer: the CPU updates the first part of each rank's share.

Its memory was recorded, and its time is from the source. Gradients go to the host and weights
return in fp32, at PCIe's rate. The CPU's AdamW moves 28 bytes an element, and a node's ranks share
the host's bandwidth. Without the precision-aware optimizer, or in fp32, the whole master copy stays
on the device too. Such a job also saves that copy twice, which is not counted.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zsim.job.layout import Layout
from zsim.mesh import Counts
from zsim.model.optimizers import update_cost
from zsim.model.precision import FP32
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.model.timing import streaming_seconds
from zsim.partition.placement import Cut, Placement, Whole
from zsim.program.operations import Category, Effect
from zsim.program.writer import Writer
from zsim.training.optimizer import Optimizer

_COPY_STREAM = "gradients to the host"


class OffloadedPieces(NamedTuple):
    """Lists pieces of tensors, each by its rank in the shard group and its elements."""

    rank: Counts
    elements: Counts
    ranks: int

    def sum(self, values: Counts | None = None) -> Counts:
        """Return each rank's elements, or its sum of `values`, of which each piece has one."""
        total = np.zeros(self.ranks, dtype=np.int64)
        np.add.at(total, self.rank, self.elements if values is None else values)
        return total


class OffloadedState:
    """Says how much of one layout's state lies on the host. Its vectors cover the shard group."""

    def __init__(self, layout: Layout, buckets: Sequence[Tensors]) -> None:
        job, ownership = layout.job, layout.ownership
        self.layout, fraction = layout, job.options.optimizer_offload_fraction
        in_buffers = [t for bucket in buckets for t in bucket if t in ownership]
        self.pieces = _offloaded({t: ownership[t] for t in in_buffers}, ownership.ranks, fraction)
        whole: dict[Tensor, Placement] = {t: Whole(t.elements, 0) for t in job.model.trainable}
        self.before_sharding = _offloaded(whole, 1, fraction)
        """What the optimizer offloads when it is first built, on whole tensors."""
        self.on_host = self.pieces.sum()
        self.on_device = ownership.owned(job.model.trainable) - self.on_host
        self.moment_width = len(job.groups[0].rule.moments) * job.precision.moment_bytes
        """The bytes of all moments of one element."""
        self.holds_master = bool(layout.master_width and job.options.use_precision_aware_optimizer)
        """Whether it is given 16-bit weights. If not, the whole master copy stays on the device."""

    @property
    def device_master_bytes(self) -> Counts:
        """Return the bytes of the master copy that stay on each rank's device."""
        return self.on_device * FP32 if self.holds_master else self.layout.master_bytes()

    def pinning_waste(self) -> Counts:
        """Return what each rank loses because PyTorch rounds pinned blocks up to a power of two.

        Weights reach the host through pinned blocks, and one of each size stays in its cache.
        """
        job, pieces = self.layout.job, self.pieces
        blocks = job.options.pin_cpu_grads + (not self.holds_master)
        waste = blocks * pieces.sum(_powers_of_two(pieces.elements * FP32) - pieces.elements * FP32)
        width = job.precision.parameter_bytes
        first_blocks = _powers_of_two(self.before_sharding.elements * width)
        cached = np.full(pieces.ranks, np.bitwise_or.reduce(first_blocks))
        if self.holds_master:
            np.bitwise_or.at(cached, pieces.rank, _powers_of_two(pieces.elements * width))
        return np.asarray(waste + cached)


class HybridOptimizer(Optimizer):
    """Divides the optimizer's state and work between the device and the host."""

    def __init__(self, layouts: Sequence[Layout], out: Writer, buckets: Sequence[Tensors]) -> None:
        super().__init__(layouts, out)
        self.shares = [OffloadedState(layout, buckets) for layout in layouts]
        self._has_state = False

    def allocate_master(self) -> None:
        """Allocate the master copy, beside the one that is first made of the unsharded weights."""
        out, first = self.out, []
        for share in self.shares:
            job, host = share.layout.job, int(share.before_sharding.elements.sum())
            device = (elements_of(job.model.trainable) - host) * share.layout.master_width
            name, kind = "master copy before sharding", Category.TEMPORARY
            first.append(out.allocate(name, kind, device, largest=0))
            first.append(out.allocate(name, kind, host * FP32, "host"))
            out.copy("copy to host", host * job.precision.parameter_bytes, "pcie")
            with out.over(share.layout.shard_group):
                out.allocate("master copy", Category.MASTER, share.device_master_bytes)
                out.allocate("master copy", Category.MASTER, share.on_host * FP32, "host")
                out.copy("copy to host", share.on_host * job.precision.parameter_bytes, "pcie")
        out.free(*first)

    def step(self, tensors: Tensors | None = None) -> None:
        """Update everything. The first time creates the moments and the host's gradients."""
        for share in self.shares:
            with self.out.over(share.layout.shard_group):
                if not self._has_state:
                    self._allocate_state(share)
                self._update(share)
        self._has_state = True

    def _allocate_state(self, share: OffloadedState) -> None:
        out, job = self.out, share.layout.job
        for moment in job.groups[0].rule.moments:
            width = job.precision.moment_bytes
            out.allocate(moment, Category(moment), share.on_device * width)
            out.allocate(moment, Category(moment), share.on_host * width, "host")
        out.allocate("gradients on the host", Category.GRADIENT, share.on_host * FP32, "host")
        if share.holds_master and job.precision.gradient_bytes < FP32:
            out.allocate("fp32 gradients", Category.GRADIENT, share.on_device * FP32)
        if not job.cluster.device.unified_memory:
            waste = share.pinning_waste()
            out.allocate("rounding of pinned blocks", Category.COMMUNICATION, waste, "host")

    def _update(self, share: OffloadedState) -> None:
        """Write both updates. Casts happen on the device, so fp32 travels both ways."""
        out, job, size = self.out, share.layout.job, share.on_host * FP32
        cluster, group, precision = job.cluster, job.groups[0], job.precision
        overlaps = job.options.overlap_cpu_optimizer_d2h_h2d
        aside = {"stream": _COPY_STREAM} if overlaps else {}
        copy = out.copy("gradients to the host", size, "pcie", **aside)
        traffic, _ = update_cost(group, self.settings.implementation, precision, cluster.device)
        out.compute("update", share.on_device * streaming_seconds(traffic, cluster.device))
        # PyTorch's fused kernel reads the gradient, and reads and writes the state.
        traffic = FP32 + 2 * (FP32 + share.moment_width)
        seconds = share.on_host * traffic * cluster.ranks_per_node / cluster.host_bandwidth
        out.compute("update on the CPU", seconds, effect=Effect.UPDATE, tensors=job.model.trainable)
        out.copy("parameters to the device", size, "pcie")
        out.wait(copy)


def offloaded_shares(optimizer: Optimizer) -> list[OffloadedState]:
    """Return the share of each layout, or none if the optimizer is not offloaded."""
    return optimizer.shares if isinstance(optimizer, HybridOptimizer) else []


def _offloaded(placements: dict[Tensor, Placement], ranks: int, fraction: float) -> OffloadedPieces:
    """Return the pieces that each rank takes, matrices first, until it has reached the fraction."""
    ordered = sorted(placements, key=lambda tensor: len(tensor.shape) == 1)
    found = [part.pieces() for t in ordered for part in _by_expert(t, placements[t])]
    rank, elements = (
        np.concatenate([np.zeros(0, dtype=np.int64), *columns])
        for columns in ([p.rank for p in found], [p.elements for p in found])
    )
    order = np.argsort(rank, kind="stable")
    rank, elements = rank[order], elements[order]
    total = OffloadedPieces(rank, elements, ranks).sum()
    before = np.cumsum(elements) - elements - (np.cumsum(total) - total)[rank]
    taken = before < total[rank] * fraction
    return OffloadedPieces(rank[taken], elements[taken], ranks)


def _by_expert(tensor: Tensor, placement: Placement) -> list[Placement]:
    """Return a placement for each expert, since each has a weight of its own in Megatron."""
    count = tensor.shape[0] if tensor.is_expert else 1
    each = tensor.elements // count
    if isinstance(placement, Cut):
        return [Cut(each, placement.offset + n * each, placement.chunk) for n in range(count)]
    return [Whole(each, 0)] * count


def _powers_of_two(sizes: Counts) -> Counts:
    return np.left_shift(1, np.frexp(sizes - 1)[1].astype(np.int64))
