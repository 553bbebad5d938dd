"""What a framework hands to a strategy."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from zsim.model.tensors import Tensor, Tensors
from zsim.partition.placement import Placement


@dataclass(frozen=True, kw_only=True)
class Request:
    """A framework hands this to a strategy: the tensors to place, and how it groups them."""
    ranks: int
    tensors: Tensors
    """They are in module order, frozen ones included."""
    groups: tuple[Tensors, ...]
    """These are the same tensors by optimizer group."""
    flats: tuple[Tensors, ...]
    """These are the buffers that `slice` cuts. They hold exactly the tensors that need an owner."""
    buckets: tuple[Tensors, ...]
    """These are the same tensors as in `flats`, by gradient bucket."""
    elsewhere: Callable[[], Collection[str]] = frozenset
    """This returns the names of the job's other tensors, which other stages or groups hold."""
    tensor_alignment: int = 1
    """In a flat buffer, each tensor starts on a multiple of this."""
    flat_multiple: int = 1
    """A flat buffer is padded to a multiple of this and of the rank count."""
    stride: int = 1
    weight: Callable[[Tensor], int] = lambda tensor: tensor.elements
    """This returns a trainable tensor's load on its owner: bytes of state, or `update_weight`."""
    update_weight: Callable[[Tensor], int] = lambda tensor: tensor.elements
    """This returns the nanoseconds that it takes to update a whole tensor."""

    @property
    def sharded(self) -> Tensors:
        """Return the tensors that need an owner, in module order."""
        needed = {t for flat in self.flats for t in flat}
        return tuple(t for t in self.tensors if t in needed)

    def only(self, kept: Collection[Tensor]) -> "Request":
        """Return the same request for the tensors in `kept` alone."""
        def within(lists: tuple[Tensors, ...]) -> tuple[Tensors, ...]:
            return tuple(filter(None, (tuple(t for t in ts if t in kept) for ts in lists)))

        return replace(
            self,
            tensors=tuple(t for t in self.tensors if t in kept),
            groups=within(self.groups),
            flats=within(self.flats),
            buckets=within(self.buckets),
        )


Placements = dict[str, Placement]
Strategy = Callable[[Request], Placements]
