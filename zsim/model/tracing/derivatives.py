"""Asks autograd what an operator saves for each input's gradient, and what backward then runs."""

import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any
from weakref import finalize

import torch
from torch._subclasses.fake_tensor import DynamicOutputShapeException
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from zsim.model.operators.traced import Derivative

_NO_DERIVATIVE = re.compile("is not differentiable|derivative for .* is not implemented")


def tensors_in(tree: Any) -> list[Any]:
    """Return the tensors in a nest of tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def storage_of(tensor: Any) -> int:
    """Return a number that is equal for tensors that share memory."""
    return int(tensor.untyped_storage()._cdata)


def is_differentiable(tensor: Any) -> bool:
    """Return whether a tensor of this dtype can have a gradient."""
    return bool(tensor.is_floating_point() or tensor.is_complex())


def derivatives_of(function: Any, arguments: Any) -> dict[str, Any]:
    """Return the fields of a `Generic` that describe the backward of this call."""
    found: list[Derivative] = []
    differentiable: set[int] = set()
    for place, tensor in enumerate(tensors_in(arguments)):
        try:
            tried = is_differentiable(tensor) and _try(function, arguments, place)
        except DynamicOutputShapeException:  # Backward picks by a mask, which forward saved.
            masks = (n for n, each in enumerate(tensors_in(arguments)) if each.dtype == torch.bool)
            tried = Derivative((place,), tuple(masks)), [0]
        except RuntimeError as error:
            if not _NO_DERIVATIVE.search(str(error)):
                raise
            continue
        if tried:
            derivative, outputs = tried
            differentiable.update(outputs)
            # One kernel makes all the gradients of a norm.
            if found and len(derivative.saves) > 2 and derivative.saves == found[-1].saves:
                found[-1] = replace(found[-1], of=(*found[-1].of, place))
            else:
                found.append(derivative)
    others = sorted(differentiable - {0})
    return {"derivatives": [asdict(each) for each in found], "also_differentiable": others}


def _try(function: Any, arguments: Any, place: int) -> tuple[Derivative, list[int]] | None:
    """Run both passes with one input that needs a gradient. None if it gets none."""
    inputs = [torch.empty_like(tensor) for tensor in tensors_in(arguments)]
    inputs[place] = inputs[place].requires_grad_().clone()  # A leaf may not be written over.
    edge, fresh, saved = torch.autograd.graph.get_gradient_edge(inputs[place]), iter(inputs), []
    positional, named = tree_map_only(torch.Tensor, lambda _: next(fresh), arguments)

    def keep(tensor: Any) -> Any:
        saved.append(storage_of(tensor))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        outputs = tensors_in(function(*positional, **named))
    if not (ends := {n: output for n, output in enumerate(outputs) if output.requires_grad}):
        return None
    incoming = [torch.empty_like(output) for output in ends.values()]
    with _Backward(incoming) as backward:
        (gradient,) = torch.autograd.grad(list(ends.values()), [edge], incoming, allow_unused=True)
    if gradient is None:
        return None
    # What was written over in place is saved as the output, or else as a copy of the input.
    places = {storage_of(tensor): n for n, tensor in enumerate((*inputs, *outputs))}
    saves = tuple(sorted({places.get(storage, 0) for storage in saved}))
    largest = max(inputs[place].nbytes, outputs[0].nbytes, 1)
    temporaries = round(max(backward.peak - gradient.nbytes, 0) / largest)
    return Derivative((place,), saves, backward.kernels, temporaries), list(ends)


class _Backward(TorchDispatchMode):  # type: ignore[misc]
    """Counts the calls that take new memory, and the most bytes that they hold at once."""

    def __init__(self, given: Sequence[Any]) -> None:
        super().__init__()
        self.kernels = self.peak = 0
        self.live = dict.fromkeys(map(storage_of, given), 0)

    def __torch_dispatch__(
        self, function: Any, types: Any, positional: Any = (), named: Any = None
    ) -> Any:
        result = function(*positional, **(named or {}))
        known = self.live.keys() | map(storage_of, tensors_in((positional, named)))
        if new := [tensor for tensor in tensors_in(result) if storage_of(tensor) not in known]:
            self.kernels += 1
        for tensor in new:
            self.live[storage_of(tensor)] = tensor.untyped_storage().nbytes()
            finalize(tensor.untyped_storage(), self.live.pop, storage_of(tensor), None)
        self.peak = max(self.peak, sum(self.live.values()))
        return result
