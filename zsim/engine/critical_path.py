"""The critical path: the spans that follow each other without a gap up to a step's end."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from zsim.engine.records import CohortRecord, Run, Span, Trace
from zsim.program.operations import STEP_PHASES, Message, Operation

Instant = tuple[int, float, bool]
"""An instant is a cohort, a time, and whether only the cohort's messages are meant."""


class _PathFinder:
    """This goes back in time from instant to instant, and marks the spans that lead up to each."""

    def __init__(self, run: Run, traces: Iterable[tuple[int, int, Trace, float]]) -> None:
        """Take each trace with its cohort, the index of its pass, and its shift in time."""
        self.run = run
        self.marked: defaultdict[tuple[int, int], set[Span]] = defaultdict(set)
        self.seen: set[Instant] = set()
        self._listed: set[tuple[tuple[int, ...], float, bool]] = set()
        self._with_messages: dict[int, bool] = {}
        self._ending: defaultdict[Instant, list[tuple[int, Span, float]]] = defaultdict(list)
        for cohort, index, trace, shift in traces:
            for span in trace.spans:
                self._ending[self._instant(cohort, span.left + shift, span)].append(
                    (index, span, shift)
                )

    def back_from(self, first: Instant) -> list[Instant]:
        """Mark the spans that lead up to `first`, and return the instants newly reached."""
        pending, reached = [first], []
        while pending:
            if (instant := pending.pop()) in self.seen:
                continue
            self.seen.add(instant)
            reached.append(instant)
            for index, span, shift in self._ending.get(instant, ()):
                pending += self._instants(span.peers, span.left + shift, span)
                if span.end == span.left:
                    self.marked[instant[0], index].add(span)
                    cohorts = span.peers or instant[:1]
                    pending += self._instants(cohorts, span.start + shift, span)
        return reached

    def _instants(self, cohorts: tuple[int, ...], time: float, span: Span) -> list[Instant]:
        """Return the cohorts' instants, only once: each peer of a collective asks for them all."""
        if (key := (cohorts, time, _is_bare_message(span))) in self._listed:
            return []
        self._listed.add(key)
        return [self._instant(cohort, time, span) for cohort in cohorts]

    def _instant(self, cohort: int, time: float, span: Span) -> Instant:
        """Return the instant. A pass without messages lines up with one only by coincidence."""
        if not _is_bare_message(span):
            return cohort, time, False
        record = self.run.cohorts[cohort]
        index = bisect_left(record.edges, time)
        inside = index < len(record.edges) and record.edges[index] != time
        return cohort, time, inside and not self._has_messages(record, index - 1)

    def _has_messages(self, record: CohortRecord, index: int) -> bool:
        operations = record.passes[index].operations
        if id(operations) not in self._with_messages:
            self._with_messages[id(operations)] = any(map(_touches_message, operations))
        return self._with_messages[id(operations)]


def critical_spans(run: Run, step: int) -> dict[tuple[int, int], frozenset[Span]]:
    """Return the spans on any of a step's critical paths, by cohort and index of the pass."""
    own = [
        (number, index, cohort.traces[index])
        for number, cohort in enumerate(run.cohorts)
        for index in cohort.passes_in(STEP_PHASES, step)
    ]
    finder = _PathFinder(
        run,
        ((n, i, trace, run.cohorts[n].shift(i)) for n, i, trace in own if not trace.replayed_with),
    )
    replays = {
        (number, run.cohorts[number].edges[index + 1], False): index
        for number, index, trace in own
        if trace.replayed_with and trace.end > trace.start
    }
    through = cache(lambda trace, cohort: _through_replay(run, trace, cohort))
    found: dict[tuple[int, int], frozenset[Span]] = {}
    _, end = run.window(STEP_PHASES, step)
    pending: list[Instant] = [(number, end, False) for number in range(len(run.cohorts))]
    while pending:
        for instant in finder.back_from(pending.pop()):
            if (last := replays.get(instant)) is not None:
                inside, entered = through(run.cohorts[instant[0]].traces[last], instant[0])
                for peer, more in inside.items():
                    earlier = found.get((peer, last))
                    found[peer, last] = earlier | more if earlier else more
                pending += [(peer, run.cohorts[peer].edges[last], False) for peer in entered]
    return found | {place: frozenset(spans) for place, spans in finder.marked.items()}


def _through_replay(
    run: Run, trace: Trace, cohort: int
) -> tuple[dict[int, frozenset[Span]], list[int]]:
    """Return the path through a replayed pass, and the cohorts at whose start it begins."""
    traces = trace.replayed_with or {}
    finder = _PathFinder(run, ((number, 0, each, 0.0) for number, each in traces.items()))
    finder.back_from((cohort, trace.end, False))
    inside = {number: frozenset(spans) for (number, _), spans in finder.marked.items()}
    return inside, [
        number for number, t in traces.items() if (number, t.start, False) in finder.seen
    ]


def _is_bare_message(span: Span) -> bool:
    return isinstance(span.operation, Message) and not span.operation.after


def _touches_message(operation: Operation) -> bool:
    return any(isinstance(op, Message) for op in (operation, *getattr(operation, "after", ())))
