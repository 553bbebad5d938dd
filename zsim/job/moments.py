"""The bytes of an optimizer's moments, which depend on the pieces that the optimizer is given."""

import math
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from zsim.job.layout import Layout
from zsim.mesh import Counts
from zsim.model.model import Model
from zsim.model.optimizers import ParameterGroup
from zsim.model.precision import FP32, bytes_beside, width_beside
from zsim.model.tensors import Tensor

# bitsandbytes' own.
_BLOCK, _SMALLEST_IN_8_BITS, _SMALLEST_PAGED = 256, 4096, 100_000


class MomentBytes(NamedTuple):
    """One of a rule's moments takes so many bytes on each rank of the shard group."""

    resident: Counts
    paged: Counts
    """These lie in managed memory, which the driver moves to the host when the device is full."""

    @property
    def total(self) -> Counts:
        """Return the resident and the paged bytes together."""
        return self.resident + self.paged


def all_moment_bytes(layout: Layout) -> Counts:
    """Return the bytes of all the optimizer's moments on each rank of the shard group."""
    total = np.zeros(layout.ownership.ranks, dtype=np.int64)
    for group in layout.job.groups:
        total += moment_of(layout, group).total * len(group.rule.moments)
    return total


def moment_of(layout: Layout, group: ParameterGroup) -> MomentBytes:
    """Return the size of one of a parameter group's moments."""
    tensors, storage = group.trainable, group.rule.storage
    resident, paged = np.zeros((2, layout.ownership.ranks), dtype=np.int64)
    if storage == "floats" and not group.paged:
        width = layout.job.precision.moment_bytes
        return MomentBytes(bytes_beside(tensors, width, layout.state_elements), paged)
    if layout.optimizer_sees == "flat groups":
        return _of_vector(group, layout.state_elements(tensors), stays_wide=False)
    tables = _tables(layout.job.model)
    alike = defaultdict(list)
    for tensor in tensors:
        alike[layout.ownership[tensor], tensor.shape, tensor in tables].append(tensor)
    for (_, shape, is_table), (tensor, *others) in alike.items():
        elements = layout.state_elements((tensor,))
        if storage == "factors" and is_factored(layout, tensor):
            moment = MomentBytes(_factors(shape, elements) * FP32, 0 * elements)
        else:
            moment = _of_vector(group, elements, stays_wide=is_table)
        resident += moment.resident * (1 + len(others))
        paged += moment.paged * (1 + len(others))
    return MomentBytes(resident, paged)


def is_factored(layout: Layout, tensor: Tensor) -> bool:
    """Return whether Adafactor is given this tensor as a matrix, or as whole rows of one."""
    if len(tensor.shape) < 2 or layout.optimizer_sees != "tensors":
        return False
    return layout.partition.name == "rows" or not layout.ownership.is_split(tensor)


def _of_vector(group: ParameterGroup, elements: Counts, stays_wide: bool) -> MomentBytes:
    values, scales = elements * FP32, 0 * elements
    if group.rule.storage == "8 bits" and not stays_wide:
        narrow = elements >= _SMALLEST_IN_8_BITS
        values = np.where(narrow, elements, values)
        scales = np.where(narrow, -(-elements // _BLOCK) * FP32, 0)
    paged = np.where(group.paged & (elements >= _SMALLEST_PAGED), values, 0)
    return MomentBytes(values + scales - paged, paged)


def _factors(shape: tuple[int, ...], elements: Counts) -> Counts:
    """There is a factor for each row held, and for each column of every matrix that is touched."""
    rows = elements // max(shape[-1], 1)
    return rows + -(-rows // max(shape[-2], 1)) * shape[-1]


@lru_cache(maxsize=16)
def _tables(model: Model) -> frozenset[Tensor]:
    """Hugging Face's Trainer keeps the moments of embeddings in fp32."""
    return frozenset(t for m in model.modules if m.kind == "embedding" for t in m.tensors)


def moment_width(layout: Layout, group: ParameterGroup, tensor: Tensor) -> float:
    """Return the bytes per element of one moment of `tensor`, over all its owners."""
    storage, count = group.rule.storage, max(tensor.elements, 1)
    if storage == "factors":
        factored = is_factored(layout, tensor)
        return FP32 * (
            1 / max(tensor.shape[-1], 1) + 1 / max(tensor.shape[-2], 1) if factored else 1
        )
    if storage == "floats":
        return width_beside(tensor, group.moment_width(layout.job.precision))
    if layout.optimizer_sees == "flat groups":
        return 1 + FP32 / _BLOCK
    if count < _SMALLEST_IN_8_BITS or tensor in _tables(layout.job.model):
        return FP32
    return 1 + FP32 * math.ceil(count / _BLOCK) / count
