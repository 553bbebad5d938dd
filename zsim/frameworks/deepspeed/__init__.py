"""DeepSpeed's ZeRO, configured by the user's own ds_config."""

from zsim.frameworks.checkpoints import formats
from zsim.frameworks.deepspeed.config import configure
from zsim.frameworks.deepspeed.flat import Bf16Optimizer, PartitionedGradients, Unsharded, ZeroOne
from zsim.frameworks.deepspeed.keys import DeepSpeedConfig
from zsim.frameworks.deepspeed.stage3 import ZeroThree
from zsim.frameworks.framework import Framework
from zsim.frameworks.job import Job
from zsim.frameworks.loop import TrainingLoop
from zsim.frameworks.parallel.conventions import Conventions


def _loop(job: Job) -> TrainingLoop:
    zero, precision = job.options.zero_optimization, job.precision
    wide_gradients = (precision.parameter, precision.gradient) == ("bf16", "fp32")
    stage_one = Bf16Optimizer if wide_gradients and not zero.offloads_optimizer else ZeroOne
    loop: TrainingLoop = (Unsharded, stage_one, PartitionedGradients, ZeroThree)[zero.stage](job)
    return loop


FRAMEWORK = Framework(
    name="deepspeed",
    follows="DeepSpeed 0.20.3",
    options=DeepSpeedConfig,
    loop=_loop,
    checkpoints=formats.DEEPSPEED,
    conventions=lambda *_: Conventions(degrees=("context",), exchanges=("all-to-all",)),  # Ulysses
    casting="at start-up",
    configure=configure,
)
