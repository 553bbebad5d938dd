"""This module interprets a script's commands, and lists those that launch a job."""

import re
from bisect import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import PurePosixPath
from typing import NamedTuple

from zsim.io.errors import ScenarioError
from zsim.jobfiles.shell import assignments, syntax
from zsim.jobfiles.shell.budget import Budget
from zsim.jobfiles.shell.conditions import decide
from zsim.jobfiles.shell.flow import Flow, Jump
from zsim.jobfiles.shell.parser import DECLARATIONS, parse_shell
from zsim.jobfiles.shell.programs import printed
from zsim.jobfiles.shell.state import ARGUMENTS, FAILURE, SUCCESS, State, Status, status_of
from zsim.jobfiles.shell.unknown import (
    RESERVED,
    Variables,
    computed,
    condition,
    first_condition,
    first_unknown,
    is_unknown,
    readable,
    without_unset,
)

_SHELLS = ("bash", "sh")
_STARTERS = (*_SHELLS, "srun", "mpirun", "nohup", "env", "python", "python3")
_TALKING = ("logger", "mail", "curl", "git", "grep", "pgrep", "pkill", "sed")
_SUCCEEDING = (":", "true", "conda", "module", "ulimit", "sleep", "wait", "trap")
_SETS_UP_SOFTWARE = re.compile(
    r"activate|conda|mamba|bashrc|profile|lmod|modules?\b|set_?env\.sh|setvars|setup-env|cargo|pyenv"
)
"""A file or a hook of such a name puts programs on the path, and sets nothing of the job's."""
_CHANGES_THE_LANGUAGE = {"nocasematch", "lastpipe", "expand_aliases"}
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


class Command(NamedTuple):
    """The script would start this command, with these variables exported."""

    words: list[str]
    variables: Variables
    line: int
    end: int | None
    """This is the place after its last word, or None if it was built as a string."""
    spans: set[range]
    """These parts of the script's text went into it."""
    conditions: tuple[str, ...]
    """It stands under these open conditions."""


@dataclass
class Script:
    """This is what interpreting a script found."""

    decisions: dict[str, bool]
    """These outcomes of conditions were given."""
    launches: list[Command] = field(default_factory=list)
    written: dict[str, str] = field(default_factory=dict)
    """These are the texts that it saves, by path."""
    conditions: dict[str, tuple[int, bool]] = field(default_factory=dict)
    """The placeholder of each open condition has its line and its likelier outcome."""
    hiding: list[str] = field(default_factory=list)
    """These open conditions decide which program a command starts."""
    lost_flags: dict[int, str] = field(default_factory=dict)
    """On these lines a flag stands where a command should."""
    exit_line: int | None = None
    """The script ends on this line, before its last."""
    unread_line: int | None = None
    """This is the first line that could not be parsed, or that changes the shell's rules."""


class Shell:
    """This interprets one script, as often as asked, within one budget.

    `sourced` returns the text of a file that the script includes or starts, or None, and
    `is_launch` says whether a command's words start a job.
    """

    def __init__(
        self,
        text: str,
        variables: Variables,
        sourced: Callable[[str], str | None],
        is_launch: Callable[[list[str]], bool],
    ) -> None:
        self.text, self.variables = RESERVED.sub("?", text), variables
        self.sourced, self.is_launch, self.budget = sourced, is_launch, Budget()
        self.line_ends = [found.start() for found in re.finditer("\n", text)]
        self._conditions: dict[str, tuple[int, bool]] = {}
        self._trees: dict[str, tuple[syntax.Node, int | None]] = {}

    def parse(self, text: str) -> tuple[syntax.Node, int | None]:
        """Return a text's statements, and the place from which it could not be parsed."""
        if text not in self._trees:
            self._trees[text] = parse_shell(text, self.budget)
        return self._trees[text]

    def interpret(self, decisions: Mapping[str, bool]) -> Script:
        """Return what the script would do if these conditions had these outcomes."""
        state = State(self.budget, decisions)
        state.conditions = self._conditions
        interpreter = _Interpreter(self, state)
        try:
            interpreter.run_text(self.text, is_own=True)
        except Jump:
            interpreter.script.exit_line = interpreter.state.line
        except RecursionError:
            raise ScenarioError("the script is nested too deeply, or calls itself") from None
        return interpreter.script


def _environment(variables: Variables) -> Variables:
    return variables | {f"-x {name}": ["on"] for name in variables} | {ARGUMENTS: []}


class _Interpreter(Flow):
    def __init__(self, shell: Shell, state: State) -> None:
        super().__init__(state)
        self.shell, self.script = shell, Script(dict(state.decisions), conditions=state.conditions)
        state.values = _environment(shell.variables)
        self.functions: list[tuple[syntax.Node, bool]] = []
        """The entry `-f NAME` among the variables has a function's place in this list."""
        self.local: assignments.Saved | None = None
        self.wrapper: list[str] = []
        """These words start the current shell, such as the `srun` of `srun bash -c`."""
        self.outer_spans: set[range] = set()
        """These went into the command whose string is being run."""
        self.is_own_text = True

    def move_to(self, span: range) -> None:
        self.state.budget.spend(8 * len(self.outer_spans))
        self.state.spans = set(self.outer_spans)
        if self.is_own_text:
            self.state.line = bisect(self.shell.line_ends, span.start) + 1

    def command(self, node: syntax.Simple | syntax.Redirected | syntax.Function) -> Status:
        if isinstance(node, syntax.Function):
            self.state.values[f"-f {node.name}"] = [str(len(self.functions))]
            self.functions.append((node.body, self.is_own_text))
            return SUCCESS
        return self._simple(node) if isinstance(node, syntax.Simple) else self._redirected(node)

    def _redirected(self, node: syntax.Redirected) -> Status:
        outer, path, appends = self.input, None, False
        for operator, target in node.redirections:
            text = self.expander.text(target)
            if operator.startswith("<"):
                self.input = {"<<": text, "<<<": text + "\n"}.get(operator)
            elif operator.lstrip("1&") in (">", ">>", ">&", ">|"):
                path, appends = text, operator.endswith(">>")
        try:
            if path is None:
                return self.run(node.body)
            text = self.captured(partial(self.run, node.body))
        finally:
            self.input = outer
        if path.endswith((".json", ".yaml", ".yml", ".toml", ".sh")) or first_unknown(path):
            text = (self.script.written.get(path, "") if appends else "") + text
            self.state.budget.spend(len(text))
            self.script.written[path] = text
        return self.state.status

    def _simple(self, node: syntax.Simple) -> Status:
        state = self.state
        self.move_to(node.span)
        if self.is_own_text:
            state.spans.update(node.word_spans())
        arguments: list[str | syntax.Assignment] = []
        for word in node.words:
            if isinstance(word, syntax.Assignment):
                arguments.append(word)
            elif arguments[-2:] == ["[", "-n"] and not any(part.is_quoted for part in word.parts):
                # An unset variable leaves `[ -n ]`, which holds.
                arguments += [each for each in self.expander.split([word]) if without_unset(each)]
            else:
                arguments += self.expander.split([word])
        saved: assignments.Saved = {}
        for assignment in node.assignments:
            if arguments:
                assignments.save(state, assignment.name, saved)
                state.values[f"-x {assignment.name}"] = ["on"]
            assignments.assign(assignment, self.expander)
        if not arguments:
            values = (
                each.value for each in node.assignments if isinstance(each.value, syntax.Word)
            )
            ran = any(isinstance(p.content, syntax.Output) for word in values for p in word.parts)
            return state.status if ran else SUCCESS
        try:
            if isinstance(name := arguments[0], str) and name in DECLARATIONS:
                assignments.declare(name, arguments[1:], self.expander, self.local)
                return SUCCESS
            words = [each for each in arguments if isinstance(each, str)]
            return self._execute(words, node.span.stop if self.is_own_text else None)
        finally:
            assignments.restore(state, saved)

    def _execute(self, words: list[str], end: int | None) -> Status:
        state = self.state
        if defined := state.values.get(f"-f {words[0]}"):
            if first_unknown(defined[0]):  # Which definition holds is open.
                assignments.may_set_anything(state, defined[0])
                return state.ask(condition(defined[0]))
            return self._call(*self.functions[int(defined[0])], words[1:])
        if words[0] in ("exit", "return", "break", "continue", "shift"):
            return self._counted(words[0], words[1:])
        match words:
            case ["false"] | ["getopts", _, _] if words[0] == "false" or not state.items(ARGUMENTS):
                return FAILURE
            case ["test", *rest] | ["[", *rest, "]"]:
                return decide(rest, state, is_double=False)
            case ["let", *rest]:
                return self.calculation(",".join(rest))
            case ["read" | "mapfile" | "readarray" | "getopts", *_]:
                given = None if words[0] == "getopts" else self.input
                status, self.input = assignments.read(state, words, given)
                return status
        return SUCCESS if self._changes_state(words) else self._runs_another(words, end)

    def _counted(self, name: str, arguments: list[str]) -> Status:
        """Carry out `shift` or a jump, which take a number."""
        state, given = self.state, "".join(arguments[:1])
        number = int(given) if re.fullmatch("[0-9]{1,9}", given) else None
        if name == "shift":
            items, count = state.items(ARGUMENTS), 1 if number is None else number
            state.set(ARGUMENTS, items[count:] if count <= len(items) else items)
            return status_of(count <= len(items))
        if name in ("break", "continue"):
            raise Jump(name, levels=number or 1)
        if number is not None:
            raise Jump(name, Status(number % 256))
        raise Jump(name, state.ask(condition(given)) if given else state.status)

    def _runs_another(self, words: list[str], end: int | None) -> Status:
        match words:
            case ["eval", *rest]:
                return self._include(" ".join(rest), " ".join(words))
            case ["source" | ".", path, *rest]:
                include = partial(self._include, self._file(path), f"source {path}")
                return self._with_arguments(rest or None, include)
            case ["exec", name, *_] if not name.startswith("-"):
                raise Jump("exit", self._execute(words[1:], end))
            case ["command" | "builtin", name, *_] if not name.startswith("-"):
                return self._execute(words[1:], end)
        return self._program(words, end)

    def _changes_state(self, words: list[str]) -> bool:
        """Carry out a command that always succeeds, and return whether it is one."""
        match words:
            case ["set", *rest]:
                assignments.set_options(self.state, rest)
            case ["unset", *rest]:
                assignments.unset_variables(self.state, rest)
            case ["printf", "-v", name, *rest]:
                text = None if "[" in name else printed(["printf", *rest], None, self.state)
                unknown = computed("printf", *rest)
                self.state.set(name.partition("[")[0], [unknown if text is None else text])
            case ["shopt", *rest] if {*rest} & _CHANGES_THE_LANGUAGE:
                self.script.unread_line = self.script.unread_line or self.state.line
            case ["trap", action, "DEBUG" | "ERR" | "RETURN"] if _ASSIGNMENT.match(action):
                self.script.unread_line = self.script.unread_line or self.state.line
            case ["conda", "run", *_]:
                return False
            case _:
                return words[0] in _SUCCEEDING
        return True

    def _file(self, path: str) -> str | None:
        self.state.budget.step(200)
        return self.script.written.get(path) or self.shell.sourced(path)

    def _include(self, text: str | None, source: str) -> Status:
        self.script.hiding.append(first_condition(source))
        if text is not None and not is_unknown(text.strip()):
            return self.run_text(text)
        if not _SETS_UP_SOFTWARE.search(source):
            assignments.may_set_anything(self.state, source)
        return SUCCESS

    def run_text(self, text: str, is_own: bool = False) -> Status:
        tree, unread = self.shell.parse(text)
        outer, self.outer_spans = self.outer_spans, set(self.state.spans)
        try:
            status = self._run_as(tree, is_own)
        finally:
            self.outer_spans = outer
        if unread is not None:
            if is_own:
                self.move_to(range(unread, unread))
            self.script.unread_line = self.script.unread_line or self.state.line
        return status

    def _run_as(self, node: syntax.Node, is_own_text: bool) -> Status:
        was_own, self.is_own_text = self.is_own_text, is_own_text
        try:
            return self.run(node)
        finally:
            self.is_own_text = was_own

    def _with_arguments(self, arguments: list[str] | None, action: Callable[[], Status]) -> Status:
        """Run the body of a function or a sourced file, up to its `return`."""
        saved: assignments.Saved = {}
        if arguments is not None:
            saved = {name: self.state.values.get(name) for name in (ARGUMENTS, "-called")}
            self.state.set(ARGUMENTS, arguments)
            self.state.values["-called"] = ["on"]
        try:
            return self.until_jump("return", action)
        finally:
            assignments.restore(self.state, saved)

    def _call(self, body: syntax.Node, is_own_text: bool, arguments: list[str]) -> Status:
        outer, self.local = self.local, {}
        try:
            return self._with_arguments(arguments, partial(self._run_as, body, is_own_text))
        finally:
            assignments.restore(self.state, self.local)
            self.local = outer

    def _program(self, words: list[str], end: int | None) -> Status:
        state = self.state
        if (text := printed(words, self.input, state)) is not None or words[0] in (
            "echo",
            "printf",
        ):
            self.output.append(computed(" ".join(words)) if text is None else text)
            return SUCCESS
        if words[0].startswith("--"):
            self.script.lost_flags[state.line] = readable(words[0])
            return FAILURE
        state.budget.step(len(words))
        if inner := self._inner_script(words):
            return self.in_subshell(partial(self._run_inner, *inner))
        self.output.append(computed(" ".join(words), self.input or ""))
        state.budget.step(3 * len(self.wrapper + words))
        if not self.shell.is_launch(self.wrapper + words):
            if is_unknown(words[0]) or words[0] in _STARTERS:
                self.script.hiding.append(first_condition(*words))
            given = self.input and self.input.strip()
            piped = f"{'' if is_unknown(given) else 'echo '}{given} | " if given else ""
            return state.ask(condition(piped + " ".join(words), self.input or ""))
        self.launches += 1
        words = self.wrapper + words
        variables = state.exported() | _passed_variables(words)
        self.script.launches.append(
            Command(words, variables, state.line, end, set(state.spans), tuple(self.doubts))
        )
        return SUCCESS

    def _inner_script(self, words: list[str]) -> tuple[list[str], str, list[str]] | None:
        """Return the wrapper, text and arguments of the script that a command runs, if any."""
        names = [PurePosixPath(word).name for word in words[:100]]
        for index, (shell, flag) in enumerate(pairwise(names[:-1])):
            if shell in _SHELLS and re.fullmatch(r"-\w*c", flag):
                return words[:index], words[index + 2], words[index + 4 :]
        if self.input and (names[-1] in _SHELLS or names[0] in ("sbatch", "ssh")):
            return words[:-1], self.input, []
        for index, word in enumerate(words):
            text = word.partition("=")[2] if word.startswith("--") else word
            if index and len(inner := text.split(maxsplit=100)) > 2:
                self.state.budget.step(3 * len(inner))
                if self.shell.is_launch(inner) and words[0] not in _TALKING:
                    return [], text, []  # As in `sbatch --wrap "..."` or `ssh host "..."`.
            is_started = not index or names[index - 1 : index] in (["bash"], ["sh"], ["srun"])
            # torchtitan's own starter is known by its variables.
            is_script = is_started and word.endswith(".sh") and not word.endswith("run_train.sh")
            if is_script and (script := self._file(word)) is not None:
                return words[:index], script, words[index + 1 :]
        return None

    def _run_inner(self, wrapper: list[str], text: str, arguments: list[str]) -> Status:
        state, outer = self.state, self.wrapper
        functions = {name: each for name, each in state.values.items() if name.startswith("-f ")}
        state.values = _environment(state.exported() | _passed_variables(wrapper)) | functions
        state.set(ARGUMENTS, arguments)
        self.wrapper, self.input = outer + wrapper, None
        try:
            return self.run_text(text)
        finally:
            self.wrapper = outer


def _passed_variables(words: list[str]) -> Variables:
    """Return the variables that a wrapper sets, as `env A=1` and `docker run -e A=1` do."""
    passed: Variables = {}
    passes = False
    for word in words:
        if passes and (found := _ASSIGNMENT.fullmatch(word)):
            passed[found[1]] = [found[2]]
        else:
            passes = word in ("env", "-e", "--env", "-x")
    return passed
