"""Why a job ran out of memory: the log's figures decide, and the simulation is set beside them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from zsim.analysis.diagnosis.log import CrashLog, Message
from zsim.analysis.diagnosis.tensors import tensors_of_size, tokens_of_logits
from zsim.analysis.fixes import Fix, fix_for
from zsim.io.units import GIB, format_bytes
from zsim.result.outcome import Outcome

Cause = Literal["tensors", "fragmentation", "other-process"]
_WORTH_BLAMING = 0.03
"""Every job loses a little of the card to fragments, so less than this share is no cause."""
_DRIVER = GIB
_CONTEXT = 4 * GIB
"""Up to so much may be the driver's, or the job's own CUDA context and NCCL buffers."""
_AGREEMENT = 0.1


@dataclass(frozen=True)
class Crash:
    """A crash is a log with the simulation of its job."""

    outcome: Outcome
    log: CrashLog

    @cached_property
    def cause(self) -> Cause | None:
        """Return what took the memory, or None if the log's figures do not tell."""
        message = self.log.message
        if not message or message.capacity is None or message.free is None:
            return None
        unused, others = message.unused or 0, other_processes(message) or 0
        room = message.free
        if message.allowed and message.allocated is not None:
            below_limit = message.allowed - message.allocated - unused
            if below_limit < message.requested:  # No other process takes from the limit.
                room, others = min(room, below_limit), 0
        is_large = max(unused, others) >= _WORTH_BLAMING * message.capacity
        if is_large and room + unused + others >= message.requested:
            return "other-process" if others > unused else "fragmentation"
        if message.unused is None and not message.allowed:  # The rest may be anyone's.
            room = message.capacity - (message.allocated or 0) - _DRIVER
        is_short = room < message.requested + _WORTH_BLAMING * message.capacity
        return "tensors" if message.is_whole and is_short else None

    @cached_property
    def allocation(self) -> list[str]:
        """Return the names of the job's tensors that have the failed size, the likeliest first."""
        return tensors_of_size(self.outcome, self.log.message) if self.log.message else []

    @cached_property
    def shorter_batch(self) -> int | None:
        """Return the tokens whose logits would have that size, if lengths vary and none has it."""
        outcome, message = self.outcome, self.log.message
        lower = (gap for gap in outcome.gaps if gap.memory == "less")
        may_be_shorter = any("data.lengths" in gap.settled_by for gap in lower)
        if message and not self.allocation and (outcome.job.batches or may_be_shorter):
            return tokens_of_logits(outcome, message.requested)
        return None

    @cached_property
    def contradictions(self) -> list[str]:
        """Return a sentence for each way in which the log cannot be of the simulated job."""
        if not (message := self.log.message):
            return []
        fit, found = self.outcome.verdict.device, []
        if message.capacity and abs(message.capacity / fit.capacity - 1) > _AGREEMENT:
            found.append(f"its GPU is no {self.outcome.job.cluster.device.name}")
        needed = (message.allocated or 0) + message.requested
        if needed > (1 + _AGREEMENT) * fit.point.bytes:
            found.append(f"its tensors need {format_bytes(needed)}, more than the simulated peak")
        elif self.cause == "tensors" and self.outcome.verdict.as_read == "fits":
            found.append("the job as read fits")
        if not self.allocation and not self.shorter_batch:
            found.append("no simulated tensor has the failed size")
        return found

    @cached_property
    def fix(self) -> Fix | None:
        """Return the fix that `zsim run` gives for the job, if it needs one."""
        return fix_for(self.outcome)

    def figures(self) -> dict[str, Any]:
        """Return what `zsim diagnose --log --json` prints."""
        message, fit = self.log.message, self.outcome.verdict.device
        sizes = ("requested", "capacity", "free", "allocated", "unused", "allowed")
        return {
            "cause": self.cause,
            "allocation": self.allocation,
            "shorter_batch_tokens": self.shorter_batch,
            "contradictions": self.contradictions,
            "other_error": self.log.other_error,
            "log": message
            and {f"{name}_bytes": getattr(message, name) for name in sizes}
            | {"other_processes_bytes": other_processes(message), "rank": message.rank},
            "simulated": {
                "verdict": self.outcome.verdict.word,
                "phase": fit.point.phase,
                "peak_bytes": fit.point.bytes,
                "margin_bytes": fit.margin,
                "capacity_bytes": fit.capacity,
            },
            "gaps": [gap.figures() for gap in self.outcome.gaps],
            "remedy": self.fix and self.fix.figures(),
        }


def other_processes(message: Message) -> int | None:
    """Return the bytes that other processes hold on the card, or None if it does not tell."""
    if message.capacity is None or message.free is None:
        return None
    used, listed = message.capacity - message.free, list(message.processes)
    reserved = (message.allocated or 0) + (message.unused or 0)
    own = message.own
    if own is None and listed and message.allocated is not None:
        # In a container the job has another id. It is the smallest that could hold its tensors.
        own = min((size for size in listed if size >= min(reserved, max(listed))), default=0)
        if own >= reserved or reserved > message.capacity:
            listed.remove(own)
        else:
            own = None
    if own is not None:
        return max(sum(listed), used - own if used - own > _DRIVER else 0)
    if message.allocated is None:
        return None
    # cudaMallocAsync does not say what its pool holds.
    return None if message.unused is None else max(0, used - reserved - _CONTEXT)
