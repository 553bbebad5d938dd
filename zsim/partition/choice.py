"""The scenario's `partition` key, and the map that it produces."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from zsim.errors import ScenarioError, suggestion
from zsim.model.tensors import Tensors
from zsim.partition.explicit import checked
from zsim.partition.ownership import OwnershipMap
from zsim.partition.request import Placements, Request
from zsim.partition.strategies import STRATEGIES
from zsim.schema import Count, Section, choose, one_of


def _strategy(value: object) -> object:
    return value if callable(value) else choose(value, STRATEGIES, "partition")


class Partition(Section):
    strategy: Annotated[Any, BeforeValidator(_strategy)] = None
    """A strategy's name or, from Python, a function. The default is the framework's own."""
    stride: Count = 1
    """How many ranks `round-robin` moves on after each tensor."""
    weigh: Annotated[str, one_of("weight", "bytes", "update-time")] = "bytes"
    """What `balanced` evens out."""
    groups: dict[str, "Partition"] = Field(default_factory=dict)
    """A different partition for some optimizer groups, by the group's name."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | Partition) else {"strategy": value}

    @property
    def name(self) -> str:
        own = str(getattr(self.strategy, "__name__", self.strategy))
        return ", ".join([own, *(f"{group}: {p.name}" for group, p in self.groups.items())])

    def or_default(self, strategy: str) -> "Partition":
        own = self.strategy or strategy
        groups = {name: p.or_default(own) for name, p in self.groups.items()}
        return self.model_copy(update={"strategy": own, "groups": groups})


def make_map(
    partition: Partition, request: Request, groups: Mapping[str, Tensors], folder: Path
) -> OwnershipMap:
    """`groups` names the optimizer groups; paths in `partition` are relative to `folder`."""
    placements: Placements = {}
    rest = set(request.tensors)
    for name, own in partition.groups.items():
        if name not in groups:
            message = f"no optimizer group has this name; {suggestion(name, groups)}"
            raise ScenarioError(message, f"sharding.partition.groups.{name}")
        placements |= _place(own, request.only(set(groups[name])))
        rest -= set(groups[name])
    placements |= _place(partition, request.only(rest) if partition.groups else request)
    return OwnershipMap(request.ranks, placements)


def _place(partition: Partition, request: Request) -> Placements:
    if partition.stride != 1 and partition.strategy != "round-robin":
        raise ScenarioError("only round-robin takes a stride", "sharding.partition.stride")
    if callable(partition.strategy):
        return checked(partition.strategy(request.sharded, request.ranks), request)
    return STRATEGIES[partition.strategy](replace(request, stride=partition.stride))
