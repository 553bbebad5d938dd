"""The screens of `zsim diagnose`."""

from collections.abc import Iterator, Sequence

from rich.console import Group

from zsim.analysis.diagnosis.crash import Crash, other_processes
from zsim.analysis.diagnosis.log import Message
from zsim.analysis.diagnosis.step_time import MeasuredStep
from zsim.io.units import format_bytes, format_seconds
from zsim.report import sentences
from zsim.report.console import verdict_line
from zsim.report.fixes import fix_lines
from zsim.report.glance import glance
from zsim.result.outcome import Outcome
from zsim.scenario.cluster import ALLOCATOR, EXPANDABLE_SEGMENTS

_MOST_NAMES = 2
Lines = list[tuple[str, str]]


def diagnosis_screen(diagnosis: Crash | MeasuredStep) -> Group:
    """Return the answer and its evidence. What has no room is left to `--json`."""
    word: str
    if isinstance(diagnosis, Crash):
        word, sentence = diagnosis.cause or "unknown", _crash_sentence(diagnosis)
        lines = _crash_lines(diagnosis)
    else:
        word, sentence, lines = _step_answer(diagnosis)
    needed, wanted = ("Tensor", "Differs", "Fix"), ("Suspect", "Log", "zsim", "Gaps", "Check", "Or")
    answer = verdict_line(word, sentence)
    return glance(answer, lines, needed, (*wanted, "Job"), "add --json for all the findings")


def _crash_sentence(crash: Crash) -> str:
    if not (message := crash.log.message):
        if crash.log.other_error:
            return f"the log has {crash.log.other_error}, but none of PyTorch's figures."
        return "the log has no out-of-memory message. PyTorch writes it to standard error."
    who = "the job" if message.rank is None else f"rank {message.rank}"
    asked = f"{who} asked for {format_bytes(message.requested)}"
    match crash.cause:
        case "tensors":
            full = "its memory fraction" if message.allowed else "the GPU"
            return f"{asked}, and its live tensors left too little of {full}."
        case "fragmentation":
            unused = format_bytes(message.unused or 0)
            return f"{asked}, and PyTorch held {unused} unused, in smaller pieces."
        case "other-process":
            held = format_bytes(other_processes(message) or 0)
            return f"{asked}, and other processes held {held} of its GPU."
    if message.was_rejected:
        return f"{asked}, which would pass its per_process_memory_fraction."
    if not message.is_whole:
        return f"{asked}, but the message is cut short."
    return f"{asked}, but the message does not show what took the memory."


def _crash_lines(crash: Crash) -> Lines:
    outcome, message = crash.outcome, crash.log.message
    fit = outcome.verdict.device
    tensor = "; or ".join(crash.allocation[:_MOST_NAMES])
    if crash.shorter_batch:
        tensor = f"none at full length; the logits of {crash.shorter_batch:,} tokens would match"
    on_host = " on the host" if outcome.verdict.worst.space == "host" else ""
    simulated = (
        f"{outcome.verdict.word}{on_host}: "
        f"a peak of {format_bytes(fit.point.bytes)} in {fit.point.phase} "
        f"and a margin of {format_bytes(fit.margin)}, of {format_bytes(fit.capacity)}"
    )
    differs = "; ".join(crash.contradictions)
    return [
        ("Tensor", tensor),
        ("Log", _log_sentence(message) if message else ""),
        ("zsim", simulated),
        ("Differs", differs and f"the log contradicts the simulation: {differs}"),
        *_remedies(crash),
        *_gap_line(outcome),
        ("Job", sentences.short_job(outcome)),
    ]


def _log_sentence(message: Message) -> str:
    figures = {
        "in tensors": message.allocated,
        "unused": message.unused,
        "in other processes": other_processes(message) or None,
        "free": message.free,
        "allowed": message.allowed,
    }
    parts = [f"{format_bytes(size)} {name}" for name, size in figures.items() if size is not None]
    return ", ".join(parts + [f"of {format_bytes(size)}" for size in [message.capacity] if size])


def _remedies(crash: Crash) -> Iterator[tuple[str, str]]:
    outcome = crash.outcome
    fixes = fix_lines(outcome, crash.fix)
    rl = outcome.job.settings.rl
    if crash.cause == "other-process" and rl and not rl.engine.ranks:
        remedy = (
            "see that it sleeps, or lower its" if rl.engine.sleep else "let it sleep, or lower its"
        )
        yield "Fix", f"the job's own engine may be that process: {remedy} memory fraction"
    elif crash.cause == "other-process":
        yield "Fix", "find them with nvidia-smi, and check that each rank picks its own GPU"
    elif crash.cause == "fragmentation" and not (crash.fix and ALLOCATOR in crash.fix.change):
        if outcome.job.cluster.device.allocator == "default":
            yield "Fix", f"launch with {EXPANDABLE_SEGMENTS}"
        else:
            yield (
                "Check",
                "the job has expandable segments; does the variable reach each rank?",
            )
    yield from fixes
    if crash.contradictions:
        yield "Check", "are the device, batch, length, precision and evaluation those of this run?"


def _gap_line(outcome: Outcome) -> Lines:
    keys: Sequence[str] = [gap.key for gap in outcome.gaps]
    return [("Gaps", f"{sentences.listed_keys(keys)}; zsim run explains them")] if keys else []


def _step_answer(step: MeasuredStep) -> tuple[str, str, Lines]:
    outcome = step.outcome
    likely = sentences.range_text(*outcome.step_time_range[:2])
    measured = format_seconds(step.seconds)
    simulated = f"the simulated {format_seconds(outcome.step_time)} (likely {likely})"
    ending = [*_gap_line(outcome), ("Job", sentences.short_job(outcome))]
    if step.is_usual:
        return "usual", f"{measured} agrees with {simulated}.", ending
    ratio = step.seconds / outcome.step_time
    sentence = f"{measured} is {ratio:,.2f} times {simulated}. Any of these explains it."
    lines = []
    for suspect in step.suspects:
        result = f" (simulated: {format_seconds(suspect.step_time)})" if suspect.change else ""
        lines.append(("Suspect", f"{suspect.cause}{result}\ncheck: {suspect.check}"))
    return "slow" if ratio > 1 else "fast", sentence, lines + ending
