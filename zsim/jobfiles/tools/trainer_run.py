"""This module reads what Trainer does around its steps: sampling, evaluating, saving, reloading."""

import math
from collections.abc import Mapping

from pydantic import FiniteFloat

from zsim.jobfiles.draft import Entry
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings
from zsim.jobfiles.tools.ds_config import DsConfig, ds_config_of

_SAMPLERS = ("random", "sequential", "group_by_length", "batch_rebalance")
_GATHERS = (
    "zero_optimization.stage3_gather_16bit_weights_on_model_save",
    "zero_optimization.stage3_gather_fp16_weights_on_model_save",
    "zero_optimization.gather_16bit_weights_on_model_save",
)


def put_sampling(job: ParsedJob) -> None:
    """Put the epochs, and how the sampler orders and drops samples."""
    keys = job.keys
    sampler = keys.choice(_SAMPLERS, "train_sampling_strategy")
    job.put_if(sampler.derive(sampler.value == "group_by_length"), "data.grouped", True)
    job.put_if(keys.switch("group_by_length"), "data.grouped", True)
    job.put_if(keys.switch("dataloader_drop_last"), "data.drop_last", True)
    if sampler.value == "batch_rebalance" and (stated := keys.find("train_sampling_strategy")):
        job.gap(stated, "micro-batches that are balanced by their tokens are not modelled", "same")
    put_epochs(job, "num_train_epochs")


def put_epochs(job: ParsedJob, name: str) -> None:
    """Put the epochs that a key states. They decide no peak, so an unknown count is passed over."""
    if job.keys.is_known(name) and ((epochs := job.keys.get(FiniteFloat, name)).value or 0) > 1:
        job.put("data.epochs", epochs._replace(value=math.ceil(epochs.value)))


def doubt_documents(job: ParsedJob, packs: Entry) -> None:
    """Make a gap of packed documents that attend only to themselves, which takes less time."""
    reason = "each packed document attends only to itself, and their lengths are unknown"
    job.gap(packs.key, reason, "same", settled_by=["training.document_length", "data.lengths"])


def evaluation_batch(job: ParsedJob) -> Entry:
    """Return the samples that each rank evaluates at once, or None if the job never evaluates."""
    keys = job.keys
    evaluates = keys.is_on("eval_strategy") or keys.is_on("do_eval") or keys.is_on("eval_on_start")
    return keys.count("per_device_eval_batch_size") if evaluates else Entry(None, "assumed")


def put_evaluation(job: ParsedJob, batch: Entry) -> None:
    """Put the evaluation of so many samples on each rank, unless that is None."""
    if not batch.value:
        return
    job.put("evaluation.micro_batch", job.in_sequences(batch))
    if job.keys.is_on("predict_with_generate"):
        reason = "the evaluation generates text, whose cache is not modelled"
        job.gap("predict_with_generate", reason, "more", phases=["evaluation"])


def put_saves(job: ParsedJob, config: DsConfig | None) -> None:
    """Put how the job saves and reloads. Call this once the framework is put."""
    keys, draft = job.keys, job.draft
    is_fsdp = draft.get("sharding.framework") in ("fsdp", "fsdp1")
    if config:
        gathers = draft.get("sharding.stage") != 3 or draft.get("model.lora.rank")
        gathers = gathers or config.keys.switch(*_GATHERS).value
    else:
        gathers = is_fsdp and draft.get("checkpoint.mode") == "consolidated"
    origin = "derived: Trainer begins each save by gathering the weights"
    draft.put("checkpoint.gather_on_save", True if gathers else None, origin)
    if keys.is_known("save_steps") and keys.is_known("save_strategy"):  # They decide no peak.
        steps = keys.get(FiniteFloat, "save_steps")
        if keys.string("save_strategy").value == "steps" and (steps.value or 0) >= 1:
            job.put("checkpoint.interval", steps._replace(value=f"{steps.value:.0f} steps"))
    if is_fsdp and gathers:
        _put_weights_only(job)
    if config:
        job.put_if(keys.switch("load_best_model_at_end"), "checkpoint.resume", "in-place")
    loads_state = keys.is_on("resume_from_checkpoint") and not keys.is_on("resume_only_model")
    if loads_state and (stated := keys.find("resume_from_checkpoint")):
        # The path may be one that only running the script would tell.
        job.draft.put("checkpoint.resume", "host", f"derived from {stated.place}")


def _put_weights_only(job: ParsedJob) -> None:
    """Put that FSDP gathers no optimizer state, which a job that never saves spares too."""
    keys = job.keys
    never = keys.has("save_strategy") and not keys.is_on("save_strategy")
    if not (never or keys.switch("save_only_model").value):
        return
    name = "save_strategy" if never else "save_only_model"
    if keys.is_on("resume_from_checkpoint"):  # A scenario loads what it saves.
        reason = "the job saves only its weights, and zsim gathers the state that it resumes from"
        job.gap(name, reason, "less", extremes=[{"checkpoint.mode": "sharded"}], phases=["save"])
    else:
        job.put("checkpoint.weights_only", keys.get(object, name).derive(True))


def write_run(job: ParsedJob, plan: PlannedSettings) -> None:
    """Write the evaluation's batch, a save without a gather, and the grouping by length."""
    keys, known = job.keys, job.keys.table.keys if job.keys.table else {}
    size = plan.changed_setting(job.draft, "evaluation.micro_batch")
    if size and job.draft.get("evaluation.micro_batch"):
        name = "eval_batch_size" if "eval_batch_size" in known else "per_device_eval_batch_size"
        keys.set(max(1, size // (2 if job.has_pairs else 1)), name)
    if plan.changed_setting(job.draft, "checkpoint.gather_on_save", False) is False:
        config = ds_config_of(job) if plan["sharding.framework"] == "deepspeed" else None
        if config and config.document and config.keys.switch(*_GATHERS).value:
            config.keys.set(False, *_GATHERS)
    if plan.changed_setting(job.draft, "data.grouped", False):
        has_own = "group_by_length" in known and known["group_by_length"].default is False
        if has_own or "train_sampling_strategy" not in known or any(job.retired_keys()):
            keys.set(True, "group_by_length")
        else:
            keys.set("group_by_length", "train_sampling_strategy")


def write_batching(job: ParsedJob, plan: PlannedSettings, switches: Mapping[str, str]) -> None:
    """Write how samples are batched, given the tool's switch for each way but padding."""
    if job.draft.get("data.batching") and (way := plan.changed_setting(job.draft, "data.batching")):
        for own, name in switches.items():
            if own == way or job.keys.is_on(name):
                job.keys.set(own == way, name)
