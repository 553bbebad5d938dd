"""Follows a script's assignments and branches, and lists the commands that it would start."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from tree_sitter import Node

from zsim.io.errors import ScenarioError
from zsim.jobfiles.shell.arithmetic import Variables, calculate
from zsim.jobfiles.shell.conditions import FALSE, TRUE, UNDECIDED, Truth, decide, tokens_of
from zsim.jobfiles.shell.merging import merged
from zsim.jobfiles.shell.syntax import first_fault, parse_shell, parts_of, source_of
from zsim.jobfiles.shell.unknown import computed, first_unknown, without_unset
from zsim.jobfiles.shell.words import Words, check_length

_MOST_STEPS = 20_000
_SHELLS = ("bash", "sh", "/bin/bash", "/bin/sh")
_SUCCEEDING = (":", "true", "echo", "printf", "cd", "mkdir", "set", "conda", "module", "ulimit")
Branch = Callable[[], object]


class Command(NamedTuple):
    words: list[str]
    variables: Variables
    line: int
    end: int | None
    """The byte after its last word, unless it was put together as a string."""


@dataclass
class Script:
    commands: list[Command] = field(default_factory=list)
    written: dict[str, str] = field(default_factory=dict)
    """The here-documents that it saves, by path."""
    reached: list[range] = field(default_factory=list)
    """The bytes of the words and assignments that count: no comment, no branch not taken."""
    guesses: list[int] = field(default_factory=list)
    """Lines of the conditions that arguments or the environment could turn."""
    fault: int | None = None
    """The first line that could not be parsed."""


class _Exit(Exception):
    pass


class _Return(Exception):
    pass


def follow(text: str, variables: Variables, sourced: Callable[[str], str | None]) -> Script:
    """`sourced` gives the text of a file that the script includes, if it is there."""
    reader = _Reader(dict(variables), sourced)
    root = parse_shell(text)
    if root.has_error:
        reader.script.fault = first_fault(root)
    try:
        with suppress(_Exit, _Return):
            reader.run(root)
    except RecursionError:
        raise ScenarioError("the script is nested too deeply, or calls itself") from None
    return reader.script


class _Reader:
    def __init__(self, variables: Variables, sourced: Callable[[str], str | None]) -> None:
        self.variables, self.sourced, self.script = variables, sourced, Script()
        self.words = Words(variables)
        self.functions: dict[str, tuple[Node, bool]] = {}
        self.wrapper: list[str] = []
        """What starts the current shell, such as the `srun` of `srun bash -c`."""
        self.steps, self.line, self.is_own_text = 0, 1, True

    def run(self, node: Node) -> Truth:
        self.steps += 1
        if self.steps > _MOST_STEPS:
            raise ScenarioError(f"the limit for a script is {_MOST_STEPS:,} statements")
        if self.is_own_text:
            self.line = node.start_point.row + 1
        handler: Callable[[Node], Truth | None] = getattr(self, f"_{node.type}", self._each_part)
        return handler(node) or TRUE

    def _each_part(self, node: Node) -> Truth:
        if node.children and node.children[0].type == "((":
            value = self.words.calculated(node)
            return UNDECIDED if first_unknown(value) else Truth(value != "0")
        return self._in_turn(parts_of(node))

    def _in_turn(self, nodes: Sequence[Node]) -> Truth:
        return [TRUE, *(self.run(node) for node in nodes if node.type != "comment")][-1]

    def _reach(self, nodes: Sequence[Node]) -> list[str]:
        if self.is_own_text:
            self.script.reached += (range(node.start_byte, node.end_byte) for node in nodes)
        return self.words.split(nodes)

    def _variable_assignment(self, node: Node) -> None:
        name, value = self.words.text(node.children[0]), node.child_by_field_name("value")
        before = self.variables.get(name, []) if node.children[1].type == "+=" else []
        if value and value.type == "array":
            self.variables[name] = before + self._reach(parts_of(value))
            for item in self.variables[name]:
                if pair := re.fullmatch(r"(\[.+?\])=(.*)", item):
                    self.variables[name + pair[1]] = [pair[2]]
        else:
            if value and self.is_own_text:
                self.script.reached.append(range(value.start_byte, value.end_byte))
            text = self.words.text(value) if value else ""
            self.variables[name] = ["".join(before[:1]) + text, *before[1:]]
        check_length(self.variables[name])

    def _unset_command(self, node: Node) -> None:
        for name in self.words.split(parts_of(node)):
            self.variables[name] = [""]

    def _function_definition(self, node: Node) -> None:
        self.functions[source_of(parts_of(node)[0])] = (
            parts_of(node)[1],
            self.is_own_text,
        )

    def _test_command(self, node: Node) -> Truth:
        return decide(tokens_of(node, self.words)[1:-1], self.variables)

    def _negated_command(self, node: Node) -> Truth:
        return self._each_part(node).negated()

    def _list(self, node: Node) -> Truth:
        left, right = parts_of(node)[0], parts_of(node)[-1]
        first, outcomes = self.run(left), []
        if first == UNDECIDED and left.type not in ("test_command", "compound_statement", "list"):
            first = TRUE  # A program is taken to succeed.
        goes_on = first.negated() if any(c.type == "||" for c in node.children) else first
        self._choose(goes_on, lambda: outcomes.append(self.run(right)), lambda: None)
        return outcomes[0] if goes_on.holds and outcomes else first

    def _if_statement(self, node: Node) -> None:
        later = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        self._clauses([node, *later])

    def _clauses(self, clauses: list[Node]) -> None:
        if not clauses or clauses[0].type == "else_clause":
            self._in_turn(clauses)
            return
        then = next((c.start_byte for c in clauses[0].children if c.type == "then"), 0)
        own = [part for part in parts_of(clauses[0]) if part not in clauses]
        self._choose(
            self._in_turn([part for part in own if part.start_byte < then]),
            partial(self._in_turn, [part for part in own if part.start_byte > then]),
            partial(self._clauses, clauses[1:]),
        )

    def _case_statement(self, node: Node) -> None:
        subject, *items = parts_of(node)
        self._case_items(self.words.text(subject), items)

    def _case_items(self, subject: str, items: list[Node]) -> None:
        if not items:
            return
        values, given = items[0].children_by_field_name("value"), without_unset(subject)
        patterns = [self.words.text(value) for value in values]
        truth = Truth(any(fnmatchcase(given, p) for p in patterns), is_guess=given != subject)
        self._choose(
            TRUE if "*" in patterns else UNDECIDED if first_unknown(subject) else truth,
            partial(self._in_turn, [part for part in parts_of(items[0]) if part not in values]),
            partial(self._case_items, subject, items[1:]),
        )

    def _for_statement(self, node: Node) -> None:
        for value in self.words.split(node.children_by_field_name("value")):
            self.variables[source_of(parts_of(node)[0])] = [value]
            self.run(parts_of(node)[-1])

    def _while_statement(self, node: Node) -> None:
        """One turn of a loop that retries; none of a loop over the script's arguments."""
        if self._in_turn(parts_of(node)[:-1]) == TRUE:
            self.run(parts_of(node)[-1])

    def _choose(self, truth: Truth, yes: Branch, no: Branch) -> None:
        """Takes the decided branch. Otherwise, what the two set differently becomes unknown."""
        first, second = (no, yes) if truth.holds is False else (yes, no)
        if truth.holds is not None and not truth.is_guess:
            first()
            return
        before, line, ends = dict(self.variables), self.line, []
        for branch in (first, second):
            self._restore(before)
            with suppress(_Exit, _Return):  # A branch that gives up is not the user's.
                branch()
                ends.append(dict(self.variables))
            if ends and truth.is_guess:
                if branch is first and line not in self.script.guesses:
                    self.script.guesses.append(line)
                break
        if not ends:
            raise _Exit
        self._restore(merged(ends[0], ends[-1], computed(f"the condition on line {line}")))

    def _restore(self, variables: Variables) -> None:
        self.variables.clear()
        self.variables.update(variables)

    def _redirected_statement(self, node: Node) -> Truth:
        body, *redirects = parts_of(node)
        redirects += [part for each in redirects for part in parts_of(each)]
        targets = [t for r in redirects if (t := r.children_by_field_name("destination"))]
        if (text := self.words.here_document(node)) is not None:
            if targets:
                self.script.written[self.words.text(targets[0][0])] = text
            elif source_of(body).startswith("read "):
                self.variables[source_of(body).split()[-1]] = [text]
        if body.type == "command":  # Words after a redirection's file are still arguments.
            return self._command(body, [word for target in targets for word in target[1:]])
        return self.run(body)

    def _command(self, node: Node, more: Sequence[Node] = ()) -> Truth:
        settings = [part for part in parts_of(node) if part.type == "variable_assignment"]
        own = [p for p in parts_of(node) if p not in settings and not p.type.endswith("redirect")]
        words, before = self._reach([*own, *more]), dict(self.variables)
        self._in_turn(settings)
        truth = self._start(words, node.end_byte if self.is_own_text else None)
        if settings and words:
            self._restore(before)
        return truth

    def _start(self, words: list[str], end: int | None) -> Truth:
        match words:
            case ["exit" | "return" as name, *_]:
                raise _Exit if name == "exit" else _Return
            case ["shift"]:
                self._set_arguments(self.variables.get("@", [])[1:])
            case ["false"]:
                return FALSE
            case ["test", *rest]:
                return decide(rest, self.variables)
            case ["let", *rest]:
                calculate(",".join(rest), self.variables)
            case ["eval", *rest]:
                self._run_text(" ".join(rest))
            case ["source" | ".", path, *_]:
                self._run_text(self.sourced(path) or "")
            case [name, *rest] if name in self.functions:
                self._call(name, rest)
            case [name, *_] if name not in _SUCCEEDING:
                return self._external(words, end)
        return TRUE

    def _external(self, words: list[str], end: int | None) -> Truth:
        outer = self.wrapper
        for index, (shell, flag) in enumerate(pairwise(words[:-1])):
            if shell in _SHELLS and re.fullmatch(r"-\w*c", flag):
                self.wrapper = outer + words[:index]
                self._run_text(words[index + 2])
                self.wrapper = outer
                return UNDECIDED
        self.script.commands.append(Command(outer + words, dict(self.variables), self.line, end))
        return UNDECIDED

    def _run_text(self, text: str) -> None:
        self._run_elsewhere(parse_shell(text), is_own_text=False)

    def _run_elsewhere(self, node: Node, is_own_text: bool) -> None:
        was_own, self.is_own_text = self.is_own_text, is_own_text
        try:
            with suppress(_Return):
                self.run(node)
        finally:
            self.is_own_text = was_own

    def _call(self, name: str, arguments: list[str]) -> None:
        outer = self.variables.get("@", [])
        self._set_arguments(arguments)
        self._run_elsewhere(*self.functions[name])
        self._set_arguments(outer)

    def _set_arguments(self, arguments: list[str]) -> None:
        self._restore({name: value for name, value in self.variables.items() if not name.isdigit()})
        self.variables.update({str(n): [word] for n, word in enumerate(arguments, 1)})
        self.variables["@"] = arguments
