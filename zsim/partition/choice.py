"""The scenario's `partition` key, and the map that it produces."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from zsim.io.errors import ScenarioError, suggestion
from zsim.io.schema import Count, Section, choose, one_of, parse
from zsim.model.tensors import Tensors
from zsim.partition import strategies
from zsim.partition.explicit import WrittenMaps, read_map
from zsim.partition.functions import KEY, UserStrategy, from_function, names_code
from zsim.partition.ownership import OwnershipMap
from zsim.partition.strategies import PartitionRequest, Placements, Strategy

STRATEGIES: dict[str, Strategy] = {
    "greedy": strategies.greedy,
    "round-robin": strategies.round_robin,
    "round-robin-scalar": strategies.round_robin_scalar,
    "sorted-round-robin": strategies.sorted_round_robin,
    "snake": strategies.snake,
    "slice": strategies.flat_slice,
    "tensor-slice": strategies.tensor_slice,
    "rows": strategies.rows,
    "bucket-slice": strategies.bucket_slice,
    "balanced": strategies.balanced,
    "hybrid": strategies.hybrid,
    "replicated": strategies.replicated,
}
_STRATEGY_KEY = re.compile(r"sharding\.partition(\.groups\..+|\.strategy)?")


def _strategy(value: object) -> object:
    if isinstance(value := from_function(value), UserStrategy | WrittenMaps):
        return value
    if isinstance(value, Mapping):
        return parse(WrittenMaps, value)
    if names_code(value):
        raise ScenarioError(
            f"a scenario never runs code, so {value} was not imported; if you trust it, name it "
            "with --set or --vary, or in Python give the function itself"
        )
    return str(value) if _is_map_file(value) else choose(value, STRATEGIES, "partition")


def _is_map_file(value: object) -> bool:
    return isinstance(value, str | Path) and str(value).lower().endswith(".json")


def strategy_name(strategy: Any) -> str:
    """Return what tables call a strategy. A user's own never passes for one of zsim's."""
    if isinstance(strategy := from_function(strategy), UserStrategy | WrittenMaps):
        is_taken = strategy.name.lower().replace("_", "-") in STRATEGIES
        return f"{strategy.name}()" if is_taken else strategy.name
    return str(strategy)


def with_strategies(key: str, value: Any, convert: Callable[[Any], Any]) -> Any:
    """Return the value of a dotted key, with `convert` applied to each strategy in it."""
    is_long_form = key.endswith(".strategy")
    if isinstance(value, Mapping) and not is_long_form:
        if key != "sharding" and not key.startswith(KEY):
            return value
        return {k: with_strategies(f"{key}.{k}", item, convert) for k, item in value.items()}
    if not _STRATEGY_KEY.fullmatch(key):
        return value
    new = convert(value)
    return {"strategy": new} if isinstance(new, Mapping) and not is_long_form else new


class Partition(Section):
    """This section chooses the strategy that gives each element an owner."""

    strategy: Annotated[Any, BeforeValidator(_strategy)] = None
    """A name, a map's path, a written map or your own function; the default is the framework's."""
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
        """Return the strategy's name, followed by those of the groups that have their own."""
        own = strategy_name(self.strategy)
        return ", ".join([own, *(f"{group}: {p.name}" for group, p in self.groups.items())])

    def or_default(self, strategy: str) -> "Partition":
        """Return a copy with `strategy` if none is stated. Groups inherit the choice."""
        own = self.strategy or strategy
        groups = {name: p.or_default(own) for name, p in self.groups.items()}
        return self.model_copy(update={"strategy": own, "groups": groups})


def make_map(
    partition: Partition, request: PartitionRequest, groups: Mapping[str, Tensors], folder: Path
) -> OwnershipMap:
    """Return the map. `groups` has the optimizer groups by name; paths start from `folder`."""
    placements: Placements = {}
    rest = set(request.tensors)
    for name, own in partition.groups.items():
        if name not in groups:
            message = f"no optimizer group has this name; {suggestion(name, groups)}"
            raise ScenarioError(message, f"{KEY}.groups.{name}")
        placements |= _place(own, request.only(set(groups[name])), folder)
        rest -= set(groups[name])
    placements |= _place(partition, request.only(rest) if partition.groups else request, folder)
    return OwnershipMap(request.ranks, placements)


def _place(partition: Partition, request: PartitionRequest, folder: Path) -> Placements:
    if partition.stride != 1 and partition.strategy != "round-robin":
        raise ScenarioError("only round-robin takes a stride", f"{KEY}.stride")
    if partition.weigh == "update-time":
        if partition.strategy != "balanced":
            raise ScenarioError("only balanced can weigh update time", f"{KEY}.weigh")
        request = replace(request, weight=request.update_weight)
    if isinstance(partition.strategy, UserStrategy):
        return dict(partition.strategy.map_for(request).placements)
    if isinstance(partition.strategy, WrittenMaps):
        return partition.strategy.placements(request, f"{KEY}.strategy")
    if _is_map_file(partition.strategy):
        return read_map(folder / partition.strategy, request)
    return STRATEGIES[partition.strategy](replace(request, stride=partition.stride))
