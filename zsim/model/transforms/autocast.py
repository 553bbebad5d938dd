"""Autocast: products run in 16 bits, on copies of their operands."""

from dataclasses import replace

from zsim.model.operators.operator import Multiplying, Operators


def autocast(operators: Operators, dtype: str | None) -> Operators:
    if dtype is None:
        return operators
    return tuple(
        replace(op, dtype=dtype) if isinstance(op, Multiplying) else op for op in operators
    )
