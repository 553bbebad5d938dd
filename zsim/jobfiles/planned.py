"""This module flattens a plan's settings, to write them and compare them with a job file's."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zsim.frameworks.registry import framework_of
from zsim.io.schema import parse
from zsim.job.job import Job
from zsim.jobfiles.draft import Draft
from zsim.jobfiles.keys import Keys
from zsim.model.presets import PRESETS
from zsim.model.readers import hub
from zsim.model.readers.config import read_adapter_config
from zsim.model.tensors import elements_of
from zsim.model.transforms.lora import Lora
from zsim.scenario.loading import setting_at

Values = dict[str, Any]
OPTIONS = "sharding.options."
_RECOMPUTE_NAMES: dict[str | float, str] = {0: "none", 1: "full"}
_REDUNDANT_OPTIONS = {
    "deepspeed": (
        *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
        *("bf16", "fp16", "gradient_clipping", "optimizer"),
    ),
    "megatron": (
        *("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"),
        *("virtual_pipeline_model_parallel_size", "expert_model_parallel_size", "cp_comm_type"),
        *("expert_tensor_parallel_size", "sequence_parallel", "tp_comm_overlap"),
        *("num_distributed_optimizer_instances", "use_distributed_optimizer"),
        *("grad_reduce_in_fp32", "recompute_method", "recompute_num_layers"),
        *("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"),
        *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"),
    ),
    "fsdp": ("param_dtype",),
}
"""The effect of these options shows in another key."""


@dataclass(frozen=True)
class PlannedSettings:
    """A tool's writer must express these settings. Index them by dotted scenario key."""

    job: Job
    values: Values
    original: Values
    """These are the settings of the user's job file, or empty for a new file."""

    def __getitem__(self, key: str) -> Any:
        return self.values.get(key)

    def option(self, name: str) -> Any:
        """Return a value of `sharding.options`, or None."""
        return self.values.get(OPTIONS + name)

    def changes(self, *prefixes: str) -> bool:
        """Return whether a key with one of these prefixes must be written."""
        keys = (key for key in self.values | self.original if key.startswith(prefixes))
        return not self.original or any(self.values.get(k) != self.original.get(k) for k in keys)

    def write_regular_keys(self, keys: Keys) -> None:
        """Set each changed key that stands for a scenario key as it is."""
        for key in keys.table.regular if keys.table else ():
            if key.setting in self.values and self.changes(key.setting):
                keys.set(self[key.setting], key.name)

    def changed_setting(self, draft: Draft, key: str, default: Any = None) -> Any:
        """Return the value of a key outside `values`, if the user's file has another."""
        value, stated = setting_at(self.job.settings, key), draft.get(key)
        return value if self.original and value != (default if stated is None else stated) else None

    def fuses(self, kernel: str) -> bool:
        """Return whether the plan fuses this kernel, apart from what `compile` does."""
        workload = self.job.workload
        return workload.kernels == "fused" and kernel not in workload.eager_kernels

    @property
    def data_ranks(self) -> int:
        """Return the data-parallel size."""
        split = self["parallel.tensor"] * self["parallel.pipeline"] * self["parallel.context"]
        return int(self["cluster.ranks"] // split)

    @property
    def model_name(self) -> str:
        """Return a Hub name or a path, or a placeholder for a model that has neither."""
        source = base_model(self.job)
        if not isinstance(source, str | Path):
            return "YOUR_MODEL"
        if (path := self.job.folder / source).exists():
            return str((path.parent if path.name == "config.json" else path).resolve())
        preset = PRESETS.get(str(source).lower())
        return preset.hub if preset else str(source).removeprefix(hub.PREFIX)

    @property
    def lora(self) -> Lora | None:
        """Return the LoRA settings, if the model has adapters."""
        stated = self._adapter_keys.get("lora")
        if isinstance(stated, str):
            path = self.job.folder / stated
            return read_adapter_config(path / "adapter_config.json" if path.is_dir() else path)[0]
        return None if stated is None else parse(Lora, stated)

    @property
    def frozen_dtype(self) -> str | None:
        """Return the dtype of the frozen weights, if the scenario states one."""
        return self._adapter_keys.get("frozen_dtype")

    @property
    def has_head(self) -> bool:
        """Return whether the model is a classifier or a reward model."""
        return bool(self._adapter_keys.get("head"))

    @property
    def _adapter_keys(self) -> Mapping[str, Any]:
        model = self.job.settings.model
        return model if isinstance(model, Mapping) and "source" in model else {}

    @property
    def blocks(self) -> int:
        """Return the number of transformer blocks."""
        return len(self.job.model.layers)


def base_model(job: Job) -> Any:
    """Return the scenario's `model` without its adapters."""
    model = job.settings.model
    return model["source"] if isinstance(model, Mapping) and "source" in model else model


def is_fine_tuning(job: Job) -> bool:
    """Return whether the job has adapters, frozen weights, a reference model or another head."""
    model = job.settings.model
    has_more = isinstance(model, Mapping) and bool(model.get("reference") or model.get("head"))
    return has_more or bool(job.model.frozen)


def flat_settings(job: Job) -> Values:
    """Return the settings that have an effect in this job by dotted key, defaults included."""
    settings, workload, sharding = job.settings, job.workload, job.settings.sharding
    training, parallel = settings.training, settings.parallel
    shard_ranks = job.cluster.ranks // (parallel.tensor * parallel.pipeline)
    options = job.options.model_dump(exclude=set(_REDUNDANT_OPTIONS.get(sharding.framework, ())))
    values = {
        "model.parameters": elements_of(job.model.tensors),
        "model.trainable": elements_of(job.model.trainable),
        "model.reference": bool(job.model.reference),
        "cluster.ranks": job.cluster.ranks,
        "cluster.ranks_per_node": job.cluster.ranks_per_node,
        **_parallel_values(job),
        **_rl_values(job),
        "training.sequence_length": job.length_limit,
        "training.micro_batch": training.micro_batch,
        "training.accumulation": training.accumulation,
        "training.precision": job.workload.precision.name,
        "training.recompute": _RECOMPUTE_NAMES.get(training.recompute, training.recompute),
        "training.attention": training.attention,
        "training.kernels": workload.kernels,
        "training.eager_kernels": tuple(sorted(workload.eager_kernels))
        if workload.kernels == "fused" and not workload.compile
        else (),
        "training.loss": workload.loss,
        "training.compile": training.compile,
        "training.compile_loss": None
        if workload.compile_loss == workload.compile
        else workload.compile_loss,
        "training.matmul_dtype": training.matmul_dtype,
        "optimizer.name": settings.optimizer.name,
        "optimizer.implementation": settings.optimizer.implementation,
        "optimizer.clip_norm": settings.optimizer.clip_norm,
        "sharding.framework": sharding.framework,
        "checkpoint.mode": settings.checkpoint.mode
        or next(iter(framework_of(settings).checkpoints)),
        **_dotted(options, OPTIONS),
    }
    if sharding.framework == "megatron":
        is_distributed = job.options.use_distributed_optimizer
        is_sharded = sharding.stage != 0 if is_distributed is None else is_distributed
        values["sharding.stage"] = int(is_sharded)
        shard_ranks = shard_ranks if is_sharded else 1
    if sharding.framework != "ddp" and (sharding.shard_group or shard_ranks) < shard_ranks:
        values["sharding.shard_group"] = sharding.shard_group
    return {key: value for key, value in values.items() if key not in _inactive_options(job)}


def _rl_values(job: Job) -> Values:
    if not (rl := job.settings.rl):
        return {}
    derived = {"engine": {"max_sequences", "max_length"}, "sync": {"gather", "bucket"}}
    own = rl.model_dump(exclude={**derived, "prompt_lengths": True, "response_lengths": True})
    own["offload"] = tuple(sorted(rl.offload))
    return _dotted(own, "rl.") | {
        "rl.prompt_lengths.max": rl.prompt_lengths.max,
        "rl.response_lengths.max": rl.response_lengths.max,
        "training.micro_batch_tokens": job.settings.training.micro_batch_tokens,
    }


def _parallel_values(job: Job) -> Values:
    parallel = job.settings.parallel
    values: Values = {
        name: getattr(parallel, name) for name in ("tensor", "context", "pipeline", "expert")
    }
    if parallel.tensor > 1:
        values |= {
            "sequence": parallel.sequence is not False,
            "tensor_overlap": parallel.tensor_overlap,
        }
    if parallel.context > 1:
        values["context_exchange"] = job.workload.split.context_exchange
    if any(tensor.is_expert for tensor in job.model.tensors):
        values["expert_tensor"] = job.workload.split.dims.expert_tensor
    if parallel.pipeline > 1:
        layers = job.pipeline.blocks
        values |= {"schedule": parallel.schedule, "layers": layers}
        values["virtual_stages"] = job.pipeline.chunks
    return {f"parallel.{name}": value for name, value in values.items()}


def _inactive_options(job: Job) -> set[str]:
    parallel, inactive = job.settings.parallel, set()
    if job.settings.training.accumulation == 1 or parallel.pipeline > 1:
        inactive |= {"requires_gradient_sync", "no_sync"}
    if job.pipeline.chunks == 1:
        inactive |= {"overlap_p2p_comm", "align_param_gather", "microbatch_group_size_per_vp_stage"}
    if parallel.pipeline == 1:
        inactive.add("align_grad_reduce")
    if parallel.tensor == 1:
        inactive.add("loss_parallel")
    if parallel.pipeline == 1:
        inactive.add("n_microbatches")
    if parallel.expert == 1:
        inactive.add("deepep")
    if job.data_group.size > 1:
        inactive.add("wrap_one_rank")
    elif not getattr(job.options, "wrap_one_rank", True):
        inactive |= {"reshard_after_forward", "offload_policy"}
    if job.workload.recompute == "none":
        inactive |= {"early_stop", "checkpoint_submodules"}
    return {OPTIONS + name for name in inactive}


def _dotted(data: Mapping[str, Any], prefix: str) -> Values:
    flat: Values = {}
    for key, value in data.items():
        flat |= (
            _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat
