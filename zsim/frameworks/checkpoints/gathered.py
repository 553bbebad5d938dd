"""Saves that rebuild whole tensors, one unit at a time, and keep them in host memory."""

import numpy as np

from zsim.frameworks.checkpoints.files import Files, at_target, bytes_saved, whole_state_bytes
from zsim.frameworks.loop import TrainingLoop
from zsim.hardware.cluster import Counts
from zsim.program.operations import Category


def save_gathered(loop: TrainingLoop, files: Files) -> None:
    """The full state dict: every rank gathers each tensor, and the target alone keeps it."""
    layout = loop.layout
    travels = whole_state_bytes(layout)
    if layout.shards_parameters:
        travels = bytes_saved(layout, files)
    largest = max(layout.ownership.padded_elements([t]) for t in loop.model.tensors)
    unit = largest * max(layout.stored_width, loop.precision.moment_bytes)
    gather_and_write(loop, travels, unit, len(loop.model.tensors), files.total, files.total)


def save_on_first_host(loop: TrainingLoop, files: Files) -> None:
    """Megatron gathers over gloo, so nothing lands on a device."""
    state = whole_state_bytes(loop.layout)
    gather_and_write(loop, state, 0, 1, at_target(loop.layout, state), files.total)


def save_on_every_host(loop: TrainingLoop, files: Files) -> None:
    """Megatron all-gathers each bucket in fp32, and every rank keeps the whole state."""
    layout, buckets = loop.layout, loop.buckets
    state = whole_state_bytes(layout)
    unit = max(map(loop.padded_elements, buckets)) * loop.precision.moment_bytes
    kept = np.full(loop.job.cluster.ranks, state)
    gather_and_write(loop, state, unit, len(buckets), kept, files.total)


def gather_and_write(
    loop: TrainingLoop, travels: int, unit: int, turns: int, kept: Counts, written: Counts
) -> None:
    """`travels` bytes are gathered in `turns`, through a device buffer of `unit` bytes."""
    out, group = loop.out, loop.layout.shard_group
    whole = out.allocate("gathered state", Category.CHECKPOINT, kept, "host")
    if travels and group.size > 1:
        buffer = out.allocate("gather buffer", Category.CHECKPOINT, unit)
        out.wait(
            out.collective("state", "all_gather", travels, group, turns=turns, releases=(buffer,))
        )
    out.copy("copy to host", kept, "pcie")
    out.copy("write", written, "storage", releases=(whole,))
