"""Whether the job fits, over every step and phase, on the device and on the host."""

from dataclasses import dataclass

from zsim.result.memory import During, HighPoint, Memory


@dataclass(frozen=True)
class Fit:
    """One memory space at its highest."""

    space: str
    point: HighPoint
    capacity: int
    reserve: int = 0
    margin: int = 0

    @property
    def holder(self) -> str:
        return f"{'rank' if self.space == 'device' else 'node'} {self.point.holder}"

    @property
    def room(self) -> int:
        """Bytes left after the reserve; negative when it does not fit."""
        return self.capacity - self.reserve - self.point.bytes


@dataclass(frozen=True)
class Verdict:
    device: Fit
    host: Fit
    knows_activations: bool

    @property
    def word(self) -> str:
        if self.worst.room < 0:
            return "out-of-memory"
        if self.device.room < self.device.margin:
            return "tight"
        return "fits" if self.knows_activations else "unknown"

    @property
    def worst(self) -> Fit:
        """The host only where it overflows, and does so before the device."""
        overflowing = [fit for fit in (self.device, self.host) if fit.room < 0]
        return min(overflowing, key=lambda fit: fit.point.time, default=self.device)


def judge(memory: Memory, knows_activations: bool, during: During = lambda _: True) -> Verdict:
    device, point = memory.cluster.device, memory.highest_rank(during)
    return Verdict(
        Fit(
            "device",
            point,
            device.memory,
            device.reserve,
            round(point.bytes * device.fragmentation),
        ),
        Fit("host", memory.highest_node(during), memory.cluster.host_memory),
        knows_activations,
    )
