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
    first_overflow: HighPoint | None = None
    """The peak of the first phase that does not fit."""
    pipeline_rank: int | None = None
    """The rank's, in a job with a pipeline."""

    @property
    def holder(self) -> str:
        if self.pipeline_rank is not None:
            return f"rank {self.point.holder} (pipeline stage {self.pipeline_rank})"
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
        times = [
            (fit.first_overflow.time, fit) for fit in (self.device, self.host) if fit.first_overflow
        ]
        return min(times, key=lambda pair: pair[0])[1] if times else self.device


def judge(memory: Memory, knows_activations: bool, during: During = lambda _: True) -> Verdict:
    cluster, device = memory.cluster, memory.cluster.device
    rank, node = memory.highest_rank(during), memory.highest_node(during)
    first_rank = memory.first_above(
        memory.ledgers("device"), device.memory - device.reserve, during
    )
    first_node = memory.first_above(
        [memory.nodes], cluster.host_memory - cluster.host_reserve, during
    )
    margin = round(rank.bytes * device.fragmentation)
    stages = cluster.mesh.coordinates("pipeline")
    stage = int(stages[rank.holder]) if stages.any() else None
    return Verdict(
        Fit("device", rank, device.memory, device.reserve, margin, first_rank, stage),
        Fit("host", node, cluster.host_memory, cluster.host_reserve, first_overflow=first_node),
        knows_activations,
    )
