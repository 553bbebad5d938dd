"""Simulated time moves in ticks of 2**-40 s, about a picosecond.

Sums of whole ticks are exact in a float for two hours. So a pass takes the same time whenever it
starts, and events that should be simultaneous are.
"""

from typing import TypeVar

from zsim.hardware.cluster import Durations

Seconds = TypeVar("Seconds", float, Durations)
_LAST_BIT_IS_A_TICK = 2.0**12


def in_ticks(seconds: Seconds) -> Seconds:
    """Round to ticks of 2**-40 s, about a picosecond.

    Sums of whole ticks are exact in a float for two hours. So a pass takes the same time whenever
    it starts, and events that should be simultaneous are.
    """
    return seconds + _LAST_BIT_IS_A_TICK - _LAST_BIT_IS_A_TICK
