"""Models written out in the scenario: as sizes, as an inventory, or as a bare count."""

import math
from dataclasses import replace
from typing import Annotated, Any

from zsim.errors import ScenarioError
from zsim.model import families
from zsim.model.assembly import Row, assemble
from zsim.model.readers.config import architecture_in
from zsim.model.tensors import Model
from zsim.schema import Count, Index, Section, readable_up_to

VERSION = 1
_ASSUMED_BLOCKS = 32


class Sizes(Section):
    layers: Count
    """Transformer blocks."""
    hidden: Count
    """Width of the residual stream."""
    heads: Count
    """Attention heads."""
    vocab: Count
    """Rows of the embedding."""
    kv_heads: Count | None = None
    """Key and value heads; the default is `heads`."""
    ffn: Count | None = None
    """Width of the MLP; the default is 4 x `hidden`."""
    gated_mlp: bool = False
    """Whether the MLP has three matrices, as in Llama."""
    tied_embeddings: bool = False
    """Whether the head is the embedding."""

    def build(self) -> Model:
        if self.hidden % self.heads:
            raise ScenarioError(f"must divide hidden, which is {self.hidden}", "model.heads")
        config = {
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads or self.heads,
            "intermediate_size": self.ffn or 4 * self.hidden,
            "vocab_size": self.vocab,
            "tie_word_embeddings": self.tied_embeddings,
            "hidden_act": "silu" if self.gated_mlp else "gelu",
        }
        description = families.decoder(config, gated_mlp=self.gated_mlp)
        return families.from_description(f"{self.layers} x {self.hidden} transformer", description)


class InventoryRow(Section):
    name: str
    """As in `named_parameters()`."""
    shape: tuple[Index, ...]
    """The tensor's dimensions."""
    dtype: str | None = None
    """Kept for reference; `training.precision` decides the stored dtype."""
    requires_grad: bool = True
    """False for a frozen tensor."""
    tied_to: str | None = None
    """Makes this row a second name for that tensor."""
    group: Index | None = None
    """The number of its optimizer group."""


class Inventory(Section):
    version: Annotated[Count, readable_up_to(VERSION)] = VERSION
    """The format's version."""
    config: dict[str, Any] | None = None
    """A Hugging Face config, from which activations and attention are estimated."""
    params: tuple[InventoryRow, ...]
    """A row per parameter name, in module order."""
    ready_order: tuple[Index, ...] | None = None
    """The untied rows' indices, as their gradients arrive."""

    def build(self, name: str = "inventory") -> Model:
        if not self.params:
            raise ScenarioError("list at least one tensor", "model.params")
        model = assemble(
            name, [Row(p.name, p.shape, p.requires_grad, p.tied_to) for p in self.params]
        )
        numbers = {p.name: p.group for p in self.params if p.group is not None and not p.tied_to}
        model = replace(
            model, group_numbers=numbers, architecture=architecture_in(self.config or {})
        )
        if self.ready_order is None:
            return model
        listed = set(self.ready_order)
        needed = {i for i, t in enumerate(model.tensors) if t.trainable}
        if len(listed) < len(self.ready_order) or not needed <= listed <= set(
            range(len(model.tensors))
        ):
            message = f"must list each trainable one of the {len(model.tensors)} untied rows once"
            raise ScenarioError(message, "model.ready_order")
        return replace(model, ready_order=tuple(model.tensors[i] for i in self.ready_order))


class ParameterCount(Section):
    parameters: Count
    """The number of parameters, where nothing else is known."""

    def build(self) -> Model:
        blocks = min(_ASSUMED_BLOCKS, self.parameters)
        size, longer = divmod(self.parameters, blocks)
        rows = [Row(f"layers.{i}.weight", _squarish(size + (i < longer))) for i in range(blocks)]
        note = f"A bare count has no shapes: it is taken as {blocks} equal blocks of one matrix."
        return replace(assemble(f"{self.parameters:,} parameters", rows), notes=(note,))


def _squarish(elements: int) -> tuple[int, int]:
    rows = next(n for n in range(min(math.isqrt(elements), 2**16), 0, -1) if elements % n == 0)
    return elements // rows, rows
