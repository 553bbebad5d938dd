"""What the steady step moves, by operation and link."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from zsim.program.operations import Collective, Copy
from zsim.result.timing import CohortStep


class Traffic(NamedTuple):
    """These are the mean rank's totals for one operation over one link."""

    op: str
    link: str
    calls: int
    bytes: int
    seconds: float
    exposed: float


def step_traffic(steps: Iterable[CohortStep], ranks: int) -> list[Traffic]:
    """Return a step's totals, the costliest first. `exposed` adds up to the step's own figure."""
    parts: defaultdict[tuple[str, str], list[tuple[float, ...]]] = defaultdict(list)
    for step in steps:
        spans, weight = step.spans, len(step.ranks) / ranks
        calls, seconds, exposed = (
            spans.totals(values) * weight
            for values in (1.0, spans.columns.end - spans.columns.start, step.exposed)
        )
        for i, (op, link) in enumerate(zip(spans.operations, spans.links, strict=True)):
            if link and isinstance(op, Collective) and op.group.size > 1:
                moved = calls[i] * op.bytes * op.shares.mean_buffer
                parts[op.op, link].append((calls[i], moved, seconds[i], exposed[i]))
            elif link and isinstance(op, Copy):
                size = op.bytes if isinstance(op.bytes, int) else op.bytes[step.ranks].mean()
                mean = seconds[i] * (spans.shares[i].mean() if i in spans.shares else 1.0)
                parts["copy", link].append((calls[i], calls[i] * size, mean, exposed[i]))
    totals = []
    for key, rows in parts.items():
        count, moved, *times = map(math.fsum, zip(*rows, strict=True))
        totals.append(Traffic(*key, math.ceil(round(count, 6)), round(moved), *times))
    return sorted(totals, key=lambda row: (-round(row.exposed, 9), -row.bytes, row.op, row.link))
