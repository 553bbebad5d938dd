"""bash's grammar, from tree-sitter."""

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_BASH = Language(tree_sitter_bash.language())


def parse_shell(text: str) -> Node:
    return Parser(_BASH).parse(text.encode()).root_node


def source_of(node: Node, start: int | None = None, end: int | None = None) -> str:
    """A node's text, or the part of it between two byte positions of the script."""
    start, end = node.start_byte if start is None else start, node.end_byte if end is None else end
    return (node.text or b"")[start - node.start_byte : end - node.start_byte].decode()


def parts_of(node: Node) -> list[Node]:
    return [child for child in node.named_children if child.type != "comment"]
