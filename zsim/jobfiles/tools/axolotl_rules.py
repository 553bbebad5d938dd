"""This module refuses the configs that axolotl's validation stops at, where memory is at stake."""

from zsim.jobfiles.keys import Keys

LOSSES = {
    "fused": "liger_fused_linear_cross_entropy",
    "in-place": "liger_cross_entropy",
    "chunked": "chunked_cross_entropy",
}
ATTENTION_FLAGS = {
    "xformers_attention": "xformers",
    "sage_attention": "sage",
    "flex_attention": "flex_attention",
    "flash_attention": "flash_attention_2",
    "sdp_attention": "sdpa",
    "eager_attention": "eager",
}
"""These older flags stand for values of `attn_implementation`. The first that is on counts."""
LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel")
BITSANDBYTES_ADAM = ("adamw_8bit", "adamw_bnb_8bit")
_BITS = ("load_in_4bit", "load_in_8bit")
_ALL_LOSSES = ("cut_cross_entropy", *LOSSES.values())
_CONFLICTS = {
    "deepspeed": ("fsdp_config", "relora"),
    "relora": ("fsdp_config",),
    "batch_size": ("gradient_accumulation_steps",),
    "sample_packing": ("rl",),
    "attn_implementation": tuple(ATTENTION_FLAGS),
    "model_quantization_config": _BITS,
    "qat": _BITS,
    "quantize_moe_experts": ("lora_target_linear",),
    "lora_target_parameters": ("lora_dropout",),
    "test_datasets": ("val_set_size",),
    **{name: _ALL_LOSSES[:index] for index, name in enumerate(_ALL_LOSSES)},
}
_NEEDS = {
    **dict.fromkeys(_BITS, "adapter"),
    **dict.fromkeys(("activation_offloading", "selective_checkpointing"), "gradient_checkpointing"),
    "fp8_enable_fsdp_float8_all_gather": "fsdp_config",
    "deepcompile": "deepspeed",
}


def check(keys: Keys) -> None:
    """Raise an error at the first key for which axolotl would not start."""

    def refuse(condition: object, name: str, why: str) -> None:
        keys.refuse(name, f"axolotl refuses this {why}", condition)

    for name, others in _CONFLICTS.items():
        for other in others:
            refuse(keys.is_on(other), name, f"beside {other}; remove one")
    for name, needed in _NEEDS.items():
        refuse(not keys.is_on(needed), name, f"without {needed}")
    adapter, optimizer = keys.string("adapter").value, keys.string("optimizer").value
    is_packed = keys.is_on("load_in_4bit") and not keys.is_on("load_in_8bit")
    refuse(adapter == "qlora" and not is_packed, "adapter", "unless only load_in_4bit is on")
    for name in LORA_KERNELS:
        refuse(keys.is_on("load_in_8bit"), name, "on 8-bit weights")
    refuse(not keys.has("micro_batch_size"), "batch_size", "alone; give micro_batch_size instead")
    is_custom = optimizer.startswith(("muon", "flash_", "polora", "q_galore"))
    refuse(is_custom and keys.is_on("deepspeed"), "optimizer", "optimizer under DeepSpeed")
    # Offloading turns Trainer's own recomputation off, which may not run beside FSDP's.
    offloading = keys.get(bool | str, "activation_offloading").value
    if keys.get(bool | str, "gradient_checkpointing").value is True:
        is_trainers = not keys.is_on("activation_offloading") or offloading == "hidden_states"
        for name in ("activation_checkpointing", "fsdp_activation_checkpointing"):
            refuse(is_trainers, f"fsdp_config.{name}", "beside gradient_checkpointing")
    if keys.count("tensor_parallel_size", default=1).value > 1:
        is_bitsandbytes = optimizer in (*BITSANDBYTES_ADAM, "paged_adamw_8bit")
        refuse(is_bitsandbytes, "optimizer", "optimizer with tensor parallelism")
        for name in ("adapter", "liger_rms_norm", LOSSES["fused"]):
            refuse(True, name, "with tensor parallelism")


def check_fsdp2(keys: Keys) -> None:
    """Raise an error at the first key that axolotl refuses under FSDP2."""
    message = "axolotl refuses this optimizer under FSDP2; write adamw_torch_8bit"
    keys.refuse("optimizer", message, keys.string("optimizer").value in BITSANDBYTES_ADAM)
    method = keys.string("rl").value
    for name in _BITS if method in ("dpo", "ipo", "kto", "orpo") else ():
        keys.refuse(name, f"axolotl refuses quantized weights for {method} under FSDP2")
