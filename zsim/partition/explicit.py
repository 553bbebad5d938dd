"""Maps that users state themselves, in Python or as a JSON file, which zsim also exports."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from zsim.io.errors import ScenarioError, suggestion
from zsim.io.files import naming, read_json
from zsim.io.schema import Count, Section, parse, readable_up_to
from zsim.io.units import parse_count
from zsim.model.tensors import Tensor
from zsim.partition.ownership import OwnershipMap
from zsim.partition.placement import Placement, Ranges, Replicated, Strided, Whole
from zsim.partition.strategies import PartitionRequest, Placements

VERSION = 2
"""Version 1 is one map, and is still written where a job has only one."""
EVERY_RANK = "replicated"
Owners = int | str | Sequence[Sequence[int]]
"""A user gives a rank, `(start, stop, rank)` ranges, or `EVERY_RANK`."""


def checked(owners: Mapping[str, Owners], request: PartitionRequest, key: str) -> Placements:
    """Return the placements, or raise a `ScenarioError` at an unknown tensor, gap or overlap."""
    if not isinstance(owners, Mapping):
        given = "None" if owners is None else f"a {type(owners).__name__}"
        raise ScenarioError(f"expected a mapping from tensor names to owners, not {given}", key)
    tensors = {t.name: t for t in request.tensors}
    fused_into = {name: t.name for t in request.tensors for name in t.fuses}
    for name in owners:
        if isinstance(name, Tensor):
            raise ScenarioError("a key is a tensor; use its `name`", key)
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
    if len(ranges) == 1:
        return Whole(tensor.elements, ranges[0][2])
    return Ranges(tensor.elements, ranges)


class _Map(Section):
    ranks: Count
    tensors: dict[str, Any]


class _OneMap(_Map):
    version: Annotated[Count, readable_up_to(VERSION)]


class _SeveralMaps(Section):
    version: Annotated[Count, readable_up_to(VERSION)]
    maps: list[_Map]


class WrittenMaps(Section):
    """A scenario holds these maps as data, in place of the function that made them."""

    name: str = "map"
    maps: list[_Map]

    def placements(self, request: PartitionRequest, key: str) -> Placements:
        """Return the placements of the request's tensors. The maps are found under `key`."""
        maps = {f"{key}.maps.{index}.": each for index, each in enumerate(self.maps)}
        return checked(_owners_in(maps, request), request, f"{key}.maps")


def map_data(name: str, maps: Sequence[OwnershipMap]) -> dict[str, Any]:
    """Return the maps as plain data, which `WrittenMaps` reads."""
    entries = [
        {"ranks": each.ranks, "tensors": {n: _owners(at) for n, at in each.placements.items()}}
        for each in maps
    ]
    return {"name": name, "maps": entries}


def map_text(maps: Sequence[OwnershipMap]) -> str:
    """Return a job's maps as JSON, with a line per tensor and without padding."""
    if len(maps) == 1:
        return f'{{"version": 1, {_fields(maps[0])}}}\n'
    entries = ",\n".join(f"{{{_fields(ownership)}}}" for ownership in maps)
    return f'{{"version": {VERSION}, "maps": [\n{entries}\n]}}\n'


def read_map(path: Path, request: PartitionRequest) -> Placements:
    """Return the placements of the request's tensors, from whichever map in the file has them."""
    data = read_json(path)
    with naming(path):
        owners = _owners_in(_maps(data), request)
        return checked(owners, request, "maps" if "maps" in data else "tensors")


def _owners_in(maps: Mapping[str, _Map], request: PartitionRequest) -> dict[str, Any]:
    owners: dict[str, Any] = {}
    elsewhere = request.elsewhere()
    for key, stored in maps.items():
        own = {name: at for name, at in stored.tensors.items() if name not in elsewhere}
        if own and stored.ranks != request.ranks:
            raise ScenarioError(
                f"the map is for {stored.ranks} ranks and the shard group has {request.ranks}",
                f"{key}ranks",
            )
        if twice := [name for name in own if name in owners]:
            raise ScenarioError(f"{twice[0]!r} is in an earlier map too", f"{key}tensors")
        owners |= own
    return owners


def _maps(data: Any) -> dict[str, _Map]:
    """Return the file's maps, each under the prefix of its keys in error messages."""
    if not (isinstance(data, dict) and "maps" in data):
        return {"": parse(_OneMap, data)}
    stored = parse(_SeveralMaps, data)
    if stored.version < VERSION:
        raise ScenarioError(f"must be {VERSION} in a file with several maps", "version")
    return {f"maps.{index}.": each for index, each in enumerate(stored.maps)}


def _fields(ownership: OwnershipMap) -> str:
    lines = ",\n".join(
        f"  {json.dumps(name)}: {json.dumps(_owners(placement))}"
        for name, placement in ownership.placements.items()
    )
    return f'"ranks": {ownership.ranks}, "tensors": {{\n{lines}\n}}'


def _owners(placement: Placement) -> object:
    if isinstance(placement, Strided):
        raise ScenarioError("round-robin-scalar has a range per element, so it cannot be exported")
    if isinstance(placement, Whole):
        return placement.rank
    if isinstance(placement, Replicated):
        return EVERY_RANK
    return list(zip(*(column.tolist() for column in placement.pieces()[:3]), strict=True))
