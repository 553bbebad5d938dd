"""This module reads Megatron-LM's flags for hybrids into the config of a built-in family."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from zsim.io.schema import Fraction
from zsim.jobfiles.draft import Entry
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.model.model import MOST_TENSORS, check_tensor_count

_PROGRAM = re.compile(r"pretrain_(mamba|hybrid)\w*\.py")
_PATTERN, _VARIANT = "hybrid_layer_pattern", "experimental_attention_variant"
_RATIOS = ("hybrid_attention_ratio", "hybrid_mlp_ratio")
_SHARED = "moe_shared_expert_intermediate_size"
_DELTA_NET = (
    *("linear_conv_kernel_dim", "linear_key_head_dim", "linear_value_head_dim"),
    *("linear_num_key_heads", "linear_num_value_heads"),
)
_ADAM_BYTES = 18


def layer_count(job: ParsedJob) -> Entry:
    """Return the number of layers, which a pattern gives if `--num-layers` does not."""
    if job.keys.has("num_layers") or not job.keys.has(_PATTERN):
        return job.keys.count("num_layers")
    return job.keys.string(_PATTERN).derive(len("".join(_stages(job))))


def hybrid_config(job: ParsedJob, sizes: Mapping[str, Entry]) -> dict[str, Any] | None:
    """Return the config of the hybrid that the flags describe, or None if they describe none."""
    keys, size = job.keys, {name: entry.value for name, entry in sizes.items()}
    is_mamba = _PROGRAM.search(job.program[0]) or any(map(keys.is_on, (_PATTERN, *_RATIOS)))
    is_mamba = is_mamba or keys.is_on("is_hybrid_model")
    if not is_mamba and not _has_delta_net(job, size):
        return None
    check_tensor_count(size["layers"], "num_layers")
    config = {
        "hidden_size": size["hidden"],
        "num_attention_heads": size["heads"],
        "num_key_value_heads": size["kv_heads"],
        "head_dim": keys.count("kv_channels", default=size["hidden"] // size["heads"]).value,
        "intermediate_size": keys.count("ffn_hidden_size", default=size["ffn"]).value,
        "vocab_size": size["vocab"],
        "tie_word_embeddings": size["tied_embeddings"],
    }
    if size["experts"]:
        config |= {"num_experts": size["experts"], "moe_intermediate_size": size["ffn"]}
        config["num_experts_per_tok"] = size["experts_per_token"]
    if size["positions"]:
        most = size["positions"] * size["hidden"] * _ADAM_BYTES
        reason = "a hybrid's table of learned positions is not counted"
        job.gap("position_embedding_type", reason, "more", at_most=most)
    return (_mamba(job, size) if is_mamba else _delta_net(job, size)) | config


def _stages(job: ParsedJob) -> list[str]:
    """Return each pipeline chunk's letters, without the layers that predict further tokens."""
    return str(job.keys.string(_PATTERN).value).partition("/")[0].split("|")


def _mamba(job: ParsedJob, size: Mapping[str, Any]) -> dict[str, Any]:
    keys = job.keys
    if keys.has(_PATTERN):
        pattern = _stated_pattern(job, size)
    else:
        attention, mlp = (keys.get(Fraction, name, default=0.0).value for name in _RATIOS)
        keys.refuse(_RATIOS[1], "the two ratios add up to more than 1", attention + mlp > 1)
        pattern = _allocated(size["layers"], attention, mlp)
    head_dim = keys.count("mamba_head_dim").value
    config = {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": pattern,
        "mamba_num_heads": keys.count("mamba_num_heads").value or 2 * size["hidden"] // head_dim,
        "mamba_head_dim": head_dim,
        "ssm_state_size": keys.count("mamba_state_dim").value,
        "n_groups": keys.count("mamba_num_groups").value,
        "mlp_hidden_act": "relu2" if keys.is_on("squared_relu") else "gelu",
        "mlp_bias": size["biases"],
    }
    if size["gated_mlp"]:
        config |= {"mlp_hidden_act": "silu", "gated_mlp": True}
    if "E" in pattern:
        config |= {_SHARED: keys.count(_SHARED).value, "n_shared_experts": int(keys.has(_SHARED))}
        config["moe_latent_size"] = keys.count("moe_latent_size").value
    return config


def _stated_pattern(job: ParsedJob, size: Mapping[str, Any]) -> str:
    keys, stated = job.keys, job.keys.string(_PATTERN)
    name, stages = stated.key or _PATTERN, _stages(job)
    pattern = "".join(stages)
    why = f"this has {len(pattern)} layers, and --num-layers says {size['layers']}"
    keys.refuse(_PATTERN, why, len(pattern) != size["layers"])
    keys.refuse(_PATTERN, "its layers E need --num-experts", "E" in pattern and not size["experts"])
    if "/" in stated.value:
        job.gap(name, "the layers and logits of multi-token prediction are not modelled", "more")
    if others := "".join(sorted(set(pattern) - set("M*-E"))):
        job.gap(name, f"its layers {others} are simulated as Mamba layers", "either")
    if stages[1:]:
        ranks = keys.count("pipeline_model_parallel_size", default=1).value
        why = f"its {len(stages)} parts do not divide over {ranks} pipeline ranks"
        keys.refuse(_PATTERN, why, len(stages) % ranks)
        job.put("parallel.virtual_stages", stated.derive(len(stages) // ranks))
        job.put("parallel.layers", stated.derive([len(stage) for stage in stages]))
    return re.sub(r"[^M*E-]", "M", pattern)


def _allocated(layers: int, attention_ratio: float, mlp_ratio: float) -> str:
    """Return Megatron's pattern: attention spaced evenly, and then MLPs among the other layers."""
    letters = ["M"] * layers
    for letter, ratio, more_runs in (("*", attention_ratio, 1), ("-", mlp_ratio, 0)):
        if not (count := round(layers * ratio)):
            continue
        free = [place for place, each in enumerate(letters) if each == "M"]
        ahead = run = (len(free) - count) / (count + more_runs)
        for place in free:
            if ahead < 0.5:
                letters[place], ahead = letter, ahead + run
            else:
                ahead -= 1
    return "".join(letters)


def _has_delta_net(job: ParsedJob, size: Mapping[str, Any]) -> bool:
    """Return whether the flags give Qwen3-Next's parts, the only ones built in around DeltaNet."""
    keys = job.keys
    has_parts = size["gated_mlp"] and (keys.has(_SHARED) or not size["experts"])
    return bool(keys.string(_VARIANT).value == "gated_delta_net" and has_parts)


def _delta_net(job: ParsedJob, size: Mapping[str, Any]) -> dict[str, Any]:
    keys = job.keys
    keys.refuse(
        _VARIANT, "this needs --linear-attention-freq", not keys.has("linear_attention_freq")
    )
    recurs = _by_layer(job, "linear_attention_freq", size["layers"])
    if isinstance(recurs, int):
        recurs = [(layer + 1) % recurs for layer in range(size["layers"])]
    config = {
        "model_type": "qwen3_5_moe_text" if size["experts"] else "qwen3_5_text",
        "num_hidden_layers": size["layers"],
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurs],
        **{name: keys.count(name).value for name in _DELTA_NET},
    }
    if not keys.is_on("attention_output_gate"):
        job.gap(_VARIANT, "attention is simulated with a gate on its output", "less")
    if size["experts"]:
        routes = _by_layer(job, "moe_layer_freq", size["layers"])
        if isinstance(routes, int):
            routes = [layer % routes == 0 for layer in range(size["layers"])]
        config["mlp_only_layers"] = [layer for layer, each in enumerate(routes) if not each]
        config["shared_expert_intermediate_size"] = keys.count(_SHARED).value
    return config


def _by_layer(job: ParsedJob, name: str, layers: int) -> int | list[int]:
    """Return a flag's period, or its list of 0 and 1, which may be written as `([1]*3+[0])*12`."""
    text = str(stated.value) if (stated := job.keys.find(name)) else "1"
    try:
        found = _evaluated(ast.parse(text[:10_000], mode="eval").body)
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
        found = 0
    if stated and (len(found) != layers if isinstance(found, list) else found < 1):
        raise stated.error(f"this must be a period, or a list with 0 or 1 for all {layers} layers")
    return found if isinstance(found, list) else int(found)


def _evaluated(node: ast.expr) -> Any:
    match node:
        case ast.Constant(int(number)) if number <= MOST_TENSORS:
            return number
        case ast.List(items) if all(isinstance(item, ast.Constant) for item in items):
            return [_evaluated(item) for item in items]
        case ast.BinOp(left, ast.Add() | ast.Mult() as sign, right):
            one, other = _evaluated(left), _evaluated(right)
            sizes = [len(each) if isinstance(each, list) else each for each in (one, other)]
            if isinstance(sign, ast.Add):
                return one + other
            if sizes[0] * sizes[1] <= MOST_TENSORS:
                return one * other
    raise ValueError(node)
