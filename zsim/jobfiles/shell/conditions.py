"""`test`, `[` and `[[`."""

import operator
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NamedTuple

from tree_sitter import Node

from zsim.jobfiles.shell.arithmetic import Variables, calculate
from zsim.jobfiles.shell.syntax import source_of
from zsim.jobfiles.shell.unknown import first_unknown, without_unset
from zsim.jobfiles.shell.words import Words


class Truth(NamedTuple):
    holds: bool | None
    """None where only running the script would tell."""
    is_guess: bool = False
    """It holds so if the script gets no arguments and an empty environment."""

    def negated(self) -> "Truth":
        return self if self.holds is None else self._replace(holds=not self.holds)


TRUE, FALSE, UNDECIDED = Truth(True), Truth(False), Truth(None)
_OF_NUMBERS: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_OF_TEXT: dict[str, Callable[[str, str], bool]] = {
    "=": fnmatchcase,
    "==": fnmatchcase,
    "!=": lambda text, pattern: not fnmatchcase(text, pattern),
}


def tokens_of(node: Node, words: Words) -> list[str]:
    """The grammar misplaces `-a` and `-o`, so its tree is flattened and read again."""
    if node.type in ("test_command", "binary_expression", "unary_expression") or (
        node.type == "parenthesized_expression"
    ):
        return [token for child in node.children for token in tokens_of(child, words)]
    return [words.text(node) if node.is_named else source_of(node)]


def either(truths: list[Truth]) -> Truth:
    if TRUE in truths:
        return TRUE
    is_guess = any(truth.is_guess for truth in truths)
    if any(truth.holds for truth in truths):
        return Truth(True, is_guess)
    return UNDECIDED if UNDECIDED in truths else Truth(False, is_guess)


def both(truths: list[Truth]) -> Truth:
    return either([truth.negated() for truth in truths]).negated()


def decide(tokens: list[str], variables: Variables) -> Truth:
    for signs, combine in ((("||", "-o"), either), (("&&", "-a"), both)):
        if len(groups := _split(tokens, signs)) > 1:
            return combine([decide(group, variables) for group in groups])
    if tokens[:1] == ["!"]:
        return decide(tokens[1:], variables).negated()
    if tokens[:1] == ["("]:
        return decide(tokens[1:-1], variables)
    given = [without_unset(token) for token in tokens]
    if any(map(first_unknown, given)):
        return UNDECIDED
    holds = _compared(given, variables)
    return UNDECIDED if holds is None else Truth(holds, is_guess=given != tokens)


def _split(tokens: list[str], signs: tuple[str, str]) -> list[list[str]]:
    groups: list[list[str]] = [[]]
    depth = 0
    for token in tokens:
        depth += {"(": 1, ")": -1}.get(token, 0)
        if token in signs and not depth:
            groups.append([])
        else:
            groups[-1].append(token)
    return groups


def _compared(tokens: list[str], variables: Variables) -> bool | None:
    match tokens:
        case [text] | ["-n", text]:
            return bool(text)
        case ["-z", text]:
            return not text
        case ["-v", name]:
            return name in variables
        case [left, sign, right] if sign in _OF_TEXT:
            return _OF_TEXT[sign](left, right)
        case [left, sign, right] if sign in _OF_NUMBERS:
            a, b = calculate(left, variables), calculate(right, variables)
            return None if first_unknown(a + b) else _OF_NUMBERS[sign](int(a), int(b))
    return None
