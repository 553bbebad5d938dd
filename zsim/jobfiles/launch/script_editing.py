"""Changes a launch script's flags where they are written, and adds new ones to its command."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

from zsim.jobfiles.documents import Document
from zsim.jobfiles.keys import flag_pattern

# A word as it is written: quotes, expansions and plain characters, up to a blank or an operator.
_EXPANSION = r"\$\(\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)\)|\$\([^()]*\)|\$\{[^{}]*\}|`[^`]*`"
_QUOTED = r"""\\"[^"\n]*\\"|(?<=[\s=])"[^"\n]*"|'[^'\n]*'"""
_WORD = rf"""(?!["']?--)(?:{_EXPANSION}|{_QUOTED}|[^\s"'\\;|&<>()#])+"""
_VALUE = rf"(?P<gap>=|(?:[ \t]|\\\n)+)(?!\d*[<>])(?P<value>{_WORD})"
SBATCH = "#SBATCH "
"""Before the name of one of Slurm's counts, in an edit's key."""
_SLURM_FLAGS = {
    "nodes": r"--nodes[= \t]+|-N[ \t]*",
    "gpus_per_node": r"--(?:gpus-per-node|gres)[= \t]+\"?(?:[\w-]+:)*",
    "ntasks_per_node": r"--ntasks-per-node[= \t]+",
    "ntasks": r"--ntasks[= \t]+|-n[ \t]*",
}


def edited_script(document: Document) -> str:
    # Positions are in bytes, as the parser counts them, and Latin-1 has one character for each.
    text = document.text.encode().decode("latin-1")
    changes: list[tuple[int, int, str]] = []
    added: list[str] = []
    for (name,), value in document.edits.items():
        found = list(_statements(name, text, document))
        words = _words(value, document)
        is_plain = len(words) == 1 and shlex.quote(words[0]) == words[0]
        if not name.startswith("--"):
            changes += ((*match.span("value"), shlex.join(words)) for match in found)
        elif is_plain and found and all(match["value"] for match in found):
            changes += ((*match.span("value"), words[0]) for match in found)
        else:
            changes += (_removal(match, text) for match in found)
            if value is not None:
                flag = name.replace("_", "-") if document.has_dashes else name
                added.append(shlex.join([flag, *words]))
    if added:
        changes.append(_addition(added, text, document))
    done = len(text)
    for start, end, new in sorted(changes, reverse=True):
        text = text[:start] + new.encode().decode("latin-1") + text[min(end, done) :]
        done = start
    return text.encode("latin-1").decode()


def _words(value: Any, document: Document) -> list[str]:
    if isinstance(value, bool):
        return [] if document.has_dashes else [str(value).lower()]
    return [] if value is None else list(map(str, value if isinstance(value, list) else [value]))


def _statements(name: str, text: str, document: Document) -> Iterator[re.Match[str]]:
    """Of a flag, a `NAME=value`, or a file's name. Comments and branches not taken are skipped."""
    if name.startswith(SBATCH):
        flag = _SLURM_FLAGS[name.removeprefix(SBATCH)]
        yield from re.finditer(rf'(?m)^#SBATCH[^#\n]*?[ \t](?:{flag})"?(?P<value>\d[\d-]*)', text)
        return
    if name.startswith("--"):
        pattern = rf"""(?P<quote>["']?){flag_pattern(name)}(?P=quote)(?:{_VALUE})?"""
    elif name.isidentifier():
        pattern = rf"(?<![\w$]){name}=(?P<value>{_WORD})"
    else:
        pattern = f"(?P<value>{re.escape(name)})"
    reached = document.script.reached if document.script else []
    for match in re.finditer(pattern, text):
        place = match.start() if name.startswith("--") else match.start("value")
        if any(place in span for span in reached):
            yield match


def _removal(match: re.Match[str], text: str) -> tuple[int, int, str]:
    """With its line, if it has that to itself."""
    start, end = match.span()
    line_start = text.rfind("\n", 0, start) + 1
    is_first = not text[line_start:start].strip()
    if is_first and text[:line_start].endswith("\\\n"):
        return len(text[: line_start - 2].rstrip(" \t")), end, ""
    if is_first and (rest := re.match(r"[ \t]*\\?\n", text[end:])):
        return line_start, end + rest.end(), ""
    return len(text[:start].rstrip(" \t")), end, ""


def _addition(flags: list[str], text: str, document: Document) -> tuple[int, int, str]:
    command = document.command
    if command and command.end is not None:
        last_line = text[text.rfind("\n", 0, command.end) + 1 :]
        indent = last_line[: len(last_line) - len(last_line.lstrip(" \t"))] or "    "
        return command.end, command.end, "".join(f" \\\n{indent}{flag}" for flag in flags)
    # The command is put together as a string, so the flags go before its last one.
    for word in reversed(command.words if command else []):
        flag = word.partition("=")[0]
        if word.startswith("--") and (flag,) not in document.edits:
            for match in _statements(flag, text, document):
                return match.start(), match.start(), " ".join(flags) + " "
    return 0, 0, ""
