"""Which gaps keep a verdict from standing, found by simulating their extremes."""

from collections.abc import Callable, Sequence

from zsim.gaps import Gap, Overrides
from zsim.io.errors import ScenarioError
from zsim.result.memory import Verdict

VerdictWith = Callable[[Overrides], Verdict]


def deciding_gaps(as_read: Verdict, gaps: Sequence[Gap], verdict_with: VerdictWith) -> list[Gap]:
    """Return the gaps that could overturn the verdict as read, or none if it stands.

    Bounded gaps are tried together, each at its worst, since several small ones may add up.
    """
    direction = "less" if as_read.as_read == "out-of-memory" else "more"
    doubts = [gap for gap in gaps if gap.may_need(direction)]
    if unbounded := [gap for gap in doubts if not gap.extremes]:
        return unbounded

    def overturns(overrides: Overrides) -> bool:
        try:
            return bool(overrides) and verdict_with(overrides).as_read != as_read.as_read
        except ScenarioError:  # The scenario was changed in a way that the bound cannot follow.
            return True

    def worst(gap: Gap) -> Overrides:
        if gap.memory == direction and len(gap.extremes) == 1:
            return gap.extremes[0]
        sign = 1 if direction == "more" else -1

        def spare(overrides: Overrides) -> float:
            try:
                return sign * (verdict_with(overrides) if overrides else as_read).spare
            except ScenarioError:
                return float("-inf")

        return min(({}, *gap.extremes), key=spare)

    extremes = [worst(gap) for gap in doubts]
    if not overturns({key: value for each in extremes for key, value in each.items()}):
        return []
    moving = [(gap, each) for gap, each in zip(doubts, extremes, strict=True) if each]
    return [gap for gap, each in moving if overturns(each)] or [gap for gap, _ in moving]
