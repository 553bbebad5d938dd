"""What each framework offers a plan, and how a choice is written in its own options."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from zsim.frameworks.deepspeed.keys import BATCH_KEYS
from zsim.frameworks.deepspeed.reading import stated_ds_config, usual_name
from zsim.frameworks.job import Job
from zsim.units import MIB

Options = dict[str, Any]
_HALF = 2


class Choice(NamedTuple):
    framework: str
    stage: int
    partition: Any
    shard_group: int
    bucket_size: int | None
    """In bytes of 16-bit gradients."""
    variant: str


@dataclass(frozen=True)
class Offer:
    stages: tuple[int, ...]
    options: Callable[[Choice, Job], Options]
    partitions: tuple[str | None, ...] = (None,)
    """None is the framework's own."""
    buckets: tuple[int, ...] = (25 * MIB, 200 * MIB)
    hybrid: bool = False
    variants: tuple[str, ...] = ("",)

    def section(self, choice: Choice, job: Job) -> Options:
        keys = ("framework", "stage", "partition", "shard_group")
        stated = {key: value for key in keys if (value := getattr(choice, key)) is not None}
        return stated | {"options": self.options(choice, job)}


def _ddp(choice: Choice, _: Job) -> Options:
    return {"gradient_as_bucket_view": True, "bucket_cap_mb": (choice.bucket_size or 0) / MIB}


def _torch_zero(choice: Choice, job: Job) -> Options:
    return _ddp(choice, job) | {"parameters_as_bucket_view": True}


def _fsdp(choice: Choice, _: Job) -> Options:
    return {"reshard_after_forward": False} if choice.variant else {}


def _deepspeed(choice: Choice, job: Job) -> Options:
    """The job's own ds_config, if it has one, with only the searched keys changed."""
    own: Options = {}
    if job.settings.sharding.framework == "deepspeed":
        own, _ = stated_ds_config(job.settings.sharding.options, job.folder)
    elements = (choice.bucket_size or 0) // _HALF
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


def _without(section: Mapping[str, Any], keys: Iterable[str]) -> Options:
    """However each is spelt."""
    dropped = set(map(usual_name, keys))
    return {key: value for key, value in section.items() if usual_name(key) not in dropped}


def _megatron(choice: Choice, job: Job) -> Options:
    options = {"overlap_grad_reduce": True, "bucket_size": (choice.bucket_size or 0) // _HALF}
    slices = choice.partition in (None, "bucket-slice") and job.settings.optimizer.name != "muon"
    return options | {"use_distributed_optimizer": slices, "overlap_param_gather": slices}


OFFERS = {
    "fsdp": Offer((3,), _fsdp, buckets=(), hybrid=True, variants=("", "no reshard")),
    "deepspeed": Offer((1, 2, 3), _deepspeed, buckets=(100 * MIB, 1000 * MIB)),
    "megatron": Offer((1,), _megatron, buckets=(100 * MIB, 400 * MIB), hybrid=True),
    "torch-zero": Offer((1,), _torch_zero, partitions=("greedy", "balanced")),
    "ddp": Offer((0,), _ddp),
    "generic": Offer(
        (0, 1, 2, 3),
        lambda c, _: {"bucket_size": c.bucket_size},
        ("slice", "balanced", "hybrid"),
        hybrid=True,
    ),
}
