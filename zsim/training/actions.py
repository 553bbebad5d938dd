"""A pipeline stage's training step, as a list of actions.

The schedule gives the order of the passes. As in `torch.distributed.pipelining`, the sends and
receives are then put between them, with the gathers and reductions that the framework asks for.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from zsim.job.chunks import Role
from zsim.job.job import Job
from zsim.job.rollout import Rollout
from zsim.parallel.schedules import PassKind, Pipeline, Slot
from zsim.samples.batches import BatchShape
from zsim.training.offload import STATES, State
from zsim.training.p2p import P2pBatch, forward_only, with_p2p

PASSES: tuple[PassKind, ...] = ("F", "B", "I", "W")
ChunkKind = Literal["UNSHARD", "WAIT_UNSHARD", "RESHARD", "REDUCE_GRAD"]
RlKind = Literal["MOVE", "SYNC", "GENERATE", "END_FORWARDS"]
_MAX_ACTIVE_CHUNKS = 3  # PyTorch's max_active_stages.


class Batch(NamedTuple):
    """A micro-batch has its place in the step, and its own shape."""

    number: int
    is_last: bool
    sequences: int
    length: int
    document: int | None = None
    """Where samples share a row, they attend as documents of this length would."""


class Action(NamedTuple):
    """One thing that a stage does: a pass, or a transfer, a gather, a reduction or the update."""

    kind: PassKind | ChunkKind | RlKind | Literal["P2P", "FINALIZE_GRADS", "UPDATE"]
    model: Role
    batch: Batch
    chunk: int
    """The chunk's index among the stage's own."""
    phase: str
    p2p: tuple[P2pBatch, ...] = ()
    """The sends and receives of a `P2P` action."""
    keeps: tuple[State, ...] = ()
    """After a `MOVE`, only this is on the device, of the state that RL offloads."""


@dataclass(frozen=True, kw_only=True)
class StepPolicy:
    """What a framework asks of its step. The defaults are right for any hooks, and the slowest."""

    unshard: Literal["ahead", "aligned"] | None = None
    """When to gather whole chunks: a few chunks `ahead`, or `aligned` across the stages."""
    reduce: Literal["after last backward", "aligned", "after schedule"] | None = None
    """When to reduce whole chunks. With None, the hooks reduce inside backward."""
    sees_first: tuple[PassKind, ...] = PASSES
    """The passes that are told whether their micro-batch is the step's first."""
    sees_last: tuple[PassKind, ...] = PASSES
    """The passes that are told whether their micro-batch is the step's last."""
    reuses_passes: bool = True
    """Whether passes that are told the same do the same, so that one is written for all."""
    passes_are_steady: bool = False
    """Whether step 1's passes serve for every step, so that only its update is written again."""
    warm_up_steps: int = 1
    """How many steps differ from the steady one."""


_Inserted = dict[int, list[tuple[ChunkKind, int]]]
"""Actions and their chunks, by the index of the slot that they go beside."""


def step_actions(job: Job, asked: StepPolicy) -> list[Action]:
    """Return the stage's actions in one optimizer step. The last is the update."""
    pipeline, rank, workload = job.pipeline, job.pipeline_rank, job.workload
    slots, count = pipeline.slots(rank), pipeline.micro_batches
    shape = workload.micro_batch, workload.sequence_length
    batches = [Batch(number, number == count - 1, *shape) for number in range(count)]
    gathers, reductions = _gathers(asked, slots, rank), _reductions(asked, slots, pipeline, rank)
    actions: list[Action] = []
    for index, (before, (kind, number, chunk), after) in enumerate(with_p2p(pipeline, rank, slots)):
        batch, phase = batches[number], "forward" if kind == "F" else "backward"
        if index in gathers:
            actions += (Action(what, "trained", batch, own, phase) for what, own in gathers[index])
        if before:
            actions.append(Action("P2P", "trained", batch, chunk, phase, before))
        actions.append(Action(kind, "trained", batch, chunk, phase))
        if kind == "F" and job.model.reference and not job.settings.rl:
            actions.append(Action("F", "reference", batch, chunk, phase))
        if after:
            actions.append(Action("P2P", "trained", batch, chunk, phase, after))
        if index in reductions:
            actions += (Action(what, "trained", batch, c, phase) for what, c in reductions[index])
    actions.append(Action("FINALIZE_GRADS", "trained", batches[-1], 0, "backward"))
    return [*actions, Action("UPDATE", "trained", batches[-1], 0, "update")]


def evaluation_actions(job: Job, number: int, sequences: int, length: int) -> list[Action]:
    """Return the stage's actions for one micro-batch of an evaluation."""
    roles: list[Role] = ["evaluated", "reference"] if job.model.reference else ["evaluated"]
    return _forwards(job, roles, Batch(number, False, sequences, length), "evaluation")


def scored_shapes(job: Job, rollout: Rollout) -> list[BatchShape]:
    """Return the micro-batches that are run in `log_probs`: the largest, and then a mean one."""
    if job.model.traced_with:  # A trace has only its own shape.
        return [BatchShape(job.workload.micro_batch, job.workload.sequence_length, None)]
    return [rollout.scored.shape(n) for n in (rollout.scored.largest, rollout.scored.typical)]


def move(job: Job, phase: str, *needed: State) -> Action:
    """Return the action that leaves the `needed` state on the device, or all if the tool does."""
    stays = job.settings.rl and job.settings.rl.offload_for == "generation"
    return _plain("MOVE", phase)._replace(keeps=STATES if stays else needed)


def rollout_actions(job: Job, rollout: Rollout) -> list[Action]:
    """Return the stage's actions in an RL step, up to its updates."""
    actions = [
        move(job, "sync", "parameters"),
        _plain("SYNC", "sync"),
        _plain("MOVE", "sync"),
        _plain("GENERATE", "generate"),
    ]
    models: dict[Role, State] = {"scoring": "parameters"} if rollout.section.old_log_probs else {}
    if job.model.reference:
        models["reference"] = "reference" if job.model.reference == "copy" else "parameters"
    for role, state in models.items():
        actions.append(move(job, "log_probs", state))
        for number, shape in enumerate(scored_shapes(job, rollout)):
            actions += _forwards(job, [role], Batch(number, False, *shape), "log_probs")
        actions.append(_plain("END_FORWARDS", "log_probs"))
    return [*actions, move(job, "forward", "parameters", "gradients", "optimizer")]


def _plain(kind: RlKind, phase: str) -> Action:
    return Action(kind, "trained", Batch(0, False, 0, 0), 0, phase)


def _forwards(job: Job, roles: Sequence[Role], batch: Batch, phase: str) -> list[Action]:
    """Return one micro-batch's forwards without gradients, with their sends and receives."""
    actions: list[Action] = []
    sender: Role = "evaluated" if phase == "evaluation" else "scoring"
    for before, slot, after in forward_only(job.pipeline, job.pipeline_rank, batch.number):
        actions.append(Action("P2P", sender, batch, slot.chunk, phase, before))
        actions += (Action("F", role, batch, slot.chunk, phase) for role in roles)
        actions.append(Action("P2P", sender, batch, slot.chunk, phase, after))
    return [action for action in actions if action.kind == "F" or action.p2p]


def _gathers(asked: StepPolicy, slots: Sequence[Slot], rank: int) -> _Inserted:
    if asked.unshard == "ahead":
        return {index: own for index, own in enumerate(_gathers_ahead(slots)) if own}
    return _aligned_gathers(slots, rank) if asked.unshard else {}


def _gathers_ahead(slots: Sequence[Slot]) -> Iterator[list[tuple[ChunkKind, int]]]:
    """PyTorch keeps the next few chunks to run unsharded, and waits for each when it is due."""
    upcoming: list[list[int]] = [[]]
    for slot in reversed(slots):
        others = [chunk for chunk in upcoming[-1] if chunk != slot.chunk]
        upcoming.append([slot.chunk, *others][:_MAX_ACTIVE_CHUNKS])
    active: list[int] = []
    arriving: set[int] = set()
    for slot, wanted in zip(slots, reversed(upcoming), strict=False):
        new = [chunk for chunk in wanted if chunk not in active]
        own: list[tuple[ChunkKind, int]] = [("RESHARD", c) for c in active if c not in wanted]
        own += [("UNSHARD", chunk) for chunk in new]
        arriving.update(new)
        if slot.chunk in arriving:
            arriving.remove(slot.chunk)
            own.append(("WAIT_UNSHARD", slot.chunk))
        active = wanted
        yield own


def _aligned_gathers(slots: Sequence[Slot], rank: int) -> _Inserted:
    """Stage r gathers a chunk r forward passes before the chunk ahead of it starts."""
    forwards = [(index, slot) for index, slot in enumerate(slots) if slot.kind == "F"]
    last_chunk = max(slot.chunk for slot in slots)
    inserted: _Inserted = defaultdict(list, {0: [("UNSHARD", 0), ("UNSHARD", 1)]})
    for number, (_, slot) in enumerate(forwards):
        if slot.micro_batch == 0 and 0 < slot.chunk < last_chunk:
            inserted[forwards[number - rank][0]].append(("UNSHARD", slot.chunk + 1))
    return inserted


def _reductions(
    asked: StepPolicy, slots: Sequence[Slot], pipeline: Pipeline, rank: int
) -> _Inserted:
    if not asked.reduce:
        return {}
    if asked.reduce == "after schedule":
        return {len(slots) - 1: [("REDUCE_GRAD", chunk) for chunk in range(pipeline.chunks)]}
    # Aligned, stage r waits r backward passes, and so starts when the first stage does.
    delay = rank if asked.reduce == "aligned" else 0
    backwards = [(index, slot) for index, slot in enumerate(slots) if slot.kind in ("B", "W")]
    inserted: _Inserted = defaultdict(list)
    for number, (_, slot) in enumerate(backwards):
        if slot.micro_batch == pipeline.micro_batches - 1:
            index, _ = backwards[min(number + delay, len(backwards) - 1)]
            inserted[index].append(("REDUCE_GRAD", slot.chunk))
    return inserted
