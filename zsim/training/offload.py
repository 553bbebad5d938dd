"""Moves a trainer's resting state to the host and back, between the phases of an RL step."""

from collections.abc import Collection
from typing import Literal, get_args

from zsim.program.operations import Allocate, Category, Size
from zsim.program.writer import Writer

State = Literal["parameters", "gradients", "optimizer", "reference"]
STATES: tuple[State, ...] = get_args(State)
REFERENCE = "reference model"
"""The reference's weights are allocated under this name."""
TO_HOST, TO_DEVICE = "offload between phases", "reload between phases"
_MOMENTS = (Category.FIRST_MOMENT, Category.SECOND_MOMENT, Category.MOMENTUM)


class Offloader:
    """Knows which state is away. It works on the ledger, and so under any framework."""

    def __init__(self, out: Writer, asked: Collection[str]) -> None:
        self.out = out
        with_parameters = ("gradients", "reference") if "parameters" in asked else ()
        self.movable = [state for state in STATES if state in (*asked, *with_parameters)]
        self.away: dict[State, list[Allocate]] = {}

    def keep_only(self, needed: Collection[State]) -> None:
        """Send away the state that is not `needed`, and then bring back what is."""
        resting = [each for each in self.out.live if each.space == "device"]
        for state in self.movable:
            if state not in needed and state not in self.away:
                self.away[state] = [each for each in resting if _state_of(each) == state]
                self._move(state, self.away[state], leaves=True)
        for state in needed:
            self._move(state, self.away.pop(state, []), leaves=False)

    def _move(self, state: State, allocations: list[Allocate], leaves: bool) -> None:
        """Gradient buffers hold nothing between updates, so they are freed and not copied."""
        out, is_copied = self.out, state != "gradients"
        size: Size = sum(each.bytes for each in allocations)
        if not allocations or out.cluster.device.unified_memory:
            return
        if is_copied or not leaves:
            out.mirror(allocations, 1, "host" if leaves else "device")
        if is_copied:
            out.copy(TO_HOST if leaves else TO_DEVICE, size, "pcie")
        if is_copied or leaves:
            out.mirror(allocations, -1, "device" if leaves else "host")


def _state_of(allocation: Allocate) -> State | None:
    if allocation.name == REFERENCE:
        return "reference"
    if allocation.category in _MOMENTS or allocation.name == "master copy":
        return "optimizer"
    if allocation.category in (Category.PARAMETER, Category.MASTER):
        return "parameters"
    return "gradients" if allocation.category is Category.GRADIENT else None
