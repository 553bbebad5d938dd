"""The change that makes a phase fit and costs the least time. Each one named was simulated."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import combinations
from typing import Any, NamedTuple

from zsim.analysis.changes import Option, more_hardware, options_for
from zsim.frameworks.framework import Change
from zsim.io.errors import ScenarioError
from zsim.program.operations import STEP_PHASES
from zsim.result.interval import StepRange
from zsim.result.outcome import Outcome
from zsim.simulation.run import simulate

_NEGLIGIBLE = 0.02
"""A slowdown below this is none, so that the simpler change wins."""
_MOST_PAIRS = 12
_ACCUMULATION = "training.accumulation"
"""Several options multiply it, each to keep the global batch."""


class Remedy(NamedTuple):
    phase: str
    change: Change
    verdict: str
    """Of the whole changed job; another phase may still fail."""
    step_time: float
    step_time_range: StepRange
    changes_numbers: list[str]
    """The keys of `change` with which the training computes something else."""
    same_numbers: "Remedy | None" = None
    """If there are such keys, the best remedy that has none."""

    def figures(self) -> dict[str, Any]:
        same_numbers = self.same_numbers and self.same_numbers.figures()
        return self._asdict() | self.step_time_range.figures() | {"same_numbers": same_numbers}


class _Trial(NamedTuple):
    options: tuple[Option, ...]
    fits: bool
    saved_bytes: int
    slowdown: float
    """Of a token."""
    verdict: str
    step_time: float
    step_time_range: StepRange

    @property
    def keys_that_change_numbers(self) -> list[str]:
        return [key for option in self.options if option.changes_numbers for key in option.change]

    @property
    def cost(self) -> tuple[float, bool, int, float]:
        noticeable = max(self.slowdown, 1 + _NEGLIGIBLE)
        return noticeable, bool(self.keys_that_change_numbers), len(self.options), self.slowdown


def remedy_for(outcome: Outcome) -> Remedy | None:
    """Single changes and pairs; failing those, more changes piled up, then more hardware."""
    if not (first := outcome.verdict.worst.first_overflow):
        return None
    phases: tuple[str, ...] = (first.phase,)
    if first.phase in STEP_PHASES:
        phases = STEP_PHASES
    elif first.phase == "init" and outcome.verdict.worst.space == "device":
        phases = ("init", *STEP_PHASES)  # What does not fit is the state that the steps need.
    search, options = _Search(outcome, phases), options_for(outcome, first.phase)
    best = search.best_of(options)
    if best and not best.keys_that_change_numbers:
        return search.remedy(best)
    plain = [option for option in options if not option.changes_numbers]
    same = search.best_of(plain) or search.piled_up(plain)
    if best := best or same or search.piled_up(options):
        other = search.remedy(same) if same and same is not best else None
        return search.remedy(best)._replace(same_numbers=other)
    hardware, pile = more_hardware(outcome), search.pile(plain)
    found = search.first([*((more,) for more in hardware), *((*pile, more) for more in hardware)])
    return found and search.remedy(found)


class _Search:
    def __init__(self, outcome: Outcome, phases: tuple[str, ...]) -> None:
        self.outcome, self.phases = outcome, phases
        fit = outcome.verdict_in(phases).worst
        self.space, self.peak, self.needed = fit.space, fit.point.bytes, fit.margin - fit.room
        self._trials: dict[str, _Trial | None] = {}

    def best_of(self, options: Sequence[Option]) -> _Trial | None:
        """Of single options, and of the likeliest pairs of those that do not suffice alone."""
        singles = self._singles(options)
        best = min((t for t in singles if t.fits), key=lambda t: t.cost, default=None)
        pairs = [
            (one.saved_bytes + other.saved_bytes < self.needed, one.slowdown * other.slowdown, both)
            for one, other in combinations((t for t in singles if not t.fits), 2)
            if not _clash(both := one.options + other.options)
        ]
        for _, slowdown, pair in sorted(pairs, key=lambda entry: entry[:2])[:_MOST_PAIRS]:
            if best and best.cost[0] <= max(slowdown, 1 + _NEGLIGIBLE):
                continue
            if (
                (trial := self._tried(pair))
                and trial.fits
                and not (best and best.cost <= trial.cost)
            ):
                best = trial
        return best

    def pile(self, options: Sequence[Option]) -> tuple[Option, ...]:
        """All that save something and go together, preferring of two the one that saves more."""
        piled: tuple[Option, ...] = ()
        for trial in sorted(self._singles(options), key=lambda t: -t.saved_bytes):
            if not _clash(more := piled + trial.options) and self._tried(more):
                piled = more
        return piled

    def piled_up(self, options: Sequence[Option]) -> _Trial | None:
        """The pile without each change that it fits without, the slowest going first."""
        pile = self.pile(options)
        if not (best := self.first(pile[:count] for count in range(len(pile), 1, -1))):
            return None
        for single in sorted(
            self._singles(best.options), key=lambda t: (-t.slowdown, t.saved_bytes)
        ):
            best = self.first([tuple(o for o in best.options if o not in single.options)]) or best
        return best

    def first(self, choices: Iterable[tuple[Option, ...]]) -> _Trial | None:
        return next((t for t in map(self._tried, choices) if t and t.fits), None)

    def remedy(self, trial: _Trial) -> Remedy:
        name = self.phases[0] if len(self.phases) == 1 else "training"
        change, keys = self._merged(trial.options), trial.keys_that_change_numbers
        return Remedy(name, change, trial.verdict, trial.step_time, trial.step_time_range, keys)

    def _singles(self, options: Sequence[Option]) -> list[_Trial]:
        """Those that the framework accepts, and that do not raise the peak."""
        trials = (self._tried((option,)) for option in options)
        return [trial for trial in trials if trial and (trial.fits or trial.saved_bytes >= 0)]

    def _tried(self, options: tuple[Option, ...]) -> _Trial | None:
        change = self._merged(options)
        if (key := repr(sorted(change.items()))) not in self._trials:
            self._trials[key] = self._simulated(options, change)
        return self._trials[key]

    def _simulated(self, options: tuple[Option, ...], change: Change) -> _Trial | None:
        try:
            changed = simulate(self.outcome.scenario.replace(change))
        except ScenarioError:
            return None
        verdict = changed.verdict_in(self.phases)
        peak = (verdict.device if self.space == "device" else verdict.host).point.bytes
        fits = verdict.word not in ("out-of-memory", "tight")
        slowdown = self.outcome.tokens_per_second / changed.tokens_per_second
        step = changed.step_time, changed.step_time_range
        return _Trial(options, fits, self.peak - peak, slowdown, changed.verdict.word, *step)

    def _merged(self, options: Sequence[Option]) -> Change:
        change = {key: value for option in options for key, value in option.change.items()}
        if _ACCUMULATION in change:
            now = self.outcome.job.settings.training.accumulation
            factors = (Fraction(option.change.get(_ACCUMULATION, now), now) for option in options)
            change[_ACCUMULATION] = int(now * math.prod(factors))
        return change


def _clash(options: Sequence[Option]) -> bool:
    """Whether two of them set one key, or a key and a part of it, to different values."""
    return any(
        f"{longer}.".startswith(f"{shorter}.") and one.change[key] != other.change[other_key]
        for one, other in combinations(options, 2)
        for key in one.change.keys() - {_ACCUMULATION}
        for other_key in other.change
        for shorter, longer in [sorted((key, other_key), key=len)]
    )
