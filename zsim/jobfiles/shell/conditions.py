"""This module decides the conditions of `test`, `[`, `[[` and `case`."""

import operator
import re
from collections.abc import Callable

from zsim.jobfiles.shell.arithmetic import calculate
from zsim.jobfiles.shell.patterns import EXTENDED, matches, search
from zsim.jobfiles.shell.state import FAILURE, OTHERS, SUCCESS, State, Status, status_of
from zsim.jobfiles.shell.unknown import computed, condition, first_unknown, without_unset

_NUMBER_TESTS: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_BINARY = (*_NUMBER_TESTS, "=", "==", "!=", "=~", "<", ">")


def all_of(one: Status, other: Status) -> Status:
    """Return the status of `one && other`."""
    if FAILURE in (one, other):
        return FAILURE
    is_settled = any(each.code and not each.doubt for each in (one, other))
    doubt = "" if is_settled else one.doubt or other.doubt
    return Status(int(bool(one.code or other.code)), doubt, one.is_guess or other.is_guess)


def any_of(one: Status, other: Status) -> Status:
    """Return the status of `one || other`."""
    return all_of(one.negated(), other.negated()).negated()


def decide(tokens: list[str], state: State, is_double: bool) -> Status:
    """Return the status of a test's expanded tokens. Only `[[`, the double one, takes patterns."""
    state.budget.step(len(tokens))
    if len(tokens) == 3 and tokens[1] in _BINARY:
        return _primary(tokens, state, is_double)
    for sign, is_or in (("||" if is_double else "-o", True), ("&&" if is_double else "-a", False)):
        if cut := _outside_parentheses(tokens, sign):
            left = decide(tokens[:cut], state, is_double)
            if left == status_of(is_or):
                return left
            return (any_of if is_or else all_of)(left, decide(tokens[cut + 1 :], state, is_double))
    if tokens[1:] and tokens[0] == "!":
        return decide(tokens[1:], state, is_double).negated()
    if tokens[2:] and tokens[0] == "(":
        return decide(tokens[1:-1], state, is_double)
    return _primary(tokens, state, is_double)


def _outside_parentheses(tokens: list[str], sign: str) -> int:
    depth = 0
    for index, token in enumerate(tokens):
        depth += {"(": 1, ")": -1}.get(token, 0)
        if index and token == sign and not depth:
            return index
    return 0


def _primary(tokens: list[str], state: State, is_double: bool) -> Status:
    """Take an unset variable as empty. That leaves a doubt, unless only emptiness is tested."""
    given, source = [without_unset(token) for token in tokens], f"[ {' '.join(tokens)} ]"
    holds = None if any(map(first_unknown, given)) else _compare(given, state, is_double)
    if holds is None:
        if "=~" in tokens:
            state.set("BASH_REMATCH", [computed(source)])
        names = [token for token in given if is_double and token.isidentifier()]
        return state.ask(condition(source, *("".join(state.own_items(n)) for n in names)))
    if given != tokens and len(tokens) == 3 and "" not in tokens:
        return state.ask(condition(source), holds)
    return status_of(holds)._replace(is_guess=given != tokens)


def _compare(tokens: list[str], state: State, is_double: bool) -> bool | None:
    match tokens:
        case []:
            return False
        case [text] | ["-n", text]:
            return bool(text)
        case ["-z", text]:
            return not text
        case ["-v", name] if name.isidentifier() and OTHERS not in state.values:
            items = state.own_items(name)
            return None if first_unknown("".join(items)) else bool(items)
        case [left, sign, right] if sign in _BINARY:
            return _binary(left, sign, right, state, is_double)
        case [sign, _] | [_, sign] if sign in _BINARY:  # An operand was empty and not quoted.
            return False
    return None


def _binary(left: str, sign: str, right: str, state: State, is_double: bool) -> bool | None:
    if sign in _NUMBER_TESTS:
        if is_double:
            left, right = calculate(left, state), calculate(right, state)
        if all(re.fullmatch(r"\s*[-+]?\d{1,19}\s*", each, re.ASCII) for each in (left, right)):
            return _NUMBER_TESTS[sign](int(left), int(right))
        return None if is_double else False
    if sign == "=~":
        if (found := search(left, right, state.budget)) is None:
            return None
        state.set("BASH_REMATCH", found)
        return bool(found)
    if sign in "<>":
        return left < right if sign == "<" else left > right
    if is_double and EXTENDED.search(right):
        return None
    return (matches(left, right, state.budget) if is_double else left == right) == (sign != "!=")


def case_status(subject: str, patterns: list[str], state: State) -> Status:
    """Return whether one of a `case` item's patterns matches."""
    status = FAILURE
    for pattern in patterns:
        one = SUCCESS if pattern == "*" else _primary([subject, "==", pattern], state, True)
        status = any_of(status, one)
    return status
