"""What each framework offers a plan, and how a choice is written in its own options."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from zsim.frameworks.deepspeed.keys import BATCH_KEYS
from zsim.frameworks.deepspeed.reading import stated_ds_config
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
    precision = job.settings.training.precision
    dtype = precision.parameter if precision else "bf16"
    elements = (choice.bucket_size or 0) // _HALF
    zero = {"stage": choice.stage, "reduce_bucket_size": elements, "overlap_comm": True}
    if choice.stage == 3:
        zero["stage3_prefetch_bucket_size"] = elements
    kept = {}
    if (
        job.settings.sharding.framework == "deepspeed"
    ):  # Its optimizer, schedule, logging and so on.
        own, _ = stated_ds_config(job.settings.sharding.options, job.folder)
        kept = {k: v for k, v in own.items() if k not in ("zero_optimization", *BATCH_KEYS)}
    key = "bfloat16" if dtype == "bf16" and "bfloat16" in kept else dtype
    switch = {} if dtype == "fp32" else {key: {**(kept.get(key) or {}), "enabled": True}}
    clip = job.settings.optimizer.clip_norm or 0
    return kept | {"zero_optimization": zero, **switch, "gradient_clipping": clip}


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
