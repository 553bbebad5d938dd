"""Mistakes that sharded optimizers really have. Each changes the sharded run and nothing else."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from zsim.job.layout import Layout
from zsim.job.moments import all_moment_bytes
from zsim.mesh import Mesh
from zsim.model.tensors import Tensor, Tensors
from zsim.partition.placement import Replicated
from zsim.program.operations import (
    Effect,
)
from zsim.verification import pieces, rewrites, snapshot
from zsim.verification.network import Network
from zsim.verification.pieces import Layouts
from zsim.verification.problem import Places, Problem
from zsim.verification.rules import Values
from zsim.verification.snapshot import Piece
from zsim.verification.stage import StageRanks

Need = Callable[[Layouts], str | None]
"""Why the fault cannot arise, if it cannot."""
Load = Callable[[Problem, list[Piece], Layouts], Values]


@dataclass(frozen=True)
class Fault:
    description: str = ""
    needs: tuple[Need, ...] = ()
    rewrite: rewrites.Rewrite = lambda _, program: program
    stage: type[StageRanks] = StageRanks
    load: Load = lambda problem, saved, _: snapshot.load(problem, saved)


def _need(holds: Callable[[Layout], object], otherwise: str) -> Need:
    """It must hold for one layout."""
    return lambda layouts: None if any(map(holds, layouts)) else otherwise


def _need_tensor(holds: Callable[[Tensor, Mesh], object], otherwise: str) -> Need:
    return _need(
        lambda x: any(holds(t, x.job.mesh) for t in x.job.model.trainable if t.elements), otherwise
    )


def _several_owners(layout: Layout) -> bool:
    placements = (layout.ownership[t] for t in layout.job.model.trainable if t.elements)
    sharded = (p for p in placements if not isinstance(p, Replicated))
    return len({rank for p in sharded for rank in p.pieces().rank.tolist()}) > 1


def _divided(layout: Layout) -> bool:
    """Whether, by this layout, some rank lacks a part of the state."""
    trainable = layout.job.model.trainable
    has_pieces = any(t.shape != t.whole_shape for t in trainable)
    is_later_stage = layout.pipeline_rank > 0 and any(not t.copy_of for t in trainable)
    return _several_owners(layout) or has_pieces or is_later_stage


_DIVIDED = _need(_divided, "the state is not divided between ranks")
_SHARDS = _need(_several_owners, "the state is not divided between ranks that hold one weight")
_CLIPS = _need(
    lambda x: x.job.settings.optimizer.clip_norm, "nothing is clipped; set optimizer.clip_norm"
)
_SCALES = _need(
    lambda x: x.job.precision.scales_loss, "only fp16 overflows; set training.precision"
)
_TIES = _need_tensor(lambda t, _: t.aliases or t.copy_of, "no trainable tensor is tied")
_TWO_NAMES = _need_tensor(lambda t, _: t.aliases, "a pipeline gives each name its own copy")
_TWO_COPIES = _need_tensor(lambda t, _: t.copy_of, "there is one stage; set parallel.pipeline")
_TENSOR_AXIS = _need(
    lambda x: x.job.mesh.size("tensor") * x.job.mesh.size("expert_tensor") > 1,
    "there is one tensor rank; set parallel.tensor",
)
_UNSPLIT = _need_tensor(
    lambda t, mesh: t.shard_dim is None and mesh.size(pieces.cutting_axis(t)) > 1,
    "every trainable tensor is split",
)
_PARTIAL = _need_tensor(
    lambda t, _: t.partial_gradient,
    "each tensor rank makes the whole gradient of an unsplit weight; set parallel.sequence",
)
_EXPERTS = _need_tensor(lambda t, _: t.is_expert, "no experts are trained")
_EXPERT_GROUP = _need(
    lambda x: x.job.mesh.group("expert_data") != x.job.data_group,
    "experts have the same data group as the rest; change parallel.expert",
)
_GROUPS = _need(
    lambda x: sum(any(t.elements for t in g.trainable) for g in x.job.whole.groups) > 1,
    "there is one parameter group; set optimizer.groups",
)
_MOMENTS = _need(lambda x: all_moment_bytes(x).any(), "this optimizer keeps no moments")
_ACCUMULATES = _need(
    lambda x: x.job.settings.training.accumulation > 1,
    "there is one micro-batch; set training.accumulation",
)


class _TiedTwice(StageRanks):
    def update(self, tensors: Tensors) -> None:
        self.optimizer.update(tuple(t for t in tensors if t.aliases), *self.decided_gradient())
        super().update(tensors)


class _WrongGroup(StageRanks):
    def update(self, tensors: Tensors) -> None:
        groups = [group for group in self.problem.groups if group.trainable]
        other = {group.name: groups[i - 1] for i, group in enumerate(groups)}
        self.optimizer.groups = tuple(
            replace(group, lr=other[group.name].lr, weight_decay=other[group.name].weight_decay)
            for group in self.optimizer.groups
            if group.trainable
        )
        super().update(tensors)


class _StaleReferences(StageRanks):
    def write_back(self, places: Places) -> None:
        """The optimizer's tensors are no longer the model's."""


class _ReplicatedNorm(StageRanks):
    def in_norm(self) -> NDArray[np.bool_]:
        return np.asarray(self.network.counted.any(axis=0, keepdims=True))


def _losing(rows: slice) -> Load:
    def load(problem: Problem, saved: list[Piece], _: Layouts) -> Values:
        state = snapshot.load(problem, saved)
        state[rows] = 0
        return state

    return load


def _first_file_only(problem: Problem, saved: list[Piece], _: Layouts) -> Values:
    return snapshot.load(problem, [p for p in saved if p.rank == saved[0].rank], strict=False)


def _by_position(problem: Problem, saved: list[Piece], target: Layouts) -> Values:
    """The old ranks' elements, in order, go to the new ranks' elements, in order."""
    network = Network(problem, target)
    places = network.in_whole[network.owned & network.counted]
    state = snapshot.fresh_state(problem)
    state[:, places] = np.hstack([piece.state for piece in saved])[:, : len(places)]
    return state


FAULTS = {
    "local-clip": Fault(
        "each rank clips by the norm of its own shard",
        (_CLIPS, _DIVIDED),
        rewrites.deciding_locally(Effect.NORM),
    ),
    "local-overflow": Fault(
        "only the rank that sees an overflow skips the step",
        (_SCALES, _DIVIDED),
        rewrites.deciding_locally(Effect.OVERFLOW),
    ),
    "tied-twice": Fault(
        "a tied tensor is updated once per name", (_TIES, _TWO_NAMES), stage=_TiedTwice
    ),
    "stale-parameters": Fault(
        "owners never send their new parameters", (_SHARDS,), rewrites.never_sharing
    ),
    "wrong-group": Fault(
        "a tensor gets another group's hyperparameters", (_GROUPS,), stage=_WrongGroup
    ),
    "lost-moments": Fault("a restore zeroes the moments", (_MOMENTS,), load=_losing(slice(1, 3))),
    "lost-step-counter": Fault("a restore zeroes the step counters", load=_losing(slice(3, 4))),
    "owner-only-checkpoint": Fault(
        "one rank's state is saved, and loaded without a check", (_DIVIDED,), load=_first_file_only
    ),
    "positional-map": Fault("state is restored by position, not by name", load=_by_position),
    "extra-update": Fault(
        "the optimizer steps after every micro-batch",
        (_ACCUMULATES,),
        rewrites.updating_every_micro_batch,
    ),
    "stale-references": Fault(
        "the optimizer holds the tensors from before wrapping", stage=_StaleReferences
    ),
    "replicated-norm": Fault(
        "the norm counts an unsplit tensor once per tensor rank",
        (_CLIPS, _TENSOR_AXIS, _UNSPLIT),
        stage=_ReplicatedNorm,
    ),
    "unsummed-partial": Fault(
        "an unsplit weight's partial gradients are not summed over the tensor group",
        (_TENSOR_AXIS, _PARTIAL),
        rewrites.not_summing_copies("tensor"),
    ),
    "unsummed-tied": Fault(
        "a tied embedding's gradients are not summed across stages",
        (_TIES, _TWO_COPIES),
        rewrites.not_summing_copies("pipeline"),
    ),
    "wrong-expert-group": Fault(
        "experts' gradients are reduced over the data group of the dense weights",
        (_EXPERTS, _EXPERT_GROUP),
        rewrites.changing(rewrites.experts_with_the_rest),
    ),
}
