"""The calls of one forward so far, and what is known of each fake tensor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count, islice
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._pytree import tree_map_only

from zsim.model.operators.traced import AS_PARAMETERS
from zsim.model.tracing.derivatives import is_differentiable, storage_of, tensors_in
from zsim.model.tracing.format import TracedCall

TRACED_DTYPE = torch.bfloat16
"""Parameters are traced in 16 bits, so that the model's own casts to fp32 show."""
_DTYPES = {
    TRACED_DTYPE: AS_PARAMETERS,
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.bool: "bool",
}
_BY_WIDTH = {1: "int8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}
_MOST_INTEGERS, _MOST_FLOATS = 2**20, 2**13
_MOST_DEFERRED = 2**26


def dtype_name(tensor: Any) -> str:
    """Return zsim's name for a tensor's dtype. An unusual one goes by its width."""
    return _DTYPES.get(tensor.dtype) or _BY_WIDTH[tensor.element_size()]


def output(tensor: Any, like: Sequence[int] = (), shares: int | None = None) -> dict[str, Any]:
    """Return the fields of the `Output` that describes this tensor."""
    fields: dict[str, Any] = {"shape": list(tensor.shape)}
    if shares is not None:
        return fields | {"like": [shares], "shares": shares}
    return fields | ({"like": list(like)} if like else {"dtype": dtype_name(tensor)})


def view(name: str, results: list[Any], passes_to: Sequence[int] = ()) -> dict[str, Any]:
    """Return a `Generic` that runs no kernel, and passes its gradient on to some inputs."""
    derivatives = [{"of": [place], "kernels": 0} for place in passes_to]
    fields = {"name": name, "kind": "view", "results": results, "derivatives": derivatives}
    return {"operator": "generic", **fields}


class CallLog:
    """The log collects traced calls, and numbers the value that each fake tensor stands for."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self.calls: list[TracedCall] = []
        self.modules = [""]
        """These modules are running, outermost first."""
        self._parameters, self._numbers = parameters, count()
        self._values: dict[int, tuple[int, int | None]] = {}
        """This maps a tensor's `id` to its value, and the last write to its memory in that."""
        self._writes: dict[int, int] = {}
        self._detached: set[int] = set()
        self._names: dict[int, list[str]] = {}
        self._alive: list[Any] = []
        for name, tensor in parameters.items():
            self._names.setdefault(id(tensor), []).append(name)

    def parameter(self, tensor: Any) -> tuple[str, str] | None:
        """Return a parameter's module and name, or None. A tied one prefers the running module."""
        places = [name.rpartition(".")[::2] for name in self._names.get(id(tensor), ())]
        own = (place for place in places if place[0] == self.modules[-1])
        return next(own, places[0] if places else None)

    def dimensions(self, parameter: Any) -> int:
        """Return how many dimensions the parameter has, whichever view of it this is."""
        return int(self._parameters[self._names[id(parameter)][0]].ndim)

    def same(self, rearranged: Any, source: Any) -> None:
        """Let a view of all of `source` stand for the same value."""
        self._alive.append(rearranged)
        if torch.is_grad_enabled() and id(source) in self._names:
            self._names[id(rearranged)] = self._names[id(source)]
        else:
            self._bind(rearranged, self.read(source))

    def add(self, kind: dict[str, Any], inputs: list[Any], outputs: list[Any]) -> TracedCall:
        """Log a call on tensors. One that reads a parameter belongs to that parameter's module."""
        owners = (place[0] for tensor in inputs if (place := self.parameter(tensor)))
        values = [self.read(tensor) for tensor in inputs]
        return self.add_values(kind, next(owners, self.modules[-1]), values, outputs)

    def add_values(
        self, kind: dict[str, Any], module: str, inputs: Sequence[int], outputs: Sequence[Any]
    ) -> TracedCall:
        """Log a call in `module` whose inputs are given as numbered values."""
        call = self._append(kind, module, inputs, len(outputs))
        for tensor, value in zip(outputs, call.outputs, strict=True):
            self._bind(tensor, value)
        return call

    def written(self, tensor: Any) -> None:
        """Note a write in place, which every other view of the tensor's memory now sees."""
        self._writes[storage_of(tensor)] = value = self._values[id(tensor)][0]
        self._bind(tensor, value)

    def read(self, tensor: Any) -> int:
        """Return a tensor's value, which under `no_grad` is detached."""
        value = self._current(tensor)
        if torch.is_grad_enabled() or value in self._detached or not is_differentiable(tensor):
            return value
        kind = view("detach", [output(tensor, shares=0)])
        return self._append(kind, self.modules[-1], [value]).outputs[0]

    def _current(self, tensor: Any) -> int:
        if place := self.parameter(tensor):
            return self._append({"operator": "parameter", "name": place[1]}, place[0]).outputs[0]
        if id(tensor) not in self._values:
            buffer = {"operator": "buffer", "result": output(tensor)}
            self.add_values(buffer, self.modules[-1], (), [tensor])
        value, seen = self._values[id(tensor)]
        if (write := self._writes.get(storage_of(tensor))) not in (None, seen):
            kind = view("written in place", [output(tensor, shares=0)], (0, 1))
            call = self.add_values(kind, self.modules[-1], [value, write or 0], [tensor])
            self._detached.difference_update(call.outputs)
            return call.outputs[0]
        return value

    def _append(
        self, kind: dict[str, Any], module: str, inputs: Sequence[int] = (), outputs: int = 1
    ) -> TracedCall:
        call = TracedCall(kind, module, tuple(inputs), tuple(islice(self._numbers, outputs)))
        self.calls.append(call)
        if not torch.is_grad_enabled() and kind["operator"] != "parameter":
            self._detached.update(call.outputs)
        return call

    def _bind(self, tensor: Any, value: int) -> None:
        self._alive.append(tensor)
        self._values[id(tensor)] = value, self._writes.get(storage_of(tensor))


class Constants:
    """This holds real values for tensors that depend on no parameter or data, such as positions.

    With them a model may branch on its own shapes and settings, and still be traced. The caller
    keeps every fake tensor alive, so that its `id` is its own.
    """

    def __init__(self) -> None:
        self._by_storage: dict[int, dict[int, Any]] = {}
        """Each is a real tensor, or a deferred call that would make a large one."""

    def of(self, fake: Any) -> Any:
        """Return the real value of a fake tensor that has one."""
        return _computed(self._known(fake))

    def add(self, fake: Any, real: Any) -> None:
        """Remember a fake tensor's real value."""
        self._by_storage.setdefault(storage_of(fake), {})[id(fake)] = real

    def cover(self, fakes: Sequence[Any]) -> bool:
        """Return whether all these tensors have real values."""
        return all(self._known(fake) is not None for fake in fakes)

    def compute(self, function: Any, arguments: Any) -> Any:
        """Call `function` on the real values of its arguments."""
        return _call(function, tree_map_only(torch.Tensor, self.of, arguments))

    def follow(self, function: Any, arguments: Any, inputs: list[Any], outputs: list[Any]) -> None:
        """Do with the real values what has been done with the fake ones."""
        is_covered = self.cover(inputs)
        is_cheap = all(map(is_small, outputs)) and all(
            torch.is_tensor(self._known(t)) for t in inputs
        )
        writes_small = function._schema.is_mutable and all(map(is_small, outputs))
        if is_covered and (is_cheap or writes_small):
            reals = tensors_in(self.compute(function, arguments))
            for fake, real in zip(outputs, reals, strict=True):
                self.add(fake, real)
        elif function._schema.is_mutable:
            for fake in outputs:
                self._by_storage.pop(storage_of(fake), None)
        elif is_covered and all(fake.numel() <= _MOST_DEFERRED for fake in outputs):
            known = tree_map_only(torch.Tensor, self._known, arguments)
            run = cache(lambda: _call(function, tree_map_only(_Deferred, _computed, known)))
            for number, fake in enumerate(outputs):
                self.add(fake, _Deferred(run, number))

    def _known(self, fake: Any) -> Any:
        return self._by_storage.get(storage_of(fake), {}).get(id(fake))


@dataclass(frozen=True)
class _Deferred:
    """This is one output of a call that is made only if the model looks at its values."""

    run: Callable[[], Any]
    number: int


def _computed(known: Any) -> Any:
    return tensors_in(known.run())[known.number] if isinstance(known, _Deferred) else known


def _call(function: Any, arguments: Any) -> Any:
    with unset_fake_temporarily(), torch.random.fork_rng(devices=[]):
        result = function(*arguments[0], **arguments[1])
        # A draw that may skip a layer never does: the step that matters runs them all.
        return result.fill_(1) if function.overloadpacket is torch.ops.aten.rand else result


def is_small(tensor: Any) -> bool:
    """Return whether a tensor is small enough for its real value to be computed."""
    return bool(tensor.numel() <= (_MOST_FLOATS if tensor.is_floating_point() else _MOST_INTEGERS))
