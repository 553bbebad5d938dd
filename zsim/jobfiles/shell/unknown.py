"""Text that a script does not decide, such as `$1` or `$(date)`, carried along inside strings."""

import re

# Private-use characters, which hold no blank and so survive word splitting.
_UNSET, _COMPUTED, _END, _BLANK = "\ue000", "\ue001", "\ue002", "\ue003"
_ANY = re.compile(f"[{_UNSET}{_COMPUTED}]([^{_END}]*){_END}")
_ONLY_UNSET = re.compile(f"{_UNSET}[^{_END}]*{_END}")


def unset(name: str) -> str:
    """A variable or argument that is empty unless the caller gives it."""
    return f"{_UNSET}${name}{_END}"


def computed(source: str) -> str:
    """What only running `source` would tell."""
    return f"{_COMPUTED}{_BLANK.join(shown(source)[:60].split())}{_END}"


def first_unknown(text: str) -> str | None:
    found = _ANY.search(text)
    return shown(found[0]) if found else None


def is_unknown(text: str) -> bool:
    """Whether nothing at all is known of it."""
    return bool(text) and not _ANY.sub("", text)


def without_unset(text: str) -> str:
    """As it is when the script is started with no arguments and an empty environment."""
    return _ONLY_UNSET.sub("", text)


def after_unknown(text: str) -> str:
    return _ANY.split(text)[-1]


def shown(text: str) -> str:
    return _ANY.sub(r"\1", text).replace(_BLANK, " ")
