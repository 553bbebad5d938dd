"""This module reads and sets a job's settings by name, in flags, YAML, JSON or TOML alike."""

import json
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from zsim.io.errors import ScenarioError
from zsim.io.files import check_depth
from zsim.io.schema import Count, NonNegative, choose, parse_value
from zsim.jobfiles.documents import Document, JobFiles, KeyPath
from zsim.jobfiles.draft import Entry
from zsim.jobfiles.shell.unknown import first_unknown, is_unknown, readable, without_unset
from zsim.jobfiles.syntaxes import Syntax
from zsim.jobfiles.table import KeyTable
from zsim.scenario.document import parse_document

_NOTHING = ("", "none", "null")
_FLAG = re.compile(r"--[\w.-]+")
OVERRIDE = re.compile(r"(?s)\+{0,2}([\w.]+)=(.*)")
"""This is a word that sets a key, as Hydra, OmegaConf and LLaMA-Factory take it."""
_TABLES: Any = object()
"""As a default, this stands for the one in the tool's table."""
_TAKE_A_PATH = ("fsdp_config", "accelerator_config")
"""Trainer takes its other mappings only as JSON text."""


class Statement(NamedTuple):
    """A statement is a value and the place where the user wrote it."""

    value: Any
    document: Document
    path: KeyPath
    """This is the key within the document, or a flag as it is spelt, dashes included."""
    line: int | None = None

    @property
    def name(self) -> str:
        """Return the key as the user spelt it, without a flag's leading dashes."""
        return ".".join(self.path).removeprefix("--")

    @property
    def place(self) -> str:
        """Return the key and the file's name, for a message."""
        return f"{'.'.join(self.path)} in {self.document.name}"

    def error(self, message: str) -> ScenarioError:
        """Return an error that points to this statement."""
        file = str(self.document.path or self.document.name)
        return ScenarioError(message, ".".join(self.path), file, self.line)


class Keys:
    """These are a job's statements by name, with underscores in names and dots between sections.

    A method that takes several `names` treats them as aliases, and adds those of the tool's table.
    A getter without a `default` takes the table's.
    """

    def __init__(self, document: Document, path: KeyPath = (), prefix: str = "") -> None:
        self.document, self.path, self.prefix = document, path, prefix
        """These say where a new key goes, and what its name starts with."""
        self.statements: dict[str, list[Statement]] = {}
        """A name may be stated several times, and the first statement counts."""
        self.table: KeyTable | None = None
        self.tool = "the tool"

    def use(self, table: KeyTable) -> None:
        """Take aliases and defaults from this tool's table."""
        self.table, self.tool = table, table.tool

    def _spellings(self, names: Sequence[str]) -> Sequence[str]:
        table = self.table
        return [each for name in names for each in table.spellings(name)] if table else names

    def _default(self, names: Sequence[str], given: Any, otherwise: Any = None) -> Any:
        if given is not _TABLES:
            return given
        key = self.table.keys.get(names[0]) if self.table else None
        return otherwise if key is None or key.default is None else key.default

    @classmethod
    def from_document(cls, document: Document) -> "Keys":
        """Return the keys of a YAML, JSON or TOML document."""
        keys, (data, lines) = cls(document), _parse(document)
        for path, value in flattened(data, ()):
            keys.add(".".join(path), Statement(value, document, path, lines.get(".".join(path))))
        return keys

    @classmethod
    def from_flags(cls, words: Sequence[str], document: Document) -> "Keys":
        """Return the keys of flags. A bare flag is true, and a repeated one has its last value."""
        keys = cls(document)
        flags: list[list[str]] = [[""]]
        for word in words:
            if word.startswith("--"):
                flags.append(word.split("=", 1))
            else:
                flags[-1].append(word)
        lines, own = _lines_of_flags(document), document.command and document.command.line
        for flag, *values in reversed(flags[1:]):
            # `$MORE_FLAGS` after a value is no second value.
            values[1:] = [value for value in values[1:] if not is_unknown(value)]
            if flag.startswith("--config"):  # Overrides follow it.
                del values[1:]
            value = values if len(values) > 1 else values[0] if values else True
            keys.add(flag[2:], Statement(value, document, (flag,), lines.get(flag, own)))
        return keys

    def add(self, name: str, stated: Statement) -> None:
        """Add a statement, which yields to the earlier ones of that name."""
        self.statements.setdefault(name.replace("-", "_"), []).append(stated)

    def over(self, lower: "Keys") -> "Keys":
        """Return these keys with `lower`'s as a fallback. New keys go to `lower`."""
        keys = Keys(lower.document, lower.path, lower.prefix)
        for name, statements in (*self.statements.items(), *lower.statements.items()):
            keys.statements.setdefault(name, []).extend(statements)
        return keys

    def with_prefix(self, *prefixes: str) -> dict[str, list[Statement]]:
        """Return the statements whose names have one of these prefixes, with it removed."""
        return {
            name.removeprefix(next(s for s in prefixes if name.startswith(s))): statements
            for name, statements in self.statements.items()
            if name.startswith(prefixes)
        }

    def section(self, name: str, files: JobFiles, optional_prefix: str = "") -> "Keys":
        """Return the keys of a nested mapping, which may be given as a JSON file or text."""
        stated = self.find(name)
        if stated and not isinstance(stated.value, Mapping):
            keys = Keys.from_document(named_document(stated, files, "json"))
        elif not stated and self.document.syntax == "script":
            keys = Keys(files.new(f"{name}.json", self.document, name))
        else:
            keys = Keys(stated.document, stated.path) if stated else Keys(self.document, (name,))
            keys.statements = self.with_prefix(f"{name}.")
        if keys.document.named_at and not keys.path and not keys.document.path:
            keys.document.is_inline = name not in _TAKE_A_PATH
        if optional_prefix and keys.with_prefix(optional_prefix):
            keys.prefix, keys.statements = optional_prefix, keys.with_prefix(optional_prefix, "")
        keys.tool = self.tool
        return keys

    def find(self, *names: str) -> Statement | None:
        """Return the statement that counts, if any. An empty value or `None` states nothing."""
        found = (self.statements[n][0] for n in self._spellings(names) if n in self.statements)
        return next((s for s in found if s.value is not None and s.value not in ("", "None")), None)

    def has(self, *names: str) -> bool:
        """Return whether any of these names is stated."""
        return self.find(*names) is not None

    def is_known(self, name: str) -> bool:
        """Return whether a key is absent, or has a value that is known without running the job."""
        stated = self.find(name)
        return not (stated and first_unknown(" ".join(map(str, _as_list(stated.value)))))

    def is_on(self, name: str) -> bool:
        """Return whether a key of any type is stated, and is neither false, zero nor empty."""
        stated = self.find(name)
        off = (*_NOTHING, "false", "no", "off", "0", "0.0", "[]", "{}")
        return stated is not None and str(stated.value).lower() not in off

    def refuse(self, name: str, message: str, condition: object = True) -> None:
        """Raise an error at the key if it is on and the condition holds."""
        if condition and self.is_on(name) and (stated := self.find(name)):
            raise stated.error(message)

    def get(self, kind: Any, *names: str, default: Any = _TABLES) -> Entry:
        """Return the value parsed as the type `kind`, or raise an error at its statement."""
        if not (stated := self.find(*names)):
            origin = f"assumed, as {self.tool} does without {names[0]}"
            return Entry(self._default(names, default), origin)
        if unknown := first_unknown(" ".join(map(str, _as_list(stated.value)))):
            raise stated.error(
                f"depends on {unknown}, which only running the script would tell. What is its "
                "value? Write it into the script, or into a copy"
            )
        try:
            return Entry(parse_value(kind, stated.value, ""), f"read from {stated.place}")
        except ScenarioError as error:
            raise stated.error(error.message) from None

    def count(self, *names: str, default: int | None = _TABLES) -> Entry:
        """Return a positive integer."""
        return self.get(Count, *names, default=default)

    def number(self, *names: str, default: float | None = _TABLES) -> Entry:
        """Return a number that is not negative."""
        return self.get(NonNegative, *names, default=default)

    def string(self, *names: str, default: str | None = _TABLES) -> Entry:
        """Return a string without the blanks around it."""
        entry = self.get(str | int | float, *names, default=default)
        return entry if entry.value is None else entry._replace(value=str(entry.value).strip())

    def choice(self, choices: Iterable[str], *names: str, default: str | None = _TABLES) -> Entry:
        """Return one of `choices`, whatever the case in which it is written."""
        entry, stated = self.string(*names, default=default), self.find(*names)
        if not stated:
            return entry
        by_lower_case = {choice.lower(): choice for choice in choices}
        try:
            return entry._replace(value=by_lower_case[choose(entry.value, by_lower_case, "value")])
        except ScenarioError as error:
            raise stated.error(error.message) from None

    def switch(self, *names: str, default: bool | None = _TABLES) -> Entry:
        """Return a boolean, which `--no_NAME` turns off as in argparse and tyro."""
        if negated := self.find(*map(_negated, self._spellings(names))):
            return Entry(False, f"read from {negated.place}")
        if (stated := self.find(*names)) and not without_unset(str(stated.value)):
            return Entry(True, f"read from {stated.place}")
        return self.get(bool, *names, default=self._default(names, default, False))

    def strings(self, *names: str, default: Sequence[str] = _TABLES) -> Entry:
        """Return a list of strings, which may be written as words with commas between them."""
        entry = self.get(list[str | int] | str, *names, default=self._default(names, default, []))
        items = map(str, _as_list(entry.value))
        parts = (re.split(r"[,\s]+", i) if re.fullmatch(r"[\w.,\s-]*", i) else [i] for i in items)
        return entry._replace(value=[word for part in parts for word in part if word])

    def set(self, value: Any, *names: str) -> None:
        """Record an edit that changes or adds the key. None removes all its statements."""
        names = tuple(self._spellings(names))
        self._remove(*map(_negated, names))
        first = next((self.statements[name][0] for name in names if name in self.statements), None)
        if value is None:
            self._remove(*names)
        elif first is None:
            name = self.prefix + names[0]
            path = (*self.path, *name.split("."))
            if self.document.syntax == "script":  # With `++`, Hydra takes even a key that it lacks.
                path = (f"++{name}" if self.document.takes_overrides else f"--{name}",)
            self.document.edits[path] = value
        elif str(first.value).lower() != str(value).lower():
            first.document.edits[first.path] = value

    def _remove(self, *names: str) -> None:
        for stated in (each for name in names for each in self.statements.get(name, ())):
            if stated.value is not None:
                stated.document.edits[stated.path] = None


def named_document(stated: Statement, files: JobFiles, syntax: Syntax, flag: str = "") -> Document:
    """Return the file that a key names, or the JSON text that it holds.

    `flag` is the option that an error offers if the file is missing.
    """
    if known := files.named_by(stated.document, stated.path):
        return known
    name = json.dumps(stated.value) if isinstance(stated.value, dict) else str(stated.value).strip()
    syntax = "json" if Path(name).suffix == ".json" else syntax
    if name.startswith("{"):
        document = files.add(f"{stated.path[-1].strip('-')}.json", name, "json")
    elif opened := files.open(name, syntax, stated.document.path):
        document = opened
    else:
        raise stated.error(
            f"there is no file {readable(name)} in the job file's folder or above it; copy it "
            "beside the job file" + (f", or give it with {flag}" if flag else "")
        )
    document.named_at = stated.document, stated.path, name
    return document


def flag_pattern(flag: str) -> str:
    """Return a regex for the flag with dashes or underscores, as most tools take either."""
    name = "[-_]".join(map(re.escape, re.split("[-_]", flag.removeprefix("--"))))
    return rf"(?<![\w.])(?<![\w-]-)--{name}(?![\w.-])"


def _lines_of_flags(document: Document) -> dict[str, int]:
    """Return the line of each flag that went into the script's launch."""
    spans = sorted(document.command.spans if document.command else (), key=lambda s: s.start)
    lines, line, done = {}, 1, 0
    for span in spans:
        for found in _FLAG.finditer(document.text, max(span.start, done), span.stop):
            line, done = line + document.text.count("\n", done, found.start()), found.end()
            lines[found[0]] = line
    return lines


def _negated(name: str) -> str:
    section, dot, last = name.rpartition(".")
    return f"{section}{dot}no_{last}"


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _parse(document: Document) -> tuple[Mapping[Any, Any], dict[str, int]]:
    file = str(document.path or document.name)
    lines: dict[str, int] = {}
    if document.syntax == "toml":
        try:
            data = tomllib.loads(document.text)
        except (ValueError, RecursionError) as error:
            raise ScenarioError(f"not valid TOML: {error}", file=file) from None
        check_depth(data, file)
    else:
        data, lines = parse_document(document.text, file, document.repeated)
    if not isinstance(data, Mapping):
        raise ScenarioError("expected keys with values", file=file)
    return data, lines


def flattened(data: Mapping[Any, Any], path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the path and value of every key at every depth, sections included."""
    for key, value in data.items():
        yield (*path, str(key)), value
        if isinstance(value, Mapping):
            yield from flattened(value, (*path, str(key)))
