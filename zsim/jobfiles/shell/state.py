"""This module holds a script's variables, and the outcomes of its conditions."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from zsim.jobfiles.shell.budget import Budget
from zsim.jobfiles.shell.unknown import Variables, computed, first_unknown, unset, without_unset

ARGUMENTS, OTHERS = "@", "every other"
"""These entries hold the positional arguments, and what any variable without an entry may hold."""
_ON_THE_MACHINE = re.compile(
    r"HOME|PATH|USER|PWD|SHELL|E?UID|HOST(NAME|TYPE)|OSTYPE|BASH\w*|RANDOM|SECONDS|LINENO|PIPESTATUS"
)
"""These are always set, to values that are not known."""
_ENTRY_BYTES = 8


class Status(NamedTuple):
    """This is a command's exit status, as far as it can be known."""

    code: int
    """This is the likelier status if there is doubt."""
    doubt: str = ""
    """This is the placeholder of the condition that only running the script would decide."""
    is_guess: bool = False
    """If true, it follows from there being no arguments and an empty environment."""

    def negated(self) -> "Status":
        """Return the opposite status."""
        return self._replace(code=int(not self.code))


SUCCESS, FAILURE = Status(0), Status(1)


def status_of(holds: object) -> Status:
    """Return success if the value is true, and else failure."""
    return SUCCESS if holds else FAILURE


class State:
    """These are the variables. An attribute is an entry too, such as `-x NAME` for `export`."""

    def __init__(self, budget: Budget, decisions: Mapping[str, bool]) -> None:
        self.budget, self.decisions = budget, decisions
        self.values: Variables = {}
        self.status, self.line = SUCCESS, 1
        self.counts_arguments = False
        """If true, the current statement has read `$#`, which is taken to be 0."""
        self.conditions: dict[str, tuple[int, bool]] = {}
        """Each open condition that was met has its line and its likelier outcome."""
        self.spans: set[range] = set()
        """These parts of the script's text went into the current statement."""
        self.sources: dict[str, set[range]] = {}
        """These parts went into each variable."""

    def ask(self, condition: str, likelier: bool = True) -> Status:
        """Return the outcome of a condition that the machine decides, unless it is given."""
        self.conditions.setdefault(condition, (self.line, likelier))
        if condition in self.decisions:
            return status_of(self.decisions[condition])
        return Status(int(not likelier), condition)

    def items(self, name: str) -> list[str]:
        """Return a variable's items. Those of an associative array alternate with their keys."""
        otherwise = computed(f"${name}") if _ON_THE_MACHINE.fullmatch(name) else unset(name)
        items = self.values.get(name, self.values.get(OTHERS, [otherwise]))
        self.budget.spend(_ENTRY_BYTES * (len(items) + len(self.sources.get(name, ()))))
        self.budget.spend(sum(map(len, items)))
        self.spans.update(self.sources.get(name, ()))
        return items

    def own_items(self, name: str) -> list[str]:
        """Return the items that the script itself gave a variable, to add to them."""
        return self.items(name) if name in self.values else []

    def text(self, name: str) -> str:
        """Return a variable's first item, or an empty string."""
        return "".join(self.items(name)[:1])

    def set(self, name: str, items: list[str]) -> None:
        """Assign to a variable, unless it is read-only."""
        if self.has_attribute(name, "r"):
            return
        if self.has_attribute(name, "l") or self.has_attribute(name, "u"):
            items = [computed(f"${name}")]
        self.budget.spend(_ENTRY_BYTES * (len(items) + len(self.spans)))
        self.values[name] = items
        self.sources.setdefault(name, set()).update(self.spans)
        if self.has_option("allexport"):
            self.values[f"-x {name}"] = ["on"]

    def has_attribute(self, name: str, letter: str) -> bool:
        """Return whether `declare` or its like gave the variable this attribute."""
        return f"-{letter} {name}" in self.values

    def has_option(self, name: str) -> bool:
        """Return whether `set -o name` is surely in force."""
        return self.values.get(f"-o {name}") == ["on"]

    def exported(self) -> Variables:
        """Return the variables that a program sees."""
        names = [name[3:] for name in self.copy() if name.startswith("-x ")]
        return {name: self.items(name) for name in names if name in self.values}

    @property
    def separators(self) -> str:
        """Return the characters at which words are split."""
        stated = "".join(self.values.get("IFS", [" \t\n"]))
        return " \t\n" if first_unknown(stated) else stated

    def forget_all(self, source: str) -> None:
        """Make every variable unknown, since `source` may have set any."""
        for name in filter(str.isidentifier, self.copy()):
            self.values[name] = [computed(source)]
        self.values[OTHERS] = [computed(source)]

    def copy(self) -> Variables:
        """Return the variables as they are now."""
        self.budget.spend(_ENTRY_BYTES * len(self.values))
        return dict(self.values)

    def merge(self, other: Variables, unknown: str) -> None:
        """Give `unknown` to each variable that `other` has another value for."""
        self.budget.step(len(other) // 10)
        for name in self.values | other:
            if self.values.get(name) != other.get(name):
                self.values[name] = [unknown]


def may_be_several(item: str) -> bool:
    """Return whether an array's item is unknown, so that it may stand for any number of them."""
    return bool(first_unknown(without_unset(item)))
