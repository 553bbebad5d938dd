"""An epoch of samples that vary in length, in plain words."""

from collections.abc import Sequence

from zsim.analysis.batching import BatchingGain
from zsim.analysis.whole_run import HOUR
from zsim.io.errors import counted
from zsim.io.units import format_seconds
from zsim.report.fixes import edit_text
from zsim.report.sentences import amount, range_text
from zsim.result.outcome import Outcome
from zsim.samples.batches import Batches

_BATCHINGS = {
    "pad": "padded to each micro-batch's longest",
    "pad-full": "padded to the limit",
    "padding-free": "joined without padding",
    "pack": "packed",
}


def epoch_sentence(outcome: Outcome) -> str:
    """Give the epoch's time and cost, and the shares that padding and waiting take."""
    job = outcome.job
    if not (epoch := outcome.epoch):
        return ""
    low, high, _ = outcome.step_time_range
    likely = range_text(low * epoch.steps, high * epoch.steps)
    text = f"{format_seconds(epoch.seconds)} (likely {likely}) for {counted(epoch.steps, 'step')}"
    seconds = (epochs := job.settings.data.epochs) * epoch.seconds
    if epochs > 1:
        text += f"; {epochs:,} epochs take {format_seconds(seconds)}"
    if price := job.settings.cluster.price:
        cost = amount(price * job.cluster.ranks * seconds / HOUR)
        text += f", at a cost of {cost} at {price:g} a GPU-hour"
    return (
        f"{text}\n{epoch.padding_seconds / epoch.seconds:.0%} of it goes to padding, and "
        f"{epoch.waiting_seconds / epoch.seconds:.0%} to waiting for ranks with longer samples"
    )


def samples_sentence(outcome: Outcome) -> str:
    """Describe the samples, what the limit takes from them, and the largest micro-batch."""
    if not (batches := outcome.job.batches):
        return ""
    workload = outcome.job.workload
    if rl := outcome.job.settings.rl:
        return (
            f"{rl.sequences:,} of {batches.kept.mean():,.0f} tokens on average, in "
            f"{counted(rl.updates, 'optimizer step')}; peaks are those of a micro-batch of "
            f"{workload.micro_batch} x {workload.sequence_length:,}"
        )
    return (
        f"{samples_text(batches)}; {cut_text(batches)}\nthe peak is that of the largest "
        f"micro-batch, {workload.micro_batch} x {workload.sequence_length:,} tokens"
    )


def samples_text(batches: Batches) -> str:
    """Count the samples that are trained on, and say how they are batched."""
    data, kept = batches.data, batches.kept
    how = ("grouped by length and " if data.grouped else "") + _BATCHINGS[data.batching]
    return f"{counted(len(kept), 'sample')} of {kept.mean():,.0f} tokens on average, {how}"


def cut_text(batches: Batches) -> str:
    """Say how many samples and tokens the limit takes."""
    lengths, limit = batches.lengths, batches.loader.limit
    if not (over := int((lengths > limit).sum())):
        return f"none is over the limit of {limit:,}"
    if len(batches.kept) == len(lengths) and batches.kept.max() > limit:
        return f"{counted(over, 'sample')} over the limit of {limit:,} run on into the next row"
    fate = "drops" if batches.data.drop_long else "cuts"
    lost = 1 - batches.kept.sum() / lengths.sum()
    return f"the limit of {limit:,} {fate} {counted(over, 'sample')}, and {lost:.1%} of the tokens"


def gains_sentence(outcome: Outcome, gains: Sequence[BatchingGain]) -> str:
    """Return each better way to batch as the user would write it, with its simulated effect."""
    if not (epoch := outcome.epoch):
        return ""
    lines = []
    for gain in gains:
        steps = f", in {counted(gain.steps, 'larger step')}" if gain.steps < epoch.steps else ""
        verdict = "" if gain.verdict == outcome.verdict.as_read else f"; {gain.verdict}"
        lines.append(
            f"{edit_text(gain.edit, is_brief=True)}\n  simulated: an epoch takes "
            f"{format_seconds(gain.epoch_seconds)}, {1 - gain.epoch_seconds / epoch.seconds:.0%} "
            f"less{steps}{verdict}"
        )
    return "\n".join(lines)
