"""DeepSpeed's ZeRO, configured by the user's own ds_config."""

from zsim.frameworks.checkpoints import formats
from zsim.frameworks.deepspeed.config import configure
from zsim.frameworks.deepspeed.flat import Bf16Optimizer, PartitionedGradients, Unsharded, ZeroOne
from zsim.frameworks.deepspeed.keys import DeepSpeedConfig
from zsim.frameworks.deepspeed.stage3 import ZeroThree
from zsim.frameworks.framework import Framework
from zsim.frameworks.job import Job
from zsim.frameworks.schedule import Schedule


def _schedule(job: Job) -> Schedule:
    zero, precision = job.options.zero_optimization, job.precision
    wide_gradients = (precision.parameter, precision.gradient) == ("bf16", "fp32")
    stage_one = Bf16Optimizer if wide_gradients and not zero.offloads_optimizer else ZeroOne
    schedule: Schedule = (Unsharded, stage_one, PartitionedGradients, ZeroThree)[zero.stage](job)
    return schedule


FRAMEWORK = Framework(
    name="deepspeed",
    follows="DeepSpeed 0.20.3",
    options=DeepSpeedConfig,
    schedule=_schedule,
    checkpoints=formats.DEEPSPEED,
    configure=configure,
)
