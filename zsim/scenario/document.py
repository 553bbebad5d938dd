"""YAML and JSON text as plain data, with the line that each key is on."""

import io
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from zsim.errors import ScenarioError


def parse_document(text: str, file: str | None = None) -> tuple[Any, dict[str, int]]:
    """The data, and a line number for every dotted key."""
    lines: dict[str, int] = {}
    try:
        data = YAML(typ="safe", pure=True).load(text)
        _note_lines(YAML(typ="safe", pure=True).compose(text), "", lines)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or "unreadable"
        raise ScenarioError(
            f"not valid YAML: {problem}", None, file, mark and mark.line + 1
        ) from None
    return data, lines


def dump_document(data: Mapping[str, Any]) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(dict(data), text := io.StringIO())
    return text.getvalue()


def _note_lines(node: Node | None, prefix: str, lines: dict[str, int]) -> None:
    if isinstance(node, MappingNode):
        children = [(key.value, key, value) for key, value in node.value]
    elif isinstance(node, SequenceNode):
        children = [(index, item, item) for index, item in enumerate(node.value)]
    else:
        return
    for name, start, child in children:
        lines[f"{prefix}{name}"] = start.start_mark.line + 1
        _note_lines(child, f"{prefix}{name}.", lines)
