"""This module reads and writes torchtune's configs."""

import re
from collections.abc import Mapping

from zsim.gaps import Overrides
from zsim.io.errors import ScenarioError
from zsim.io.schema import Fraction
from zsim.jobfiles.draft import Entry, first_enabled
from zsim.jobfiles.launchers import LaunchSize
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import OPTIONS, PlannedSettings
from zsim.jobfiles.references import resolve_references
from zsim.jobfiles.table import key_table
from zsim.jobfiles.tools import adapters, components, trainer_run
from zsim.jobfiles.tools.tool import Request, Tool
from zsim.model.presets import PRESETS
from zsim.model.transforms.lora import is_target

_BUILDER, _LOSS, _LENGTH = "model._component_", "loss._component_", "tokenizer.max_seq_len"
_CHECKPOINTING = "enable_activation_checkpointing"
_ASYNC_SAVES = "enable_async_checkpointing"
_PRESETS = {
    **{
        re.sub(r"(?<=[a-z])-(?=\d[.-])", "", n).replace("-", "_").replace(".", "_"): n
        for n in PRESETS
    },
    **{f"qwen2_{size.replace('.', '_')}": f"qwen2.5-{size}" for size in ("0.5b", "1.5b", "7b")},
    "llama3_3_70b": "llama-3.1-70b",
    "llama4_scout_17b_16e": "llama-4-scout",
    "mistral_7b": "mistral-7b-v0.1",
    "phi4_14b": "phi-4",
    "qwen3_moe_30b_a3b": "qwen3-30b-a3b",
    "qwen3_moe_235b_a22b": "qwen3-235b-a22b",
}
"""A builder fixes the sizes of this preset. Most have its name, with underscores."""
_MODULES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), ("qkv_proj",)),
    "output_proj": ("o_proj",),
    "mlp": ("gate_proj", "up_proj", "gate_up_proj", "down_proj"),
}
"""transformers may have these names for torchtune's modules."""
_CHUNKED = ("CEWithChunkedOutputLoss", "LinearCrossEntropyLoss")
_ONE_DEVICE = re.compile(r"tune run \S*single_device|single_device\.ya?ml$")
_HEADER_RANKS = re.compile(
    r"(?m)^#.*tune run (?:--nnodes[ =]1 )?--nproc[_-]per[_-]node[ =](\d{1,4}) "
)


def detect(job: ParsedJob) -> bool:
    """Return whether the config names components, or a recipe is started with one of its own."""
    is_recipe = re.search("_(distributed|single_device)$", "".join(job.program[:1]))
    has_components = job.keys.has(_BUILDER, "tokenizer._component_")
    return has_components or bool(is_recipe and job.keys.has("config"))


def read(job: ParsedJob) -> None:
    """Fill in the draft scenario from torchtune's keys, or refuse what it would not start."""
    keys = job.keys
    keys.use(key_table("torchtune"))
    resolve_references(keys, job.launcher.variables)
    if not keys.has(_BUILDER) and keys.has("config"):
        message = "this config is not here; `tune cp NAME FILE.yaml` makes a copy to name instead"
        raise job.refusal("config", message)
    if not keys.has("optimizer._component_"):
        raise ScenarioError("this config of torchtune names no optimizer, so it does not train")
    builder = components.class_name(job, _BUILDER)
    name = re.sub(r"^q?lora_|_(base|instruct)$", "", builder.value)
    job.put("model.source", builder.derive(_PRESETS.get(name)))
    job.put_degree("tensor", keys.count("tensor_parallel_dim"))
    job.put_degree("context", keys.count("context_parallel_dim"))
    job.put_cluster(f"no preset is {builder.value or 'named'}", _size(job))
    _put_sharding(job)
    _put_weights(job, builder)
    _put_tables(job, builder)
    dtype = keys.choice(("bf16", "fp32", "fp16"), "dtype")
    keys.refuse("dtype", "torchtune stops at fp16; use bf16", dtype.value == "fp16")
    job.put("training.precision", dtype.derive("fp32" if dtype.value == "fp32" else "bf16-true"))
    _put_loss(job)
    job.put("training.micro_batch", job.in_sequences(keys.count("batch_size")))
    _put_recompute(job)
    _put_length(job)
    _put_update(job)
    job.put_if(keys.switch("enable_fp8_training"), "training.matmul_dtype", "fp8")
    if keys.is_on("run_val_every_n_steps"):
        job.put("evaluation.micro_batch", keys.count("batch_size_val", "batch_size"))


def _size(job: ParsedJob) -> LaunchSize | None:
    """Return the ranks that a config alone suggests, by its name or the command in its header."""
    document = job.keys.document
    if job.program:
        return None
    if _ONE_DEVICE.search(document.name) or _ONE_DEVICE.search(document.text):
        return LaunchSize(Entry(1, f"assumed, as {document.name} is for a single device"))
    found = _HEADER_RANKS.search(document.text)
    return found and LaunchSize(Entry(int(found[1]), f"assumed, from a comment in {document.name}"))


def _put_sharding(job: ParsedJob) -> None:
    keys, ranks = job.keys, job.draft.get("cluster.ranks")
    is_distributed = "distributed" in "".join(job.program)
    if ranks == 1 and not (is_distributed or keys.is_on("fsdp_cpu_offload")):
        job.draft.choose_framework("ddp", "derived: the recipe is for a single device")
        return
    job.draft.choose_framework("fsdp", "derived: torchtune's distributed recipes use FSDP2")
    job.put(f"{OPTIONS}reshard_after_forward", keys.switch("fsdp_reshard_after_forward"))
    job.put_if(keys.switch("fsdp_cpu_offload"), f"{OPTIONS}offload_policy", "cpu")
    if keys.is_on("custom_sharded_layers"):
        job.put(f"{OPTIONS}wrap", keys.strings("custom_sharded_layers").derive("blocks-and-ends"))
    loss = components.class_name(job, _LOSS)
    job.put_if(loss.derive("Linear" not in loss.value), f"{OPTIONS}loss_after_forward", True)
    spares = keys.switch("minimize_all_reduces")
    if spares.value:
        job.gap(spares.key, "the replicas are timed as reducing in every micro-batch", "same")
    components.put_replicas(job, "data_parallel_replicate_dim")
    saves = keys.switch(_ASYNC_SAVES)
    job.put("checkpoint.mode", saves.derive("async" if saves.value else "consolidated"))
    job.put_if(saves.derive(not saves.value), "checkpoint.save_in_turns", False)


def _put_weights(job: ParsedJob, builder: Entry) -> None:
    keys = job.keys
    parts = ("model.encoder_trainable", "model.fusion_trainable")
    for name in parts:
        if keys.is_on(name) and keys.string(name, default="").value != "frozen":
            job.gap(name, "the vision parts that this trains are not modelled", "either")
    if not builder.value.startswith(("lora_", "qlora_")):
        return
    keys.refuse(
        "tensor_parallel_dim",
        "torchtune's LoRA recipes have no tensor parallelism",
        job.degree("tensor") > 1,
    )
    named = keys.strings("model.lora_attn_modules")
    wanted = [*named.value, *["mlp"] * keys.switch("model.apply_lora_to_mlp").value]
    wanted += ["lm_head"] * keys.switch("model.apply_lora_to_output").value
    spellings = (own for name in wanted for own in (name, *_MODULES.get(name, ())))
    targets = [name for name in dict.fromkeys(spellings) if is_target(job.model, name)]
    job.put("model.lora.dropout", keys.get(Fraction, "model.lora_dropout"))
    adapters.put_lora(job, keys.count("model.lora_rank"), named.derive(targets), named.derive([]))
    in_nf4 = builder.derive(builder.value.startswith("q"))
    in_nf4 = first_enabled(keys.switch("model.quantize_base"), in_nf4)
    job.put_if(in_nf4, "model.frozen_dtype", "nf4")
    job.put_if(in_nf4, "model.double_quantization", True)


def _put_tables(job: ParsedJob, builder: Entry) -> None:
    """Put the fp32 tables of rotary positions. Most LoRA builders make one for every block."""
    name, sizes = builder.value, job.model.architecture
    if not sizes:
        return
    positions, width = sizes.max_positions or 0, sizes.head_dim
    if "qwen" in name:  # These hold each cosine and sine twice.
        width *= 2
    if "qwen2" in name:
        positions = 131072 if name.endswith("_base") else 32768
    is_shared = "lora_" not in name or re.search("llama(3_[1-3]_.+b|4)", name)
    size = 4 * positions * width * (1 if is_shared else sizes.layers)
    job.put("training.buffer_memory", builder.derive(size))


def _put_loss(job: ParsedJob) -> None:
    keys, loss = job.keys, components.class_name(job, _LOSS)
    whole = keys.get(bool | dict[str, bool], "compile")
    compiles = {
        part: keys.switch(f"compile.{part}", default=whole.value is not False)
        for part in ("model", "loss")
    }
    job.put("training.compile", whole.derive(compiles["model"].value))
    if loss.value in ("DPOLoss", "RSOLoss", "SimPOLoss"):
        has_reference = loss.value != "SimPOLoss"
        adapters.put_method(job, loss.derive("dpo"), has_pairs=True, has_reference=has_reference)
        job.put("training.loss", loss.derive("log-probs"))
        return
    job.put("training.compile_loss", whole.derive(compiles["loss"].value))
    job.put("training.loss", loss.derive("chunked" if loss.value in _CHUNKED else "full"))
    settles = ["training.loss"]
    if loss.value == "LinearCrossEntropyLoss":
        reason = "only labelled tokens get logits, and their share of a sample is unknown"
        job.gap(_LOSS, reason, "less", settled_by=settles, extremes=[{settles[0]: "fused"}])
    elif loss.value not in (*_CHUNKED, "CrossEntropyLoss"):
        job.gap(_LOSS, f"{loss.value} is simulated as cross-entropy", "either", settled_by=settles)


def _put_recompute(job: ParsedJob) -> None:
    keys, switch = job.keys, job.keys.switch(_CHECKPOINTING)
    mode = keys.choice(("full", "selective"), "ac_mode")
    if not mode.value:
        job.put("training.recompute", switch.derive("full" if switch.value else "none"))
    elif switch.value:
        job.warn(f"With both ac_mode and {_CHECKPOINTING}, torchtune recomputes nothing.")
        job.put("training.recompute", mode.derive("none"))
    elif mode.value == "selective" and keys.string("ac_option").value == "op":
        job.put("training.recompute", mode)
    else:
        every = keys.count("ac_option", default=1).value if mode.value == "selective" else 1
        job.put("training.recompute", mode.derive(1 / every if every > 1 else "full"))
    if job.draft.get("training.recompute") == "none":
        keys.refuse("enable_activation_offloading", f"torchtune needs {_CHECKPOINTING} for this")


def _put_length(job: ParsedJob) -> None:
    keys = job.keys
    packs = keys.switch("dataset.packed", "dataloader.packed")
    if (several := keys.get(object, "dataset")).value and isinstance(several.value, list):
        packs = several.derive(
            all(isinstance(d, Mapping) and d.get("packed") for d in several.value)
        )
    length = keys.count(_LENGTH)
    if packs.value:
        if not length.value:
            raise job.refusal("dataset.packed", f"torchtune needs {_LENGTH} to pack")
        trainer_run.doubt_documents(job, packs)
    job.put_length(length, _LENGTH, packs.derive("pack" if packs.value else "pad"))


def _put_update(job: ParsedJob) -> None:
    keys = job.keys
    components.put_optimizer(job, "optimizer._component_")
    if keys.string("clip_grad_norm").value not in (None, "inf"):
        job.put("optimizer.clip_norm", keys.number("clip_grad_norm"))
    if keys.switch(name := "optimizer_in_bwd").value and not job.draft.get("model.lora.rank"):
        has_steps = keys.count("gradient_accumulation_steps").value > 1
        keys.refuse(name, "torchtune cannot accumulate gradients with this", has_steps)
        keys.refuse(name, "torchtune cannot clip gradients with this", keys.has("clip_grad_norm"))
        reason = "each gradient is freed as soon as it is applied, and zsim keeps them all"
        shards = job.draft.get("sharding.shard_group") or job.data_ranks
        elements = sum(tensor.elements for tensor in job.model.tensors) // shards
        width = 4 if job.draft.get("training.precision") == "fp32" else 2
        job.gap(
            name, reason, "less", at_most=2 * width * elements
        )  # With the update's temporaries.


def write(job: ParsedJob, plan: PlannedSettings) -> None:
    """Set the keys that the plan changes."""
    keys = job.keys
    plan.write_regular_keys(keys)
    if plan.changes("training.sequence_length"):
        keys.set(plan["training.sequence_length"], _LENGTH)
    if plan.changes("training.micro_batch"):
        keys.set(max(1, plan["training.micro_batch"] // (1 + job.has_pairs)), "batch_size")
    if plan.changes("training.accumulation") and plan["training.accumulation"] > 1:
        keys.set(None, "optimizer_in_bwd")
    if plan.changes("training.recompute"):
        keys.set(plan["training.recompute"] != "none", _CHECKPOINTING)
        keys.set(None, "ac_mode", "ac_option")
        if plan["training.recompute"] == "none":
            keys.set(None, "enable_activation_offloading")
    if plan["training.compile"] != plan.original.get("training.compile"):
        keys.set(plan["training.compile"], "compile")
    if plan.changes("training.loss") and plan["training.loss"] == "chunked" and not job.has_pairs:
        keys.set(f"torchtune.modules.loss.{_CHUNKED[0]}", _LOSS)
    components.write_optimizer(job, plan, "optimizer._component_")
    if plan["sharding.framework"] == "fsdp":
        _write_sharding(job, plan)
    if plan.changes("sharding.framework"):
        kind = "distributed" if plan["sharding.framework"] == "fsdp" else "single_device"
        job.launch_notes.append(f"Start it with the recipe whose name ends in {kind}.")


def _write_sharding(job: ParsedJob, plan: PlannedSettings) -> None:
    keys = job.keys
    if plan.changes(f"{OPTIONS}offload_policy"):
        keys.set(plan.option("offload_policy") == "cpu", "fsdp_cpu_offload")
    if plan.changes(f"{OPTIONS}reshard_after_forward"):
        keys.set(plan.option("reshard_after_forward") is not False, "fsdp_reshard_after_forward")
    if plan.changes(f"{OPTIONS}wrap"):
        has_ends = plan.option("wrap") == "blocks-and-ends"
        keys.set(["tok_embeddings", "output"] if has_ends else None, "custom_sharded_layers")
    if plan.changes("checkpoint.mode"):
        keys.set(plan["checkpoint.mode"] == "async" or None, _ASYNC_SAVES)
    if plan.changes("parallel.context"):
        keys.set(plan["parallel.context"], "context_parallel_dim")
    if plan.changes("parallel.tensor") and keys.has("tensor_parallel_plan"):
        keys.set(plan["parallel.tensor"], "tensor_parallel_dim")
    if plan.changes("parallel.", "cluster.ranks", "sharding.shard_group"):
        components.write_replicas(job, plan, "data_parallel_replicate_dim")
        keys.set(None, "data_parallel_shard_dim")


def _imposed(request: Request) -> Overrides | None:
    """Tensor parallelism needs a `tensor_parallel_plan`, and no recipe replicates the model."""
    lacks_plan = request.dims.tensor > 1 and request.job.settings.parallel.tensor == 1
    return None if lacks_plan or (request.framework == "ddp" and request.data_ranks > 1) else {}


TOOL = Tool(
    name="torchtune",
    detect=detect,
    read=read,
    write=write,
    frameworks=("fsdp", "ddp"),
    degrees=("tensor", "context"),
    losses=("chunked",),
    imposes=_imposed,
)
