"""This module applies a document's edits, and leaves the rest as the user wrote it."""

import io
import json
import re
import shlex
from collections.abc import Callable, Iterator, MutableMapping
from difflib import SequenceMatcher
from typing import Any

import hjson
import tomlkit
from ruamel.yaml import YAML
from ruamel.yaml.util import load_yaml_guess_indent

from zsim.io.yaml_text import as_read
from zsim.jobfiles.documents import Document, KeyPath
from zsim.jobfiles.keys import flag_pattern
from zsim.jobfiles.slurm import slurm_counts

Edits = dict[KeyPath, Any]
_NEVER_WRAP = 1 << 20
# A word as it is written: quotes, expansions and plain characters, up to a blank or an operator.
_EXPANSION = r"\$\(\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)\)|\$\([^()]*\)|\$\{[^{}]*\}|`[^`]*`"
_QUOTED = r"""\\"[^"\n]*\\"|(?<=[\s=])"[^"\n]*"|'[^'\n]*'"""
_WORD = rf"""(?!["']?--)(?:{_EXPANSION}|{_QUOTED}|[^\s"'\\;|&<>()#])+"""
_VALUE = rf"(?P<gap>=|(?:[ \t]|\\\n)+)(?!\d*[<>])(?P<value>{_WORD})"
SBATCH = "#SBATCH "
"""An edit's key starts with this if it names one of Slurm's counts."""
_PLAIN = re.compile(r"[\w@%+=:,./-]+", re.ASCII)
"""Such a word means the same between any quotes, and without them."""


def before_and_after(document: Document) -> tuple[str, str]:
    """Return the text before and after its edits, both reformatted if rewriting moves lines."""
    if document.syntax == "script":
        return document.text, _edited_script(document)
    render = _RENDERERS[document.syntax]
    text = as_read(document.text) if document.syntax == "yaml" else document.text
    original, rewritten = text.splitlines(), render(text, {}).splitlines()
    changed = render(text, document.edits).splitlines()
    # Lines that no edit touched keep the user's spelling, such as `True` or `null`.
    if document.syntax == "yaml" and len(original) == len(rewritten):
        matcher = SequenceMatcher(None, rewritten, changed, autojunk=False)
        for a, b, size in matcher.get_matching_blocks():
            changed[b : b + size] = original[a : a + size]
        rewritten = original
    return "".join(f"{line}\n" for line in rewritten), "".join(f"{line}\n" for line in changed)


def _apply(data: MutableMapping[str, Any], edits: Edits) -> None:
    for (*sections, last), value in edits.items():
        branch: Any = data
        for name in sections:
            if not isinstance(branch.get(name), MutableMapping):
                if value is None:
                    break
                branch[name] = {}
            branch = branch[name]
        else:
            if value is None:
                branch.pop(last, None)
            else:
                branch[last] = value


def _yaml(text: str, edits: Edits) -> str:
    _, indent, offset = load_yaml_guess_indent(text)
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, _NEVER_WRAP
    yaml.indent(sequence=max(indent or 2, (offset or 0) + 2), offset=offset or 0)
    _apply(data := yaml.load(text), edits)
    yaml.dump(data, written := io.StringIO())
    return written.getvalue()


def _toml(text: str, edits: Edits) -> str:
    _apply(data := tomlkit.parse(text), edits)
    return tomlkit.dumps(data)


def _json(text: str, edits: Edits) -> str:
    _apply(data := hjson.loads(text), edits)
    indent = re.search(r"\n([ \t]+)\S", text)
    return json.dumps(data, indent=indent[1] if indent else 2, ensure_ascii=False)


_RENDERERS: dict[str, Callable[[str, Edits], str]] = {"yaml": _yaml, "toml": _toml, "json": _json}


def changed_lines(texts: dict[str, tuple[str, str]]) -> str:
    """Return a diff of each file, with each change under the heading of its section."""
    shown: list[str] = []
    for name, (before, after) in texts.items():
        old, new = [] if before.strip() == "{}" else before.splitlines(), after.splitlines()
        lines: list[str] = []
        for kind, a, a_end, b, b_end in SequenceMatcher(None, old, new, False).get_opcodes():
            if kind != "equal":
                heading = _heading(new[:b], [*new[b:b_end], *old[a:a_end]][0])
                lines += (f" {line}" for line in heading if f" {line}" not in lines)
                lines += [*(f"-{x}" for x in old[a:a_end]), *(f"+{x}" for x in new[b:b_end])]
        shown += [f"# {name}", *lines] if lines else []
    return "\n".join(shown or ["# Your job file says this already."]) + "\n"


def _heading(above: list[str], line: str) -> list[str]:
    """Return the TOML table, or the key of the YAML or JSON mapping, that holds `line`."""
    depth = len(line) - len(line.lstrip())
    pattern = rf"\[[\w.]+\]\s*$| {{0,{depth - 1}}}\S+:( {{)?$" if depth else r"\[[\w.]+\]\s*$"
    return [each for each in above if re.match(pattern, each)][-1:] if line.strip() else []


def _edited_script(document: Document) -> str:
    """Return the script with flags changed in place, and new ones added to its launch.

    Text that another launch shares stays as it is, since a flag at the end overrides it. A value
    that cannot be quoted safely where it would stand is not written.
    """
    text, shared = document.text, _shared_spans(document)
    changes: list[tuple[int, int, str]] = []
    added: list[str] = []
    place = _place_for_flags(document)
    for (name,), value in document.edits.items():
        every = list(_occurrences(name, text, document))
        found = [match for match in every if not any(match.end() - 1 in span for span in shared)]
        words = _words(value, document)
        is_plain = len(words) == 1 and _PLAIN.fullmatch(words[0])
        is_override = document.takes_overrides and name.startswith("++")
        if document.takes_overrides and "." in name and not (found and found == every):
            is_override = not name.startswith(("--", SBATCH))
        if is_override:
            added += [shlex.join([f"{name}={word}"]) for word in words[:1] if document.holds_json]
        elif not name.startswith("--"):
            changes += ((*match.span("value"), words[0]) for match in found if is_plain)
        elif is_plain and found and found == every and all(match["value"] for match in found):
            changes += ((*match.span("value"), words[0]) for match in found)
        elif value is None:
            changes += (_removal(match, text) for match in found)
        elif place is not None and _can_hold(words, place, document):
            changes += (_removal(match, text) for match in found)
            flag = name.replace("_", "-") if document.has_dashes else name
            added.append(shlex.join([flag, *words]))
    if added and place is not None:
        changes.append((place, place, _addition(added, place, document)))
    done = len(text)
    for start, end, new in sorted(changes, reverse=True):
        text, done = text[:start] + new + text[min(end, done) :], start
    return text


def _shared_spans(document: Document) -> set[range]:
    """Return the parts of the script that go into a launch written elsewhere in it."""
    if not document.command or not document.script:
        return set()
    own = document.command.end, document.command.line
    others = (each for each in document.script.launches if (each.end, each.line) != own)
    return {span for each in others for span in each.spans}


def _can_hold(words: list[str], place: int, document: Document) -> bool:
    """Return whether the words, quoted as for a command, read back the same at this place."""
    if document.holds_json:
        return True
    if all(map(_PLAIN.fullmatch, words)):
        return True
    spans = document.command.spans if document.command else ()
    start = max((span.start for span in spans if place in span), default=place)
    before = re.sub(r"(?s)\\.", "", document.text[start:place])
    has_only_blanks = all(_PLAIN.fullmatch(word.replace(" ", "")) for word in words)
    return has_only_blanks and before.count('"') % 2 == 1 and before.count("'") % 2 == 0


def _words(value: Any, document: Document) -> list[str]:
    if isinstance(value, bool):
        return [] if document.has_dashes else [str(value).lower()]
    return [] if value is None else list(map(str, value if isinstance(value, list) else [value]))


def _occurrences(name: str, text: str, document: Document) -> Iterator[re.Match[str]]:
    """Yield where a flag, `NAME=value` or file name stands, outside comments and dead branches."""
    if name.startswith(SBATCH):
        yield from (found for count, found in slurm_counts(text) if SBATCH + count == name)
        return
    if name.startswith("--"):
        pattern = rf"""(?P<quote>["']?){flag_pattern(name)}(?P=quote)(?:{_VALUE})?"""
    elif name.isidentifier():
        pattern = rf"(?<![\w$]){name}=(?P<value>{_WORD})"
    elif f"{name}=" in text:
        pattern = rf"(?<![\w$.]){re.escape(name)}=(?P<value>{_WORD})"
    else:
        pattern = f"(?P<value>{re.escape(name)})"
    reached = document.command.spans if document.command else set()
    for match in re.finditer(pattern, text):
        place = match.start() if name.startswith("--") else match.start("value")
        if any(place in span for span in reached):
            yield match


def _removal(match: re.Match[str], text: str) -> tuple[int, int, str]:
    """Return the change that removes a flag, and its line if nothing else is on it."""
    start, end = match.span()
    line_start = text.rfind("\n", 0, start) + 1
    is_first = not text[line_start:start].strip()
    if is_first and text[:line_start].endswith("\\\n"):
        return len(text[: line_start - 2].rstrip(" \t")), end, ""
    if is_first and (rest := re.match(r"[ \t]*\\?\n", text[end:])):
        return line_start, end + rest.end(), ""
    return len(text[:start].rstrip(" \t")), end, ""


def _place_for_flags(document: Document) -> int | None:
    """Return where new flags go: after the launch, or before a flag if it is built as a string."""
    command = document.command
    if not command or command.end is not None:
        return command.end if command else None
    shared = _shared_spans(document)
    for word in reversed(command.words):
        flag = word.partition("=")[0]
        if word.startswith("--") and (flag,) not in document.edits:
            for match in _occurrences(flag, document.text, document):
                if not any(match.start() in span for span in shared):
                    return match.start()
    return None


def _addition(flags: list[str], place: int, document: Document) -> str:
    if not document.holds_json:
        return " ".join(flags) + " "
    last_line = document.text[document.text.rfind("\n", 0, place) + 1 :]
    indent = last_line[: len(last_line) - len(last_line.lstrip(" \t"))] or "    "
    return "".join(f" \\\n{indent}{flag}" for flag in flags)
