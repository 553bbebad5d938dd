"""Recomputation: marks the operators that backward runs again instead of saving for them."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from zsim.model.operators.attention import Attend
from zsim.model.operators.linear import Linear
from zsim.model.operators.operator import Operator, Operators
from zsim.model.operators.redistribute import Placement, Redistribute
from zsim.model.workload import Recomputation

BlockOf = Callable[[str], str | None]
"""From an operator's module to its block."""


def recomputed(
    operators: Operators, block_of: BlockOf, modes: Mapping[str, Recomputation]
) -> Operators:
    """`modes` is by block. A block that is called twice is two regions."""
    if set(modes.values()) == {"none"}:
        return operators
    products: Counter[str] = Counter()
    marked, region, before = [], "", ""
    for number, operator in enumerate(operators):
        block = block_of(operator.module) or ""
        if block != before:
            region, before = f"{block} from {number}", block
        mode = modes.get(block, "none")
        if mode == "attention" and isinstance(operator, Attend):
            operator = replace(operator, checkpoint=f"attention {number}")
        elif mode in ("full", "selective"):
            if isinstance(operator, Linear):
                products[block] += 1
            kept = mode == "selective" and _is_kept(operator, products[block])
            operator = replace(operator, checkpoint=region, kept=kept)
        marked.append(operator)
    return tuple(marked)


def _is_kept(operator: Operator, products: int) -> bool:
    """torchtitan's policy: fused attention, reduce-scatters, and every other product."""
    if isinstance(operator, Redistribute):
        return (operator.source, operator.target) == (Placement.PARTIAL, Placement.TOKENS)
    return isinstance(operator, Attend) or (isinstance(operator, Linear) and products % 2 == 1)
