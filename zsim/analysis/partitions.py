"""Partition strategies are compared by the load that each would put on a job's ranks."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from zsim.io.schema import parse
from zsim.job.layout import Layout, map_of
from zsim.mesh import Counts
from zsim.model.tensors import elements_of
from zsim.partition.balance import Balance, balance_of
from zsim.partition.choice import Partition
from zsim.scenario.remarks import Remarks
from zsim.training.gradients import fill_buckets
from zsim.training.loads import Loads, loads_of

USUAL_STRATEGIES = ("greedy", "round-robin", "snake", "slice", "balanced", "hybrid")
_BUCKET_ELEMENTS = 40_000_000  # Megatron's default.


class Candidate(NamedTuple):
    """This is how evenly one strategy would spread the job's state."""

    name: str
    is_own: bool
    """This says whether the scenario itself runs this ownership map."""
    balance: Balance
    loads: Loads

    def row(self) -> dict[str, Any]:
        """Return the strategy's row of figures."""
        figures = asdict(self.balance) | {"empty_ranks": len(self.balance.empty_ranks)}
        return {"partition": self.name, "in_use": self.is_own, **figures, **self.loads.figures()}


def candidates(layout: Layout, strategies: Iterable[str] = USUAL_STRATEGIES) -> list[Candidate]:
    """Return the strategies compared within one shard group, the layout's own first."""
    others = (_under(partition, layout) for partition in _others(layout, strategies))
    return [_candidate(layout, True), *(_candidate(each, False) for each in others)]


def job_candidates(
    layouts: Sequence[Layout], strategies: Iterable[str] = USUAL_STRATEGIES
) -> list[Candidate]:
    """Return the strategies compared over all ranks, with every stage and its experts."""
    if not layouts[0].job.splits_model:
        return candidates(layouts[0], strategies)
    trained = [layout for layout in layouts if elements_of(layout.job.model.trainable)]
    others = ([_under(p, each) for each in trained] for p in _others(layouts[0], strategies))
    return [_over_all_ranks(trained, True), *(_over_all_ranks(each, False) for each in others)]


def _others(layout: Layout, strategies: Iterable[str]) -> list[Partition]:
    partitions = (parse(Partition, strategy, "strategy") for strategy in strategies)
    own = layout.partition.name, str(layout.partition.strategy)  # Two files may share a name.
    return [p for p in partitions if (p.name, str(p.strategy)) != own or not layout.zero_stage]


def _under(partition: Partition, layout: Layout) -> Layout:
    """Return the layout under another partition, over its data group if it shards nothing."""
    job = replace(layout.job, remarks=Remarks())
    ranks = layout.ownership.ranks if layout.zero_stage else layout.data_group.size
    buckets = fill_buckets((t for t in job.model.ready_order if t.trainable), _BUCKET_ELEMENTS)
    ownership = map_of(job, partition, ranks, buckets=buckets)
    return replace(layout, job=job, partition=partition, ownership=ownership)


def _candidate(layout: Layout, is_own: bool) -> Candidate:
    name = layout.partition.name if layout.zero_stage or not is_own else "replicated"
    return Candidate(name, is_own, balance_of(layout.ownership, layout.job.model), loads_of(layout))


def _over_all_ranks(layouts: Sequence[Layout], is_own: bool) -> Candidate:
    """Return the candidate in which a rank's load sums its dense tensors and its experts."""

    def total(vectors: Iterable[Any]) -> Counts:
        return np.asarray(np.sum(list(map(Layout.per_rank, layouts, vectors)), axis=0))

    shown = [_candidate(layout, is_own) for layout in layouts]
    balances, loads = [c.balance for c in shown], [c.loads for c in shown]
    owned = total(each.ownership.owned(each.job.model.trainable) for each in layouts)
    stored = total(each.ownership.stored(each.job.model.trainable) for each in layouts)
    least_even = max(balances, key=lambda balance: balance.imbalance)
    balance = replace(
        least_even,
        imbalance=float(owned.max() / owned.mean()),
        busiest_rank=int(owned.argmax()),
        empty_ranks=tuple(np.flatnonzero(owned == 0).tolist()),
        padding=float(stored.sum() / owned.sum() - 1),
        split_tensors=sum(balance.split_tensors for balance in balances),
    )
    updates = [each.update_seconds for each in loads if each.update_seconds is not None]
    bounds = [each.above_bound for each in loads if each.above_bound is not None]
    summed = Loads(
        total(each.state_bytes for each in loads),
        total(updates).astype(float) if len(updates) == len(loads) else None,
        max(bounds) if len(bounds) == len(loads) else None,
    )
    return Candidate(shown[0].name, is_own, balance, summed)
