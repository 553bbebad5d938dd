"""What DeepSpeed offers a search for plans."""

from collections.abc import Iterable, Mapping
from typing import Any

from zsim.frameworks.deepspeed.keys import BATCH_KEYS
from zsim.frameworks.deepspeed.reading import stated_ds_config, usual_name
from zsim.frameworks.framework import GRADIENT_BYTES, Choice, Guarantees, SearchSpace, Stated
from zsim.io.units import MIB
from zsim.job.job import Job
from zsim.mesh import ParallelDims


def _options(choice: Choice, _: ParallelDims, job: Job) -> Stated:
    """The job's own ds_config, if it has one, with only the searched keys changed."""
    own: Stated = {}
    if job.settings.sharding.framework == "deepspeed":
        own, _notes = stated_ds_config(job.settings.sharding.options, job.folder)
    elements = (choice.bucket_size or 0) // GRADIENT_BYTES
    searched = {"stage": choice.stage, "reduce_bucket_size": elements}
    if choice.stage == 3:
        searched["stage3_prefetch_bucket_size"] = elements
    own_zero = next((v for k, v in own.items() if usual_name(k) == "zero_optimization"), None)
    zero = _without(own_zero if isinstance(own_zero, Mapping) else {}, searched) | searched
    if "overlap_comm" not in map(usual_name, zero):
        zero["overlap_comm"] = True
    kept = _without(own, ("zero_optimization", *BATCH_KEYS)) | {"zero_optimization": zero}
    precision = job.settings.training.precision
    if (dtype := precision.parameter if precision else "bf16") != "fp32":
        key = next((k for k in kept if usual_name(k) == dtype), dtype)
        kept[key] = {**(kept.get(key) or {}), "enabled": True}
    return kept | {"gradient_clipping": job.settings.optimizer.clip_norm or 0}


def _without(section: Mapping[str, Any], keys: Iterable[str]) -> Stated:
    """However each is spelt."""
    dropped = set(map(usual_name, keys))
    return {key: value for key, value in section.items() if usual_name(key) not in dropped}


def _guarantees(_: Choice, __: ParallelDims, job: Job) -> Guarantees:
    if job.settings.sharding.framework != "deepspeed":
        return Guarantees(state_on_device=True)
    zero = job.options.zero_optimization
    return Guarantees(
        state_on_device=not zero.offloads_optimizer and zero.offload_param.device == "none"
    )


SEARCH_SPACE = SearchSpace(
    stages=(1, 2, 3), options=_options, guarantees=_guarantees, buckets=(100 * MIB, 1000 * MIB)
)
