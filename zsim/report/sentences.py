"""An outcome in plain words, for the terminal and the page alike."""

import shlex
from collections.abc import Sequence

import numpy as np

from zsim.analysis.advice import Advice
from zsim.analysis.limits import Limit
from zsim.analysis.remedies import Remedy
from zsim.io.errors import rank_list
from zsim.io.units import GIB, format_bytes, format_seconds
from zsim.model.tensors import elements_of
from zsim.program.operations import STEP_PHASES
from zsim.report.balance import balance_sentence
from zsim.report.runs import range_text, value_text
from zsim.report.traffic import largest_sentence, waiting_sentence
from zsim.report.whole_run import whole_run_sentence
from zsim.result.alike import alike_ranks
from zsim.result.interval import StepRange
from zsim.result.memory import Fit, HighPoint
from zsim.result.outcome import Outcome

RANK_HEADERS = (
    "ranks",
    "owned elements",
    "between steps",
    "steady peak",
    "save peak",
    "save, host",
)
_RANK_COLUMNS = (
    "owned_elements",
    "resting_bytes",
    "steady_peak_bytes",
    "checkpoint_peak_bytes",
    "checkpoint_host_peak_bytes",
)
_MODEL_AXES = ("tensor", "context", "pipeline", "expert")
_MOST_RANK_ROWS = 6
_MOST_HOLDINGS = 6


def verdict_sentence(outcome: Outcome) -> str:
    """Return what follows the verdict's word. A checkpoint that cannot resume comes first."""
    fault, sentence = outcome.checkpoint_fault, memory_sentence(outcome)
    if not fault or outcome.verdict.word == "out-of-memory":
        return sentence
    return f"but the checkpoint cannot resume: {fault.reason}. {capitalized(sentence)}"


def memory_sentence(outcome: Outcome) -> str:
    """Return the peak and the room left. Where device and host are both short, it names both."""
    verdict = outcome.verdict
    sentence, other = _room_sentence(verdict.worst), _other_space(outcome)
    if _is_short(other):
        trouble = "runs out" if other.first_overflow else "is tight"
        return f"{sentence} The {other.space} {trouble} too: {_room_sentence(other)}"
    if verdict.word == "unknown":
        return f"{sentence} Activations are not counted: set training.activation_memory."
    return sentence


def _other_space(outcome: Outcome) -> Fit:
    verdict = outcome.verdict
    return verdict.host if verdict.worst is verdict.device else verdict.device


def _is_short(fit: Fit) -> bool:
    return fit.room < fit.margin


def _room_sentence(fit: Fit) -> str:
    peak = peak_sentence(fit)
    if first := fit.first_overflow:
        same = (first.step, first.phase) == (fit.point.step, fit.point.phase)
        start = "" if same else f" It first runs out in {moment(first.step, first.phase)}."
        reserve = f" with the {format_bytes(fit.reserve)} reserve" if fit.reserve else ""
        return f"{peak}: {format_bytes(-fit.room)} too much{reserve}.{start}"
    room = f"{peak}; {format_bytes(fit.room)} is left after a {format_bytes(fit.reserve)} reserve"
    if _is_short(fit):
        return f"{room}: less than the {format_bytes(fit.margin)} margin for fragmentation."
    return f"{room}."


def holdings(point: HighPoint) -> str:
    shown, rest = point.holdings[:_MOST_HOLDINGS], point.holdings[_MOST_HOLDINGS:]
    parts = [f"{h.name} {format_bytes(h.bytes)}" for h in shown]
    if rest:
        parts.append(f"other {format_bytes(sum(h.bytes for h in rest))}")
    return ", ".join(parts)


def job_sentence(outcome: Outcome) -> str:
    job, precision = outcome.job, outcome.job.workload.precision
    return (
        f"{job.model.name} ({elements_of(job.model.tensors):,} parameters, {precision.name}) "
        f"on {job.cluster.ranks:,} x {job.cluster.device.name}; "
        f"{_layout(outcome)}, following {outcome.framework.follows}"
    )


def short_job(outcome: Outcome) -> str:
    job = outcome.job
    return (
        f"{job.model.name} on {job.cluster.ranks:,} x {job.cluster.device.name}, {_layout(outcome)}"
    )


def _layout(outcome: Outcome) -> str:
    sizes = {axis: outcome.job.mesh.size(axis) for axis in _MODEL_AXES}
    degrees = [f"{axis} {size}" for axis, size in sizes.items() if size > 1]
    return ", ".join([f"{outcome.framework.name} stage {outcome.layouts[0].zero_stage}", *degrees])


def split_sentence(outcome: Outcome) -> str:
    return " + ".join(
        f"{part.replace('_', ' ')} {format_seconds(seconds)}"
        for part, seconds in outcome.step_split._asdict().items()
    )


def range_sentence(step_range: StepRange) -> str:
    low, high, reason = step_range
    return f"{range_text(low, high)}, four times in five ({reason})"


def capitalized(sentence: str) -> str:
    return sentence[:1].upper() + sentence[1:]


def stall_sentence(outcome: Outcome) -> str:
    stall, timeout = outcome.stall, outcome.job.settings.checkpoint.timeout
    parts = " + ".join(
        f"{part} {format_seconds(seconds)}"
        for part in ("serialize", "transfer", "write")
        if (seconds := getattr(stall, part))
    )
    behind = ""
    if stall.background_write:
        behind = f", then writes for {format_seconds(stall.background_write)} behind the steps"
    return (
        f"{outcome.checkpoint_format.call} stops training for {format_seconds(stall.total)} "
        f"({parts}){behind}; the longest wait in a collective is "
        f"{format_seconds(stall.longest_wait)}, and the timeout {format_seconds(timeout)}"
    )


def remedy_sentence(outcome: Outcome, remedy: Remedy | None) -> str:
    if not remedy:
        return (
            "no small change makes it fit; try `zsim plan`"
            if outcome.verdict.worst.room < 0
            else ""
        )
    if not remedy.changes_numbers:
        return _simulated(remedy)
    caution = f"{' and '.join(remedy.changes_numbers)} changes the training's numbers"
    if not remedy.same_numbers:
        return f"{_simulated(remedy)}\n{caution}; nothing that keeps them was found to fit"
    return f"{_simulated(remedy)}\n{caution}. To keep them:\n{_simulated(remedy.same_numbers)}"


def _simulated(remedy: Remedy) -> str:
    flags = " ".join(
        f"--set {shlex.quote(f'{key}={value_text(value)}')}" for key, value in remedy.change.items()
    )
    rest = ", but a later phase does not" if remedy.verdict == "out-of-memory" else ""
    likely = range_text(*remedy.step_time_range[:2])
    step = f"{format_seconds(remedy.step_time)} (likely {likely})"
    return f"{flags}\nsimulated: {remedy.phase} fits{rest}; a step takes {step}"


def findings(outcome: Outcome, advice: Advice) -> list[tuple[str, str]]:
    """Labelled lines, in the order that a reader needs them."""
    verdict, other = outcome.verdict, _other_space(outcome)
    elsewhere = peak_sentence(other) if other.point.bytes else ""
    if _is_short(other):  # The verdict has named its peak.
        elsewhere = f"at its peak: {holdings(other.point)}"
    step = (
        f"{format_seconds(outcome.step_time)} = {split_sentence(outcome)}\n"
        f"{outcome.tokens_per_second:,.0f} tokens/s, "
        f"{outcome.flops_utilization:.1%} model FLOPs utilization"
    )
    if len(by_axis := outcome.step_parts.exposed_by_axis) > 1:
        shares = ", ".join(
            f"{'whole mesh' if axis == 'all' else axis} {format_seconds(seconds)}"
            for axis, seconds in by_axis.items()
        )
        step = f"{step}\nexposed, by axis or link: {shares}"
    lines = [
        ("Peak", holdings(verdict.worst.point)),
        ("Fix", remedy_sentence(outcome, advice.remedy)),
        (other.space.capitalize(), elsewhere),
        ("Step", step),
        ("Range", range_sentence(outcome.step_time_range)),
        ("Run", whole_run_sentence(outcome)),
        ("Waiting", waiting_sentence(outcome)),
        ("Limit", _limits(outcome, advice.limits)),
        ("Traffic", largest_sentence(outcome)),
        ("Save", stall_sentence(outcome)),
        ("Balance", balance_sentence(outcome)),
        ("Job", job_sentence(outcome)),
    ]
    return [(label, text) for label, text in lines if text]


def rank_rows(outcome: Outcome) -> list[list[str]]:
    """Ranks with equal figures share a row; failing room, a pipeline stage's do.

    Of still too many rows, the middle ones become one.
    """
    columns = [outcome.rank_columns[name] for name in _RANK_COLUMNS]
    rows = alike_ranks(columns)
    if len(rows) > _MOST_RANK_ROWS and outcome.job.pipeline.ranks > 1:
        rows = alike_ranks([outcome.job.mesh.coordinates("pipeline")])
    if len(rows) > _MOST_RANK_ROWS:
        highest = np.maximum(columns[2], columns[3])
        rows.sort(key=lambda ranks: -highest[ranks].max())
        middle = np.sort(np.concatenate(rows[_MOST_RANK_ROWS - 2 : -1]))
        rows = [*rows[: _MOST_RANK_ROWS - 2], middle, rows[-1]]
    return [
        [
            rank_list(ranks.tolist(), most=2),
            _count(columns[0][ranks]),
            *(_size(c[ranks]) for c in columns[1:]),
        ]
        for ranks in rows
    ]


def _count(values: np.ndarray) -> str:
    return f"{values.max():,}" if values.min() == values.max() else f"up to {values.max():,}"


def _size(values: np.ndarray) -> str:
    low, high = format_bytes(values.min()), format_bytes(values.max())
    return (
        high
        if low == high
        else f"{values.min() / GIB:.2f}-{high}"
        if high.endswith("GiB")
        else f"up to {high}"
    )


def peak_sentence(fit: Fit) -> str:
    memory = " of host memory" if fit.space == "host" else ""
    level = f"{format_bytes(fit.point.bytes)} of {format_bytes(fit.capacity)}{memory}"
    return f"{fit.holder} peaks at {level} in {moment(fit.point.step, fit.point.phase)}"


def moment(step: int, phase: str) -> str:
    return f"{phase} of step {step}" if phase in STEP_PHASES else phase


def _limits(outcome: Outcome, limits: Sequence[Limit]) -> str:
    if not limits:
        return ""
    gains = [f"{1 - limit.step_time_without / outcome.step_time:.0%}" for limit in limits]
    sentence = f"{limits[0].cause}: the step would be {gains[0]} shorter if that cost no time"
    others = [f"{limit.cause}, {gain}" for limit, gain in zip(limits, gains, strict=True)][1:]
    return f"{sentence}. Next: {'; '.join(others)}" if others else sentence
