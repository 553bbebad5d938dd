"""This module interprets a script's assignments and branches, and lists its commands."""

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
from zsim.jobfiles.shell.expressions import FALSE, TRUE, UNDECIDED, Truth, calculate, decide
from zsim.jobfiles.shell.syntax import first_error_line, parse_shell, parts_of, source_of
from zsim.jobfiles.shell.unknown import (
    Variables,
    computed,
    first_unknown,
    merge_branches,
    without_unset,
)
from zsim.jobfiles.shell.words import WordExpander, check_length

_MOST_STEPS = 20_000
_SHELLS = ("bash", "sh", "/bin/bash", "/bin/sh")
_SUCCEEDING = (":", "true", "echo", "printf", "cd", "mkdir", "set", "conda", "module", "ulimit")
Branch = Callable[[], object]


class Command(NamedTuple):
    """The script would start this command, with these variables set."""

    words: list[str]
    variables: Variables
    line: int
    end: int | None
    """This is the byte after its last word, or None if it was built as a string."""


@dataclass
class Script:
    """This is what interpreting a script found."""

    commands: list[Command] = field(default_factory=list)
    written: dict[str, str] = field(default_factory=dict)
    """These are the here-documents that it saves, by path."""
    reached: list[range] = field(default_factory=list)
    """These byte ranges take effect: they are in no comment and no dead branch."""
    guesses: list[int] = field(default_factory=list)
    """The conditions on these lines depend on arguments or the environment."""
    error_line: int | None = None
    """This is the first line that could not be parsed."""


class _Exit(Exception):
    """The script ran `exit`."""


class _Return(Exception):
    """A function or a sourced file ran `return`."""


def interpret(text: str, variables: Variables, sourced: Callable[[str], str | None]) -> Script:
    """Return what the script would do. `sourced` returns the text of a file that it includes."""
    interpreter = _ShellInterpreter(dict(variables), sourced)
    root = parse_shell(text)
    if root.has_error:
        interpreter.script.error_line = first_error_line(root)
    try:
        with suppress(_Exit, _Return):
            interpreter.run(root)
    except RecursionError:
        raise ScenarioError("the script is nested too deeply, or calls itself") from None
    return interpreter.script


class _ShellInterpreter:
    def __init__(self, variables: Variables, sourced: Callable[[str], str | None]) -> None:
        self.variables, self.sourced, self.script = variables, sourced, Script()
        self.expander = WordExpander(variables)
        self.functions: dict[str, tuple[Node, bool]] = {}
        self.wrapper: list[str] = []
        """These words start the current shell, such as the `srun` of `srun bash -c`."""
        self.steps, self.line, self.is_own_text = 0, 1, True

    def run(self, node: Node) -> Truth:
        self.steps += 1
        if self.steps > _MOST_STEPS:
            raise ScenarioError(f"the limit for a script is {_MOST_STEPS:,} statements")
        if self.is_own_text:
            self.line = node.start_point.row + 1
        # The method for a node is named after its type in the grammar, such as `_if_statement`.
        handler: Callable[[Node], Truth | None] = getattr(self, f"_{node.type}", self._each_part)
        return handler(node) or TRUE

    def _each_part(self, node: Node) -> Truth:
        if node.children and node.children[0].type == "((":
            value = self.expander.calculated(node)
            return UNDECIDED if first_unknown(value) else Truth(value != "0")
        return self._run_all(parts_of(node))

    def _run_all(self, nodes: Sequence[Node]) -> Truth:
        return [TRUE, *(self.run(node) for node in nodes if node.type != "comment")][-1]

    def _expand_reached(self, nodes: Sequence[Node]) -> list[str]:
        if self.is_own_text:
            self.script.reached += (range(node.start_byte, node.end_byte) for node in nodes)
        return self.expander.split(nodes)

    def _variable_assignment(self, node: Node) -> None:
        name, value = self.expander.text(node.children[0]), node.child_by_field_name("value")
        before = self.variables.get(name, []) if node.children[1].type == "+=" else []
        if value and value.type == "array":
            self.variables[name] = before + self._expand_reached(parts_of(value))
            for item in self.variables[name]:
                if pair := re.fullmatch(r"(\[.+?\])=(.*)", item):
                    self.variables[name + pair[1]] = [pair[2]]
        else:
            if value and self.is_own_text:
                self.script.reached.append(range(value.start_byte, value.end_byte))
            text = self.expander.text(value) if value else ""
            self.variables[name] = ["".join(before[:1]) + text, *before[1:]]
        check_length(self.variables[name])

    def _unset_command(self, node: Node) -> None:
        for name in self.expander.split(parts_of(node)):
            self.variables[name] = [""]

    def _function_definition(self, node: Node) -> None:
        name, body, *_ = parts_of(node)
        self.functions[source_of(name)] = body, self.is_own_text

    def _test_command(self, node: Node) -> Truth:
        return decide(self.expander.test_tokens(node)[1:-1], self.variables)

    def _negated_command(self, node: Node) -> Truth:
        return self._each_part(node).negated()

    def _list(self, node: Node) -> Truth:
        left, right = parts_of(node)[0], parts_of(node)[-1]
        first, outcomes = self.run(left), []
        if first == UNDECIDED and left.type not in ("test_command", "compound_statement", "list"):
            first = TRUE  # A program is taken to succeed.
        goes_on = first.negated() if any(c.type == "||" for c in node.children) else first
        self._branch(goes_on, lambda: outcomes.append(self.run(right)), lambda: None)
        return outcomes[0] if goes_on.holds and outcomes else first

    def _if_statement(self, node: Node) -> None:
        later = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        self._clauses([node, *later])

    def _clauses(self, clauses: list[Node]) -> None:
        if not clauses or clauses[0].type == "else_clause":
            self._run_all(clauses)
            return
        then = next((c.start_byte for c in clauses[0].children if c.type == "then"), 0)
        own = [part for part in parts_of(clauses[0]) if part not in clauses]
        self._branch(
            self._run_all([part for part in own if part.start_byte < then]),
            partial(self._run_all, [part for part in own if part.start_byte > then]),
            partial(self._clauses, clauses[1:]),
        )

    def _case_statement(self, node: Node) -> None:
        subject, *items = parts_of(node)
        self._case_items(self.expander.text(subject), items)

    def _case_items(self, subject: str, items: list[Node]) -> None:
        if not items:
            return
        values, given = items[0].children_by_field_name("value"), without_unset(subject)
        patterns = [self.expander.text(value) for value in values]
        truth = Truth(any(fnmatchcase(given, p) for p in patterns), is_guess=given != subject)
        self._branch(
            TRUE if "*" in patterns else UNDECIDED if first_unknown(subject) else truth,
            partial(self._run_all, [part for part in parts_of(items[0]) if part not in values]),
            partial(self._case_items, subject, items[1:]),
        )

    def _for_statement(self, node: Node) -> None:
        for value in self.expander.split(node.children_by_field_name("value")):
            self.variables[source_of(parts_of(node)[0])] = [value]
            self.run(parts_of(node)[-1])

    def _while_statement(self, node: Node) -> None:
        """Run a retry loop once, and skip a loop over the script's arguments."""
        if self._run_all(parts_of(node)[:-1]) == TRUE:
            self.run(parts_of(node)[-1])

    def _branch(self, truth: Truth, yes: Branch, no: Branch) -> None:
        """Take the decided branch, or else both, and make unknown what they set differently."""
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
        self._restore(merge_branches(ends[0], ends[-1], computed(f"the condition on line {line}")))

    def _restore(self, variables: Variables) -> None:
        self.variables.clear()
        self.variables.update(variables)

    def _redirected_statement(self, node: Node) -> Truth:
        body, *redirects = parts_of(node)
        redirects += [part for each in redirects for part in parts_of(each)]
        targets = [t for r in redirects if (t := r.children_by_field_name("destination"))]
        if (text := self.expander.here_document(node)) is not None:
            if targets:
                self.script.written[self.expander.text(targets[0][0])] = text
            elif source_of(body).startswith("read "):
                self.variables[source_of(body).split()[-1]] = [text]
        if body.type == "command":  # Words after a redirection's file are still arguments.
            return self._command(body, [word for target in targets for word in target[1:]])
        return self.run(body)

    def _command(self, node: Node, more: Sequence[Node] = ()) -> Truth:
        settings = [part for part in parts_of(node) if part.type == "variable_assignment"]
        own = [p for p in parts_of(node) if p not in settings and not p.type.endswith("redirect")]
        words, before = self._expand_reached([*own, *more]), dict(self.variables)
        self._run_all(settings)
        truth = self._execute(words, node.end_byte if self.is_own_text else None)
        if settings and words:
            self._restore(before)
        return truth

    def _execute(self, words: list[str], end: int | None) -> Truth:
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
