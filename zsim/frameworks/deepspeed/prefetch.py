"""Stage 3's trace of module calls, and the gathers and releases that it leads to."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from zsim.frameworks.deepspeed.keys import Zero
from zsim.job.chunks import Chunk
from zsim.job.passes import ModuleCall
from zsim.model.tensors import Tensor, Tensors, elements_of


class Fetches(NamedTuple):
    """What happens around one module's call, in this order."""

    ahead: list[Tensors]
    """Prefetches made as its enclosing modules are entered."""
    missing: Tensors
    """Its own tensors that no one has asked for yet."""
    prefetch: Tensors
    release: Tensors
    """After the module has run."""


def plan_fetches(chunk: Chunk, zero: Zero, persistent: set[Tensor]) -> dict[ModuleCall, Fetches]:
    trace = list(_trace(chunk))
    coordinator = _Coordinator(
        [call.module.tensors if call else () for call in trace], zero, persistent
    )
    fetches = {}
    ahead: list[Tensors] = []
    for step, call in enumerate(trace):
        missing, prefetch = coordinator.fetch(step), coordinator.prefetch(step)
        if call:
            fetches[call] = Fetches(ahead, missing, prefetch, coordinator.release(step))
            ahead = []
        elif prefetch:
            ahead.append(prefetch)
    return fetches


def _trace(chunk: Chunk) -> Iterator[ModuleCall | None]:
    """Every module entered in one micro-batch; None is one that only holds others."""
    for passes in (chunk.forward, chunk.backward):
        inside: set[str] = set()
        for call in (call for segment_pass in passes for call in segment_pass.calls):
            parts = call.module.name.split(".")
            # A list of numbered modules is never called itself.
            around = {".".join(parts[:n]) for n in range(len(parts)) if not parts[n].isdigit()}
            yield from [None] * len(around - inside)
            yield call
            inside = around


class _Coordinator:
    def __init__(self, steps: list[Tensors], zero: Zero, persistent: set[Tensor]) -> None:
        self.steps, self.zero, self.persistent = steps, zero, persistent
        self.queue = [(step, tensor) for step, tensors in enumerate(steps) for tensor in tensors]
        self.position = 0
        self.passed_for: dict[Tensor, int] = {}
        self.available, self.live = set(persistent), 0
        self.elements_before = list(accumulate(map(elements_of, steps), initial=0))
        self.next_use: dict[tuple[int, Tensor], int | None] = {}
        upcoming: dict[Tensor, int] = {}
        for step, tensor in reversed(self.queue):
            self.next_use[step, tensor], upcoming[tensor] = upcoming.get(tensor), step

    def fetch(self, step: int) -> Tensors:
        missing = tuple(t for t in self.steps[step] if t not in self.available)
        self.available.update(missing)
        self.live += elements_of(missing)
        return missing

    def prefetch(self, step: int) -> Tensors:
        room = min(self.zero.max_live_parameters - self.live, self.zero.prefetch_bucket_size)
        chosen = []
        while self.position < len(self.queue) and (
            room > 0 or self.queue[self.position][0] <= step
        ):
            use, tensor = self.queue[self.position]
            self.position += 1
            self.passed_for[tensor] = use
            if use > step and tensor not in self.available:
                chosen.append(tensor)
                self.available.add(tensor)
                self.live, room = self.live + tensor.elements, room - tensor.elements
        return tuple(chosen)

    def release(self, step: int) -> Tensors:
        released = tuple(t for t in self.steps[step] if not self._stays(step, t))
        self.available.difference_update(released)
        self.live -= elements_of(released)
        return released

    def _stays(self, step: int, tensor: Tensor) -> bool:
        if tensor in self.persistent or self.passed_for[tensor] > step + 1:
            return True
        if (use := self.next_use[step, tensor]) is None:
            return False
        return (
            self.elements_before[use] - self.elements_before[step + 1]
            < self.zero.max_reuse_distance
        )
