"""How even a map is, and why it is not more so."""

import math
from dataclasses import dataclass

import numpy as np

from zsim.io.errors import rank_list
from zsim.model.model import Model
from zsim.model.tensors import elements_of
from zsim.partition.choice import Partition
from zsim.partition.ownership import OwnershipMap
from zsim.partition.placement import Whole


@dataclass(frozen=True)
class Balance:
    """These figures say how evenly one shard group's ranks own the trainable elements."""

    imbalance: float
    """This is the busiest rank's elements over the mean."""
    busiest_rank: int
    limiting_tensor: str | None
    """This tensor is kept whole, and is itself above the mean share."""
    useful_ranks: int | None
    """Past this rank count, the largest whole tensor sets the busiest rank's load."""
    empty_ranks: tuple[int, ...]
    """These ranks have nothing to update. They still join every collective."""
    padding: float
    """This is the padding elements over the real ones."""
    split_tensors: int


def balance_of(ownership: OwnershipMap, model: Model) -> Balance:
    """Return how evenly a map spreads the model's trainable tensors."""
    tensors = model.trainable
    owned = ownership.owned(tensors)
    whole = [t for t in tensors if isinstance(ownership[t], Whole) and t.elements]
    largest = max(whole, key=lambda t: t.elements, default=None)
    return Balance(
        imbalance=float(owned.max() / owned.mean()),
        busiest_rank=int(owned.argmax()),
        limiting_tensor=largest.name if largest and largest.elements > owned.mean() else None,
        useful_ranks=-(-elements_of(tensors) // largest.elements) if largest else None,
        empty_ranks=tuple(np.flatnonzero(owned == 0).tolist()),
        padding=float(ownership.stored(tensors).sum() / owned.sum() - 1),
        split_tensors=sum(map(ownership.is_split, tensors)),
    )


def round_robin_warnings(partition: Partition, ownership: OwnershipMap, model: Model) -> list[str]:
    """Return a warning if the stride or a block's tensor count shares a factor with the ranks."""
    ranks = ownership.ranks
    round_robin = [
        p for p in (partition, *partition.groups.values()) if p.strategy == "round-robin"
    ]
    warnings = []
    for stride in sorted({p.stride for p in round_robin}):
        if (factor := math.gcd(stride, ranks)) > 1:
            missed = rank_list((r for r in range(ranks) if r % factor), most=8)
            warnings.append(
                f"The round-robin stride {stride} shares the factor {factor} with {ranks} ranks, "
                f"so it never reaches ranks {missed}."
            )
    period = _tensors_per_block(model, ownership) if partition.strategy == "round-robin" else 0
    if period and (factor := math.gcd(period, ranks)) > 1:
        warnings.append(
            f"Round-robin repeats with the blocks: {period} tensors per block and {ranks} "
            f"ranks share the factor {factor}, so each rank gets the same kinds from every block."
        )
    return warnings


def _tensors_per_block(model: Model, ownership: OwnershipMap) -> int:
    """Return the count, or zero unless there are several blocks and all have the same."""
    counts = [sum(t in ownership for t in s.tensors) for s in model.segments if s.is_block]
    return counts[0] if len(counts) > 1 and len(set(counts)) == 1 else 0
