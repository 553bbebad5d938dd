"""The sections on a job's samples and on its evaluation."""

from typing import Annotated

from zsim.io.schema import Count, Section, one_of

BATCHINGS = ("pad", "pad-full", "padding-free", "pack")


class DataSection(Section):
    """This section says how samples become micro-batches."""

    batching: Annotated[str, one_of("batching", *BATCHINGS)] = "pad"
    """`pad` to the micro-batch's longest, `pad-full` to the limit, `padding-free`, or `pack`."""
    grouped: bool = False
    """Whether samples of like length are batched together, as with `group_by_length`."""
    epochs: Count = 1
    """Passes over the samples."""


class EvaluationSection(Section):
    """This section describes the forward passes over held-out samples."""

    micro_batch: Count = 8
    """Sequences per rank in one forward."""
    sequence_length: Count | None = None
    """Tokens in each of them; the default is `training.sequence_length`."""
    samples: Count | None = None
    """The samples over all ranks; the default is one micro-batch on each rank."""
    keeps_logits: bool = False
    """Whether all logits are kept in fp32, as Trainer does for `compute_metrics`."""
