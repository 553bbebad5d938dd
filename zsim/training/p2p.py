"""A pipeline stage's sends and receives: when they are posted, and their operations.

In `gpipe`, plain `1f1b`, and Megatron's interleaving without `overlap_p2p_comm`, a rank waits for
its messages between passes. Otherwise it posts each receive one pass early, and does not wait for
sends. PyTorch keeps a receive buffer for every micro-batch, in both directions.
"""

from functools import lru_cache
from typing import NamedTuple

from zsim.job.chunks import Chunk
from zsim.job.job import Job
from zsim.parallel.schedules import Pipeline, Slot
from zsim.program.operations import Collective, Effect, Pass
from zsim.program.writer import Writer


class Edge(NamedTuple):
    """Activations or their gradients go from one chunk to another, by position in the model.

    Micro-batches cross in order, so the two positions are tag enough.
    """

    source: int
    target: int


Edges = tuple[Edge, ...]


class P2pBatch(NamedTuple):
    """A stage posts these sends and receives together, as `batch_isend_irecv` does, and waits."""

    sends: Edges = ()
    receives: Edges = ()
    awaits: Edges = ()


class SlotWithP2p(NamedTuple):
    """A slot of the schedule has messages before its pass and after it."""

    before: tuple[P2pBatch, ...]
    slot: Slot
    after: tuple[P2pBatch, ...]


class P2pWriter:
    """Writes sends and receives. As in PyTorch's pipelines, their shapes are fixed in advance."""

    def __init__(self, job: Job, out: Writer, chunks: tuple[Chunk, ...]) -> None:
        self.job, self.out, self.chunks = job, out, chunks
        self._operations: dict[Edge, Collective] = {}
        self._written: dict[tuple[tuple[P2pBatch, ...], str], Pass] = {}

    def write(self, batches: tuple[P2pBatch, ...], step: int, phase: str) -> None:
        """Write them as a pass of their own, so that the passes around them stay alike."""
        if earlier := self._written.get((batches, phase)):
            self.out.rerun(earlier, step)
            return
        self._written[batches, phase] = self.out.begin(step, phase)
        for batch in batches:
            for edge in batch.sends + batch.receives:
                self._post(edge)
            self.out.wait(*(self._operations[edge] for edge in batch.awaits))

    def _post(self, edge: Edge) -> None:
        if edge in self._operations:
            self.out.reissue(self._operations[edge])
            return
        pipeline, (source, target) = self.job.pipeline, edge
        sends, is_forward = pipeline.rank_at(source) == self.job.pipeline_rank, source < target
        own, other = (source, target) if sends else (target, source)
        chunk, peer = self.chunks[own // pipeline.ranks], pipeline.rank_at(other)
        size = chunk.output_bytes if own < other else chunk.input_bytes
        what = "activations" if is_forward else "gradients"
        effect = Effect.ACTIVATIONS if is_forward else Effect.ACTIVATION_GRADIENTS
        post, way = (self.out.send, "to") if sends else (self.out.recv, "from")
        tag, stream = f"{what} for chunk {target}", f"{what} {way} stage {peer}"
        self._operations[edge] = post(tag, size, peer, stream, effect=effect, chunk=target)


def with_p2p(pipeline: Pipeline, rank: int, slots: list[Slot]) -> list[SlotWithP2p]:
    """Return a stage's slots, each with the messages that its schedule posts around it."""
    edges = {
        (kind, chunk): _edges(pipeline, rank, Slot(kind, 0, chunk))
        for kind, chunk in {(slot.kind, slot.chunk) for slot in slots}
    }
    needs, makes = zip(*(edges[slot.kind, slot.chunk] for slot in slots), strict=True)
    if pipeline.overlaps_messages:
        return _overlapped(slots, needs, makes)
    if pipeline.chunks > 1:
        return _in_lockstep(pipeline, rank, slots, needs, makes)
    return _paired(slots, needs, makes)


def forward_only(pipeline: Pipeline, rank: int, number: int) -> list[SlotWithP2p]:
    """Return a micro-batch's forward passes, each between a blocking receive and send."""
    slots = [Slot("F", number, chunk) for chunk in range(pipeline.chunks)]
    edges = ((slot, *_edges(pipeline, rank, slot)) for slot in slots)
    return [SlotWithP2p(_blocking((), needs), s, _blocking(makes, ())) for s, needs, makes in edges]


def _edges(pipeline: Pipeline, rank: int, slot: Slot) -> tuple[Edges, Edges]:
    """Return the message that a pass needs from another stage, and the one that it makes."""
    if slot.kind == "W":
        return (), ()
    here, onward = pipeline.position(rank, slot.chunk), 1 if slot.kind == "F" else -1

    def is_remote(position: int) -> bool:
        return 0 <= position < pipeline.length and pipeline.rank_at(position) != rank

    source, target = here - onward, here + onward
    return (
        (Edge(source, here),) if is_remote(source) else (),
        (Edge(here, target),) if is_remote(target) else (),
    )


@lru_cache(maxsize=4096)
def _blocking(sends: Edges, receives: Edges) -> tuple[P2pBatch, ...]:
    return (P2pBatch(sends, receives, sends + receives),) if sends or receives else ()


def _paired(
    slots: list[Slot], needs: tuple[Edges, ...], makes: tuple[Edges, ...]
) -> list[SlotWithP2p]:
    """A pass's result leaves together with the receive for the next pass."""
    following = (*needs[1:], ())
    return [
        SlotWithP2p(_blocking((), () if index else needs[0]), slot, _blocking(made, needed))
        for index, (slot, made, needed) in enumerate(zip(slots, makes, following, strict=True))
    ]


def _overlapped(
    slots: list[Slot], needs: tuple[Edges, ...], makes: tuple[Edges, ...]
) -> list[SlotWithP2p]:
    """Each receive is posted one pass early, and sends are awaited only after the last."""
    following, result = (*needs[1:], ()), []
    for index, slot in enumerate(slots):
        arrival = P2pBatch(receives=() if index else needs[0], awaits=needs[index])
        before = tuple(filter(any, (arrival, P2pBatch(receives=following[index]))))
        result.append(SlotWithP2p(before, slot, (P2pBatch(makes[index]),) if makes[index] else ()))
    if sent := tuple(dict.fromkeys(message for made in makes for message in made)):
        result[-1] = result[-1]._replace(after=(*result[-1].after, P2pBatch(awaits=sent)))
    return result


def _in_lockstep(
    pipeline: Pipeline,
    rank: int,
    slots: list[Slot],
    needs: tuple[Edges, ...],
    makes: tuple[Edges, ...],
) -> list[SlotWithP2p]:
    """Megatron's interleaved 1F1B: messages follow each pass, or each pair in the steady part.

    A message is received when its sender sends it. So the rank at which a direction wraps around
    receives what the far end has just finished, well before its own pass needs it.
    """
    total, warm_up = len(slots) // 2, pipeline.warm_up(rank)
    arrivals: dict[str, list[Edges]] = {}
    for kind, leading_rank in (("F", 0), ("B", pipeline.ranks - 1)):
        if rank == leading_rank:
            far_end = pipeline.ranks - 1 - rank
            sent = [a for a in pipeline.slots(far_end) if a.kind == kind]
            firsts = (a for a in sent if a.micro_batch == 0)
            made = {a.chunk: _edges(pipeline, far_end, a)[1] for a in firsts}
            arrivals[kind] = [()] * pipeline.ranks + [made[a.chunk] for a in sent]
        else:
            own = zip(slots, needs, strict=True)
            arrivals[kind] = [needed for a, needed in own if a.kind == kind] + [()]
    result: list[SlotWithP2p] = []
    done = {"F": 0, "B": 0}
    sends: Edges = ()
    receives: Edges = ()
    for slot, made_here in zip(slots, makes, strict=True):
        done[slot.kind] += 1
        sends += made_here
        receives += arrivals[slot.kind][done[slot.kind]]
        after: tuple[P2pBatch, ...] = ()
        if slot.kind == "B" or done["F"] <= warm_up:
            first_gradient = arrivals["B"][0] if (done["F"], done["B"]) == (warm_up, 0) else ()
            if warm_up == total:
                after = _blocking(sends, receives) + _blocking((), first_gradient)
            else:
                after = _blocking(sends, receives + first_gradient)
            sends = receives = ()
        result.append(SlotWithP2p(_blocking((), () if result else arrivals["F"][0]), slot, after))
    return result
