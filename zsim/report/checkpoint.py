"""The screen that `zsim checkpoint` prints."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from rich.console import Group

from zsim.analysis.checkpoints import CheckpointStudy
from zsim.analysis.goodput import PRACTICAL_SHARE
from zsim.analysis.whole_run import whole_run_of
from zsim.checkpointing.resharding import degrees_of
from zsim.io.errors import counted
from zsim.io.units import format_bytes, format_seconds
from zsim.job.job import Job
from zsim.mesh import Counts
from zsim.model.tensors import Tensor
from zsim.program.operations import ROLLOUT_PHASES, STEP_PHASES
from zsim.report import sentences
from zsim.report.console import labelled, table, verdict_line
from zsim.report.fixes import fix_lines
from zsim.report.glance import Rows, glance
from zsim.report.sentences import without_resume
from zsim.result.outcome import Outcome
from zsim.result.timing import phase_seconds

_MOST_NAMES = 4
_BEFORE_THE_SAVE = ("init", *ROLLOUT_PHASES, *STEP_PHASES, "evaluation")


def checkpoint_screen(study: CheckpointStudy, details: bool) -> Group:
    """Return the verdict, each phase's peaks, and all or the main findings on saves and resumes."""
    outcome = study.saving
    lines = [
        ("Peak", sentences.holdings_text(outcome.verdict.worst.point)),
        *sentences.gap_lines_of(outcome),
        *fix_lines(outcome, study.fix),
        ("Range", f"a step takes {sentences.range_sentence(outcome.step_time_range)}"),
        ("Save", sentences.stall_sentence(outcome)),
        ("Files", _files(study)),
        ("Missing", _missing(study)),
        ("Interval", _intervals(study)),
        ("Advice", _advice(study)),
        ("Reshard", _reshard(study, study.resuming) if study.resuming else ""),
        *(("Note", note) for note in outcome.job.remarks.notes),
    ]
    headers = ("phase", "verdict", "time", "device peak", "on", "host peak", "on")
    answer = verdict_line(outcome.verdict.word, sentences.memory_sentence(outcome))
    first = outcome.verdict.worst.first_overflow
    stops_early = first and first.step <= outcome.steady_step and first.phase in _BEFORE_THE_SAVE
    if study.cannot_resume and not stops_early:
        lines.insert(0, ("Memory", answer.plain))
        answer = verdict_line("cannot resume", f"{study.cannot_resume}.")
    rows = [_phase_row(phase) for phase in study.phases()]
    if details:
        return Group(answer, "", table(headers, rows, 2), "", labelled(e for e in lines if e[1]))
    by_need = sorted(rows, key=lambda row: (row[1] == "fits", row[0] not in ("save", "resume")))
    return glance(
        answer,
        [(label, _briefly(study, label, text)) for label, text in lines],
        needed=("Fix", "Reshard", "Gap", "Interval"),
        wanted=("Missing", "Advice", "Save", "Peak", "Files"),
        next_step="add --details" + ("" if study.resuming else ", or --resume-on RANKS"),
        rows=Rows(len(rows), lambda n: table(headers, (r for r in rows if r in by_need[:n]), 2)),
    )


def _briefly(study: CheckpointStudy, label: str, text: str) -> str:
    """Return a finding as the short screen has it, with the interval to use and any stated one."""
    if label != "Interval" or not study.risk:
        return text
    name = "practical" if "practical" in study.intervals else "best"
    shown = (each for each in (name, "stated") if each in study.intervals)
    return "\n".join(_interval_line(each, study.intervals[each]) for each in shown)


def _phase_row(phase: dict[str, Any]) -> list[str]:
    device, host = phase["device"], phase["host"]
    return [
        phase["phase"],
        phase["verdict"],
        format_seconds(phase["seconds"]),
        format_bytes(device["peak_bytes"]),
        f"rank {device['rank']}",
        format_bytes(host["peak_bytes"]),
        f"node {host['node']}" if host["peak_bytes"] else "",
    ]


def _size_range(sizes: Counts) -> str:
    low, high = format_bytes(sizes.min()), format_bytes(sizes.max())
    return high if low == high else f"{low} to {high}"


def _files(study: CheckpointStudy) -> str:
    names = ("optimizer state", "weights", "frozen weights")
    lines = []
    for name, sizes in zip(names, study.files, strict=True):
        if len(writers := np.flatnonzero(sizes)) > 1:
            who = f"{len(writers):,} ranks, {_size_range(sizes[writers])} each"
            lines.append(f"{name} {format_bytes(sizes.sum())} from {who}")
        elif len(writers):
            lines.append(f"{name} {format_bytes(sizes.sum())} from rank {writers[0]}")
    if gathered := study.bytes_per_save - study.files.size:
        lines.append(f"and {format_bytes(gathered)} of full weights for gather_on_save")
    return "\n".join(lines)


def _missing(study: CheckpointStudy) -> str:
    if not (missing := study.missing):
        return ""
    held: defaultdict[str, list[Tensor]] = defaultdict(list)
    for group in (group for layout in study.saving.layouts for group in layout.job.groups):
        held[group.name] += group.trainable
    groups = (
        f"group {name} keeps {sum(t.name not in missing for t in tensors):,} "
        f"of {len(tensors):,} tensors"
        for name, tensors in held.items()
    )
    names = [f"{name}: {count:,} elements" for name, count in missing.items()]
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES:] = [f"and {len(names) - _MOST_NAMES:,} more; --json lists all"]
    return "\n".join(["; ".join(groups), *names])


def _intervals(study: CheckpointStudy) -> str:
    if not (risk := study.risk):
        return "none is advised until the checkpoint can resume"
    lines = [_interval_line(name, costs) for name, costs in study.intervals.items()]
    given = (
        f"with {format_seconds(risk.time_between_failures)} between failures "
        f"and {format_seconds(risk.restart)} to restart{without_resume(study.saving)}"
    )
    return "\n".join([*lines, given])


def _interval_line(name: str, costs: Mapping[str, float]) -> str:
    return (
        f"{name}: every {format_seconds(costs['interval'])} "
        f"({counted(int(costs['steps']), 'step')}) gives a goodput of {costs['goodput']:.2%} "
        f"({costs['share_saving']:.2%} goes to saving), and writes "
        f"{format_bytes(costs['bytes_per_day'])} a day"
    )


def _advice(study: CheckpointStudy) -> str:
    """Say which intervals cannot be followed, why, and what a practical one costs."""
    if not (risk := study.risk):
        return ""
    lines, intervals = [], study.intervals
    if practical := intervals.get("practical"):
        best = intervals["best"]
        lines += [
            f"the best interval is not practical: {format_bytes(study.bytes_per_save)} every "
            f"{format_seconds(best['interval'])} keeps the storage writing "
            f"{best['share_writing_behind']:.0%} of the time. The formula takes those writes as "
            "free, but the storage must also serve the data and delete old saves, and a write "
            "that runs late stops training.",
            f"--set 'checkpoint.interval={practical['steps']} steps' keeps it writing at most "
            f"{PRACTICAL_SHARE:.0%} of the time, and makes the run "
            f"{_longer(best['goodput'], practical['goodput'])}.",
        ]
    if (stated := intervals.get("stated")) and risk.overloads_storage(stated["interval"]):
        lines.append(f"the stated interval {sentences.overload_text(risk, stated['interval'])}.")
    if risk.stated_interval and risk.stated_interval < risk.step_time:
        lines.append("the stated interval is shorter than a step, so every step is saved.")
    whole = whole_run_of(study.saving)
    if whole and risk.interval > (seconds := whole.steps * risk.step_time):
        lines.append(
            f"all {counted(whole.steps, 'step')} of the run take {format_seconds(seconds)}, "
            f"so it ends before a save every {format_seconds(risk.interval)} comes due."
        )
    return "\n".join(lines)


def _longer(goodput: float, lower: float) -> str:
    """Return how much longer a run is at the lower goodput, which may be next to nothing."""
    return f"{goodput / lower - 1:.2%} longer" if 2 * lower > goodput else "at least twice as long"


def _reshard(study: CheckpointStudy, resuming: Outcome) -> str:
    allowed = f"not allowed: {study.obstacle}" if study.obstacle else "allowed"
    job, group = resuming.job, resuming.layouts[0].shard_group.size
    peak = sentences.peak_sentence(resuming.verdict.worst)
    copies = f" in shard groups of {group}" if 1 < group < job.data_group.size else ""
    axes = [f"{axis} {size}" for axis, size in degrees_of(job).items() if size > 1]
    mesh = f" with {', '.join(axes)}" if axes else ""
    seconds = format_seconds(phase_seconds(resuming.run, "resume"))
    return "\n".join(
        [
            f"to {counted(job.cluster.ranks, 'rank')}{mesh}{copies} "
            f"({resuming.layouts[0].partition.name}): {allowed}",
            f"the new job's memory: {resuming.verdict.word}; {peak}",
            _new_step(study.saving, resuming),
            _new_batch(study.saving.job, job),
            f"each rank reads {_size_range(study.reads)}, and the resume takes {seconds}",
        ]
    )


def _new_step(old: Outcome, new: Outcome) -> str:
    return (
        ("if it fitted, " if new.verdict.word == "out-of-memory" else "")
        + f"its step takes {format_seconds(new.step_time)} "
        f"(likely {sentences.range_text(*new.step_time_range[:2])}), for "
        f"{new.tokens_per_second / old.tokens_per_second:.0%} of the old job's tokens a second"
    )


def _new_batch(old: Job, new: Job) -> str:
    before, after = old.global_batch, new.global_batch
    if before == after:
        return f"the global batch stays at {counted(after, 'sequence')}"
    accumulation, rest = divmod(before * new.settings.training.accumulation, after)
    keep = "no accumulation keeps it at this micro-batch"
    if not rest:
        keep = f"a training.accumulation of {accumulation:,} in the new job keeps it"
    return (
        f"the global batch changes from {before:,} to {counted(after, 'sequence')}, "
        f"and so do the training's numbers; {keep}"
    )
