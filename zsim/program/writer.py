"""The writer with which a framework records what its ranks do."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from zsim.hardware.cluster import Cluster
from zsim.io.errors import ScenarioError
from zsim.io.schema import MOST_BYTES
from zsim.io.units import format_bytes
from zsim.mesh import Counts, RankGroup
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
    Label,
    Message,
    Operation,
    Pass,
    Size,
    Space,
    Time,
    Timed,
    Wait,
)

T = TypeVar("T", bound=Timed)


class Writer:
    """A writer records the passes of one pipeline stage. Nothing runs until the engine gets them.

    Each method appends to the pass that `begin` opened. `fields` are further fields of the
    operation, such as `after`, `releases` or `effect`. Sizes are bytes. A vector of sizes or
    seconds covers all ranks, or one `shard_group` and is then repeated over the other groups.
    """

    def __init__(
        self, cluster: Cluster, pipeline_rank: int = 0, shard_group: RankGroup | None = None
    ) -> None:
        self.cluster, self.pipeline_rank, self.shard_group = cluster, pipeline_rank, shard_group
        self.passes: list[Pass] = []
        self.live: dict[Allocate, None] = {}
        self._operations: list[Operation] = []
        self._open_compute: Compute | None = None
        self._pairs: dict[int, RankGroup] = {}

    def begin(
        self,
        step: int,
        phase: str,
        ranks: NDArray[np.bool_] | None = None,
        label: Label | None = None,
    ) -> Pass:
        """Open and return a pass, into which the operations that follow are written."""
        self._close_compute()
        self._operations = []
        self.passes.append(Pass(step, phase, self._operations, ranks, self.pipeline_rank, label))
        return self.passes[-1]

    def rerun(self, earlier: Pass, step: int, label: Label | None = None) -> None:
        """Append a pass that repeats `earlier`. Call `begin` before writing anything more."""
        self._close_compute()
        self.passes.append(
            Pass(step, earlier.phase, earlier.operations, earlier.ranks, self.pipeline_rank, label)
        )

    def repeat(self, passes: Iterable[Pass], step: int) -> None:
        """Append these passes again in another step. They must leave memory as they found it."""
        self._close_compute()
        self.passes += [
            Pass(step, p.phase, p.operations, p.ranks, p.pipeline_rank, p.label) for p in passes
        ]

    @contextmanager
    def over(self, group: RankGroup) -> Iterator[None]:
        """Within the block, read vectors as covering `group`, such as the experts' shard group."""
        usual, self.shard_group = self.shard_group, group
        try:
            yield
        finally:
            self.shard_group = usual

    def allocate(
        self,
        name: str,
        category: Category,
        size: Size,
        space: Space = "device",
        node_bytes: Counts | None = None,
        largest: int | None = None,
    ) -> Allocate:
        """Take memory, and return the handle to pass to `free` or to an operation's `releases`."""
        size, pool = self._bytes(name, size), self._pool(space)
        return self.allocate_again(
            Allocate(name, category, size, pool, node_bytes, largest=largest)
        )

    def allocate_again(self, allocation: Allocate) -> Allocate:
        """Take a freed allocation's memory again. It keeps its handle, so that steps can repeat."""
        self._operations.append(allocation)
        self.live[allocation] = None
        return allocation

    def adjust(self, name: str, category: Category, change: int, largest: int = 0) -> None:
        """Add bytes to a pool that needs no handles, such as activations, or take them away.

        `largest` is the largest single tensor that comes or goes meanwhile.
        """
        if change:
            size = self._bytes(name, change)
            self._operations.append(Allocate(name, category, size, largest=largest))

    def mirror(self, allocations: Iterable[Allocate], sign: int, space: Space) -> None:
        """Add live allocations' bytes to a space, or take them from it. Their handles stay live."""
        self._operations += (
            Allocate(each.name, each.category, sign * each.bytes, space, largest=0)
            for each in allocations
        )

    def scratch(
        self,
        name: str,
        category: Category,
        size: Size,
        space: Space = "device",
        largest: int | None = None,
    ) -> None:
        """Take memory and give it back at once, as a kernel's workspace does."""
        if type(size) is not int or size:
            size, pool = self._bytes(name, size), self._pool(space)
            scratch = Allocate(name, category, size, pool, transient=True, largest=largest)
            self._operations.append(scratch)

    def free(self, *allocations: Allocate | None, drops: Tensors = ()) -> None:
        """Free these allocations, skipping None. `drops` names the parameters that reshard."""
        if (freed := self._forget(allocations)) or drops:
            self._emit(Free(freed, drops))

    def add_compute(
        self, name: str, seconds: float, effect: Effect, tensors: Tensors, gradients: Tensors = ()
    ) -> None:
        """Run kernels. Calls of one name and effect merge, unless another operation is between."""
        if (last := self._open_compute) and last.name == name and last.effect is effect:
            last.seconds += seconds
            last.tensors += tensors
            last.gradients += gradients
        else:
            self._close_compute()
            self._open_compute = Compute(
                name=name, seconds=seconds, effect=effect, tensors=tensors, gradients=gradients
            )

    def compute(self, name: str, seconds: Time, **fields: Any) -> Compute:
        """Run kernels for `seconds`, by default on the compute stream, and return the operation."""
        if isinstance(seconds, np.ndarray):
            fields.setdefault("together", self._group_of(seconds))
        return self._issue(Compute(name=name, seconds=self._per_rank(seconds), **fields))

    def copy(self, name: str, size: Size, link: Literal["pcie", "storage"], **fields: Any) -> Copy:
        """Move bytes between device and host or host and storage, and return the operation.

        It blocks compute unless given a `stream`. Storage is shared as if every pipeline stage
        moved as much, unless `seconds` are given. A copy named `read` gets its read bandwidth.
        """
        cluster, seconds = self.cluster, size / self.cluster.device.pcie_bandwidth
        if link == "storage":
            sizes = np.resize(self._per_rank(size), cluster.ranks)
            seconds = cluster.storage.seconds(sizes, reading=name == "read")
        elif cluster.device.unified_memory:
            seconds = 0.0
        if isinstance(seconds := fields.get("seconds", seconds), np.ndarray):
            fields.setdefault("together", self._group_of(seconds))
        fields["seconds"] = self._per_rank(seconds)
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
        """Start and return a collective on a full buffer of `size`, as with `async_op=True`.

        A stream stands for a communicator, and runs its collectives in order.
        """
        return self._issue(
            Collective(name=name, op=op, bytes=int(size), group=group, stream=stream, **fields)
        )

    def send(self, tag: str, size: int, peer: int, stream: str = "", **fields: Any) -> Message:
        """Start and return a send to pipeline rank `peer`. It blocks only on the compute stream."""
        return self._message("send", tag, size, peer, stream or f"send to stage {peer}", fields)

    def recv(self, tag: str, size: int, peer: int, stream: str = "", **fields: Any) -> Message:
        """Start and return the receive that pairs with `peer`'s `send` of the same tag."""
        return self._message("recv", tag, size, peer, stream or f"recv from stage {peer}", fields)

    def reissue(self, operation: T) -> T:
        """Issue an earlier operation again, and return it. A `wait` is for its latest issue."""
        return self._issue(operation)

    def wait(self, *operations: Timed | None) -> None:
        """Make the compute stream wait until these operations have ended, skipping None."""
        if awaited := tuple(op for op in operations if op and op.stream != COMPUTE):
            self._emit(Wait(awaited))

    def finish(self) -> tuple[Pass, ...]:
        """Return the passes that were written. Those of all stages together are the program."""
        self._close_compute()
        return tuple(self.passes)

    def _message(
        self, op: str, tag: str, size: int, peer: int, stream: str, fields: dict[str, Any]
    ) -> Message:
        if peer not in self._pairs:
            self._pairs[peer] = self.cluster.mesh.group("pipeline").only(self.pipeline_rank, peer)
        fields |= {"group": self._pairs[peer], "stream": stream, "peer": peer}
        return self._issue(Message(name=tag, op=op, bytes=int(size), **fields))

    def _issue(self, operation: T) -> T:
        operation.releases = self._forget(operation.releases)
        self._emit(operation)  # type: ignore[arg-type]  # every Timed is an Operation
        return operation

    def _emit(self, operation: Operation) -> None:
        self._close_compute()
        self._operations.append(operation)

    def _close_compute(self) -> None:
        if self._open_compute:
            self._operations.append(self._open_compute)
            self._open_compute = None

    def _forget(self, allocations: Iterable[Allocate | None]) -> tuple[Allocate, ...]:
        freed = tuple(filter(None, allocations))
        for allocation in freed:
            del self.live[allocation]
        return freed

    def _pool(self, space: Space) -> Space:
        return "device" if self.cluster.device.unified_memory else space

    def _bytes(self, name: str, size: Size) -> Any:
        if type(size) is int and size <= MOST_BYTES:
            return size
        if type(size) is int or np.max(size) > MOST_BYTES:
            limit = format_bytes(MOST_BYTES)
            raise ScenarioError(f"{name} would take more than the limit of {limit}")
        return self._per_rank(size)

    def _per_rank(self, value: Any) -> Any:
        """Return a vector over all ranks, or one number, which is faster, if they all agree."""
        if not isinstance(value, np.ndarray):
            return value.item() if isinstance(value, np.generic) else value
        if (value == value[0]).all():
            return value[0].item()
        return value[_positions(self._group_of(value), self.cluster.ranks)]

    def _group_of(self, vector: NDArray[Any]) -> RankGroup:
        if self.shard_group and self.shard_group.size == len(vector):
            return self.shard_group
        return RankGroup(len(vector))


@lru_cache(maxsize=16)
def _positions(group: RankGroup, ranks: int) -> Counts:
    return group.position_of(np.arange(ranks))
