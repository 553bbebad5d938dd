"""How long a pipeline's schedule takes when its micro-batches differ in size."""

import math
from collections import deque

import numpy as np

from zsim.hardware.cluster import Durations
from zsim.parallel.schedules import Pipeline

_SHARES = {"F": 1 / 3, "B": 2 / 3, "I": 1 / 3, "W": 1 / 3}
"""Each kind of pass takes this share of a micro-batch's time in a chunk."""
_Message = tuple[int, int, int]
"""This is a direction, a micro-batch, and the earlier of the two chunks that it passes between."""


def pipeline_costs(pipeline: Pipeline, costs: Durations) -> Durations:
    """Return the cost of many steps, whose micro-batches' `costs` lie along the first axis.

    Equal micro-batches cost their sum. Unequal ones cost more, since a long one stalls the stages
    around it. Chunks are taken to be equal, and messages to be free.
    """
    count, size = len(costs), math.prod(costs.shape[1:])
    ends = _makespan(pipeline, np.c_[np.ones(count), costs.reshape(count, size)])
    return np.asarray(count * ends[1:] / ends[0]).reshape(costs.shape[1:])


def _makespan(pipeline: Pipeline, costs: Durations) -> Durations:
    """Follow every stage's slots, each of which starts once its stage and its input are ready.

    Where sends block, it also waits until the last one's receiver has asked for it.
    """
    queues = [deque(pipeline.slots(rank)) for rank in range(pipeline.ranks)]
    clocks = [np.zeros(costs.shape[1])] * pipeline.ranks
    blocks = pipeline.chunks == 1 and not pipeline.overlaps_messages
    sent: dict[_Message, Durations] = {}
    asked: dict[_Message, Durations] = {}
    unanswered: dict[int, _Message] = {}
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue:
                kind, batch, chunk = queue[0]
                here, onward = pipeline.position(rank, chunk), 1 if kind == "F" else -1
                needs, makes = (
                    (onward, batch, min(here, other))
                    if kind != "W" and 0 <= other < pipeline.length
                    else None
                    for other in (here - onward, here + onward)
                )
                if needs:
                    asked[needs] = clocks[rank]
                events = [sent.get(needs)] if needs else []
                events += [asked.get(unanswered[rank])] if rank in unanswered else []
                if len(past := [time for time in events if time is not None]) < len(events):
                    break
                clocks[rank] = np.max([clocks[rank], *past], axis=0) + _SHARES[kind] * costs[batch]
                unanswered.pop(rank, None)
                if makes:
                    sent[makes] = clocks[rank]
                    unanswered |= {rank: makes} if blocks else {}
                queue.popleft()
    return np.asarray(np.max(clocks, axis=0))
