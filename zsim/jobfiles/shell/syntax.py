"""These are the nodes of a script's syntax tree."""

from collections.abc import Iterator
from typing import NamedTuple


class Literal(NamedTuple):
    """This is plain text within a word."""

    text: str


class Parameter(NamedTuple):
    """This is `$name`, or `${<prefix>name[index]<operator><operands>}`."""

    name: str
    prefix: str = ""
    subscript: "Word | None" = None
    operator: str = ""
    operands: "tuple[Word, ...]" = ()


class Output(NamedTuple):
    """This is `$(body)`."""

    body: "Node"


class Calculation(NamedTuple):
    """This is `$((expression))` within a word, or the statement `((expression))`."""

    expression: "Word"


class Part(NamedTuple):
    """A word consists of parts. The content is None for a form that is not followed."""

    content: Literal | Parameter | Output | Calculation | None
    is_quoted: bool
    source: str = ""


class Word(NamedTuple):
    """A word stands at `span` in its text."""

    parts: list[Part]
    span: range

    @property
    def plain(self) -> str | None:
        """Return its text if it has no quotes and no expansions, and else None."""
        match self.parts:
            case [Part(Literal(text), False)]:
                return text
        return None


class Assignment(NamedTuple):
    """This is `name=value`, `name[index]+=value` or `name=(words)`."""

    name: str
    subscript: Word | None
    appends: bool
    value: Word | list[Word]


class Redirection(NamedTuple):
    """This is an operator, such as `2>` or `<<`, with its file or its here-document."""

    operator: str
    target: Word


class Simple(NamedTuple):
    """This is a command. Only `export` and its like have assignments among their words."""

    assignments: list[Assignment]
    words: list[Word | Assignment]
    span: range

    def word_spans(self) -> Iterator[range]:
        """Yield where its words and assigned values stand, which leaves out its comments."""
        for each in (*self.assignments, *self.words):
            value = each if isinstance(each, Word) else each.value
            for word in value if isinstance(value, list) else [value]:
                if not word.parts or word.parts[0].content != Output(NOTHING):  # As in `# why`.
                    yield word.span


class Redirected(NamedTuple):
    """This is a statement with redirections."""

    body: "Node"
    redirections: list[Redirection]


class Block(NamedTuple):
    """These statements run one after the other."""

    statements: "list[Node]"


class Chain(NamedTuple):
    """This is `left && right`, or `left || right` if it does not go on after success."""

    left: "Node"
    goes_on_after_success: bool
    right: "Node"


class Pipeline(NamedTuple):
    """Each stage runs in a subshell. So one stage alone stands for `( )` and for `&`."""

    stages: "list[Node]"


class Not(NamedTuple):
    """This is `! body`."""

    body: "Node"


class If(NamedTuple):
    """An `elif` is another `If` under `no`."""

    condition: "Node"
    yes: "Node"
    no: "Node"


class Case(NamedTuple):
    """Each item has patterns, a body, and the `;;`, `;&` or `;;&` that ends it."""

    subject: Word
    items: "list[tuple[list[Word], Node, str]]"


class For(NamedTuple):
    """This is a loop over words."""

    name: str
    words: list[Word]
    body: "Node"


class While(NamedTuple):
    """This is `while`, `until` or `for ((...))`, whose `step` follows each round."""

    condition: "Node"
    body: "Node"
    step: "Node"


class Function(NamedTuple):
    """This defines a function."""

    name: str
    body: "Node"


class Test(NamedTuple):
    """This is `[[ words ]]`."""

    words: list[Word]
    span: range


Node = (
    Simple | Redirected | Block | Chain | Pipeline | Not | If | Case | For | While | Function | Test
) | Calculation
NOTHING = Block([])
