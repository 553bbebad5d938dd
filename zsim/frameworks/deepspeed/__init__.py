"""DeepSpeed's ZeRO, configured by the user's own ds_config.

Start at `Stage1And2Hooks` in `hooks.py`, or at `Stage3Hooks` in `hooks_stage3.py`. Both stand on
`DeepSpeedEngine`, which lays out the state. This file chooses the hooks by the config's stage.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from zsim.frameworks.deepspeed.checkpoints import FORMATS
from zsim.frameworks.deepspeed.config import (
    batch_moved_to_training,
    configure,
    stated_ds_config,
    usual_name,
)
from zsim.frameworks.deepspeed.hooks import EngineAllReduceHooks, FlatEngine, Stage1And2Hooks
from zsim.frameworks.deepspeed.hooks_stage3 import Stage3Hooks
from zsim.frameworks.deepspeed.options import BATCH_KEYS, DeepSpeedConfig
from zsim.frameworks.framework import (
    GRADIENT_BYTES,
    Change,
    Choice,
    Framework,
    Guarantees,
    Relief,
    SearchSpace,
    StatedOptions,
)
from zsim.io.units import MIB
from zsim.job.job import Job
from zsim.job.layout import Layout
from zsim.mesh import ParallelDims
from zsim.parallel.conventions import Conventions
from zsim.scenario.options import KEY
from zsim.training.hooks import Hooks


def _build_hooks(job: Job) -> Hooks:
    zero, precision = job.options.zero_optimization, job.precision
    wide_gradients = (precision.parameter, precision.gradient) == ("bf16", "fp32")
    if zero.stage == 3:
        return Stage3Hooks(job)
    uses_bf16_optimizer = zero.stage == 1 and wide_gradients and not zero.offloads_optimizer
    hooks = Stage1And2Hooks if zero.stage and not uses_bf16_optimizer else EngineAllReduceHooks
    return hooks(FlatEngine(job))


def _fixes(layout: Layout) -> Iterator[Change]:
    zero, stated = f"{KEY}.zero_optimization", bool(layout.job.settings.sharding.options)
    deeper = range(layout.zero_stage + 1, 4)
    yield from ({f"{zero}.stage" if stated else "sharding.stage": stage} for stage in deeper)
    if not stated:  # Without a config there is nothing to add the offload to.
        on_host, dtype = {"device": "cpu"}, layout.job.precision.parameter
        half = {} if dtype == "fp32" else {dtype: {"enabled": True}}
        for more in ({}, {"offload_param": on_host}):
            section = {"stage": 3, "offload_optimizer": on_host, **more}
            yield {"sharding.stage": 3, KEY: half | {"zero_optimization": section}}
        return
    if not layout.job.options.zero_optimization.offloads_optimizer:
        yield {f"{zero}.offload_optimizer.device": "cpu"}
    if layout.shards_parameters:
        yield {f"{zero}.offload_param.device": "cpu"}
    else:
        devices = {f"{zero}.offload_{state}.device": "cpu" for state in ("optimizer", "param")}
        yield {f"{zero}.stage": 3} | devices


def _reliefs(choice: Choice, job: Job) -> Iterator[Relief]:
    optimizer, parameters = (
        (f"{KEY}.zero_optimization.offload_{state}.device", "cpu")
        for state in ("optimizer", "param")
    )
    zero = getattr(job.options, "zero_optimization", None)
    if not (has_it := zero and zero.offloads_optimizer):
        yield Relief("optimizer offload", (optimizer,), offloads=True)
    if choice.stage == 3 and not (zero and zero.offload_param.device != "none"):
        yield Relief("parameter offload", (optimizer, parameters), offloads=not has_it)


def _planned_options(choice: Choice, _: ParallelDims, job: Job) -> StatedOptions:
    """Return the job's own ds_config, if it has one, with only the searched keys changed."""
    own: StatedOptions = {}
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


def _without(section: Mapping[str, Any], keys: Iterable[str]) -> StatedOptions:
    """Return the section without these keys, however they are spelt."""
    dropped = set(map(usual_name, keys))
    return {key: value for key, value in section.items() if usual_name(key) not in dropped}


def _guarantees(choice: Choice, _: ParallelDims, job: Job) -> Guarantees:
    if job.settings.sharding.framework != "deepspeed":
        return Guarantees(state_on_device=True, meets=choice.stage > 1)
    zero = job.options.zero_optimization
    offloads = zero.offloads_optimizer or zero.offload_param.device != "none"
    return Guarantees(state_on_device=not offloads, meets=choice.stage > 1)


FRAMEWORK = Framework(
    name="deepspeed",
    follows="DeepSpeed 0.20.3",
    options=DeepSpeedConfig,
    build_hooks=_build_hooks,
    checkpoints=FORMATS,
    conventions=lambda *_: Conventions(degrees=("context",), exchanges=("all-to-all",)),  # Ulysses
    casting="at start-up",
    compiles=False,  # No measured run shows that it gains under DeepSpeed's hooks.
    configure=configure,
    fixes=_fixes,
    batch_in_training=batch_moved_to_training,
    search_space=SearchSpace(
        stages=(1, 2, 3),
        options=_planned_options,
        reliefs=_reliefs,
        guarantees=_guarantees,
        buckets=(100 * MIB, 1000 * MIB),
    ),
)
