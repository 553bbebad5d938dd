"""This module reads and writes TRL's recipes, its commands, and scripts that use its trainers."""

import re
from dataclasses import replace

from zsim.io.errors import ScenarioError
from zsim.jobfiles.draft import Entry
from zsim.jobfiles.keys import Keys
from zsim.jobfiles.launchers import passed_on_size
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings
from zsim.jobfiles.table import KeyTable, key_table
from zsim.jobfiles.tools import (
    adapters,
    generation,
    trainer,
    trainer_core,
    trainer_run,
    trl_trainers,
)
from zsim.jobfiles.tools.trl_trainers import TRAINERS, Trainer
from zsim.scenario.cluster import DeviceSection

_ONLY_IN_TRL = (
    *trl_trainers.KEYS,
    *("use_peft", "dataset_num_proc", "accelerate_config", "padding_free", "model_init_kwargs"),
)
_RUNS_CUDNN = re.compile(r"\bg?[hb](?:[1238]00|20)\b", re.IGNORECASE)
"""These GPUs have compute capability 9 or 10."""
_LENGTHS = ("max_length", "model_max_length", "block_size")
_DTYPE = ("dtype", "torch_dtype")
_LIGER_LOSS = "liger_kernel_config.fused_linear_cross_entropy"
_PROMPT = _COMPLETION = 512
"""These are GRPO's limits, the first in the releases that cut prompts."""
_LOADING_KEYS = {
    *(*_DTYPE, "attn_implementation", "use_kernels", "revision", "token"),
    *("trust_remote_code", "use_cache", "cache_dir", "low_cpu_mem_usage", "local_files_only"),
}
"""These keys of `model_init_kwargs` are read or harmless."""


def _runs_trl(job: ParsedJob) -> bool:
    """Return whether the program is one of TRL's own."""
    return any("trl" in re.split(r"[./]", word) for word in job.program)


def _table(job: ParsedJob) -> KeyTable:
    """Return TRL's table. Any other script, as a recipe may have, can add keys of its own."""
    table = key_table("trl")
    if _runs_trl(job):
        return table
    keys = dict(key_table("trainer_script").keys)
    for name, key in table.keys.items():  # A key that both have keeps the spellings of both.
        others = (keys[name].name, *keys[name].aliases) if name in keys else ()
        keys[name] = replace(key, aliases=(*key.aliases, *others))
    return replace(table, keys=keys, unknown_keys="own")


def _is_older(job: ParsedJob) -> bool:
    """Return whether the job has a key that TRL 1.20 on transformers 5.27 no longer takes."""
    return any(name in job.keys.statements for name in key_table("trl").retired)


def read(job: ParsedJob) -> None:
    """Fill in the draft scenario from TRL's keys."""
    keys, method = job.keys, trl_trainers.trainer_of(job)
    keys.use(_table(job))
    job.put_cluster(job.put_model("model_name_or_path", "model_name"), passed_on_size(keys))
    kind, loading = TRAINERS[method.value], _loading_keys(job)
    generation.find_engine(job, method.value, generation.TRL)
    adapters.put_head(job, method.derive(kind.labels))
    _put_adapters(job, kind)
    has_penalty = method.value in ("grpo", "gmpo") and keys.is_on("beta")
    adapters.put_method(job, method, kind.has_pairs, kind.has_reference or has_penalty)
    _put_loss(job, method, kind)
    arguments = trainer_core.standard_arguments(job)
    if not arguments.half.value and not keys.has("bf16", "no_bf16"):
        arguments = replace(arguments, half=Entry("bf16", "assumed, as TRL does without bf16"))
    if job.draft.get("model.frozen_dtype") and arguments.half.value == "bf16":
        job.draft.put("model.lora.dtype", "bf16", "derived: TRL casts QLoRA's adapters")
    job.put("training.attention", trainer_core.attention_of(loading))
    dtype = trainer.loaded_dtype(job, loading if loading.has(*_DTYPE) else keys, *_DTYPE)
    hub = trainer.uses_hub_kernels(job)
    if loading.has("use_kernels") and not (wanted := loading.switch("use_kernels")).value:
        hub = wanted
    trainer.put_training(job, arguments, dtype, hub)
    job.put("training.loss", Entry("full", "assumed, as TRL does"))
    _put_length(job, method, kind)
    if job.has_engine:
        _put_rollout(job, method)
    if not method.is_stated:
        _doubt_trainer(job)


def _put_rollout(job: ParsedJob, method: Entry) -> None:
    """Put the RL step, with the defaults that differ between TRL's trainers."""
    usual = {
        "num_generations": 2 if method.value == "rloo" else 8,
        "max_completion_length": _COMPLETION,
    }
    table = job.keys.table or key_table("trl")
    own = {name: replace(table.keys[name], default=value) for name, value in usual.items()}
    job.keys.use(replace(table, keys={**table.keys, **own}))
    generation.put_trainer_rollout(job, generation.TRL)


def _loading_keys(job: ParsedJob) -> Keys:
    """Return the keys of `model_init_kwargs`, which win over TRL's own."""
    if not job.keys.has("model_init_kwargs"):
        return Keys(job.keys.document)
    loading = job.keys.section("model_init_kwargs", job.files)
    for name in loading.statements:
        if name not in _LOADING_KEYS and "." not in name and loading.has(name):
            job.gap(f"model_init_kwargs.{name}", "zsim loads the model without this", "either")
    return loading


def _put_adapters(job: ParsedJob, kind: Trainer) -> None:
    keys = job.keys
    if not _runs_trl(job) and "use_peft" not in keys.statements and keys.has("use_lora", "bits"):
        trainer.put_script_adapters(job, keys.switch("use_lora"))
        return
    if keys.switch("use_peft").value:
        disabled = keys.switch("disable_dropout", default=kind.disables_dropout)
        job.put_if(disabled, "model.lora.dropout", 0.0)
        targets = keys.strings("lora_target_modules", default=adapters.default_targets(job))
        saved, dropout = keys.strings("lora_modules_to_save"), keys.number("lora_dropout").value
        adapters.put_lora(job, keys.count("lora_r", "lora_rank"), targets, saved, dropout)
    adapters.put_quantization(job, adapters.loaded_bits(job), keys.switch("use_bnb_nested_quant"))


def _put_loss(job: ParsedJob, method: Entry, kind: Trainer) -> None:
    """Put the loss, unless Trainer's keys for Liger or label smoothing decide it."""
    keys, is_sft, is_older = job.keys, method.value == "sft", _is_older(job)
    if kind.labels:
        job.put("training.loss", method.derive("full"))
    elif is_sft and (is_older or keys.is_on("label_smoothing_factor")):
        if not is_older:
            job.gap("label_smoothing_factor", "the second forward pass is not timed", "same")
    elif kind.is_tiled and not is_older:
        job.draft.put("training.loss", "tiled", "assumed, as TRL 1.20 does")
        if keys.is_on("use_liger_kernel") and keys.is_on(_LIGER_LOSS):
            raise ScenarioError(
                "TRL 1.20 refuses this, since it tiles the loss itself", _LIGER_LOSS
            )
    else:
        liger = keys.switch("use_liger_loss")
        job.put("training.loss", liger.derive("fused" if liger.value else "log-probs"))
    is_fused = keys.is_on("use_liger_loss") or (is_sft and keys.is_on("use_liger_kernel"))
    if is_older and kind.is_tiled and not is_fused:
        job.gap(
            next(job.retired_keys()),
            "only older releases have this key, so the loss is taken to hold all logits as theirs "
            "does; TRL 1.20 needs less",
            "less",
            settled_by=["training.loss"],
            extremes=[{"training.loss": "tiled"}],
        )
    elif method.value in ("orpo", "cpo"):
        reason = f"{method.value} adds a second loss over the chosen answers' logits"
        bound = [{"training.loss": "smoothed"}]
        job.gap(method.value, reason, "more", settled_by=["training.loss"], extremes=bound)


def _put_length(job: ParsedJob, method: Entry, kind: Trainer) -> None:
    keys, batching = job.keys, Entry("pad", "assumed, as TRL does without packing")
    if kind.completes_prompts:
        prompt = keys.count("max_prompt_length", default=_PROMPT)
        answer = keys.count("max_completion_length", default=_COMPLETION)
        length = answer.derive(prompt.value + answer.value)
        job.put_length(length, "max_completion_length", batching)
        return
    length = keys.count(*_LENGTHS)
    if not length.is_stated and "max_length" in keys.statements:
        length = Entry(None, "read")
    is_sft = method.value in ("sft", "gkd", "gold")
    # TRL 1.20's DPO falls back to padding.
    if (free := keys.switch("padding_free")).value and (is_sft or _is_older(job)):
        batching = free.derive("padding-free")
    if (packing := keys.switch("packing")).value and is_sft:
        batching = packing.derive("pack")
        if keys.string("packing_strategy").value == "wrapped":
            job.put("data.packing", packing.derive("stream"))
    job.put_length(length, "max_length", batching)
    _put_pad_multiple(job, is_sft)


def _put_pad_multiple(job: ParsedJob, is_sft: bool) -> None:
    """Put the stated multiple, or SFT's own under SDPA on the GPUs where cuDNN runs it."""
    stated = job.keys.find("pad_to_multiple_of")
    if stated and str(stated.value).lower() != "auto":
        job.put("data.pad_multiple", job.keys.count("pad_to_multiple_of"))
    elif is_sft and job.draft.get("training.attention") in (None, "flash"):
        device = str(job.draft.get("cluster.device") or DeviceSection().preset)
        if _RUNS_CUDNN.search(device):
            job.put("data.pad_multiple", Entry(128, "derived: TRL's choice under SDPA on this GPU"))


def _doubt_trainer(job: ParsedJob) -> None:
    draft = job.draft
    reference = "model.lora.reference_pass" if draft.get("model.lora.rank") else "model.reference"
    job.gap(
        "trainer",
        "nothing in the recipe says which trainer it is for, so SFT is taken, and not DPO",
        "more",
        settle="Write its command into a comment, as in `# trl sft --config FILE`.",
        settled_by=["training.micro_batch", reference],
        extremes=[{"training.micro_batch": 2 * draft.get("training.micro_batch"), reference: True}],
    )


def write(job: ParsedJob, plan: PlannedSettings) -> None:
    """Set the keys that the plan changes."""
    keys = job.keys
    keys.use(_table(job))
    generation.write_rollout(job, plan, generation.TRL)
    if plan.changes("training.sequence_length") and not job.has_engine:
        keys.set(plan["training.sequence_length"], *_LENGTHS)
    if not plan.original:
        _write_trainer(job, plan)
    if lora := plan.lora:
        if plan.changes("model."):
            keys.set(True, "use_peft")
            keys.set(lora.rank, "lora_r", "lora_rank")
            keys.set(lora.dropout, "lora_dropout")
            keys.set(list(lora.targets), "lora_target_modules")
            keys.set(list(lora.target_parameters) or None, "lora_target_parameters")
            keys.set(list(lora.modules_to_save) or None, "lora_modules_to_save")
        for name, dtype in (("load_in_4bit", "nf4"), ("load_in_8bit", "int8")):
            if (is_used := plan.frozen_dtype == dtype) != keys.is_on(name):
                keys.set(is_used or None, name)
    trainer_run.write_batching(job, plan, {"pack": "packing", "padding-free": "padding_free"})
    trainer.write_training(job, plan, loads_fp32=True)


def _write_trainer(job: ParsedJob, plan: PlannedSettings) -> None:
    """Choose a new script's trainer, by the plan's head and reference model."""
    name = "reward" if plan.has_head else "dpo" if plan["model.reference"] else "sft"
    job.variables.set(name, "TRAINER")
    job.has_pairs = TRAINERS[name].has_pairs
    job.keys.set(name == "sft" or None, "packing")


def detect(job: ParsedJob) -> bool:
    """Return whether the job runs TRL, has its keys, or is a recipe with Trainer's."""
    keys = job.keys
    if not trainer.detect(job):
        return False
    if _runs_trl(job) or keys.has(*_ONLY_IN_TRL):
        return True
    is_recipe = keys.document.syntax == "yaml" or trl_trainers.named_by_program(job) is not None
    return is_recipe and not keys.has(*_LENGTHS[1:])


TOOL = replace(
    trainer.TOOL,
    name="TRL",
    detect=detect,
    read=read,
    write=write,
    losses=("tiled",),
    fine_tunes=True,
    blank=("train.sh", f"export TRAINER=sft\n{trainer.LAUNCH} -m trl.scripts.$TRAINER\n"),
)
OLDER = replace(
    TOOL, detect=lambda job: detect(job) and _is_older(job), losses=trainer.TOOL.losses, blank=None
)
"""Older releases leave the loss to transformers, or to Liger."""
