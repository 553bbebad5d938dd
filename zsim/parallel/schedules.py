"""Pipeline schedules: pure functions from a pipeline's shape to one rank's slots, in order.

As in PyTorch by default, DualPipeV's paired forward and backward run one after the other.
"""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

PassKind = Literal["F", "B", "I", "W"]
"""Forward, backward, or backward's halves: the input's gradient, and the weights'."""
V_SHAPED = ("zero-bubble-v", "dualpipe-v")


class Slot(NamedTuple):
    """A schedule is a list of slots, in each of which one micro-batch passes through one chunk."""

    kind: PassKind
    micro_batch: int
    chunk: int
    """Among the rank's own."""


@dataclass(frozen=True)
class Pipeline:
    """A pipeline has a shape and a schedule. A job without one has one rank and one chunk."""

    micro_batches: int
    ranks: int = 1
    chunks: int = 1
    """Each rank has this many chunks, or virtual stages."""
    schedule: str = "1f1b"
    round_size: int = 1
    """So many micro-batches pass through one chunk before the rank turns to its next."""
    blocks: tuple[int, ...] = ()
    """These are the numbers of blocks in each chunk, in model order."""
    overlaps_messages: bool = False
    """If true, a rank computes while its sends and receives travel."""

    @property
    def length(self) -> int:
        """Return the number of chunks in the whole model."""
        return self.ranks * self.chunks

    def position(self, rank: int, chunk: int) -> int:
        """Return a chunk's place in model order. A V goes down the ranks and comes back up."""
        returns = self.schedule in V_SHAPED and chunk == 1
        return chunk * self.ranks + (self.ranks - 1 - rank if returns else rank)

    def rank_at(self, position: int) -> int:
        """Return the rank that runs the chunk at this place in model order."""
        chunk, rank = divmod(position, self.ranks)
        return self.position(rank, chunk) % self.ranks

    def slots(self, rank: int) -> list[Slot]:
        """Return a rank's slots. Each chunk sees its micro-batches in ascending order."""
        return _SCHEDULES[self.schedule](self, rank)

    def warm_up(self, rank: int) -> int:
        """Return how many forwards a rank runs before it alternates, in schedules with rounds."""
        later_ranks = self.ranks - 1 - rank
        # Interleaved 1F1B sends once per pair of passes, so each later rank lags by two.
        lag = 2 if self.schedule == "1f1b" and self.chunks > 1 else 1
        ahead = lag * later_ranks + (self.chunks - 1) * self.round_size
        return min(ahead, self.micro_batches * self.chunks)


def _in_rounds(pipeline: Pipeline, kind: PassKind) -> list[Slot]:
    """A round of micro-batches goes through each chunk in turn; backward starts at the last."""
    batches, size = range(pipeline.micro_batches), pipeline.round_size
    chunks = range(pipeline.chunks)[:: 1 if kind == "F" else -1]
    return [
        Slot(kind, batch, chunk)
        for first in batches[::size]
        for chunk in chunks
        for batch in batches[first : first + size]
    ]


def _alternating(pipeline: Pipeline, warm_up: int, backward: PassKind) -> list[Slot]:
    forwards, backwards = _in_rounds(pipeline, "F"), _in_rounds(pipeline, backward)
    pairs = zip(forwards[warm_up:], backwards, strict=False)
    steady = [slot for pair in pairs for slot in pair]
    return forwards[:warm_up] + steady + backwards[len(forwards) - warm_up :]


def gpipe(pipeline: Pipeline, rank: int) -> list[Slot]:
    """Run every forward, and then every backward."""
    return _in_rounds(pipeline, "F") + _in_rounds(pipeline, "B")


def one_forward_one_backward(pipeline: Pipeline, rank: int) -> list[Slot]:
    """Alternate forward and backward after a warm-up, interleaved if there are several chunks."""
    return _alternating(pipeline, pipeline.warm_up(rank), "B")


def zero_bubble(pipeline: Pipeline, rank: int) -> list[Slot]:
    """Run 1F1B, but rank r defers each weight gradient by r passes, to fill the last bubble."""
    slots: list[Slot] = []
    postponed: deque[Slot] = deque()
    for slot in _alternating(pipeline, pipeline.warm_up(rank), "I"):
        slots.append(slot)
        if slot.kind == "I":
            postponed.append(slot._replace(kind="W"))
            if len(postponed) > rank:
                slots.append(postponed.popleft())
    return slots + list(postponed)


def _numbered(passes: list[str]) -> list[Slot]:
    """Turn names such as `F0`, a kind and a chunk, into slots on successive micro-batches."""
    kinds: dict[str, PassKind] = {"F": "F", "B": "B", "I": "I", "W": "W"}
    done: Counter[str] = Counter()
    slots = []
    for name in passes:
        kind, chunk = kinds[name[0]], int(name[1])
        parts = (f"I{chunk}", f"W{chunk}") if kind == "B" else (name,)
        slots.append(Slot(kind, done[parts[0]], chunk))
        done.update(parts)
    return slots


def zero_bubble_v(pipeline: Pipeline, rank: int) -> list[Slot]:
    """Run ZB-V (Qi et al., "Pipeline Parallelism with Controllable Memory") in PyTorch's order."""
    rest = pipeline.ranks - rank
    # The pattern needs this many micro-batches; those that the job lacks are left out.
    batches = max(pipeline.micro_batches, 2 * pipeline.ranks - 1)
    full_turns = batches - (2 * rest - 1 + rank)
    turn = ["I0", "W0", "F1", "I1", "W1"]
    passes = (
        ["F0"] * (2 * rest - 1)
        + ["F1", "F0"] * rank
        + ["F1", "I1", "W1"] * rest
        + ["F0", *turn] * full_turns
        + turn * (rest - 1)
        + ["I0", "I1"] * rank
        + ["I0", "W0"] * rest
        + ["W1"] * rank
        + ["W0"] * rank
    )
    return [slot for slot in _numbered(passes) if slot.micro_batch < pipeline.micro_batches]


def dualpipe_v(pipeline: Pipeline, rank: int) -> list[Slot]:
    """Run DeepSeek's DualPipeV in PyTorch's order: a paired forward and backward take turns."""
    later, so_far = pipeline.ranks - 1 - rank, rank + 1
    # The drain's second half leaves its weight gradients for later, oldest first.
    drain = ["B1", "B0"] * so_far
    whole, halved = drain[:so_far], [f"I{name[1]}" for name in drain[so_far:]]
    weights = [f"W{name[1]}" for name in halved] + ["W0"] * later
    passes = (
        ["F0"] * 2 * later
        + ["F0", "F1"] * so_far
        + ["I1", "W1", "F1"] * later
        + ["F0", "B1", "F1", "B0"] * (pipeline.micro_batches - pipeline.length + so_far)
        + ["B1", "F1", "B0"] * later
        + whole
        + halved
        + [name for weight in weights[:later] for name in (weight, "I0")]
        + weights[later:]
    )
    return _numbered(passes)


_SCHEDULES: dict[str, Callable[[Pipeline, int], list[Slot]]] = {
    "1f1b": one_forward_one_backward,
    "gpipe": gpipe,
    "zero-bubble": zero_bubble,
    "zero-bubble-v": zero_bubble_v,
    "dualpipe-v": dualpipe_v,
}
