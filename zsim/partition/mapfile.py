"""A map as a JSON file, by canonical tensor name."""

import json
from pathlib import Path
from typing import Annotated, Any

from zsim.errors import ScenarioError
from zsim.files import naming, read_json
from zsim.partition.explicit import EVERY_RANK, checked
from zsim.partition.ownership import OwnershipMap
from zsim.partition.placement import Dealt, Placement, Replicated, Whole
from zsim.partition.request import Placements, Request
from zsim.schema import Count, Section, parse, readable_up_to

VERSION = 1


class MapFile(Section):
    version: Annotated[Count, readable_up_to(VERSION)]
    ranks: Count
    tensors: dict[str, Any]


def map_text(ownership: OwnershipMap) -> str:
    """A line per tensor. Padding belongs to a framework's buffers and is left out."""
    lines = ",\n".join(
        f"  {json.dumps(name)}: {json.dumps(_owners(placement))}"
        for name, placement in ownership.placements.items()
    )
    head = f'"version": {VERSION}, "ranks": {ownership.ranks}'
    return f'{{{head}, "tensors": {{\n{lines}\n}}}}\n'


def read_map(path: Path, request: Request) -> Placements:
    data = read_json(path)
    with naming(path):
        stored = parse(MapFile, data)
        if stored.ranks != request.ranks:
            message = f"the map is for {stored.ranks} ranks and the shard group has {request.ranks}"
            raise ScenarioError(message, "ranks")
        return checked(stored.tensors, request, "tensors")


def _owners(placement: Placement) -> object:
    if isinstance(placement, Dealt):
        raise ScenarioError("round-robin-scalar has a range per element, so it cannot be exported")
    if isinstance(placement, Whole):
        return placement.rank
    if isinstance(placement, Replicated):
        return EVERY_RANK
    return list(zip(*(column.tolist() for column in placement.pieces()[:3]), strict=True))
