"""ZeroRedundancyOptimizer's `consolidate_state_dict`: every shard is broadcast to all ranks."""

from typing import NamedTuple

import numpy as np

from zsim.checkpointing.files import Saved, own_state_bytes
from zsim.hardware.cluster import Cluster
from zsim.mesh import Counts
from zsim.program.operations import Category, Space
from zsim.training.stage import Stage

_MOST_STRETCHES = 16
"""Turns are merged into this many stretches, each with its exact peak, to keep the run short."""
_SERIALIZE_SECONDS_PER_BYTE = 70e-9  # Recorded: torch.ByteTensor(bytearray) goes byte by byte.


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


class Levels(NamedTuple):
    """Bytes on each kind of rank, by whose turn it is."""

    sender: Counts
    bystander: Counts
    target: Counts


def consolidate(stage: Stage, saved: Saved) -> None:
    out, cluster, group = stage.out, stage.job.cluster, stage.layout.shard_group
    shards, unified = own_state_bytes(stage.layout), cluster.device.unified_memory
    target = stage.job.settings.checkpoint.target_rank % group.size
    pools = _ONE_POOL if unified else _TWO_POOLS
    levels = {space: _levels(shards, target, copies, unified) for space, copies in pools.items()}
    senders = np.delete(np.arange(group.size), target)
    for turns in filter(len, np.array_split(senders, _MOST_STRETCHES)):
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
        root, count = int(turns[0]), len(turns)
        out.wait(
            out.collective("optimizer shard", "broadcast", sent, group, root=root, calls=count)
        )
        out.free(*held)
    arriving = shards.sum() - shards[target] if unified else shards.sum()
    whole = np.where(np.arange(group.size) == target, arriving, 0)
    kept = out.allocate("consolidated state", Category.CHECKPOINT, whole, "host")
    out.copy("copy to host", saved.files.total, "pcie")
    out.copy("write", saved.files.total, "storage", releases=(kept,))


def _levels(shards: Counts, target: int, copies: Copies, unified: bool) -> Levels:
    senders = np.delete(np.arange(len(shards)), target)
    previous = np.zeros_like(shards)
    previous[senders[1:]] = shards[senders[:-1]] * copies.keeps_previous
    kept = shards * ((np.arange(len(shards)) != target) | (not unified)) * copies.collects
    return Levels(
        copies.sender * shards + previous,
        copies.receiver * shards + previous,
        copies.receiver * shards + np.cumsum(kept) - kept,
    )


def _rank_peaks(levels: Levels, turns: Counts, target: int) -> Counts:
    standing_by = np.sort(np.r_[0, levels.bystander[turns]])
    peaks = np.full(len(levels.sender), standing_by[-1])
    # A sender stands by in every turn but its own.
    in_others = np.where(
        levels.bystander[turns] == standing_by[-1], standing_by[-2], standing_by[-1]
    )
    peaks[turns] = np.maximum(in_others, levels.sender[turns])
    peaks[target] = levels.target[turns].max()
    return peaks


def _node_peaks(levels: Levels, turns: Counts, target: int, cluster: Cluster) -> Counts:
    """One rank of a group sends at a time, so a node holds less than the sum of its peaks."""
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
