"""The critical path: the spans that follow each other without a gap up to a step's end."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache

from zsim.engine.records import Run, Span, Trace
from zsim.program.operations import STEP_PHASES

Instant = tuple[int, float]
"""A cohort and a time."""


def critical_spans(run: Run, step: int) -> dict[tuple[int, int], frozenset[Span]]:
    """By cohort and pass. Where several paths are equally long, all of them."""
    _, end = run.window(STEP_PHASES, step)
    own = [
        (number, index, cohort.traces[index])
        for number, cohort in enumerate(run.cohorts)
        for index in cohort.passes_in(STEP_PHASES, step)
    ]
    spans = _by_end((number, trace) for number, _, trace in own if not trace.rehearsal)
    replays = {
        (number, run.cohorts[number].edges[index + 1]): index
        for number, index, trace in own
        if trace.rehearsal and trace.end > trace.start
    }
    through = cache(_through_rehearsal)
    found: dict[tuple[int, int], frozenset[Span]] = {}
    marked: set[Span] = set()
    seen: set[Instant] = set()
    pending = [(number, end) for number in range(len(run.cohorts))]
    while pending:
        for instant in _walk(spans, [pending.pop()], seen, marked):
            if (last := replays.get(instant)) is not None:
                inside, entered = through(run.cohorts[instant[0]].traces[last], instant[0])
                for peer, more in inside.items():
                    earlier = found.get((peer, last))
                    found[peer, last] = earlier | more if earlier else more
                pending += [(peer, run.cohorts[peer].edges[last]) for peer in entered]
    for number, index, trace in own:
        if not trace.rehearsal and not marked.isdisjoint(trace.spans):
            found[number, index] = frozenset(marked.intersection(trace.spans))
    return found


def _by_end(traces: Iterable[tuple[int, Trace]]) -> dict[Instant, list[Span]]:
    spans = defaultdict(list)
    for cohort, trace in traces:
        for span in trace.spans:
            spans[cohort, span.left].append(span)
    return spans


def _through_rehearsal(trace: Trace, cohort: int) -> tuple[dict[int, frozenset[Span]], list[int]]:
    """The path back from a cohort's end of a pass, and the cohorts at whose start it comes out."""
    traces = trace.rehearsal or {}
    marked: set[Span] = set()
    reached = set(_walk(_by_end(traces.items()), [(cohort, trace.end)], set(), marked))
    inside = {number: frozenset(marked.intersection(t.spans)) for number, t in traces.items()}
    return inside, [number for number, each in traces.items() if (number, each.start) in reached]


def _walk(
    spans: Mapping[Instant, Iterable[Span]],
    pending: list[Instant],
    seen: set[Instant],
    marked: set[Span],
) -> list[Instant]:
    """Mark the spans that lead up to `pending`, and give the instants that are newly reached."""
    reached = []
    while pending:
        if (instant := pending.pop()) in seen:
            continue
        seen.add(instant)
        reached.append(instant)
        for span in spans.get(instant, ()):
            if span.end == span.left:
                marked.add(span)
                pending.append((instant[0], span.start))
            for peer in span.met:
                pending.append((peer, span.left))
                if span.end == span.left:
                    pending.append((peer, span.start))
    return reached
