"""Reading into the job: pretrained weights at start-up, and the bytes that a resume reads."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zsim.checkpointing.chunks import chunks_read
from zsim.checkpointing.files import (
    Saved,
    at_each_target,
    own_state_bytes,
    rounded,
    saved_weights,
    state_bytes,
    state_widths,
    without_copies,
)
from zsim.checkpointing.formats import Format
from zsim.checkpointing.gathered import on_every_rank
from zsim.checkpointing.pieces import Holders, holders_of, whole_elements
from zsim.job.layout import Layout
from zsim.mesh import Counts
from zsim.model.precision import WIDTHS
from zsim.model.tensors import Tensors
from zsim.program.operations import Category, Space
from zsim.training.stage import Stage

_WHO_READS_THE_STATE = {"data group's state": on_every_rank, "scattered state": at_each_target}


def start_up(stage: Stage, layouts: Sequence[Layout], start: Callable[[], None]) -> None:
    """Write the loading of pretrained weights, around the framework's own `start`.

    A loader holds the whole model, whichever part of it the rank will compute with.
    """
    out, cluster, settings = stage.out, stage.job.cluster, stage.job.settings.checkpoint
    if settings.start == "meta":
        start()
        return
    layout, ranks = stage.layout, np.arange(cluster.ranks)
    tensors = without_copies(t for each in layouts for t in each.job.model.tensors)
    size = sent = layout.stored_bytes(tensors, _whole_elements)
    if settings.start_dtype:
        size = _whole_elements(tensors) * WIDTHS[settings.start_dtype]
    loads = (ranks == 0) | (settings.start != "one-rank")
    space: Space = "device" if settings.start == "every-device" else "host"
    held = out.allocate("loaded model", Category.CHECKPOINT, loads * size, space)
    # A node reads the files once; its other ranks find them in the page cache.
    out.copy("read", (loads & (ranks % cluster.ranks_per_node == 0)) * size, "storage")
    if settings.start == "every-device":  # Each tensor is freed as it is cut.
        out.copy("copy to device", size, "pcie", releases=(held,))
        start()
        return
    start()
    if settings.start == "every-rank":
        own = np.sum([each.per_rank(each.stored_parameter_bytes()) for each in stage.layouts], 0)
        out.copy("copy to device", own, "pcie", releases=(held,))
        return
    largest = round(max(whole_elements(t) * layout.stored_width_of(t) for t in tensors))
    in_place = not (layout.shards_parameters or stage.job.splits_model)
    buffer = out.allocate("broadcast buffer", Category.CHECKPOINT, 0 if in_place else largest)
    out.copy("copy to device", loads * sent, "pcie")
    fields: dict[str, Any] = {"root": 0, "calls": len(tensors), "releases": (held, buffer)}
    out.wait(out.collective("loaded model", "broadcast", sent, stage.job.cluster.world, **fields))


def bytes_read(chosen: Format, saved: Saved, written_by: Sequence[Layout] = ()) -> Counts:
    """Return what each rank reads to resume its own checkpoint, or one `written_by` another job."""
    files, first = saved.files, saved.layouts[0]
    if chosen.reads == "everything":
        return np.full(first.job.cluster.ranks, files.size)
    if chosen.reads == "what it wrote":
        return files.total
    if chosen.reads == "all weights":
        return files.optimizer + int((files.weights + files.frozen).sum())
    if chosen.reads == "own ranges" and written_by:
        return chunks_read(written_by, saved.layouts).total
    if chosen.reads == "own file":
        if first.shards_parameters:
            return files.total
        return first.per_rank(own_state_bytes(first) + (files.weights + files.frozen).sum())
    total, readers = 0 * files.total, _WHO_READS_THE_STATE.get(chosen.reads)
    for layout in saved.layouts:
        for holders in holders_of(layout, once=False):
            own = _own_weights(holders) + (0 if readers else _own_state(holders))
            total += holders.spread(own, layout.shard_group)
        if readers:
            total += readers(layout, state_bytes(layout))
    return total


def _whole_elements(tensors: Tensors) -> int:
    return sum(map(whole_elements, tensors))


def _own_weights(holders: Holders) -> Counts:
    layout, tensors = holders.layout, saved_weights(holders.layout)
    if layout.shards_parameters:
        return layout.stored_bytes(tensors, holders.owned)
    size = layout.stored_bytes(tensors, lambda some: sum(map(holders.elements, some)))
    return np.full(layout.ownership.ranks, size)


def _own_state(holders: Holders) -> Counts:
    by_width = defaultdict(list)
    for tensor, width in state_widths(holders.layout).items():
        by_width[width].append(tensor)
    sizes = (rounded(holders.owned(alike) * width) for width, alike in by_width.items())
    return sum(sizes, np.zeros(holders.layout.ownership.ranks, dtype=np.int64))
