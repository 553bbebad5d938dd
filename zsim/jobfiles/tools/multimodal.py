"""This module puts what a job leaves open about a model's tower and its recurrences."""

import math
import re
from collections import defaultdict
from collections.abc import Callable

from zsim.jobfiles.draft import Entry
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.model.images import FILL
from zsim.model.operators.recurrences import is_recurrent
from zsim.model.transforms.lora import target_names

_IMAGES, _RECURRENCE = "training.inputs.images", "training.recurrence"
_NO_LIMIT = Entry(None, "assumed")
_USUAL_PIXELS = 1024 * 1024
_NUMBER = re.compile(r"\.\d+(?=\.|$)")


def put_images(job: ParsedJob, most_pixels: Entry = _NO_LIMIT) -> None:
    """Fill each sequence with images, since only the data say how many there are.

    A tower's memory goes by its patches, however they are shared among images, so this is the most
    that the job can need. `most_pixels` is the job's limit for one image.
    """
    if not (patching := job.model.patching) or job.draft.get(_IMAGES) is not None:
        return
    if patching.is_attended:  # Nothing bounds their number, as the model's own gap will say.
        return
    if not patching.side:
        unit = patching.patch * patching.merge
        side = max(1, math.isqrt(most_pixels.value or _USUAL_PIXELS) // unit) * unit
        size = most_pixels if most_pixels.value else _NO_LIMIT
        job.put("training.inputs.image", size.derive([3, side, side]))
    job.draft.put(_IMAGES, FILL, "assumed: as many as a sequence holds")
    job.gap(
        "images",
        "only the data say how many images there are and how large, so they fill each sequence",
        "less",
        settle=f"Set {_IMAGES} and training.inputs.image, or images: 0 for text alone.",
        settled_by=[_IMAGES],
        extremes=[{_IMAGES: 0}],
    )


def put_text_alone(job: ParsedJob, why: str) -> None:
    """Say that a vision-language model gets no images."""
    if job.model.patching:
        job.draft.put(_IMAGES, 0, f"derived: {why}")


def limit_adapters(job: ParsedJob, is_allowed: Callable[[str], bool]) -> None:
    """Keep LoRA's targets out of the modules that the tool leaves alone."""
    if not (job.model.patching and (targets := job.draft.entries.get("model.lora.targets"))):
        return
    found = target_names(job.model, targets.value)
    kept = list(filter(is_allowed, found))
    if found and not kept:
        job.gap(targets.key or "targets", "every target lies in a frozen part", "less")
    elif kept != found:
        patterns = in_any_block(kept)
        is_exact = target_names(job.model, patterns) == kept
        job.draft.revise("model.lora.targets", *targets.derive(patterns if is_exact else kept))


def in_any_block(names: list[str]) -> list[str]:
    """Return one regular expression for the names in each stack of blocks."""
    endings: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for name in names:
        start, *rest = _NUMBER.split(name, maxsplit=1)
        endings[re.escape(start) + r"\.\d+" * len(rest)][re.escape("".join(rest))] = None
    return [f"{start}({'|'.join(ends)})".removesuffix("()") for start, ends in endings.items()]


def put_recurrence(job: ParsedJob) -> None:
    """Put a hybrid's kernels, which depend on the packages that are installed."""
    draft = job.draft
    is_settled = draft.get(_RECURRENCE) or draft.get("sharding.framework") == "megatron"
    if is_settled or not is_recurrent(job.model.tensors):
        return
    kernels = draft.entries.get("training.kernels")
    if draft.get("data.batching") == "padding-free":
        draft.put(_RECURRENCE, "fused", "derived: only the fused kernels take joined samples")
    elif kernels and kernels.value == "hub" and kernels.is_stated:
        job.put(_RECURRENCE, kernels.derive("fused"))
    else:
        draft.put(_RECURRENCE, "eager", "assumed: transformers' own code")
        job.gap(
            "recurrence",
            "the job does not say whether the hybrid layers' fused kernels are installed, which "
            "save a tenth as much and run several times as fast",
            "less",
            settle=f"With flash-linear-attention or mamba-ssm installed, set {_RECURRENCE}=fused.",
            settled_by=[_RECURRENCE],
            extremes=[{_RECURRENCE: "fused"}, {_RECURRENCE: "eager"}],
        )
