"""Recomputation: marks the operators that backward runs again instead of saving for them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from zsim.model.operators.attention import Attend
from zsim.model.operators.linear import Linear
from zsim.model.operators.operator import Operator, Operators
from zsim.model.operators.redistribute import Placement, Redistribute
from zsim.model.tensors import block_of
from zsim.model.workload import Recomputation


def recomputed(operators: Operators, prefix: str, modes: Mapping[str, Recomputation]) -> Operators:
    """`modes` is by block, and `prefix` begins the name of each operator's module."""
    if set(modes.values()) == {"none"}:
        return operators
    products: Counter[str] = Counter()
    marked = []
    for number, operator in enumerate(operators):
        block = block_of(prefix + operator.module) or ""
        mode = modes.get(block, "none")
        if mode == "attention" and isinstance(operator, Attend):
            operator = replace(operator, checkpoint=f"attention {number}")
        elif mode in ("full", "selective"):
            if isinstance(operator, Linear):
                products[block] += 1
            kept = mode == "selective" and _is_kept(operator, products[block])
            operator = replace(operator, checkpoint=block, kept=kept)
        marked.append(operator)
    return tuple(marked)


def _is_kept(operator: Operator, products: int) -> bool:
    """torchtitan's policy: fused attention, reduce-scatters, and every other product."""
    if isinstance(operator, Redistribute):
        return (operator.source, operator.target) == (Placement.PARTIAL, Placement.TOKENS)
    return isinstance(operator, Attend) or (isinstance(operator, Linear) and products % 2 == 1)
