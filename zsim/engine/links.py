"""Transfers that overlap on a link share its bandwidth equally."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import simpy


@dataclass(eq=False, slots=True)
class Transfer:
    ports: Sequence[list["Transfer"]]
    """For each cohort that takes part, the transfers now on its end of the link."""
    remaining: float
    """Seconds left, had it the link to itself."""
    done: simpy.Event
    sharers: int = 0
    since: float = 0.0
    timer: simpy.Event | None = field(default=None, repr=False)


def transfer(
    env: simpy.Environment, seconds: float, ports: Sequence[list[Transfer]]
) -> simpy.Event:
    """Start a transfer that alone would take `seconds`; the event fires when it ends."""
    new = Transfer(ports, seconds, env.event())
    for port in ports:
        port.append(new)
    _reshare(env, ports)
    return new.done


def _reshare(env: simpy.Environment, ports: Sequence[list[Transfer]]) -> None:
    for moving in {t: None for port in ports for t in port}:
        sharers = max(map(len, moving.ports))
        if sharers == moving.sharers:
            continue
        if moving.sharers:
            moving.remaining = max(
                0.0, moving.remaining - (env.now - moving.since) / moving.sharers
            )
        moving.sharers, moving.since = sharers, env.now
        moving.timer = env.timeout(moving.remaining * sharers, moving)
        moving.timer.callbacks.append(_on_time)


def _on_time(timer: simpy.Event) -> None:
    ending: Transfer = timer.value  # type: ignore[assignment]
    if ending.timer is timer:  # Otherwise its share changed and a newer timer stands.
        for port in ending.ports:
            port.remove(ending)
        _reshare(timer.env, ending.ports)
        ending.done.succeed()
