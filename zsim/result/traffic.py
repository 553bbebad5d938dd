"""What the steady step moves, by operation and link."""

import numpy as np
import pandas as pd

from zsim.program.operations import Collective, Copy
from zsim.result.outcome import Outcome

_FIGURES = ["calls", "bytes", "seconds", "exposed"]


def traffic(outcome: Outcome) -> pd.DataFrame:
    """Totals of the mean rank, costliest first. `exposed` adds up to the step's own figure."""
    rows = []
    for step in outcome.cohort_steps:
        spans, weight = step.spans, len(step.ranks) / outcome.job.cluster.ranks
        calls, seconds, exposed = (
            spans.totals(values) * weight
            for values in (1.0, spans.columns.end - spans.columns.start, step.exposed)
        )
        for i, (op, link) in enumerate(zip(spans.operations, spans.links, strict=True)):
            if isinstance(op, Collective) and op.group.size > 1:
                moved = calls[i] * op.bytes * op.shares.mean_buffer
                rows.append((op.op, link, calls[i], moved, seconds[i], exposed[i]))
            elif isinstance(op, Copy):
                size = op.bytes if isinstance(op.bytes, int) else op.bytes[step.ranks].mean()
                own = seconds[i] * (spans.shares[i].mean() if i in spans.shares else 1.0)
                rows.append(("copy", link, calls[i], calls[i] * size, own, exposed[i]))
    table = pd.DataFrame(rows, columns=["op", "link", *_FIGURES]).astype(
        dict.fromkeys(_FIGURES, float)
    )
    table = table.groupby(["op", "link"], as_index=False).sum()
    table = table.assign(calls=np.ceil(table["calls"].round(6)), bytes=table["bytes"].round())
    order = np.lexsort((-table["bytes"], -table["exposed"].round(9)))
    return table.iloc[order].astype({"calls": "int64", "bytes": "int64"}).reset_index(drop=True)
