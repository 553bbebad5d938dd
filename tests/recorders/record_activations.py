"""Records what autograd holds after forward in small Hugging Face models, and their inventories.

Writes tests/data/activations.json.gz. Needs torch and transformers; runs on the CPU.
"""

import gzip
import itertools
import json
from copy import deepcopy
from pathlib import Path

import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

BATCH, LENGTH = 2, 128
SIZES = {
    "num_hidden_layers": 3,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "intermediate_size": 384,
    "vocab_size": 1000,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 32}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
LATENT = SIZES | EXPERTS | {"num_key_value_heads": 4, "n_routed_experts": 8, "n_group": 1}
LATENT |= {"topk_group": 1, "first_k_dense_replace": 1, "kv_lora_rank": 32}
# The CPU's fused attention needs keys as wide as values.
LATENT |= {"qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 32}
SHARED = EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 192}
DELTA_NET = GROUPED | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32, "full_attention_interval": 3}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 24, "n_groups": 2}
MAMBA |= {"chunk_size": 48, "n_routed_experts": 8, "moe_shared_expert_intermediate_size": 192}
IMAGE, MARKER = 64, 999
"""Each sequence has one image of this side, whose tokens have this id."""
TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4, "hidden_size": 64, "intermediate_size": 96}
QWEN3_TOWER = TOWER | {"out_hidden_size": 128, "num_position_embeddings": 16}
DEEPSTACK = QWEN3_TOWER | {"deepstack_visual_indexes": [0]}
SIGLIP = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 64, "patch_size": 4}
SIGLIP |= {"intermediate_size": 96, "image_size": IMAGE, "vision_use_head": False}
WINDOWS = {"sliding_window": 32, "sliding_window_pattern": 2}


def with_tower(text, vision, **more):
    return {"text_config": text, "vision_config": vision, "image_token_id": MARKER, **more}


def sections(*sizes):
    return {"rope_parameters": {"rope_type": "default", "mrope_section": list(sizes)}}


CONFIGS = {
    "llama": GROUPED,
    "mistral": GROUPED,
    "mixtral": GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gemma2": GROUPED,
    "gemma3_text": GROUPED | WINDOWS,
    "qwen2_moe": GROUPED | SHARED,
    "qwen3_moe": GROUPED | EXPERTS | {"num_experts": 8, "mlp_only_layers": [1]},
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT | {"q_lora_rank": 48},
    "gpt_oss": GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 32},
    "phi3": GROUPED,
    "smollm3": GROUPED | {"no_rope_layer_interval": 2},
    "olmo2": GROUPED,
    "olmo3": GROUPED | {"sliding_window": 32},
    "glm4_moe": GROUPED | EXPERTS | {"n_routed_experts": 8, "use_qk_norm": True},
    "glm4_moe_lite": LATENT | {"q_lora_rank": 48},
    "qwen3_next": DELTA_NET | SHARED | {"mlp_only_layers": [1]},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | SHARED,
    "nemotron_h": GROUPED
    | EXPERTS
    | MAMBA
    | {"hybrid_override_pattern": "M-*E", "moe_latent_size": 48},
    "qwen2_vl": with_tower(
        GROUPED | sections(4, 6, 6), TOWER | {"embed_dim": 64, "hidden_size": 128}
    ),
    "qwen2_5_vl": with_tower(
        GROUPED | sections(4, 6, 6),
        TOWER | {"out_hidden_size": 128, "window_size": 24, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": with_tower(GROUPED | sections(6, 5, 5), DEEPSTACK),
    "qwen3_vl_moe": with_tower(
        GROUPED | EXPERTS | {"num_experts": 8} | sections(6, 5, 5), DEEPSTACK
    ),
    "qwen3_5": with_tower(DELTA_NET | sections(2, 1, 1), QWEN3_TOWER),
    "qwen3_5_moe": with_tower(DELTA_NET | SHARED | sections(2, 1, 1), QWEN3_TOWER),
    "gemma3": with_tower(GROUPED | WINDOWS, SIGLIP, mm_tokens_per_image=64),
    "gpt_neox": SIZES,
    # Dropout is off because the CPU keeps its masks as floats, and a GPU as bytes.
    "gpt2": {"n_layer": 3, "n_embd": 128, "n_head": 4, "vocab_size": 1000}
    | dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0),
    "bert": SIZES | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}


NO_FUSED_KERNEL = (("gemma2", "flash"), ("gpt_oss", "flash"))


class Storages(TorchDispatchMode):
    """Notes the storage of every tensor that an operation returns."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self.sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return result

    def live_bytes(self, but):
        known = {StorageWeakRef(tensor.untyped_storage()) for tensor in but}
        return sum(n for ref, n in self.sizes.items() if not ref.expired() and ref not in known)


def build(family, attention):
    config = transformers.AutoConfig.for_model(family, use_cache=False, **deepcopy(CONFIGS[family]))
    auto = transformers.AutoModelForCausalLM
    if family == "bert":
        auto = transformers.AutoModelForMaskedLM
    elif "vision_config" in CONFIGS[family]:
        auto = transformers.AutoModelForImageTextToText
    model = auto.from_config(config, attn_implementation={"flash": "sdpa"}.get(attention, "eager"))
    model.config.architectures = [type(model).__name__]
    return model.train()


def images_for(model, tokens):
    """Write each sequence's image tokens, and return the inputs that go with them."""
    if not (vision := getattr(model.config, "vision_config", None)):
        return {}
    side = IMAGE // vision.patch_size
    tokens[:, 1 : 1 + side**2 // 4] = MARKER
    kinds, named = (tokens == MARKER).long(), {"use_cache": False}
    if model.config.model_type == "gemma3":
        pixels = torch.randn(BATCH, 3, IMAGE, IMAGE, dtype=model.dtype)
        return named | {"pixel_values": pixels, "token_type_ids": kinds}
    pixels = torch.randn(BATCH * side**2, 3 * 2 * vision.patch_size**2, dtype=model.dtype)
    grid = torch.tensor([[1, side, side]] * BATCH)
    return named | {"pixel_values": pixels, "image_grid_thw": grid, "mm_token_type_ids": kinds}


def held_after_forward(family, precision, attention, recompute, frozen):
    torch.manual_seed(0)
    model = build(family, attention).to(
        torch.bfloat16 if precision == "bf16-true" else torch.float32
    )
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not (frozen and "q_proj" not in name)
    if recompute == "full":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    tokens = torch.randint(3, MARKER, (BATCH, LENGTH))
    with Storages() as seen, torch.autocast("cpu", enabled=precision == "bf16-autocast"):
        loss = model(tokens, labels=tokens, **images_for(model, tokens)).loss
    return seen.live_bytes(but=[*model.parameters(), *model.buffers(), tokens, loss])


def describe(family):
    model = build(family, "unfused")
    names = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    tensors = [[own[0], list(parameter.shape), own[1:]] for parameter, own in names.items()]
    return {"config": model.config.to_dict(), "tensors": tensors}


if __name__ == "__main__":
    keys = ("family", "precision", "attention", "recompute", "frozen")
    setups = [
        *itertools.product(CONFIGS, ("fp32", "bf16-true"), ("flash", "unfused"), ["none"], [False]),
        *itertools.product(CONFIGS, ["bf16-true"], ["unfused"], ["full"], [False]),
        *itertools.product(("llama", "qwen2"), ["bf16-autocast"], ["flash"], ["none"], [False]),
        *itertools.product(("llama", "qwen2"), ["bf16-true"], ["flash"], ["none"], [True]),
    ]
    setups = [s for s in setups if (s[0], s[2]) not in NO_FUSED_KERNEL]
    recording = {
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "micro_batch": BATCH,
        "sequence_length": LENGTH,
        "image": [3, IMAGE, IMAGE],
        "families": {family: describe(family) for family in CONFIGS},
        "cases": [dict(zip(keys, s, strict=True), bytes=held_after_forward(*s)) for s in setups],
    }
    path = Path(__file__).parents[1] / "data" / "activations.json.gz"
    path.write_bytes(gzip.compress(json.dumps(recording, default=str).encode(), mtime=0))
