"""What stages 1 and 2 hold for a moment at start-up, while they flatten and cut each group."""

from zsim.frameworks.deepspeed.common import DeepSpeedLoop
from zsim.program.operations import Category
from zsim.units import format_bytes


def flatten_and_partition(loop: DeepSpeedLoop, parameters: int) -> None:
    """Write the temporaries of a rank whose device holds `parameters` bytes of weights.

    A group is flattened on the device only if there is room, so that copy is left out.
    """
    out, device = loop.out, loop.job.cluster.device
    flat = max(map(loop.padded_bytes, loop.groups))
    room = device.memory - device.reserve - parameters
    if flat > room and not device.unified_memory:  # The tensors and their flat copy.
        out.scratch("group flattened on the host", Category.TEMPORARY, 2 * flat, "host")
    if not loop.offloads:  # The clone is then smaller than the moments that follow.
        return
    clone = flat // loop.ownership.ranks
    out.scratch("clone of the rank's partition", Category.TEMPORARY, clone)
    if 0 <= room < clone + (parameters + clone) * device.fragmentation:
        loop.job.remarks.warnings.append(
            f"At start-up DeepSpeed clones {format_bytes(clone)} of weights on the device before "
            "it offloads them. Releases before 0.18.3 clone on the host, and do not have this peak."
        )
