"""Placeholders inside strings stand for what a script leaves unknown, such as `$1` or `$(date)`."""

import re
from itertools import takewhile

Variables = dict[str, list[str]]
"""A plain variable is an array of one."""
# Private-use characters, which hold no blank and so survive word splitting.
_UNSET, _COMPUTED, _END, _BLANK = "\ue000", "\ue001", "\ue002", "\ue003"
_ANY = re.compile(f"[{_UNSET}{_COMPUTED}]([^{_END}]*){_END}")
_ONLY_UNSET = re.compile(f"{_UNSET}[^{_END}]*{_END}")


def unset(name: str) -> str:
    """Return the placeholder for a variable or argument that is empty unless the caller sets it."""
    return f"{_UNSET}${name}{_END}"


def computed(source: str) -> str:
    """Return the placeholder for a value that only running `source` would give."""
    return f"{_COMPUTED}{_BLANK.join(readable(source)[:60].split())}{_END}"


def first_unknown(text: str) -> str | None:
    """Return the first placeholder in the text as the script spells it, or None."""
    found = _ANY.search(text)
    return readable(found[0]) if found else None


def is_unknown(text: str) -> bool:
    """Return whether the text consists only of placeholders."""
    return bool(text) and not _ANY.sub("", text)


def without_unset(text: str) -> str:
    """Return the text as it is if the script gets no arguments and an empty environment."""
    return _ONLY_UNSET.sub("", text)


def after_unknown(text: str) -> str:
    """Return the part of the text after its last placeholder."""
    return _ANY.split(text)[-1]


def readable(text: str) -> str:
    """Return the text with each placeholder as the script spells it."""
    return _ANY.sub(r"\1", text).replace(_BLANK, " ")


def merge_branches(one: Variables, other: Variables, unknown: str) -> Variables:
    """Return the variables after either of two branches, with `unknown` where they differ."""
    return {
        name: _merge_values(one.get(name, [""]), other.get(name, [""]), unknown)
        for name in one | other
    }


def _merge_values(one: list[str], other: list[str], unknown: str) -> list[str]:
    """Keep the words that both start with, and give each later flag an unknown value."""
    if one == other:
        return one
    is_text = len(one) == len(other) == 1
    if is_text:
        one, other = one[0].split(), other[0].split()
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    words = [word for word, _ in pairs]
    rest = one[len(words) :] + other[len(words) :]
    if rest and not rest[0].startswith("--"):
        words.append(unknown)
    for flag in dict.fromkeys(word.partition("=")[0] for word in rest if word.startswith("--")):
        words += [flag, unknown]
    return [" ".join(words)] if is_text else words
