"""One copy of the model in the engine: its weights, its KV cache, and the time of a token."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zsim.hardware.cluster import Cluster
from zsim.hardware.presets import RL
from zsim.model.model import Architecture, Model
from zsim.model.operators.attention import CoreAttention
from zsim.model.operators.recurrences import Recurrence
from zsim.model.precision import FP32

WIDTH = 2
"""An engine computes, and keeps its cache, in 16 bits."""
_LATENT = "kv_a_proj_with_mqa.weight"

Amounts = float | NDArray[Any]


class _Weights(NamedTuple):
    """These count the elements of the matrices that tokens are multiplied with."""

    dense: int
    experts: int


@dataclass(frozen=True, eq=False)
class Replica:
    """A replica is split over `tensor` devices. Its sizes are those on one of them."""

    model: Model
    architecture: Architecture
    cluster: Cluster
    tensor: int
    width: float = WIDTH
    """These are the bytes of the mean weight."""

    @cached_property
    def weight_bytes(self) -> int:
        """Return the bytes of the weights."""
        return round(sum(t.elements for t in self.model.tensors) * self.width / self.tensor)

    def cache_bytes(self, length: Amounts) -> Amounts:
        """Return the bytes of one sequence's states, keys and values. A window keeps its last."""
        total: Amounts = self._state_bytes
        for window, size in self._token_bytes.items():
            total = total + size * (np.minimum(length, window) if window else length)
        return total

    def prefill_seconds(self, tokens: float, length: float) -> float:
        """Return the time to read so many tokens of prompts that have this length."""
        device, sizes = self.cluster.device, self.architecture
        scores = 2 * sizes.layers * sizes.heads * sizes.head_dim * length * tokens / self.tensor
        attention = scores / (device.peak_flops * device.attention_efficiency)
        return float(self._gemm_seconds(tokens) + self._transfer_seconds(tokens) + attention)

    def token_seconds(
        self, batch: Amounts, length: Amounts, constants: Mapping[str, float] = RL["decoding"]
    ) -> Amounts:
        """Return the time of one decoding step, for so many sequences of this mean length.

        The weights are read once, unless multiplying takes longer, and so is each cache. A
        recurrent state is also written.
        """
        sizes, weights = self.architecture, self._weights
        bandwidth = self.cluster.device.memory_bandwidth * constants["bandwidth_share"]
        chosen = 1 - (1 - sizes.active_experts / sizes.experts) ** batch
        read = (weights.dense + weights.experts * chosen) * self.width / self.tensor
        seconds: Amounts = (
            np.maximum(read / bandwidth, self._gemm_seconds(batch))
            + batch * (self.cache_bytes(length) + self._state_bytes) / bandwidth
            + self._transfer_seconds(batch)
            + sizes.layers * constants["layer_seconds"]
            + batch * constants["sequence_seconds"]
        )
        return seconds

    def _gemm_seconds(self, tokens: Amounts) -> Amounts:
        sizes, device = self.architecture, self.cluster.device
        active = self._weights.dense + self._weights.experts * sizes.active_experts / sizes.experts
        return 2 * tokens * active / (self.tensor * device.peak_flops * device.matmul_efficiency)

    def _transfer_seconds(self, tokens: Amounts) -> Amounts:
        """Each layer all-reduces its hidden states twice."""
        cluster, sizes = self.cluster, self.architecture
        link = cluster.intra_node if self.tensor <= cluster.ranks_per_domain else cluster.inter_node
        moved = 2 * sizes.layers * sizes.hidden * WIDTH * 2 * (self.tensor - 1) / self.tensor
        return tokens * moved / (link.bandwidth * link.efficiency)

    @cached_property
    def _weights(self) -> _Weights:
        model = self.model
        multiplied = {
            tensor
            for module in model.modules
            if module.kind != "embedding" and model.part_of(module.name) == "language"
            for tensor in module.tensors
        }
        experts = sum(t.elements for t in multiplied if t.is_expert)
        return _Weights(sum(t.elements for t in multiplied) - experts, experts)

    @cached_property
    def _state_bytes(self) -> float:
        """Return a sequence's bytes of recurrent states, and of convolutions' last inputs."""
        total = 0
        for graph, segments in self.model.graphs_with_segments():
            each = [op.state_elements for op in graph.operators if isinstance(op, Recurrence)]
            for t in (t for segment in segments if each for t in segment.tensors):
                if t.name.endswith(".A_log"):  # It has an element for each head.
                    total += t.elements * each[0] * FP32
                elif t.name.endswith(".conv1d.weight"):
                    total += t.shape[0] * (t.shape[-1] - 1) * WIDTH
        return total / self.tensor

    @cached_property
    def _token_bytes(self) -> Counter[int | None]:
        """Return a token's bytes in the cache, by the window of the layers that keep them."""
        sizes, tensors = self.architecture, self.model.tensors
        if latent := sum(t.shape[0] for t in tensors if t.name.endswith(_LATENT)):
            return Counter({None: latent * WIDTH})  # Every device keeps all of it.
        layers = [
            (op.window, op.kv_heads, op.head_dim + op.value_dim)
            for graph in self.model.graphs
            for op in graph.operators
            if isinstance(op, CoreAttention) and op.causal
        ]
        if not layers and not self._state_bytes:
            layers = [(None, sizes.kv_heads, 2 * sizes.head_dim)] * sizes.layers
        found: Counter[int | None] = Counter()
        for window, heads, elements in layers:
            found[window] += max(1, heads // self.tensor) * elements * WIDTH
        return found
