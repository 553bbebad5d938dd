"""The inference engine of a job: its budget on each device, as vLLM divides it, and its pace."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from zsim.generation.decoding import Decoding, busiest_share, decode
from zsim.generation.replica import WIDTH, Replica
from zsim.hardware.cluster import Cluster
from zsim.hardware.collectives import Cost, collective_cost
from zsim.hardware.presets import RL
from zsim.io.errors import ScenarioError
from zsim.io.units import GIB, format_bytes
from zsim.mesh import Counts
from zsim.model.model import Model
from zsim.model.precision import Precision
from zsim.model.tensors import elements_of
from zsim.scenario.rl import RlSection

WORKSPACE = GIB
"""This much of the budget is assumed to go to a forward's peak and to CUDA graphs."""


@dataclass(frozen=True, eq=False)
class Engine:
    """An engine is some equal replicas, with one RL step's responses to generate."""

    section: RlSection
    replica: Replica
    prompt: float
    """These are the tokens of the mean prompt."""
    responses: Counts

    @property
    def cluster(self) -> Cluster:
        """Return the trainer's devices and the engine's together."""
        return self.replica.cluster

    @property
    def ranks(self) -> range:
        """Return the ranks that it runs on: its own, which are the last ones, or else all."""
        return range(self.cluster.ranks)[-(self.section.engine.ranks or 0) :]

    @property
    def pace(self) -> float:
        """Return how many times as long its slowest rank computes."""
        return max(self.cluster.stragglers.get(rank, 1.0) for rank in self.ranks)

    @property
    def replicas(self) -> int:
        """Return how many copies of the model generate side by side."""
        return len(self.ranks) // self.replica.tensor

    @property
    def budget(self) -> int:
        """Return the bytes that it takes on each of its devices, however small the batch."""
        return math.ceil(self.section.engine.memory_fraction * self.cluster.device.memory)

    @property
    def own_rank_bytes(self) -> int:
        """Return what a rank of its own holds in the sync: the budget, and the sync's buffers."""
        return self.budget + self.section.sync.bucket

    def receiving(self, size: int) -> Cost:
        """Return the cost of a broadcast from rank 0 to its own ranks.

        Where rank 0 is the only member in its node, all bytes leave through that rank's NIC.
        """
        cluster, world = self.cluster, self.cluster.world
        ways = [("broadcast", world.only(0, *self.ranks))]
        if self.ranks[0] >= cluster.ranks_per_domain:
            ways.append(("send", world.only(0, self.ranks[0])))
        costs = (
            collective_cost(cluster, op, size, group, slowness=cluster.slowness_of(group, 0))
            for op, group in ways
        )
        return max(costs, key=lambda cost: cost.seconds)

    @property
    def cache_bytes(self) -> int:
        """Return what the weights and the workspace leave of the budget for the KV cache."""
        return self.budget - self.replica.weight_bytes - WORKSPACE

    @property
    def least_budget(self) -> int:
        """Return the budget with which it starts: its cache must hold the longest sequence."""
        length = self.section.engine.max_length or self.section.length_limit
        return self.replica.weight_bytes + WORKSPACE + math.ceil(self.replica.cache_bytes(length))

    @cached_property
    def queue(self) -> Counts:
        """Return the responses of the replica that ends last."""
        return busiest_share(self.responses, self.replicas)

    @cached_property
    def cached_sequences(self) -> int:
        """Return how many running sequences the cache holds. Long ones run for more steps."""
        made = np.square(self.responses, dtype=float).sum() / self.responses.sum() / 2
        return max(1, int(self.cache_bytes / self.replica.cache_bytes(self.prompt + made)))

    @cached_property
    def decoding(self) -> Decoding:
        """Return the course of the replica that ends last, at the pace that RL tools reach."""
        slots = min(self.cached_sequences, self.section.engine.max_sequences)
        alone = decode(self.replica, self.queue, self.prompt, slots, self.section.generations)
        return alone._replace(edges=alone.edges * RL["tools"]["generation_factor"] * self.pace)


def start_engine(
    section: RlSection,
    model: Model,
    precision: Precision,
    cluster: Cluster,
    prompts: Counts,
    responses: Counts,
) -> Engine:
    """Return the engine, or raise a `ScenarioError` that says why it would not start."""
    tensor, ranks = section.engine.tensor, section.engine.ranks or cluster.ranks
    if not (sizes := model.architecture):
        message = "the engine needs the model's architecture: give a preset, a config or sizes"
        raise ScenarioError(message, "rl")
    for count, what in ((ranks, "the engine's {} ranks"), (sizes.heads, "the model's {} heads")):
        if count % tensor:
            message = f"must divide {what.format(count)}, and {tensor} does not"
            raise ScenarioError(message, "rl.engine.tensor")
    stored = sum(t.elements * min(WIDTH, precision.width_of(t)) for t in model.tensors)
    replica = Replica(model, sizes, cluster, tensor, stored / elements_of(model.tensors))
    engine = Engine(section, replica, float(prompts.mean()), responses)
    if engine.budget < engine.least_budget:
        least = math.ceil(100 * engine.least_budget / cluster.device.memory) / 100
        length = section.engine.max_length or section.length_limit
        shorter = "lower rl.engine.max_length, or " * (length > section.length_limit)
        raise ScenarioError(
            f"the engine cannot start: its budget is {format_bytes(engine.budget)}, and it needs "
            f"{format_bytes(engine.least_budget)} for its weights, its workspace and one "
            f"sequence of {length:,} tokens; {f'give at least {least:g}, or ' * (least < 1)}"
            f"{shorter}raise rl.engine.tensor",
            "rl.engine.memory_fraction",
        )
    device = cluster.device
    beside = max(device.reserve, section.sync.bucket)
    if section.engine.ranks and engine.budget + beside > device.memory:
        most = math.floor(100 * (1 - beside / device.memory)) / 100
        what = "the sync's buffers" if beside > device.reserve else "the device's reserve"
        raise ScenarioError(
            f"the engine's own ranks run out of memory: a budget of {format_bytes(engine.budget)} "
            f"leaves less than {what}, {format_bytes(beside)}; give at most {max(most, 0):g}",
            "rl.engine.memory_fraction",
        )
    return engine
