"""Real values for the few tensors that depend on no parameter and no data, such as positions.

With them a model may branch on its own shapes and settings, and still be traced.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._pytree import tree_map_only

from zsim.model.tracing.derivatives import storage_of, tensors_in

_MOST_INTEGERS, _MOST_FLOATS = 2**20, 2**13


class Constants:
    """The caller keeps every fake tensor alive, so that its `id` is its own."""

    def __init__(self) -> None:
        self._by_storage: dict[int, dict[int, Any]] = {}

    def of(self, fake: Any) -> Any:
        """Its real value, or None."""
        return self._by_storage.get(storage_of(fake), {}).get(id(fake))

    def add(self, fake: Any, real: Any) -> None:
        self._by_storage.setdefault(storage_of(fake), {})[id(fake)] = real

    def cover(self, fakes: Sequence[Any]) -> bool:
        return all(self.of(fake) is not None for fake in fakes)

    def compute(self, function: Any, arguments: Any) -> Any:
        positional, named = tree_map_only(torch.Tensor, self.of, arguments)
        with unset_fake_temporarily(), torch.random.fork_rng(devices=[]):
            result = function(*positional, **named)
            # A draw that may skip a layer never does: the step that matters runs them all.
            return result.fill_(1) if function.overloadpacket is torch.ops.aten.rand else result

    def follow(
        self, function: Any, arguments: Any, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        """Do with the real values what has been done with the fake ones."""
        if self.cover(inputs) and all(map(is_small, outputs)):
            reals = tensors_in(self.compute(function, arguments))
            for fake, real in zip(outputs, reals, strict=True):
                self.add(fake, real)
        elif function._schema.is_mutable:
            for fake in outputs:
                self._by_storage.pop(storage_of(fake), None)


def is_small(tensor: Any) -> bool:
    return bool(tensor.numel() <= (_MOST_FLOATS if tensor.is_floating_point() else _MOST_INTEGERS))
