"""A job whose samples vary in length: its drawn micro-batches, and what they leave in doubt."""

import math
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from zsim.gaps import Gap
from zsim.job.job import Job
from zsim.model.workload import USUAL_SEQUENCE_LENGTH
from zsim.samples.batches import Batches, Loader, draw_batches
from zsim.samples.length_file import LONGEST
from zsim.samples.lengths import sample_lengths
from zsim.scenario.data import DataSection, Lengths

_ROUND_LENGTH = 256
"""Any usual tensor and context degrees divide a multiple of this."""


def default_limit(data: DataSection, folder: Path, positions: int | None) -> int:
    """Return the sequence length of a job that states none, given its model's `positions`.

    Unpacked samples of known lengths are then cut only where the model ends.
    """
    if not data.lengths or data.batching not in ("pad", "padding-free"):
        return min(USUAL_SEQUENCE_LENGTH, positions or USUAL_SEQUENCE_LENGTH)
    longest = int(sample_lengths(data.lengths, folder, positions or LONGEST, data.samples).max())
    return min(longest + -longest % _ROUND_LENGTH, positions or LONGEST)


def batches_of(job: Job) -> Batches | None:
    """Return the micro-batches of a job that is still at full length, if it gives its lengths."""
    data, training, split = job.settings.data, job.settings.training, job.workload.split
    if not data.lengths:
        return None
    context = split.dims.context
    # A row must divide among the ranks that share it, and a ring cuts each part in two.
    parts = (split.dims.tensor if split.sequence else 1) * (2 * context if context > 1 else 1)
    limit = job.workload.sequence_length
    multiple = math.lcm(data.pad_multiple, math.gcd(parts, limit))
    ranks = job.mesh.size("data")
    loader = Loader(ranks, training.micro_batch, training.accumulation, limit, multiple)
    draw = _drawn.__wrapped__ if data.lengths.file else _drawn  # A file may change.
    batches = draw(data.lengths, job.folder, data, loader)
    if not (data.samples or data.lengths.file):
        job.remarks.assumptions["data.samples"] = str(len(batches.lengths))
    if not data.stated("batching"):
        job.remarks.assumptions["data.batching"] = data.batching
    return batches


@lru_cache(maxsize=4)
def _drawn(lengths: Lengths, folder: Path, data: DataSection, loader: Loader) -> Batches:
    return draw_batches(sample_lengths(lengths, folder, loader.limit, data.samples), data, loader)


def gaps_of_batches(job: Job, batches: Batches) -> Iterator[Gap]:
    """Yield what the drawn micro-batches leave in doubt."""
    if job.pipeline.ranks > 1 and batches.largest > 1.05 * batches.typical:
        mean = math.ceil(batches.kept.mean())
        yield Gap(
            key="parallel.pipeline",
            reason="all the micro-batches in flight are taken to be the largest",
            memory="less",
            settle="Pack the samples, or pad them to the limit.",
            extremes=({"data.lengths": {"mean": mean, "max": mean}},),
        )
    section, longest = job.settings.evaluation, int(batches.kept.max())
    is_short = longest < job.evaluation_length and batches.data.batching in ("pad", "padding-free")
    if section and not section.sequence_length and is_short:
        yield Gap(
            key="evaluation.sequence_length",
            reason=f"the evaluated samples are taken at the limit, though none of those trained "
            f"on has over {longest:,} tokens",
            memory="less",
            settled_by=("evaluation.sequence_length",),
            extremes=({"evaluation.sequence_length": longest},),
            phases=("evaluation",),
        )
