"""The errors that users see, and the phrases that messages share."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from itertools import groupby


class ScenarioError(ValueError):
    """The input is bad. `key` is dotted, and `file` and `line` say where it was read."""

    def __init__(
        self, message: str, key: str | None = None, file: str | None = None, line: int | None = None
    ) -> None:
        super().__init__(message)
        self.message, self.key, self.file, self.line = message, key, file, line

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file and self.line else self.file
        return ": ".join(part for part in (place, self.key, self.message) if part)


class DeadlockError(ScenarioError):
    """A run cannot finish, because the ranks in `absent` never join `collective`."""

    def __init__(self, message: str, collective: str = "", absent: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.collective, self.absent = collective, tuple(absent)


class Untraceable(ScenarioError):
    """A trace cannot tell what the model's forward costs."""


class MissingExtra(ScenarioError):
    """A feature needs one of zsim's optional dependencies."""

    def __init__(self, what: str, extra: str = "") -> None:
        super().__init__(f"{what} needs an extra: pip install 'zsim[{extra}]'" if extra else what)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return the nearest choice as a question, or the choices themselves if none is near."""
    choices = list(choices)
    if near := get_close_matches(word.lower(), choices, n=1):
        return f"did you mean '{near[0]}'?"
    return f"choose from {', '.join(choices[:12])}{', ...' if len(choices) > 12 else ''}"


def rank_list(ranks: Iterable[int], most: int = 4) -> str:
    """Return ascending ranks as ranges, such as `0-3, 8`, cut short after `most` ranges."""
    runs = [[r for _, r in run] for _, run in groupby(enumerate(ranks), lambda p: p[1] - p[0])]
    text = ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else f"{r[0]}" for r in runs[:most])
    rest = sum(map(len, runs[most:]))
    return f"{text} and {rest:,} more" if rest else text


def ranks_named(ranks: Sequence[int], most: int = 4) -> str:
    """Return `rank 3` or `ranks 0-3, 8`."""
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {rank_list(ranks, most)}"


def nodes_named(nodes: Sequence[int], most: int = 4) -> str:
    """Return `node 3` or `nodes 0-3, 8`."""
    return f"{'node' if len(nodes) == 1 else 'nodes'} {rank_list(nodes, most)}"


def counted(count: int, noun: str) -> str:
    """Return the count with its noun, in the plural unless it is 1."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def printable(text: str) -> str:
    """Return the text with control characters spelt out, so that it cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
