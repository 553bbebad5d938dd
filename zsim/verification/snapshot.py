"""A sharded run's checkpoint: pieces of state under their tensors' canonical names."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from zsim.io.errors import ScenarioError, rank_list
from zsim.verification.machine import Machine
from zsim.verification.problem import Places, Problem
from zsim.verification.rules import Values
from zsim.verification.stage import StageRanks


class Piece(NamedTuple):
    rank: int
    tensor: str
    elements: Places
    """In the whole tensor, flattened."""
    state: Values


def save(machine: Machine) -> list[Piece]:
    """What the owners of each element's first copy write, rank by rank."""
    return [piece for stage in machine.stages for piece in _written(stage)]


def _written(stage: StageRanks) -> Iterator[Piece]:
    network = stage.network
    writes = network.owned & network.counted
    for layout in network.layouts:
        replicas = np.flatnonzero(network.positions(layout.replica_group))
        writes[np.ix_(replicas, network.places(layout.job.model.tensors))] = False
    for row, rank in enumerate(network.ranks.tolist()):
        for tensor in network.trainable:
            span = network.spans[tensor]
            if len(places := span.start + np.flatnonzero(writes[row, span])):
                elements = network.in_whole[row, places] - stage.problem.named[tensor.name].start
                yield Piece(rank, tensor.name, elements, stage.optimizer.state[:, row, places])


def fresh_state(problem: Problem) -> Values:
    return np.vstack([problem.start, np.zeros((3, problem.size))])


def load(problem: Problem, pieces: list[Piece], strict: bool = True) -> Values:
    """Refuses a checkpoint with holes. Without `strict`, they keep a fresh optimizer's state."""
    state, found = fresh_state(problem), np.zeros(problem.size, dtype=bool)
    for piece in pieces:
        state[:, problem.named[piece.tensor]][:, piece.elements] = piece.state
        found[problem.named[piece.tensor]][piece.elements] = True
    missing = [
        f"{tensor.name} elements {rank_list(holes.tolist())}"
        for tensor in problem.model.trainable
        if len(holes := np.flatnonzero(~found[problem.spans[tensor]]))
    ]
    if missing and strict:
        raise ScenarioError(f"the checkpoint lacks the state of {'; '.join(missing)}")
    return state
