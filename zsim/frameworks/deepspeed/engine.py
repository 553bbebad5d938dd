"""What DeepSpeed's stages share: the master copy, the gradient bucket and the piecewise update."""

from collections.abc import Callable, Sequence
from typing import Any

from zsim.frameworks.deepspeed.keys import Zero
from zsim.job.job import Job
from zsim.job.layout import Layout, map_of, partition_of, shard_ranks
from zsim.model.precision import FP32, WIDTHS
from zsim.model.tensors import Tensor, Tensors
from zsim.program.operations import Allocate, Category
from zsim.training.gradients import Gradients
from zsim.training.hooks import PassContext
from zsim.training.stage import Stage

_NORM_WIDTH = 8  # Each gradient is cast to float64 for its norm.


class DeepSpeedEngine(Stage):
    """Lays a job out as the ds_config says. `request` goes to the partition `strategy`."""

    def __init__(self, job: Job, strategy: str, **request: Any) -> None:
        self.zero: Zero = job.options.zero_optimization
        stage, precision = self.zero.stage, job.precision
        partition = partition_of(job, strategy, fixed=True)
        is_fp32, offloads_parameters = (
            precision.parameter == "fp32",
            stage == 3 and self.zero.offload_param.device != "none",
        )
        layout = Layout(
            job,
            stage,
            partition,
            map_of(job, partition, shard_ranks(job, stage, hybrid=False), **request),
            # ZeRO keeps a master even in fp32.
            master_width=FP32 if stage and is_fp32 else precision.master_bytes,
            state_space="host" if stage and self.zero.offloads_optimizer else "device",
            parameter_space="host" if offloads_parameters else "device",
            master_is_parameter=stage == 3 and is_fp32 and not self.zero.offloads_optimizer,
            optimizer_sees="flat groups" if stage else "tensors",
        )
        super().__init__(job, layout)
        self.width = precision.parameter_bytes
        self.wire_width = WIDTHS[job.options.communication_data_type or precision.parameter]
        self.offloads = layout.state_space == "host"
        self.groups = [group.trainable for group in job.groups if group.trainable]

    def measure(self, pieces: list[Tensors], overflow: bool) -> None:
        """Agree on the gradient's norm, piece by piece, and on `overflow` if asked."""
        if not self.offloads:
            largest = self.ownership.largest(self.model.trainable)
            self.out.scratch("float64 copy for the norm", Category.TEMPORARY, largest * _NORM_WIDTH)
        wanted = self.zero.compute_grad_norm or self.job.settings.optimizer.clip_norm
        self.optimizer.measure_shards(pieces if wanted else [], overflow)

    def update_piece(
        self, tensors: Tensors, gradient_width: int, used_up: Sequence[Allocate] = ()
    ) -> None:
        """Update some tensors from one flat fp32 gradient, which is cast from a flat copy.

        The gradients that are `used_up` by that are freed before the optimizer runs.
        """
        out, share = self.out, self.ownership.stored(tensors)
        flat = None
        if not self.offloads:
            flat = out.allocate("flat fp32 gradient", Category.TEMPORARY, share * FP32)
            if gradient_width != FP32:
                out.scratch("flat gradient", Category.TEMPORARY, share * gradient_width)
            self.copy_on_device(
                "flatten and cast gradients", int(share.max()) * (FP32 + gradient_width)
            )
        out.free(*used_up)
        self.optimizer.step(tensors)
        out.free(flat)


class GradientBucket:
    """Gradients collect here during backward, and are given to `send` when the bucket is full."""

    def __init__(
        self, zero: Zero, gradients: Gradients, send: Callable[[PassContext, Tensors], None]
    ) -> None:
        self.zero, self.gradients, self.send = zero, gradients, send
        self.tensors: list[Tensor] = []
        self.elements = 0

    def add(self, ctx: PassContext, tensor: Tensor) -> None:
        """Add a gradient. The bucket leaves first if that would overfill it."""
        cap = self.zero.reduce_bucket_size
        if self.elements + tensor.elements > cap:
            self.flush(ctx)
        self.tensors.append(tensor)
        self.elements += tensor.elements
        if self.zero.contiguous_gradients and tensor.elements <= cap:  # It is copied in.
            self.gradients.free([tensor])

    def flush(self, ctx: PassContext) -> None:
        """Send what the bucket holds."""
        if self.tensors:
            self.send(ctx, tuple(self.tensors))
        self.tensors, self.elements = [], 0
