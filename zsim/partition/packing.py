"""Packs weights into a fixed number of bins, so that the fullest is as light as possible.

The problem is NP-hard. Every search here has a budget in steps, not seconds, so the answer is the
same on every machine.
"""

import heapq
import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

Bins = list[int]
"""This gives the bin of each weight."""

_EXACT_WEIGHTS = 40
_EXACT_STEPS = 20_000
_EXCHANGE_CELLS = 5_000_000


def pack(weights: Sequence[int], bins: int, baseline: Bins | None = None, enough: int = 0) -> Bins:
    """Return a packing no worse than `baseline`, stopping once no bin holds more than `enough`."""
    goal = max(enough, lower_bound(weights, bins))
    starts = [largest_first(weights, bins), *([baseline] if baseline else [])]
    best = _exchange(weights, bins, min(starts, key=lambda b: fullest(weights, b)), goal)
    if len(weights) <= _EXACT_WEIGHTS and fullest(weights, best) > goal:
        return _ExactSearch(weights, bins, best, goal).best
    return best


def fullest(weights: Sequence[int], chosen: Bins) -> int:
    """Return the load of the fullest bin."""
    loads: dict[int, int] = {}
    for weight, index in zip(weights, chosen, strict=True):
        loads[index] = loads.get(index, 0) + weight
    return max(loads.values(), default=0)


def lower_bound(weights: Sequence[int], bins: int) -> int:
    """Return a load that the fullest bin of every packing reaches.

    Some bin holds at least the mean, in whole multiples of the weights' common divisor. And of the
    k * bins + 1 heaviest weights some bin holds k + 1, at best the lightest of them.
    """
    if not (unit := math.gcd(*weights)):
        return 0
    sums = list(accumulate(sorted(weights, reverse=True), initial=0))
    crowded = (
        sums[last + 1] - sums[last - k] for k, last in enumerate(range(0, len(weights), bins))
    )
    return max(-(-sums[-1] // (bins * unit)) * unit, *crowded)


def largest_first(weights: Sequence[int], bins: int) -> Bins:
    """Return the packing that puts each weight, heaviest first, into the lightest bin."""
    loads = [(0, index) for index in range(min(bins, len(weights)))]
    chosen = [0] * len(weights)
    for item in _heaviest_first(weights):
        load, chosen[item] = loads[0]
        heapq.heapreplace(loads, (load + weights[item], chosen[item]))
    return chosen


def _heaviest_first(weights: Sequence[int]) -> list[int]:
    return sorted(range(len(weights)), key=lambda item: -weights[item])


def _exchange(weights: Sequence[int], bins: int, start: Bins, goal: int) -> Bins:
    """Move or swap one weight out of the fullest bin, for as long as that helps."""
    count, bins = len(weights), min(bins, max(start, default=0) + 1 + len(weights))
    # One weightless item per bin makes a move into a swap.
    sizes = np.array([*weights, *[0] * bins], dtype=np.int64)
    bin_of = np.array([*start, *range(bins)], dtype=np.int64)
    loads = np.zeros(bins, dtype=np.int64)
    np.add.at(loads, bin_of, sizes)
    budget = _EXCHANGE_CELLS
    while budget > 0 and loads.max(initial=0) > goal:
        top = int(loads.argmax())
        inside = np.flatnonzero(bin_of[:count] == top)
        inside = inside[np.unique(sizes[inside], return_index=True)[1]]
        gain = sizes[inside, None] - sizes
        after = np.maximum(loads[top] - gain, loads[bin_of] + gain)
        row, other = divmod(int(after.argmin()), len(sizes))
        if after[row, other] >= loads[top]:
            break
        loads[top] -= gain[row, other]
        loads[bin_of[other]] += gain[row, other]
        bin_of[inside[row]] = bin_of[other]
        if other < count:
            bin_of[other] = top
        budget -= gain.size
    return [int(index) for index in bin_of[:count]]


class _ExactSearch:
    """This is a branch and bound that tries each set of loads once, however it is made up."""

    def __init__(self, weights: Sequence[int], bins: int, best: Bins, goal: int) -> None:
        self.weights, self.best, self.goal = weights, best, goal
        self.order = _heaviest_first(weights)
        self.best_load, self.steps = fullest(weights, best), _EXACT_STEPS
        self.loads, self.chosen = [0] * min(bins, len(weights)), [0] * len(weights)
        self.seen: set[tuple[int, ...]] = set()
        self._place(0, sum(weights))

    def _place(self, depth: int, left: int) -> None:
        if depth == len(self.order):
            self.best, self.best_load = list(self.chosen), max(self.loads)
            return
        if (state := (depth, *sorted(self.loads))) in self.seen:
            return
        self.seen.add(state)
        lightest = self.weights[self.order[-1]]
        rooms = [self.best_load - 1 - load for load in self.loads]
        if min(rooms) < 0 or sum(room for room in rooms if room >= lightest) < left:
            return
        item = self.order[depth]
        weight = self.weights[item]
        for load in sorted(set(self.loads)):
            if self.steps <= 0 or self.best_load <= self.goal:
                return
            if max(load + weight, *self.loads) >= self.best_load:
                return
            self.steps -= 1
            self.chosen[item] = index = self.loads.index(load)
            self.loads[index] += weight
            self._place(depth + 1, left - weight)
            self.loads[index] -= weight
