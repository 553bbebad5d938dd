"""The made-up training problem that both runs solve. All tensors lie in one flat vector."""

import math
from collections.abc import Iterable
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from zsim.frameworks.job import Job
from zsim.model.tensors import Tensor
from zsim.verification.rules import Values

Places = NDArray[np.intp]
FIRST_LOSS_SCALE = 1024.0
OVERFLOW_STEPS = (3, 8)
_TYPICAL_NORM = 4.0
"""Of one rank's gradient, over the clipping limit, so that most steps are clipped."""


class Problem:
    def __init__(self, job: Job) -> None:
        self.job, self.tensors = job, job.model.tensors
        *starts, self.size = accumulate((t.elements for t in self.tensors), initial=0)
        self.spans = {
            t: slice(s, s + t.elements) for t, s in zip(self.tensors, starts, strict=True)
        }
        self.trainable = self.places(job.model.trainable)
        self.start = np.random.default_rng(job.cluster.seed).normal(size=self.size)
        self.clip_norm = job.settings.optimizer.clip_norm
        self._spread = (self.clip_norm or 1.0) * _TYPICAL_NORM / math.sqrt(len(self.trainable))

    def places(self, tensors: Iterable[Tensor]) -> Places:
        spans = (self.spans[tensor] for tensor in tensors)
        return np.concatenate([np.arange(0), *(np.arange(s.start, s.stop) for s in spans)])

    def tensor_at(self, place: int) -> Tensor:
        return next(tensor for tensor, span in self.spans.items() if place < span.stop)

    def data(self, step: int, ranks: int) -> Values:
        """Different for every micro-batch and rank. Under fp16, one value is sometimes infinite."""
        shape = (self.job.settings.training.accumulation, ranks, self.size)
        data = np.random.default_rng([self.job.cluster.seed, step]).uniform(-2, 2, shape)
        if self.job.precision.scales_loss and step in OVERFLOW_STEPS:
            data[0, -1, self.trainable[-1]] = np.inf
        return data

    def gradient(self, data: Values, in_forward: Values, in_backward: Values) -> Values:
        """It depends on the parameters as each pass read them, so a stale copy shows."""
        return self._spread * (data + 0.3 * in_forward * (1 + data / 4) + 0.2 * in_backward)

    def compute_copy(self, master: Values) -> Values:
        """Rounded to the 16-bit dtype, where there is a master copy behind it."""
        precision = self.job.precision
        if not precision.master or precision.parameter == "fp32":
            return master
        fraction, exponent = np.frexp(master)
        digits = 2.0 ** (8 if precision.parameter == "bf16" else 11)
        rounded: Values = np.ldexp(np.round(fraction * digits) / digits, exponent)
        return rounded
