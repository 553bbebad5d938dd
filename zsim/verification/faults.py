"""Each fault is a mistake that sharded optimizers really have, and changes only that run."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from zsim.job.layout import Layout
from zsim.job.moments import all_moment_bytes
from zsim.mesh import Mesh
from zsim.model.tensors import Tensor, Tensors
from zsim.partition.placement import Replicated
from zsim.program.operations import (
    COMPUTE,
    Collective,
    Effect,
    Operation,
    Pass,
    Program,
    Timed,
    Wait,
)
from zsim.training.optimizer import NORM_NAME
from zsim.verification.problem import Indices, ToyProblem
from zsim.verification.ranks import Layouts, StageRanks, tensor_axis
from zsim.verification.sharded_run import SavedShard, load_state
from zsim.verification.stage import StageExecutor
from zsim.verification.update_rules import Mask, Values

Precondition = Callable[[Layouts], str | None]
"""A precondition returns why a fault cannot arise in these layouts, or None if it can."""
Rewrite = Callable[[Layouts, Program], Program]
Load = Callable[[ToyProblem, list[SavedShard], Layouts], Values]


@dataclass(frozen=True)
class Fault:
    """A fault rewrites the program, replaces the stages' executor, or loads state wrongly."""

    description: str = ""
    needs: tuple[Precondition, ...] = ()
    rewrite: Rewrite = lambda _, program: program
    stage: type[StageExecutor] = StageExecutor
    load: Load = lambda problem, saved, _: load_state(problem, saved)


def _need(holds: Callable[[Layout], object], otherwise: str) -> Precondition:
    """Return the precondition that `holds` is true of at least one layout."""
    return lambda layouts: None if any(map(holds, layouts)) else otherwise


def _need_tensor(holds: Callable[[Tensor, Mesh], object], otherwise: str) -> Precondition:
    return _need(
        lambda x: any(holds(t, x.job.mesh) for t in x.job.model.trainable if t.elements), otherwise
    )


def _several_owners(layout: Layout) -> bool:
    placements = (layout.ownership[t] for t in layout.job.model.trainable if t.elements)
    sharded = (p for p in placements if not isinstance(p, Replicated))
    return len({rank for p in sharded for rank in p.pieces().rank.tolist()}) > 1


def _divided(layout: Layout) -> bool:
    """Return whether some rank lacks a part of the state under this layout."""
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
    lambda t, mesh: t.shard_dim is None and mesh.size(tensor_axis(t)) > 1,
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


class _TiedTwice(StageExecutor):
    def _update(self, tensors: Tensors) -> None:
        self.optimizer.update(tuple(t for t in tensors if t.aliases), *self._clipped_gradient())
        super()._update(tensors)


class _WrongGroup(StageExecutor):
    def _update(self, tensors: Tensors) -> None:
        groups = [group for group in self.problem.groups if group.trainable]
        other = {group.name: groups[i - 1] for i, group in enumerate(groups)}
        self.optimizer.groups = tuple(
            replace(group, lr=other[group.name].lr, weight_decay=other[group.name].weight_decay)
            for group in self.optimizer.groups
            if group.trainable
        )
        super()._update(tensors)


class _StaleReferences(StageExecutor):
    def _write_back(self, indices: Indices) -> None:
        """Do nothing, since the optimizer's tensors are no longer the model's."""


class _ReplicatedNorm(StageExecutor):
    def _in_norm(self) -> Mask:
        return np.asarray(self.ranks.is_canonical.any(axis=0, keepdims=True))


def _losing(rows: slice) -> Load:
    def load(problem: ToyProblem, saved: list[SavedShard], _: Layouts) -> Values:
        state = load_state(problem, saved)
        state[rows] = 0
        return state

    return load


def _first_file_only(problem: ToyProblem, saved: list[SavedShard], _: Layouts) -> Values:
    return load_state(problem, [p for p in saved if p.rank == saved[0].rank], strict=False)


def _by_position(problem: ToyProblem, saved: list[SavedShard], target: Layouts) -> Values:
    """Load the old ranks' elements, in order, into the new ranks' elements, in order."""
    ranks = StageRanks(problem, target)
    indices = ranks.global_index[ranks.owned & ranks.is_canonical]
    state = problem.fresh_state()
    state[:, indices] = np.hstack([piece.state for piece in saved])[:, : len(indices)]
    return state


def _rewriting(change: Callable[[Layouts, Timed], Iterable[Timed]]) -> Rewrite:
    """Return a rewrite that replaces each operation, in waits too, by what `change` yields."""

    def rewrite(layouts: Layouts, program: Program) -> Program:
        @cache
        def changed(operation: Timed) -> tuple[Timed, ...]:
            return tuple(change(layouts, replace(operation, after=all_changed(operation.after))))

        def all_changed(operations: Iterable[Timed]) -> tuple[Timed, ...]:
            return tuple(new for old in operations for new in changed(old))

        def replacing(operation: Operation) -> Iterable[Any]:
            if isinstance(operation, Wait):
                return [Wait(all_changed(operation.after))]
            return changed(operation) if isinstance(operation, Timed) else [operation]

        lists = {id(p.operations): p.operations for p in program}
        new = {key: [each for op in ops for each in replacing(op)] for key, ops in lists.items()}
        return tuple(replace(p, operations=new[id(p.operations)]) for p in program)

    return rewrite


def _deciding_locally(skipped: Effect) -> Rewrite:
    def change(layouts: Layouts, operation: Timed) -> Iterator[Timed]:
        if operation.effect is Effect.MEASURE_WHOLE and operation.tensors:
            yield replace(operation, effect=Effect.MEASURE_OWNED)
            layout = next(x for x in layouts if operation.tensors[0] in x.ownership)
            kept = Effect.OVERFLOW if skipped is Effect.NORM else Effect.NORM
            yield Collective(
                name=NORM_NAME,
                op="all_reduce",
                bytes=4,
                group=layout.shard_group,
                stream=COMPUTE,
                effect=kept,
                tensors=operation.tensors,
            )
        elif operation.effect is not skipped:
            yield operation

    return _rewriting(change)


def _not_summing_copies(axis: str) -> Rewrite:
    def change(_: Layouts, operation: Timed) -> Iterator[Timed]:
        sums = operation.effect in (Effect.COPIES, Effect.LOCAL_COPIES)
        if not (sums and isinstance(operation, Collective) and operation.group.axis == axis):
            yield operation

    return _rewriting(change)


def _experts_as_dense(layouts: Layouts, operation: Timed) -> Iterator[Timed]:
    of_experts = any(t.is_expert for t in operation.tensors)
    if of_experts and operation.effect is Effect.PARTIAL_GRADIENT:
        yield replace(operation, effect=Effect.NONE)
    elif of_experts and operation.effect is Effect.GRADIENT and isinstance(operation, Collective):
        yield replace(operation, group=layouts[0].data_group)
    else:
        yield operation


def _without(each: Pass, *effects: Effect) -> Pass:
    kept = [op for op in each.operations if getattr(op, "effect", None) not in effects]
    return replace(each, operations=kept)


def _never_sharing(_: Layouts, program: Program) -> Program:
    return tuple(
        _without(p, Effect.PARAMETER) if p.step > 1 or p.phase == "update" else p for p in program
    )


def _updating_every_micro_batch(layouts: Layouts, program: Program) -> Program:
    """Add an update after each micro-batch, without collectives between the stages."""
    last = layouts[0].job.pipeline.micro_batches - 1
    updates = {
        (p.pipeline_rank, p.step): _without(p, Effect.NORM, Effect.OVERFLOW)
        for p in program
        if p.phase == "update"
    }

    def with_update(each: Pass) -> Iterator[Pass]:
        yield each
        if (label := each.label) and label.kind in ("B", "W") and label.micro_batch < last:
            yield updates[each.pipeline_rank, each.step]

    return tuple(new for each in program for new in with_update(each))


FAULTS = {
    "local-clip": Fault(
        "each rank clips by the norm of its own shard",
        (_CLIPS, _DIVIDED),
        _deciding_locally(Effect.NORM),
    ),
    "local-overflow": Fault(
        "only the rank that sees an overflow skips the step",
        (_SCALES, _DIVIDED),
        _deciding_locally(Effect.OVERFLOW),
    ),
    "tied-twice": Fault(
        "a tied tensor is updated once per name", (_TIES, _TWO_NAMES), stage=_TiedTwice
    ),
    "stale-parameters": Fault("owners never send their new parameters", (_SHARDS,), _never_sharing),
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
        _updating_every_micro_batch,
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
        _not_summing_copies("tensor"),
    ),
    "unsummed-tied": Fault(
        "a tied embedding's gradients are not summed across stages",
        (_TIES, _TWO_COPIES),
        _not_summing_copies("pipeline"),
    ),
    "wrong-expert-group": Fault(
        "experts' gradients are reduced over the data group of the dense weights",
        (_EXPERTS, _EXPERT_GROUP),
        _rewriting(_experts_as_dense),
    ),
}
