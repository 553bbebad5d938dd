"""One job's state under several strategies, side by side."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from zsim.frameworks.buckets import closed_after
from zsim.frameworks.job import Remarks
from zsim.frameworks.layout import Layout, map_of
from zsim.frameworks.loads import Loads, loads_of
from zsim.partition.balance import Balance, balance_of
from zsim.partition.choice import Partition
from zsim.schema import parse

USUAL_STRATEGIES = ("greedy", "round-robin", "snake", "slice", "balanced", "hybrid")
_BUCKET_ELEMENTS = 40_000_000  # Megatron's default.


class Candidate(NamedTuple):
    name: str
    is_own: bool
    """Whether it is the map that the scenario runs."""
    balance: Balance
    loads: Loads

    def row(self) -> dict[str, Any]:
        figures = asdict(self.balance) | {"empty_ranks": len(self.balance.empty_ranks)}
        return {"partition": self.name, "in_use": self.is_own, **figures, **self.loads.figures()}


def candidates(layout: Layout, strategies: Iterable[str] = USUAL_STRATEGIES) -> list[Candidate]:
    """The layout's own map first. Where it shards nothing, the others spread over all ranks."""
    job = replace(layout.job, remarks=Remarks())
    ranks = layout.ownership.ranks if layout.stage else job.cluster.ranks
    buckets = closed_after((t for t in job.model.ready_order if t.trainable), _BUCKET_ELEMENTS)
    layouts = [layout]
    for strategy in strategies:
        partition = parse(Partition, strategy, "strategy")
        if partition.name != layout.partition.name or not layout.stage:
            ownership = map_of(job, partition, ranks, buckets=buckets)
            layouts.append(replace(layout, job=job, partition=partition, ownership=ownership))
    return [
        Candidate(
            each.partition.name if each.stage or each is not layout else "replicated",
            each is layout,
            balance_of(each.ownership, job.model),
            loads_of(each),
        )
        for each in layouts
    ]
