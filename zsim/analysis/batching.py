"""What another way of batching the samples would gain. Each one offered was simulated."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from zsim.analysis.editing import editing
from zsim.frameworks.framework import Change
from zsim.io.errors import ScenarioError
from zsim.io.progress import working
from zsim.jobfiles.edits import Edit
from zsim.result.outcome import Outcome
from zsim.samples.batches import Batches
from zsim.simulation.run import simulate

_NOTICEABLE = 0.03


class BatchingGain(NamedTuple):
    """This change of settings was simulated to shorten the epoch."""

    edit: Edit
    epoch_seconds: float
    steps: int
    """Packing makes fewer steps of more tokens, which changes the training."""
    verdict: str

    def figures(self) -> dict[str, Any]:
        """Return the gain as the JSON reports it."""
        figures = self._asdict()
        return self.edit.figures() | {key: figures[key] for key in figures if key != "edit"}


@working("trying other ways to batch")
def batching_gains(outcome: Outcome) -> list[BatchingGain]:
    """Return the changes that shorten the epoch noticeably, the best first."""
    if not (now := outcome.epoch) or not (batches := outcome.job.batches):
        return []
    gains, edited = [], editing(outcome.scenario)
    for change in _changes(outcome, batches):
        with suppress(ScenarioError):
            changed = simulate((edit := edited(change)).scenario)
            if (epoch := changed.epoch) and epoch.seconds < now.seconds * (1 - _NOTICEABLE):
                verdict = changed.verdict.as_read
                gains.append(BatchingGain(edit, epoch.seconds, epoch.steps, verdict))
    return sorted(gains, key=lambda gain: (gain.verdict == "out-of-memory", gain.epoch_seconds))


def _changes(outcome: Outcome, batches: Batches) -> Iterator[Change]:
    job, data, loader = outcome.job, batches.data, batches.loader
    if job.model.traced_with:  # Every shape would have to be traced.
        return
    # Only a kernel for variable lengths keeps a row's samples apart for free.
    needs_kernel = job.workload.attention == "unfused" or (
        job.workload.attention == "flash" and not job.workload.split.style.rewrite
    )
    kernel: Change = {"training.attention": "flash2"} if needs_kernel else {}
    if data.batching == "pad-full":
        yield {"data.batching": "pad"}
    elif data.batching != "pack" and not data.grouped:
        yield {"data.grouped": True}
    if data.batching in ("pad", "pad-full") and loader.micro_batch > 1:
        yield {"data.batching": "padding-free"} | kernel
    if data.batching != "pack":
        rows = max(1, batches.largest // loader.limit)  # Packed rows are full, and need the room.
        if rows < loader.micro_batch:
            kernel = outcome.framework.batch_in_training(job) | kernel
            kernel["training.micro_batch"] = rows
        yield {"data.batching": "pack"} | kernel
    elif kernel:
        yield kernel
