"""A gap is what zsim could not read, had to guess or does not model, and what could matter."""

from collections.abc import Collection, Iterable
from typing import Annotated, Any

from pydantic import Field

from zsim.io.schema import ONE_OR_MORE, Bytes, Section, one_of

Overrides = dict[str, Any]
MOST_EXTREMES = 16


class Gap(Section):
    """A gap is a doubt about the job that could change the answer."""

    key: str
    """The user's own key or flag."""
    reason: str
    """What is not known, as a clause."""
    memory: Annotated[str, one_of("direction", "more", "less", "either", "same")]
    """What the truth may need against zsim's figure: `more`, `less`, `either` or the `same`."""
    settle: str = ""
    """How to settle it, as a sentence."""
    settled_by: Annotated[tuple[str, ...], ONE_OR_MORE] = ()
    """Scenario keys. Overriding one of them drops the gap."""
    extremes: Annotated[tuple[Overrides, ...], Field(max_length=MOST_EXTREMES)] = ()
    """Overrides by dotted key that bound the truth, with the job as read."""
    at_most: Bytes | None = None
    """A bound on the bytes by which a device's peak may differ, beyond any extremes."""
    phases: Annotated[tuple[str, ...], ONE_OR_MORE] = ()
    """The phases that it concerns; the default is all."""

    @property
    def advice(self) -> str:
        """Return a sentence on how to settle the gap."""
        if self.settle:
            return self.settle
        if self.settled_by:
            return f"Set {' or '.join(self.settled_by)}."
        return f"If you know it to be harmless, give --ignore {self.key}."

    @property
    def is_bounded(self) -> bool:
        """Return whether it is known how far the truth can lie from zsim's figure."""
        return bool(self.extremes) or self.at_most is not None

    def may_need(self, direction: str) -> bool:
        """Return whether the truth may need `more` or `less` memory than zsim's figure."""
        return self.memory in (direction, "either")

    def concerns(self, phases: Collection[str] | None) -> bool:
        """Return whether it concerns one of these phases. None stands for all of them."""
        return phases is None or not self.phases or not set(self.phases).isdisjoint(phases)

    def figures(self) -> dict[str, Any]:
        """Return the mapping of `Result.gaps`, which always says how to settle the gap."""
        return self.model_dump(mode="json", exclude_defaults=True) | {"settle": self.advice}


def open_gaps(gaps: Iterable[Gap], ignored: Collection[str]) -> list[Gap]:
    """Return each gap once, without those whose keys are ignored."""
    distinct = {(gap.key, gap.reason): gap for gap in gaps}
    return [gap for gap in distinct.values() if not any(same_key(gap.key, k) for k in ignored)]


def same_key(one: str, other: str) -> bool:
    """Return whether two keys or flags differ only in their dashes and letter case."""
    return len({key.strip().lstrip("-").replace("-", "_").lower() for key in (one, other)}) == 1
