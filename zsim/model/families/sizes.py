"""A decoder given by its sizes: Llama's code if its MLP is gated, and otherwise GPT's."""

from functools import partial

from zsim.model.architecture import Architecture
from zsim.model.families import parts
from zsim.model.families.builder import Builder, Description, blocks_of
from zsim.model.operators.attention import Tables
from zsim.model.operators.operator import STREAM
from zsim.model.operators.pointwise import Add, NormStyle


def sized(a: Architecture, tied: bool, biases: bool, positions: int | None) -> Description:
    """Without a learned table of `positions`, they are rotary."""
    style: NormStyle = "rms" if a.gated_mlp and not biases else "layer"
    function = "silu" if a.gated_mlp else "gelu"

    def mlp(b: Builder, source: str) -> str:
        if a.expert_ffn:
            logits = b.linear("mlp.gate", source, a.experts, biases)
            return parts.routed_experts(b, source, logits, a, function, bias=biases)
        if a.gated_mlp:
            return parts.gated_mlp(b, source, a.ffn, function, biases)
        return parts.plain_mlp(b, source, ("mlp.up_proj", "mlp.down_proj"), a.ffn, function, biases)

    attention = partial(
        parts.grouped_attention, a=a, bias=biases, output_bias=biases, rotary=not positions
    )
    block = parts.pre_norm_block(a, attention, mlp, style=style, norm_bias=biases)

    before, ids, words = parts.embedding(a)
    if positions:
        before.add(Add, "model", words, before.lookup("model.embed_positions", ids, positions))
    after = Builder(a.hidden)
    stream = after.add(Tables, "model", STREAM, rotary_width=0 if positions else a.head_dim)
    stream = after.norm("model.norm", stream, style, biases)
    parts.head(after, stream, a, "model.embed_tokens" if tied else None)
    return Description(a, before, "model.layers", blocks_of(a.layers, bool, lambda _: block), after)
