"""A vision tower's own operators. Their rows are the patches of the micro-batch's images."""

import math
from dataclasses import dataclass

from zsim.hardware.kernels import Elementwise, Gemm
from zsim.model.images import Patching
from zsim.model.operators.attention import CoreAttention, SharedTables
from zsim.model.operators.operator import MatmulOperator, Operator, Sharded, TpPlacement
from zsim.model.tape import Gradient, Tape, Value, bytes_of, elementwise
from zsim.model.workload import Split


@dataclass(frozen=True, kw_only=True)
class PatchEmbedding(MatmulOperator):
    """Produce the images' patches, and project each with the module's convolution."""

    patching: Patching

    def run(self, tape: Tape, *_: Value) -> Value:
        workload, weight = tape.workload, self.parameter(tape, "weight")
        rows = workload.micro_batch * self.patching.pictures(workload.inputs)
        rows *= math.prod(self.patching.grid(workload.inputs))
        columns, inner = weight.shape[0], math.prod(weight.shape[1:])
        bias, weight = self.optional_parameter(tape, "bias"), tape.autocast(weight, self.dtype)
        pixels = tape.source("pixels", (rows, inner), weight.dtype)
        kernel = Gemm(rows, columns, inner, weight.dtype)
        return tape.matmul("convolution", pixels, weight, kernel, bias)

    def shard(self, found: list[TpPlacement], split: Split) -> Sharded:
        return self, found, "replicate"


@dataclass(frozen=True, kw_only=True)
class TowerInput(Operator):
    """Mark a tower's embedded patches, which transformers gives a gradient under recomputation.

    So backward runs through a frozen tower too, and its blocks' inputs are kept.
    """

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (patches,), workload = inputs, tape.workload
        if workload.recompute == "full" and tape.split.style.differentiates_inputs:
            patches.needs_gradient = True
        return patches


@dataclass(frozen=True, kw_only=True)
class PatchPositions(Operator):
    """Add learned positions, each interpolated between so many `rows` of the module's table."""

    rows: int = 1

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (patches,), table = inputs, self.parameter(tape, "weight")
        positions = Value(patches.shape, table.dtype)
        looked_up = self.rows * positions.bytes
        gradient = Gradient((table,), (), elementwise(table.bytes, 3 * looked_up), looked_up)
        work = elementwise(2 * looked_up)
        tape.record("lookup", (table,), (positions,), work, (gradient,), kind="embedding")
        return tape.add(patches, positions)


@dataclass(frozen=True, kw_only=True)
class ImageAttention(CoreAttention):
    """Attend both ways within each image, or within its square windows of `span` patches."""

    patching: Patching
    span: int | None = None

    def sequences(self, tape: Tape) -> tuple[int, int]:
        workload = tape.workload
        windows, pairs = 1, 1
        for side in self.patching.grid(workload.inputs):
            span = self.span or side
            windows *= -(-side // span)
            pairs *= side // span * span**2 + (side % span) ** 2
        images = workload.micro_batch * self.patching.pictures(workload.inputs)
        return images * windows, round(math.sqrt(pairs / windows))

    def shard(self, found: list[TpPlacement], split: Split) -> Sharded:
        return self, found, "replicate"


@dataclass(frozen=True, kw_only=True)
class PatchTables(SharedTables):
    """Hold each patch's rotary cosines and sines, which all of a tower's blocks share."""

    def tables(self, tape: Tape, states: Value) -> list[Value]:
        return [Value((2 * states.rows, self.rotary_width), "fp32")]


@dataclass(frozen=True, kw_only=True)
class MergePatches(Operator):
    """Make one row of so many `patches`: side by side, or with `pools` their mean."""

    patches: int
    pools: bool = False

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (source,) = inputs
        rows = source.rows // self.patches
        if not self.pools:
            return tape.view(source, (rows, source.width * self.patches))
        by_channel = tape.pointwise("copy", source)
        return tape.pointwise("mean", by_channel, "input", (rows, source.width))


@dataclass(frozen=True, kw_only=True)
class PlaceImages(Operator):
    """Write the images' features, which are all inputs but the first, among the words."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        words, *features = inputs
        if not any(each.elements for each in features):
            return words
        output, work = Value(words.shape, words.dtype), (Elementwise(2 * bytes_of(inputs)),)
        return tape.record("place images", inputs, (output,), work, (Gradient(inputs, (), work),))
