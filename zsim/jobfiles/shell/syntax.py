"""This module parses bash with tree-sitter."""

import re

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_BASH = Language(tree_sitter_bash.language())


def parse_shell(text: str) -> Node:
    """Return the root of the script's syntax tree."""
    # A comment between backticks is an idiom of long commands, and the grammar misreads it.
    blanked = re.sub(rb"(?<=\s)` *#[^`\n]*`", lambda found: b" " * len(found[0]), text.encode())
    return Parser(_BASH).parse(blanked).root_node


def first_error_line(node: Node) -> int:
    """Return the line of the first syntax error in `node`."""
    while not node.is_error and (faulty := [c for c in node.children if c.has_error]):
        node = faulty[0]
    return node.start_point.row + 1


def source_of(node: Node, start: int | None = None, end: int | None = None) -> str:
    """Return a node's text, or the part of it between two byte positions of the script."""
    start, end = node.start_byte if start is None else start, node.end_byte if end is None else end
    return (node.text or b"")[start - node.start_byte : end - node.start_byte].decode()


def parts_of(node: Node) -> list[Node]:
    """Return a node's named children, without comments."""
    return [child for child in node.named_children if child.type != "comment"]
