"""An RL step in plain words."""

from zsim.io.errors import counted
from zsim.io.units import format_bytes, format_seconds
from zsim.job.rollout import Rollout
from zsim.report.console import TextTable
from zsim.result.memory import in_phases
from zsim.result.outcome import Outcome
from zsim.result.rl_step import PHASES_OF, RlStep


def phases_table(outcome: Outcome, step: RlStep) -> TextTable:
    """Return each phase's time, its share of the step, and the highest peak of a trainer in it."""
    rows = []
    for name, seconds in step.phases.items():
        peak = name in PHASES_OF and outcome.memory.highest_rank(in_phases(PHASES_OF[name])).bytes
        share = f"{seconds / step.seconds:.0%}"
        rows.append([name, format_seconds(seconds), share, format_bytes(peak) if peak else ""])
    return TextTable(("phase", "time", "share", "peak"), rows)


def phases_sentence(outcome: Outcome) -> str:
    """Give each phase's share of the step and its peak."""
    if not (step := outcome.rl_step):
        return ""
    text = ", ".join(
        f"{name} {share} ({peak})" if peak else f"{name} {share}"
        for name, _, share, peak in phases_table(outcome, step).rows
        if peak or share != "0%"
    )
    return f"{text}; generation overlaps the trainer's phases" if step.overlaps else text


def engine_sentence(rollout: Rollout | None) -> str:
    """Say what limits how many responses run at once, and how long the last ones take."""
    if not rollout:
        return ""
    engine, settings = rollout.engine, rollout.section.engine
    edges, running = engine.decoding
    most, queued = int(running.max()), len(engine.queue)
    where = ""
    if settings.ranks:
        held = format_bytes(engine.own_rank_bytes)
        where = f" on {counted(settings.ranks, 'rank')} of its own, with a peak of {held}"
    pace = f"all {queued:,} at once"
    if most < queued:
        limit = "max_sequences" if most == settings.max_sequences else "the KV cache"
        pace = f"{most:,} of {queued:,} at once, as {limit} allows"
    tail = 1 - edges[1:][running > most / 10][-1] / edges[-1]
    return (
        f"{counted(engine.replicas, 'replica')}{where}; each decodes {pace}. In the last "
        f"{tail:.0%} of that time, at most a tenth as many still run"
    )
