"""A fix makes a job fit in memory at the least cost in time. Each one offered was simulated."""

import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import combinations
from typing import Any, NamedTuple

from zsim.analysis.rl_fixes import RL_PHASES, passes_must_shrink, rl_changes
from zsim.checkpointing.formats import mode_of
from zsim.frameworks.framework import Change
from zsim.frameworks.registry import FRAMEWORKS
from zsim.io.errors import ScenarioError
from zsim.io.units import GIB
from zsim.job.job import Job
from zsim.model.operators.loss import FUSED_LOSSES
from zsim.program.operations import STEP_PHASES
from zsim.result.interval import StepRange
from zsim.result.outcome import Outcome
from zsim.scenario.cluster import ALLOCATOR
from zsim.simulation.run import simulate

_NEGLIGIBLE = 0.02
"""A slowdown below this counts as none, so that the simpler fix wins."""
_MOST_PAIRS = 12
_ACCUMULATION = "training.accumulation"
"""Several candidates may multiply this key, each to keep the global batch."""


class Fix(NamedTuple):
    """A fix is a change of settings under which `phase` was simulated to fit."""

    phase: str
    change: Change
    verdict: str
    """This is the whole changed job's verdict, since another phase may still fail."""
    step_time: float
    step_time_range: StepRange
    changes_numbers: list[str]
    """These keys of `change` make the training compute something else."""
    same_numbers: "Fix | None" = None
    """If there are such keys, this is the best fix that has none."""

    def figures(self) -> dict[str, Any]:
        """Return the fix as the JSON reports it."""
        same_numbers = self.same_numbers and self.same_numbers.figures()
        return self._asdict() | self.step_time_range.figures() | {"same_numbers": same_numbers}


class FixCandidate(NamedTuple):
    """This change might lower the peak."""

    change: Change
    changes_numbers: bool = False
    """This says whether training would compute something else, beyond rounding."""


class _Trial(NamedTuple):
    candidates: tuple[FixCandidate, ...]
    fits: bool
    saved_bytes: int
    slowdown: float
    """This is the ratio of the new time per token to the old."""
    verdict: str
    step_time: float
    step_time_range: StepRange

    @property
    def keys_that_change_numbers(self) -> list[str]:
        return [key for c in self.candidates if c.changes_numbers for key in c.change]

    @property
    def cost(self) -> tuple[float, bool, int, float, bool]:
        noticeable = max(self.slowdown, 1 + _NEGLIGIBLE)
        numbers, fails_later = bool(self.keys_that_change_numbers), self.verdict == "out-of-memory"
        return noticeable, numbers, len(self.candidates), self.slowdown, fails_later


def fix_for(outcome: Outcome) -> Fix | None:
    """Return the fastest fix for the first phase that runs out of memory, or for a tight one.

    Single changes and pairs are tried first, then larger combinations, then more hardware.
    A tight job is offered expandable segments, if they suffice, and else the same changes.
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
    elif first.phase == "init" and outcome.verdict.worst.space == "device":
        phases = ("init", *STEP_PHASES)  # What does not fit is the state that the steps need.
    search, candidates = _FixSearch(outcome, phases), fix_candidates(outcome, first.phase)
    if verdict.as_read == "tight" and (free := search.first_fitting(zip(_allocator(outcome.job)))):
        return search.fix(free)
    first_fixes = list(map(FixCandidate, outcome.framework.first_fixes(outcome.layouts[0])))
    if set(phases) >= set(STEP_PHASES):
        if direct := search.first_fitting(zip(first_fixes)):
            return search.fix(direct)
        candidates += first_fixes
    candidates += _allocator(outcome.job) if search.space == "device" else []
    best = search.best_of(candidates)
    if best and not best.keys_that_change_numbers:
        return search.fix(best)
    plain = [c for c in candidates if not c.changes_numbers]
    same = search.best_of(plain) or search.pruned(plain)
    if best := best or same or search.pruned(candidates):
        other = search.fix(same) if same and same is not best else None
        return search.fix(best)._replace(same_numbers=other)
    hardware, combined = _more_hardware(outcome), search.combined(plain)
    found = search.first_fitting((*base, more) for base in ((), combined) for more in hardware)
    return found and search.fix(found)


class _FixSearch:
    def __init__(self, outcome: Outcome, phases: tuple[str, ...]) -> None:
        self.outcome, self.phases = outcome, phases
        fit = outcome.verdict_in(phases).worst
        self.space, self.peak, self.needed = fit.space, fit.point.bytes, fit.margin - fit.room
        self._trials: dict[str, _Trial | None] = {}

    def best_of(self, candidates: Sequence[FixCandidate]) -> _Trial | None:
        """Return the best single candidate, or pair of candidates, that fits."""
        singles = self._singles(candidates)
        best = min((t for t in singles if t.fits), key=lambda t: t.cost, default=None)
        pairs = [
            (one.saved_bytes + other.saved_bytes < self.needed, one.slowdown * other.slowdown, both)
            for one, other in combinations((t for t in singles if not t.fits), 2)
            if not _clash(both := one.candidates + other.candidates)
        ]
        for _, slowdown, pair in sorted(pairs, key=lambda entry: entry[:2])[:_MOST_PAIRS]:
            if best and best.cost[0] <= max(slowdown, 1 + _NEGLIGIBLE):
                continue
            if (trial := self.first_fitting([pair])) and not (best and best.cost <= trial.cost):
                best = trial
        return best

    def combined(self, candidates: Sequence[FixCandidate]) -> tuple[FixCandidate, ...]:
        """Return all the candidates that go together, preferring those that save more."""
        chosen: tuple[FixCandidate, ...] = ()
        for trial in sorted(self._singles(candidates), key=lambda t: -t.saved_bytes):
            if not _clash(more := chosen + trial.candidates) and self._tried(more):
                chosen = more
        return chosen

    def pruned(self, candidates: Sequence[FixCandidate]) -> _Trial | None:
        """Return that combination less each change that it can spare, the slowest first."""
        combined = self.combined(candidates)
        if not (
            best := self.first_fitting(combined[:count] for count in range(len(combined), 1, -1))
        ):
            return None
        singles = self._singles(best.candidates)
        for single in sorted(singles, key=lambda t: (-t.slowdown, t.saved_bytes)):
            rest = tuple(c for c in best.candidates if c not in single.candidates)
            best = self.first_fitting([rest]) or best
        return best

    def first_fitting(self, choices: Iterable[tuple[FixCandidate, ...]]) -> _Trial | None:
        return next((t for t in map(self._tried, choices) if t and t.fits), None)

    def fix(self, trial: _Trial) -> Fix:
        name = self.phases[0] if len(self.phases) == 1 else "training"
        name = "the RL step" if self.phases == RL_PHASES else name
        change, keys = self._merged(trial.candidates), trial.keys_that_change_numbers
        return Fix(name, change, trial.verdict, trial.step_time, trial.step_time_range, keys)

    def _singles(self, candidates: Sequence[FixCandidate]) -> list[_Trial]:
        """Try each candidate alone, and return the valid trials that do not raise the peak."""
        trials = (self._tried((option,)) for option in candidates)
        return [trial for trial in trials if trial and (trial.fits or trial.saved_bytes >= 0)]

    def _tried(self, candidates: tuple[FixCandidate, ...]) -> _Trial | None:
        change = self._merged(candidates)
        if (key := repr(sorted(change.items()))) not in self._trials:
            self._trials[key] = self._simulated(candidates, change)
        return self._trials[key]

    def _simulated(self, candidates: tuple[FixCandidate, ...], change: Change) -> _Trial | None:
        try:
            changed = simulate(self.outcome.scenario.replace(change))
        except ScenarioError:
            return None
        verdict = changed.verdict_in(self.phases)
        peak = (verdict.device if self.space == "device" else verdict.host).point.bytes
        fits = verdict.as_read == "fits"
        slowdown = self.outcome.tokens_per_second / changed.tokens_per_second
        if self.phases == ("evaluation",):  # A change to training is the last resort here.
            slowdown = 1.0 if all(k.startswith("evaluation.") for k in change) else max(slowdown, 2)
        step = changed.step_time, changed.step_time_range
        return _Trial(candidates, fits, self.peak - peak, slowdown, changed.verdict.as_read, *step)

    def _merged(self, candidates: Sequence[FixCandidate]) -> Change:
        change = {key: value for c in candidates for key, value in c.change.items()}
        if self.outcome.job.rollout:  # Its mini-batch gives the accumulation.
            change.pop(_ACCUMULATION, None)
        if _ACCUMULATION in change:
            now = self.outcome.job.settings.training.accumulation
            factors = (Fraction(c.change.get(_ACCUMULATION, now), now) for c in candidates)
            change[_ACCUMULATION] = int(now * math.prod(factors))
        return change


def _clash(candidates: Sequence[FixCandidate]) -> bool:
    """Return whether two candidates set one key, or a key and its part, to different values."""
    return any(
        f"{longer}.".startswith(f"{shorter}.") and one.change[key] != other.change[other_key]
        for one, other in combinations(candidates, 2)
        for key in one.change.keys() - {_ACCUMULATION}
        for other_key in other.change
        for shorter, longer in [sorted((key, other_key), key=len)]
    )


def fix_candidates(outcome: Outcome, phase: str) -> list[FixCandidate]:
    """Return the changes that could lower this phase's peak, the mildest first."""
    other_ways = {
        "init": ("one-rank", "meta") if outcome.job.settings.checkpoint.start != "meta" else (),
        "resume": ("host", "device"),
        "export": ("offline", "gather"),
    }
    key = f"checkpoint.{'start' if phase == 'init' else phase}"
    changes: list[Change] = [{key: way} for way in other_ways.get(phase, ())]
    # A step that fails only beside a background write is the save's fault too.
    first = outcome.verdict.worst.first_overflow
    is_crowded = first and first.step > outcome.steady_step and outcome.stall.background_write
    if phase in ("save", "resume", "export") or is_crowded:
        return [*map(FixCandidate, changes), *_other_saves(outcome, phase)]
    job = outcome.job
    if phase == "evaluation":
        return list(map(FixCandidate, _leaner_evaluations(job)))
    if job.rollout:
        changes += rl_changes(outcome, job.rollout)
        if not passes_must_shrink(outcome, job.rollout):
            return list(map(FixCandidate, changes))
    changes += [*_kernels(job), *_batches(outcome), *_recomputation(job)]
    if outcome.layouts[0].zero_stage and outcome.layouts[0].replica_group.size > 1:
        changes.append({"sharding.shard_group": None})
    changes += [*outcome.framework.fixes(outcome.layouts[0]), *_mesh(outcome)]
    return [*map(FixCandidate, changes), *(FixCandidate(change, True) for change in _numerics(job))]


def _allocator(job: Job) -> list[FixCandidate]:
    """Return expandable segments, where they would narrow the margin."""
    device = job.cluster.device
    helps = device.strands_blocks and device.allocator == "default"
    return [FixCandidate({ALLOCATOR: "expandable"})] if helps else []


def _leaner_evaluations(job: Job) -> Iterator[Change]:
    """Yield ever smaller micro-batches, and ways to do without whole logits."""
    size = job.evaluation.micro_batch
    while size := size // 2:
        yield {"evaluation.micro_batch": size}
    if job.evaluation.keeps_logits:
        yield {"evaluation.keeps_logits": False}
    if job.workload.attention == "unfused":
        yield {"training.attention": "flash"}
    if job.workload.loss not in FUSED_LOSSES:
        yield {"training.loss": "fused"}


def _other_saves(outcome: Outcome, phase: str) -> Iterator[FixCandidate]:
    """Yield leaner ways to save. A mode is offered only with a framework that has it."""
    framework, settings = outcome.framework, outcome.job.settings
    if phase == "save" and settings.checkpoint.gather_on_save:
        yield FixCandidate({"checkpoint.gather_on_save": False})
    mode = mode_of(outcome.layouts[0], framework.checkpoints)
    for other in (f"{mode}_mem_efficient", "sharded"):
        if other != mode and other in framework.checkpoints:
            yield FixCandidate({"checkpoint.mode": other})
    if "sharded" not in framework.checkpoints:
        own = [key for key in ("stage", "partition", "options") if settings.sharding.stated(key)]
        change: Change = {"sharding.framework": "fsdp"} | {f"sharding.{key}": None for key in own}
        if not settings.training.precision and FRAMEWORKS["fsdp"].precision != framework.precision:
            change["training.precision"] = framework.precision
        yield FixCandidate(change | {"checkpoint.mode": "sharded"})


def _more_hardware(outcome: Outcome) -> list[FixCandidate]:
    fit, job = outcome.verdict.worst, outcome.job
    if fit.space == "host":
        enough = -(-(fit.point.bytes + fit.reserve) // GIB)
        return [FixCandidate({"cluster.host_memory": f"{enough} GiB"})]
    freed = outcome.framework.batch_in_training(job)
    return [FixCandidate(freed | {"cluster.ranks": job.devices * factor}) for factor in (2, 4, 8)]


def estimates_activations(job: Job) -> bool:
    """Return whether zsim can tell what another micro-batch or recomputation would save."""
    return job.settings.training.activation_memory is None and bool(job.model.graphs)


def _kernels(job: Job) -> Iterator[Change]:
    workload = job.workload
    if job.settings.optimizer.implementation != "fused":
        yield {"optimizer.implementation": "fused"}
    if not estimates_activations(job):
        return
    if workload.has_dense_mask:
        yield {"training.attention": "flash2"}
    if workload.attention == "unfused":
        yield {"training.attention": "flash"}
    if workload.loss not in FUSED_LOSSES:
        yield {"training.loss": "fused"}
    if not workload.fused:
        yield {"training.kernels": "fused"}
    if workload.compile and not workload.compile_loss:
        yield {"training.compile_loss": True}
    if not workload.compile and (not workload.fused or workload.eager_kernels):
        yield {"training.compile": True}


def _batches(outcome: Outcome) -> Iterator[Change]:
    """Yield ever smaller micro-batches, with the accumulation that keeps the global batch."""
    job, training = outcome.job, outcome.job.settings.training
    batch, freed = training.micro_batch * training.accumulation, outcome.framework.batch_in_training
    size = training.micro_batch
    while size > 1 and estimates_activations(job):
        size = next(n for n in range(size // 2, 0, -1) if batch % n == 0)
        yield freed(job) | {"training.micro_batch": size, "training.accumulation": batch // size}


def _recomputation(job: Job) -> Iterator[Change]:
    now = job.workload.recompute
    if now == "full" or not estimates_activations(job):
        return
    if now in ("none", "attention"):
        yield {"training.recompute": "selective"}
    least = 0.0 if isinstance(now, str) else now
    yield from ({"training.recompute": share} for share in (0.5, "full") if share != least)


def _mesh(outcome: Outcome) -> Iterator[Change]:
    """Yield a larger degree for each axis, on the same ranks and with the same global batch."""
    job, parallel = outcome.job, outcome.job.settings.parallel
    architecture = job.model.architecture
    for axis in outcome.framework.conventions(job.settings, job.options).degrees:
        degree = getattr(parallel, axis)
        if axis == "expert" and architecture and architecture.experts > degree:
            yield {"parallel.expert": min(architecture.experts, job.data_group.size)}
        elif axis in ("tensor", "context", "pipeline") and job.mesh.size("data") % 2 == 0:
            micro_batches = 2 * job.settings.training.accumulation
            doubled = {f"parallel.{axis}": 2 * degree, "training.accumulation": micro_batches}
            yield outcome.framework.batch_in_training(job) | doubled


def _numerics(job: Job) -> Iterator[Change]:
    model, optimizer = job.settings.model, job.settings.optimizer
    if optimizer.name in ("adamw", "adam"):
        yield {"optimizer.name": "adamw-8bit"}
        yield {"optimizer.name": "adafactor"}
    if job.model.frozen and isinstance(model, dict) and "source" in model:
        yield from ({"model.frozen_dtype": dtype} for dtype in ("int8", "nf4"))
