"""YAML and JSON text as plain data, with the line that each key is on."""

import io
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from zsim.errors import ScenarioError
from zsim.files import MOST_DEPTH, parse_json
from zsim.units import MIB

_MOST_YAML_CHARACTERS = 4 * MIB
_MOST_NODES = 500_000
"""After aliases are expanded."""
_LINES_OF_JSON_UP_TO = 100_000


def parse_document(text: str, file: str | None = None) -> tuple[Any, dict[str, int]]:
    """The data, and a line number for every dotted key."""
    if text.lstrip().startswith("{") and text.lstrip()[1:].lstrip().startswith('"'):
        with suppress(ScenarioError):  # YAML reads more than JSON does, and words the faults.
            data = parse_json(text, file)
            small = len(text) <= _LINES_OF_JSON_UP_TO
            return data, _yaml(text.replace("\t", " "), file)[1] if small else {}
    return _yaml(text, file)


def dump_document(data: Mapping[str, Any]) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(dict(data), text := io.StringIO())
    return text.getvalue()


def _yaml(text: str, file: str | None) -> tuple[Any, dict[str, int]]:
    if len(text) > _MOST_YAML_CHARACTERS:
        raise ScenarioError(
            "the limit for YAML is 4 MiB; keep a large inventory in JSON or CSV", file=file
        )
    yaml, walk = YAML(typ="safe", pure=True), _Walk(file)
    try:
        with warnings.catch_warnings(action="ignore"):
            root = yaml.compose(text)
            walk.visit(root, "", 0)
            return root and yaml.constructor.construct_document(root), walk.lines
    except ScenarioError:
        raise
    except RecursionError:
        raise walk.too_deep() from None
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError, AttributeError) as error:
        mark, problem = (
            getattr(error, "problem_mark", None),
            getattr(error, "problem", None) or error,
        )
        if "\t" in text or "\N{NO-BREAK SPACE}" in text:
            problem = f"{problem}; the file has tabs or no-break spaces, where YAML wants spaces"
        if isinstance(error, DuplicateKeyError):
            problem = f"{str(problem).partition(' with value')[0]}; keep one"
        raise ScenarioError(
            f"not valid YAML: {problem!s:.200}", None, file, mark and mark.line + 1
        ) from None


class _Walk:
    """Notes lines, and bounds what aliases can expand to before anything is built."""

    def __init__(self, file: str | None) -> None:
        self.file, self.nodes = file, 0
        self.lines: dict[str, int] = {}

    def too_deep(self) -> ScenarioError:
        return ScenarioError(f"nested more than {MOST_DEPTH} levels deep", file=self.file)

    def visit(self, node: Node | None, prefix: str, depth: int) -> None:
        self.nodes += 1
        if depth > MOST_DEPTH:
            raise self.too_deep()
        if self.nodes > _MOST_NODES:
            raise ScenarioError(
                f"aliases expand to more than {_MOST_NODES:,} values", file=self.file
            )
        children: list[tuple[object, Node, Node]] = []
        if isinstance(node, MappingNode):
            children = [(key.value, key, value) for key, value in node.value]
        elif isinstance(node, SequenceNode):
            children = [(index, item, item) for index, item in enumerate(node.value)]
        for name, start, child in children:
            if isinstance(name, list):
                raise ScenarioError(
                    "a key must be a word", None, self.file, start.start_mark.line + 1
                )
            self.lines[f"{prefix}{name}"] = start.start_mark.line + 1
            self.visit(child, f"{prefix}{name}.", depth + 1)
