"""This module expands quotes and variables, and splits words, as bash does."""

import glob
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from zsim.jobfiles.shell.arithmetic import calculate
from zsim.jobfiles.shell.patterns import EXTENDED, replaced, trimmed
from zsim.jobfiles.shell.state import ARGUMENTS, State, may_be_several
from zsim.jobfiles.shell.syntax import Calculation, Literal, Node, Output, Parameter, Part, Word
from zsim.jobfiles.shell.unknown import computed, first_unknown, is_unknown, unset, without_unset

_BRACES = re.compile(r"\{(?:([^{},]*+,[^{}]*+)|(-?[1-9]\d{0,8}|0)\.\.(\d{1,9}))\}")
_CASES: dict[str, Callable[[str], str]] = {
    ",,": str.lower,
    "^^": str.upper,
    ",": lambda text: text[:1].lower() + text[1:],
    "^": lambda text: text[:1].upper() + text[1:],
}


class _Piece(NamedTuple):
    text: str
    is_quoted: bool
    splits: bool = False
    starts_word: bool = False


def fields(text: str, separators: str, most: int = 0) -> list[str]:
    """Return the text split at `$IFS`, at `most` so many times unless that is 0."""
    blanks = "".join(c for c in " \t\n" if c in separators)
    others = re.escape("".join(c for c in separators[:20] if c not in blanks))
    around = f"[{blanks}]*+" if blanks else ""
    forms = [f"{around}[{others}]{around}"] * bool(others) + [f"[{blanks}]+"] * bool(blanks)
    return re.split("|".join(forms), text, maxsplit=most) if forms else [text]


class WordExpander:
    """This turns words into strings. `output_of` returns what a statement prints."""

    def __init__(self, state: State, output_of: Callable[[Node], str]) -> None:
        self.state, self.output_of = state, output_of

    def split(self, words: Iterable[Word]) -> list[str]:
        """Return the arguments that these words of a command or an array become."""
        return [each for word in words for one in self._unbraced(word) for each in self._split(one)]

    def text(self, word: Word, escape: Callable[[str], str] = str) -> str:
        """Return a word expanded but not split, with `escape` applied to what is quoted."""
        return "".join(
            " " * piece.starts_word + (escape(piece.text) if piece.is_quoted else piece.text)
            for piece in self._pieces(word)
        )

    def pattern(self, word: Word) -> str:
        """Return a word as a pattern, in which quoted characters stand for themselves."""
        return self.text(word, glob.escape)

    def _unbraced(self, word: Word) -> Iterator[Word]:
        """Expand `{a,b}` and `{1..4}`."""
        for index, (content, is_quoted, _) in enumerate(word.parts):
            text = content.text if isinstance(content, Literal) and not is_quoted else ""
            if found := _BRACES.search(text):
                choices: Iterable[object] = (found[1] or "").split(",")
                if not found[1]:
                    step = 1 if int(found[2]) <= int(found[3]) else -1
                    choices = range(int(found[2]), int(found[3]) + step, step)
                for choice in choices:
                    self.state.budget.step(len(word.parts))
                    self.state.budget.spend(len(text))
                    parts = [*word.parts]
                    own = f"{text[: found.start()]}{choice}{text[found.end() :]}"
                    parts[index] = Part(Literal(own), False)
                    yield from self._unbraced(word._replace(parts=parts))
                return
        plain = "".join(
            p.content.text for p in word.parts if isinstance(p.content, Literal) and not p.is_quoted
        )
        is_other = "{" in plain and "}" in plain and (".." in plain or "," in plain)
        yield word._replace(parts=[Part(None, False, plain)]) if is_other else word

    def _split(self, word: Word) -> list[str]:
        words: list[list[str]] = []
        is_open, separators = False, self.state.separators
        for text, is_quoted, splits, starts_word in self._pieces(word):
            if splits:
                self.state.budget.step(sum(map(text.count, separators[:20])) // 8)
            items = fields(text, separators) if splits else [text]
            for number, item in enumerate(items):
                is_open = is_open and not (number or starts_word)
                if is_open:
                    words[-1].append(item)
                elif item or is_quoted or 0 < number < len(items) - 1:
                    words.append([item])
                    is_open = True
        return ["".join(each) for each in words]

    def _pieces(self, word: Word) -> Iterator[_Piece]:
        for part in word.parts:
            self.state.budget.step()
            content, is_quoted, source = part
            match content:
                case Literal(text):
                    self.state.budget.spend(len(text))
                    yield _Piece(text, is_quoted)
                    continue
                case Parameter():
                    yield from self._parameter(content, part)
                    continue
                case Output(body):
                    text = self.output_of(body).rstrip("\n")
                    text = computed(source, text) if may_be_several(text) else text
                case Calculation(expression):
                    text = calculate(self.text(expression), self.state)
                case None:
                    text = computed(source)
            yield _Piece(text, is_quoted, not is_quoted)

    def _parameter(self, parameter: Parameter, part: Part) -> Iterator[_Piece]:
        name, _, subscript, operator, operands = parameter
        index = name if name in "@*" else self.text(subscript) if subscript else None
        items = self._prefixed(parameter, index, part.source)
        if operator.lstrip(":") in ("-", "=", "+", "?"):
            is_set = any(map(without_unset, items)) or ("" in items and ":" not in operator)
            if "+" in operator and is_unknown(given := without_unset("".join(items))):
                items = [computed(part.source, given)]
            elif "+" in operator and not is_set:
                items = [""] * (index != "@")
            elif "=" in operator and not is_set:
                self.state.set(name, items := [self.text(operands[0])])
            elif "+" in operator or ("-" in operator and not is_set):
                yield _Piece("", part.is_quoted)
                for piece in self._pieces(operands[0]):
                    yield piece._replace(splits=not piece.is_quoted)
                return
        elif operator:
            items = self._modified(items, parameter, index in ("@", "*"), part.source)
        if index != "@" and (part.is_quoted or index != "*"):
            items = [self.state.separators[:1].join(items)]
        self.state.budget.step(len(items) // 2)
        for number, item in enumerate(items):
            yield _Piece(item, part.is_quoted, not part.is_quoted, number > 0)

    def _prefixed(self, parameter: Parameter, index: str | None, source: str) -> list[str]:
        name, prefix, is_all = parameter.name, parameter.prefix, index in ("@", "*")
        items = self._items(name, index, source)
        if not prefix:
            return items
        if any(is_unknown(item) or (first_unknown(item) and not is_all) for item in items):
            return [computed(source, *items)]
        if prefix == "#":
            return [str(len(items) if is_all else len("".join(items)))]
        if is_all and self.state.has_attribute(name, "A"):
            return self.state.items(name)[::2]
        if is_all:
            return list(map(str, range(len(items))))
        target = "".join(items)
        is_name = target.isidentifier() or target.isdigit()
        return self._items(target, None, source) if is_name else [computed(source)]

    def _items(self, name: str, index: str | None, source: str) -> list[str]:
        state = self.state
        if name == "?":
            return [state.status.doubt or str(state.status.code)]
        if name in "$!-":
            return [computed(f"${name}")]
        if name in "@*#" or (name.isascii() and name.isdigit() and len(name) < 5):
            return self._arguments(name, source)
        items = state.items(name)
        if index is None:
            return items[:1]
        if state.has_attribute(name, "A") and len(items) % 2 == 0:
            if index in ("@", "*"):  # Their order is that of bash's hash table.
                return items[1::2] if len(items) <= 2 else [computed(source)]
            if first_unknown(index):
                return [computed(source, index)]
            return [
                value for key, value in zip(items[::2], items[1::2], strict=True) if key == index
            ]
        if index in ("@", "*"):
            return items
        position = calculate(index, state)
        if first_unknown(position) or any(map(is_unknown, items)):
            return [computed(source, position, *items)]
        return items[int(position) :][:1]

    def _arguments(self, name: str, source: str) -> list[str]:
        items = self.state.items(ARGUMENTS)
        if name in "@*":
            return items
        if int(name.replace("#", "1")) == 0:
            return [computed("$0")]
        if len(items) == 1 and may_be_several(items[0]) and name != "1":
            return [computed(source, *items)]
        is_top = "-called" not in self.state.values
        if name == "#":
            self.state.counts_arguments = is_top and not items
            return [str(len(items))]
        return items[int(name) - 1 :][:1] or [unset(name)] * is_top

    def _modified(self, items: list[str], of: Parameter, is_all: bool, source: str) -> list[str]:
        """Return the items after an operator, as in `${x%.*}`, `${x/a/b}` or `${x:1:2}`."""
        operator, budget = of.operator, self.state.budget
        if operator == ":":
            operands = [calculate(self.text(each), self.state) for each in of.operands]
        else:
            operands = [self.pattern(of.operands[0]), *map(self.text, of.operands[1:])]
        is_followed = "&" not in "".join(operands[1:]) and not EXTENDED.search(operands[0])
        if any(map(first_unknown, [*items, *operands])) or not is_followed:
            return [computed(source, *items, *operands)]
        if operator == ":":
            start, *length = map(int, operands)
            end = length[0] if length else None
            if is_all:
                return ([computed("$0")] * (of.name in "@*") + items)[start:][:end]
            return [item[start:][:end] for item in items]
        budget.step(len(items))
        if operator[0] in "#%":
            return [trimmed(item, operator, operands[0], budget) for item in items]
        if operator[0] == "/":
            new = "".join(operands[1:])
            return [replaced(item, operator, operands[0], new, budget) for item in items]
        if operator in _CASES and not operands[0]:
            return list(map(_CASES[operator], items))
        return [computed(source)]
