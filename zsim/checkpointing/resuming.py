"""How PyTorch and DeepSpeed load a checkpoint. Each loader is given the bytes that ranks read."""

from dataclasses import replace

import numpy as np

from zsim.checkpointing.chunks import chunks_read
from zsim.checkpointing.files import held_bytes, own_state_bytes
from zsim.mesh import Counts
from zsim.program.operations import Allocate, Category, Space
from zsim.training.stage import Stage

_MOMENTS = (Category.FIRST_MOMENT, Category.SECOND_MOMENT, Category.MOMENTUM)
CHUNKS_AT_ONCE = 2  # The reader lets go of one chunk only when it has loaded the next.
_ON_THE_SECOND_COPY = (
    "After a resume through the host, ZeroRedundancyOptimizer keeps a second copy of each rank's "
    "state for the rest of training. Calling optimizer.state.clear() after loading frees it."
)


def load_files(stage: Stage, read: Counts) -> None:
    """Write a resume in which each rank loads whole files, and `load_state_dict` adopts them."""
    _load_files(stage, read, second_copy=0)


def load_into_zero_redundancy(stage: Stage, read: Counts) -> bool:
    """Write a resume in which the wrapper and its local optimizer each copy the rank's state.

    Return whether that makes two copies, with which training then goes on.
    """
    job = stage.job
    if loading_space(stage) == "device" or job.cluster.device.unified_memory:
        load_files(stage, read)
        return False
    _load_files(stage, read, stage.layout.per_rank(own_state_bytes(stage.layout)))
    job.remarks.notes.append(_ON_THE_SECOND_COPY)
    return True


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
    """The moments that a load makes. A new job has none yet; a running one still has the old."""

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


def _load_files(stage: Stage, read: Counts, second_copy: Counts | int) -> None:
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
