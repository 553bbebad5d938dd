"""A job's maps as a JSON file, by canonical tensor name."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from zsim.io.errors import ScenarioError
from zsim.io.files import naming, read_json
from zsim.io.schema import Count, Section, parse, readable_up_to
from zsim.partition.explicit import EVERY_RANK, checked
from zsim.partition.ownership import OwnershipMap
from zsim.partition.placement import Dealt, Placement, Replicated, Whole
from zsim.partition.request import Placements, Request

VERSION = 2
"""Version 1 is one map, and is still written where a job has only one."""


class _Map(Section):
    ranks: Count
    tensors: dict[str, Any]


class _OneMap(_Map):
    version: Annotated[Count, readable_up_to(VERSION)]


class _SeveralMaps(Section):
    version: Annotated[Count, readable_up_to(VERSION)]
    maps: list[_Map]


def map_text(maps: Sequence[OwnershipMap]) -> str:
    """Return a job's maps as JSON, with a line per tensor and without padding."""
    if len(maps) == 1:
        return f'{{"version": 1, {_fields(maps[0])}}}\n'
    entries = ",\n".join(f"{{{_fields(ownership)}}}" for ownership in maps)
    return f'{{"version": {VERSION}, "maps": [\n{entries}\n]}}\n'


def read_map(path: Path, request: Request) -> Placements:
    """Return the placements of the request's tensors, from whichever map in the file has them."""
    data = read_json(path)
    with naming(path):
        owners: dict[str, Any] = {}
        elsewhere = request.elsewhere()
        for key, stored in _maps(data).items():
            own = {name: at for name, at in stored.tensors.items() if name not in elsewhere}
            if own and stored.ranks != request.ranks:
                raise ScenarioError(
                    f"the map is for {stored.ranks} ranks and the shard group has {request.ranks}",
                    f"{key}ranks",
                )
            if twice := [name for name in own if name in owners]:
                raise ScenarioError(f"{twice[0]!r} is in an earlier map too", f"{key}tensors")
            owners |= own
        return checked(owners, request, "maps" if "maps" in data else "tensors")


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
    if isinstance(placement, Dealt):
        raise ScenarioError("round-robin-scalar has a range per element, so it cannot be exported")
    if isinstance(placement, Whole):
        return placement.rank
    if isinstance(placement, Replicated):
        return EVERY_RANK
    return list(zip(*(column.tolist() for column in placement.pieces()[:3]), strict=True))
