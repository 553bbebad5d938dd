"""The `.grad` tensors that autograd makes, and the buckets that they travel in."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter

from zsim.job.passes import ModuleCall
from zsim.model.precision import width_beside
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.model.timing import streaming_seconds
from zsim.program.operations import Allocate, Category
from zsim.training.stage import Stage

UNREDUCED = "whole gradients, kept for accumulation"
"""This names the gradients that FSDP holds unsharded until the last micro-batch."""


class Gradients:
    """Tracks the memory of each parameter's `.grad`, whose elements have `width` bytes.

    With `accumulates_in_buffer`, autograd adds into a buffer that the framework keeps.
    """

    def __init__(self, stage: Stage, width: int, accumulates_in_buffer: bool = False) -> None:
        self.stage, self.width, self.accumulates_in_buffer = stage, width, accumulates_in_buffer
        self.name = "gradients"
        self.held: dict[Tensor, Allocate] = {}
        self._tied_pending: dict[Tensor, Allocate] = {}
        workload = stage.job.workload
        self._tied_copies = 1 if workload.loss == "tiled" or workload.precision.autocast else 2
        """A tied weight's second gradient is added to the head's in place, unless that is a view.

        A linear layer's own gradient is one, and a cast's or the tiled loss's is not.
        """

    def accumulate(self, call: ModuleCall) -> None:
        """Allocate the gradients that a module's backward makes, or add them to those held."""
        out, width = self.stage.out, self.width
        if self.accumulates_in_buffer:
            width = self.stage.precision.parameter_bytes
        for tensor in call.tied_pending + call.complete:
            own = width if self.stage.precision.master else width_beside(tensor, width)
            size, earlier = tensor.elements * own, self._tied_pending.pop(tensor, None)
            if earlier:
                both = self._tied_copies * size
                out.scratch("gradients of a tied weight", Category.GRADIENT, both, largest=size)
            if tensor in call.tied_pending:
                self._tied_pending[tensor] = earlier or out.allocate(
                    self.name, Category.GRADIENT, size
                )
            elif not self.accumulates_in_buffer and tensor not in self.held:
                self.held[tensor] = earlier or out.allocate(self.name, Category.GRADIENT, size)
            elif earlier:
                out.free(earlier)
            else:
                out.scratch("gradient being added", Category.GRADIENT, size)

    def adding_seconds(self, tensors: Tensors) -> float:
        """Return the time to add new gradients to those held: two reads and a write."""
        if not (held := [t for t in tensors if self.accumulates_in_buffer or t in self.held]):
            return 0.0
        width = self.stage.precision.parameter_bytes + 2 * self.width
        return streaming_seconds(elements_of(held) * width, self.stage.job.cluster.device)

    def take(self, tensors: Iterable[Tensor]) -> tuple[Allocate, ...]:
        """Hand over the allocations of some gradients, for the caller to free."""
        return tuple(self.held.pop(t) for t in list(tensors) if t in self.held)

    def free(self, tensors: Iterable[Tensor] | None = None) -> None:
        """Set the `.grad` of these tensors, or of all, to None."""
        self.stage.out.free(*self.take(self.held if tensors is None else tensors))


def fill_buckets(
    tensors: Iterable[Tensor],
    cap: float,
    first_cap: float | None = None,
    size: Callable[[Tensor], int] = attrgetter("elements"),
    alignment: int = 1,
) -> tuple[Tensors, ...]:
    """Put tensors into buckets in order. The tensor that reaches the cap closes its bucket."""
    buckets: list[list[Tensor]] = [[]]
    filled, limit = 0, first_cap or cap
    for tensor in tensors:
        buckets[-1].append(tensor)
        filled += -filled % alignment + size(tensor)
        if filled >= limit:
            buckets.append([])
            filled, limit = 0, cap
    return tuple(tuple(bucket) for bucket in buckets if bucket)


class BucketTracker:
    """Follows one backward pass, and tells when each bucket has all its gradients."""

    def __init__(self, buckets: Sequence[Tensors], in_order: bool = True) -> None:
        self.buckets, self.in_order = buckets, in_order
        self.index_of = {t: index for index, bucket in enumerate(buckets) for t in bucket}
        self.missing = [len(bucket) for bucket in buckets]
        self.sent = 0

    def mark_ready(self, tensor: Tensor) -> Iterator[Tensors]:
        """Yield the buckets that can leave now. With `in_order`, none leaves before an earlier."""
        index = self.index_of[tensor]
        self.missing[index] -= 1
        if not self.in_order and not self.missing[index]:
            yield self.buckets[index]
        while self.in_order and self.sent < len(self.buckets) and not self.missing[self.sent]:
            self.sent += 1
            yield self.buckets[self.sent - 1]
