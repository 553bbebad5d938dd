"""The errors that users see."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from itertools import groupby


class ScenarioError(ValueError):
    """Bad input. `key` is dotted; `file` and `line` are set where the input came from a file."""

    def __init__(
        self, message: str, key: str | None = None, file: str | None = None, line: int | None = None
    ) -> None:
        super().__init__(message)
        self.message, self.key, self.file, self.line = message, key, file, line

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file and self.line else self.file
        return ": ".join(part for part in (place, self.key, self.message) if part)


class DeadlockError(ScenarioError):
    """A run that cannot finish, because the ranks in `absent` never join `collective`."""

    def __init__(self, message: str, collective: str = "", absent: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.collective, self.absent = collective, tuple(absent)


class Untraceable(ScenarioError):
    """A forward whose cost a trace cannot tell."""


class MissingExtra(ScenarioError):
    def __init__(self, what: str, extra: str = "") -> None:
        super().__init__(f"{what} needs an extra: pip install 'zsim[{extra}]'" if extra else what)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The nearest choice as a question, or the choices themselves when none is near."""
    choices = list(choices)
    if near := get_close_matches(word.lower(), choices, n=1):
        return f"did you mean '{near[0]}'?"
    return f"choose from {', '.join(choices[:12])}{', ...' if len(choices) > 12 else ''}"


def rank_list(ranks: Iterable[int], most: int = 4) -> str:
    """Ascending ranks as runs, such as `0-3, 8`, cut short after `most` runs."""
    runs = [[r for _, r in run] for _, run in groupby(enumerate(ranks), lambda p: p[1] - p[0])]
    text = ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else f"{r[0]}" for r in runs[:most])
    rest = sum(map(len, runs[most:]))
    return f"{text} and {rest:,} more" if rest else text


def ranks_named(ranks: Sequence[int], most: int = 4) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {rank_list(ranks, most)}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
