"""Reading into the job: pretrained weights at start-up, and a checkpoint on resume."""

from collections import defaultdict
from typing import Any

import numpy as np

from zsim.frameworks.checkpoints.files import (
    bytes_saved,
    held_bytes,
    on_all_ranks,
    own_state_bytes,
    rounded,
    saved_weights,
    state_widths,
)
from zsim.frameworks.checkpoints.formats import Format
from zsim.frameworks.layout import Layout
from zsim.frameworks.loop import TrainingLoop
from zsim.hardware.cluster import Counts
from zsim.model.precision import WIDTHS
from zsim.model.tensors import elements_of
from zsim.program.operations import Category, Space

_MOMENTS = (Category.FIRST_MOMENT, Category.SECOND_MOMENT, Category.MOMENTUM)


def start_up(loop: TrainingLoop) -> None:
    out, layout, cluster = loop.out, loop.layout, loop.job.cluster
    settings = loop.job.settings.checkpoint
    if settings.start == "meta":
        loop.start()
        return
    tensors, ranks = loop.model.tensors, np.arange(cluster.ranks)
    size = sent = layout.stored_bytes(tensors, elements_of)
    if settings.start_dtype:
        size = elements_of(tensors) * WIDTHS[settings.start_dtype]
    loads = (layout.data_group.position_of(ranks) == 0) | (settings.start != "one-rank")
    space: Space = "device" if settings.start == "every-device" else "host"
    held = out.allocate("loaded model", Category.CHECKPOINT, loads * size, space)
    # A node reads the files once; its other ranks find them in the page cache.
    out.copy("read", (loads & (ranks % cluster.ranks_per_node == 0)) * size, "storage")
    if settings.start == "every-device":  # Each tensor is freed as it is cut.
        out.copy("copy to device", size, "pcie", releases=(held,))
        loop.start()
        return
    loop.start()
    if settings.start == "every-rank":
        out.copy("copy to device", layout.stored_parameter_bytes(), "pcie", releases=(held,))
        return
    largest = round(max(t.elements * layout.stored_width_of(t) for t in tensors))
    largest = largest if layout.shards_parameters else 0
    buffer = out.allocate("broadcast buffer", Category.CHECKPOINT, largest)
    out.copy("copy to device", loads * sent, "pcie")
    fields: dict[str, Any] = {"root": 0, "turns": len(tensors), "releases": (held, buffer)}
    out.wait(out.collective("loaded model", "broadcast", sent, layout.data_group, **fields))


def bytes_read(layout: Layout, saved: Format) -> Counts:
    """By each rank, to resume."""
    ranks = layout.job.cluster.ranks
    if saved.reads == "everything":
        return np.full(ranks, bytes_saved(layout, saved.files(layout)))
    if saved.reads == "own file":
        files = saved.files(layout)
        if layout.shards_parameters:
            return files.total
        return np.resize(own_state_bytes(layout) + (files.weights + files.frozen).sum(), ranks)
    owned, tensors = layout.ownership.owned, saved_weights(layout)
    total = layout.stored_parameter_bytes(tensors)
    if layout.shards_parameters:
        total = layout.stored_bytes(tensors, owned)
    by_width = defaultdict(list)
    for tensor, width in state_widths(layout).items():
        by_width[width].append(tensor)
    for width, alike in by_width.items():
        total = total + rounded(owned(alike) * width)
    return on_all_ranks(layout, total)


def resume(loop: TrainingLoop, saved: Format) -> None:
    """A new job, built as this one was, loads the checkpoint."""
    out, layout = loop.out, loop.layout
    through_host = loop.job.settings.checkpoint.resume == "host"
    staged = read = np.sum([bytes_read(each, saved) for each in loop.layouts], axis=0)
    moments = [allocation for allocation in out.live if allocation.category in _MOMENTS]
    if saved.reads == "own ranges":  # The state is made first, and filled tensor by tensor.
        whole = not layout.shards_parameters
        widest = max(layout.stored_width, loop.precision.moment_bytes)
        staged, moments = layout.ownership.largest(loop.model.tensors, whole) * widest, []
    out.free(*moments)
    space: Space = "host" if through_host else "device"
    held = out.allocate("loaded checkpoint", Category.CHECKPOINT, staged, space)
    out.copy("read", read, "storage")
    if not through_host:  # The loaded moments are already where they belong.
        out.copy("copy to device", read, "pcie", releases=(held,))
    for moment in moments:
        out.again(moment)
    if through_host:
        out.copy("copy to device", held_bytes(loop.layouts), "pcie", releases=(held,))
