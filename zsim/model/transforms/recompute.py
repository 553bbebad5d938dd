"""Recomputation: marks the operators that backward runs again instead of saving for them."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from zsim.model.operators.operator import Operators
from zsim.model.workload import Recomputation

BlockOf = Callable[[str], str | None]
"""From an operator's module to its block."""


def recomputed(
    operators: Operators, block_of: BlockOf, modes: Mapping[str, Recomputation]
) -> Operators:
    """`modes` is by block. A block that is called twice is two regions."""
    if set(modes.values()) == {"none"}:
        return operators
    seen: Counter[tuple[str, type]] = Counter()
    marked, region, before = [], "", ""
    for number, operator in enumerate(operators):
        block = block_of(operator.module) or ""
        if block != before:
            region, before = f"{block} from {number}", block
        mode = modes.get(block, "none")
        if mode == "attention" and operator.is_attention:
            operator = replace(operator, checkpoint=f"attention {number}")
        elif mode in ("full", "selective"):
            seen[block, type(operator)] += 1
            kept = mode == "selective" and operator.is_kept(seen[block, type(operator)])
            operator = replace(operator, checkpoint=region, kept=kept)
        marked.append(operator)
    return tuple(marked)
