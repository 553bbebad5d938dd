"""Cuts each optimizer step's sequences into micro-batches under a budget of tokens."""

import heapq
import math

import numpy as np

from zsim.mesh import Counts
from zsim.samples.batches import Batches, Loader
from zsim.scenario.data import DataSection


def budgeted_batches(
    steps: Counts, budget: int, data: DataSection, loader: Loader, round_size: int = 1
) -> Batches:
    """Return padding-free micro-batches of nearly equal tokens, as verl's `use_dynamic_bsz` does.

    `steps` has a row of lengths for each optimizer step. All ranks take the same number of
    micro-batches, which is a multiple of `round_size` and replaces the loader's accumulation.
    """
    each = -(-steps.shape[1] // loader.ranks)
    count = min(each, math.ceil(steps.sum(axis=1).max() / loader.ranks / budget))
    count += -count % round_size
    sums = np.array([_balanced(row, count * loader.ranks) for row in steps])
    tokens, pairs = (sums[..., i].reshape(1, -1, loader.ranks) for i in (0, 1))
    loader = loader._replace(micro_batch=-(-each // count), accumulation=count)
    lengths = steps.ravel()
    return Batches(
        *(data, loader, lengths, lengths, len(lengths), int(lengths.sum())),
        tokens=np.maximum(tokens + -tokens % loader.multiple, loader.multiple),
        pairs=pairs,
        needs_mask=True,
        is_budgeted=True,
        bound=max(loader.limit, min(budget, each * loader.limit)),
    )


def _balanced(lengths: Counts, parts: int) -> list[tuple[int, int]]:
    """Give each length, longest first, to the lightest part. Return their sums and squares."""
    sums = [(0, 0)] * parts
    for length in np.sort(lengths)[::-1].tolist():
        tokens, pairs = sums[0]
        heapq.heapreplace(sums, (tokens + length, pairs + length * length))
    return sums
