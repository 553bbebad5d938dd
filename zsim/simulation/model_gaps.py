"""What is not known about the model under this job's settings, as gaps."""

from collections.abc import Iterator, Mapping

from zsim.gaps import Gap
from zsim.io.errors import counted
from zsim.job.job import Job
from zsim.model.images import FILL, Patching
from zsim.model.model import ACTIVATIONS, Model, no_activations
from zsim.model.operators.linear import Linear
from zsim.model.operators.loss import FUSED_LOSSES, Loss
from zsim.model.operators.recurrences import is_recurrent
from zsim.model.tensors import elements_of, globs_for
from zsim.model.workload import Workload
from zsim.program.operations import STEP_PHASES

_NO_ACTIVATIONS = no_activations("nothing says what this model computes")
_NO_OPERATORS = Gap(
    key="model",
    reason="the step time assumes that every matrix multiplies every token once, and counts no "
    "attention",
    memory="same",
    settle="Give the model's config.json or its sizes.",
)


def gaps_of_model(job: Job) -> Iterator[Gap]:
    """Yield the gaps of the model's reader, and those that follow from how the job runs it."""
    model = job.model
    yield from (gap for gap in model.gaps if gap.key != ACTIVATIONS)
    if not model.graphs:
        yield _NO_OPERATORS
    if not job.knows_activations:
        gap = next((gap for gap in model.gaps if gap.key == ACTIVATIONS), _NO_ACTIVATIONS)
        yield gap.model_copy(update={"phases": tuple(STEP_PHASES)})
    yield from _unused(job)
    if model.patching:
        yield from _unknown_images(job, model.patching)
        yield from _images_left_out(job, model.patching)
    yield from _evaluation_gaps(job)
    if model.traced_with and job.settings.training.activation_memory is None:
        yield from _limits_of_trace(model, job.workload)


def notes_on_model(job: Job) -> Iterator[str]:
    """Yield a note wherever the model runs slower code than its reader may expect."""
    model, training = job.model, job.settings.training
    is_default = not (training.recurrence or training.kernels or job.workload.fuses_recurrence)
    if is_default and is_recurrent(model.tensors):
        yield (
            "The hybrid layers run transformers' own code. With flash-linear-attention or "
            "mamba-ssm installed, set training.recurrence: fused."
        )
    if model.traced_with and not model.traced_with.unfused:
        from zsim.model.operators.traced import Matmul

        operators = model.graphs[0].operators
        if any(isinstance(op, Matmul) and op.kind == "attention" for op in operators):
            yield "The model's own code stores the scores of attention, so no fused kernel runs."


def _evaluation_gaps(job: Job) -> Iterator[Gap]:
    """Yield a gap if the evaluation cannot be worked out, and could need more than a step."""
    section, tokens = job.settings.evaluation, job.evaluation.micro_batch * job.evaluation_length
    if section and not job.model.graphs and (section.keeps_logits or tokens > job.workload.tokens):
        reason = "nothing says what this model computes, so its logits are not counted"
        yield Gap(key="evaluation", reason=reason, memory="more", phases=("evaluation",))


def _unknown_images(job: Job, patching: Patching) -> Iterator[Gap]:
    """The truth lies between text alone and a sequence that is all images."""
    inputs = job.workload.inputs
    if patching.is_settled_by(inputs):
        return
    key, images = "training.inputs", counted(patching.pictures(inputs), "image")
    size = " x ".join(str(patches * patching.patch) for patches in patching.grid(inputs))
    reason, how = f"each sequence is taken to have {images} of {size}", "image and images"
    if side := patching.is_tiled and patching.side:
        reason += ", though the processor may cut one into many such tiles"
        how = f"image to [3, {side}, {side}] and images to the number of tiles"
    yield Gap(
        key=key,
        reason=reason,
        memory="either",
        settle=f"Set {key}.{how}, or images: 0 for text alone.",
        extremes=({f"{key}.images": 0}, {f"{key}.images": FILL}),
    )


def _images_left_out(job: Job, patching: Patching) -> Iterator[Gap]:
    """Samples that are shorter than their images were most likely measured without them."""
    if not (batches := job.batches):
        return
    tokens, rows = patching.stated_tokens(job.settings.training.inputs), batches.loader.micro_batch
    if tokens * rows > batches.typical:
        yield Gap(
            key="data.lengths",
            reason=f"a sample's images take {tokens:,} tokens, and those that do not fit its "
            f"length, {batches.typical // rows:,} on average, are left out",
            memory="more",
            settle="Count the images' tokens in data.lengths.",
        )


def _unused(job: Job) -> Iterator[Gap]:
    """Optimizers that make their state at the first gradient never make any for these."""
    model = job.model
    idle = [t for t in model.trainable if not model.unused.isdisjoint(t.names)]
    if job.workload.inputs.images == 0:
        idle += [
            t for t in model.trainable if model.part_of(t.name) != "language" and t not in idle
        ]
    if not idle:
        return
    source = job.settings.model
    stated = source.get("frozen") or () if isinstance(source, Mapping) else ()
    frozen = [*([stated] if isinstance(stated, str) else stated), *globs_for(idle, model.tensors)]
    yield Gap(
        key="model.frozen",
        reason=f"{elements_of(idle):,} parameters, such as {idle[0].name}, count as trained "
        "although the loss does not depend on them",
        memory="less",
        settle="List them in model.frozen.",
        extremes=({"model.frozen": frozen},),
    )


def _limits_of_trace(model: Model, workload: Workload) -> Iterator[Gap]:
    """Yield a gap for each setting that leaves a traced model as it is."""
    operators = model.graphs[0].operators
    has_loss = any(isinstance(op, Loss) for op in operators)
    has_head = any(isinstance(op, Linear) and op.is_head for op in operators)

    def unapplied(key: str, reason: str) -> Gap:
        return Gap(
            key=f"training.{key}",
            reason=f"the model is traced, so {reason}",
            memory="less",
            settle=f"Measure the activations, and set {ACTIVATIONS}.",
            extremes=({ACTIVATIONS: 0},),
            phases=tuple(STEP_PHASES),
        )

    if workload.fused:
        reason = "its elementwise work is counted as traced, and not as fused or compiled"
        yield unapplied("compile" if workload.compile else "kernels", reason)
    elif workload.fuses_recurrence and is_recurrent(model.tensors):
        yield unapplied("recurrence", "its recurrences are counted as traced, and not as fused")
    if workload.loss != "full" and not (has_head if workload.loss in FUSED_LOSSES else has_loss):
        yield unapplied("loss", f"its loss is counted as traced, and not as {workload.loss}")
    if workload.document_length:
        reason = "the model is traced, so its attention spans whole sequences"
        yield Gap(key="training.document_length", reason=reason, memory="same")
