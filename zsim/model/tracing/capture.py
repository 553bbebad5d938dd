"""From a module and its inputs to a trace. Nothing is computed, and the module is unchanged."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from importlib import import_module
from sys import modules as imported
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.func import functional_call
from torch.utils._pytree import tree_map_only

from zsim.gaps import Gap
from zsim.io.errors import Untraceable
from zsim.io.progress import tracking
from zsim.model.images import part_of
from zsim.model.tracing import passes
from zsim.model.tracing.derivatives import derivatives_of, is_differentiable, tensors_in
from zsim.model.tracing.format import Recording, StoredTrace, TracedCall
from zsim.model.tracing.log import TRACED_DTYPE, CallLog, Constants, output, view
from zsim.model.tracing.recorder import Recorder

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""These are forward's positional and keyword arguments. A meta tensor gives only its shape."""
_NO_LOSS = Gap(
    key="sample",
    reason="forward returns large outputs and no loss, whose own memory is not counted",
    memory="more",
    settle="Trace a module that returns its loss.",
)
_SMALL_OUTPUTS = 2**20
"""The loss of so many elements for each sample takes too little memory to matter."""


class ForwardInputs(NamedTuple):
    """This says what forward is called with while it is traced."""

    arguments: Callable[[int], Arguments]
    """It makes the arguments for a micro-batch of so many samples."""
    sequence_length: int | None
    """This is None if the model takes no tokens."""
    notes: tuple[str, ...] = ()
    gaps: tuple[Gap, ...] = ()


def capture(
    module: Any, feed: ForwardInputs, micro_batch: int, and_others: bool = False
) -> StoredTrace:
    """Return a trace that holds for `micro_batch`, `and_others` as far as the model allows.

    The trace of two samples holds for any more, unless the model's calls change with them. One
    sample is traced apart, since PyTorch then makes views where it would otherwise copy.
    """
    _refuse_recurrent_layers(module)
    forward, found = _Forward(module, feed), dict[int | None, list[TracedCall]]()
    sizes = [1, 2, 3] if and_others else [2, 3] if micro_batch == 2 else [micro_batch]
    with tracking(sizes, f"tracing {type(module).__name__}") as tracked:
        for size in tracked:
            # Batch norm, for one, may refuse a single sample.
            with nullcontext() if size == micro_batch else suppress(Untraceable):
                found[size] = forward.calls(size)
        last = next(iter(found.values()), [])
        if general := passes.for_any_micro_batch(found.get(2, []), found.get(3, [])):
            found = {size: calls for size, calls in found.items() if size == 1} | {None: general}
        if micro_batch not in found and None not in found:
            found[micro_batch] = last = forward.calls(micro_batch)
    recordings = [Recording.of(calls, size) for size, calls in found.items()]
    shapes = {name: p.shape for name, p in module.named_parameters(remove_duplicate=False)}
    return StoredTrace(
        sequence_length=feed.sequence_length or passes.longest_attention(last),
        blocks=_declared_blocks(module),
        notes=feed.notes,
        gaps=(*feed.gaps, *forward.gaps),
        unused=_unused(module, last),
        recordings=tuple(recordings),
    ).with_checksum(shapes)


def _refuse_recurrent_layers(module: Any) -> None:
    """Fake tensors unroll them into small calls, where a GPU runs one cuDNN kernel."""
    for name, layer in module.named_modules():
        if isinstance(layer, torch.nn.RNNBase):
            what = name or type(layer).__name__
            raise Untraceable(f"{what} is a recurrent layer, whose cost zsim does not know")


class _Forward:
    def __init__(self, module: Any, feed: ForwardInputs) -> None:
        self.module, self.feed = module, feed
        self.gaps: tuple[Gap, ...] = ()
        self._derivatives: dict[object, dict[str, Any]] = {}

    def calls(self, micro_batch: int) -> list[TracedCall]:
        arguments = self.feed.arguments(micro_batch)
        try:
            with _quiet(), FakeTensorMode(), torch.enable_grad():
                return passes.mark_attention_and_head(self._record(arguments, micro_batch))
        except Untraceable:
            raise
        except Exception as error:  # The model's code may raise anything.
            cause = (str(error).strip().splitlines() or [""])[0]
            raise Untraceable(f"forward raised {type(error).__name__}: {cause:.200}") from error

    def _record(self, arguments: Arguments, micro_batch: int) -> list[TracedCall]:
        parameters, buffers = _fake_state(self.module)
        log, constants = CallLog(parameters), Constants()

        def fed(real: Any) -> Any:
            fake = torch.empty(real.shape, dtype=_traced_dtype(real))
            log.add(view("input", [output(fake)]) | {"kind": "input"}, [], [fake])
            if not real.is_meta:
                constants.add(fake, real)
            return fake

        positional, named = tree_map_only(torch.Tensor, fed, arguments)
        recorder, state = Recorder(log, constants), parameters | buffers
        with (
            _training(self.module, log.modules),
            _marking_towers(self.module, log),
            _masks_without_values(constants),
            recorder.recording(),
        ):
            result = functional_call(self.module, state, positional, named, tie_weights=False)
        self._end(log, result, micro_batch)
        for kind, function, given in recorder.underived:
            if (key := _pattern(function, given, kind)) not in self._derivatives:
                self._derivatives[key] = derivatives_of(function, given)
            kind |= {name: found for name, found in self._derivatives[key].items() if found}
        return log.calls

    def _end(self, log: CallLog, result: Any, micro_batch: int) -> None:
        """Backward starts from the loss, or from all that forward returns. Both live till now."""
        returned = tensors_in(dict(result) if isinstance(result, Mapping) else result)
        returned = [tensor for tensor in returned if is_differentiable(tensor)]
        named = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
        loss = named if named is not None else next((t for t in returned if not t.ndim), None)
        if loss is None and not returned:
            raise Untraceable("forward returns no floating-point tensor for backward to start from")
        kind = view("outputs", [{"shape": [], "dtype": "fp32"}], [0])
        if loss is None:
            kind["derivatives"] = [{"of": list(range(len(returned)))}]
            if sum(tensor.numel() for tensor in returned) > _SMALL_OUTPUTS * micro_batch:
                self.gaps = (_NO_LOSS,)
        log.add(kind, returned if loss is None else [loss, *returned], [torch.empty(())])


def _traced_dtype(tensor: Any) -> Any:
    return TRACED_DTYPE if tensor.is_floating_point() else tensor.dtype


def _fake_state(module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return fake parameters and buffers by name. A buffer wider than the parameters stays so."""
    narrowed = {parameter.dtype for parameter in module.parameters()}
    fakes = {}
    for t in (*module.parameters(), *module.buffers()):
        dtype = _traced_dtype(t) if t.dtype in narrowed else t.dtype
        fakes[id(t)] = torch.empty(getattr(t, "ds_shape", t.shape), dtype=dtype)
    for parameter in module.parameters():  # What is frozen is left to the scenario.
        fakes[id(parameter)].requires_grad_()
    return (
        {name: fakes[id(t)] for name, t in module.named_parameters(remove_duplicate=False)},
        {name: fakes[id(t)] for name, t in module.named_buffers(remove_duplicate=False)},
    )


def _pattern(function: Any, arguments: Any, kind: Mapping[str, Any]) -> object:
    """Return what a call's derivatives depend on: not its sizes, but which inputs broadcast."""
    size = torch.Size(kind["results"][0]["shape"]).numel()
    tensors = tuple((t.dtype, t.numel() == size) for t in tensors_in(arguments))
    settings = tuple(each for each in arguments[0] if isinstance(each, bool | float | None))
    return function, tensors, settings, len(kind["results"])


@contextmanager
def _training(root: Any, running: list[str]) -> Iterator[None]:
    """Track the modules that are `running`, in training mode. A part held in eval stays so."""

    def leave(*_: Any) -> None:
        running.pop()

    with ExitStack() as stack:
        was_training = root.training
        for name, module in root.named_modules():
            enter = module.register_forward_pre_hook(lambda *_, name=name: running.append(name))
            stack.enter_context(enter)
            stack.enter_context(module.register_forward_hook(leave))
            if not was_training:
                stack.callback(setattr, module, "training", module.training)
                module.training = True
        yield


@contextmanager
def _marking_towers(root: Any, log: CallLog) -> Iterator[None]:
    """Log the output of each tower's embedding, which recomputation gives a gradient."""

    def mark(_: Any, __: Any, patches: Any) -> None:
        if isinstance(patches, torch.Tensor):
            log.add({"operator": "tower input"}, [patches], [patches])

    embeddings = set()
    for name, module in root.named_modules():
        if part_of(name) == "tower" and hasattr(module, "get_input_embeddings"):
            with suppress(NotImplementedError):
                embeddings.add(module.get_input_embeddings())
    with ExitStack() as stack:
        for embedding in embeddings - {None}:
            stack.enter_context(embedding.register_forward_hook(mark))
        yield


@contextmanager
def _masks_without_values(constants: Constants) -> Iterator[None]:
    """Let transformers make the masks that it would make for real, unpadded inputs.

    Lacking values, it would assume packed documents and padding, and fail its own checks.
    """
    with ExitStack() as stack:
        if "transformers" in imported:
            masks = import_module("transformers.masking_utils")

            def broadcast(function: Any) -> Any:
                """Stand in for `vmap`, whose tensors have no storage."""
                return lambda *ranges: function(*masks._non_vmap_expansion_sdpa(*ranges)).expand(
                    len(ranges[0]), -1, *map(len, ranges[2:])
                )

            stand_ins: dict[str, Any] = {
                "find_packed_sequence_indices": lambda _: None,
                "is_tracing": lambda tensor: not constants.cover([tensor]),
                "_vmap_expansion_sdpa": broadcast,
                "TransformGetItemToIndex": nullcontext,
            }
            stack.enter_context(patch.multiple(masks, create=True, **stand_ins))
            stack.enter_context(patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"))
        yield


@contextmanager
def _quiet() -> Iterator[None]:
    """What the libraries would log is about the fake run, or is in the error that follows."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)


def _declared_blocks(root: Any) -> tuple[str, ...] | None:
    """Return the outermost layers that transformers would checkpoint."""
    if "transformers" not in imported:
        return None
    layer = import_module("transformers.modeling_layers").GradientCheckpointingLayer
    names: list[str] = []
    for name, module in root.named_modules():
        if name and isinstance(module, layer) and not (names and name.startswith(f"{names[-1]}.")):
            names.append(name)
    return tuple(names) or None


def _unused(module: Any, calls: Sequence[TracedCall]) -> tuple[str, ...]:
    reached = passes.modules_with_gradients(calls)
    named = list(module.named_parameters(remove_duplicate=False))
    used = {id(p) for name, p in named if name.rpartition(".")[0] in reached}
    return tuple(name for name, p in module.named_parameters() if id(p) not in used)
