"""The operations that count towards model FLOPs utilization."""

from collections import Counter
from collections.abc import Iterable

from zsim.hardware.kernels import Attention, Product
from zsim.model.precision import Precision
from zsim.model.profile import profiles_of
from zsim.model.tape import Work
from zsim.model.tensors import Model
from zsim.model.workload import Workload

_ANY_PRECISION = Precision.model_validate("fp32")


def flops_of(work: Iterable[Work]) -> int:
    """Attention counts in full, causal or not, and twice in backward, as published figures do."""
    total = 0
    for kernel in work:
        if isinstance(kernel, Product):
            total += kernel.flops
        elif isinstance(kernel, Attention):
            total += kernel.flops * (2 if kernel.backward else 1)
    return total


def flops_per_token(model: Model, sequence_length: int) -> float:
    """Of the whole model's forward and backward, with nothing recomputed or done twice."""
    micro_batch = model.traced_with.micro_batch if model.traced_with else 1
    plain = Workload(sequence_length, micro_batch, _ANY_PRECISION)
    total = sum(
        count * flops_of(work for line in profile.lines for work in (*line.forward, *line.backward))
        for profile, count in Counter(profiles_of(model, plain)).items()
    )
    return total / plain.tokens
