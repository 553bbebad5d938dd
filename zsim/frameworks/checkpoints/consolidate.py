"""ZeroRedundancyOptimizer's `consolidate_state_dict`: every shard is broadcast to all ranks."""

from typing import NamedTuple

import numpy as np

from zsim.frameworks.schedule import Schedule
from zsim.hardware.cluster import Counts
from zsim.model.tensors import elements_of
from zsim.program.operations import Category, Space

_MOST_STRETCHES = 16
_SERIALIZE_SECONDS_PER_BYTE = (
    70e-3 / 1e6
)  # Recorded: torch.ByteTensor(bytearray) goes byte by byte.


class Copies(NamedTuple):
    """How many copies of a shard one memory space holds."""

    sender: int
    receiver: int
    keeps_previous: bool
    """A bystander keeps the last shard it loaded until its next transfer returns."""
    collects: bool
    """The target keeps every shard here."""


_ONE_POOL: dict[Space, Copies] = {"device": Copies(11, 3, True, True)}
_TWO_POOLS: dict[Space, Copies] = {
    "device": Copies(1, 2, True, False),
    "host": Copies(11, 2, False, True),
}


def consolidate(schedule: Schedule) -> None:
    out, layout, job = schedule.out, schedule.layout, schedule.job
    group, target = layout.shard_group, job.settings.checkpoint.target_rank
    shards = layout.master_bytes() + layout.moment_bytes()
    seat = target % group.size
    unified = job.cluster.device.unified_memory
    is_target = np.arange(job.cluster.ranks) == target
    senders = np.delete(np.arange(group.size), seat)
    for turns in (
        np.array_split(senders, min(len(senders), _MOST_STRETCHES)) if len(senders) else ()
    ):
        held = []
        for space, copies in (_ONE_POOL if unified else _TWO_POOLS).items():
            size = _peaks(shards, turns, seat, copies, unified)
            held.append(out.allocate("consolidation buffers", Category.CHECKPOINT, size, space))
        sent = int(shards[turns].sum())
        out.compute("serialize", sent * _SERIALIZE_SECONDS_PER_BYTE)
        out.wait(
            out.collective(
                "optimizer shard", "broadcast", sent, group, root=int(turns[0]), turns=len(turns)
            )
        )
        out.free(*held)
    whole = int(shards.sum()) - unified * int(shards[seat])
    kept = out.allocate("consolidated state", Category.CHECKPOINT, is_target * whole, "host")
    written = int(shards.sum()) + elements_of(job.model.tensors) * job.precision.parameter_bytes
    out.copy("write", is_target * written, "storage", releases=(kept,))


def _peaks(shards: Counts, turns: Counts, target: int, copies: Copies, unified: bool) -> Counts:
    """Each rank's peak over some consecutive turns."""
    others = shards * (np.arange(len(shards)) != target)
    previous = np.roll(others, 1) * (np.arange(len(shards)) > 0) * copies.keeps_previous
    if 0 < target < len(shards) - 1:
        previous[target + 1] = previous[target]
    peaks = np.full(len(shards), (copies.receiver * shards + previous)[turns].max())
    peaks[turns] = np.maximum(
        peaks[turns] * (len(turns) > 1), (copies.sender * shards + previous)[turns]
    )
    kept = others if unified else shards
    collected = (np.cumsum(kept) - kept) * copies.collects
    peaks[target] = (collected + copies.receiver * shards)[turns].max()
    return peaks
