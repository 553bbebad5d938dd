"""This module assigns to variables: with `=`, and with `declare`, `read` and their like."""

import re

from zsim.jobfiles.shell.arithmetic import calculate
from zsim.jobfiles.shell.state import ARGUMENTS, SUCCESS, State, Status, status_of
from zsim.jobfiles.shell.syntax import Assignment, Literal, Part, Word
from zsim.jobfiles.shell.unknown import computed, condition, first_unknown, is_unknown
from zsim.jobfiles.shell.words import WordExpander, fields

Saved = dict[str, list[str] | None]
"""These entries are put back when a function or a command ends. None removes one."""
ATTRIBUTES = "xriAlu"
_OPTIONS = {"allexport": "a", "errexit": "e", "pipefail": ""}
_KEYED = re.compile(r"\[([^]]+)\]=(.*)", re.DOTALL)


def assign(assignment: Assignment, expander: WordExpander) -> None:
    """Carry out `name=value` in any of its forms."""
    name, subscript, appends, value = assignment
    state = expander.state
    if isinstance(value, list):
        entries = []
        for word in value:
            first = word.parts[0].content if word.parts else None
            is_keyed = isinstance(first, Literal) and first.text.startswith("[")
            entries += [expander.text(word)] if is_keyed else expander.split([word])
        keyed = [found for entry in entries if (found := _KEYED.fullmatch(entry))]
        state.set(name, (state.own_items(name) if appends else []) + ([] if keyed else entries))
        for found in keyed:
            _set_item(state, name, found[1], found[2], False)
        if 0 < len(keyed) < len(entries):
            state.set(name, [computed(f"${name}")])
        return
    if name not in state.values and _accumulates(name, value):
        state.values[name] = [""]
    _set_item(
        state, name, expander.text(subscript) if subscript else "0", expander.text(value), appends
    )


def _accumulates(name: str, value: Word) -> bool:
    """Return whether it is `X="$X more"` or `X=$((X + 1))`, which start from an empty X."""
    first = value.parts[0].source if value.parts else ""
    if re.match(rf"\$\(\( ?\$?{name} ?\+", first):
        return True
    match value.parts[1:2]:
        case [Part(Literal(text))]:
            return first in (f"${name}", f"${{{name}}}") and text[:1].isspace()
    return False


def _set_item(state: State, name: str, index: str, text: str, appends: bool) -> None:
    items = [*state.own_items(name)]
    if state.has_attribute(name, "A") and not first_unknown(index) and len(items) % 2 == 0:
        if index not in items[::2]:
            items += [index, ""]
        position = 2 * items[::2].index(index) + 1
    else:
        number = index if index == "0" else calculate(index, state)
        is_lost = index != "0" and any(map(is_unknown, items))
        if is_lost or first_unknown(number) or not -len(items) <= int(number) <= len(items):
            state.set(name, [computed(f"${name}", number, *items)])  # An array with holes.
            return
        position = int(number)
        items += [""] * (position == len(items))
    before = items[position] if appends else ""
    is_integer = state.has_attribute(name, "i")
    items[position] = (
        calculate(f"{before or 0}+({text or 0})", state) if is_integer else before + text
    )
    state.set(name, items)


def save(state: State, name: str, saved: Saved) -> None:
    """Note a variable and its attributes, unless they are noted already."""
    for entry in (name, *(f"-{letter} {name}" for letter in ATTRIBUTES)):
        saved.setdefault(entry, state.values.get(entry))


def restore(state: State, saved: Saved) -> None:
    """Put the noted variables back."""
    for entry, items in saved.items():
        state.values.pop(entry, None)
        if items is not None:
            state.values[entry] = items


def declare(
    command: str, arguments: list[str | Assignment], expander: WordExpander, local: Saved | None
) -> None:
    """Carry out `export`, `local` and their like. `local` is given within a function."""
    state = expander.state
    flags = "".join(each for each in arguments if isinstance(each, str) and each[:1] == "-")
    if {*flags} & {*"fFp"}:
        return
    removed = "".join(each for each in arguments if isinstance(each, str) and each[:1] == "+")
    removed += "x" * (command == "export" and "n" in flags)
    is_local = command not in ("export", "readonly") and "g" not in flags
    letters = flags + {"export": "x", "readonly": "r"}.get(command, "")
    for each in arguments:
        if isinstance(each, str):
            name, is_assigned, text = each.partition("=")
            if first_unknown(name):
                may_set_anything(state, f"{command} {name}")
            assignment = Assignment(name, None, False, _literal(text)) if is_assigned else None
        else:  # The value is expanded before a local variable hides the outer one.
            name, value = each.name, each.value
            assignment = each._replace(
                value=_literal(expander.text(value)) if isinstance(value, Word) else value
            )
        if local is not None and is_local and name not in local and name.isidentifier():
            save(state, name, local)
            state.values[name] = []
        if name.isidentifier():
            _declare_one(name, assignment, "" if removed else letters, expander)
        restore(state, {f"-{letter} {name}": None for letter in removed})


def _declare_one(
    name: str, assignment: Assignment | None, letters: str, expander: WordExpander
) -> None:
    state = expander.state
    state.values |= {f"-{letter} {name}": ["on"] for letter in "iAlux" if letter in letters}
    if assignment:
        assign(assignment, expander)
    if "r" in letters:
        state.values[f"-r {name}"] = ["on"]
    if "n" in letters:  # A reference may change its target at any time.
        for each in (name, state.text(name)):
            state.values |= {each: [computed(f"${each}")], f"-r {each}": ["on"]}


def _literal(text: str) -> Word:
    return Word([Part(Literal(text), True)], range(0))


def may_set_anything(state: State, source: str) -> None:
    """Take `source`, which cannot be read, as a condition: it sets any variable, or none."""
    status = state.ask(condition(source), likelier=False)
    if status.doubt or not status.code:
        state.forget_all(status.doubt or source)


def unset_variables(state: State, names: list[str]) -> None:
    """Carry out `unset`."""
    for name, is_item, _ in (each.partition("[") for each in names if "-f" not in names):
        state.set(name, [computed(f"${name}")] if is_item else [])
        state.values.pop(f"-x {name}", None)


def set_options(state: State, words: list[str]) -> None:
    """Carry out `set`, for its arguments and the options that decide what runs."""
    for index, word in enumerate(words):
        sign, is_flag = word[:1], word.startswith(("-", "+"))
        if word == "--" or not (is_flag or (index and words[index - 1].endswith("o"))):
            state.set(ARGUMENTS, words[index + (word == "--") :])
            return
        for name, letter in _OPTIONS.items():
            is_named = word.endswith("o") and words[index + 1 : index + 2] == [name]
            if is_flag and (is_named or (letter and letter in word)):
                state.values.pop(f"-o {name}", None)
                state.values |= {f"-o {name}": ["on"]} if sign == "-" else {}


def read(state: State, words: list[str], text: str | None) -> tuple[Status, str | None]:
    """Carry out `read` or `mapfile` on the input `text`. Return its status and the rest."""
    flags = "".join(word[1:] for word in words[1:] if word.startswith("-"))
    names = [word for word in words[1:] if word.isidentifier()] or ["REPLY"]
    is_plain = not {*flags} - {*"radt"} and ("d" not in flags or "" in words)
    if text is None or not is_plain or first_unknown(text):
        for name in names:
            state.set(name, [computed(" ".join(words), text or "")])
        return state.ask(condition(" ".join(words), text or "")), None
    state.budget.spend(len(text))
    if words[0] != "read":
        state.budget.step(text.count("\n"))
        state.set(names[-1], text.splitlines(keepends="t" not in flags))
        return SUCCESS, ""
    line, has_end, rest = (text, "", "") if "d" in flags else text.partition("\n")
    line = line if "r" in flags else re.sub(r"\\(.)", r"\1", line.replace("\\\n", ""))
    line = line.strip("".join(c for c in " \t\n" if c in state.separators))
    state.budget.step(len(line) // 20)
    if "a" in flags:
        items = fields(line, state.separators)
        state.set(names[-1], items if items[-1] else items[:-1])
    else:
        items = fields(line, state.separators, len(names) - 1) if names[1:] else [line]
        for name, item in zip(names, items + [""] * len(names), strict=False):
            state.set(name, [item])
    return status_of(has_end), rest
