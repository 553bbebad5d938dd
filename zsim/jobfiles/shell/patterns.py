"""This module matches the shell's patterns and regular expressions, within the budget."""

import re
import warnings
from fnmatch import fnmatchcase
from math import comb

from zsim.jobfiles.shell.budget import Budget

EXTENDED = re.compile(r"[@!+*?]\(")
"""Such a pattern, as in `+(a|b)`, is not followed."""
_MOST_TRIES = 200_000
_CLASSES = {
    **{"digit": "0-9", "alpha": "a-zA-Z", "alnum": "a-zA-Z0-9", "upper": "A-Z", "lower": "a-z"},
    **{"space": " \t\n", "blank": " \t"},
}


def _without_classes(pattern: str) -> str:
    return re.sub(r"\[:(\w+):\]", lambda found: _CLASSES.get(found[1], found[0]), pattern)


def matches(text: str, pattern: str, budget: Budget) -> bool:
    """Return whether the whole text matches a pattern such as `*.json`."""
    budget.step(1 + len(pattern) // 2)
    budget.spend(len(text) * len(pattern))
    with warnings.catch_warnings(action="ignore"):
        return fnmatchcase(text, _without_classes(pattern).replace("[^", "[!"))


def search(text: str, pattern: str, budget: Budget) -> list[str] | None:
    """Return a regex's match and groups, or an empty list. None means that it is not followed."""
    budget.step(10 + len(pattern))
    repeats, choices = (sum(map(pattern.count, signs)) for signs in ("*+{", "?|"))
    # Python backtracks, so a pattern that could take long is not tried.
    if re.search(r"\)[*+{]|\\[\d<>]|\{\d{3}|\(\?", pattern) or repeats > 20:
        return None
    ways = 2 ** (choices if "?" in pattern or "(" in pattern else 0)
    if (tries := comb(len(text) + repeats, repeats) * ways) > _MOST_TRIES:
        return None
    budget.spend(tries + len(text) * (len(pattern) + repeats * len(text)))
    try:
        with warnings.catch_warnings(action="ignore"):
            found = re.search(_without_classes(pattern), text)
    except (re.error, OverflowError):
        return None
    return [found[0], *found.groups("")] if found else []


def trimmed(text: str, operator: str, pattern: str, budget: Budget) -> str:
    """Return `${text#pattern}`, or the same with `##`, `%` or `%%`."""
    cuts = range(len(text) + 1)
    for cut in reversed(cuts) if operator in ("##", "%") else cuts:
        gone, kept = (text[:cut], text[cut:]) if "#" in operator else (text[cut:], text[:cut])
        if matches(gone, pattern, budget):
            return kept
    return text


def replaced(text: str, operator: str, pattern: str, new: str, budget: Budget) -> str:
    """Return `${text/pattern/new}`, or the same with `//`, `/#` or `/%`."""
    if operator in ("/#", "/%"):
        kept = trimmed(text, operator[1] * 2, pattern, budget)
        if pattern and kept == text:
            return text
        return new + kept if operator == "/#" else kept + new
    if not {*pattern} & {*"*?["}:
        budget.spend(text.count(pattern) * len(new))
        return text.replace(pattern, new, 1 if operator == "/" else -1) if pattern else text
    done = ""
    while text:
        most = len(text) if "*" in pattern else min(len(text), len(pattern))
        size = next((n for n in range(most, 0, -1) if matches(text[:n], pattern, budget)), 0)
        budget.spend(len(done) + len(text) + len(new))
        done, text = done + (new if size else text[0]), text[size or 1 :]
        if size and operator == "/":
            break
    return done + text
