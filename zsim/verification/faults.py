"""Mistakes that sharded optimizers really have. Each changes the sharded run and nothing else."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from zsim.frameworks.layout import Layout
from zsim.model.tensors import Tensors
from zsim.partition.placement import Replicated
from zsim.program.operations import (
    COMPUTE,
    Collective,
    Effect,
    Operation,
    Pass,
    Program,
    Timed,
)
from zsim.verification import snapshot
from zsim.verification.machine import Machine
from zsim.verification.network import Network
from zsim.verification.problem import Places, Problem
from zsim.verification.rules import Values
from zsim.verification.snapshot import Piece

Need = Callable[[Layout], str | None]
"""Why the fault cannot arise, if it cannot."""


@dataclass(frozen=True)
class Fault:
    description: str = ""
    needs: tuple[Need, ...] = ()
    rewrite: Callable[[Layout, Program], Program] = lambda _, program: program
    machine: type[Machine] = Machine
    load: Callable[[Problem, list[Piece], Layout], Values] = lambda p, saved, _: snapshot.load(
        p, saved
    )


def _need(holds: Callable[[Layout], object], otherwise: str) -> Need:
    return lambda layout: None if holds(layout) else otherwise


def _several_owners(layout: Layout) -> bool:
    placements = (layout.ownership[t] for t in layout.job.model.trainable if t.elements)
    sharded = (p for p in placements if not isinstance(p, Replicated))
    return len({rank for p in sharded for rank in p.pieces().rank.tolist()}) > 1


_SHARDS = _need(_several_owners, "the state is not divided between ranks")
_CLIPS = _need(
    lambda x: x.job.settings.optimizer.clip_norm, "nothing is clipped; set optimizer.clip_norm"
)
_SCALES = _need(
    lambda x: x.job.precision.scales_loss, "only fp16 overflows; set training.precision"
)
_TIES = _need(
    lambda x: any(t.aliases for t in x.job.model.trainable), "no trainable tensor is tied"
)
_GROUPS = _need(
    lambda x: sum(any(t.elements for t in g.trainable) for g in x.job.groups) > 1,
    "there is one parameter group; set optimizer.groups",
)
_MOMENTS = _need(lambda x: x.moment_bytes().any(), "this optimizer keeps no moments")
_ACCUMULATES = _need(
    lambda x: x.job.settings.training.accumulation > 1,
    "there is one micro-batch; set training.accumulation",
)


def _deciding_locally(skipped: Effect) -> Callable[[Layout, Program], Program]:
    def rewritten(layout: Layout, operation: Operation) -> Iterator[Operation]:
        if not isinstance(operation, Timed):
            yield operation
        elif operation.effect is Effect.MEASURE_WHOLE:
            yield replace(operation, effect=Effect.MEASURE_OWNED)
            kept = Effect.OVERFLOW if skipped is Effect.NORM else Effect.NORM
            yield Collective(
                name="decision",
                op="all_reduce",
                bytes=4,
                group=layout.shard_group,
                stream=COMPUTE,
                effect=kept,
                tensors=operation.tensors,
            )
        elif operation.effect is not skipped:
            yield operation

    return lambda layout, program: tuple(
        replace(p, operations=[new for op in p.operations for new in rewritten(layout, op)])
        for p in program
    )


def _never_sharing(_: Layout, program: Program) -> Program:
    def kept(each: Pass) -> list[Operation]:
        return [
            op for op in each.operations if getattr(op, "effect", None) is not Effect.PARAMETER
        ]

    return tuple(
        replace(p, operations=kept(p)) if p.step > 1 or p.phase == "update" else p for p in program
    )


def _updating_every_micro_batch(_: Layout, program: Program) -> Program:
    updates = {p.step: p for p in program if p.phase == "update"}
    return tuple(
        each
        for p in program
        if p.phase != "update"
        for each in ((p, updates[p.step]) if p.label and p.label.kind == "B" else (p,))
    )


class _TiedTwice(Machine):
    def update(self, tensors: Tensors) -> None:
        self.optimizer.update(tuple(t for t in tensors if t.aliases), *self.decided_gradient())
        super().update(tensors)


class _WrongGroup(Machine):
    def update(self, tensors: Tensors) -> None:
        groups = [group for group in self.problem.job.groups if group.trainable]
        self.optimizer.groups = tuple(
            replace(group, lr=groups[i - 1].lr, weight_decay=groups[i - 1].weight_decay)
            for i, group in enumerate(groups)
        )
        super().update(tensors)


class _StaleReferences(Machine):
    def write_back(self, places: Places) -> None:
        """The optimizer's tensors are no longer the model's."""


def _losing(rows: slice) -> Callable[[Problem, list[Piece], Layout], Values]:
    def load(problem: Problem, saved: list[Piece], _: Layout) -> Values:
        state = snapshot.load(problem, saved)
        state[rows] = 0
        return state

    return load


def _first_file_only(problem: Problem, saved: list[Piece], _: Layout) -> Values:
    return snapshot.load(problem, [p for p in saved if p.rank == saved[0].rank], strict=False)


def _by_position(problem: Problem, saved: list[Piece], target: Layout) -> Values:
    """The old ranks' elements, in order, go to the new ranks' elements, in order."""
    places = np.nonzero(Network(problem, target).owned)[1]
    state = snapshot.fresh_state(problem)
    state[:, places] = np.hstack([piece.state for piece in saved])[:, : len(places)]
    return state


FAULTS = {
    "local-clip": Fault(
        "each rank clips by the norm of its own shard",
        (_CLIPS, _SHARDS),
        _deciding_locally(Effect.NORM),
    ),
    "local-overflow": Fault(
        "only the rank that sees an overflow skips the step",
        (_SCALES, _SHARDS),
        _deciding_locally(Effect.OVERFLOW),
    ),
    "tied-twice": Fault("a tied tensor is updated once per name", (_TIES,), machine=_TiedTwice),
    "stale-parameters": Fault("owners never send their new parameters", (_SHARDS,), _never_sharing),
    "wrong-group": Fault(
        "a tensor gets another group's hyperparameters", (_GROUPS,), machine=_WrongGroup
    ),
    "lost-moments": Fault("a restore zeroes the moments", (_MOMENTS,), load=_losing(slice(1, 3))),
    "lost-step-counter": Fault("a restore zeroes the step counters", load=_losing(slice(3, 4))),
    "owner-only-checkpoint": Fault(
        "one rank's state is saved, and loaded without a check", (_SHARDS,), load=_first_file_only
    ),
    "positional-map": Fault("state is restored by position, not by name", load=_by_position),
    "extra-update": Fault(
        "the optimizer steps after every micro-batch", (_ACCUMULATES,), _updating_every_micro_batch
    ),
    "stale-references": Fault(
        "the optimizer holds the tensors from before wrapping", machine=_StaleReferences
    ),
}
