"""Watches every PyTorch operator of one forward, and writes each into the log."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses import fake_tensor
from torch.autograd.function import Function, FunctionCtx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointFunction

from zsim.io.errors import Untraceable
from zsim.model.tracing.aten import RECORDERS, REWRITES
from zsim.model.tracing.derivatives import is_differentiable, storage_of, tensors_in
from zsim.model.tracing.log import (
    TRACED_DTYPE,
    CallLog,
    Constants,
    dtype_name,
    is_small,
    output,
    view,
)

aten = torch.ops.aten
MOST_CALLS = 200_000
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_VIEW_TRACKING = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
_NEEDS_VALUES = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
_MULTIPLIES = re.compile(
    r"mm$|mv$|matmul|linear$|conv(olution|_)|attention|rnn|lstm|gru|fft|dist|ctc|_det|"
    r"linalg_(?!vector_norm|cross)|cholesky|solve|transformer"
)
"""The time of these PyTorch operators is not that of their memory traffic."""
_INTERPOLATES = re.compile("upsample|grid_sampler")
_ALLOCATES = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
"""Like views, these launch no kernel."""
_PROMOTES = ("cat", "stack", "where")
"""As with pointwise operators, the result of these has the widest of their inputs' dtypes."""
_AUTOCAST_WIDENS = frozenset(
    "acos asin binary_cross_entropy_with_logits cosh cumprod cumsum erfinv exp expm1 huber_loss "  # noqa: SIM905
    "linalg_vector_norm log log10 log1p log2 _log_softmax logsumexp mse_loss native_group_norm "
    "native_layer_norm nll_loss_forward nll_loss2d_forward pow prod reciprocal rsqrt sinh "
    "smooth_l1_loss _softmax softplus sum tan".split()
)
"""This list follows "CUDA Ops that can autocast to float32" in PyTorch's manual."""


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """The recorder logs each call below autograd, where it sees `linear` and attention whole."""

    def __init__(self, log: CallLog, constants: Constants) -> None:
        super().__init__()
        self.log, self.constants = log, constants
        self.underived: list[tuple[dict[str, Any], Any, Any]] = []
        """Each `Generic` here still lacks its derivatives, which its call will give."""
        self._fakes: dict[int, tuple[Any, Any]] = {}
        self._widened_from: dict[int, int] = {}
        """This maps an fp32 value to the 16-bit one that its computation began with."""
        self._in_function = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Log every PyTorch call that is made inside this context."""
        apply = vars(Function)["apply"].__func__
        watched = classmethod(lambda *given, **named: self._function(apply, *given, **named))
        with (
            patch.object(Function, "apply", watched),
            patch.object(torch, "tensor", partial(_literal, torch.tensor)),
            torch._C._AutoDispatchBelowAutograd(),
            torch._C._ExcludeDispatchKeyGuard(_VIEW_TRACKING),
            self,
        ):
            yield

    def __torch_dispatch__(
        self, function: Any, types: Any, positional: Any = (), named: Any = None
    ) -> Any:
        if function.namespace in ("prim", "profiler"):
            return function(*positional, **(named or {}))
        arguments = tree_map_only(torch.Tensor, self._fake, (positional, named or {}))
        if len(self.log.calls) > MOST_CALLS:
            raise Untraceable(f"forward makes more than {MOST_CALLS:,} calls")
        if not (self._in_function or torch._C._is_fwd_grad_enabled()):
            self._refuse("runs under inference_mode, or in an autograd.Function that is hidden")
        result = self._dispatch(function, *arguments)
        # Models branch on `requires_grad`, which nothing passes on below autograd.
        passes_on = torch.is_grad_enabled() and function is not aten.detach.default
        if passes_on and any(tensor.requires_grad for tensor in tensors_in(arguments)):
            for tensor in filter(is_differentiable, tensors_in(result)):
                tensor.requires_grad_()
        return result

    def _dispatch(self, function: Any, positional: Any, named: Any) -> Any:
        if function in RECORDERS:
            result = RECORDERS[function](self.log, *positional, **named)
            if result is not NotImplemented:
                return result
        if function in REWRITES:
            with self:
                return REWRITES[function](*positional, **named)
        if torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), _COMPOSITE):
            with self:
                return function._op_dk(_COMPOSITE, *positional, **named)
        return self._generic(function, (positional, named))

    def _generic(self, function: Any, arguments: Any) -> Any:
        name, inputs = function._opname, tensors_in(arguments)
        multiplies = _MULTIPLIES.search(name) and not _INTERPOLATES.search(name)
        if function.namespace != "aten" or multiplies:
            self._refuse(f"calls {function.name()}, whose cost zsim does not know")
        if function is aten.lift_fresh.default:
            return inputs[0]
        try:
            result = function(*arguments[0], **arguments[1])
        except _NEEDS_VALUES:
            return self._from_constants(function, arguments)
        if outputs := tensors_in(result):
            self.constants.follow(function, arguments, inputs, outputs)
            self._write(function, arguments, inputs, outputs)
        return result

    def _write(self, function: Any, arguments: Any, inputs: list[Any], outputs: list[Any]) -> None:
        log, name = self.log, function._opname
        storages = [storage_of(tensor) for tensor in inputs]
        shared = [storages.index(s) if s in storages else None for s in map(storage_of, outputs)]
        writes = function._schema.is_mutable and torch.Tag.inplace_view not in function.tags
        is_view = None not in shared and not writes
        keeps_all = is_view and len(outputs) == 1 and outputs[0].numel() == inputs[0].numel()
        if keeps_all and name != "detach" and outputs[0].dtype == inputs[0].dtype:
            log.same(outputs[0], inputs[0])
        elif name == "_to_copy" and _is_cast(inputs[0], outputs[0]):
            self._cast(inputs[0], outputs[0])
        elif not writes or None in shared or torch.is_grad_enabled():
            promotes = torch.Tag.pointwise in function.tags or name in _PROMOTES
            results = [
                output(tensor, _dtype_from(inputs, tensor, promotes), place)
                for tensor, place in zip(outputs, shared, strict=True)
            ]
            kind = {"operator": "generic", "name": name.strip("_"), "results": results}
            kind |= {"kind": "view"} if is_view or name in _ALLOCATES else {}
            kind |= {"widens": True} if name in _AUTOCAST_WIDENS else {}
            call = log.add(kind, inputs, outputs)
            if began := [self._widened_from[v] for v in call.inputs if v in self._widened_from]:
                self._widened_from |= dict.fromkeys(call.outputs, began[0])
            if writes and shared[0] is not None:
                log.written(outputs[0])
            has_gradient = name != "detach" and any(map(is_differentiable, outputs))
            if torch.is_grad_enabled() and has_gradient:
                self.underived.append((kind, function, arguments))

    def _cast(self, source: Any, result: Any) -> None:
        """A cast back to 16 bits is to the dtype that came in, which autocast may change."""
        kind, value = {"operator": "cast", "target": dtype_name(result)}, self.log.read(source)
        is_back = result.dtype == TRACED_DTYPE and value in self._widened_from
        values = [value, self._widened_from[value]] if is_back else [value]
        call = self.log.add_values(kind, self.log.modules[-1], values, [result])
        if source.dtype == TRACED_DTYPE:
            self._widened_from[call.outputs[0]] = value

    def _from_constants(self, function: Any, arguments: Any) -> Any:
        """Compute a call that must know its inputs' values, if they are the same in every step."""
        if self.constants.cover(tensors_in(arguments)):
            real = self.constants.compute(function, arguments)
            return tree_map_only(torch.Tensor, self._fake, real)
        if function is aten.index.Tensor and self.constants.cover(tensors_in(arguments[0][1])):
            source, indices = arguments[0]
            with self:
                places = [i.nonzero().unbind(1) if _is_mask(i) else [i] for i in indices]
                return function(source, [place for each in places for place in each])
        return self._refuse(f"depends on the values of its data, in {function._opname.strip('_')}")

    def _function(self, apply: Any, kind: Any, *positional: Any, **named: Any) -> Any:
        """Trace an `autograd.Function`, whose backward is taken as one elementwise kernel."""
        if kind is CheckpointFunction:  # The scenario says what is recomputed.
            return positional[0](*positional[2:])
        log, first, saved = self.log, len(self.log.calls), list[Any]()
        with (
            patch.object(FunctionCtx, "save_for_backward", lambda _, *each: saved.extend(each)),
            patch.object(self, "_in_function", True),
        ):
            result = apply(kind, *positional, **named)
        if {"matmul", "convolution", "attention"} & {c.kind["operator"] for c in log.calls[first:]}:
            self._refuse(f"multiplies inside {kind.__name__}, whose backward zsim cannot see")
        outputs, saved = tensors_in(result), tensors_in(saved)
        given = [tensor for tensor in tensors_in((positional, named)) if is_differentiable(tensor)]
        operands = [*outputs, *given, *saved]
        places = list(range(len(outputs), len(operands)))
        fields = view(kind.__name__, [output(each, shares=n) for n, each in enumerate(outputs)])
        if given:
            fields["derivatives"] = [{"of": places[: len(given)], "saves": places[len(given) :]}]
        log.add(fields, operands, outputs)
        return result

    def _fake(self, tensor: Any) -> Any:
        """A real tensor is a literal, or an attribute that was not registered."""
        if isinstance(tensor, fake_tensor.FakeTensor):
            return tensor
        if id(tensor) not in self._fakes:
            fake = torch.empty(tensor.shape, dtype=tensor.dtype)
            self._fakes[id(tensor)] = fake, tensor
            if tensor.is_cpu and is_small(tensor):
                with fake_tensor.unset_fake_temporarily():
                    self.constants.add(fake, tensor.detach().clone())
        return self._fakes[id(tensor)][0]

    def _refuse(self, reason: str) -> Any:
        raise Untraceable(f"{self.log.modules[-1] or 'forward'} {reason}")


def _literal(make: Any, data: Any, **options: Any) -> Any:
    """Stand in for `torch.tensor`, which would read a list's tensors straight from memory."""
    if isinstance(data, list | tuple):
        data = tree_map_only(torch.Tensor, lambda tensor: tensor.item(), data)
    return make(data, **options)


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype == torch.bool


def _is_cast(source: Any, result: Any) -> bool:
    return {source.dtype, result.dtype} == {TRACED_DTYPE, torch.float32}


def _dtype_from(inputs: Sequence[Any], result: Any, promotes: bool) -> list[int]:
    """Return the inputs that decide a result's dtype, in whichever precision the model runs."""
    floats = [n for n, tensor in enumerate(inputs) if tensor.is_floating_point()]
    deciding = ([n for n in floats if inputs[n].ndim] or floats) if promotes else floats[:1]
    widest = max((inputs[n].dtype for n in deciding), key=lambda d: d.itemsize, default=None)
    return deciding if widest == result.dtype else []
