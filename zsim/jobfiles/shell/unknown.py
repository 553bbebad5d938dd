"""Placeholders inside strings stand for what a script leaves unknown, such as `$1` or `$(date)`."""

import re

Variables = dict[str, list[str]]
"""A plain variable is an array of one."""
# Private-use characters. A placeholder's text is in them too, so that no shell syntax touches it.
_UNSET, _COMPUTED, _CONDITION, _END = "\ue000", "\ue001", "\ue002", "\ue003"
_HIDDEN = {code: 0xE080 + code for code in range(128)}
_SHOWN = {hidden: code for code, hidden in _HIDDEN.items()}
RESERVED = re.compile("[\ue000-\ue0ff]")
_REST = f"([^{_UNSET}-{_END}]*){_END}"
_ANY = re.compile(f"[{_UNSET}{_COMPUTED}{_CONDITION}]{_REST}")
_ONLY_UNSET = re.compile(_UNSET + _REST)
_ONLY_CONDITION = re.compile(_CONDITION + _REST)


def unset(name: str) -> str:
    """Return the placeholder for a variable or argument that is empty unless the caller sets it."""
    return _placeholder(_UNSET, f"${name}", 60)


def computed(source: str, *inputs: str) -> str:
    """Return the placeholder for a value that only running `source` would give.

    If an input hangs on a condition, so does the value, and deciding that may make both known.
    """
    return first_condition(source, *inputs) or _placeholder(_COMPUTED, source, 60)


def condition(source: str, *inputs: str) -> str:
    """Return the placeholder for a condition, and for every value that its outcome decides."""
    return first_condition(source, *inputs) or _placeholder(_CONDITION, source, 300)


def _placeholder(kind: str, source: str, length: int) -> str:
    words = RESERVED.sub("", readable(source[: 2 * length]))[:length].split()
    return f"{kind}{' '.join(words).translate(_HIDDEN)}{_END}"


def first_condition(*texts: str) -> str:
    """Return the first condition's placeholder in the texts, or an empty string."""
    return next((found[0] for text in texts if (found := _ONLY_CONDITION.search(text))), "")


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
    return _ANY.sub(r"\1", text).translate(_SHOWN)
