"""Maps that users state themselves, checked before they are trusted."""

from collections.abc import Mapping, Sequence

from zsim.io.errors import ScenarioError, suggestion
from zsim.io.units import parse_count
from zsim.model.tensors import Tensor
from zsim.partition.placement import Placement, Ranges, Replicated, Whole
from zsim.partition.request import Placements, Request

EVERY_RANK = "replicated"
Owners = int | str | Sequence[Sequence[int]]
"""A user gives a rank, `(start, stop, rank)` ranges, or `EVERY_RANK`."""


def checked(owners: Mapping[str, Owners], request: Request, key: str) -> Placements:
    """Return the placements, or raise a `ScenarioError` at an unknown tensor, gap or overlap."""
    if not isinstance(owners, Mapping):
        raise ScenarioError("must give a mapping from tensor names to owners", key)
    tensors = {t.name: t for t in request.tensors}
    fused_into = {name: t.name for t in request.tensors for name in t.fuses}
    for name in owners:
        if name in fused_into and name not in tensors:
            raise ScenarioError(f"{name!r} is part of {fused_into[name]!r} here; place that", key)
    for name in owners:
        if name not in tensors:
            raise ScenarioError(f"unknown tensor {name!r}; {suggestion(str(name), tensors)}", key)
    for tensor in request.sharded:
        if tensor.name not in owners:
            raise ScenarioError(f"{tensor.name!r} has no owner", key)
    return {
        name: _placement(tensors[name], own, request.ranks, key) for name, own in owners.items()
    }


def _placement(tensor: Tensor, owners: Owners, ranks: int, key: str) -> Placement:
    def refuse(fault: str) -> ScenarioError:
        return ScenarioError(f"{tensor.name!r}: {fault}", key)

    if isinstance(owners, str) and owners == EVERY_RANK:
        return Replicated(tensor.elements, ranks)
    try:
        stated = owners if isinstance(owners, list | tuple) else [(0, tensor.elements, owners)]
        ranges = tuple(
            sorted((parse_count(a), parse_count(b), parse_count(r)) for a, b, r in stated)
        )
    except (TypeError, ValueError):
        raise refuse("expected a rank, or (start, stop, rank) ranges of whole numbers") from None
    covered = 0
    for start, stop, rank in ranges:
        if not 0 <= rank < ranks:
            raise refuse(f"rank {rank} is outside the shard group of {ranks}")
        if not 0 <= start <= stop <= tensor.elements:
            raise refuse(f"{start}:{stop} is not within its {tensor.elements} elements")
        if start != covered:
            fault = "have no owner" if start > covered else "have two owners"
            raise refuse(f"elements {min(start, covered)}:{max(start, min(covered, stop))} {fault}")
        covered = stop
    if covered < tensor.elements:
        raise refuse(f"elements {covered}:{tensor.elements} have no owner")
    return (
        Whole(tensor.elements, ranges[0][2])
        if len(ranges) == 1
        else Ranges(tensor.elements, ranges)
    )
