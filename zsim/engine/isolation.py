"""Finds the passes that nothing outside them can touch, by reading the program alone."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from zsim.mesh import RankGroup
from zsim.program.operations import (
    COMPUTE,
    Allocate,
    Collective,
    Free,
    Message,
    Operation,
    Pass,
    Timed,
    Wait,
    Work,
)

InFlight = tuple[Timed, ...]
"""These operations on side streams have not been waited for. They are in the order of issue."""


class Listing:
    """This holds what the engine needs to know of a list of operations before running it."""

    def __init__(self, operations: list[Operation]) -> None:
        self.size = len(operations)
        self.ordered = [op for op in operations if not isinstance(op, (Allocate, Free))]
        self.timed = [op for op in self.ordered if not isinstance(op, Wait)]
        self.collectives = [op for op in self.timed if isinstance(op, Collective)]
        uneven = (op for op in self.timed if isinstance(op, Work) and op.together.size > 1)
        self.groups: frozenset[RankGroup] = frozenset(
            [op.group for op in self.collectives]
            + [op.together for op in uneven if isinstance(op.seconds, np.ndarray)]
        )
        """The ranks of each of these groups wait for each other."""

    @cached_property
    def streams(self) -> set[str]:
        return {op.stream for op in self.timed}

    @cached_property
    def awaited(self) -> set[Timed]:
        return {earlier for op in self.ordered for earlier in op.after}

    def leaves(self, before: InFlight) -> InFlight:
        """Return what is in flight after the pass, given what was before it."""
        flying = dict.fromkeys(before)
        for op in self.ordered:
            if isinstance(op, Wait) or op.stream == COMPUTE:
                for awaited in op.after:
                    if awaited in flying:
                        _settle(flying, awaited)
            else:
                flying.pop(op, None)
                flying[op] = None
        return tuple(flying)


def isolated_passes(passes: Iterable[Pass], listings: dict[int, Listing]) -> list[bool]:
    """Return for each of a stage's passes whether it waits for all it starts, undisturbed.

    `summaries` is keyed by the `id` of each list of operations.
    """
    known: dict[tuple[int, int, bool], tuple[InFlight, bool]] = {}
    # Equal sets in flight are one object, so that a pass is looked up by identities alone.
    flying: InFlight = ()
    distinct = {flying: flying}
    isolated = []
    for each in passes:
        key = id(flying), id(each.operations), each.ranks is None
        if not (found := known.get(key)):
            listing = listings[key[1]]
            after = listing.leaves(flying)
            alone = each.ranks is None and after == flying and _passes_by(flying, listing)
            if each.ranks is not None:  # Ranks that skip a pass skip its waits too.
                after = tuple(dict.fromkeys(flying + after))
            found = known[key] = distinct.setdefault(after, after), alone
        flying, alone = found
        isolated.append(alone)
    return isolated


def _settle(flying: dict[Timed, None], awaited: Timed) -> None:
    """Remove an operation that has ended, those before it on its stream, and those it followed."""
    earlier = []
    for op in flying:
        earlier.append(op)
        if op is awaited:
            break
    streams, followed = {awaited.stream}, set[Timed]()
    for op in reversed(earlier):
        if op.stream in streams or op in followed:
            del flying[op]
            streams.add(op.stream)
            followed.update(op.after)


def _passes_by(flying: InFlight, listing: Listing) -> bool:
    """Return whether nothing in flight affects the pass. Only collectives slow other work."""
    return not any(
        (isinstance(op, Collective) and not isinstance(op, Message))
        or op.releases
        or op.stream in listing.streams
        or op in listing.awaited
        for op in flying
    )
