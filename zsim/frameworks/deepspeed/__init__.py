"""DeepSpeed's ZeRO, configured by the user's own ds_config."""

from collections.abc import Iterator

from zsim.frameworks.checkpoints import formats
from zsim.frameworks.deepspeed.config import batch_moved_to_training, configure
from zsim.frameworks.deepspeed.flat import Bf16Optimizer, PartitionedGradients, Unsharded, ZeroOne
from zsim.frameworks.deepspeed.keys import DeepSpeedConfig
from zsim.frameworks.deepspeed.offer import OFFER
from zsim.frameworks.deepspeed.stage3 import ZeroThree
from zsim.frameworks.framework import Change, Framework
from zsim.frameworks.job import Job
from zsim.frameworks.layout import Layout
from zsim.frameworks.loop import TrainingLoop
from zsim.frameworks.options import KEY
from zsim.frameworks.parallel.conventions import Conventions


def _loop(job: Job) -> TrainingLoop:
    zero, precision = job.options.zero_optimization, job.precision
    wide_gradients = (precision.parameter, precision.gradient) == ("bf16", "fp32")
    stage_one = Bf16Optimizer if wide_gradients and not zero.offloads_optimizer else ZeroOne
    loop: TrainingLoop = (Unsharded, stage_one, PartitionedGradients, ZeroThree)[zero.stage](job)
    return loop


def _savings(layout: Layout) -> Iterator[Change]:
    zero, stated = f"{KEY}.zero_optimization", bool(layout.job.settings.sharding.options)
    deeper = range(layout.stage + 1, 4)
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
    loop=_loop,
    checkpoints=formats.DEEPSPEED,
    conventions=lambda *_: Conventions(degrees=("context",), exchanges=("all-to-all",)),  # Ulysses
    casting="at start-up",
    configure=configure,
    savings=_savings,
    batch_in_training=batch_moved_to_training,
    offer=OFFER,
)
