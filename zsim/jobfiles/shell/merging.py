"""The variables after a branch that only running the script would decide."""

from itertools import takewhile

from zsim.jobfiles.shell.arithmetic import Variables


def merged(one: Variables, other: Variables, unknown: str) -> Variables:
    return {
        name: _merged(one.get(name, [""]), other.get(name, [""]), unknown) for name in one | other
    }


def _merged(one: list[str], other: list[str], unknown: str) -> list[str]:
    """Flags that both have stay. One that only a branch adds gets an unknown value."""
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
