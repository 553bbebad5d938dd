"""The evaluation: forward passes without gradients, and the logits that Trainer keeps of them.

Only its last two micro-batches are simulated, and an epoch leaves its time out.
"""

from zsim.job.job import Job
from zsim.model.precision import FP32
from zsim.program.operations import COMPUTE, Category
from zsim.training.actions import evaluation_actions
from zsim.training.interpreter import Interpreter

PHASE = "evaluation"
SIMULATED_BATCHES = 2
"""Only the last micro-batches are run: a full one, and one that may be short."""
_KEPT, _GATHERED = "logits kept for the metrics", "logits of the last micro-batch"


def evaluation_batches(job: Job) -> tuple[int, int]:
    """Return how many micro-batches each rank evaluates, and the sequences in the last of them.

    Several ranks fill their last ones up with repeated samples, as accelerate does.
    """
    section = job.evaluation
    ranks, size = job.mesh.size("data"), section.micro_batch
    samples = section.samples or ranks * size
    count = -(-samples // (ranks * size))
    return count, size if ranks > 1 else samples - (count - 1) * size


def write_evaluation(trainer: Interpreter) -> None:
    """Add a stage's evaluation to its program, with the framework's own hooks around each pass."""
    job, out = trainer.job, trainer.out
    section = job.evaluation
    count, last = evaluation_batches(job)
    length, data = job.evaluation_length, job.mesh.group("data")
    samples = section.samples or data.size * section.micro_batch
    each = 0
    if section.keeps_logits:
        chunks = job.chunks_of("evaluated", last, length)
        each = FP32 * sum(p.logits for chunk in chunks for p in chunk.forward) // last
    first = max(0, count - SIMULATED_BATCHES)
    kept = first * data.size * section.micro_batch * each
    out.adjust(_KEPT, Category.ACTIVATION, kept)
    for number in range(first, count):
        sequences = last if number == count - 1 else section.micro_batch
        trainer.follow(evaluation_actions(job, number, sequences, length))
        out.begin(trainer.step, PHASE)
        new = data.size * sequences * each
        if new and data.size > 1:  # Every rank keeps every rank's logits.
            own = out.allocate(_GATHERED, Category.ACTIVATION, new // data.size)
            out.adjust(_KEPT, Category.ACTIVATION, new)
            out.collective("logits", "all_gather", new, data, COMPUTE, releases=(own,))
        else:
            out.adjust(_KEPT, Category.ACTIVATION, new)
        if kept:  # torch.cat makes the longer tensor before the shorter ones are freed.
            joined = min(kept + new, samples * each)
            out.scratch("copy of the kept logits", Category.ACTIVATION, joined, largest=joined)
            trainer.hooks.stage.copy_on_device("join the logits", joined)
        kept += new
    out.adjust(_KEPT, Category.ACTIVATION, -kept)
    trainer.hooks.after_evaluation()
