"""Models written out in the scenario: as sizes, as an inventory, or as a bare count."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any

from zsim.io.errors import ScenarioError
from zsim.io.schema import Count, Index, Section, parse, readable_up_to
from zsim.model.families.builder import build_model
from zsim.model.families.decoders import sized_decoder
from zsim.model.model import Architecture, Model, NamedParameter, assemble
from zsim.model.readers.config import described_by
from zsim.model.readers.wrapped import with_operators_of
from zsim.model.workload import SampleBatch

VERSION = 1
_ASSUMED_BLOCKS = 32


class Sizes(Section):
    """These sizes describe a decoder-only transformer."""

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
    experts: Count | None = None
    """Makes every MLP a mixture of this many experts, each `ffn` wide."""
    experts_per_token: Count | None = None
    """The experts that each token is sent to; required with `experts`."""
    biases: bool = False
    """On every block's linear layers and on every norm, but not on the head."""
    positions: Count | None = None
    """Rows of a learned table of positions; without one they are rotary."""
    dropout: bool = False
    """After the embedding and each sublayer. Each use saves a mask."""
    attention_dropout: bool = False
    """On attention's weights. Only `unfused` attention saves that mask."""

    def build(self) -> Model:
        """Return the model, which is the same object for equal sizes."""
        return _sized_model(self)

    def architecture(self) -> Architecture:
        """Return the sizes with their defaults, or raise a `ScenarioError` if they conflict."""
        if self.hidden % self.heads:
            raise ScenarioError(f"this must divide hidden, which is {self.hidden}", "model.heads")
        if (self.experts is None) != (self.experts_per_token is None):
            missing = "experts_per_token" if self.experts else "experts"
            message = "a mixture of experts needs both experts and experts_per_token"
            raise ScenarioError(message, f"model.{missing}")
        if (self.experts_per_token or 1) > (self.experts or 1):
            message = f"this cannot exceed the {self.experts} experts"
            raise ScenarioError(message, "model.experts_per_token")
        ffn = self.ffn or 4 * self.hidden
        return Architecture(
            family=None,
            layers=self.layers,
            hidden=self.hidden,
            heads=self.heads,
            kv_heads=self.kv_heads or self.heads,
            head_dim=self.hidden // self.heads,
            ffn=ffn,
            vocab=self.vocab,
            gated_mlp=self.gated_mlp,
            max_positions=self.positions,
            experts=self.experts or 1,
            active_experts=self.experts_per_token or 1,
            expert_ffn=ffn if self.experts else 0,
        )


@lru_cache(maxsize=16)
def _sized_model(sizes: Sizes) -> Model:
    spec = sized_decoder(
        sizes.architecture(),
        sizes.tied_embeddings,
        sizes.biases,
        sizes.dropout,
        sizes.attention_dropout,
    )
    return build_model(f"{sizes.layers} x {sizes.hidden} transformer", spec)


class InventoryRow(Section):
    """A row describes one named parameter."""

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
    """An inventory lists a model's parameters, and may say what forward computes."""

    version: Annotated[Count, readable_up_to(VERSION)] = VERSION
    """The format's version."""
    config: dict[str, Any] | None = None
    """A Hugging Face config, from which activations and attention are estimated."""
    params: tuple[InventoryRow, ...]
    """A row per parameter name, in module order."""
    ready_order: tuple[Index, ...] | None = None
    """The untied rows' indices, as their gradients arrive."""
    trace: Any = None
    """What forward computes, as `zsim.from_torch` writes it when given a sample."""

    def build(self, name: str = "inventory", sample: SampleBatch | None = None) -> Model:
        """Return the model, with the operators of its trace or of its config if it has either."""
        if not self.params:
            raise ScenarioError("list at least one tensor", "model.params")
        rows = [NamedParameter(p.name, p.shape, p.requires_grad, p.tied_to) for p in self.params]
        model, sample = assemble(name, rows), sample or SampleBatch()
        numbers = {p.name: p.group for p in self.params if p.group is not None and not p.tied_to}
        model = replace(model, group_numbers=numbers)
        if self.trace is not None:
            model = _as_traced(model, self.trace, sample)
            described = described_by(self.config or {})
            model = replace(model, architecture=described.architecture if described else None)
        elif self.config:
            model = with_operators_of(self.config, model, sample)
        if self.ready_order is None:
            return model
        listed, untied = set(self.ready_order), set(range(len(model.tensors)))
        needed = {i for i, t in enumerate(model.tensors) if t.trainable}
        if len(listed) < len(self.ready_order) or not needed <= listed <= untied:
            message = f"this must list each trainable one of the {len(untied)} untied rows once"
            raise ScenarioError(message, "model.ready_order")
        return replace(model, ready_order=tuple(model.tensors[i] for i in self.ready_order))


def _as_traced(listed: Model, stored: object, sample: SampleBatch) -> Model:
    from zsim.model.tracing.format import StoredTrace

    trace = parse(StoredTrace, stored, "model.trace")
    if given := sample.inputs.given:
        message = "a stored trace has the inputs of its sample; leave this out"
        raise ScenarioError(message, f"training.inputs.{given[0]}")
    return trace.to_model(listed, sample)


class ParameterCount(Section):
    """This describes a model by its size alone."""

    parameters: Count
    """The number of parameters, where nothing else is known."""

    def build(self) -> Model:
        """Return a model of equal blocks with one matrix each."""
        blocks = min(_ASSUMED_BLOCKS, self.parameters)
        size, longer = divmod(self.parameters, blocks)
        sizes = [size + 1] * longer + [size] * (blocks - longer)
        rows = [NamedParameter(f"layers.{i}.weight", _squarish(n)) for i, n in enumerate(sizes)]
        note = f"A bare count has no shapes: it is taken as {blocks} equal blocks of one matrix."
        return replace(assemble(f"{self.parameters:,} parameters", rows), notes=(note,))


def _squarish(elements: int) -> tuple[int, int]:
    rows = next(n for n in range(min(math.isqrt(elements), 2**16), 0, -1) if elements % n == 0)
    return elements // rows, rows
