"""This module evaluates bash's integer arithmetic, and the conditions of `test`, `[` and `[[`."""

import operator
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NamedTuple

from tree_sitter import Node

from zsim.jobfiles.shell.syntax import parse_shell, parts_of, source_of
from zsim.jobfiles.shell.unknown import Variables, computed, first_unknown, unset, without_unset

_BITS = 64


def _quotient(a: int, b: int) -> int:
    """Divide and round towards zero, as bash does."""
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
    """Return the value of an arithmetic expression whose `$` parts are expanded. It may assign."""
    try:
        return str(_evaluate(text, variables))
    except LookupError as error:
        return computed(str(error.args[0]))
    except (ArithmeticError, ValueError, RecursionError):
        return computed(f"$(({text}))")


def _evaluate(text: str, variables: Variables) -> int:
    if unknown := first_unknown(text):
        raise LookupError(unknown)
    if not text.strip() or text.isdigit():
        return int(text.strip() or 0)
    root = parse_shell(f"x=$(( {text} ))")
    if root.has_error:
        raise ValueError(text)
    return [_evaluate_node(part, variables) for part in parts_of(root.children[0].children[2])][-1]


def _evaluate_node(node: Node, variables: Variables) -> int:
    parts = parts_of(node)
    sign = next((child.type for child in node.children if not child.is_named), "")
    if node.type == "number":
        return int(source_of(node), 0)
    if node.type in ("variable_name", "word"):
        name = source_of(node)
        return _evaluate("".join(variables.get(name, [unset(name)])[:1]), variables)
    if node.type == "parenthesized_expression":
        return _evaluate_node(parts[0], variables)
    if node.type == "ternary_expression":
        return _evaluate_node(
            parts[1] if _evaluate_node(parts[0], variables) else parts[2], variables
        )
    if len(parts) == 1 and sign in _UNARY:
        return int(_UNARY[sign](_evaluate_node(parts[0], variables)))
    if len(parts) == 2 and sign in _BINARY:
        value, half = (
            _BINARY[sign](*(_evaluate_node(part, variables) for part in parts)),
            1 << _BITS - 1,
        )
        return (value + half) % (2 * half) - half
    return _assign(parts, sign, variables)


def _assign(parts: list[Node], sign: str, variables: Variables) -> int:
    if sign not in ("++", "--") and not sign.endswith("="):
        raise ValueError(sign)
    name, value = source_of(parts[0]), source_of(parts[1]) if parts[1:] else "1"
    variables[name] = [
        calculate(value if sign == "=" else f"{name} {sign[:-1]} ({value})", variables)
    ]
    return _evaluate(variables[name][0], variables)


class Truth(NamedTuple):
    """This is the result of a condition, as far as it can be known."""

    holds: bool | None
    """This is None if only running the script would tell."""
    is_guess: bool = False
    """If true, the result assumes no arguments and an empty environment."""

    def negated(self) -> "Truth":
        """Return the opposite result. An unknown one stays unknown."""
        return self if self.holds is None else self._replace(holds=not self.holds)


TRUE, FALSE, UNDECIDED = Truth(True), Truth(False), Truth(None)
_NUMBER_TESTS: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_STRING_TESTS: dict[str, Callable[[str, str], bool]] = {
    "=": fnmatchcase,
    "==": fnmatchcase,
    "!=": lambda text, pattern: not fnmatchcase(text, pattern),
}


def _any_of(truths: list[Truth]) -> Truth:
    if TRUE in truths:
        return TRUE
    is_guess = any(truth.is_guess for truth in truths)
    if any(truth.holds for truth in truths):
        return Truth(True, is_guess)
    return UNDECIDED if UNDECIDED in truths else Truth(False, is_guess)


def _all_of(truths: list[Truth]) -> Truth:
    return _any_of([truth.negated() for truth in truths]).negated()


def decide(tokens: list[str], variables: Variables) -> Truth:
    """Return the result of a condition, given its expanded tokens without the brackets."""
    for signs, combine in ((("||", "-o"), _any_of), (("&&", "-a"), _all_of)):
        if len(groups := _split_at(tokens, signs)) > 1:
            return combine([decide(group, variables) for group in groups])
    if tokens[:1] == ["!"]:
        return decide(tokens[1:], variables).negated()
    if tokens[:1] == ["("]:
        return decide(tokens[1:-1], variables)
    given = [without_unset(token) for token in tokens]
    if any(map(first_unknown, given)):
        return UNDECIDED
    holds = _compare(given, variables)
    return UNDECIDED if holds is None else Truth(holds, is_guess=given != tokens)


def _split_at(tokens: list[str], signs: tuple[str, str]) -> list[list[str]]:
    groups: list[list[str]] = [[]]
    depth = 0
    for token in tokens:
        depth += {"(": 1, ")": -1}.get(token, 0)
        if token in signs and not depth:
            groups.append([])
        else:
            groups[-1].append(token)
    return groups


def _compare(tokens: list[str], variables: Variables) -> bool | None:
    match tokens:
        case [text] | ["-n", text]:
            return bool(text)
        case ["-z", text]:
            return not text
        case ["-v", name]:
            return name in variables
        case [left, sign, right] if sign in _STRING_TESTS:
            return _STRING_TESTS[sign](left, right)
        case [left, sign, right] if sign in _NUMBER_TESTS:
            a, b = calculate(left, variables), calculate(right, variables)
            return None if first_unknown(a + b) else _NUMBER_TESTS[sign](int(a), int(b))
    return None
