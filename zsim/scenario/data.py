"""The sections on a job's samples and on its evaluation."""

from os import PathLike, fspath
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from zsim.io.errors import ScenarioError
from zsim.io.schema import Count, Positive, Section, one_of

BATCHINGS = ("pad", "pad-full", "padding-free", "pack")
MOST_SAMPLES = 20_000_000


class Lengths(Section):
    """These are the tokens in each sample: a file of them, or a log-normal distribution."""

    file: str | None = None
    """A length on each line, or a table with a column of them."""
    column: str | None = None
    """That column's name, if several could hold lengths."""
    median: Count | None = None
    """The log-normal's median, before any cut."""
    p90: Count | None = None
    """Its 90th percentile; the default is a sigma of 0.6."""
    mean: Positive | None = None
    """In place of those two, its mean after the cut, with a sigma of 0.6."""
    max: Count | None = None
    """Longer samples are cut to this."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"file": fspath(value)} if isinstance(value, str | PathLike) else value

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(map(bool, (self.file, self.median, self.mean))) != 1:
            raise ScenarioError("give one of a file, {median: 600, p90: 2200} and {mean: 700}")
        if self.p90 and not (self.median and self.median <= self.p90):
            raise ScenarioError("this needs a median that is no larger", "p90")
        if self.column and not self.file:
            raise ScenarioError("this needs a file", "column")
        return self


class DataSection(Section):
    """This section says how samples become micro-batches."""

    lengths: Lengths | None = None
    """A file's path or a distribution; without it, every sequence is full."""
    samples: Annotated[Count, Field(le=MOST_SAMPLES)] | None = None
    """Samples in an epoch; the default is the file's count, or 10,000."""
    batching: Annotated[str, one_of("batching", *BATCHINGS)] = "pad"
    """`pad` to the micro-batch's longest, `pad-full` to the limit, `padding-free`, or `pack`."""
    packing: Annotated[str, one_of("kind of packing", "separate", "joined", "stream")] = "separate"
    """Packed samples stay `separate` in attention, are `joined`, or form one `stream`, uncut."""
    grouped: bool = False
    """Whether samples of like length are batched together, as with `group_by_length`."""
    epochs: Count = 1
    """Passes over the samples."""
    pad_multiple: Count = 1
    """Rows are padded to a multiple of this."""
    drop_long: bool = False
    """Whether samples over `training.sequence_length` are dropped, and not cut."""
    drop_last: bool = False
    """Whether the samples that fill no last micro-batch on every rank are dropped."""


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
