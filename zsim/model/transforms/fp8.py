"""fp8: the blocks' products run in 8 bits. The head and the routers stay as they are."""

from dataclasses import replace
from functools import lru_cache

from zsim.model.operators.experts import Experts, inner_linears
from zsim.model.operators.linear import Linear
from zsim.model.operators.operator import Operator, Operators
from zsim.model.operators.redistribute import Placement, Redistribute
from zsim.model.quantization import PACKED_WIDTHS
from zsim.model.tensors import Model, Tensors
from zsim.model.workload import Fp8Library


def in_fp8(operators: Operators, library: Fp8Library | None) -> Operators:
    """torchao converts linear layers alone. Transformer Engine also runs the experts in fp8, and
    casts before the all-gathers of sequence parallelism."""
    if library is None:
        return operators
    converted: list[Operator] = [*inner_linears(operators)]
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
    """Those of its matrices that are cast to fp8."""
    lists = {id(graph.operators): graph.operators for graph in model.graphs}
    converted = {
        key: [op for op in in_fp8(ops, library) if isinstance(op, Linear | Experts) and op.fp8]
        for key, ops in lists.items()
    }
    names = {g.prefix + op.module for g in model.graphs for op in converted[id(g.operators)]}
    found = {t for module in model.modules if module.name in names for t in module.tensors}
    return tuple(
        t
        for t in model.tensors
        if t in found and len(t.shape) == (3 if t.is_expert else 2) and t.dtype not in PACKED_WIDTHS
    )


def _gathers_only_for(operator: Operator, linears: list[Operator], operators: Operators) -> bool:
    """Whether it gathers an input of `linears` in forward, or their output's gradient."""
    if not isinstance(operator, Redistribute):
        return False
    if (operator.source, operator.target) == (Placement.TOKENS, Placement.SHARED):
        return all(op in linears for op in operators if operator.outputs[0] in op.inputs)
    scatters = (operator.source, operator.target) == (Placement.PARTIAL, Placement.TOKENS)
    return scatters and any(op.outputs == operator.inputs for op in linears)
