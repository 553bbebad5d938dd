"""ZeroRedundancyOptimizer's `consolidate_state_dict`, and the load of what it saved.

After a resume through the host, the optimizer keeps a second copy of each rank's state for the rest
of training, so one more step is simulated. Calling `optimizer.state.clear()` after loading frees
that copy.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from zsim.checkpointing.files import Saved, own_state_bytes
from zsim.checkpointing.formats import TORCH_SAVE, Formats
from zsim.checkpointing.loading import load_files, loading_space
from zsim.checkpointing.saving import save_through_host
from zsim.hardware.cluster import Cluster
from zsim.mesh import Counts
from zsim.program.operations import Category, Space
from zsim.training.stage import Stage

_ON_THE_SECOND_COPY = (
    "After a resume through the host, ZeroRedundancyOptimizer keeps a second copy of each rank's "
    "state for the rest of training. Calling optimizer.state.clear() after loading frees it."
)
_MAX_SPANS = 16
"""Turns are merged into this many spans, each with its exact peak, to keep the run short."""
_SERIALIZE_SECONDS_PER_BYTE = 70e-9  # Recorded: torch.ByteTensor(bytearray) goes byte by byte.


class ShardCopies(NamedTuple):
    """Counts the copies of a shard that one memory space holds."""

    sender: int
    receiver: int
    keeps_previous: bool
    """A bystander keeps the last shard it loaded until its next transfer returns."""
    collects: bool
    """The target keeps every shard here."""


_ONE_POOL: dict[Space, ShardCopies] = {"device": ShardCopies(11, 3, True, True)}
_TWO_POOLS: dict[Space, ShardCopies] = {
    "device": ShardCopies(1, 2, True, False),
    "host": ShardCopies(11, 2, False, True),
}


class TurnBytes(NamedTuple):
    """Holds the bytes on each kind of rank, as vectors over the rank whose turn it is to send."""

    sender: Counts
    bystander: Counts
    target: Counts


def _consolidate(stage: Stage, saved: Saved) -> None:
    """Write `consolidate_state_dict`, in which each rank in turn broadcasts its pickled state."""
    out, cluster, group = stage.out, stage.job.cluster, stage.layout.shard_group
    shards, unified = own_state_bytes(stage.layout), cluster.device.unified_memory
    target = stage.job.settings.checkpoint.target_rank % group.size
    pools = _ONE_POOL if unified else _TWO_POOLS
    levels = {
        space: _turn_bytes(shards, target, copies, unified) for space, copies in pools.items()
    }
    senders = np.delete(np.arange(group.size), target)
    for turns in filter(len, np.array_split(senders, _MAX_SPANS)):
        held = [
            out.allocate(
                "consolidation buffers",
                Category.CHECKPOINT,
                _rank_peaks(own, turns, target),
                space,
                _node_peaks(own, turns, target, cluster) if pools[space].collects else None,
            )
            for space, own in levels.items()
        ]
        sent = int(shards[turns].sum())
        out.compute("serialize", sent * _SERIALIZE_SECONDS_PER_BYTE)
        fields: dict[str, Any] = {"root": int(turns[0]), "calls": len(turns)}
        out.wait(out.collective("optimizer shard", "broadcast", sent, group, **fields))
        out.free(*held)
    arriving = shards.sum() - shards[target] if unified else shards.sum()
    whole = np.where(np.arange(group.size) == target, arriving, 0)
    save_through_host(stage, "consolidated state", whole, saved.files.total, saved.files.total)


def _turn_bytes(shards: Counts, target: int, copies: ShardCopies, unified: bool) -> TurnBytes:
    senders = np.delete(np.arange(len(shards)), target)
    previous = np.zeros_like(shards)
    previous[senders[1:]] = shards[senders[:-1]] * copies.keeps_previous
    kept = shards * ((np.arange(len(shards)) != target) | (not unified)) * copies.collects
    return TurnBytes(
        copies.sender * shards + previous,
        copies.receiver * shards + previous,
        copies.receiver * shards + np.cumsum(kept) - kept,
    )


def _rank_peaks(levels: TurnBytes, turns: Counts, target: int) -> Counts:
    second, highest = np.sort(np.r_[0, levels.bystander[turns]])[-2:]
    peaks = np.full(len(levels.sender), highest)
    # A sender stands by in every turn but its own.
    in_others = np.where(levels.bystander[turns] == highest, second, highest)
    peaks[turns] = np.maximum(in_others, levels.sender[turns])
    peaks[target] = levels.target[turns].max()
    return peaks


def _node_peaks(levels: TurnBytes, turns: Counts, target: int, cluster: Cluster) -> Counts:
    """Return each node's peak, which is below the sum of its ranks' since one sends at a time."""
    node_of, nodes = cluster.node_of_rank, cluster.nodes
    firsts = np.arange(0, cluster.ranks, len(levels.sender))
    targets = np.bincount(node_of[firsts + target], minlength=nodes)
    others = np.bincount(node_of) - targets
    peaks = np.zeros(nodes, dtype=np.int64)
    for many, few in set(zip(others.tolist(), targets.tolist(), strict=True)):
        level = many * levels.bystander[turns] + few * levels.target[turns]
        peaks[(others == many) & (targets == few)] = level.max()
    keys = turns[:, None] * nodes + node_of[turns[:, None] + firsts]
    pairs, sending = np.unique(keys, return_counts=True)
    turn, node = np.divmod(pairs, nodes)
    level = (others[node] - sending) * levels.bystander[turn] + sending * levels.sender[turn]
    np.maximum.at(peaks, node, level + targets[node] * levels.target[turn])
    return peaks


def _load(stage: Stage, read: Counts) -> bool:
    """Write a resume in which the wrapper and its local optimizer each copy the rank's state.

    Return whether that makes two copies, with which training then goes on.
    """
    job = stage.job
    if loading_space(stage) == "device" or job.cluster.device.unified_memory:
        load_files(stage, read)
        return False
    load_files(stage, read, stage.layout.per_rank(own_state_bytes(stage.layout)))
    job.remarks.notes.append(_ON_THE_SECOND_COPY)
    return True


FORMATS: Formats = {
    "consolidated": replace(
        TORCH_SAVE, call="consolidate_state_dict", save=_consolidate, resume=_load
    )
}
