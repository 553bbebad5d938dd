"""Gradient buckets: how they are filled, and when one is ready to send."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from zsim.model.tensors import Tensor, Tensors


def elements(tensor: Tensor) -> int:
    return tensor.elements


def closed_after(
    tensors: Iterable[Tensor],
    cap: float,
    first_cap: float | None = None,
    size: Callable[[Tensor], int] = elements,
    alignment: int = 1,
) -> tuple[Tensors, ...]:
    """A bucket closes once it reaches its cap, so the last tensor can take it far above."""
    buckets: list[list[Tensor]] = [[]]
    filled, limit = 0, first_cap or cap
    for tensor in tensors:
        buckets[-1].append(tensor)
        filled += -filled % alignment + size(tensor)
        if filled >= limit:
            buckets.append([])
            filled, limit = 0, cap
    return tuple(tuple(bucket) for bucket in buckets if bucket)


class Countdown:
    """Follows one backward pass, and tells when each bucket has all its gradients."""

    def __init__(self, buckets: Sequence[Tensors], in_order: bool = True) -> None:
        self.buckets, self.in_order = buckets, in_order
        self.index_of = {t: index for index, bucket in enumerate(buckets) for t in bucket}
        self.missing = [len(bucket) for bucket in buckets]
        self.sent = 0

    def completed_by(self, tensor: Tensor) -> Iterator[Tensors]:
        index = self.index_of[tensor]
        self.missing[index] -= 1
        if not self.in_order and not self.missing[index]:
            yield self.buckets[index]
        while self.in_order and self.sent < len(self.buckets) and not self.missing[self.sent]:
            self.sent += 1
            yield self.buckets[self.sent - 1]
