"""A fix in plain words: what to change in the user's own files, and what that gives."""

import shlex
from collections.abc import Iterator

from zsim.analysis.fixes import Fix
from zsim.io.units import format_bytes, format_seconds
from zsim.jobfiles.edits import Edit, Lines
from zsim.report.sentences import listed_keys, needs_much_of_assumed_host, range_text, value_text
from zsim.result.outcome import Outcome
from zsim.scenario.cluster import ALLOCATOR, EXPANDABLE_SEGMENTS

_MOST_LINES = 4
"""More changed lines than this are run together."""
_ADAPTERS = ("LoRA", "QLoRA")


def fix_lines(outcome: Outcome, fix: Fix | None) -> list[tuple[str, str]]:
    """Return a labelled line for the fix and for each alternative, or say that none was found."""
    if not fix:
        is_short = outcome.verdict.worst.room < 0
        return [("Fix", "no small fix was found; try `zsim plan`")] if is_short else []
    lead = ""
    if outcome.verdict.word == "unknown":
        trouble = "is tight" if outcome.verdict.as_read == "tight" else "runs out of memory"
        lead = f"as read, the job {trouble}. If that holds:\n"
    return remedy_lines(fix, lead)


def remedy_lines(fix: Fix, lead: str = "") -> list[tuple[str, str]]:
    """Return a labelled line for the fix, which starts with `lead`, and one for each other."""
    text = f"{lead}{_heading(fix)}{edit_text(fix.edit)}\n{_simulated(fix)}"
    others = [(_heading(each), each) for each in fix.alternatives]
    if fix.changes_numbers and fix.kind not in _ADAPTERS:
        text += f"\n{' and '.join(fix.changes_numbers)} changes the training's numbers"
        if same := fix.same_numbers:
            others.insert(0, ("to keep them: ", same))
        else:
            text += "; nothing that keeps them was found to fit on these devices"
    briefly = (f"{why}{edit_text(e.edit, is_brief=True)} ({_briefly(e)})" for why, e in others)
    return [("Fix", text), *(("Or", each) for each in briefly)]


def edit_text(edit: Edit, is_brief: bool = False) -> str:
    """Return what to change: lines of the job's own files, then flags for what no file holds."""
    count = sum(len(lines.put) + len(lines.removed) for lines in edit.lines)
    is_joined = is_brief or count > _MOST_LINES
    parts = list(_lines_texts(edit.lines, is_joined))
    flags = dict(edit.flags)
    if flags.get(ALLOCATOR) == "expandable" and edit.is_of_job_file:
        del flags[ALLOCATOR]
    ranks = [f"--ranks {flags.pop('cluster.ranks')}"] if "cluster.ranks" in flags else []
    pairs = (f"--set {shlex.quote(f'{key}={value_text(value)}')}" for key, value in flags.items())
    parts.append(" ".join([*ranks, *pairs]))
    if ALLOCATOR in edit.flags and (edit.is_of_job_file or not is_brief):
        parts.append(f"launch with {EXPANDABLE_SEGMENTS}")
    return ("; " if is_brief else "\n").join(filter(None, parts))


def _lines_texts(changed: tuple[Lines, ...], is_joined: bool) -> Iterator[str]:
    for before, lines in zip((None, *changed), changed, strict=False):
        is_first = not before or before.file != lines.file
        place = [f"in {'a new ' * lines.is_new}{lines.file}"] if is_first else []
        place += [f"under {lines.section}"] if lines.section else []
        items = [*lines.put, *(f"remove {name}" for name in lines.removed)]
        body = " " + ", ".join(items) if is_joined else "".join(f"\n  {item}" for item in items)
        yield f"{', '.join(place)}:{body}"


def _heading(fix: Fix) -> str:
    if fix.kind in _ADAPTERS:
        return f"{fix.kind}, which changes the training: "
    if fix.kind == "hardware" and "cluster.ranks" in fix.change:
        return f"{fix.outcome.job.devices:,} GPUs, with a larger batch: "
    return ""


def _simulated(fix: Fix) -> str:
    verdict, likely = fix.outcome.verdict, range_text(*fix.outcome.step_time_range[:2])
    peak = f"{format_bytes(fix.outcome.verdict.device.point.bytes)}"
    rest = ", but a later phase does not" if verdict.as_read == "out-of-memory" else f" in {peak}"
    step = f"a step takes {format_seconds(fix.step_time)} (likely {likely})"
    return "; ".join([f"simulated: {fix.phase} fits{rest}", step, *_cautions(fix)])


def _briefly(fix: Fix) -> str:
    later = ["a later phase does not fit"] * (fix.outcome.verdict.as_read == "out-of-memory")
    return "; ".join([f"{format_seconds(fix.step_time)} a step", *later, *_cautions(fix)])


def _cautions(fix: Fix) -> Iterator[str]:
    verdict = fix.outcome.verdict
    if fix.kind == "offload" or needs_much_of_assumed_host(fix.outcome):
        yield f"a node needs {format_bytes(verdict.host.point.bytes)} of host memory"
    if keys := [gap.key for gap in verdict.deciding_gaps]:
        yield f"that depends on {listed_keys(keys)}"
