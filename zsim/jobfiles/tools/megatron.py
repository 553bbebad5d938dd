"""This module reads and writes a launch of Megatron-LM's training scripts."""

import re

from zsim.gaps import Overrides
from zsim.jobfiles.draft import Entry
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings
from zsim.jobfiles.table import key_table
from zsim.jobfiles.tools import megatron_core as core
from zsim.jobfiles.tools.megatron_flags import RECOMPUTATIONS, Flags, write_flags
from zsim.jobfiles.tools.megatron_model import doubt_dropout, put_sizes
from zsim.jobfiles.tools.tool import Request, Tool

_OTHER_MODELS = re.compile(r"pretrain_(bert|t5|vlm|retro|ict|vision)\w*\.py")
_REPLACED = {
    "batch_size": "micro-batch-size",
    "warmup": "lr-warmup-fraction",
    "model_parallel_size": "tensor-model-parallel-size",
}


def detect(job: ParsedJob) -> bool:
    """Return whether a script starts the job with Megatron-LM's flags and none of Trainer's."""
    own = job.keys.has("micro_batch_size", "num_layers", "tensor_model_parallel_size")
    trainers = ("model_name_or_path", "per_device_train_batch_size", "gradient_accumulation_steps")
    return bool(job.program and own and not job.keys.has(*trainers))


def read(job: ParsedJob) -> None:
    """Fill in the draft scenario from the script's flags."""
    keys = job.keys
    keys.use(key_table("megatron"))
    job.put_cluster(put_sizes(job))
    if other := _OTHER_MODELS.search(job.program[0]):
        job.gap(other[0], f"its {other[1]} model is simulated as a plain decoder", "either")
    core.put_layout(job)
    job.put_length(
        keys.count("seq_length"), "--seq-length", job.streams("Megatron joins documents")
    )
    _check(job)
    core.put_training(job, core.stated_precision(job))
    doubt_dropout(job)
    # An evaluation holds less than a step, so one of an unknown length can be left out.
    evaluates = keys.has("eval_interval") and keys.is_known("eval_iters")
    if evaluates and (rounds := keys.get(int, "eval_iters")).value > 0:
        batch = job.draft.get("training.micro_batch")
        samples = rounds.value * batch * job.draft.get("training.accumulation") * job.data_ranks
        job.put("evaluation.micro_batch", Entry(batch, "derived: it evaluates as it trains"))
        job.put("evaluation.samples", rounds.derive(samples))
    if keys.switch("async_save").value and not keys.switch("use_persistent_ckpt_worker").value:
        reason = "from release 0.17 on, the save blocks without --use-persistent-ckpt-worker"
        job.gap("async_save", reason, "same", phases=["save"])


def _check(job: ParsedJob) -> None:
    """Raise an error where the script's own validation does, and Megatron-Core's does not."""
    keys = job.keys
    for old, new in _REPLACED.items():
        if keys.has(old):
            raise core.refuse(job, old, f"write --{new}")
    length, positions = keys.count("seq_length").value, keys.count("max_position_embeddings").value
    if length and positions and length > positions:
        raise core.refuse(job, "seq_length", "this exceeds --max-position-embeddings")
    if keys.switch("optimizer_cpu_offload").value and not keys.switch(core.PRECISION_AWARE).value:
        why = "this needs --use-precision-aware-optimizer"
        raise core.refuse(job, "optimizer_cpu_offload", why)
    if "muon" in keys.string("optimizer").value and keys.switch("use_distributed_optimizer").value:
        why = "Muon does not take this; --optimizer dist_muon shards its state"
        raise core.refuse(job, "use_distributed_optimizer", why)
    interleaves_two = job.degree("virtual_stages") > 1 and job.degree("pipeline") == 2
    if interleaves_two and not keys.switch("overlap_p2p_communication").value:
        why = "without the overlap, it interleaves only over 3 or more pipeline ranks"
        raise core.refuse(job, "no_overlap_p2p_communication", why)


def write(job: ParsedJob, plan: PlannedSettings) -> None:
    """Set the layout, batch and optimizer flags that the plan changes."""
    job.keys.use(key_table("megatron"))
    job.keys.document.has_dashes = True
    flags = Flags(job.keys, bare_switches=True)
    if plan.changes("training.sequence_length"):
        flags.set(plan["training.sequence_length"], "seq_length")
    write_flags(job, plan, flags)
    if not plan.original:
        job.launch_notes.append(
            "Add these flags to your own, which describe the model: zsim does not know its "
            "numerics. The figures assume that dropout is 0."
        )


def _imposed(request: Request) -> Overrides:
    """Megatron compiles no model, and always has a master copy of 16-bit weights."""
    decided: Overrides = {"training.compile": False, "training.compile_loss": None}
    precision = request.job.workload.precision
    if not request.edits_own_file and not precision.master and precision.compute != "fp32":
        decided["training.precision"] = f"{precision.compute}-master"
    return decided


TOOL = Tool(
    name="Megatron-LM",
    detect=detect,
    read=read,
    write=write,
    frameworks=("megatron",),
    degrees=(*core.DEGREES, "expert_tensor"),
    recomputations=RECOMPUTATIONS,
    recomputes_by_chunk=True,
    losses=("in-place",),
    optimizers=("adamw", "adam", "sgd-momentum", "muon"),
    has_fp8=True,
    imposes=_imposed,
    fine_tunes=False,
    blank=(
        "pretrain.sh",
        "export CUDA_DEVICE_MAX_CONNECTIONS=1\n\n"
        "# Add the flags of your model, tokenizer, data and schedule.\n"
        "torchrun --nnodes 1 --nproc_per_node 1 pretrain_gpt.py\n",
    ),
)
