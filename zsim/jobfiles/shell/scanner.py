"""This module scans a script's words: their quotes, parameters and substitutions."""

import codecs
import re
from abc import ABC, abstractmethod
from functools import cache

from zsim.jobfiles.shell.budget import Budget
from zsim.jobfiles.shell.syntax import Calculation, Literal, Node, Output, Parameter, Part, Word

WORD_ENDS = " \t\n;&|<>()"
BLANK_TO_FILL = re.compile(r"<[A-Za-z][\w /.-]{0,80}\w>")
"""A template's `<path to data>` is taken as an unknown value."""
_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!-]", re.ASCII)
_BRACED_NAME = re.compile(r"([#!]?)(\w+|[@*#?$!-])", re.ASCII)
_OPERATOR = re.compile(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|[:@*]")
_SINGLE_QUOTED = re.compile(r"'([^']*)'")
_ESCAPED_STRING = re.compile(r"\$'((?:[^'\\]|\\.)*+)'", re.DOTALL)
_BACKTICKS = re.compile(r"`((?:[^`\\]|\\.)*+)`", re.DOTALL)
_ESCAPE = re.compile(r"\\(?:[abfnrtv\\'\"]|[0-3]?[0-7]{1,2}|x[0-9a-fA-F]{2})")


class ShellSyntaxError(Exception):
    """The text is not bash, or not the part of it that is read."""


def unescaped(text: str) -> str:
    """Return the text with escapes such as `\\n` replaced, as by `printf`."""
    return _ESCAPE.sub(lambda found: codecs.decode(found[0], "unicode_escape"), text)


@cache
def _plain_run(ends: str) -> re.Pattern[str]:
    return re.compile(f"(?s).[^{re.escape(ends)}\\\\'\"$`()]*")


class Scanner(ABC):
    """This moves through a text. Its subclass parses the statements within `$(...)`."""

    def __init__(self, text: str, budget: Budget) -> None:
        budget.spend(len(text))
        self.text, self.budget, self.at = text, budget, 0

    @abstractmethod
    def block(self) -> Node:
        """Parse statements up to a word that closes them, or the end of the text."""

    def take(self, token: str) -> bool:
        """Move past the token if it comes next, and return whether it did."""
        found = self.text.startswith(token, self.at)
        self.at += len(token) * found
        return found

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Move past the pattern if it comes next, and return its match."""
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def expect(self, found: object) -> None:
        """Raise a `ShellSyntaxError` unless something was found."""
        if not found:
            raise ShellSyntaxError

    def word(self, ends: str = WORD_ENDS, quoted: bool = False, nests: bool = False) -> Word:
        """Scan up to one of `ends`. If it `nests`, those count only outside parentheses."""
        start, depth, text = self.at, 0, self.text
        parts: list[Part] = []
        while self.at < len(text):
            self.budget.step()
            next_ = text[self.at]
            if next_ == "<" and ends == WORD_ENDS and (blank := self.match(BLANK_TO_FILL)):
                parts.append(Part(None, True, blank[0]))
            elif next_ in ends and not depth:
                break
            elif next_ in "$`":
                parts.append(self._expansion(quoted))
            elif next_ == "\\":
                parts += self._escape(ends, quoted)
            elif next_ == '"' and (ends or not quoted):  # A here-document keeps its quotes.
                self.at += 1
                parts += self.word('"', quoted=True).parts or [Part(Literal(""), True)]
                self.expect(self.take('"'))
            elif next_ == "'" and not quoted:
                parts.append(Part(Literal(self._needed(_SINGLE_QUOTED)[1]), True))
            else:
                depth += nests * {"(": 1, ")": -1}.get(next_, 0)
                if next_ == ")":
                    run, self.at = next_, self.at + 1
                else:
                    run = self._needed(_plain_run(ends))[0]
                parts.append(Part(Literal(run), quoted))
        return Word(parts, range(start, self.at))

    def arithmetic(self) -> Calculation | None:
        """Scan `((...))`. Return None and stay if it turns out to be two subshells."""
        start = self.at
        if self.take("(("):
            expression = self.word(")", quoted=True, nests=True)
            if self.take("))"):
                return Calculation(expression)
        self.at = start
        return None

    def subscript(self) -> Word | None:
        """Scan `[index]` if it comes next."""
        if not self.take("["):
            return None
        index = self.word("]\n")
        self.expect(self.take("]"))
        return index

    def _needed(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (found := self.match(pattern)):
            raise ShellSyntaxError
        return found

    def _escape(self, ends: str, quoted: bool) -> list[Part]:
        escaped = self.text[self.at + 1 : self.at + 2]
        self.at += 1 + len(escaped)
        keeps_backslash = quoted and escaped not in "$`\\" + ('"' if ends else "")
        return [] if escaped == "\n" else [Part(Literal("\\" * keeps_backslash + escaped), True)]

    def _expansion(self, quoted: bool) -> Part:
        start = self.at
        if not quoted and (string := self.match(_ESCAPED_STRING)):
            return Part(Literal(unescaped(string[1])), True)
        content = self._after_dollar(quoted) if self.take("$") else self._backticks()
        return Part(content, quoted, self.text[start : min(self.at, start + 200)])

    def _backticks(self) -> Output:
        text = re.sub(r"\\([$`\\])", r"\1", self._needed(_BACKTICKS)[1])
        return Output(type(self)(text, self.budget).block())

    def _after_dollar(self, quoted: bool) -> Literal | Parameter | Output | Calculation:
        if calculation := self.arithmetic():
            return calculation
        if expression := self.subscript():
            return Calculation(expression)
        if self.take("("):
            body = self.block()
            self.expect(self.take(")"))
            return Output(body)
        if self.take("{"):
            return self._braced(quoted)
        name = self.match(_NAME)
        return Parameter(name[0]) if name else Literal("$")

    def _braced(self, quoted: bool) -> Parameter:
        prefix, name = self._needed(_BRACED_NAME).groups()
        index, found = self.subscript(), self.match(_OPERATOR)
        operator = found[0] if found else ""
        divider = operator[:1] if operator == ":" or operator[:1] == "/" else ""
        is_text = quoted and operator.lstrip(":") in ("-", "=", "+", "?")  # And not a pattern.
        operands = [self.word("}" + divider, is_text)] if operator else []
        if divider and self.take(divider):
            operands.append(self.word("}"))
        self.expect(self.take("}"))
        return Parameter(name, prefix, index, operator, tuple(operands))
