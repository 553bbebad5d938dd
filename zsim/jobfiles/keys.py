"""A job's settings by name, whether they stand in flags, YAML, JSON or TOML."""

import json
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from zsim.io.errors import ScenarioError
from zsim.io.files import check_depth
from zsim.io.schema import Count, NonNegative, choose, parse_value
from zsim.jobfiles.documents import Document, JobFiles, KeyPath, Syntax
from zsim.jobfiles.draft import Entry
from zsim.jobfiles.shell.unknown import first_unknown, is_unknown, shown, without_unset
from zsim.scenario.document import parse_document

_NOTHING = ("", "none", "null")
_TAKE_A_PATH = ("fsdp_config", "accelerator_config")
"""Trainer's other mappings are given as JSON text alone."""


class Stated(NamedTuple):
    value: Any
    document: Document
    path: KeyPath
    """In the document. A flag's is its one spelling, dashes included."""
    line: int | None = None

    @property
    def place(self) -> str:
        return f"{'.'.join(self.path)} in {self.document.name}"

    def error(self, message: str) -> ScenarioError:
        file = str(self.document.path or self.document.name)
        return ScenarioError(message, ".".join(self.path), file, self.line)


class Keys:
    """Names have underscores, and dots between sections. Several names are one setting's aliases.

    A getter's `default` is the tool's own, and `tool` names it in the entry's origin.
    """

    def __init__(self, home: Document, path: KeyPath = (), prefix: str = "") -> None:
        self.home, self.path, self.prefix = home, path, prefix
        """Where a new key goes, and what its name starts with."""
        self.stated: dict[str, list[Stated]] = {}
        """For each name, its statements; the first one counts."""
        self.tool = "the tool"

    @classmethod
    def of_document(cls, document: Document) -> "Keys":
        keys, (data, lines) = cls(document), parsed(document)
        for path, value in flattened(data, ()):
            keys.add(".".join(path), Stated(value, document, path, lines.get(".".join(path))))
        return keys

    @classmethod
    def of_flags(cls, words: Sequence[str], document: Document) -> "Keys":
        """A bare flag is true, and one with several values is a list. The last statement wins."""
        keys = cls(document)
        flags: list[list[str]] = [[""]]
        for word in words:
            if word.startswith("--"):
                flags.append(word.split("=", 1))
            else:
                flags[-1].append(word)
        for flag, *values in reversed(flags[1:]):
            # `$MORE_FLAGS` after a value is no second value.
            values[1:] = [value for value in values[1:] if not is_unknown(value)]
            value = values if len(values) > 1 else values[0] if values else True
            keys.add(flag[2:], Stated(value, document, (flag,), _line_of(flag, document)))
        return keys

    def add(self, name: str, stated: Stated) -> None:
        self.stated.setdefault(name.replace("-", "_"), []).append(stated)

    def over(self, lower: "Keys") -> "Keys":
        """These keys, and `lower`'s where they are silent. New keys go to `lower`."""
        keys = Keys(lower.home, lower.path, lower.prefix)
        for name, statements in (*self.stated.items(), *lower.stated.items()):
            keys.stated.setdefault(name, []).extend(statements)
        return keys

    def starting(self, *starts: str) -> dict[str, list[Stated]]:
        """The keys whose names start with one of these, without it."""
        return {
            name.removeprefix(next(s for s in starts if name.startswith(s))): statements
            for name, statements in self.stated.items()
            if name.startswith(starts)
        }

    def section(self, name: str, files: JobFiles, optional_prefix: str = "") -> "Keys":
        """A key whose value is a mapping, or a JSON file or text that holds one."""
        stated = self.find(name)
        if stated and not isinstance(stated.value, Mapping):
            keys = Keys.of_document(named_document(stated, files, "json"))
        elif not stated and self.home.syntax == "script":
            keys = Keys(files.new(f"{name}.json", self.home, name))
        else:
            keys = Keys(stated.document, stated.path) if stated else Keys(self.home, (name,))
            keys.stated = self.starting(f"{name}.")
        if keys.home.named_at and not keys.path and not keys.home.path:
            keys.home.is_inline = name not in _TAKE_A_PATH
        if optional_prefix and keys.starting(optional_prefix):
            keys.prefix, keys.stated = optional_prefix, keys.starting(optional_prefix, "")
        keys.tool = self.tool
        return keys

    def find(self, *names: str) -> Stated | None:
        """An empty value, or the word None, states nothing."""
        found = (self.stated[name][0] for name in names if name in self.stated)
        return next((s for s in found if s.value is not None and s.value not in ("", "None")), None)

    def has(self, *names: str) -> bool:
        return self.find(*names) is not None

    def is_on(self, name: str) -> bool:
        """For keys of any kind: whether it is stated, and neither false, zero nor empty."""
        stated = self.find(name)
        off = (*_NOTHING, "false", "no", "off", "0", "0.0", "[]", "{}")
        return stated is not None and str(stated.value).lower() not in off

    def get(self, kind: Any, *names: str, default: Any = None) -> Entry:
        if not (stated := self.find(*names)):
            return Entry(default, f"assumed, as {self.tool} does without {names[0]}")
        if unknown := first_unknown(" ".join(map(str, _as_list(stated.value)))):
            raise stated.error(
                f"depends on {unknown}, which only running the script would tell. What is its "
                "value? Write it into the script, or into a copy"
            )
        try:
            return Entry(parse_value(kind, stated.value, ""), f"read from {stated.place}")
        except ScenarioError as error:
            raise stated.error(error.message) from None

    def count(self, *names: str, default: int | None = None) -> Entry:
        return self.get(Count, *names, default=default)

    def number(self, *names: str, default: float | None = None) -> Entry:
        return self.get(NonNegative, *names, default=default)

    def word(self, *names: str, default: str | None = None) -> Entry:
        entry = self.get(str | int | float, *names, default=default)
        return entry if entry.value is None else entry._replace(value=str(entry.value).strip())

    def choice(self, choices: Iterable[str], *names: str, default: str | None = None) -> Entry:
        entry, stated = self.word(*names, default=default), self.find(*names)
        if not stated:
            return entry
        by_lower_case = {choice.lower(): choice for choice in choices}
        try:
            return entry._replace(value=by_lower_case[choose(entry.value, by_lower_case, "value")])
        except ScenarioError as error:
            raise stated.error(error.message) from None

    def switch(self, *names: str, default: bool | None = False) -> Entry:
        """`--no_NAME` turns one off, as argparse and tyro let it."""
        if negated := self.find(*map(_negated, names)):
            return Entry(False, f"read from {negated.place}")
        if (stated := self.find(*names)) and not without_unset(str(stated.value)):
            return Entry(True, f"read from {stated.place}")
        return self.get(bool, *names, default=default)

    def words(self, *names: str, default: Sequence[str] = ()) -> Entry:
        """A list, or words with commas between them."""
        entry = self.get(list[str | int] | str, *names, default=list(default))
        items = map(str, _as_list(entry.value))
        parts = (re.split(r"[,\s]+", i) if re.fullmatch(r"[\w.,\s-]*", i) else [i] for i in items)
        return entry._replace(value=[word for part in parts for word in part if word])

    def set(self, value: Any, *names: str) -> None:
        """Changes the statement that counts, or adds one. None removes them all."""
        self._remove(*map(_negated, names))
        first = next((self.stated[name][0] for name in names if name in self.stated), None)
        if value is None:
            self._remove(*names)
        elif first is None:
            name = self.prefix + names[0]
            is_flag = self.home.syntax == "script"
            self.home.edits[(f"--{name}",) if is_flag else (*self.path, *name.split("."))] = value
        elif str(first.value).lower() != str(value).lower():
            first.document.edits[first.path] = value

    def _remove(self, *names: str) -> None:
        for stated in (each for name in names for each in self.stated.get(name, ())):
            if stated.value is not None:
                stated.document.edits[stated.path] = None


def named_document(stated: Stated, files: JobFiles, syntax: Syntax, flag: str = "") -> Document:
    """The file that a key names, or the JSON text that it holds. `flag` of `init` replaces it."""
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
            f"there is no file {shown(name)} in the job file's folder or above it; copy it beside "
            "the job file" + (f", or give it to `zsim init` with {flag}" if flag else "")
        )
    document.named_at = stated.document, stated.path, name
    return document


def flag_pattern(flag: str) -> str:
    """With dashes or underscores, as most tools take either."""
    name = "[-_]".join(map(re.escape, re.split("[-_]", flag.removeprefix("--"))))
    return rf"(?<![\w.])(?<![\w-]-)--{name}(?![\w.-])"


def _line_of(flag: str, document: Document) -> int | None:
    text, reached = document.text.encode(), document.script.reached if document.script else []
    for found in re.finditer(flag_pattern(flag).encode(), text):
        if any(found.start() in span for span in reached):
            return text.count(b"\n", 0, found.start()) + 1
    return document.command.line if document.command else None


def _negated(name: str) -> str:
    section, dot, last = name.rpartition(".")
    return f"{section}{dot}no_{last}"


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def parsed(document: Document) -> tuple[Mapping[Any, Any], dict[str, int]]:
    file = str(document.path or document.name)
    lines: dict[str, int] = {}
    if document.syntax == "toml":
        try:
            data = tomllib.loads(document.text)
        except (ValueError, RecursionError) as error:
            raise ScenarioError(f"not valid TOML: {error}", file=file) from None
        check_depth(data, file)
    else:
        data, lines = parse_document(document.text, file)
    if not isinstance(data, Mapping):
        raise ScenarioError("expected keys with values", file=file)
    return data, lines


def flattened(data: Mapping[Any, Any], path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    for key, value in data.items():
        yield (*path, str(key)), value
        if isinstance(value, Mapping):
            yield from flattened(value, (*path, str(key)))
