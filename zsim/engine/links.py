"""Transfers that overlap on a rank's port share its bandwidth equally.

Where a transfer that a slow node holds back overlaps another on a sound node, the two still share
that node's link equally, which is too slow for both.
"""

from collections.abc import Callable, Sequence

import simpy

from zsim.engine.clock import Clock
from zsim.engine.records import in_ticks

Port = list["Transfer"]
"""A port lists a cohort's collectives, sends or receives that are under way on one link."""


class Transfer:
    """A transfer takes `latency`, then moves bytes for `seconds`, or longer on a shared port."""

    __slots__ = "begins", "ends", "env", "on_end", "ports", "remaining", "sharers", "since", "timer"

    def __init__(
        self,
        env: Clock,
        now: float,
        latency: float,
        seconds: float,
        ports: Sequence[Port],
        on_end: Callable[[float], None],
    ) -> None:
        self.env, self.ports, self.on_end = env, ports, on_end
        # Bytes flow from `begins`. At `since`, they had `remaining` seconds to go at full rate.
        self.begins = self.since = now + latency
        self.remaining, self.sharers, self.ends = seconds, 1, now + (latency + seconds)
        # Most transfers stay alone, and need this one event.
        self.timer = env.own_timer(now, latency + seconds)
        self.timer.callbacks.append(self._end)
        is_shared = any(ports)
        for port in ports:
            port.append(self)
        if is_shared:
            for each in self._neighbours():
                if each.begins >= now:
                    env.own_timer(now, each.begins - now).callbacks.append(each._reshare)

    def state(self, now: float) -> tuple[float, ...]:
        """Return all that decides its future, with times counted from `now`."""
        return self.remaining, self.sharers, self.begins - now, self.since - now, self.ends - now

    def _neighbours(self) -> dict["Transfer", None]:
        return {transfer: None for port in self.ports for transfer in port}

    def _reshare(self, _: simpy.Event) -> None:
        now = self.env.now
        for each in self._neighbours():
            if each.begins <= now < each.ends:
                sharers = max(len([t for t in port if t.begins <= now]) for port in each.ports)
                if sharers != each.sharers:
                    each._reschedule(now, sharers)

    def _reschedule(self, now: float, sharers: int) -> None:
        self.remaining = max(0.0, self.remaining - (now - self.since) / self.sharers)
        seconds = in_ticks(self.remaining * sharers)
        self.sharers, self.since, self.ends = sharers, now, now + seconds
        self.timer = self.env.own_timer(now, seconds)
        self.timer.callbacks.append(self._end)

    def _end(self, timer: simpy.Event) -> None:
        if timer is not self.timer:  # Its share changed, and a newer timer stands.
            return
        for port in self.ports:
            port.remove(self)
        if any(self.ports):
            self._reshare(timer)
        self.on_end(self.ends)
