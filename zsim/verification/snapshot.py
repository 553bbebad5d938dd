"""A sharded run's checkpoint: pieces of state under their tensors' canonical names."""

from typing import NamedTuple

import numpy as np

from zsim.errors import ScenarioError, rank_list
from zsim.verification.machine import Machine
from zsim.verification.problem import Places, Problem
from zsim.verification.rules import Values


class Piece(NamedTuple):
    rank: int
    tensor: str
    elements: Places
    state: Values


def save(machine: Machine) -> list[Piece]:
    """What the ranks of the first shard group write, rank by rank."""
    network, state = machine.network, machine.optimizer.state
    return [
        Piece(rank, tensor.name, elements, state[:, rank, span][:, elements])
        for rank in range(network.layout.shard_group.size)
        for tensor, span in machine.problem.spans.items()
        if tensor.trainable and len(elements := np.flatnonzero(network.owned[rank, span]))
    ]


def fresh_state(problem: Problem) -> Values:
    return np.vstack([problem.start, np.zeros((3, problem.size))])


def load(problem: Problem, pieces: list[Piece], strict: bool = True) -> Values:
    """Refuses a checkpoint with holes. Without `strict`, they keep a fresh optimizer's state."""
    state, found = fresh_state(problem), np.zeros(problem.size, dtype=bool)
    spans = {tensor.name: span for tensor, span in problem.spans.items()}
    for piece in pieces:
        state[:, spans[piece.tensor]][:, piece.elements] = piece.state
        found[spans[piece.tensor]][piece.elements] = True
    missing = [
        f"{tensor.name} elements {rank_list(holes.tolist())}"
        for tensor in problem.job.model.trainable
        if len(holes := np.flatnonzero(~found[problem.spans[tensor]]))
    ]
    if missing and strict:
        raise ScenarioError(f"the checkpoint lacks the state of {'; '.join(missing)}")
    return state
