"""The faults that lie in the program itself."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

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
from zsim.verification.pieces import Layouts

Rewrite = Callable[[Layouts, Program], Program]


def changing(change: Callable[[Layouts, Timed], Iterable[Timed]]) -> Rewrite:
    """Each operation gives way to what `change` makes of it. Waits then wait for that."""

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


def deciding_locally(skipped: Effect) -> Rewrite:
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

    return changing(change)


def not_summing_copies(axis: str) -> Rewrite:
    def change(_: Layouts, operation: Timed) -> Iterator[Timed]:
        sums = operation.effect in (Effect.COPIES, Effect.LOCAL_COPIES)
        if not (sums and isinstance(operation, Collective) and operation.group.axis == axis):
            yield operation

    return changing(change)


def experts_with_the_rest(layouts: Layouts, operation: Timed) -> Iterator[Timed]:
    of_experts = any(t.is_expert for t in operation.tensors)
    if of_experts and operation.effect is Effect.PARTIAL_GRADIENT:
        yield replace(operation, effect=Effect.NONE)
    elif of_experts and operation.effect is Effect.GRADIENT and isinstance(operation, Collective):
        yield replace(operation, group=layouts[0].data_group)
    else:
        yield operation


def never_sharing(_: Layouts, program: Program) -> Program:
    def kept(operations: list[Operation]) -> list[Operation]:
        return [op for op in operations if getattr(op, "effect", None) is not Effect.PARAMETER]

    return tuple(
        replace(p, operations=kept(p.operations)) if p.step > 1 or p.phase == "update" else p
        for p in program
    )


def updating_every_micro_batch(layouts: Layouts, program: Program) -> Program:
    """Stages finish a micro-batch at different times, so the extra updates ask no other rank."""
    last = layouts[0].job.pipeline.micro_batches - 1
    updates = {
        (p.pipeline_rank, p.step): replace(
            p,
            operations=[
                op
                for op in p.operations
                if getattr(op, "effect", None) not in (Effect.NORM, Effect.OVERFLOW)
            ],
        )
        for p in program
        if p.phase == "update"
    }

    def with_update(each: Pass) -> Iterator[Pass]:
        yield each
        if (label := each.label) and label.kind in ("B", "W") and label.micro_batch < last:
            yield updates[each.pipeline_rank, each.step]

    return tuple(new for each in program for new in with_update(each))
