"""Operators that read a weight matrix: lookups and linear layers, with their LoRA adapters."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from zsim.hardware.kernels import Elementwise, Gemm
from zsim.model.operators.low_precision import fp8_matmul, quantized_linear
from zsim.model.operators.operator import MatmulOperator, Operator, Sharded, TpPlacement
from zsim.model.precision import PACKED_WIDTHS
from zsim.model.tape import Gradient, Tape, Value
from zsim.model.workload import Split


@dataclass(frozen=True, kw_only=True)
class TokenIds(Operator):
    """Produce the micro-batch's token ids."""

    def run(self, tape: Tape, *_: Value) -> Value:
        rows = tape.workload.micro_batch * tape.workload.local_length
        return tape.source("token ids", (rows, 1), "int64")

    def shard(self, found: list[TpPlacement], split: Split) -> Sharded:
        return self, found, "replicate"


@dataclass(frozen=True, kw_only=True)
class Embedding(Operator):
    """Look up a row of the module's `weight` for each id."""

    is_vocabulary: bool = False
    adapted: bool = False

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (ids,) = inputs
        table = self.parameter(tape, "weight")
        output = _look_up(tape, ids, table, table.width)
        if not self.adapted:
            return output
        tape.module, down = self.path("lora_A"), self.parameter(tape, "lora_A.weight")
        low_rank = _look_up(tape, ids, down, down.shape[0])
        return _add_adapter(self, tape, output, low_rank, None)

    def shard(self, found: list[TpPlacement], split: Split) -> Sharded:
        return self, found, "partial" if self.is_vocabulary else "replicate"

    def spans_vocabulary(self) -> bool:
        return self.is_vocabulary

    def shard_dims(self) -> dict[str, int]:
        return {"weight": 0, "lora_A.weight": 1} if self.is_vocabulary else {}


@dataclass(frozen=True, kw_only=True)
class Linear(MatmulOperator):
    """Multiply the input by the module's `weight`, and add its `bias` if it has one."""

    parallel: Literal["column", "row"] | None = None
    """Column-parallel shards the output features, and row-parallel the input features."""
    transposed: bool = False
    """If true, the weight is stored as inputs x outputs, as in GPT-2."""
    weight: str = "weight"
    """This is the matrix's name in the module."""
    fuses_into: str | None = None
    """Where sibling projections are fused, they become the module of this name."""
    is_head: bool = False
    is_classifier: bool = False
    """If true, this head gives a few scores, and not the vocabulary's logits."""
    adapted: bool = False
    adapter_dropout: bool = False
    in_fp32: bool = False
    """If true, the model's code casts both operands to fp32 first, as some routers do."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (source,) = inputs
        weight, bias = self.parameter(tape, self.weight), self.optional_parameter(tape, "bias")
        if self.in_fp32 and not tape.workload.fused:
            source, weight = tape.cast(source, "fp32"), tape.cast(weight, "fp32")
        columns = weight.shape[1] if self.transposed else weight.shape[0]
        if weight.dtype in PACKED_WIDTHS:
            output = quantized_linear(tape, source, weight, columns, bias, self.kept)
        else:
            is_cast = self.fp8 and source.dtype == "fp8"
            left = source if is_cast else tape.cast(source, self.dtype or weight.dtype)
            weight = tape.autocast(weight, self.dtype)
            kernel = Gemm(left.rows, columns, weight.elements // max(columns, 1), weight.dtype)
            matmul = partial(fp8_matmul, tape) if self.fp8 else tape.matmul
            output = matmul("linear", left, weight, kernel, bias, kept=self.kept)
        if not self.adapted:
            return output
        tape.module, down = self.path("lora_A"), self.parameter(tape, "lora_A.weight")
        # PEFT casts the input to the adapter's dtype, whatever autocast then does.
        held = source, tape.cast(source, down.dtype)
        source = tape.dropout(held[1]) if self.adapter_dropout else held[1]
        source = tape.cast(source, self.dtype or down.dtype)
        if source not in held and not tape.workload.compile:  # Its variables outlive both copies.
            source = tape.view(source, source.shape, held)
        low_rank = _project(tape, source, down, self.dtype)
        return _add_adapter(self, tape, output, low_rank, self.dtype)

    def shard(self, found: list[TpPlacement], split: Split) -> Sharded:
        if self.parallel == "column":
            return self, ["partial_grad"], "shard_features"
        return (self, found, "partial") if self.parallel else super().shard(found, split)

    def spans_vocabulary(self) -> bool:
        return self.is_head and not self.is_classifier

    def is_kept(self, nth: int) -> bool:
        return nth % 2 == 1  # Every other GEMM is saved, and the rest run again.

    def shard_dims(self) -> dict[str, int]:
        if self.parallel == "column":
            return {"weight": 1 if self.transposed else 0, "bias": 0, "lora_B.weight": 0}
        if self.parallel == "row":
            return {"weight": 0 if self.transposed else 1, "lora_A.weight": 1}
        return {}


def _look_up(tape: Tape, ids: Value, table: Value, width: int) -> Value:
    output = Value((ids.elements, width), table.dtype)
    gradient = Gradient((table,), (ids,), (Elementwise(table.bytes), Elementwise(3 * output.bytes)))
    work = (Elementwise(2 * output.bytes),)
    return tape.record("lookup", (ids, table), (output,), work, (gradient,), kind="embedding")


def _project(tape: Tape, source: Value, factor: Value, dtype: str | None) -> Value:
    source, factor = tape.cast(source, dtype or factor.dtype), tape.autocast(factor, dtype)
    kernel = Gemm(source.rows, factor.rows, factor.width, factor.dtype)
    return tape.matmul("linear", source, factor, kernel)


def _add_adapter(op: Operator, tape: Tape, output: Value, low: Value, dtype: str | None) -> Value:
    tape.module, up = op.path("lora_B"), op.parameter(tape, "lora_B.weight")
    update = tape.pointwise("scale", _project(tape, low, up, dtype))
    return tape.cast(tape.add(output, update), output.dtype)
