"""What pinning costs the host. PyTorch's allocator rounds each block up to a power of two."""

from collections.abc import Iterable

from zsim.frameworks.job import Job
from zsim.program.operations import Category
from zsim.program.writer import Writer


def allocate_rounding(
    job: Job, out: Writer, blocks: Iterable[int], freed: Iterable[int] = ()
) -> None:
    """The waste of a rank's pinned `blocks`. Those `freed` at start-up stay cached, whole."""
    if job.cluster.device.unified_memory:  # Nothing is pinned without an accelerator.
        return
    waste = sum(_rounded(size) - size for size in blocks) + sum(map(_rounded, freed))
    if waste:
        out.allocate("rounding of pinned blocks", Category.COMMUNICATION, waste, "host")


def _rounded(size: int) -> int:
    return size and 1 << (size - 1).bit_length()
