"""SimPy's clock, with one event for all that happens in a row at one instant."""

import simpy

_MOST_TIMERS = 512
"""Forgetting a timer only means that it is no longer shared."""


class Clock(simpy.Environment):
    """A clock on which cohorts that keep pace share their timers.

    SimPy runs an instant's events in the order in which they were made. So a callback that joins
    the latest of them runs just when an event of its own would. All timers must be made here.
    """

    def __init__(self) -> None:
        super().__init__()
        self._latest: dict[float, simpy.Timeout] = {}

    def shared_timer(self, now: float, seconds: float) -> simpy.Timeout:
        """Return an event that fires `seconds` from `now`, with that time as its value."""
        latest = self._latest
        timer = latest.get(time := now + seconds)
        if timer is None or timer.callbacks is None:
            if len(latest) > _MOST_TIMERS:
                latest.clear()
            timer = latest[time] = simpy.Timeout(self, seconds, time)
        return timer

    def own_timer(self, now: float, seconds: float, value: object = None) -> simpy.Timeout:
        """Return a new event that fires `seconds` from `now`, and that nothing else will join."""
        self._latest.pop(now + seconds, None)
        return simpy.Timeout(self, seconds, value)
