"""This module gives what a few programs print, in the forms that launch scripts count with."""

import re
from pathlib import PurePosixPath

from zsim.jobfiles.shell.arithmetic import calculate
from zsim.jobfiles.shell.scanner import unescaped
from zsim.jobfiles.shell.state import State
from zsim.jobfiles.shell.unknown import first_unknown

_INTEGER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})")
_SUMS = re.compile(r"(?:[-+*/%()\s]|0\b|[1-9][0-9]{0,8}\b)++")
_LETTER_CASES = {("[:upper:]", "[:lower:]"): str.lower, ("[:lower:]", "[:upper:]"): str.upper}
_LETTER_CASES |= {("A-Z", "a-z"): str.lower, ("a-z", "A-Z"): str.upper}


def printed(words: list[str], text: str | None, state: State) -> str | None:
    """Return what a command prints when its input is `text`, or None if that is not known."""
    match words:
        case ["echo", "-n", *rest]:
            return " ".join(rest)
        case ["echo", "-e", *rest]:
            return unescaped(" ".join(rest)) + "\n"
        case ["echo", *rest] if not re.fullmatch("-[neE]+", "".join(rest[:1])):
            return " ".join(rest) + "\n"
        case ["printf", form, *rest]:
            return _formatted(form, rest, state)
        case ["cat"] | ["tee", *_]:
            return text
    if any(map(first_unknown, [*words, text or ""])):
        return None
    return _from_arguments(words, state) or (
        None if text is None else _filtered(words, text, state)
    )


def _from_arguments(words: list[str], state: State) -> str | None:
    match words:
        case ["expr", *terms] if _SUMS.fullmatch(" ".join(terms)) and len(terms) > 2:
            return calculate(" ".join(terms), state) + "\n"
        case ["basename", path]:
            return PurePosixPath(path).name + "\n"
        case ["seq", *bounds] if 0 < len(bounds) < 4 and all(map(_INTEGER.fullmatch, bounds)):
            *others, last = map(int, bounds)
            first, step = (*others, 1, 1)[:2]
            if step > 0:
                state.budget.step(max(0, last - first) // step)
                return "".join(f"{number}\n" for number in range(first, last + 1, step))
    return None


def _filtered(words: list[str], text: str, state: State) -> str | None:
    state.budget.spend(len(text))
    state.budget.step(text.count("\n"))
    lines, joined = text.splitlines(), "".join(words[1:])
    match words:
        case ["bc"] if _SUMS.fullmatch(text) and len(lines) == 1:
            return calculate(text, state) + "\n"
        case ["wc", "-l" | "-w" as flag]:
            count = text.count("\n") if flag == "-l" else len(text.split())
            return f"{count}\n"
        case ["tr", old, new] if (old, new) in _LETTER_CASES:
            return _LETTER_CASES[old, new](text)
        case ["tr", old, new] if len(unescaped(old)) == len(unescaped(new)) == 1:
            return text.replace(unescaped(old), unescaped(new))
        case ["awk", *_] if found := re.fullmatch(r"(?:-F([,:;]))?\{ ?print NF ?\}", joined):
            return "".join(f"{len(line.split(found[1])) if line else 0}\n" for line in lines)
        case ["cut", *_] if found := re.fullmatch(r"-d(.)-f([1-9])", joined):
            cells = (line.split(found[1]) for line in lines)
            return "".join(
                f"{''.join(c[int(found[2]) - 1 :][:1] if c[1:] else c)}\n" for c in cells
            )
    return None


def _formatted(form: str, arguments: list[str], state: State) -> str | None:
    """Return what `printf` prints for a format with only `%s` and `%d`."""
    pieces = re.split(r"(%.?)", unescaped(form))
    slots = pieces[1::2]
    if {*slots} - {"%s", "%d"} or first_unknown(form):
        return None
    rounds = max(1, -(-len(arguments) // len(slots))) if slots else 1
    state.budget.step(rounds * len(pieces))
    state.budget.spend(rounds * len(form))
    values = iter(arguments)
    filled = [next(values, "") if piece in ("%s", "%d") else piece for piece in pieces * rounds]
    numbers = (new for old, new in zip(pieces * rounds, filled, strict=True) if old == "%d")
    return "".join(filled) if all(map(_INTEGER.fullmatch, numbers)) else None
