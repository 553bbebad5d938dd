"""A document's text with its edits made, and everything else as the user wrote it."""

import io
import json
import re
from collections.abc import Callable, MutableMapping
from difflib import SequenceMatcher
from typing import Any

import hjson
import tomlkit
from ruamel.yaml import YAML
from ruamel.yaml.util import load_yaml_guess_indent

from zsim.jobfiles.documents import Document, KeyPath
from zsim.jobfiles.launch.script_editing import edited_script

Edits = dict[KeyPath, Any]
_NEVER_WRAP = 1 << 20


def before_and_after(document: Document) -> tuple[str, str]:
    """The first is the document's own text, unless writing it again moves its lines."""
    if document.syntax == "script":
        return document.text, edited_script(document)
    render = _RENDERERS[document.syntax]
    own, plain = document.text.splitlines(), render(document.text, {}).splitlines()
    changed = render(document.text, document.edits).splitlines()
    # Lines that no edit touched keep the user's spelling, such as `True` or `null`.
    if document.syntax == "yaml" and len(own) == len(plain):
        for a, b, size in SequenceMatcher(
            None, plain, changed, autojunk=False
        ).get_matching_blocks():
            changed[b : b + size] = own[a : a + size]
        plain = own
    return "".join(f"{line}\n" for line in plain), "".join(f"{line}\n" for line in changed)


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
    """By file, the lines that go and come, each run under the section that it stands in."""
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
    """The TOML table, or the key of the YAML or JSON mapping, that holds `line`."""
    depth = len(line) - len(line.lstrip())
    pattern = rf"\[[\w.]+\]\s*$| {{0,{depth - 1}}}\S+:( {{)?$" if depth else r"\[[\w.]+\]\s*$"
    return [each for each in above if re.match(pattern, each)][-1:] if line.strip() else []
