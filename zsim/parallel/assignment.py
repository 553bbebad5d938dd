"""How many of a model's blocks each chunk of a pipeline gets."""

from itertools import groupby

from zsim.io.errors import ScenarioError
from zsim.model.model import Model
from zsim.model.tensors import Segment

KEY = "parallel.layers"


def assign_layers(blocks: int, chunks: int) -> tuple[int, ...]:
    """Return each chunk's blocks. If they do not divide, embedding and loss count as one each."""
    if blocks % chunks == 0:
        return (blocks // chunks,) * chunks
    share, left = divmod(blocks + 2, chunks)
    counts = [share - 1, *[share] * (chunks - 2), share - 1]
    # The first chunk comes after the middle ones: a lookup costs less than the head.
    for position in [*range(1, chunks - 1), 0][:left]:
        counts[position] += 1
    return tuple(counts)


def check_layers(counts: tuple[int, ...], blocks: int, chunks: int) -> tuple[int, ...]:
    """Return the counts that a scenario states, or raise if they do not fit the model."""
    if len(counts) != chunks or sum(counts) != blocks:
        raise ScenarioError(
            f"this needs {chunks} counts that add up to the model's {blocks} blocks, and has "
            f"{len(counts)} that add up to {sum(counts)}",
            KEY,
        )
    if 0 in counts[1:-1]:
        raise ScenarioError("only the first and the last chunk can be without blocks", KEY)
    return counts


def format_counts(counts: tuple[int, ...]) -> str:
    """Return the counts with their runs shortened, as in `7, 14 of 8, 7`."""
    runs = [(len(list(run)), count) for count, run in groupby(counts)]
    return ", ".join(f"{n} of {c}" if n > 2 else ", ".join([str(c)] * n) for n, c in runs)


def positions_of(model: Model, counts: tuple[int, ...]) -> dict[Segment, int]:
    """Return each segment's chunk. What lies between two blocks goes with the earlier."""
    ahead = [position for position, count in enumerate(counts) for _ in range(count)][::-1]
    positions, position = {}, 0
    for segment in model.segments:
        if not ahead:
            position = max(len(counts) - 1, 0)
        elif segment.is_layer:
            position = ahead.pop()
        positions[segment] = position
    return positions
