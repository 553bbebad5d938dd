"""A sweep simulates many runs at once, on this machine's cores or on a Dask cluster."""

import math
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence, Sized
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from zsim.analysis.whole_run import whole_run_figures
from zsim.engine.garbage import collector_paused
from zsim.io.errors import MissingExtra, ScenarioError
from zsim.io.progress import tracking
from zsim.io.units import format_bytes
from zsim.partition.choice import strategy_name, with_strategies
from zsim.partition.functions import FileFunction, UserStrategy, from_function
from zsim.result.outcome import Outcome
from zsim.result.summary import Row, headline
from zsim.scenario.loading import Scenario
from zsim.simulation.prepare import prepare
from zsim.simulation.run import simulate, with_resume

MOST_POINTS = 100_000
_FEW = 3
"""Up to this many points finish before worker processes would have started."""
_CONNECT_SECONDS = 10
_STATED = "training.activation_memory"
_UNSCALABLE = {
    "recompute": "recomputation",
    "recomputed_blocks": "recomputation",
    "precision": "precision",
    "fp8": "precision",
    "attention": "attention",
    "kernels": "kernels",
    "eager_kernels": "kernels",
    "compile": "kernels",
    "loss": "loss",
    "split": "parallelism",
}


class Point(NamedTuple):
    """A point is one run of a sweep."""

    base: Scenario
    overrides: Mapping[str, Any]
    labels: Mapping[str, Any]
    """These are the first columns of its row."""
    resumes: bool = False
    """This adds a resume to a scenario that does not say how to resume."""
    more_figures: Callable[[Outcome], Row] | None = None
    is_plan: bool = False
    """A plan keeps the gaps that it does not settle, and their extremes are not simulated."""

    @property
    def scenario(self) -> Scenario:
        """Return the scenario to simulate."""
        scenario = _varied(self.base, self.overrides, self.is_plan)
        return with_resume(scenario) if self.resumes else scenario


@dataclass
class Runner:
    """A runner simulates points on `jobs` processes, or on the Dask cluster at `scheduler`."""

    jobs: int | None = None
    scheduler: str | None = None
    interrupted: bool = field(default=False, init=False)

    def run(self, points: Sequence[Point]) -> list[tuple[Point, Row]]:
        """Return each point with its row, in order. After Ctrl-C, return those that finished."""
        if self.interrupted or not points:
            return []
        rows: dict[int, Row] = {}
        try:
            with (
                closing(self._finishing(points)) as finishing,
                tracking(finishing, f"{len(points):,} runs", len(points)) as finished,
            ):
                for index, row in finished:
                    rows[index] = row
        except KeyboardInterrupt:
            self.interrupted = True
        return [(points[index], rows[index]) for index in sorted(rows)]

    def _finishing(self, points: Sequence[Point]) -> Generator[tuple[int, Row], None, None]:
        if self.scheduler:
            yield from _on_cluster(points, self.scheduler)
        else:
            from joblib import Parallel, delayed

            jobs = self.jobs or (1 if len(points) <= _FEW else -1)
            work = Parallel(jobs, return_as="generator_unordered", batch_size=1)
            with _workers_ignore_ctrl_c():
                finishing = work(delayed(_evaluate)(*task) for task in enumerate(points))
            yield from finishing


@contextmanager
def _workers_ignore_ctrl_c() -> Iterator[None]:
    """Processes started here inherit the ignored signal, so only this one reacts to Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def check_axes(axes: Mapping[str, Sequence[Any]]) -> None:
    """Raise a `ScenarioError` unless each axis is a list of values, and the grid is not too big."""
    for key, values in axes.items():
        if isinstance(values, str) or not isinstance(values, Sized) or not len(values):
            raise ScenarioError(f"expected a list of values, not {values!r}", key)
    check_points(math.prod(map(len, axes.values())))


def check_points(count: int) -> None:
    """Raise a `ScenarioError` if a sweep would have too many runs."""
    if count > MOST_POINTS:
        message = f"these values make at least {count:,} runs, and the limit is {MOST_POINTS:,}"
        raise ScenarioError(f"{message}; vary fewer keys or values")


def grid(scenarios: Sequence[Scenario], axes: Mapping[str, Sequence[Any]]) -> list[Point]:
    """Return a point for every scenario with every combination of the axes' values."""
    check_axes(axes)
    check_points(len(scenarios) * math.prod(map(len, axes.values())))
    points, labelled = [], [_labelled(key, values) for key, values in axes.items()]
    for (index, scenario), pairs in product(enumerate(scenarios), product(*labelled)):
        overrides = {key: value for key, (value, _) in zip(axes, pairs, strict=True)}
        labels = {key: label for key, (_, label) in zip(axes, pairs, strict=True)}
        name = str(scenario.origin.file or f"scenario {index}")
        points.append(Point(scenario, overrides, {"scenario": name, **labels}))
    return points


def _labelled(key: str, values: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Return an axis's values with their labels, in which each function has a name of its own."""
    wrapped, found = [with_strategies(key, value, from_function) for value in values], list[Any]()
    for value in wrapped:
        with_strategies(key, value, found.append)
    namesakes: dict[str, list[object]] = {}
    for own in (each for each in found if isinstance(each, UserStrategy)):
        if own.function not in (known := namesakes.setdefault(own.name, [])):
            known.append(own.function)

    def label(value: Any) -> Any:
        if not isinstance(value, UserStrategy) or len(namesakes[value.name]) == 1:
            return _named(value)
        if isinstance(value.function, FileFunction):
            return str(value.function)
        return f"{value.name} {namesakes[value.name].index(value.function) + 1}"

    return [(value, with_strategies(key, value, label)) for value in wrapped]


def _named(label: Any) -> Any:
    """Return a label as plain data, in which a function leaves only its name."""
    if isinstance(label, Mapping):
        return {key: _named(item) for key, item in label.items()}
    return strategy_name(label) if isinstance(from_function(label), UserStrategy) else label


def refusal(point: Point, cause: str) -> Row:
    """Return the row of a point that could not be simulated."""
    labels = _named(point.labels)
    return {**labels, "step_time": None, "verdict": None, "warnings": [], "error": cause}


@collector_paused()  # The run is dropped before the collector could scan it.
def _evaluate(index: int, point: Point) -> tuple[int, Row]:
    try:
        outcome = simulate(point.scenario)
        outcome = replace(outcome, simulate_with=_no_extremes) if point.is_plan else outcome
        figures = headline(outcome) | whole_run_figures(outcome)
        figures |= point.more_figures(outcome) if point.more_figures else {}
        labels = _named(point.labels)
        return index, {**labels, **figures, "warnings": outcome.warnings, "error": None}
    except Exception as error:  # One point's failure must not lose the others.
        cause = str(error) if isinstance(error, ScenarioError) else repr(error)
        return index, refusal(point, cause)


def _no_extremes(_: Mapping[str, Any]) -> Outcome:
    raise ScenarioError("not simulated")  # The gap then counts as one without a bound.


def _on_cluster(points: Sequence[Point], address: str) -> Iterator[tuple[int, Row]]:
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise MissingExtra("a Dask cluster", "cluster") from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ScenarioError(f"no Dask scheduler answers at {address}: {error}") from None
    with client:
        # Dask would look inside a bare tuple for tasks.
        futures = [client.submit(partial(_evaluate, *t), pure=False) for t in enumerate(points)]
        for future in as_completed(futures, loop=client.loop):
            yield future.result()


def _varied(base: Scenario, overrides: Mapping[str, Any], is_plan: bool) -> Scenario:
    """Return `base` with the overrides, and any stated activation memory scaled to the new batch.

    A warning says so, and a gap names the other changes that the stated figure cannot follow.
    """
    scenario = base.choose(overrides) if is_plan else base.replace(overrides)
    stated = base.settings.training.activation_memory
    if not stated or not overrides or {_STATED, "training"} & overrides.keys():
        return scenario
    # The settings alone would miss a micro-batch that a ds_config gives.
    before, after = prepare(base).workload, prepare(scenario).workload
    warnings = list(scenario.origin.warnings)
    if after.tokens != before.tokens:
        scaled = stated * after.tokens // before.tokens
        scenario = scenario.replace({_STATED: scaled})
        warnings.append(
            f"{_STATED} is scaled from {format_bytes(stated)} to {format_bytes(scaled)}, as a "
            f"micro-batch has {after.tokens:,} tokens instead of {before.tokens:,}."
        )
    changed = (name for name in _UNSCALABLE if getattr(before, name) != getattr(after, name))
    if what := ", ".join(sorted({_UNSCALABLE[name] for name in changed})):
        gap = {"key": _STATED, "reason": f"it does not follow the change of {what}"}
        gap |= {"memory": "either", "settled_by": _STATED}
        scenario = scenario.replace({"gaps": [*scenario.data.get("gaps", ()), gap]})
    return Scenario(scenario.data, replace(scenario.origin, warnings=tuple(warnings)))
