"""Reads PyTorch's out-of-memory message from a log, as launchers and terminals leave it.

The layouts are those of `c10/cuda/CUDACachingAllocator.cpp` and `CUDAMallocAsyncAllocator.cpp`.
A line may be wrapped anywhere, so they are matched with all blanks taken out.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from zsim.io.files import read_blocks
from zsim.io.units import GIB, KIB, MIB

_ANCHORS = ("Tried to", "to allocate", "Currently allocated", "Requested size")
_BEFORE, _AFTER = 600, 12_000
"""A message lies within so many characters of its anchor, with other ranks' lines in between."""
_MOST_EXCERPTS = 64
_WITHOUT_FIGURES = {
    "more than 1EB": "a request for more than 1 EB, which comes of a wrong shape",
    "DefaultCPUAllocator": "a failed allocation of host memory",
    "CUBLAS_STATUS_ALLOC_FAILED": "a failed allocation in cuBLAS",
    "failure 2 'out of memory'": "a failed allocation in NCCL",
    "Triton Error [CUDA]: out of memory": "a failed allocation in Triton",
    "cumem_allocator": "a failed allocation in vLLM",
    "out of memory": "an out-of-memory error",
    "OutOfMemoryError": "an out-of-memory error",
    "oom-kill": "a kill for lack of host memory",
    "SIGKILL": "a SIGKILL, which often comes of too little host memory",
}
_COLOURS = re.compile(r"(?:\x1b|\\u001b|\\x1b|\\033|\^\[)\[[\d;?]*[A-Za-z]")
_PREFIX = re.compile(
    r"""(?:[\s|│>]
    | \[[^\]]{0,100}\](?:<std\w+>)?:?   # torchrun, MPI and loggers
    | \([^()]{0,60}pid=[^()]{0,60}\)    # Ray and vLLM
    | \d+[-/]\d\d(?:[-/]\d+)?T?
    | \d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[-+]\d\d:?\d\d)?
    | (?:[EWI]\d{4}|ERROR|WARNING|INFO|CRITICAL|std(?:out|err)\ [FP]|-)(?=\s)
    | [\w.-]{1,80}(?::(?=\s)|\s+\|)     # srun, pdsh and docker compose
    )*""",
    re.VERBOSE,
)
_WRITER = re.compile(r"rank ?\d+|default\d+|pid=\d+|^\s*[\w.-]+:\s", re.IGNORECASE)
_RANK = re.compile(r"rank ?(\d{1,9})", re.IGNORECASE)
_NO_CONTENT = re.compile(r"[\s\x00-\x1f│|]|\\n")
_UNITS = {"bytes": 1, "KiB": KIB, "MiB": MIB, "GiB": GIB}
_SIZE = r"(\d{1,20}(?:\.\d{1,6})?)(bytes|[KMG]iB)"
_START = re.compile("(?=Triedtoallocate|Currentlyallocated:|limit.Requestedsize:)")
_FIGURES = {
    "requested": ("Triedtoallocate{}", "Requested(?:size)?:{}"),
    "capacity": ("totalcapaci?tyof{}", "{}totalcapacity", "Devicelimit:{}"),
    "free": ("{}(?:is)?free", r"accordingtoCUDA\):{}"),
    "allocated": ("{}(?:is|already)allocated", "Currentlyallocated:{}"),
    "unused": ("{}isreservedby", "{}cached"),
    "reserved": ("{}reservedintotal",),
    "own": ("thisprocesshas{}",),
    "allowed": ("{}allowed", r"memoryfraction\):{}"),
}


class Message(NamedTuple):
    """These are the figures of one message, in bytes. None stands for one that it lacks."""

    requested: int
    rounding: int
    """The request may differ from its printed size by this much."""
    capacity: int | None
    free: int | None
    allocated: int | None
    """Live tensors hold this."""
    unused: int | None
    """PyTorch has reserved this besides, and no tensor holds it."""
    own: int | None
    """The whole process holds this, by the driver's count."""
    processes: tuple[int, ...]
    """Each process that is listed by its id holds this. In a container one is the job itself."""
    allowed: int | None
    """The limit of `set_per_process_memory_fraction`, if that is below the capacity."""
    rank: int | None
    was_rejected: bool
    """PyTorch refused the request for its memory fraction, without asking the driver."""

    @property
    def is_whole(self) -> bool:
        """Return whether it has the figures that a cause follows from."""
        return None not in (self.capacity, self.free, self.allocated)


class CrashLog(NamedTuple):
    """This is what a log says about running out of memory."""

    message: Message | None
    """This is its last whole message, since a job may survive earlier ones."""
    other_error: str | None
    """Where there is no message, this names an error without figures, if it has one."""


def read_log(path: Path) -> CrashLog:
    """Return what a log of any size says, in one pass and in constant memory."""
    excerpts: deque[str] = deque(maxlen=_MOST_EXCERPTS)
    seen, tail = set[str](), ""
    for block in read_blocks(path):
        text = tail + block.replace("\xa0", " ")  # As in a log that was copied from a web page.
        excerpts += _excerpts(text)
        if not (excerpts and seen):
            seen |= {words for words in _WITHOUT_FIGURES if words in text}
        tail = text[-_BEFORE - _AFTER :]
    best = None
    for message in (each for excerpt in reversed(excerpts) for each in _messages(excerpt)):
        if not best or _detail(message) > _detail(best):
            best = message
    error = next((name for words, name in _WITHOUT_FIGURES.items() if words in seen), None)
    return CrashLog(best, None if best else error)


def _detail(message: Message) -> tuple[bool, bool, bool]:
    return message.is_whole, message.unused is not None, message.capacity is not None


def _excerpts(text: str) -> list[str]:
    """Return the stretches around the last anchors, in order."""
    places = []
    for anchor in _ANCHORS:
        place = len(text)
        for _ in range(_MOST_EXCERPTS // len(_ANCHORS)):
            if (place := text.rfind(anchor, 0, place)) < 0:
                break
            places.append(place)
    return [text[max(0, place - _BEFORE) : place + _AFTER] for place in sorted(places)]


def _messages(excerpt: str) -> Iterator[Message]:
    """Yield the messages, the last first. Each writer's lines are joined apart from the others."""
    lines: defaultdict[str, list[str]] = defaultdict(list)
    writer = ""
    for line in re.split(r"[\r\n]+", _COLOURS.sub("", excerpt)):
        prefix = found[0] if (found := _PREFIX.match(line)) else ""
        # A line without a prefix is the rest of one that a terminal has wrapped.
        writer = "".join(_WRITER.findall(prefix)) or writer
        lines[writer].append(line[len(prefix) :])
    for writer, own in reversed(lines.items()):
        rank = int(number[1]) if (number := _RANK.search(writer)) else None
        pieces = _START.split(_NO_CONTENT.sub("", "".join(own)))[1:]
        yield from filter(None, (_parsed(piece[:1500], rank) for piece in reversed(pieces)))


def _parsed(text: str, rank: int | None) -> Message | None:
    def find(name: str) -> re.Match[str] | None:
        matches = (re.search(pattern.format(_SIZE), text) for pattern in _FIGURES[name])
        return next(filter(None, matches), None)

    if not (request := find("requested")):
        return None
    sizes = {name: _bytes(*found.groups()) if (found := find(name)) else None for name in _FIGURES}
    capacity, allocated, unused = sizes["capacity"], sizes["allocated"], sizes["unused"]
    if sizes["reserved"] is not None and allocated is not None:
        unused = max(0, sizes["reserved"] - allocated)

    def on_the_card(size: int | None) -> int | None:
        """Where the driver does not know a figure, it gives 0 or 2^64."""
        return size if size and capacity and size <= capacity else None

    listed = (_bytes(*each) for each in re.findall(rf"Process\d+has{_SIZE}", text))
    decimals = len(request[1].partition(".")[2])
    return Message(
        requested=_bytes(*request.groups()),
        rounding=_UNITS[request[2]] // (2 * 10**decimals) + 1,
        capacity=capacity or None,
        free=sizes["free"],
        allocated=allocated,
        unused=unused,
        own=on_the_card(sizes["own"]),
        processes=tuple(filter(on_the_card, listed)),
        allowed=on_the_card(sizes["allowed"]),
        rank=rank,
        was_rejected=text.startswith("limit"),
    )


def _bytes(number: str, unit: str) -> int:
    return round(float(number) * _UNITS[unit])
