"""Strings operations together into a program."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from zsim.errors import ScenarioError
from zsim.hardware.cluster import Cluster, Counts, RankGroup
from zsim.model.tensors import Tensors
from zsim.program.operations import (
    COMMUNICATION,
    COMPUTE,
    Allocate,
    Category,
    Collective,
    Compute,
    Copy,
    Effect,
    Free,
    Operation,
    Passage,
    Size,
    Space,
    Time,
    Timed,
    Wait,
)
from zsim.schema import MOST_BYTES
from zsim.units import format_bytes

T = TypeVar("T", bound=Timed)


class Writer:
    """A vector given to any method may cover one shard group; it is repeated over the others."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.passages: list[Passage] = []
        self.live: dict[Allocate, None] = {}
        self._operations: list[Operation] = []
        self._open: Compute | None = None

    def begin(self, step: int, phase: str, ranks: NDArray[np.bool_] | None = None) -> None:
        self._close()
        self._operations = []
        self.passages.append(Passage(step, phase, self._operations, ranks))

    def repeat(self, passages: Iterable[Passage], step: int) -> None:
        """Run passages again. Together they must leave memory as they found it."""
        self._close()
        self.passages.extend([replace(passage, step=step) for passage in passages])

    def allocate(
        self,
        name: str,
        category: Category,
        size: Size,
        space: Space = "device",
        node_bytes: Counts | None = None,
    ) -> Allocate:
        size, pool = self._bytes(name, size), self._pool(space)
        return self.again(Allocate(name, category, size, pool, node_bytes))

    def again(self, allocation: Allocate) -> Allocate:
        """Allocate what was freed. What outlives a repeated step must stay one object."""
        self._operations.append(allocation)
        self.live[allocation] = None
        return allocation

    def adjust(self, name: str, category: Category, change: int) -> None:
        """Raise or lower a pool whose parts need no identity, such as activations."""
        if change:
            self._operations.append(Allocate(name, category, self._bytes(name, change)))

    def scratch(self, name: str, category: Category, size: Size, space: Space = "device") -> None:
        """Memory that one kernel takes and gives back."""
        if type(size) is not int or size:
            op = Allocate(
                name, category, self._bytes(name, size), self._pool(space), transient=True
            )
            self._operations.append(op)

    def free(self, *allocations: Allocate | None, drops: Tensors = ()) -> None:
        if (freed := self._forget(allocations)) or drops:
            self._emit(Free(freed, drops))

    def layer(
        self, name: str, seconds: float, effect: Effect, tensors: Tensors, gradients: Tensors = ()
    ) -> None:
        """Compute that merges with the last of its name, unless something had to come between."""
        if self._open and self._open.name == name and self._open.effect is effect:
            self._open.seconds += seconds
            self._open.tensors += tensors
            self._open.gradients += gradients
        else:
            self._close()
            self._open = Compute(
                name=name, seconds=seconds, effect=effect, tensors=tensors, gradients=gradients
            )

    def compute(self, name: str, seconds: Time, **fields: Any) -> Compute:
        together = RankGroup(np.size(seconds))
        return self._issue(
            Compute(name=name, seconds=self._per_rank(seconds), together=together, **fields)
        )

    def copy(self, name: str, size: Size, link: Literal["pcie", "storage"], **fields: Any) -> Copy:
        """Move bytes between device and host, or between host and storage."""
        cluster, seconds = self.cluster, size / self.cluster.device.pcie_bandwidth
        if link == "storage":
            seconds = cluster.storage.seconds(np.resize(size, cluster.ranks))
        elif cluster.device.unified_memory:
            seconds = 0.0
        fields |= {"seconds": self._per_rank(seconds), "together": RankGroup(np.size(seconds))}
        return self._issue(Copy(name=name, bytes=self._per_rank(size), link=link, **fields))

    def collective(
        self,
        name: str,
        op: str,
        size: int,
        group: RankGroup,
        stream: str = COMMUNICATION,
        **fields: Any,
    ) -> Collective:
        """Start a collective. One stream stands for one communicator, and runs them in order."""
        return self._issue(
            Collective(name=name, op=op, bytes=int(size), group=group, stream=stream, **fields)
        )

    def wait(self, *operations: Timed | None) -> None:
        if awaited := tuple(op for op in operations if op and op.stream != COMPUTE):
            self._emit(Wait(awaited))

    def _issue(self, operation: T) -> T:
        operation.releases = self._forget(operation.releases)
        self._emit(operation)  # type: ignore[arg-type]  # every Timed is an Operation
        return operation

    def _emit(self, operation: Operation) -> None:
        self._close()
        self._operations.append(operation)

    def _close(self) -> None:
        if self._open:
            self._operations.append(self._open)
            self._open = None

    def _forget(self, allocations: Iterable[Allocate | None]) -> tuple[Allocate, ...]:
        freed = tuple(allocation for allocation in allocations if allocation)
        for allocation in freed:
            del self.live[allocation]
        return freed

    def _pool(self, space: Space) -> Space:
        return "device" if self.cluster.device.unified_memory else space

    def _bytes(self, name: str, size: Size) -> Any:
        if (size if type(size) is int else np.max(size)) > MOST_BYTES:
            raise ScenarioError(
                f"{name} would take more than the limit of {format_bytes(MOST_BYTES)}"
            )
        return self._per_rank(size)

    def _per_rank(self, value: Any) -> Any:
        """A plain number where all ranks agree, since the engine handles those fastest."""
        if not isinstance(value, np.ndarray):
            return value.item() if isinstance(value, np.generic) else value
        if (value == value[0]).all():
            return value[0].item()
        return np.tile(value, self.cluster.ranks // len(value))

    def finish(self) -> tuple[Passage, ...]:
        self._close()
        return tuple(self.passages)
