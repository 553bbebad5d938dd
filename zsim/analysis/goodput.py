"""Goodput is the share of a long run that is useful training, given its saves and failures."""

import math
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np
import simpy

from zsim.result.outcome import Outcome
from zsim.result.timing import phase_seconds
from zsim.scenario.settings import Steps

# An assumption, for a scenario that does not state its own rate.
_RANK_SECONDS_PER_FAILURE = 50_000 * 3600
_FAILURES = 4000
# Rules of thumb for the share of the time in which the storage writes behind the steps.
_TOO_BUSY, PRACTICAL_SHARE = 0.25, 0.1


@dataclass(frozen=True)
class Risk:
    """Saves and failures cost these seconds. An interval is the training time between saves."""

    stall: float
    restart: float
    time_between_failures: float
    shortest_interval: float = 0.0
    """A save cannot start until the last one is written."""
    step_time: float = 0.0
    """Saves are at least a step apart."""
    stated_interval: float | None = None

    def _period(self, interval: float) -> float:
        return interval + (self.stall + max(self.shortest_interval - interval, 0.0))

    def share_saving(self, interval: float) -> float:
        """Return the share of the time that saves take at this interval."""
        return 1 - interval / self._period(interval)

    def share_writing_behind(self, interval: float) -> float:
        """Return the share of the time in which the storage writes a save behind the steps."""
        return self.shortest_interval / self._period(interval)

    def overloads_storage(self, interval: float) -> bool:
        """Return whether writes behind the steps leave the storage too little time for more."""
        return self.share_writing_behind(interval) > _TOO_BUSY

    def saves_per_second(self, interval: float) -> float:
        """Return the rate of finished saves, each of which keeps one interval of training."""
        return self.expected_goodput(interval) / interval

    @property
    def practical_interval(self) -> float | None:
        """Return an interval in whole steps that spares the storage, if the best one does not.

        Young's rule counts only the stall, so to it a write behind the steps is free.
        """
        if not self.overloads_storage(self.best_interval):
            return None
        seconds = self.shortest_interval / PRACTICAL_SHARE
        return math.ceil(seconds / self.step_time) * self.step_time if self.step_time else seconds

    @property
    def best_interval(self) -> float:
        """Return the interval of Young's square-root rule, or the shortest that is possible."""
        young = math.sqrt(2 * self.stall * self.time_between_failures)
        return max(young, self.shortest_interval, self.step_time)

    @property
    def intervals(self) -> dict[str, float]:
        """Return the `best` interval, and the `stated` one if there is one."""
        best, stated = {"best": self.best_interval}, self.stated_interval
        return best | {"stated": max(stated, self.step_time)} if stated else best

    @property
    def interval(self) -> float:
        """Return the interval at which the job saves: the stated one, or else the best."""
        return self.intervals.get("stated", self.best_interval)

    @property
    def goodput(self) -> float:
        """Return the job's goodput, which is the one that every command reports."""
        return self.expected_goodput(self.interval)

    def expected_goodput(self, interval: float) -> float:
        """Return the goodput by Daly's formula, which is exact for exponential failures."""
        mean = self.time_between_failures
        cycle = self._period(interval) / mean
        return interval / mean * math.exp(-self.restart / mean - cycle) / -math.expm1(-cycle)

    def simulated_goodput(self, interval: float, seed: int = 0, failures: int = _FAILURES) -> float:
        """Return the goodput under random failures, which strike saves and restarts too."""
        env, kept = simpy.Environment(), 0.0

        def train() -> Generator[simpy.Event, object, None]:
            nonlocal kept
            while True:
                since = None
                try:
                    yield env.timeout(self.restart)
                    since = env.now
                    yield env.event()
                except simpy.Interrupt:
                    if since is not None:
                        kept += (env.now - since) // self._period(interval) * interval

        def fail(job: simpy.Process) -> Generator[simpy.Event, object, None]:
            gaps = np.random.default_rng(seed).exponential(self.time_between_failures, failures)
            for gap in gaps.tolist():
                yield env.timeout(gap)
                job.interrupt()

        env.process(fail(env.process(train())))
        env.run()
        return kept / float(env.now)


def risk_of(outcome: Outcome) -> Risk | None:
    """Return what saves and failures cost the job, or None if its checkpoint cannot resume.

    A save counts only once it is written, so a background write is lost time on a failure.
    """
    if outcome.checkpoint_fault:
        return None
    settings, lag = outcome.job.settings.checkpoint, outcome.stall.background_write
    stated = settings.interval
    return Risk(
        stall=settings.stall or outcome.stall.total,
        restart=settings.restart_time + phase_seconds(outcome.run, "resume") + lag,
        time_between_failures=settings.time_between_failures
        or _RANK_SECONDS_PER_FAILURE / outcome.job.devices,
        shortest_interval=lag,
        step_time=outcome.step_time,
        stated_interval=stated.steps * outcome.step_time if isinstance(stated, Steps) else stated,
    )
