"""Vision-language models: a tower and its projector before a built-in language model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from zsim.io.errors import ScenarioError
from zsim.model.families import decoders, hybrids, mixtures, parts
from zsim.model.families.builder import Builder, Config, ModelSpec, Tower
from zsim.model.images import Patching
from zsim.model.operators.attention import Rotary
from zsim.model.operators.linear import Linear
from zsim.model.operators.pointwise import Add, NormStyle
from zsim.model.operators.vision import (
    ImageAttention,
    MergePatches,
    PatchEmbedding,
    PatchPositions,
    PatchTables,
    PlaceImages,
    TowerInput,
)

Family = Callable[[Config], ModelSpec]
_NamedSublayer = Callable[[Builder, str, str], str]
"""This adds a sublayer of a block, given its input and the block's name."""
_VISUAL = "model.visual"
_QWEN = {"num_heads": 16, "in_channels": 3, "spatial_merge_size": 2, "temporal_patch_size": 2}
_QWEN2 = {
    "depth": 32,
    "patch_size": 14,
    "embed_dim": 1280,
    "mlp_ratio": 4,
    "hidden_act": "quick_gelu",
}
_QWEN2_5 = {
    **{"depth": 32, "patch_size": 14, "intermediate_size": 3420, "hidden_act": "silu"},
    **{"window_size": 112, "fullatt_block_indexes": (7, 15, 23, 31)},
}
_QWEN3 = {
    **{"depth": 27, "patch_size": 16, "hidden_size": 1152, "intermediate_size": 4304},
    **{"num_position_embeddings": 2304, "hidden_act": "gelu_pytorch_tanh"},
}
_SIGLIP = {
    **{"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_channels": 3},
    **{"num_attention_heads": 12, "image_size": 224, "patch_size": 16},
    "hidden_act": "gelu_pytorch_tanh",
}


class _Halves(NamedTuple):
    """This is a language model, and the builder of its first segments, which takes the tower."""

    language: ModelSpec
    b: Builder
    vision: Config
    patching: Patching

    @classmethod
    def of(cls, config: Config, family: Family, defaults: Config) -> "_Halves":
        """Older configs have the language model's keys at their top, and not in `text_config`."""
        text = {**config, **config.get("text_config", {})}
        text |= {key: config[key] for key in ("model_type", "tie_word_embeddings") if key in config}
        vision = {**defaults, **config.get("vision_config", {})}
        patching = Patching.of({**config, "text_config": text, "vision_config": vision})
        language = family(text).renamed("model", "model.language_model")
        assert patching, "the defaults have a patch's size"
        return cls(language, language.before, vision, patching)

    def embed(self, module: str, shape: tuple[int, ...], bias: bool, is_input: bool) -> str:
        """Add the patches' embedding. If `is_input`, transformers knows it as the tower's."""
        self.b.declare(module, "other", weight=shape, **({"bias": shape[:1]} if bias else {}))
        patches = self.b.add(PatchEmbedding, module, width=shape[0], patching=self.patching)
        return self.b.add(TowerInput, module, patches) if is_input else patches

    def attend(self, module: str, heads: int, *operands: str, **fields: Any) -> str:
        if (width := self.b.widths[operands[0]]) % heads:
            raise ScenarioError(f"{heads} heads do not divide a width of {width}", "vision_config")
        sizes = {"heads": heads, "kv_heads": heads, "head_dim": width // heads}
        fields |= {"value_dim": width // heads, "causal": False, "patching": self.patching}
        return self.b.add(ImageAttention, module, *operands, **sizes, **fields)

    def block(
        self, name: str, states: str, style: NormStyle, *sublayers: tuple[str, _NamedSublayer]
    ) -> str:
        for norm, sublayer in sublayers:
            source = self.b.norm(f"{name}.{norm}", states, style, bias=style == "layer")
            states = self.b.add(Add, name, states, sublayer(self.b, source, name))
        return states

    def joined(self, blocks: Sequence[str], order: Sequence[str], *features: str) -> ModelSpec:
        """Return the whole model. Every tensor rank runs all of the tower."""
        b = self.b
        first = next(n for n, op in enumerate(b.operators) if isinstance(op, PatchEmbedding))
        for number, op in enumerate(b.operators[first:], first):
            whole = replace(op, parallel=None, fuses_into=None) if isinstance(op, Linear) else op
            b.operators[number] = replace(whole, in_tower=True)
        b.add(PlaceImages, "model", b.operators[first - 1].outputs[0], *features)
        b.registered = order
        return self.language._replace(tower=Tower(self.patching, tuple(blocks)))


def qwen2_vl(config: Config) -> ModelSpec:
    """Describe Qwen2-VL: Qwen2 after a tower that attends across each image."""
    halves = _Halves.of(config, decoders.qwen2, _QWEN | _QWEN2)
    width = halves.vision["embed_dim"]
    mlp = _plain_mlp(("fc1", "fc2"), int(width * halves.vision["mlp_ratio"]), halves.vision)
    return _qwen(halves, width, "layer", mlp, ("ln_q", "mlp.0", "mlp.2"))


def qwen2_5_vl(config: Config) -> ModelSpec:
    """Describe Qwen2.5-VL, whose tower has Llama's parts, and windows in most blocks."""
    halves = _Halves.of(config, decoders.qwen2, _QWEN | _QWEN2_5)
    vision = halves.vision

    def mlp(b: Builder, source: str, block: str) -> str:
        width, function = vision["intermediate_size"], vision["hidden_act"]
        return parts.gated_mlp(b, source, width, function, bias=True, name=f"{block}.mlp")

    return _qwen(halves, vision["hidden_size"], "rms", mlp, ("ln_q", "mlp.0", "mlp.2"))


def qwen3_vl(
    config: Config, family: Family = decoders.qwen3, deepstack: tuple[int, ...] = (8, 16, 24)
) -> ModelSpec:
    """Describe Qwen3-VL, whose tower has learned positions and a few further projectors."""
    halves = _Halves.of(config, family, _QWEN | _QWEN3)
    vision, names = halves.vision, ("linear_fc1", "linear_fc2")
    mlp = _plain_mlp(names, vision["intermediate_size"], vision)
    taps = deepstack and vision.get("deepstack_visual_indexes", deepstack)
    return _qwen(halves, vision["hidden_size"], "layer", mlp, ("norm", *names), taps)


qwen3_vl_moe = partial(qwen3_vl, family=mixtures.qwen3_moe)
qwen3_5 = partial(qwen3_vl, family=hybrids.qwen3_5, deepstack=())
qwen3_5_moe = partial(qwen3_vl, family=hybrids.qwen3_5_moe, deepstack=())


def _plain_mlp(names: tuple[str, str], width: int, vision: Config) -> _NamedSublayer:
    def mlp(b: Builder, source: str, block: str) -> str:
        up, down = (f"{block}.mlp.{name}" for name in names)
        return parts.plain_mlp(b, source, (up, down), width, vision["hidden_act"])

    return mlp


def _qwen(
    halves: _Halves,
    width: int,
    style: NormStyle,
    mlp: _NamedSublayer,
    merger: tuple[str, str, str],
    taps: Sequence[int] = (),
) -> ModelSpec:
    """Describe a Qwen tower. The outputs of the blocks in `taps` get projectors of their own."""
    _, b, vision, patching = halves
    has_positions = "num_position_embeddings" in vision
    shape = width, vision["in_channels"], patching.frames, patching.patch, patching.patch
    states = halves.embed(
        f"{_VISUAL}.patch_embed.proj", shape, has_positions, is_input=not has_positions
    )
    if has_positions:
        rows = vision["num_position_embeddings"]
        b.declare(f"{_VISUAL}.pos_embed", "embedding", weight=(rows, width))
        states = b.add(PatchPositions, f"{_VISUAL}.pos_embed", states, rows=4)

    def attention(b: Builder, source: str, block: str, span: int | None) -> str:
        name = f"{block}.attn"
        fused = b.linear(f"{name}.qkv", source, 3 * width, bias=True)
        *rotated, values = b.slices(name, fused, width, width, width)
        operands = *(b.add(Rotary, name, value) for value in rotated), values
        mixed = halves.attend(name, vision["num_heads"], *operands, span=span, one_by_one=True)
        return b.linear(f"{name}.proj", mixed, width, bias=True)

    def project(name: str, source: str, merges_first: bool) -> str:
        norm, up, down = (f"{_VISUAL}.{name}.{each}" for each in merger)
        wide, hidden = width * patching.merge**2, halves.language.architecture.hidden
        merge = partial(b.add, MergePatches, norm, width=wide, patches=patching.merge**2)
        source = b.norm(norm, merge(source) if merges_first else source, style, style == "layer")
        source = source if merges_first else merge(source)
        return parts.plain_mlp(b, source, (up, down), wide, "gelu", outputs=hidden)

    blocks, tapped = [f"{_VISUAL}.blocks.{n}" for n in range(vision["depth"])], []
    window = max(1, vision["window_size"] // patching.patch) if "window_size" in vision else None
    for number, name in enumerate(blocks):
        span = None if number in vision.get("fullatt_block_indexes", ()) else window
        sublayers = ("norm1", partial(attention, span=span)), ("norm2", mlp)
        states = halves.block(name, states, style, *sublayers)
        tapped += [states] * (number in taps)
    head_dim = width // vision["num_heads"]
    states = b.add(PatchTables, f"{_VISUAL}.merger.{merger[0]}", states, rotary_width=head_dim)
    features = [project("merger", states, merges_first=False)]
    for number, source in enumerate(tapped):
        features.append(project(f"deepstack_merger_list.{number}", source, merges_first=True))
    inside = (f"{block}.{name}" for block in blocks for name in ("norm1", "norm2", "attn", "mlp"))
    order = f"{_VISUAL}.patch_embed", f"{_VISUAL}.pos_embed", *inside, _VISUAL
    return halves.joined(blocks, order, *features)


def gemma3(config: Config) -> ModelSpec:
    """Describe Gemma 3 with its SigLIP tower. An image's tokens attend to each other both ways."""
    config = {"mm_tokens_per_image": 256, **config}
    halves = _Halves.of(config, partial(decoders.gemma3, masks_images=True), _SIGLIP)
    language, b, vision, patching = halves
    width, root, name = vision["hidden_size"], "model.vision_tower", "model.multi_modal_projector"
    shape = width, vision["num_channels"], patching.patch, patching.patch
    states = halves.embed(f"{root}.embeddings.patch_embedding", shape, bias=True, is_input=True)
    table, rows = f"{root}.embeddings.position_embedding", vision["image_size"] // patching.patch
    b.declare(table, "embedding", weight=(rows**2, width))
    states = b.add(PatchPositions, table, states)

    def attention(b: Builder, source: str, block: str) -> str:
        name = f"{block}.self_attn"
        operands = [b.linear(f"{name}.{letter}_proj", source, width, bias=True) for letter in "qkv"]
        mixed = halves.attend(name, vision["num_attention_heads"], *operands)
        return b.linear(f"{name}.out_proj", mixed, width, bias=True)

    mlp = _plain_mlp(("fc1", "fc2"), vision["intermediate_size"], vision)
    blocks = [f"{root}.encoder.layers.{n}" for n in range(vision["num_hidden_layers"])]
    for block in blocks:
        sublayers = ("layer_norm1", attention), ("layer_norm2", mlp)
        states = halves.block(block, states, "layer", *sublayers)
    states = b.norm(f"{root}.post_layernorm", states, "layer", bias=True)
    states = b.add(MergePatches, name, states, patches=patching.merge**2, pools=True)
    states = b.norm(f"{name}.mm_soft_emb_norm", states, "rms-fp32")
    hidden, leaf = language.architecture.hidden, "mm_input_projection_weight"
    b.declare(name, "other", **{leaf: (width, hidden)})
    features = b.add(Linear, name, states, width=hidden, transposed=True, weight=leaf)
    own = "layer_norm1", *(f"self_attn.{n}_proj" for n in ("k", "v", "q", "out")), "layer_norm2"
    inside = (f"{block}.{each}" for block in blocks for each in (*own, "mlp"))
    order = f"{root}.embeddings", *inside, root, name, f"{name}.mm_soft_emb_norm"
    return halves.joined(blocks, order, features)
