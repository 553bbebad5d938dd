"""The dtypes that a framework leaves the weights in, and what it keeps beside them."""

from collections import Counter
from typing import Literal

from zsim.gaps import Gap
from zsim.job.job import Job
from zsim.model.model import Model, stored_as
from zsim.model.precision import WIDTHS, Precision, scale_bytes
from zsim.model.tensors import Tensors, elements_of
from zsim.model.timing import streaming_seconds
from zsim.model.transforms.dtypes import fp8_weights
from zsim.program.operations import Category
from zsim.program.writer import Writer
from zsim.scenario.remarks import Remarks

Casting = Literal["never", "to one dtype", "when gathered", "at start-up"]
"""When a framework casts the floats that it is given to the precision's parameter dtype.

Under `to one dtype` it casts none, but zsim takes all trained tensors to be alike.
"""
_TRAINED_COPIES = 4
"""A trained tensor has its weight, its gradient and two moments in one dtype."""


def with_framework_dtypes(
    model: Model, precision: Precision, casting: Casting, remarks: Remarks
) -> Model:
    """Return the model with the dtypes that forward finds.

    All trained tensors share one, except that some may stay fp32 where `casting` is `never`.
    """
    others = [t for t in model.tensors if t.dtype in WIDTHS and t.dtype != precision.parameter]
    if casting == "at start-up" and others:
        remarks.notes.append(
            f"This framework casts the whole model to {precision.parameter}, "
            f"{others[0].dtype} adapters and frozen weights too."
        )
        return stored_as(model, others, None)
    if casting == "when gathered" and precision.master:  # These are stored as any other tensor.
        model = stored_as(model, (t for t in others if t.dtype == precision.master), None)
    sizes: Counter[str] = Counter()
    for tensor in model.trainable:
        sizes[precision.dtype_of(tensor)] += tensor.elements
    trained = max(sizes, key=sizes.__getitem__)
    if casting == "never" and not precision.master and {*sizes} == {precision.parameter, "fp32"}:
        return model
    if len(sizes) > 1:
        differences = [n * (WIDTHS[dtype] - WIDTHS[trained]) for dtype, n in sizes.items()]
        remarks.gaps.append(
            Gap(
                key="model.lora.dtype",
                reason=f"every trained tensor is taken as {trained}, as most of them are",
                memory="more" if sum(differences) > 0 else "less",
                at_most=_TRAINED_COPIES * sum(map(abs, differences)),
            )
        )
        model = stored_as(model, model.trainable, trained)
    if trained != precision.parameter:
        model = stored_as(model, (t for t in model.frozen if not t.dtype), precision.parameter)
    return model


def scales_of(tensors: Tensors) -> int:
    """Return the bytes of the scales that go with quantized tensors."""
    return sum(scale_bytes(t.shape, t.dtype) for t in tensors if t.dtype)


def allocate_beside_weights(job: Job, out: Writer) -> None:
    """Allocate buffers, scales and fp8 copies, which no framework shards or offloads."""
    sizes = {
        "buffers": job.settings.training.buffer_memory,
        "scales of quantized weights": scales_of(job.model.frozen),
        "fp8 copies of weights": _fp8_copies(job) * elements_of(_kept_in_fp8(job)),
    }
    for name, size in sizes.items():
        if size:
            out.allocate(name, Category.PARAMETER, size)


def refresh_fp8_copies(job: Job, out: Writer) -> None:
    """Write the casts that bring kept fp8 copies up to date after an update."""
    if tensors := _kept_in_fp8(job):
        moved = job.precision.weight_bytes(tensors) + _fp8_copies(job) * elements_of(tensors)
        launches = len(tensors) * job.cluster.device.launch_seconds
        out.compute("cast weights to fp8", streaming_seconds(moved, job.cluster.device) + launches)


def _kept_in_fp8(job: Job) -> Tensors:
    """Transformer Engine keeps its casts between steps, and torchao keeps none."""
    library = job.workload.fp8
    return fp8_weights(job.model, library) if library == "transformer-engine" else ()


def _fp8_copies(job: Job) -> int:
    return 2 if job.cluster.device.fp8_needs_transposes else 1
