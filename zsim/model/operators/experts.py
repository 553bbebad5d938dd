"""A mixture of experts: routing, dispatching tokens, and grouped GEMMs.

DeepEP sends one copy of a token to each rank, or each node, that has any of its experts. That
choice is taken as random, so a router that limits a token's nodes sends less. PyTorch's grouped
product has no autocast rule, so eager experts run in their stored dtype.
"""

import math
from dataclasses import dataclass
from functools import partial

from zsim.hardware.kernels import Elementwise, Gemm
from zsim.model.operators.low_precision import fp8_matmul
from zsim.model.operators.operator import MatmulOperator, Operator
from zsim.model.operators.pointwise import activate
from zsim.model.tape import (
    ELEMENT_BYTES,
    Axes,
    Gradient,
    LayerCollective,
    Tape,
    Value,
    backward_gemms,
    elementwise,
)

_INSIDE, _ACROSS, _BOTH = ("expert_tensor",), ("expert",), ("expert_tensor", "expert")
_WEIGHTS = "routing weights"


@dataclass(frozen=True, kw_only=True)
class TopK(Operator):
    """Turn the router's logits into the weights of each token's `chosen` experts."""

    chosen: int
    scores_all: bool = True
    """If true, softmax or sigmoid runs over all experts, and not only over the chosen."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (logits,), split = inputs, tape.split
        scores = logits
        if self.scores_all:
            scores = tape.pointwise("softmax", tape.cast(logits, "fp32"), "output")
        shape = (logits.rows, self.chosen)
        weights, indices = Value(shape, logits.dtype), Value(shape, "int64")
        work = elementwise(2 * scores.bytes, 2 * weights.bytes, 2 * weights.bytes)
        gradient = Gradient((scores,), (weights, indices), work)
        load = LayerCollective("all_reduce", 8 * logits.width, ("tensor", "context"), "expert load")
        totals = [load] if split.aux_loss and tape.dims.tensor * tape.dims.context > 1 else []
        return tape.record("top-k", (scores,), (weights, indices), [*work, *totals], (gradient,))


@dataclass(frozen=True, kw_only=True)
class Experts(MatmulOperator):
    """Run the tokens through their weighted experts, whose matrices are stacked by expert."""

    experts: int
    function: str
    gated: bool = True
    transposed: bool = False
    """If true, each matrix is stored as inputs x outputs, as in gpt-oss."""
    adapted: tuple[str, ...] = ()
    """These matrices have a LoRA adapter for each expert."""

    @property
    def inward(self) -> str:
        """Return the name of the first of an expert's two matrices."""
        return "gate_up_proj" if self.gated else "up_proj"

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (tokens, weights), split = inputs, tape.split
        rows = weights.elements
        if split.capacity_factor:
            rows = self.experts * math.ceil(split.capacity_factor * rows / self.experts)
        if split.dispatcher == "allgather":
            return self._gather_all_tokens(tape, tokens, weights, rows)
        if split.dispatcher == "flex":
            return self._send_each_token_once(tape, tokens, weights, rows)
        return self._send_tokens(tape, tokens, weights, rows)

    def shard_dims(self) -> dict[str, int]:
        inputs, outputs = (1, 2) if self.transposed else (2, 1)
        adapters = {f"{self.inward}.lora_B.weight": 0, "down_proj.lora_A.weight": 1}
        return {self.inward: outputs, f"{self.inward}_bias": 1, "down_proj": inputs} | adapters

    def _send_tokens(self, tape: Tape, tokens: Value, weights: Value, rows: int) -> Value:
        """Each row goes to its expert's ranks alone."""
        split, width = tape.split, tokens.width
        inside, across = tape.dims.expert_tensor, tape.dims.expert
        if inside * across > 1 and not split.capacity_factor:
            size = ELEMENT_BYTES["int64"] * self.experts * inside * across
            _send_metadata(tape, LayerCollective("all_gather", size, _BOTH, "token counts"))
        routed = _permuted(tape, tokens, rows)
        if inside * across == 1:
            return _combined(tape, self._compute(tape, routed), weights, tokens)
        weight_bytes = split.router_bytes or ELEMENT_BYTES[tokens.dtype]
        received = _busiest(tape, rows)
        if across > 1:
            size = max(rows, received) * width * ELEMENT_BYTES[routed.dtype]
            routed = tape.collective("all_to_all", routed, received, size, _ACROSS, "tokens")
            size = rows * weight_bytes
            weights = tape.collective("all_to_all", weights, weights.rows, size, _ACROSS, _WEIGHTS)
        if inside > 1:
            routed = _gather(tape, routed, inside, _INSIDE, routed.bytes, "tokens")
            weights = _gather(tape, weights, inside, _INSIDE, received * weight_bytes, _WEIGHTS)
        output = self._compute(tape, routed)
        if inside > 1:
            own, size = output.rows // inside, output.elements * weight_bytes
            output = tape.collective("reduce_scatter", output, own, size, _INSIDE, "tokens")
        if across > 1:
            size = max(rows, output.rows) * output.width * ELEMENT_BYTES[output.dtype]
            output = tape.collective("all_to_all", output, rows, size, _ACROSS, "tokens")
        return _combined(tape, output, weights, tokens)

    def _send_each_token_once(self, tape: Tape, tokens: Value, weights: Value, rows: int) -> Value:
        """DeepEP: a token crosses once to each node, and each rank, that has any of its experts."""
        dims, nodes = tape.dims, tape.split.expert_nodes
        to_ranks = self._copies(weights.width, dims.expert * dims.expert_tensor, dims.expert)
        # Between nodes the network sets the time, and NVLink forwards meanwhile.
        copies = self._copies(weights.width, nodes, dims.expert) if nodes > 1 else to_ranks
        size = _busiest(tape, round(tokens.bytes * copies))
        arriving = _busiest(tape, round(tokens.rows * to_ranks))
        received = tape.collective("all_to_all", tokens, arriving, size, _BOTH, "tokens")
        routed = _permuted(tape, received, _busiest(tape, rows) * dims.expert_tensor)
        output = _combined(tape, self._compute(tape, routed), weights, received)
        return tape.collective("all_to_all", output, tokens.rows, size, _BOTH, "tokens")

    def _copies(self, chosen: int, places: int, expert_ranks: int) -> float:
        """Return how many of the `places` that share the experts a random token is sent to."""
        elsewhere = self.experts - self.experts // min(places, expert_ranks)
        return places * (1 - math.comb(elsewhere, chosen) / math.comb(self.experts, chosen))

    def _gather_all_tokens(self, tape: Tape, tokens: Value, weights: Value, rows: int) -> Value:
        """Every rank sees every token, and picks those of its own experts."""
        split, ranks = tape.split, tape.dims.expert_tensor * tape.dims.expert
        if ranks == 1:
            return self._send_tokens(tape, tokens, weights, rows)
        weight_bytes = split.router_bytes or ELEMENT_BYTES[tokens.dtype]
        choices = tokens.rows * self.experts
        _send_metadata(tape, LayerCollective("all_gather", ranks * choices, _BOTH, "routing map"))
        weights = _gather(tape, weights, ranks, _BOTH, choices * weight_bytes, _WEIGHTS)
        everyone = _gather(tape, tokens, ranks, _BOTH, tokens.bytes, "tokens")
        routed = _permuted(tape, everyone, _busiest(tape, rows) * tape.dims.expert_tensor)
        output = _combined(tape, self._compute(tape, routed), weights, everyone)
        size = output.elements * weight_bytes
        return tape.collective("reduce_scatter", output, tokens.rows, size, _BOTH, "tokens")

    def _compute(self, tape: Tape, routed: Value) -> Value:
        inner = activate(tape, self.function, self.gated, self._matmul(tape, routed, self.inward))
        return self._matmul(tape, inner, "down_proj")

    def _matmul(self, tape: Tape, source: Value, name: str) -> Value:
        weight, bias = self.parameter(tape, name), self.optional_parameter(tape, f"{name}_bias")
        count, columns, inner = weight.shape
        if self.transposed:
            columns, inner = inner, columns
        merges = name in self.adapted and tape.split.style.merges_expert_adapters
        if merges:
            weight = self._merged(tape, weight, name)
        # Autocast has no rule for PyTorch's grouped GEMM, so eager code runs it as stored.
        weight = tape.autocast(weight, self.dtype if tape.workload.fused else None)
        kernel = Gemm(-(-source.rows // count), columns, inner, weight.dtype, count, True)
        source = tape.cast(source, weight.dtype)
        matmul = partial(fp8_matmul, tape) if self.fp8 else tape.matmul
        output = matmul("experts", source, weight, kernel, bias)
        if name in self.adapted and not merges:
            output = tape.add(output, self._update(tape, source, name, kernel))
        output.shape = (source.rows, columns)
        return output

    def _factors(self, tape: Tape, name: str, dtype: str) -> tuple[Value, Value]:
        down, up = (self.parameter(tape, f"{name}.lora_{side}.weight") for side in "AB")
        return tape.cast(down, dtype), tape.cast(up, dtype)

    def _merged(self, tape: Tape, weight: Value, name: str) -> Value:
        """PEFT adds the adapters to a copy of all the experts, which gets a whole gradient."""
        down, up = self._factors(tape, name, weight.dtype)
        (count, rows, columns), rank = weight.shape, up.width
        kernel = Gemm(rows, columns, rank, weight.dtype, count)
        for_up, for_down = backward_gemms(kernel)
        gradients = Gradient((up,), (down,), (for_up,)), Gradient((down,), (up,), (for_down,))
        work, merged = (Elementwise(2 * weight.bytes), kernel), Value(weight.shape, weight.dtype)
        return tape.record("merge adapters", (weight, down, up), (merged,), work, gradients)

    def _update(self, tape: Tape, source: Value, name: str, kernel: Gemm) -> Value:
        """Run the adapters as two more grouped GEMMs."""
        down, up = self._factors(tape, name, source.dtype)
        low_rank = tape.matmul("adapters", source, down, kernel._replace(columns=up.width))
        return tape.matmul("adapters", low_rank, up, kernel._replace(inner=up.width))


def _busiest(tape: Tape, rows: int) -> int:
    """Return the rows of the busiest expert rank, which the others wait for."""
    uneven = tape.dims.expert > 1 and not tape.split.capacity_factor
    return round(rows * tape.split.expert_imbalance) if uneven else rows


def _permuted(tape: Tape, tokens: Value, rows: int) -> Value:
    """Return a copy of each token for each of its experts, sorted by expert."""
    routed, order = Value((rows, tokens.width), tokens.dtype), Value((rows, 2), "int64")
    sorting = [Elementwise(order.bytes)] * (2 if tape.workload.fused else 5)
    gradient = Gradient((tokens,), (order,), elementwise(tokens.bytes, 3 * routed.bytes))
    work = [*sorting, Elementwise(2 * routed.bytes)]
    return tape.record("sort by expert", (tokens,), (routed, order), work, (gradient,))


def _combined(tape: Tape, routed: Value, weights: Value, like: Value) -> Value:
    """Return each token's weighted sum. Fused kernels apply the weights inside the activation."""
    output, kept = Value(like.shape, like.dtype), []
    work = [Elementwise(routed.bytes + output.bytes)]
    if not tape.workload.fused:
        kept = [routed, Value(routed.shape, routed.dtype)]
        work = [Elementwise(2 * routed.bytes), Elementwise(2 * routed.bytes), *work]
    gradient = Gradient((routed, weights), tuple(kept), tuple(work))
    return tape.record("combine", (routed, weights), (output, *kept[1:]), work, (gradient,))


def _send_metadata(tape: Tape, collective: LayerCollective) -> None:
    tape.record(collective.op, (), (Value((0,), "bool"),), (collective,), kind="exchange")


def _gather(tape: Tape, own: Value, ranks: int, axes: Axes, size: int, name: str) -> Value:
    return tape.collective("all_gather", own, own.rows * ranks, size * ranks, axes, name)
