"""Operators that read a weight matrix: lookups and linear layers, with their LoRA adapters."""

from dataclasses import dataclass

from zsim.hardware.kernels import Product, Sweep
from zsim.model.operators.fp8 import fp8_product
from zsim.model.operators.operator import Cut, Multiplying, Operator
from zsim.model.operators.quantized import quantized_linear
from zsim.model.quantization import PACKED_WIDTHS
from zsim.model.tape import Gradient, Tape, Value


@dataclass(frozen=True, kw_only=True)
class Tokens(Operator):
    """The micro-batch's token ids."""

    def run(self, tape: Tape, *_: Value) -> Value:
        rows = tape.workload.micro_batch * tape.workload.local_length
        return tape.source("token ids", (rows, 1), "int64")


@dataclass(frozen=True, kw_only=True)
class Lookup(Operator):
    """A row of a table for each id."""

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

    def cuts(self) -> dict[str, int]:
        return {"weight": 0, "lora_A.weight": 1} if self.is_vocabulary else {}


@dataclass(frozen=True, kw_only=True)
class Linear(Multiplying):
    """Its input times its module's `weight`, plus its `bias` if it has one."""

    cut: Cut | None = None
    transposed: bool = False
    """Whether the weight is stored as inputs x outputs, as in GPT-2."""
    fuses_into: str | None = None
    """The module that Megatron makes of it and of its siblings."""
    is_head: bool = False
    adapted: bool = False
    adapter_dropout: bool = False
    in_fp32: bool = False
    """Whether the model's code casts both operands to fp32 first, as some routers do."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (source,) = inputs
        weight, bias = self.parameter(tape, "weight"), self.optional_parameter(tape, "bias")
        if self.in_fp32 and not tape.workload.fused:
            source, weight = tape.cast(source, "fp32"), tape.cast(weight, "fp32")
        columns = weight.shape[1] if self.transposed else weight.shape[0]
        output = linear(tape, source, weight, columns, self.dtype, bias, self.kept, self.fp8)
        if not self.adapted:
            return output
        tape.module, down = self.path("lora_A"), self.parameter(tape, "lora_A.weight")
        # PEFT casts the input to the adapter's dtype, whatever autocast then does.
        source = tape.cast(source, down.dtype)
        if self.adapter_dropout:
            source = tape.dropout(source)
        low_rank = linear(tape, source, down, down.shape[0], self.dtype)
        return _add_adapter(self, tape, output, low_rank, self.dtype)

    def cuts(self) -> dict[str, int]:
        if self.cut == "outputs":
            return {"weight": 1 if self.transposed else 0, "bias": 0, "lora_B.weight": 0}
        if self.cut == "inputs":
            return {"weight": 0 if self.transposed else 1, "lora_A.weight": 1}
        return {}


def linear(
    tape: Tape,
    source: Value,
    weight: Value,
    columns: int,
    dtype: str | None,
    bias: Value | None = None,
    kept: bool = False,
    fp8: bool = False,
) -> Value:
    """Record one product with a weight, in `dtype` if autocast is on and else in the weight's."""
    if weight.dtype in PACKED_WIDTHS:
        return quantized_linear(tape, source, weight, columns, bias, kept)
    if not (fp8 and source.dtype == "fp8"):
        source = tape.cast(source, dtype or weight.dtype)
    weight = tape.autocast(weight, dtype)
    kernel = Product(source.rows, columns, weight.elements // max(columns, 1), weight.dtype)
    if fp8:
        return fp8_product(tape, "linear", source, weight, kernel, bias, kept)
    return tape.product("linear", source, weight, kernel, bias, kept=kept)


def _look_up(tape: Tape, ids: Value, table: Value, width: int) -> Value:
    output = Value((ids.elements, width), table.dtype)
    gradient = Gradient((table,), (ids,), (Sweep(table.bytes), Sweep(3 * output.bytes)))
    work = (Sweep(2 * output.bytes),)
    return tape.record("lookup", (ids, table), (output,), work, (gradient,), kind="embedding")


def _add_adapter(
    operator: Operator, tape: Tape, output: Value, low_rank: Value, dtype: str | None
) -> Value:
    tape.module, up = operator.path("lora_B"), operator.parameter(tape, "lora_B.weight")
    update = tape.pointwise("scale", linear(tape, low_rank, up, up.shape[0], dtype))
    return tape.cast(tape.add(output, update), output.dtype)
