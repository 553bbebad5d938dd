"""bash's integer arithmetic, for `$((...))`, `let`, `expr` and `bc`."""

import operator
from collections.abc import Callable

from tree_sitter import Node

from zsim.jobfiles.shell.syntax import parse_shell, parts_of, source_of
from zsim.jobfiles.shell.unknown import computed, first_unknown, unset

Variables = dict[str, list[str]]
"""A plain variable is an array of one."""
_BITS = 64


def _quotient(a: int, b: int) -> int:
    """Rounded towards zero."""
    return a // b if a * b >= 0 else -(-a // b)


_BINARY: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _quotient,
    "%": lambda a, b: a - b * _quotient(a, b),
    "**": lambda a, b: pow(a, b, 2**_BITS),
    "<<": lambda a, b: a << b % _BITS,
    ">>": lambda a, b: a >> b % _BITS,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&&": lambda a, b: bool(a and b),
    "||": lambda a, b: bool(a or b),
}
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "+": operator.pos,
    "~": operator.invert,
    "!": operator.not_,
}


def calculate(text: str, variables: Variables) -> str:
    """The value of an expression whose `$` parts are expanded already; it may assign."""
    try:
        return str(_of_text(text, variables))
    except LookupError as error:
        return computed(str(error.args[0]))
    except (ArithmeticError, ValueError, RecursionError):
        return computed(f"$(({text}))")


def _of_text(text: str, variables: Variables) -> int:
    if unknown := first_unknown(text):
        raise LookupError(unknown)
    if not text.strip() or text.isdigit():
        return int(text.strip() or 0)
    root = parse_shell(f"x=$(( {text} ))")
    if root.has_error:
        raise ValueError(text)
    return [_of_node(part, variables) for part in parts_of(root.children[0].children[2])][-1]


def _of_node(node: Node, variables: Variables) -> int:
    parts = parts_of(node)
    sign = next((child.type for child in node.children if not child.is_named), "")
    if node.type == "number":
        return int(source_of(node), 0)
    if node.type in ("variable_name", "word"):
        name = source_of(node)
        return _of_text("".join(variables.get(name, [unset(name)])[:1]), variables)
    if node.type == "parenthesized_expression":
        return _of_node(parts[0], variables)
    if node.type == "ternary_expression":
        return _of_node(parts[1] if _of_node(parts[0], variables) else parts[2], variables)
    if len(parts) == 1 and sign in _UNARY:
        return int(_UNARY[sign](_of_node(parts[0], variables)))
    if len(parts) == 2 and sign in _BINARY:
        value, half = _BINARY[sign](*(_of_node(part, variables) for part in parts)), 1 << _BITS - 1
        return (value + half) % (2 * half) - half
    return _assigned(parts, sign, variables)


def _assigned(parts: list[Node], sign: str, variables: Variables) -> int:
    if sign not in ("++", "--") and not sign.endswith("="):
        raise ValueError(sign)
    name, value = source_of(parts[0]), source_of(parts[1]) if parts[1:] else "1"
    variables[name] = [
        calculate(value if sign == "=" else f"{name} {sign[:-1]} ({value})", variables)
    ]
    return _of_text(variables[name][0], variables)
