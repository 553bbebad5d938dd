"""This module parses a script's statements."""

import re
from collections.abc import Callable

from zsim.jobfiles.shell import syntax
from zsim.jobfiles.shell.budget import Budget
from zsim.jobfiles.shell.scanner import BLANK_TO_FILL, WORD_ENDS, Scanner, ShellSyntaxError
from zsim.jobfiles.shell.syntax import NOTHING, Assignment, Block, Literal, Node, Part, Word

DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
_ENDS = r"(?=[ \t\n;&|<>()]|\Z)"
_BLANKS = re.compile(r"(?:[ \t]+|\\\n)*+(?:#[^\n]*)?")
_EMPTY_LINES = re.compile(r"(?:[ \t]*(?:#[^\n]*)?\n)*+")
_KEYWORD = re.compile(rf"(?:if|case|for|select|while|until|function|!|\{{|\[\[){_ENDS}")
_CLOSER = re.compile(rf"(?:then|elif|else|fi|do|done|esac|\}}){_ENDS}|\)|;[;&]|\Z")
_TIME = re.compile(r"time[ \t]+")
_AND_OR, _PIPE = re.compile(r"&&|\|\|"), re.compile(r"\|(?!\|)&?")
_SEPARATOR, _ITEM_END = re.compile(r";(?![;&])|&"), re.compile(r";;&|;;|;&")
_FUNCTION = re.compile(r"([\w:.-]++)[ \t]*\([ \t]*\)")
_PARENTHESES = re.compile(r"[ \t]*\([ \t]*\)")
_ASSIGNED = re.compile(r"[A-Za-z_]\w*+(?=(?:\[[^]\n]{0,200}\])?\+?=)", re.ASCII)
_REDIRECTION = re.compile(r"\d{0,3}(?:<<<|<<-?|[<>]&|>>|>\||<>|[<>](?!\())|&>>?")
_PROCESS = re.compile(r"[<>]\(")
_TEST_OPERATOR = re.compile(r"&&|\|\||[()<>]")
_ARGUMENTS = Word([Part(syntax.Parameter("@"), True)], range(0))


def parse_shell(text: str, budget: Budget) -> tuple[Node, int | None]:
    """Return the statements before the first that cannot be parsed, and where that starts."""
    parser, start = _Parser(text, budget), 0
    statements: list[Node] = []
    try:
        while parser.skip_lines() < len(text):
            start = parser.at
            statements.append(parser.statement())
    except ShellSyntaxError:
        return Block(statements), start
    return Block(statements), None


class _Parser(Scanner):
    def __init__(self, text: str, budget: Budget) -> None:
        super().__init__(text, budget)
        self.here_documents: list[tuple[str, Word, list[Part]]] = []
        """Their bodies start on the next line. Each has an operator, a delimiter and parts."""

    def skip_lines(self) -> int:
        while self.match(_BLANKS) and self.take("\n"):
            self.budget.step()
            while self.here_documents:
                self._here_document(*self.here_documents.pop(0))
            self.match(_EMPTY_LINES)
        return self.at

    def _here_document(self, operator: str, delimiter: Word, parts: list[Part]) -> None:
        name = "".join(p.content.text for p in delimiter.parts if isinstance(p.content, Literal))
        tabs = r"\t*" if operator.endswith("-") else ""
        self.budget.step(50 + len(name))
        end = re.compile(rf"(?m)^{tabs}{re.escape(name)}$|\Z").search(self.text, self.at)
        assert end
        body, self.at = re.sub(rf"(?m)^{tabs}", "", self.text[self.at : end.start()]), end.end()
        is_quoted = any(part.is_quoted for part in delimiter.parts)
        inner = _Parser(body, self.budget)
        parts += [Part(Literal(body), True)] if is_quoted else inner.word("", quoted=True).parts

    def _next(self, pattern: re.Pattern[str]) -> str:
        self.match(_BLANKS)
        return found[0] if (found := self.match(pattern)) else ""

    def _keyword(self, name: str) -> bool:
        self.skip_lines()
        following = self.text[self.at + len(name) : self.at + len(name) + 1]
        return following in WORD_ENDS and self.take(name)

    def block(self) -> Node:
        statements = []
        while not _CLOSER.match(self.text, self.skip_lines()):
            statements.append(self.statement())
        return Block(statements)

    def _block_up_to(self, closer: str) -> Node:
        body = self.block()
        self.expect(self.take(closer))
        return body

    def statement(self) -> Node:
        self.expect(not _CLOSER.match(self.text, self.at))
        node = self._pipeline()
        while operator := self._next(_AND_OR):
            node = syntax.Chain(node, operator == "&&", self._pipeline())
        if self._next(_SEPARATOR) == "&":  # Starting it in the background always succeeds.
            return Block([syntax.Not(syntax.Pipeline([node])), NOTHING])
        return node

    def _pipeline(self) -> Node:
        if self._keyword("!"):
            return syntax.Not(self._pipeline())
        self.match(_TIME)
        stages = [self._command()]
        while self._next(_PIPE):
            stages.append(self._command())
        return syntax.Pipeline(stages) if stages[1:] else stages[0]

    def _command(self) -> Node:
        self.budget.step(2)
        self.skip_lines()
        redirections: list[syntax.Redirection] = []
        node = self._compound() or self._simple(redirections)
        while self._redirection(redirections):
            pass
        return syntax.Redirected(node, redirections) if redirections else node

    def _compound(self) -> Node | None:
        if calculation := self.arithmetic():
            return calculation
        if self.take("("):
            return syntax.Pipeline([self._block_up_to(")")])
        if named := self.match(_FUNCTION):
            return syntax.Function(named[1], self._command())
        parsers: dict[str, Callable[[], Node]] = {
            "{": lambda: self._block_up_to("}"),
            "while": lambda: syntax.While(self.block(), self._loop_body(), NOTHING),
            "until": lambda: syntax.While(syntax.Not(self.block()), self._loop_body(), NOTHING),
            "select": lambda: self._for(Word([Part(None, True, "select")], range(0))),
            "if": self._if,
            "for": self._for,
            "case": self._case,
            "[[": self._test,
            "function": self._function,
        }
        keyword = self._next(_KEYWORD)
        self.expect(keyword != "!")
        return parsers[keyword]() if keyword else None

    def _if(self) -> Node:
        condition, yes = self._block_up_to("then"), self.block()
        if self.take("elif"):
            return syntax.If(condition, yes, self._if())
        no = self.block() if self.take("else") else NOTHING
        self.expect(self.take("fi"))
        return syntax.If(condition, yes, no)

    def _loop_body(self) -> Node:
        self._next(_SEPARATOR)
        self.expect(self._keyword("do"))
        return self._block_up_to("done")

    def _for(self, choice: Word | None = None) -> Node:
        self.match(_BLANKS)
        if self.take("(("):
            heads = []
            for end in (";", ";", "))"):
                heads.append(syntax.Calculation(self.word(end[0], quoted=True, nests=True)))
                self.expect(self.take(end))
            test = heads[1].expression.span
            is_endless = not self.text[test.start : test.stop].strip()
            loop = syntax.While(NOTHING if is_endless else heads[1], self._loop_body(), heads[2])
            return Block([syntax.Not(heads[0]), loop])  # Its 0 is no failure.
        name, words = self.word().plain or "", [_ARGUMENTS]
        if self._keyword("in"):
            words = list(iter(self._next_word, None))
        return syntax.For(name, [choice] if choice else words, self._loop_body())

    def _next_word(self) -> Word | None:
        self.match(_BLANKS)
        start = self.at
        if opening := self.match(_PROCESS):
            body = self._block_up_to(")")
            content = syntax.Output(body) if opening[0] == "<(" else None
            return Word([Part(content, True, opening[0] + "...)")], range(start, self.at))
        word = self.word()
        return word if word.span else None

    def _needed_word(self) -> Word:
        if not (word := self._next_word()):
            raise ShellSyntaxError
        return word

    def _case(self) -> Node:
        subject, items = self._needed_word(), []
        self.expect(self._keyword("in"))
        while not self._keyword("esac"):
            self.take("(")
            patterns = [self._needed_word()]
            while self._next(_PIPE):
                patterns.append(self._needed_word())
            self.expect(self.take(")"))
            items.append((patterns, self.block(), self._next(_ITEM_END) or ";;"))
        return syntax.Case(subject, items)

    def _test(self) -> Node:
        start = self.at - 2
        words: list[Word] = []
        while not self._keyword("]]"):
            if words and words[-1].plain in ("=~", "==", "=", "!="):
                words.append(self.word(" \t\n)&", nests=True))
            elif operator := self._next(_TEST_OPERATOR):
                self.budget.step()
                words.append(Word([Part(Literal(operator), False)], range(0)))
            else:
                words.append(self._needed_word())
        return syntax.Test(words, range(start, self.at))

    def _function(self) -> Node:
        name = self._needed_word().plain or ""
        self.match(_PARENTHESES)
        return syntax.Function(name, self._command())

    def _simple(self, redirections: list[syntax.Redirection]) -> Node:
        start = end = self.at
        assignments: list[Assignment] = []
        words: list[Word | Assignment] = []
        declares = False
        while True:
            if self._redirection(redirections):
                continue
            if (declares or not words) and (assignment := self._assignment()):
                (words if declares else assignments).append(assignment)
            elif word := self._next_word():
                declares = declares or (not words and word.plain in DECLARATIONS)
                words.append(word)
            else:
                break
            end = self.at
        self.expect(assignments or words or redirections)
        self.expect(not self.text.startswith("(", self.at))
        return syntax.Simple(assignments, words, range(start, end))

    def _assignment(self) -> Assignment | None:
        if not (name := self._next(_ASSIGNED)):
            return None
        index, appends = self.subscript(), self.take("+")
        self.expect(self.take("="))
        if not self.take("("):
            return Assignment(name, index, appends, self.word())
        items = []
        while self.skip_lines() and not self.take(")"):
            items.append(self._needed_word())
        return Assignment(name, index, appends, items)

    def _redirection(self, redirections: list[syntax.Redirection]) -> bool:
        self.match(_BLANKS)
        if BLANK_TO_FILL.match(self.text, self.at) or not (operator := self._next(_REDIRECTION)):
            return False
        target = self._needed_word()
        if operator in ("<<", "<<-"):
            parts: list[Part] = []
            self.here_documents.append((operator, target, parts))
            operator, target = "<<", Word(parts, range(0))
        elif operator == "<" and target.parts[0].source == "<(...)":
            operator = "<<<"
        redirections.append(syntax.Redirection(operator, target))
        return True
