"""What DeepSpeed's stages share: the master copy, the gradient bucket and the piecewise update."""

from collections.abc import Sequence
from typing import Any

from zsim.frameworks.deepspeed.keys import Zero
from zsim.frameworks.job import Job
from zsim.frameworks.layout import Layout, map_of, partition_of, shard_ranks
from zsim.frameworks.loop import TrainingLoop
from zsim.model.precision import FP32, WIDTHS
from zsim.model.tensors import Tensor, Tensors
from zsim.program.operations import Allocate, Category

_NORM_WIDTH = 8  # Each gradient is cast to float64 for its norm.


class DeepSpeedLoop(TrainingLoop):
    def __init__(self, job: Job, strategy: str, **request: Any) -> None:
        self.zero: Zero = job.options.zero_optimization
        stage, precision = self.zero.stage, job.precision
        partition = partition_of(job, strategy, fixed=True)
        is_fp32 = precision.parameter == "fp32"
        layout = Layout(
            job,
            stage,
            partition,
            map_of(job, partition, shard_ranks(job, stage, hybrid=False), **request),
            # ZeRO keeps a master even in fp32.
            master_width=FP32 if stage and is_fp32 else precision.master_bytes,
            state_space="host" if stage and self.zero.offloads_optimizer else "device",
            master_is_parameter=stage == 3 and is_fp32 and not self.zero.offloads_optimizer,
            optimizer_sees="flat groups" if stage else "tensors",
        )
        super().__init__(job, layout)
        self.width = precision.parameter_bytes
        self.wire_width = WIDTHS[job.options.communication_data_type or precision.parameter]
        self.offloads = layout.state_space == "host"
        self.groups = [group.trainable for group in job.groups if group.trainable]
        self._bucket: list[Tensor] = []
        self._filled = 0

    @property
    def autograd_width(self) -> int:
        return self.width

    def add_to_bucket(self, tensor: Tensor) -> None:
        """The bucket leaves before a gradient would overfill it; an oversized one goes alone."""
        if self._filled + tensor.elements > self.zero.reduce_bucket_size:
            self.flush_bucket()
        self._bucket.append(tensor)
        self._filled += tensor.elements
        if self.zero.contiguous_gradients and tensor.elements <= self.zero.reduce_bucket_size:
            self.drop_gradients([tensor])

    def flush_bucket(self) -> None:
        if self._bucket:
            self.send(tuple(self._bucket))
        self._bucket, self._filled = [], 0

    def send(self, bucket: Tensors) -> None:
        raise NotImplementedError

    def measure(self, pieces: list[Tensors], overflow: bool) -> None:
        if not self.offloads:
            largest = self.ownership.largest(self.model.trainable)
            self.out.scratch("float64 copy for the norm", Category.TEMPORARY, largest * _NORM_WIDTH)
        wanted = self.zero.compute_grad_norm or self.job.settings.optimizer.clip_norm
        self.updater.measure_shards(pieces if wanted else [], overflow)

    def update_piece(
        self, tensors: Tensors, gradient_width: int, used_up: Sequence[Allocate] = ()
    ) -> None:
        """The optimizer sees one flat fp32 gradient, made from a flat copy in the stored dtype.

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
        self.updater.apply(tensors)
        out.free(flat)
