"""Lower precision: autocast, fp8 GEMMs, and frozen weights as floats or quantized."""

from dataclasses import replace
from functools import lru_cache

from zsim.io.errors import ScenarioError
from zsim.model.model import Model, rewritten, stored_as
from zsim.model.operators.experts import Experts, TopK
from zsim.model.operators.linear import Linear
from zsim.model.operators.operator import MatmulOperator, Operator, Operators
from zsim.model.precision import PACKED_WIDTHS
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.model.transforms.tensor_parallel import Redistribute
from zsim.model.workload import Fp8Library


def autocast(operators: Operators, dtype: str | None) -> Operators:
    """Return the operators with their GEMMs in `dtype`, or unchanged for None."""
    if dtype is None:
        return operators
    return tuple(replace(o, dtype=dtype) if isinstance(o, MatmulOperator) else o for o in operators)


def in_fp8(operators: Operators, library: Fp8Library | None) -> Operators:
    """Return the operators with all linear layers in fp8 except the head and the routers.

    Transformer Engine, unlike torchao, also runs the experts in fp8, and casts before the all-
    gathers of sequence parallelism.
    """
    if library is None:
        return operators
    converted: list[Operator] = [*_inner_linears(operators)]
    if library == "transformer-engine":
        gathers = [op for op in operators if _gathers_only_for(op, converted, operators)]
        converted += [*gathers, *(op for op in operators if isinstance(op, Experts))]
    return tuple(
        replace(op, fp8=True)
        if isinstance(op, Linear | Experts | Redistribute) and op in converted
        else op
        for op in operators
    )


@lru_cache(maxsize=128)
def fp8_weights(model: Model, library: Fp8Library) -> Tensors:
    """Return the model's matrices that this library casts to fp8."""
    operators = rewritten(model, lambda each: in_fp8(each, library)).named_operators()
    names = {name for name, op in operators if isinstance(op, MatmulOperator) and op.fp8}
    found = {t for module in model.modules if module.name in names for t in module.tensors}
    matrices = (t for t in model.tensors if t in found and len(t.shape) == 2 + t.is_expert)
    return tuple(t for t in matrices if t.dtype not in PACKED_WIDTHS)


def _gathers_only_for(operator: Operator, linears: list[Operator], operators: Operators) -> bool:
    """Return whether it gathers an input of `linears` in forward, or their output's gradient."""
    if not isinstance(operator, Redistribute):
        return False
    if (operator.source, operator.target) == ("shard_tokens", "partial_grad"):
        return all(op in linears for op in operators if operator.outputs[0] in op.inputs)
    scatters = (operator.source, operator.target) == ("partial", "shard_tokens")
    return scatters and any(op.outputs == operator.inputs for op in linears)


_KEY = "model.frozen_dtype"


def frozen_as(model: Model, dtype: str, unquantized: str) -> Model:
    """Store the frozen tensors in `dtype`, and those that cannot be packed as `unquantized`."""
    if dtype not in PACKED_WIDTHS:
        return stored_as(model, model.frozen, dtype)
    model = stored_as(model, model.frozen, unquantized)
    if not (matrices := _frozen_matrices(model)):
        raise ScenarioError("only frozen linear layers are quantized, and there are none", _KEY)
    if experts := elements_of(t for t in model.frozen if t.is_expert):
        note = (
            "bitsandbytes does not quantize stacked experts, so "
            f"{experts / elements_of(model.frozen):.0%} of the frozen weights stay floats."
        )
        model = replace(model, notes=(*model.notes, note))
    return stored_as(model, matrices, dtype)


def _frozen_matrices(model: Model) -> list[Tensor]:
    """Return the frozen linear weights, except the head's, the routers' and any that are tied."""
    linears = [module for module in model.modules[:-1] if module.kind == "linear"]
    if model.graphs:
        inner = inner_linear_names(model)
        linears = [module for module in model.modules if module.name in inner]
    tensors = (tensor for module in linears for tensor in module.tensors)
    return [t for t in tensors if len(t.shape) == 2 and not t.trainable and not t.aliases]


def _inner_linears(operators: Operators) -> list[Linear]:
    logits = {op.inputs for op in operators if isinstance(op, TopK)}
    linears = (op for op in operators if isinstance(op, Linear) and op.weight == "weight")
    return [op for op in linears if not op.is_head and op.outputs not in logits]


def inner_linear_names(model: Model) -> set[str]:
    """Return the names of all linear layers except the head and the routers."""
    return {g.prefix + op.module for g in model.graphs for op in _inner_linears(g.operators)}
