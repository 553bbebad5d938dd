"""Estimates a very deep job from two shallow ones, since each equal block adds about the same.

An estimate may rank and rule out changes. No figure that a user sees comes from one.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from math import isclose

from zsim.io.errors import ScenarioError
from zsim.result.memory import Fit, Verdict
from zsim.result.outcome import Outcome
from zsim.scenario.loading import Scenario
from zsim.simulation.run import simulate

_FEWEST_BLOCKS = 8
_LEAST_GAIN = 8
"""The job must have so many times the blocks of the two shallow ones together."""
_TOLERANCE = 0.01


class Estimate:
    """An estimate extends each phase's peaks, and the time of a token, along a straight line."""

    def __init__(self, scenario: Scenario, blocks: int) -> None:
        """Simulate the job with so many `blocks` and twice as many, or raise a `ScenarioError`."""
        key, depth = _depth_in(scenario.data["model"], "model")
        self._beyond = depth / blocks - 2
        low, high = (simulate(scenario.replace({key: n})) for n in (blocks, 2 * blocks))
        self.tokens_per_second = 1 / self._line(*(1 / o.tokens_per_second for o in (low, high)))
        self._verdicts = {
            phase: self._verdict(low.verdict_in([phase]), high.verdict_in([phase]))
            for phase in high.run.phases
        }
        self.verdict = self.verdict_in(None)

    def verdict_in(self, phases: Collection[str] | None) -> Verdict:
        """Return whether these phases would fit as read. None stands for all of them."""
        own = [v for phase, v in self._verdicts.items() if phases is None or phase in phases]
        return Verdict(_highest(v.device for v in own), _highest(v.host for v in own))

    def _line(self, low: float, high: float) -> float:
        return high + max(high - low, 0) * self._beyond

    def _verdict(self, low: Verdict, high: Verdict) -> Verdict:
        return Verdict(self._fit(low.device, high.device), self._fit(low.host, high.host))

    def _fit(self, low: Fit, high: Fit) -> Fit:
        before = {each[:2]: each.bytes for each in low.point.holdings}
        holdings = tuple(
            each._replace(bytes=round(self._line(before.get(each[:2], 0), each.bytes)))
            for each in high.point.holdings
        )
        peak = round(self._line(low.point.bytes, high.point.bytes))
        point = high.point._replace(bytes=peak, holdings=holdings)
        return replace(high, point=point, margin=round(self._line(low.margin, high.margin)))


def blocks_to_estimate(outcome: Outcome, phases: Collection[str]) -> int | None:
    """Return the fewest blocks whose estimate agrees with this run, if they save enough time."""
    pipeline = outcome.job.pipeline
    # Each chunk keeps an even count, even where a change doubles the pipeline.
    blocks = max(_FEWEST_BLOCKS, 4 * pipeline.ranks * pipeline.chunks)
    while 3 * blocks * _LEAST_GAIN <= len(outcome.job.model.layers):
        try:
            estimate = Estimate(outcome.scenario, blocks)
        except ScenarioError:
            return None
        pairs = zip(_figures(estimate, phases), _figures(outcome, phases), strict=True)
        if all(isclose(*pair, rel_tol=_TOLERANCE) for pair in pairs):
            return blocks
        blocks *= 2
    return None


def _figures(job: Estimate | Outcome, phases: Collection[str]) -> tuple[float, ...]:
    verdict = job.verdict_in(phases)
    return job.tokens_per_second, verdict.device.point.bytes, verdict.host.room


def _highest(fits: Iterable[Fit]) -> Fit:
    own = list(fits)
    highest = max(own, key=lambda fit: fit.point.bytes)
    needed = max(fit.point.bytes + fit.margin for fit in own)
    return replace(highest, margin=needed - highest.point.bytes)


def _depth_in(model: object, key: str) -> tuple[str, int]:
    """Return the key that states the count of blocks, and that count."""
    if isinstance(model, Mapping):
        if "source" in model:
            return _depth_in(model["source"], f"{key}.source")
        for name in ("layers", "num_hidden_layers"):
            if isinstance(depth := model.get(name), int):
                return f"{key}.{name}", depth
    raise ScenarioError("the scenario does not state the count of blocks", key)
