"""The ledger's shortcuts, against a running sum over every single change."""

from types import SimpleNamespace

import numpy as np

from zsim.engine.ledger import Ledger, MemoryChanges, Patterns, node_ledger, rank_ledger
from zsim.engine.records import CohortRecord, Trace
from zsim.program.operations import Allocate, Category, Pass

HOLDERS = np.arange(3)
MOMENTS = [(1, "forward"), (1, "update"), (2, "forward"), (2, "update")]


def allocation(name, size=0, **fields):
    return Allocate(name, Category.TEMPORARY, size, **fields)


def profile_of(changes):
    """It was recorded from time 7 on, with a change every second."""
    return MemoryChanges(
        7.0, [(8.0 + i, allocation(n), size) for i, (n, size) in enumerate(changes)]
    )


def wide(values, holders=3):
    return np.broadcast_to(values, holders).tolist()


def check_against_a_running_sum(lists, order):
    lists = [*lists, [("a", 100)]]  # It runs first, so that no level is negative.
    profiles = list(map(profile_of, lists))
    order = [(0, -1), *sorted(order, key=lambda each: each[0])]
    stretches = [(MOMENTS[m], 100.0 * i, profiles[p]) for i, (m, p) in enumerate(order)]
    ledger = Ledger(HOLDERS, stretches)
    live, history = {"a": 0 * HOLDERS, "b": 0 * HOLDERS}, {}
    for (moment, start, _), (_, p) in zip(stretches, order, strict=True):
        for offset, (name, size) in enumerate([("a", 0), *lists[p]]):
            live = live | {name: live[name] + size}
            history.setdefault(moment, []).append((start + offset, live))
    assert ledger.peaks.keys() == history.keys()
    for moment, states in history.items():
        levels = np.array([each["a"] + each["b"] for _, each in states])
        assert wide(ledger.peaks[moment].bytes) == levels.max(axis=0).tolist()
        events = wide(ledger.peaks[moment].event)
        contents = dict(ledger.contents(events))
        for event, first in zip(events, levels.argmax(axis=0), strict=True):
            time, then = states[first]
            assert ledger.when(event) == (moment, time)
            for name, sizes in then.items():
                assert wide(contents[event].get((Category.TEMPORARY, name), 0)) == sizes.tolist()
    ends = {m[0]: sum(s[-1][1].values()).tolist() for m, s in history.items() if m[1] == "update"}
    assert {step: wide(level) for step, level in ledger.end_levels.items()} == ends


def test_peaks_their_times_and_their_contents_equal_a_running_sum():
    random = np.random.default_rng(0)

    def change():
        size = random.integers(-2, 4, 3)
        return random.choice(["a", "b"]), size if random.random() < 0.3 else int(size[0])

    for _ in range(300):
        lists = [[change() for _ in range(random.integers(5))] for _ in range(3)]
        order = zip(random.integers(4, size=12), random.integers(3, size=12), strict=True)
        check_against_a_running_sum(lists, order)


def cohort(ranks, *passes):
    """Each pass is a phase, a trace and the time at which it starts."""
    phases, traces, starts = zip(*passes, strict=True)
    steps = [Pass(1, phase, [], None, 0, None) for phase in phases]
    return CohortRecord(np.array(ranks), 0, steps, list(traces), [*starts, 99.0])


def holding(held, start=1.0, end=2.0):
    """Return a trace, recorded from time 50 on, in which `held` is live for a while."""
    return Trace(50.0, [], [(50 + start, [(held, 1)]), (50 + end, [(held, -1)])])


def on_nodes(*cohorts, nodes=2):
    cluster = SimpleNamespace(nodes=nodes, ranks_per_node=2)
    return node_ledger(SimpleNamespace(cohorts=cohorts), cluster, "host", Patterns())


def peak(ledger, phase="save"):
    return wide(ledger.peaks[1, phase].bytes, len(ledger.holders))


def test_a_phase_that_allocates_nothing_shows_each_level_that_it_ran_at():
    kept, idle = allocation("kept", np.array([1, 20, 300])), Trace(0.0, [], [])
    grows = Trace(0.0, [], [(0.5, [(kept, 1), (allocation("far", 4000, space="host"), 1)])])
    passes = [("forward", idle), ("update", idle), ("backward", grows), ("forward", idle)]
    passes += [("backward", grows), ("update", idle), ("update", idle)]
    record = cohort([0, 2], *((*each, float(time)) for time, each in enumerate(passes)))
    ledger = rank_ledger(record, "device", Patterns())
    assert [peak(ledger, phase) for phase in ("forward", "update")] == [[1, 300], [2, 600]]
    assert ledger.when(ledger.peaks[1, "update"].event[0]) == ((1, "update"), 5.0)
    assert peak(rank_ledger(record, "host", Patterns()), "update") == [8000, 8000]


def test_a_node_holds_what_its_own_ranks_hold():
    def held(ranks, size, **fields):
        trace = holding(allocation("a", size, space="host", **fields))
        return peak(on_nodes(cohort(ranks, ("save", trace, 0.0))))

    assert held([0, 1, 2, 3], 10) == [20, 20]
    assert held([0, 1, 2], 10) == [20, 10]
    assert held([0, 1], 10) == [20, 0]
    assert held([0, 1, 3], np.array([1, 20, 300, 4000])) == [21, 4000]
    # Where ranks take turns, the node's figure is counted once, with its first rank.
    assert held([0, 1, 2, 3], 10, node_bytes=np.array([15, 12])) == [15, 12]
    assert held([0, 3], 10, node_bytes=np.array([15, 12])) == [15, 0]


def test_cohorts_add_up_only_while_they_overlap():
    first = cohort([0], ("save", holding(allocation("a", 10, space="host"), 1, 4), 20.0))

    def beside(start):
        second = holding(allocation("b", 3, space="host"), 1, 2)
        ledger = on_nodes(first, cohort([1], ("save", second, start)), nodes=1)
        return *peak(ledger), ledger.when(*wide(ledger.peaks[1, "save"].event, 1))[1]

    assert [beside(start) for start in (18.0, 22.0, 24.0)] == [(10, 21.0), (13, 23.0), (10, 21.0)]


def test_cohorts_that_allocate_and_free_in_one_instant_do_so_together():
    trace = holding(allocation("a", 10, space="host"), 1, 1)
    cohorts = [cohort([rank], ("save", trace, 0.0), ("update", trace, 5.0)) for rank in range(3)]
    ledger = on_nodes(*cohorts)
    assert peak(ledger) == peak(ledger, "update") == [20, 10]


def test_an_empty_pass_does_not_see_what_another_cohort_allocates_just_after_it():
    idle, trace = Trace(0.0, [], []), holding(allocation("a", 10, space="host"), 0, 1)
    cohorts = [cohort([rank], ("update", idle, 0.0), ("save", trace, 0.0)) for rank in range(2)]
    ledger = on_nodes(*cohorts, nodes=1)
    assert (peak(ledger, "update"), peak(ledger)) == ([0], [20])
