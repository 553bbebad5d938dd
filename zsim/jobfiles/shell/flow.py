"""This module follows a script's branches and loops.

At a condition that it cannot decide it takes both branches, and what they leave different holds
the condition's placeholder.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from zsim.jobfiles.shell import syntax
from zsim.jobfiles.shell.arithmetic import calculate
from zsim.jobfiles.shell.conditions import all_of, any_of, case_status, decide
from zsim.jobfiles.shell.state import SUCCESS, State, Status, may_be_several, status_of
from zsim.jobfiles.shell.syntax import Node
from zsim.jobfiles.shell.unknown import Variables, computed, condition, first_unknown
from zsim.jobfiles.shell.words import WordExpander

Action = Callable[[], Status]
_PLAIN = (syntax.Simple, syntax.Calculation, syntax.Test, syntax.Pipeline)


@dataclass
class Jump(Exception):
    """The script ran `exit`, `return`, `break` or `continue`, the last two through `levels`."""

    kind: str
    status: Status = SUCCESS
    levels: int = 1


class Flow(ABC):
    """This runs compound statements. Its subclass runs the commands within them."""

    def __init__(self, state: State) -> None:
        self.state, self.expander = state, WordExpander(state, self.output_of)
        self.output: list[str] = []
        self.input: str | None = None
        """This is what is left of the standard input, or None if it is not known."""
        self.launches = self._tests = 0
        self.doubts: list[str] = []
        """These open conditions stand around the current statement."""
        self._jumps: list[tuple[str, Variables, str]] = []
        """A branch of an open condition took this jump, with these variables."""

    @abstractmethod
    def command(self, node: syntax.Simple | syntax.Redirected | syntax.Function) -> Status:
        """Run a statement that is no branch and no loop."""

    @abstractmethod
    def move_to(self, span: range) -> None:
        """Note where the current statement stands."""

    def run(self, node: Node) -> Status:
        """Run any statement, and return its status."""
        self.state.budget.step(2)
        status = self._dispatch(node)
        if self.state.counts_arguments:
            status, self.state.counts_arguments = status._replace(is_guess=True), False
        self.state.status = status
        has_failed = status.code and not (status.doubt or status.is_guess or self._tests)
        if has_failed and isinstance(node, _PLAIN) and self.state.has_option("errexit"):
            raise Jump("exit", status)
        return status

    def _tested(self, node: Node) -> Status:
        """Run a statement whose failure does not end the script under `set -e`."""
        self._tests += 1
        try:
            return self.run(node)
        finally:
            self._tests -= 1

    def _dispatch(self, node: Node) -> Status:
        match node:
            case syntax.Block(statements):
                return [SUCCESS, *map(self.run, statements)][-1]
            case syntax.Chain():
                return self._chain(node)
            case syntax.Pipeline(stages):
                return self._pipeline(stages)
            case syntax.Not(body):
                return self._tested(body).negated()
            case syntax.If(test, yes, no):
                return self._branch(
                    self._tested(test), partial(self.run, yes), partial(self.run, no)
                )
            case syntax.Case(subject, items):
                self.move_to(subject.span)
                return self._case(self.expander.text(subject), node, 0) if items else SUCCESS
            case syntax.For() | syntax.While():
                return self.until_jump("break", partial(self._loop, node))
            case syntax.Test(words, span):
                self.move_to(span)
                return decide(list(self._test_tokens(words)), self.state, is_double=True)
            case syntax.Calculation(expression):
                self.move_to(expression.span)
                return self.calculation(self.expander.text(expression))
        return self.command(node)

    def calculation(self, text: str) -> Status:
        """Return the status of `((text))`."""
        if first_unknown(value := calculate(text, self.state)):
            return self.state.ask(condition(f"(({text}))", value))
        return status_of(value != "0")

    def _test_tokens(self, words: list[syntax.Word]) -> Iterator[str]:
        for before, word in zip([None, *words], words, strict=False):
            sign = before.plain if before else None
            if sign in ("=", "==", "!="):
                yield self.expander.pattern(word)
            else:
                yield self.expander.text(word, re.escape if sign == "=~" else str)

    def _chain(self, node: syntax.Chain) -> Status:
        left, right = self._tested(node.left), partial(self.run, node.right)
        if node.goes_on_after_success:
            status = self._branch(left, right, lambda: left, joins=False)
            return all_of(left, status) if left.doubt or left.is_guess else status
        status = self._branch(left, lambda: left, right, joins=False)
        return any_of(left, status) if left.doubt or left.is_guess else status

    def _case(self, subject: str, node: syntax.Case, index: int, falls: bool = False) -> Status:
        if index == len(node.items):
            return SUCCESS
        patterns, body, end = node.items[index]
        rest = partial(self._case, subject, node, index + 1)

        def chosen() -> Status:
            status = self.run(body)
            return status if end == ";;" else rest(falls=end == ";&")

        if falls:
            return chosen()
        status = case_status(subject, list(map(self.expander.pattern, patterns)), self.state)
        return self._branch(status, chosen, rest)

    def _loop(self, node: syntax.For | syntax.While) -> Status:
        return self._for(node) if isinstance(node, syntax.For) else self._while(node)

    def _for(self, node: syntax.For) -> Status:
        def one_round(value: str) -> Status:
            self.state.set(node.name, [value])
            return self.until_jump("continue", partial(self.run, node.body))

        status = SUCCESS
        for value in self.expander.split(node.words):
            if may_be_several(value) or "*" in value or "?" in value:
                unknown = computed(value)
                self._any_rounds(partial(one_round, unknown), unknown)
            else:
                status = one_round(value)
        return status

    def _while(self, node: syntax.While) -> Status:
        def one_round() -> Status:
            self.until_jump("continue", partial(self.run, node.body))
            return self._tested(node.step)

        while True:
            # A given outcome would hold in every round, so a loop's condition takes none.
            known, self.state.decisions = self.state.decisions, {}
            launches, jumps = self.launches, len(self._jumps)
            try:
                status = self._tested(node.condition)
            finally:
                self.state.decisions = known
            unknown = computed(f"the loop on line {self.state.line}")
            if status.doubt:
                return self._any_rounds(one_round, unknown)
            if status.code:
                return SUCCESS
            before = self.state.copy()
            one_round()
            # A loop that only the machine ends, or that starts the same job again, is a retry.
            if self._jumps[jumps:]:
                self.state.merge(before, unknown)
                return self._any_rounds(one_round, unknown)
            if self.state.values == before and (self.launches > launches or self.input is None):
                return SUCCESS

    def _any_rounds(self, one_round: Action, unknown: str) -> Status:
        """Run a loop of unknown length until no more variables become unknown."""
        while True:
            before, jumps = self.state.copy(), len(self._jumps)
            try:
                one_round()
            except Jump as jump:
                self._jumps.insert(jumps, (jump.kind, self.state.copy(), unknown))
            self.state.merge(before, unknown)
            if self.state.values == before:
                return SUCCESS

    def _branch(self, status: Status, yes: Action, no: Action, joins: bool = True) -> Status:
        likelier, other = (no, yes) if status.code else (yes, no)
        if not status.doubt and not status.is_guess:
            return likelier()
        before = self.state.copy()
        if not status.doubt:
            try:
                return likelier()
            except Jump as jump:
                if jump.kind != "exit" or self.launches:
                    raise
            self.state.values = before  # A script that gives up is not started that way.
            return other()
        ends: list[tuple[Status, Variables, list[str]]] = []
        jumps, output = [], self.output
        self.doubts.append(status.doubt)
        for branch in (yes, no):
            self.state.values, self.output = dict(before), []
            try:
                ends.append((branch(), self.state.values, self.output))
            except Jump as jump:
                jumps.append(jump)
                self._jumps.append((jump.kind, self.state.copy(), status.doubt))
            if text := "".join(self.output):  # Deciding the condition may make it known.
                output.append(text if may_be_several(text) else status.doubt)
        self.output = output
        self.doubts.pop()
        if not ends:
            raise jumps[0] if jumps[0].kind != "exit" else jumps[1]
        self.state.values = ends[0][1]
        self.state.merge(ends[-1][1], status.doubt)
        if not joins:  # The status is that of the chain's right side, if that comes back.
            return next((end for end, *_ in ends if end is not status), status)
        return ends[0][0] if ends[0][0] == ends[-1][0] else Status(0, status.doubt)

    def until_jump(self, kind: str, action: Action) -> Status:
        """Run the action to its end or a jump of this kind, and join the branches that jumped."""
        start = len(self._jumps)
        try:
            status = action()
        except Jump as jump:
            if jump.levels > 1 and kind == "break":
                jump.levels -= 1
                raise
            if jump.kind != kind or jump.levels > 1:
                raise
            status = jump.status
        pending, self._jumps[start:] = self._jumps[start:], []
        self.state.budget.step(len(pending))
        for each in pending:
            if each[0] == kind:
                self.state.merge(each[1], each[2])
                self.output += [each[2]] * bool(self.output)
                status = Status(0, each[2]) if kind in ("return", "exit") else status
            else:
                self._jumps.append(each)
        return status

    def in_subshell(self, action: Action) -> Status:
        """Run the action, and then undo what it assigned."""
        before, start = self.state.copy(), len(self._jumps)
        try:
            return self.until_jump("exit", action)
        except Jump as jump:
            return jump.status
        finally:
            self.state.values, self._jumps[start:] = before, []

    def captured(self, action: Action) -> str:
        """Run the action, and return what it prints."""
        outer, self.output = self.output, []
        try:
            self.state.status = action()
            return "".join(self.output)
        finally:
            self.output = outer

    def output_of(self, node: Node) -> str:
        """Return what a statement prints in a subshell."""
        spans = self.state.spans
        text = self.captured(partial(self.in_subshell, partial(self._tested, node)))
        self.state.spans = spans | self.state.spans
        return text

    def _pipeline(self, stages: list[Node]) -> Status:
        outer, earlier = self.input, SUCCESS
        try:
            for stage in stages[:-1]:
                self.input = self.output_of(stage)
                earlier = all_of(earlier, self.state.status)
            last = self.in_subshell(partial(self.run, stages[-1]))
            return (
                all_of(earlier, last) if stages[1:] and self.state.has_option("pipefail") else last
            )
        finally:
            self.input = outer
