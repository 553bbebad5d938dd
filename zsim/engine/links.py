"""Transfers that overlap on a rank's port share its bandwidth equally."""

from collections.abc import Callable, Sequence

import simpy

from zsim.engine.clock import in_ticks

Port = list["Transfer"]
"""The transfers that now use one direction of a cohort's end of a link."""


class Transfer:
    """Takes its `latency`, then moves bytes for `seconds`, or longer while it shares a port."""

    __slots__ = ("ends", "env", "on_end", "ports", "remaining", "sharers", "since", "timer")

    def __init__(
        self,
        env: simpy.Environment,
        latency: float,
        seconds: float,
        ports: Sequence[Port],
        on_end: Callable[[float], None],
    ) -> None:
        self.env, self.ports, self.on_end, self.remaining = env, ports, on_end, seconds
        self.sharers, self.since, self.ends = 0, 0.0, -1.0
        self.timer = simpy.Timeout(env, latency)
        self.timer.callbacks.append(self._join)

    def _join(self, _: simpy.Event) -> None:
        now, alone = self.env.now, not any(self.ports)
        for port in self.ports:
            port.append(self)
        if alone:
            self._pace(now, 1)
        else:
            _reshare(now, self.ports)

    def _pace(self, now: float, sharers: int) -> None:
        if self.sharers:
            self.remaining = max(0.0, self.remaining - (now - self.since) / self.sharers)
        seconds = in_ticks(self.remaining * sharers)
        self.sharers, self.since, self.ends = sharers, now, now + seconds
        self.timer = simpy.Timeout(self.env, seconds)
        self.timer.callbacks.append(self._leave)

    def _leave(self, timer: simpy.Event) -> None:
        if timer is not self.timer:  # Its share changed, and a newer timer stands.
            return
        for port in self.ports:
            port.remove(self)
        if any(self.ports):
            _reshare(self.ends, self.ports)
        self.on_end(self.ends)


def _reshare(now: float, ports: Sequence[Port]) -> None:
    for moving in {transfer: None for port in ports for transfer in port}:
        sharers = max(map(len, moving.ports))
        if sharers != moving.sharers and moving.ends != now:
            moving._pace(now, sharers)
