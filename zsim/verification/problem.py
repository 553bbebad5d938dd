"""The made-up training problem that both runs solve. All tensors lie in one flat vector."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from zsim.job.job import Job
from zsim.model.local import local_model
from zsim.model.optimizers import ParameterGroup
from zsim.model.tensors import Tensor, Tensors
from zsim.model.workload import Split
from zsim.verification.rules import Values

Places = NDArray[np.intp]
FIRST_LOSS_SCALE = 1024.0
OVERFLOW_STEPS = (3, 8)
_TYPICAL_NORM = 4.0
"""Of one rank's gradient, over the clipping limit, so that most steps are clipped."""


class Flat:
    """Tensors one after the other."""

    def __init__(self, tensors: Tensors) -> None:
        *starts, self.size = accumulate((t.elements for t in tensors), initial=0)
        self.spans = {t: slice(s, s + t.elements) for t, s in zip(tensors, starts, strict=True)}
        self.places = cache(self._places)

    def tensor_at(self, place: int) -> Tensor:
        return next(tensor for tensor, span in self.spans.items() if place < span.stop)

    def _places(self, tensors: Iterable[Tensor]) -> Places:
        spans = (self.spans[tensor] for tensor in dict.fromkeys(tensors))
        return np.concatenate([np.arange(0), *(np.arange(s.start, s.stop) for s in spans)])


class StepData(NamedTuple):
    """By micro-batch, then by share: each rank of a stage brings a share of the tokens."""

    inputs: Values
    data: Values
    """With a value for each element of the model."""


class Problem(Flat):
    """The model is whole here. A micro-batch's activation is one number for each share.

    Each segment adds the sum of its weights to that number. Backward hands a number back the same
    way, and a weight's gradient depends on both as they pass its segment.
    """

    def __init__(
        self,
        job: Job,
        rate_step: float = 0.0,
        blocks: Mapping[str, tuple[int, ...]] | None = None,
        overflowing: str | None = None,
    ) -> None:
        """Each group's rate is `rate_step` of itself above the last's, so that a mix-up shows.

        `blocks` has the shapes in which Muon takes some matrices, if not whole. Under fp16 the
        last element of `overflowing`, or of all, is sometimes infinite.
        """
        self.job, self.blocks = job, blocks or {}
        unsplit = replace(job.workload, split=Split(style=job.workload.split.style))
        self.model = local_model(job.whole.model, unsplit)
        super().__init__(self.model.tensors)
        self.named = {tensor.name: span for tensor, span in self.spans.items()}
        groups = job.settings.optimizer.build(self.model)
        self._rates = {group.name: 1 + i * rate_step for i, group in enumerate(groups)}
        self.groups = self.with_rates(groups)
        self.trainable = self.places(self.model.trainable)
        self._overflow = self.named[overflowing].stop - 1 if overflowing else self.trainable[-1]
        self.start = np.random.default_rng(job.cluster.seed).normal(size=self.size)
        self.clip_norm = job.settings.optimizer.clip_norm
        self._spread = (self.clip_norm or 1.0) * _TYPICAL_NORM / math.sqrt(len(self.trainable))

    def with_rates(self, groups: Iterable[ParameterGroup]) -> tuple[ParameterGroup, ...]:
        return tuple(replace(g, lr=g.lr * self._rates.get(g.name, 1)) for g in groups)

    def batch(self, step: int, shares: int) -> StepData:
        shape = (self.job.pipeline.micro_batches, shares, self.size)
        random = np.random.default_rng([self.job.cluster.seed, step])
        batch = StepData(random.uniform(-2, 2, shape[:2]), random.uniform(-2, 2, shape))
        if self.job.precision.scales_loss and step in OVERFLOW_STEPS:
            batch.data[0, -1, self._overflow] = np.inf
        return batch

    def forward(self, activation: Values, sum_of_weights: Values) -> Values:
        return activation + sum_of_weights / math.sqrt(self.size)

    def loss_gradient(self, activation: Values) -> Values:
        return np.cos(activation)

    def backward(self, activation: Values, arriving: Values) -> tuple[Values, Values]:
        """Of a segment that had this input: what it hands back, and its weights' signal."""
        onward = arriving + np.cos(activation) / len(self.model.segments)
        return onward, np.sin(activation) * arriving

    def gradient(
        self, data: Values, in_forward: Values, in_backward: Values, uses: Values, signal: Values
    ) -> Values:
        """It depends on the parameters as each pass read them, so a stale copy shows.

        `signal` is the sum over an element's `uses`. It is linear in `data` and `signal`, so
        their means over some shares give those shares' mean gradient.
        """
        each_use = data + 0.3 * in_forward * (1 + data / 4) + 0.2 * in_backward
        return self._spread * (uses * each_use + 0.5 * signal)

    def compute_copy(self, master: Values) -> Values:
        """Rounded to the 16-bit dtype, where there is a master copy behind it."""
        precision = self.job.precision
        if not precision.master or precision.parameter == "fp32":
            return master
        fraction, exponent = np.frexp(master)
        digits = 2.0 ** (8 if precision.parameter == "bf16" else 11)
        rounded: Values = np.ldexp(np.round(fraction * digits) / digits, exponent)
        return rounded
