"""An outcome in plain words, for the terminal and the page alike."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from zsim.analysis.goodput import Risk, risk_of
from zsim.analysis.whole_run import whole_run_of
from zsim.io.errors import counted
from zsim.io.units import format_bytes, format_seconds, time_unit
from zsim.model.tensors import elements_of
from zsim.program.operations import STEP_PHASES
from zsim.result.interval import StepRange
from zsim.result.memory import Fit, HighPoint, in_phases
from zsim.result.outcome import Outcome
from zsim.result.timing import phase_seconds
from zsim.training.evaluation import SIMULATED_BATCHES, evaluation_batches

_MODEL_AXES = ("tensor", "context", "pipeline", "expert")
_MOST_HOLDINGS = 6
_MOST_KEYS = 2
MOST_NAMES = 3
_DIRECTIONS = {
    "more": "may need more",
    "less": "may need less",
    "either": "may need more or less",
    "same": "time only",
}
_NO_TIMEOUT = 7 * 86400
"""A timeout of more seconds than this, a week, is a job's way to turn it off."""


def verdict_sentence(outcome: Outcome) -> str:
    """Return what follows the verdict's word. A checkpoint that cannot resume comes first."""
    fault, sentence = outcome.checkpoint_fault, memory_sentence(outcome)
    if not fault or outcome.verdict.word == "out-of-memory":
        return sentence
    but = "" if outcome.verdict.word == "unknown" else "but "
    return f"{but}the checkpoint cannot resume: {fault.reason}. {capitalized(sentence)}"


def memory_sentence(outcome: Outcome) -> str:
    """Return the peak and the room left. Where device and host are both short, it names both."""
    verdict = outcome.verdict
    sentence, other = _room_sentence(verdict.worst), other_space(outcome)
    if is_short(other):
        trouble = "runs out" if other.first_overflow else "is tight"
        sentence += f" The {other.space} {trouble} too: {_room_sentence(other)}"
    if keys := [gap.key for gap in verdict.deciding_gaps]:
        sentence = f"it depends on {listed_keys(keys)}. As read, {sentence}"
    return sentence + _assumed_hardware(outcome)


def _assumed_hardware(outcome: Outcome) -> str:
    """Return sentences on an assumed device, and on an assumed host that the job needs much of."""
    job, host = outcome.job, outcome.verdict.host
    text = ""
    if "cluster.device" in job.remarks.assumptions:
        text += f" The device is assumed to be {job.cluster.device.name}."
    if needs_much_of_assumed_host(outcome):
        need = "" if is_short(host) else f"A node needs {format_bytes(host.point.bytes)}; its "
        text += f" {need or 'The '}host memory is assumed to be {format_bytes(host.capacity)}."
    return text


def needs_much_of_assumed_host(outcome: Outcome) -> bool:
    """Return whether the host's memory is assumed, and the job needs over a quarter of it."""
    host = outcome.verdict.host
    is_assumed = "cluster.host_memory" in outcome.job.remarks.assumptions
    return is_assumed and 4 * host.point.bytes > host.capacity


def listed(words: Sequence[str], most: int = MOST_NAMES) -> str:
    """Return words as a list in a sentence, cut short after the `most` first."""
    if len(words) > most + 1:
        words = [*words[:most], f"{len(words) - most:,} more"]
    if any("," in word for word in words):
        return "; ".join(words[:-1]) + "; and " * (len(words) > 1) + words[-1]
    return ", ".join(words[:-1]) + " and " * (len(words) > 1) + words[-1]


def listed_keys(keys: Sequence[str]) -> str:
    """Name the first few of some keys, each once."""
    return listed(list(dict.fromkeys(keys)), _MOST_KEYS)


def gap_lines(gaps: Sequence[Mapping[str, Any]], deciding: Sequence[str]) -> list[tuple[str, str]]:
    """Return a labelled line for each gap's figures, with those that decide the verdict first."""
    return [
        (
            "Gap",
            f"{gap['key']} ({_DIRECTIONS[gap['memory']]}): {gap['reason']}"
            f"{'' if gap['reason'].endswith('?') else '.'} {gap['settle']}",
        )
        for gap in sorted(gaps, key=lambda gap: gap["key"] not in deciding)
    ]


def gap_lines_of(outcome: Outcome) -> list[tuple[str, str]]:
    """Return a labelled line for each of an outcome's gaps."""
    deciding = [gap.key for gap in outcome.verdict.deciding_gaps]
    return gap_lines([gap.figures() for gap in outcome.gaps], deciding)


def other_space(outcome: Outcome) -> Fit:
    """Return whichever of device and host memory the verdict is not about."""
    verdict = outcome.verdict
    return verdict.host if verdict.worst is verdict.device else verdict.device


def is_short(fit: Fit) -> bool:
    """Return whether less memory is left than the margin for fragmentation."""
    return fit.room < fit.margin


def _room_sentence(fit: Fit) -> str:
    peak = peak_sentence(fit)
    if first := fit.first_overflow:
        same = (first.step, first.phase) == (fit.point.step, fit.point.phase)
        start = "" if same else f" It first runs out in {phase_text(first.step, first.phase)}."
        reserve = f" with the {format_bytes(fit.reserve)} reserve" if fit.reserve else ""
        return f"{peak}: {format_bytes(-fit.room)} too much{reserve}.{start}"
    room = f"{peak}; {format_bytes(fit.room)} is left after a {format_bytes(fit.reserve)} reserve"
    if is_short(fit):
        return f"{room}: less than the {format_bytes(fit.margin)} margin for fragmentation."
    return f"{room}."


def holdings_text(point: HighPoint, most: int = _MOST_HOLDINGS) -> str:
    """List the largest allocations at a peak, and the rest as one sum."""
    shown, rest = point.holdings[:most], point.holdings[most:]
    parts = [f"{h.name} {format_bytes(h.bytes)}" for h in shown]
    if rest:
        parts.append(f"other {format_bytes(sum(h.bytes for h in rest))}")
    return ", ".join(parts)


def job_sentence(outcome: Outcome) -> str:
    """Name the model, the cluster, the layout and the release that zsim follows."""
    job, precision = outcome.job, outcome.job.workload.precision
    return (
        f"{job.model.name} ({elements_of(job.model.tensors):,} parameters, {precision.name}) "
        f"on {job.devices:,} x {job.cluster.device.name}; "
        f"{_layout(outcome)}, following {outcome.framework.follows}"
    )


def short_job(outcome: Outcome) -> str:
    """Name the model, the cluster and the layout briefly enough for a title."""
    job = outcome.job
    return f"{job.model.name} on {job.devices:,} x {job.cluster.device.name}, {_layout(outcome)}"


def _layout(outcome: Outcome) -> str:
    sizes = {axis: outcome.job.mesh.size(axis) for axis in _MODEL_AXES}
    degrees = [f"{axis} {size}" for axis, size in sizes.items() if size > 1]
    return ", ".join([f"{outcome.framework.name} stage {outcome.layouts[0].zero_stage}", *degrees])


def split_sentence(outcome: Outcome) -> str:
    """Return the step as a sum of compute, exposed communication and waiting."""
    return " + ".join(
        f"{part.replace('_', ' ')} {format_seconds(seconds)}"
        for part, seconds in outcome.step_split._asdict().items()
    )


def range_sentence(step_range: StepRange) -> str:
    """Return the step time's 80% interval, and why it is that wide."""
    low, high, reason = step_range
    return f"{range_text(low, high)}, 80% interval ({reason})"


def capitalized(sentence: str) -> str:
    """Return the sentence with a capital first letter, and the rest unchanged."""
    return sentence[:1].upper() + sentence[1:]


def stall_sentence(outcome: Outcome) -> str:
    """Say how long a save stops training, and how near it comes to the timeout."""
    stall, timeout = outcome.stall, outcome.job.settings.checkpoint.timeout
    parts = " + ".join(
        f"{part} {format_seconds(seconds)}"
        for part in ("serialize", "transfer", "write")
        if (seconds := getattr(stall, part))
    )
    behind = ""
    if stall.background_write:
        behind = f", then writes for {format_seconds(stall.background_write)} behind the steps"
    limit = "no timeout" if timeout > _NO_TIMEOUT else f"a {format_seconds(timeout)} timeout"
    return (
        f"{outcome.checkpoint_format.call} stops training for {format_seconds(stall.total)} "
        f"({parts}){behind}; the longest wait in a collective is "
        f"{format_seconds(stall.longest_wait)}, with {limit}"
    )


def evaluation_sentence(outcome: Outcome) -> str:
    """Say how high the evaluation peaks and about how long it takes, if the job has one."""
    if not outcome.job.settings.evaluation:
        return ""
    count, _ = evaluation_batches(outcome.job)
    seconds = phase_seconds(outcome.run, "evaluation") * max(1, count / SIMULATED_BATCHES)
    peak = outcome.memory.highest_rank(in_phases(["evaluation"])).bytes
    shape = f"{outcome.job.evaluation.micro_batch} x {outcome.job.evaluation_length:,} tokens"
    return (
        f"peaks at {format_bytes(peak)}, and takes about {format_seconds(seconds)} for each "
        f"rank's {counted(count, 'forward')} of {shape}"
    )


def peak_sentence(fit: Fit) -> str:
    """Say which rank or node peaks, how high, and when."""
    memory = " of host memory" if fit.space == "host" else ""
    level = f"{format_bytes(fit.point.bytes)} of {format_bytes(fit.capacity)}{memory}"
    return f"{fit.holder} peaks at {level} in {phase_text(fit.point.step, fit.point.phase)}"


def phase_text(step: int, phase: str) -> str:
    """Name a phase, with its step if it belongs to one."""
    return f"{phase} of step {step}" if phase in STEP_PHASES else phase


def range_text(low: float, high: float) -> str:
    """Return a range of times in one unit and to two digits, which is all that it has."""
    name, size = time_unit((low * high) ** 0.5)  # Its middle is the time that it stands beside.
    return f"{amount(low / size, 2)} to {amount(high / size, 2)} {name}"


def value_text(value: Any) -> str:
    """Return a setting's value as `--set` would take it."""
    return value if isinstance(value, str) else json.dumps(value, default=str)


def amount(value: float, digits: int = 3) -> str:
    """Return a number rounded to some significant digits, and written out in full if large."""
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.0f}" if rounded >= 10 ** (digits - 1) else f"{rounded:g}"


def with_range(value: float, ends: Sequence[float], unit: str = "") -> str:
    """Return a rounded value, followed by its range in parentheses."""
    return f"{amount(value)}{unit} ({amount(ends[0], 2)} to {amount(ends[1], 2)})"


def without_resume(outcome: Outcome) -> str:
    """Return the words that end a sentence on restarts, if the scenario turns the resume off."""
    is_off = outcome.job.settings.checkpoint.resume == "none"
    return "; checkpoint.resume is none, so loading the checkpoint is not counted" if is_off else ""


def overload_text(risk: Risk, interval: float) -> str:
    """Return what an interval that is too short does to the storage, after its subject."""
    if interval < risk.shortest_interval:
        write = format_seconds(risk.shortest_interval)
        return f"is shorter than the {write} that a write takes, so each save waits for the last"
    return f"keeps the storage writing {risk.share_writing_behind(interval):.0%} of the time"


def _overload_line(outcome: Outcome) -> str:
    """Return a further line, if the job's interval asks too much of the storage."""
    if not (risk := risk_of(outcome)) or not risk.overloads_storage(risk.interval):
        return ""
    return f"\nthat interval {overload_text(risk, risk.interval)}; see `zsim checkpoint`"


def whole_run_sentence(outcome: Outcome) -> str:
    """Describe the whole run's days and cost, if the scenario has its tokens or a price."""
    job, whole = outcome.job, whole_run_of(outcome)
    tokens, price = job.settings.training.tokens, job.settings.cluster.price
    if not tokens and price:
        cost = amount(price * job.devices / 3600 * 1e9 / outcome.tokens_per_second)
        return f"a billion tokens cost {cost} at {price:g} a GPU-hour; set training.tokens for more"
    if tokens and outcome.checkpoint_fault:
        return "no days or cost are given, since the checkpoint cannot resume"
    if not whole:
        return "failures come faster than saves, so the run never ends" if tokens else ""
    days = with_range(whole.days.value, whole.days[1:], " days")
    hours = with_range(whole.gpu_hours.value, whole.gpu_hours[1:], " GPU-hours")
    cost = with_range(whole.cost.value, whole.cost[1:]) if whole.cost else ""
    return (
        ("if it fitted, " if outcome.verdict.word == "out-of-memory" else "")
        + f"{whole.steps:,} steps take {days} and {hours}"
        + (f", and cost {cost} at {price:g} a GPU-hour" if cost else "")
        + f"\nthe goodput is {whole.goodput:.2%}: the rest goes to a save every "
        f"{format_seconds(whole.save_interval)} and to {amount(whole.failures, 2)} expected "
        f"failures with their restarts{without_resume(outcome)}{_overload_line(outcome)}"
    )
