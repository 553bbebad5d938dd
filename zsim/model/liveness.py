"""Activation memory: the bytes of the values that are live, step by step."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zsim.model.backward import Step
from zsim.model.tape import Value


class Level(NamedTuple):
    activations: int = 0
    weight_copies: int = 0

    @property
    def bytes(self) -> int:
        return self.activations + self.weight_copies

    def above(self, other: "Level") -> "Level":
        return Level(self.activations - other.activations, self.weight_copies - other.weight_copies)


class Liveness:
    """A value that no step writes, such as a parameter, is someone else's and is not counted."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.born: dict[Value, int] = {}
        self.last_read: dict[Value, int] = {}
        for index, step in enumerate(steps):
            for value in step.writes:
                if value.base is None:
                    self.born[value] = index
            for value in (*step.reads, *step.writes):
                self.last_read[value.base or value] = index

    def live_across(self, index: int) -> list[Value]:
        """The values written before step `index` that it, or a later one, reads."""
        return [v for v, born in self.born.items() if born < index <= self.last_read[v]]

    def levels(self) -> Iterator[tuple[Level, Level]]:
        """For each step, the level while it runs and the level after it."""
        dying = defaultdict(list)
        for value in self.born:
            dying[self.last_read[value]].append(value)
        live = {"activation": 0, "weight copy": 0}
        for index, step in enumerate(self.steps):
            for value in step.writes:
                if value.base is None:
                    live[value.role] += value.bytes
            during = Level(live["activation"] + step.scratch, live["weight copy"])
            for value in dying.get(index, ()):
                live[value.role] -= value.bytes
            yield during, Level(live["activation"], live["weight copy"])
