"""A plan in its framework's own words."""

from typing import Any

from zsim.frameworks.deepspeed.reading import stated_ds_config
from zsim.result.outcome import Outcome


def launch_settings(outcome: Outcome) -> tuple[str, dict[str, Any]]:
    """A file's name and content: a ds_config, or keyword arguments."""
    layout, job = outcome.layout, outcome.job
    stated = outcome.scenario.settings.sharding.options
    training, framework = job.settings.training, job.settings.sharding.framework
    if framework == "deepspeed":
        config, _ = stated_ds_config(stated, job.folder)
        return "ds_config.json", config | {
            "train_micro_batch_size_per_gpu": training.micro_batch,
            "gradient_accumulation_steps": training.accumulation,
            "train_batch_size": job.global_batch,
        }
    copies, precision = layout.replica_group.size, job.workload.precision
    implied: dict[str, dict[str, Any]] = {
        "fsdp": {
            "mesh_shape": [copies, layout.shard_group.size],
            "param_dtype": precision.parameter,
            "reduce_dtype": precision.gradient,
        },
        "megatron": {
            "num_distributed_optimizer_instances": copies,
            "grad_reduce_in_fp32": precision.gradient == "fp32",
        },
    }
    return "keyword_arguments.json", implied.get(framework, {}) | dict(stated)
