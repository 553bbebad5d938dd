"""How long a replica takes over its responses, from one finished sequence to the next."""

import heapq
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from zsim.generation.replica import Replica
from zsim.hardware.cluster import Durations
from zsim.hardware.presets import RL
from zsim.mesh import Counts

_GOLDEN = (5**0.5 - 1) / 2


class Decoding(NamedTuple):
    """From `edges[i]` to `edges[i + 1]` seconds, a replica decodes `running[i]` sequences."""

    edges: Durations
    running: Counts

    @property
    def seconds(self) -> float:
        """Return when the last response ends."""
        return float(self.edges[-1])


def busiest_share(responses: Counts, replicas: int) -> Counts:
    """Return the responses of the replica that has the longest, in the order of its queue.

    Lengths are spread evenly over the queue, with the longest in its middle, so no seed matters.
    """
    own: Counts = np.sort(responses)[::-1][::replicas]
    return own[np.argsort((0.5 + _GOLDEN * np.arange(len(own))) % 1)]


def decode(
    replica: Replica,
    responses: Counts,
    prompt: float,
    slots: int,
    generations: int = 1,
    constants: Mapping[str, float] = RL["decoding"],
) -> Decoding:
    """Return the decoding of `responses` in order, with at most `slots` of them at once.

    Each follows a `prompt` of so many tokens, which is read once for all its `generations`.
    """
    free, first_steps = [0] * min(slots, len(responses)), []
    for length in responses.tolist():
        first_steps.append(heapq.heapreplace(free, free[0] + length))
    starts = np.array(first_steps)
    steps = np.r_[starts, starts + responses]
    order = np.argsort(steps, kind="stable")
    signs = np.repeat([1, -1], len(starts))[order]
    running, began = signs.cumsum()[:-1], (signs * np.r_[starts, starts][order]).cumsum()[:-1]
    steps = steps[order]
    lasts = np.diff(steps) > 0
    running, began, middle = running[lasts], began[lasts], (steps[1:] + steps[:-1])[lasts] / 2
    each = replica.token_seconds(running, prompt + middle - began / running, constants)
    prefill = replica.prefill_seconds(-(-len(responses) // generations) * prompt, prompt)
    return Decoding(np.r_[0.0, prefill + np.cumsum(each * np.diff(steps)[lasts])], running)
