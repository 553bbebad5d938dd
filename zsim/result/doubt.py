"""Which gaps keep a verdict from standing, found by simulating their extremes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from zsim.gaps import Gap, Overrides
from zsim.io.errors import ScenarioError
from zsim.result.memory import Verdict

VerdictWith = Callable[[Overrides], Verdict]


def deciding_gaps(as_read: Verdict, gaps: Sequence[Gap], verdict_with: VerdictWith) -> list[Gap]:
    """Return the gaps that could overturn the verdict as read, or none if it stands.

    Bounded gaps are tried together, each at its worst, since several small ones may add up.
    """
    direction, sign = ("less", -1) if as_read.as_read == "out-of-memory" else ("more", 1)
    doubts = [gap for gap in gaps if gap.may_need(direction)]
    if unbounded := [gap for gap in doubts if not gap.is_bounded]:
        return unbounded

    def tried(overrides: Overrides) -> Verdict | None:
        try:
            return verdict_with(overrides) if overrides else as_read
        except ScenarioError:  # The scenario was changed in a way that the bound cannot follow.
            return None

    def worst(gap: Gap) -> Overrides:
        if gap.memory == direction and len(gap.extremes) == 1:
            return gap.extremes[0]
        verdicts = [(tried(overrides), overrides) for overrides in ({}, *gap.extremes)]
        return min(verdicts, key=lambda v: sign * v[0].spare if v[0] else float("-inf"))[1]

    def overturn(*together: Gap) -> bool:
        overrides = {key: value for gap in together for key, value in worst(gap).items()}
        if not (verdict := tried(overrides)):
            return True
        reserve = verdict.device.reserve + sign * sum(gap.at_most or 0 for gap in together)
        moved = replace(verdict, device=replace(verdict.device, reserve=reserve))
        return moved.as_read != as_read.as_read

    if not overturn(*doubts):
        return []
    return [gap for gap in doubts if overturn(gap)] or [
        gap for gap in doubts if gap.at_most or worst(gap)
    ]
