"""The screen that `zsim checkpoint` prints."""

from collections import defaultdict
from typing import Any

import numpy as np
from rich.console import Group

from zsim.analysis.checkpoints import CheckpointStudy
from zsim.checkpointing.resharding import degrees_of
from zsim.io.errors import counted
from zsim.io.units import format_bytes, format_seconds
from zsim.mesh import Counts
from zsim.model.tensors import Tensor
from zsim.program.operations import STEP_PHASES
from zsim.report import sentences
from zsim.report.console import labelled, table, verdict_line
from zsim.report.sentences import without_resume
from zsim.result.outcome import Outcome

_MOST_NAMES = 4
_MOST_MOVES = 5
_BEFORE_THE_SAVE = ("init", *STEP_PHASES)


def checkpoint_screen(study: CheckpointStudy) -> Group:
    """Return the verdict, each phase's peaks, and the findings on saving and resuming."""
    outcome = study.saving
    lines = [
        ("Peak", sentences.holdings_text(outcome.verdict.worst.point)),
        ("Fix", sentences.fix_sentence(outcome, study.fix)),
        ("Range", f"a step takes {sentences.range_sentence(outcome.step_time_range)}"),
        ("Save", sentences.stall_sentence(outcome)),
        ("Files", _files(study)),
        ("Missing", _missing(study)),
        ("Interval", _intervals(study)),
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
    return Group(
        answer,
        "",
        table(headers, map(_phase_row, study.phases()), text_columns=2),
        "",
        labelled(line for line in lines if line[1]),
    )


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
    lines = [
        f"{name}: every {format_seconds(interval)} gives a goodput of "
        f"{risk.expected_goodput(interval):.2%} ({risk.share_saving(interval):.2%} goes to saving)"
        for name, interval in risk.intervals.items()
    ]
    given = (
        f"with {format_seconds(risk.time_between_failures)} between failures "
        f"and {format_seconds(risk.restart)} to restart{without_resume(study.saving)}"
    )
    return "\n".join([*lines, given])


def _reshard(study: CheckpointStudy, resuming: Outcome) -> str:
    allowed = f"not allowed: {study.obstacle}" if study.obstacle else "allowed"
    job, group = resuming.job, resuming.layouts[0].shard_group.size
    peak = sentences.peak_sentence(resuming.verdict.worst)
    copies = f" in shard groups of {group}" if 1 < group < job.data_group.size else ""
    axes = [f"{axis} {size}" for axis, size in degrees_of(job).items() if size > 1]
    mesh = f" with {', '.join(axes)}" if axes else ""
    into = "the first shard group of each part of the model" if axes else "each shard group"
    moves, count = study.moves, len(study.moves["start"])
    first = [{name: moves[name][row] for name in moves} for row in range(min(count, _MOST_MOVES))]
    examples = [
        f"{move['tensor']}{move.get('region', '')} "
        f"[{move['start']}:{move['stop']}:{move['stride']}] "
        f"rank {move['old_rank']} to rank {move['new_rank']}"
        for move in first
    ]
    return "\n".join(
        [
            f"to {counted(job.cluster.ranks, 'rank')}{mesh}{copies} "
            f"({resuming.layouts[0].partition.name}), "
            f"at a global batch of {job.global_batch:,}: {allowed}",
            f"the new job's memory: {resuming.verdict.word}; {peak}",
            f"each rank reads {_size_range(study.reads)}",
            f"{counted(count, 'move')} into {into}; --all-moves lists all:",
            *examples,
        ]
    )
