"""What surrounds a hybrid layer's recurrence: its convolution, its norm, and its all-to-alls."""

from dataclasses import dataclass, replace

from zsim.hardware.kernels import Elementwise
from zsim.model.operators.operator import Operator, Sharded, TpPlacement
from zsim.model.operators.pointwise import normalized
from zsim.model.tape import ELEMENT_BYTES, Gradient, LayerCollective, Tape, Value, elementwise
from zsim.model.workload import Split

Heads = tuple[int, int]
"""This is a run of features: so many heads or groups, and the width of each."""
_CONTEXT = ("context",)


@dataclass(frozen=True, kw_only=True)
class CausalConvolution(Operator):
    """Convolve each channel with its last few tokens, and apply SiLU."""

    is_rebuilt: bool = False
    """If true, it is a part of the fused recurrence, whose backward runs it again."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (source,), bias = inputs, self.optional_parameter(tape, "bias")
        operands = (source, self.parameter(tape, "weight"), *([bias] if bias else []))
        output = Value(source.shape, source.dtype)
        is_fused, work = tape.workload.fuses_recurrence, elementwise(2 * source.bytes)
        backward = elementwise(3 * source.bytes) if is_fused else work * 2
        gradient = Gradient(operands, (source,), backward)
        tape.record("convolution", operands, (output,), work, (gradient,))
        if not is_fused:
            return tape.pointwise("silu", output, "input")
        output.remade_by = tape.nodes[-1] if self.is_rebuilt else None
        return output

    def shard_dims(self) -> dict[str, int]:
        return {"weight": 0, "bias": 0}


@dataclass(frozen=True, kw_only=True)
class GatedNorm(Operator):
    """Normalize each run of so many `features`, and scale by the SiLU of a second input."""

    features: int
    is_mambas: bool = False
    """If true, the gate comes first, and each feature has a weight. Else heads share weights."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (source, gate), weight = inputs, self.parameter(tape, "weight")
        workload, runs = tape.workload, (max(1, source.elements // self.features), 1)
        in_recurrence = self.is_mambas and workload.fuses_recurrence
        from_hub = workload.kernels == "hub" and workload.fuses_recurrence
        if in_recurrence or from_hub or workload.compile or tape.split.style.modular_mixers:
            output = self._one_kernel(tape, source, gate, weight, Value(runs, "fp32"))
            if in_recurrence and not tape.split.style.modular_mixers:
                output.remade_by = replace(tape.nodes[-1], outputs=(output,))
            return output
        wide = tape.cast(source, "fp32")
        if self.is_mambas:
            wide = tape.multiply(wide, _silu(tape, gate))
        output = tape.multiply(tape.cast(normalized(tape, wide, runs), source.dtype), weight)
        if not self.is_mambas:
            output = tape.multiply(output, _silu(tape, gate))
        return tape.cast(output, gate.dtype)

    def _one_kernel(self, tape: Tape, source: Value, gate: Value, *rest: Value) -> Value:
        (weight, scales), output = rest, Value(source.shape, gate.dtype)
        kept = [scales]
        if self.is_mambas and tape.split.style.modular_mixers:  # The scan has applied the gate.
            kept.append(Value(source.shape, gate.dtype))
        operands = source, gate, weight
        gradient = Gradient(operands, (source, gate, *kept), (Elementwise(5 * output.bytes),))
        work = (Elementwise(3 * output.bytes),)
        return tape.record("gated norm", operands, (output, *kept), work, (gradient,), kind="norm")

    def shard_dims(self) -> dict[str, int]:
        return {"weight": 0} if self.is_mambas else {}


@dataclass(frozen=True, kw_only=True)
class TokensToHeads(Operator):
    """Give each context rank the whole sequence for a share of the heads, as Megatron does."""

    heads: tuple[tuple[Heads, ...], ...]
    """These make up each input. With fewer groups than ranks, several ranks get each."""
    at_once: bool
    """If true, one all-to-all carries them all. Otherwise each has its own."""

    def run(self, tape: Tape, *inputs: Value) -> tuple[Value, ...]:
        if (ranks := tape.dims.context) == 1:
            return inputs
        rows, dtype = inputs[0].rows * ranks, inputs[0].dtype
        widths = [[max(1, count // ranks) * width for count, width in own] for own in self.heads]
        sizes = [rows * width * ELEMENT_BYTES[dtype] for own in widths for width in own]
        sizes = [sum(sizes)] if self.at_once else sizes
        work = tuple(LayerCollective("all_to_all", size, _CONTEXT, "heads") for size in sizes)
        outputs = tuple(Value((rows, sum(own)), dtype) for own in widths)
        tape.record(
            "all_to_all", inputs, outputs, work, (Gradient(inputs, (), work),), kind="exchange"
        )
        for output in outputs:
            output.needs_gradient = outputs[0].needs_gradient
        return outputs

    def shard(self, found: list[TpPlacement], split: Split) -> Sharded:
        ranks = split.dims.tensor
        heads = tuple(tuple((count // ranks, width) for count, width in own) for own in self.heads)
        return replace(self, heads=heads), found, "shard_features"


@dataclass(frozen=True, kw_only=True)
class HeadsToTokens(Operator):
    """Give each context rank its own tokens again, with all the heads."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (source,), ranks = inputs, tape.dims.context
        if ranks == 1:
            return source
        both_ways = LayerCollective("all_to_all", source.bytes, _CONTEXT, "heads")
        shape = source.rows // ranks, source.width * ranks
        return tape.communicate(source, shape, both_ways, both_ways)


def _silu(tape: Tape, gate: Value) -> Value:
    return tape.pointwise("silu", tape.cast(gate, "fp32"), "input")
