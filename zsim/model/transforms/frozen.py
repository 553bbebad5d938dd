"""How the frozen tensors are stored: as floats, or with their matrices quantized."""

from dataclasses import replace

from zsim.errors import ScenarioError
from zsim.model.assembly import stored_as
from zsim.model.operators.experts import inner_linears
from zsim.model.quantization import PACKED_WIDTHS
from zsim.model.tensors import Model, Tensor, elements_of

_KEY = "model.frozen_dtype"


def frozen_as(model: Model, dtype: str, unquantized: str) -> Model:
    """`unquantized` is the dtype of the frozen tensors that a quantized `dtype` leaves out."""
    if dtype not in PACKED_WIDTHS:
        return stored_as(model, model.frozen, dtype)
    model = stored_as(model, model.frozen, unquantized)
    if not (matrices := _frozen_matrices(model)):
        raise ScenarioError("only frozen linear layers are quantized, and there are none", _KEY)
    if experts := elements_of(t for t in model.frozen if t.is_expert):
        note = (
            "bitsandbytes does not quantize stacked experts, so "
            f"{experts / elements_of(model.frozen):.0%} of the frozen weights stay floats."
        )
        model = replace(model, notes=(*model.notes, note))
    return stored_as(model, matrices, dtype)


def _frozen_matrices(model: Model) -> list[Tensor]:
    """Of the linear layers, but for the head, the routers and any that are tied."""
    linears = [module for module in model.modules[:-1] if module.kind == "linear"]
    if model.graphs:
        inner = {g.prefix + op.module for g in model.graphs for op in inner_linears(g.operators)}
        linears = [module for module in model.modules if module.name in inner]
    tensors = (tensor for module in linears for tensor in module.tensors)
    return [t for t in tensors if len(t.shape) == 2 and not t.trainable and not t.aliases]
