"""A fix makes a job fit in memory at the least cost in time. Each one offered was simulated."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import combinations
from typing import Any, NamedTuple

from zsim.analysis.depth import Estimate, blocks_to_estimate
from zsim.analysis.editing import editing
from zsim.analysis.fix_candidates import (
    HOST_MEMORY,
    FixCandidate,
    adapters,
    enough_host_memory,
    expandable_segments,
    fix_candidates,
    more_ranks,
)
from zsim.analysis.rl_fixes import RL_PHASES
from zsim.engine.garbage import collector_paused
from zsim.frameworks.framework import Change
from zsim.io.errors import ScenarioError
from zsim.jobfiles.edits import Edit
from zsim.program.operations import STEP_PHASES
from zsim.result.memory import Fit, HighPoint
from zsim.result.outcome import Outcome
from zsim.scenario.loading import value_at
from zsim.simulation.run import simulate

_NEGLIGIBLE = 0.02
"""A slowdown below this counts as none, so that the simpler fix wins."""
_MOST_PAIRS = 12
_ACCUMULATION = "training.accumulation"
"""Several candidates may multiply this key, each to keep the global batch."""
_STAGE, _DS_STAGE = "sharding.stage", "sharding.options.zero_optimization.stage"
_ANY_HOST = FixCandidate({HOST_MEMORY: "1024 TiB"})


class Fix(NamedTuple):
    """A fix is an edit of the job, under which `phase` was simulated to fit."""

    phase: str
    edit: Edit
    outcome: Outcome
    """This is the whole edited job's, in which another phase may still fail."""
    changes_numbers: list[str]
    """These keys of the change make the training compute something else."""
    kind: str = "settings"
    """This is `settings`, `offload`, `LoRA`, `QLoRA` or `hardware`."""
    same_numbers: "Fix | None" = None
    """If it changes the numbers, this is the best fix on these devices that does not."""
    alternatives: "tuple[Fix, ...]" = ()
    """Where the whole model cannot be trained on these devices alone, these would fit too."""

    @property
    def change(self) -> Change:
        """Return the overrides that say the same as the edit."""
        return self.edit.change

    @property
    def step_time(self) -> float:
        """Return the seconds of the edited job's step."""
        return self.outcome.step_time

    @property
    def verdict(self) -> str:
        """Return the edited job's verdict, with the gaps that the edit leaves."""
        return self.outcome.verdict.word

    def figures(self) -> dict[str, Any]:
        """Return the fix as the JSON reports it."""
        verdict = self.outcome.verdict
        return {
            "phase": self.phase,
            "kind": self.kind,
            **self.edit.figures(),
            "verdict": verdict.word,
            "verdict_as_read": verdict.as_read,
            "deciding_gaps": [gap.key for gap in verdict.deciding_gaps],
            "step_time": self.step_time,
            **self.outcome.step_time_range.figures(),
            "peak_bytes": verdict.device.point.bytes,
            "node_host_peak_bytes": verdict.host.point.bytes,
            "changes_numbers": self.changes_numbers,
            "same_numbers": self.same_numbers and self.same_numbers.figures(),
            "alternatives": [each.figures() for each in self.alternatives],
        }


class _Trial(NamedTuple):
    candidates: tuple[FixCandidate, ...]
    fitting: tuple[Edit, Outcome | Estimate] | None
    """This is None unless the phases fit."""
    saved_bytes: int
    slowdown: float
    """This is the ratio of the new time per token to the old."""
    verdict: str
    host: Fit
    moves_peak: bool
    """If so, a change that saves nothing at the old peak may save something at this one."""

    @property
    def fits(self) -> bool:
        return self.fitting is not None

    @property
    def offloads(self) -> bool:
        return any(candidate.offloads for candidate in self.candidates)

    @property
    def keys_that_change_numbers(self) -> list[str]:
        keys = (key for c in self.candidates if c.changes_numbers for key in c.change)
        return [key for key in keys if not key.startswith("sharding")]

    @property
    def cost(self) -> tuple[float, bool, int, float, bool]:
        noticeable = max(self.slowdown, 1 + _NEGLIGIBLE)
        numbers, fails_later = bool(self.keys_that_change_numbers), self.verdict == "out-of-memory"
        return noticeable, numbers, len(self.candidates), self.slowdown, fails_later


class _MisjudgedError(Exception):
    """A change that was estimated to fit was simulated, and does not."""


def fix_for(outcome: Outcome) -> Fix | None:
    """Return the fastest fix for the first phase that runs out of memory, or for a tight one.

    Single changes and pairs are tried first, then larger combinations. Where those need offload
    or fail, LoRA, QLoRA and more hardware follow. The job is taken as read, whatever its gaps.
    A tight job is offered expandable segments, if they suffice, and else the same changes.
    Changes to a very deep model are ranked by estimates, and only those offered are run in full.
    """
    verdict = outcome.verdict
    if verdict.as_read == "fits":
        return None
    first = verdict.worst.first_overflow or verdict.device.point
    phases: tuple[str, ...] = (first.phase,)
    if outcome.job.rollout and first.phase in RL_PHASES:
        phases = RL_PHASES
    elif first.phase in STEP_PHASES:
        phases = STEP_PHASES
    elif first.phase == "init" and (verdict.worst is verdict.device or verdict.device.room < 0):
        phases = ("init", *STEP_PHASES)  # What does not fit is the state that the steps need.
    search = _FixSearch(outcome, phases)
    while True:
        with suppress(_MisjudgedError):  # The search keeps its trials, and now knows one better.
            return _fix_in(search, first.phase)


def _fix_in(search: "_FixSearch", phase: str) -> Fix | None:
    outcome = search.outcome
    candidates = fix_candidates(outcome, phase)
    if outcome.verdict.as_read == "tight" and (
        free := search.first_fitting(zip(expandable_segments(outcome.job)))
    ):
        return search.fix(free)
    first_fixes = list(map(FixCandidate, outcome.framework.first_fixes(outcome.layouts[0])))
    if search.is_training:
        if direct := search.first_fitting(zip(first_fixes)):
            return search.fix(direct)
        candidates += first_fixes
    candidates += expandable_segments(outcome.job) if search.space == "device" else []
    return _best_fix(search, candidates)


def _best_fix(search: "_FixSearch", candidates: Sequence[FixCandidate]) -> Fix | None:
    plain, outcome = [c for c in candidates if not c.changes_numbers], search.outcome
    same = best = search.best_of(candidates)
    if not best or best.keys_that_change_numbers:
        same = search.best_of(plain) or search.pruned(plain) or search.on_larger_host(plain)
    best = best or same or search.pruned(candidates)
    found = [search.fix(best)] if best else []
    if best and same and same is not best:
        found = [found[0]._replace(same_numbers=search.fix(same))]
    is_short = outcome.verdict.as_read == "out-of-memory" and search.space == "device"
    if not best or (is_short and search.is_training and (not same or same.offloads)):
        offered = [fix.change for fix in found]
        found += (fix for fix in _last_resorts(search, plain) if fix.change not in offered)
    return found[0]._replace(alternatives=tuple(found[1:])) if found else None


def _last_resorts(search: "_FixSearch", plain: Sequence[FixCandidate]) -> Iterator[Fix]:
    """Yield LoRA, QLoRA and more hardware, each with the mild changes that it needs."""
    outcome = search.outcome
    if search.space == "host":
        more = enough_host_memory(outcome.verdict.host)
        trial = search.first_fitting([(more,)]) or search.beside(more, search.combined(plain))
        yield from [search.fix(trial)] if trial else ()
        return
    splits = [c for c in plain if any(key.startswith("parallel.") for key in c.change)]
    # Of equals the stronger goes first, since it may save more once the peak has moved.
    mild = search.combined([c for c in reversed(plain) if not c.offloads and c not in splits])
    for name, candidate in adapters(outcome) if search.is_training else ():
        if trial := search.beside(candidate, mild):
            yield search.fix(trial)._replace(kind=name)
    piles = [mild, search.combined([c for c in plain if not c.offloads])] if splits else [mild]
    larger = (search.beside(more, pile) for pile in piles for more in more_ranks(outcome))
    if trial := next(filter(None, larger), None):
        yield search.fix(trial)


class _FixSearch:
    def __init__(self, outcome: Outcome, phases: tuple[str, ...]) -> None:
        self.outcome, self.phases = outcome, phases
        verdict = outcome.verdict_in(phases)
        fit = verdict.device if verdict.device.room < 0 else verdict.worst  # A host is cheaper.
        self.space, self.peak, self.needed = fit.space, fit.point, fit.margin - fit.room
        self.excess = -fit.room
        """So much must go even if a change narrows the margin."""
        self.is_training, self._edit = set(phases) >= set(STEP_PHASES), editing(outcome.scenario)
        self._trials: dict[str, _Trial | None] = {}
        self._blocks = blocks_to_estimate(outcome, phases)

    def best_of(self, candidates: Sequence[FixCandidate]) -> _Trial | None:
        """Return the best single candidate, or pair of candidates, that fits."""
        singles = self._singles(candidates)
        best = min((t for t in singles if t.fits), key=lambda t: t.cost, default=None)
        pairs = [
            (one.saved_bytes + two.saved_bytes < self.needed, one.slowdown * two.slowdown, one, two)
            for one, two in combinations((t for t in singles if not t.fits), 2)
            if not _clash(one.candidates + two.candidates)
        ]
        for _, slowdown, one, two in sorted(pairs, key=lambda entry: entry[:2])[:_MOST_PAIRS]:
            is_short = one.saved_bytes + two.saved_bytes < self.excess
            is_hopeless = is_short and not (one.moves_peak or two.moves_peak)
            hoped = max(slowdown, 1 + _NEGLIGIBLE), one.cost[1] or two.cost[1]
            if best and (is_hopeless or best.cost[:2] <= hoped):
                continue
            pair = one.candidates + two.candidates
            if (trial := self.first_fitting([pair])) and not (best and best.cost <= trial.cost):
                best = trial
        return best

    def combined(self, candidates: Sequence[FixCandidate]) -> tuple[FixCandidate, ...]:
        """Return all the candidates that go together and raise no peak, the best savers first."""
        chosen: tuple[FixCandidate, ...] = ()
        saved = 0
        for single in sorted(self._singles(candidates), key=lambda t: -t.saved_bytes):
            more = chosen + single.candidates
            if not _clash(more) and (trial := self._tried(more)) and trial.saved_bytes >= saved:
                chosen, saved = more, trial.saved_bytes
        return chosen

    def pruned(self, candidates: Sequence[FixCandidate]) -> _Trial | None:
        """Return that combination less each change that it can spare, the slowest first."""
        combined = self.combined(candidates)
        best = self.first_fitting(combined[:count] for count in range(len(combined), 1, -1))
        return best and self._without_spare(best, best.candidates)

    def beside(self, needed: FixCandidate, pile: tuple[FixCandidate, ...]) -> _Trial | None:
        """Return the candidate with as much of the pile as it needs to fit."""
        pile = tuple(c for c in pile if not _clash((c, needed)))
        best = self.first_fitting([(*pile, needed)])
        return best and (self.first_fitting([(needed,)]) or self._without_spare(best, pile))

    def on_larger_host(self, candidates: Sequence[FixCandidate]) -> _Trial | None:
        """Return an offload for which only the host is too small, with the host that it needs."""
        pile = self.combined(candidates)
        trial = self._tried(pile) if self.space == "device" else None
        if not (trial and trial.offloads and trial.host.room < 0):
            return None
        if not (roomy := self.beside(_ANY_HOST, pile)):
            return None
        host = enough_host_memory(self._confirmed(roomy).host)
        return self.first_fitting([(*roomy.candidates[:-1], host)])

    def _without_spare(self, best: _Trial, optional: Sequence[FixCandidate]) -> _Trial:
        for single in sorted(self._singles(optional), key=lambda t: (-t.slowdown, t.saved_bytes)):
            rest = tuple(c for c in best.candidates if c not in single.candidates)
            best = self.first_fitting([rest]) or best
        return best

    def first_fitting(self, choices: Iterable[tuple[FixCandidate, ...]]) -> _Trial | None:
        return next((t for t in map(self._tried, choices) if t and t.fits), None)

    def fix(self, trial: _Trial) -> Fix:
        name = self.phases[0] if len(self.phases) == 1 else "training"
        name = "the RL step" if self.phases == RL_PHASES else name
        trial = self._confirmed(trial)
        assert trial.fitting
        edit, outcome = trial.fitting
        assert isinstance(outcome, Outcome)
        is_larger = not edit.change.keys().isdisjoint((HOST_MEMORY, "cluster.ranks"))
        kind = "offload" if trial.offloads else "hardware" if is_larger else "settings"
        return Fix(name, edit, outcome, trial.keys_that_change_numbers, kind)

    def _singles(self, candidates: Sequence[FixCandidate]) -> list[_Trial]:
        """Try each candidate alone, and return the valid trials that do not raise the peak."""
        trials = (self._tried((option,)) for option in candidates)
        return [trial for trial in trials if trial and (trial.fits or trial.saved_bytes >= 0)]

    def _confirmed(self, trial: _Trial) -> _Trial:
        """Return a fitting trial as the whole job's run has it, or raise `_MisjudgedError`."""
        if (found := self._tried(trial.candidates, in_full=True)) and found.fits:
            return found
        raise _MisjudgedError

    def _tried(self, candidates: tuple[FixCandidate, ...], in_full: bool = False) -> _Trial | None:
        change = self._merged(candidates)
        known = self._trials.get(key := repr(sorted(change.items())))
        is_estimate = known and known.fitting and isinstance(known.fitting[1], Estimate)
        if key not in self._trials or (in_full and is_estimate):
            blocks = None if in_full else self._blocks
            self._trials[key] = self._simulated(candidates, change, blocks)
        return self._trials[key]

    @collector_paused()
    def _simulated(
        self, candidates: tuple[FixCandidate, ...], change: Change, blocks: int | None
    ) -> _Trial | None:
        try:
            scenario = (edit := self._edit(change)).scenario
            changed = Estimate(scenario, blocks) if blocks else simulate(scenario)
        except ScenarioError:
            return None
        verdict = changed.verdict_in(self.phases)
        peak = (verdict.device if self.space == "device" else verdict.host).point
        fitting = (edit, changed) if verdict.as_read == "fits" else None
        slowdown = self.outcome.tokens_per_second / changed.tokens_per_second
        if self.phases == ("evaluation",):  # A change to training is the last resort here.
            slowdown = 1.0 if all(k.startswith("evaluation.") for k in change) else max(slowdown, 2)
        whole, saved = changed.verdict, self.peak.bytes - peak.bytes
        moves = _has_moved(self.peak, peak, self.needed - saved)
        return _Trial(candidates, fitting, saved, slowdown, whole.as_read, whole.host, moves)

    def _merged(self, candidates: Sequence[FixCandidate]) -> Change:
        change = {key: value for c in candidates for key, value in c.change.items()}
        if self.outcome.job.rollout:  # Its mini-batch gives the accumulation.
            change.pop(_ACCUMULATION, None)
        if _DS_STAGE in change and value_at(self.outcome.scenario.data, _STAGE) is not None:
            change[_STAGE] = change[_DS_STAGE]
        if _ACCUMULATION in change:
            now = self.outcome.job.settings.training.accumulation
            factors = (Fraction(c.change.get(_ACCUMULATION, now), now) for c in candidates)
            change[_ACCUMULATION] = int(now * math.prod(factors))
        return change


def _has_moved(old: HighPoint, new: HighPoint, lacking: int) -> bool:
    """Return whether the new peak is in another phase, or holds much that the old one did not."""
    grown: Counter[object] = Counter()
    for sign, point in ((-1, old), (1, new)):
        for holding in point.holdings:
            grown[holding.category] += sign * holding.bytes
    return new.phase != old.phase or (+grown).total() >= lacking / 2


def _clash(candidates: Sequence[FixCandidate]) -> bool:
    """Return whether two candidates set one key, or a key and its part, to different values.

    Compiling goes with no new adapters, quantization or DeepSpeed, where its gain is unknown.
    """
    change = {key: value for c in candidates for key, value in c.change.items()}
    is_unmeasured = "deepspeed" in repr(change) or any(key.startswith("model.") for key in change)
    return (is_unmeasured and "training.compile" in change) or any(
        f"{longer}.".startswith(f"{shorter}.") and one.change[key] != other.change[other_key]
        for one, other in combinations(candidates, 2)
        for key in one.change.keys() - {_ACCUMULATION}
        for other_key in other.change
        for shorter, longer in [sorted((key, other_key), key=len)]
    )
