"""YAML text as plain data, with the line that each key is on."""

import re
import warnings
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from zsim.io.errors import ScenarioError
from zsim.io.files import MOST_DEPTH
from zsim.io.units import DOTTED_THOUSANDS, MIB

_MOST_YAML_CHARACTERS = 4 * MIB
_MOST_NODES = 500_000
"""The most values in a document, once its aliases are expanded."""
_LAST_THREE_DIGITS = re.compile(r"0\d\d\b.*")


def parse_yaml(
    text: str, file: str | None, repeated: dict[str, int] | None = None
) -> tuple[Any, dict[str, int]]:
    """Return the text's content, and the line of each dotted key.

    A repeated key is an error, unless `repeated` is there to take its line. The last then counts.
    """
    if len(text) > _MOST_YAML_CHARACTERS:
        raise ScenarioError(
            "the limit for YAML is 4 MiB; keep a large inventory in JSON or CSV", file=file
        )
    yaml, checker = YAML(typ="safe", pure=True), _NodeChecker(file, repeated)
    try:
        with warnings.catch_warnings(action="ignore"):
            root = _only_document(yaml, text, file)
            checker.visit(root, "", 0)
            return root and yaml.constructor.construct_document(root), checker.lines
    except ScenarioError:
        raise
    except RecursionError:
        raise checker.too_deep() from None
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError, AttributeError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or error
        if "\t" in text or "\N{NO-BREAK SPACE}" in text:
            problem = f"{problem}; the file has tabs or no-break spaces, where YAML wants spaces"
        if isinstance(error, DuplicateKeyError):
            problem = f"{str(problem).partition(' with value')[0]}; keep one"
        raise ScenarioError(
            f"not valid YAML: {problem!s:.200}", None, file, mark and mark.line + 1
        ) from None


def as_read(text: str) -> str:
    """Return valid YAML without what is not read: empty documents, and keys that come again."""
    checker = _NodeChecker(None, {})
    if not (root := _only_document(YAML(typ="safe", pure=True), text, None)):
        return text
    checker.visit(root, "", 0)
    end = root.end_mark.index
    marker = re.compile(r"(?m)^(---|\.\.\.)").search(text, end)
    text = text[: marker.start()] if marker else text
    done = len(text)
    for span in sorted(checker.overridden, key=lambda span: -span.start):
        text, done = text[: span.start] + text[min(span.stop, done) :], span.start
    return text


def _only_document(yaml: YAML, text: str, file: str | None) -> Node | None:
    """Return the text's one document. A `---` with nothing after it starts no second one."""
    roots: list[Node] = [
        root
        for root in yaml.compose_all(text)
        if not isinstance(root, ScalarNode) or root.value or root.style
    ]
    if len(roots) > 1:
        line = roots[1].start_mark.line + 1
        raise ScenarioError("a second YAML document; keep one in each file", None, file, line)
    return roots[0] if roots else None


class _NodeChecker:
    """Notes each key's line, and bounds what aliases expand to before anything is built."""

    def __init__(self, file: str | None, repeated: dict[str, int] | None) -> None:
        self.file, self.repeated, self.nodes = file, repeated, 0
        self.overridden: set[range] = set()
        """These parts of the text are keys, with their values, that a later one replaces."""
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
            if self.repeated is not None:
                self.repeated |= self._keep_last(node, prefix)
            children = [(key.value, key, value) for key, value in node.value]
        elif isinstance(node, SequenceNode):
            children = [(index, item, item) for index, item in enumerate(node.value)]
        elif isinstance(node, ScalarNode) and DOTTED_THOUSANDS.fullmatch(node.value):
            # As the float 32.0, `32.000` would pass for a count.
            node.tag = "tag:yaml.org,2002:str"
        previous = None
        for name, start, child in children:
            self._refuse_split_number(previous, start)
            previous = child
            if isinstance(name, list):
                raise ScenarioError(
                    "a key must be a word", None, self.file, start.start_mark.line + 1
                )
            self.lines[f"{prefix}{name}"] = start.start_mark.line + 1
            self.visit(child, f"{prefix}{name}.", depth + 1)

    def _keep_last(self, node: MappingNode, prefix: str) -> dict[str, int]:
        """Drop each key that comes again, as PyYAML does, and return the later ones' lines."""
        pairs, lines = node.value, {}
        last = {key.value: key for key, _ in pairs if isinstance(key, ScalarNode)}
        node.value = []
        for index, (key, value) in enumerate(pairs):
            if not isinstance(key, ScalarNode) or last[key.value] is key:
                node.value.append((key, value))
            else:
                lines[prefix + key.value] = last[key.value].start_mark.line + 1
                self.overridden.add(
                    range(key.start_mark.index, pairs[index + 1][0].start_mark.index)
                )
        return lines

    def _refuse_split_number(self, left: Node | None, right: Node) -> None:
        """Raise for `4,096` between brackets, where the comma would make it 4 and 96."""
        if (
            isinstance(left, ScalarNode)
            and isinstance(right, ScalarNode)
            and right.start_mark.index == left.end_mark.index + 1
            and right.start_mark.line == left.end_mark.line
            and left.value.isdigit()
            and _LAST_THREE_DIGITS.fullmatch(right.value)
        ):
            message = f"the comma splits {left.value},{right.value} in two; leave it out"
            raise ScenarioError(message, None, self.file, right.start_mark.line + 1)
