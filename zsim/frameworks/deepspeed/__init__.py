"""DeepSpeed's ZeRO, configured by the user's own ds_config."""

from collections.abc import Iterator

from zsim.checkpointing import formats
from zsim.frameworks.deepspeed.config import batch_moved_to_training, configure
from zsim.frameworks.deepspeed.flat import EngineAllReduceHooks, FlatEngine, Stage1And2Hooks
from zsim.frameworks.deepspeed.keys import DeepSpeedConfig
from zsim.frameworks.deepspeed.offer import SEARCH_SPACE
from zsim.frameworks.deepspeed.stage3 import Stage3Hooks
from zsim.frameworks.framework import Change, Framework
from zsim.job.job import Job
from zsim.job.layout import Layout
from zsim.parallel.conventions import Conventions
from zsim.scenario.options import KEY
from zsim.training.hooks import Hooks


def _hooks(job: Job) -> Hooks:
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
    if not stated:
        yield from ({"sharding.stage": stage} for stage in deeper)
        return
    yield from ({f"{zero}.stage": stage} for stage in deeper)
    if not layout.job.options.zero_optimization.offloads_optimizer:
        yield {f"{zero}.offload_optimizer.device": "cpu"}
    if layout.shards_parameters:
        yield {f"{zero}.offload_param.device": "cpu"}


FRAMEWORK = Framework(
    name="deepspeed",
    follows="DeepSpeed 0.20.3",
    options=DeepSpeedConfig,
    hooks=_hooks,
    checkpoints=formats.DEEPSPEED,
    conventions=lambda *_: Conventions(degrees=("context",), exchanges=("all-to-all",)),  # Ulysses
    casting="at start-up",
    configure=configure,
    fixes=_fixes,
    batch_in_training=batch_moved_to_training,
    search_space=SEARCH_SPACE,
)
