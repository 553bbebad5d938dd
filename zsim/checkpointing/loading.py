"""Loading into the job: pretrained weights at start-up, and a checkpoint to resume."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from zsim.checkpointing.files import (
    Saved,
    held_bytes,
    held_weight_bytes,
    rounded,
    saved_weights,
    state_widths,
    without_copies,
)
from zsim.checkpointing.pieces import PieceHolders, holders_of, whole_elements
from zsim.checkpointing.resharding import chunks_read
from zsim.job.layout import Layout
from zsim.mesh import Counts
from zsim.model.precision import WIDTHS
from zsim.model.tensors import Tensors
from zsim.program.operations import Allocate, Category, Space
from zsim.training.stage import Stage

_MOMENTS = (Category.FIRST_MOMENT, Category.SECOND_MOMENT, Category.MOMENTUM)
CHUNKS_AT_ONCE = 2  # The reader lets go of one chunk only when it has loaded the next.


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
        own = held_weight_bytes(stage.layouts, lambda each: each.job.model.tensors)
        out.copy("copy to device", own, "pcie", releases=(held,))
        return
    largest = round(max(whole_elements(t) * layout.stored_width_of(t) for t in tensors))
    in_place = not (layout.shards_parameters or stage.job.splits_model)
    buffer = out.allocate("broadcast buffer", Category.CHECKPOINT, 0 if in_place else largest)
    out.copy("copy to device", loads * sent, "pcie")
    fields: dict[str, Any] = {"root": 0, "calls": len(tensors), "releases": (held, buffer)}
    out.wait(out.collective("loaded model", "broadcast", sent, cluster.world, **fields))


def _whole_elements(tensors: Tensors) -> int:
    return sum(map(whole_elements, tensors))


def load_files(stage: Stage, read: Counts, second_copy: Counts | int = 0) -> None:
    """Write a resume in which each rank loads whole files, and `load_state_dict` adopts them.

    `second_copy` has the bytes of state that the optimizer then keeps twice.
    """
    out, space, moments = stage.out, loading_space(stage), NewMoments(stage)
    held = out.allocate("loaded checkpoint", Category.CHECKPOINT, read, space)
    out.copy("read", read, "storage")
    moments.make(but_in=held.space)  # Those that were loaded where they belong are not copied.
    if np.any(second_copy):
        moments.settle()  # The wrapper replaces old moments one by one.
        out.allocate("second copy of the resumed state", Category.CHECKPOINT, second_copy)
    moved = read if space == "device" else held_bytes(stage.layouts) + second_copy
    out.copy("copy to device", moved, "pcie", releases=(held,))
    moments.settle()


def load_chunks(stage: Stage, read: Counts) -> None:
    """Write a resume in which the state is made first, and then filled chunk by chunk."""
    out, size = stage.out, CHUNKS_AT_ONCE * largest_chunk(stage)
    held = out.allocate("loaded checkpoint", Category.CHECKPOINT, size, loading_space(stage))
    out.copy("read", read, "storage")
    out.copy("copy to device", held_bytes(stage.layouts), "pcie", releases=(held,))


def largest_chunk(stage: Stage) -> Counts:
    """Return the bytes of the largest item that each rank loads from a distributed checkpoint."""
    if resumes_from := stage.resumes_from:
        return chunks_read(resumes_from, stage.layouts).largest
    sizes = [
        layout.per_rank(
            layout.ownership.largest(layout.job.model.tensors, not layout.shards_parameters)
            * max(layout.stored_width, stage.precision.moment_bytes)
        )
        for layout in stage.layouts
    ]
    return np.asarray(np.max(sizes, axis=0))


def loading_space(stage: Stage) -> Space:
    """Return where `torch.load` puts what it reads."""
    return "device" if stage.job.settings.checkpoint.resume == "device" else "host"


class NewMoments:
    """Allocates the moments that a load makes: a new job's first, or a running job's second."""

    def __init__(self, stage: Stage) -> None:
        self.out, self.in_place = stage.out, stage.job.settings.checkpoint.resume == "in-place"
        self.missing = [each for each in self.out.live if each.category in _MOMENTS]
        self.beside_old: list[Allocate] = []
        if not self.in_place:
            self.out.free(*self.missing)

    def make(self, but_in: Space | None = None) -> None:
        """Allocate those that are still missing, except for those of one memory space."""
        for moment in (each for each in self.missing if each.space != but_in):
            if self.in_place:
                self.beside_old.append(
                    self.out.allocate_again(replace(moment, name=f"new {moment.name}"))
                )
            else:
                self.out.allocate_again(moment)
        self.missing = [each for each in self.missing if each.space == but_in]

    def settle(self) -> None:
        """End the load with one set of moments."""
        if self.in_place:
            self.out.free(*self.beside_old)
            self.beside_old = []
        else:
            self.make()


def reads_everything(saved: Saved) -> Counts:
    """Return what each rank reads if all load the whole checkpoint."""
    return np.full_like(saved.files.total, saved.files.size)


def reads_own_files(saved: Saved) -> Counts:
    """Return what each rank reads if it loads what it wrote."""
    return saved.files.total


def reads_own_ranges(saved: Saved, with_state: bool = True) -> Counts:
    """Return what each rank reads if it loads just the elements that it holds."""
    total = 0 * saved.files.total
    for layout in saved.layouts:
        for holders in holders_of(layout, once=False):
            own = _own_weights(holders) + (_own_state(holders) if with_state else 0)
            total += holders.spread(own, layout.shard_group)
    return total


def _own_weights(holders: PieceHolders) -> Counts:
    layout, tensors = holders.layout, saved_weights(holders.layout)
    if layout.shards_parameters:
        return layout.stored_bytes(tensors, holders.owned)
    size = layout.stored_bytes(tensors, lambda some: sum(map(holders.elements, some)))
    return np.full(layout.ownership.ranks, size)


def _own_state(holders: PieceHolders) -> Counts:
    by_width = defaultdict(list)
    for tensor, width in state_widths(holders.layout).items():
        by_width[width].append(tensor)
    sizes = (rounded(holders.owned(alike) * width) for width, alike in by_width.items())
    return sum(sizes, np.zeros(holders.layout.ownership.ranks, dtype=np.int64))
