"""This module evaluates bash's integer arithmetic."""

import operator
import re
from collections.abc import Callable

from zsim.io.errors import ScenarioError
from zsim.jobfiles.shell.state import State
from zsim.jobfiles.shell.unknown import computed, first_unknown

_BITS = 64
_TOKEN = re.compile(r"[\w#]+|\+\+|--|\*\*|&&|\|\||(?:<<|>>|[-+*/%&|^<>=!])=?|\S")
_ASSIGNS = re.compile(r"(?:<<|>>|[-+*/%&|^])?=")
_TARGETS = re.compile(r"\b(\w++)(?:\[[^]]{0,80}\])?\s*+(?:\S{0,2}=(?!=)|\+\+|--)|[-+]{2}\s*(\w+)")


def _quotient(a: int, b: int) -> int:
    """Divide and round towards zero, as bash does."""
    return a // b if a * b >= 0 else -(-a // b)


def _power(a: int, b: int) -> int:
    if b < 0:
        raise ValueError(b)
    return pow(a, b, 1 << _BITS)


_LEVELS: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda a, b: a << b % _BITS, ">>": lambda a, b: a >> b % _BITS},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda a, b: a - b * _quotient(a, b)},
    {"**": _power},
]
"""These are the binary operators, from the loosest binding to the tightest."""
_BINARY = {sign: (n, apply) for n, level in enumerate(_LEVELS) for sign, apply in level.items()}
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "+": operator.pos,
    "~": operator.invert,
    "!": operator.not_,
}


class _Unknown(Exception):
    """The argument is the placeholder of a value that the expression needs."""


def calculate(text: str, state: State) -> str:
    """Return the value of an expression whose `$` parts are expanded. It may assign.

    If the value is unknown, so is every variable that the expression could assign to.
    """
    try:
        return str(_evaluate(text, state))
    except ScenarioError:  # The budget is spent.
        raise
    except _Unknown as error:
        unknown = computed(first_unknown(error.args[0]) or "", error.args[0])
    except (ArithmeticError, ValueError, IndexError, RecursionError):
        unknown = computed(f"$(({text}))")
    for found in _TARGETS.finditer(text):
        if not found[0].endswith(("<=", ">=", "!=", "==")) or found[0].endswith(("<<=", ">>=")):
            state.set(found[1] or found[2], [unknown])
    return unknown


def _evaluate(text: str, state: State) -> int:
    if first_unknown(text):
        raise _Unknown(text)
    state.budget.step(1 + len(text) // 2)
    if not text.strip():
        return 0
    expression = _Expression(text, state)
    value = expression.sequence(True)
    expression.expect("")
    return value


def _wrapped(value: int) -> int:
    half = 1 << _BITS - 1
    return (value + half) % (2 * half) - half


def _number(token: str) -> int:
    base, _, digits = token.rpartition("#")
    if base or token.lower().startswith("0x"):
        return _wrapped(int(digits, int(base or 16)))
    return _wrapped(int(token, 8 if token.startswith("0") else 10))


class _Expression:
    """This evaluates as it parses. A part that is not `live` is only parsed."""

    def __init__(self, text: str, state: State) -> None:
        self.tokens, self.state = ["", "", *reversed(_TOKEN.findall(text))], state

    def take(self, *signs: str) -> str:
        return self.tokens.pop() if self.tokens[-1] in signs else ""

    def expect(self, sign: str) -> None:
        if self.tokens.pop() != sign:
            raise ValueError(sign)

    def sequence(self, live: bool) -> int:
        value = self._assignment(live)
        while self.take(","):
            value = self._assignment(live)
        return value

    def _assignment(self, live: bool) -> int:
        if self.tokens[-1].isidentifier() and _ASSIGNS.fullmatch(self.tokens[-2]):
            name, sign = self.tokens.pop(), self.tokens.pop()
            value = self._assignment(live)
            return self._assign(name, sign[:-1], value) if live else 0
        value = self._binary(0, live)
        if not self.take("?"):
            return value
        yes = self.sequence(live and bool(value))
        self.expect(":")
        no = self._assignment(live and not value)
        return yes if value else no

    def _assign(self, name: str, sign: str, value: int) -> int:
        own = self.state.own_items(name)
        if sign:
            value = _wrapped(_BINARY[sign][1](_evaluate("".join(own[:1]), self.state), value))
        self.state.set(name, [str(value), *own[1:]])
        return value

    def _binary(self, least: int, live: bool) -> int:
        value = self._unary(live)
        while (sign := self.tokens[-1]) in _BINARY and _BINARY[sign][0] >= least:
            level, apply = _BINARY[self.tokens.pop()]
            is_settled = sign == ("||" if value else "&&")
            right = self._binary(level + (sign != "**"), live and not is_settled)
            value = _wrapped(apply(value, right)) if live else 0
        return value

    def _unary(self, live: bool) -> int:
        token = self.tokens.pop()
        if token in _UNARY:
            return int(_UNARY[token](self._unary(live)))
        if token == "(":
            value = self.sequence(live)
            self.expect(")")
            return value
        if token in ("++", "--") and not self.tokens[-1].isidentifier():
            return self._unary(live)
        if token in ("++", "--"):
            name = self.tokens.pop()
            return self._assign(name, token[0], 1) if live else 0
        if not token.isidentifier():
            return _number(token)
        if sign := self.take("++", "--"):
            return self._assign(token, sign[0], 1) - int(f"{sign[0]}1") if live else 0
        return self._variable(token, live)

    def _variable(self, name: str, live: bool) -> int:
        items, index = self.state.items(name), 0
        if self.take("["):
            if self.state.has_attribute(name, "A"):
                key = self.tokens.pop()
                index = 2 * items[::2].index(key) + 1 if live else 0
            else:
                index = self.sequence(live)
            self.expect("]")
            if live and first_unknown(joined := "".join(items)):
                raise _Unknown(joined)
        return _evaluate("".join(items[index:][:1]), self.state) if live else 0
