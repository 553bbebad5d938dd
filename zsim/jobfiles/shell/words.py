"""This module expands quotes and variables, and splits words, as bash does."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from tree_sitter import Node

from zsim.io.errors import ScenarioError
from zsim.jobfiles.shell.expressions import calculate
from zsim.jobfiles.shell.syntax import parse_shell, parts_of, source_of
from zsim.jobfiles.shell.unknown import Variables, computed, first_unknown, unset, without_unset

_NEXT_ITEM = "\ue004"
"""This character separates the items of `"${array[@]}"` until they are split."""
_EXPANSIONS = ("simple_expansion", "expansion", "arithmetic_expansion", "command_substitution")
_TEST_NODES = ("test_command", "binary_expression", "unary_expression", "parenthesized_expression")
_MOST_CHARACTERS = 200_000
_MOST_MATCHED = 1000


class _WordPart(NamedTuple):
    text: str
    splits: bool = False


class WordExpander:
    """This turns syntax nodes into strings, with the variables as they are at the time."""

    def __init__(self, variables: Variables) -> None:
        self.variables = variables

    def split(self, nodes: Sequence[Node]) -> list[str]:
        """Return the arguments that these words of a command or an array become."""
        words: list[str] = []
        for index, node in enumerate(nodes):
            is_open = bool(index and words) and nodes[index - 1].end_byte == node.start_byte
            for text, splits in self._pieces(node):
                items = re.split(rf"[ \t\n{_NEXT_ITEM}]+" if splits else _NEXT_ITEM, text)
                for number, item in enumerate(items):
                    is_open = is_open and not number
                    if is_open:
                        words[-1] += item
                    elif item or not splits:
                        words.append(item)
                        is_open = True
        check_length(words)
        return words

    def text(self, node: Node) -> str:
        """Return a word expanded but not split, as on the right of an assignment."""
        return "".join(piece.text for piece in self._pieces(node)).replace(_NEXT_ITEM, " ")

    def test_tokens(self, node: Node) -> list[str]:
        """Return a condition's tokens, flattened since the grammar misplaces `-a` and `-o`."""
        if node.type in _TEST_NODES:
            return [token for child in node.children for token in self.test_tokens(child)]
        return [self.text(node) if node.is_named else source_of(node)]

    def _inner_text(self, node: Node, start: int, end: int) -> str:
        return "".join(piece.text for piece in self._between(node, start, end, quoted=False))

    def _pieces(self, node: Node) -> list[_WordPart]:
        source = source_of(node)
        if node.type in _EXPANSIONS:
            return [_WordPart(self._expanded(node), splits=True)]
        if node.type == "string":
            if re.fullmatch(r'"\$(@|\{@\}|\{\w+\[@\]\})"', source):  # No word if there is no item.
                items = self._expanded(node.named_children[0])
                return [_WordPart(items)] if items else []
            inside = self._between(node, node.start_byte + 1, node.end_byte - 1, quoted=True)
            return [_WordPart("".join(piece.text for piece in inside))]
        if node.type in ("raw_string", "ansi_c_string"):
            return [_WordPart(source.removeprefix("$")[1:-1])]
        return list(self._between(node, node.start_byte, node.end_byte, quoted=False))

    def _between(self, node: Node, start: int, end: int, quoted: bool) -> Iterator[_WordPart]:
        """Yield the children's parts and the text around them, where the grammar leaves blanks."""
        escape = r'\\(?:\n|([$`"\\]))' if quoted else r"\\(?:\n|(.))"
        for child in node.named_children:
            if start <= child.start_byte < end and child.type != "string_content":
                own = source_of(child)
                lead = len(own) - len(own.lstrip()) if child.type in _EXPANSIONS else 0
                if before := source_of(node, start, child.start_byte + lead):
                    yield _WordPart(re.sub(escape, r"\1", before))
                yield from self._pieces(child)
                start = child.end_byte
        if rest := source_of(node, start, end):
            yield _WordPart(re.sub(escape, r"\1", rest))

    def _expanded(self, node: Node) -> str:
        if node.type == "command_substitution":
            return self._output(node)
        if node.type == "arithmetic_expansion":
            return self.calculated(node)
        if not (parts := parts_of(node)):
            return computed(source_of(node))
        items = self._items(parts[0])
        signs = node.children_by_field_name("operator")
        if not signs:
            return _NEXT_ITEM.join(items)
        if signs[0].start_byte < parts[0].start_byte:
            return self._prefixed(signs[0].type, parts[0], items)
        ends = [sign.start_byte for sign in signs[1:]] + [node.end_byte - 1]
        operands = [self._inner_text(node, s.end_byte, e) for s, e in zip(signs, ends, strict=True)]
        name, value = source_of(parts[0]), _NEXT_ITEM.join(items)
        if signs[0].type.lstrip(":") in ("-", "=", "+", "?"):
            return self._defaulted(name, value, signs[0].type, operands[0])
        changed = None if first_unknown(value) else _apply_modifier(value, signs[0].type, operands)
        return computed(source_of(node)) if changed is None else changed

    def _output(self, node: Node) -> str:
        """Return the output of `$(...)`, which is known only for arithmetic, `echo` and `cat`."""
        parts = parts_of(node)
        if not parts:
            return ""
        if source_of(parts[0]).startswith("cat") and (text := self.here_document(parts[0])):
            return text.rstrip("\n")
        stages = parts_of(parts[0]) if parts[0].type == "pipeline" else parts
        match [self.split(parts_of(s)) if s.type == "command" else [] for s in stages]:
            case [["expr", *terms]] | [["echo", *terms], ["bc"]]:
                return calculate(" ".join(terms).replace("^", "**"), self.variables)
            case [["echo", *terms]]:
                return " ".join(terms)
        return computed(source_of(node))

    def here_document(self, statement: Node) -> str | None:
        """Return the text of a statement's `<<EOF`, expanded unless its delimiter is quoted."""
        parts = {
            part.type: source_of(part) for each in parts_of(statement) for part in parts_of(each)
        }
        text = parts.get("heredoc_body")
        if text is None or not re.fullmatch(r"\w+", parts.get("heredoc_start", "")):
            return text
        escaped = text.replace('"', '\\"')
        return self.text(parse_shell(f'x="{escaped}"').children[0].children[-1])

    def calculated(self, node: Node) -> str:
        """Return the value of `$((...))`, `$[...]` or `((...))`."""
        inside = self._inner_text(node, node.children[0].end_byte, node.children[-1].start_byte)
        return calculate(inside, self.variables)

    def _items(self, name: Node) -> list[str]:
        if name.type != "subscript":
            key = source_of(name)
            if key in ("@", "*"):
                return self.variables.get("@", [])
            return self.variables.get(key, [unset(key)])[:1]
        array, index = source_of(name.children[0]), self.text(name.children[2])
        items = self.variables.get(array, [unset(array)])
        if index in ("@", "*"):
            return items if index == "@" else [" ".join(items)]
        if named := self.variables.get(f"{array}[{index}]"):
            return named
        position = calculate(index, self.variables)
        if first_unknown(position) or array not in self.variables:
            return [computed(source_of(name))]
        return items[int(position) :][:1]

    def _prefixed(self, sign: str, name: Node, items: list[str]) -> str:
        value = "".join(items)
        if unknown := first_unknown(value):
            return computed(unknown)
        if sign == "!":
            return "".join(self.variables.get(value, [unset(value)])[:1])
        return str(len(items) if source_of(name).endswith(("[@]", "[*]")) else len(value))

    def _defaulted(self, name: str, value: str, sign: str, operand: str) -> str:
        is_set = bool(without_unset(value)) or (not value and not sign.startswith(":"))
        if sign.endswith("+"):
            return operand if is_set else ""
        if is_set or sign.endswith("?"):
            return value
        if sign.endswith("="):
            self.variables[name] = [operand]
        return operand


def check_length(words: Sequence[str]) -> None:
    """Raise a `ScenarioError` if a command or variable has grown too long."""
    if sum(len(word) + 1 for word in words) > _MOST_CHARACTERS:
        raise ScenarioError(
            f"the limit for a command or variable is {_MOST_CHARACTERS:,} characters"
        )


def _apply_modifier(value: str, sign: str, operands: list[str]) -> str | None:
    """Return the value after a modifier such as `${x%.*}`, or None for an unknown form."""
    pattern, cuts = operands[0], range(len(value) + 1 if len(value) < _MOST_MATCHED else 0)
    if sign in ("#", "##"):
        found = [cut for cut in cuts if fnmatchcase(value[:cut], pattern)] or [0]
        return value[found[0] if sign == "#" else found[-1] :]
    if sign in ("%", "%%"):
        found = [cut for cut in cuts if fnmatchcase(value[cut:], pattern)] or [len(value)]
        return value[: found[-1] if sign == "%" else found[0]]
    if sign in ("/", "//") and pattern and not {*pattern} & {*"*?["}:
        return value.replace(pattern, "".join(operands[1:]), 1 if sign == "/" else -1)
    if sign == ":" and all(operand.isdigit() for operand in operands):
        return value[int(pattern) :][: int(operands[1]) if operands[1:] else None]
    return {",,": value.lower(), "^^": value.upper()}.get(sign)
