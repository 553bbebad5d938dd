"""This module reads and writes the ds_config of a job under Trainer or accelerate."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hjson

from zsim.frameworks.deepspeed.config import (
    gaps_of,
    is_auto,
    obstacles,
    optimizer_name,
    read_ds_config,
    stated_ds_config,
    usual_name,
)
from zsim.frameworks.deepspeed.options import BATCH_KEYS
from zsim.io.errors import ScenarioError
from zsim.jobfiles.documents import Document
from zsim.jobfiles.draft import Entry
from zsim.jobfiles.keys import Keys, Statement, flattened, named_document
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings
from zsim.jobfiles.tools.accelerate import distributed_type, leave_sharding_to_trainer

TOTAL, MICRO_BATCH, ACCUMULATION = BATCH_KEYS
CLIPPING = "gradient_clipping"
ON_HOST = {"device": "cpu", "pin_memory": True}
_IN_ACCELERATE = {
    "zero_stage": "zero_optimization.stage",
    "offload_optimizer_device": "zero_optimization.offload_optimizer.device",
    "offload_param_device": "zero_optimization.offload_param.device",
    "zero3_save_16bit_model": "zero_optimization.stage3_gather_16bit_weights_on_model_save",
    ACCUMULATION: ACCUMULATION,
    CLIPPING: CLIPPING,
}
_RATIO = "zero_optimization.offload_optimizer.ratio"
_REFUSED_WITH = {
    "fsdp": "beside deepspeed; remove one",
    "auto_find_batch_size": "under DeepSpeed's stage 3",
    "load_best_model_at_end": "beside save_only_model under DeepSpeed",
}
_FROM_TRAINER = (*BATCH_KEYS, CLIPPING, "bf16", "fp16")


@dataclass
class DsConfig:
    """This is a job's DeepSpeed config, without the keys whose value is `"auto"`."""

    keys: Keys
    document: Document | None
    """This is None if accelerate's own keys stand for the file."""
    origin: str

    @property
    def half(self) -> Entry:
        """Return the 16-bit dtype that it turns on, if any."""
        for name, dtype in (("bf16", "bf16"), ("bfloat16", "bf16"), ("fp16", "fp16")):
            if (entry := self.keys.switch(f"{name}.enabled")).value:
                return entry.derive(dtype)
        return Entry(None, "assumed")

    @property
    def optimizer(self) -> Entry:
        """Return zsim's name for its optimizer, if it has one."""
        kind = self.keys.string("optimizer.type", default="")
        return kind.derive(optimizer_name(kind.value, self.keys.is_on("optimizer.params.momentum")))


def supply_built_in(job: ParsedJob, name: str, zero: dict[str, Any]) -> None:
    """Stand in for a tool's own ds_config, which leaves all but these ZeRO settings to Trainer."""
    config = {
        **{dtype: {"enabled": "auto"} for dtype in ("bf16", "fp16")},
        **dict.fromkeys((*BATCH_KEYS, CLIPPING), "auto"),
        "zero_optimization": zero,
    }
    job.files.replaced.setdefault(name, json.dumps(config, indent=2))


def ds_config_of(job: ParsedJob) -> DsConfig | None:
    """Return the job's DeepSpeed config, or None if it does not use DeepSpeed."""
    if stated := job.keys.find("deepspeed"):
        return _from_document(stated, job)
    kind = distributed_type(job.accelerate)
    if kind.value != "deepspeed":
        return None
    if stated := job.accelerate.find("deepspeed_config_file"):
        if both := job.accelerate.find(*_IN_ACCELERATE):
            raise both.error("accelerate refuses this beside deepspeed_config_file; remove one")
        return _from_document(stated, job)
    keys = Keys(job.accelerate.document)
    for name, place in _IN_ACCELERATE.items():
        if (stated := job.accelerate.find(name)) and not is_auto(stated.value):
            keys.add(place, stated)
    return DsConfig(keys, None, kind.derive(None).origin)


def _from_document(stated: Statement, job: ParsedJob) -> DsConfig:
    document = named_document(stated, job.files, "json", "--deepspeed")
    keys = Keys(document)
    for path, value in flattened(_content(document), ()):
        if not is_auto(value):
            keys.add(".".join(path).lower(), Statement(value, document, path))
    return DsConfig(keys, document, f"derived from {stated.place}")


def _content(document: Document) -> dict[str, Any]:
    if document.path and not document.is_unsaved:
        return read_ds_config(document.path)
    with suppress(hjson.HjsonDecodeError):
        if isinstance(content := hjson.loads(document.text, object_pairs_hook=dict), dict):
            return content
    raise ScenarioError("not JSON that DeepSpeed could read", file=document.name)


def leaves_batch_to_trainer(document: Document) -> bool:
    """Return whether the ds_config leaves the micro-batch to Trainer."""
    return is_auto(_content(document).get(MICRO_BATCH))


def put_ds_config(job: ParsedJob, config: DsConfig, overridden: list[str]) -> None:
    """Put DeepSpeed and its options. For the `overridden` keys the scenario's value counts."""
    draft, document, keys = job.draft, config.document, config.keys
    draft.choose_framework("deepspeed", config.origin)
    old_style = keys.find("zero_optimization")
    default = int(old_style is not None and old_style.value is True) if document else 2
    keys.tool = "DeepSpeed" if document else "accelerate"
    stage = keys.get(int, "zero_optimization.stage", default=default)
    job.put("sharding.stage", stage)
    for name in overridden:
        draft.put(f"sharding.options.{name}", "auto", "derived: the scenario's value counts")
    if document and document.path and not document.is_unsaved:
        key = "sharding.options.file" if overridden else "sharding.options"
        draft.put(key, document.path, "read each time the scenario runs")
    elif document:
        for name, value in _content(document).items():
            if name.isidentifier() and name not in overridden:
                draft.put(f"sharding.options.{name}", value, f"read from {document.name}")
    else:
        job.put("sharding.options.zero_optimization.stage", stage)
        for name in keys.statements.keys() - {ACCUMULATION, CLIPPING}:
            job.put(f"sharding.options.{name}", keys.get(Any, name))
    _put_zero_init(job, stage.value)
    _check(job, config, stage.value)


def _check(job: ParsedJob, config: DsConfig, stage: int) -> None:
    """Refuse what DeepSpeed or Trainer would stop at, and put the ds_config's gaps."""
    document = config.document
    content = _content(document) if document else job.draft.data(Path())["sharding"]["options"]
    file = str(document.path or document.name) if document else None
    for key, why in obstacles(content, stage) if job.is_from_file else ():
        raise ScenarioError(f"DeepSpeed will not start: {why}", key, file)
    for name, is_refused in (
        ("fsdp", job.keys.has("deepspeed")),
        ("auto_find_batch_size", stage == 3),
        ("load_best_model_at_end", job.keys.is_on("save_only_model")),
    ):
        if is_refused and job.keys.is_on(name) and (stated := job.keys.find(name)):
            raise stated.error(f"Trainer refuses this {_REFUSED_WITH[name]}")
    with suppress(ScenarioError):  # Preparing the job reports it, with its place.
        for gap in gaps_of(content):
            settled = {"settle": gap.advice, "settled_by": ("sharding.framework", *gap.settled_by)}
            job.draft.gaps.append(gap.model_copy(update=settled))
    ratio = config.keys.find(_RATIO)
    if ratio and config.keys.number(_RATIO).value < 1 and not config.optimizer.value:
        job.gap(
            ratio,
            "Trainer's optimizer adds a sub-group of vectors, so one more may stay on the device",
            "more",
            settle="Name the optimizer in the ds_config.",
            extremes=[{f"sharding.options.{_RATIO}": 0}],
        )


def _put_zero_init(job: ParsedJob, stage: int) -> None:
    zero_init = job.accelerate.switch("zero3_init_flag", default=None)
    if zero_init.value is None or stage != 3:
        return
    job.put("checkpoint.start", zero_init.derive("meta" if zero_init.value else "every-device"))


def write_ds_config(job: ParsedJob, plan: PlannedSettings, batch: int) -> None:
    """Write the plan, with Trainer's per-device `batch`. A value that is `"auto"` stays so."""
    own = {
        MICRO_BATCH: batch,
        ACCUMULATION: plan["training.accumulation"],
        TOTAL: batch * plan["training.accumulation"] * plan.data_ranks,
        CLIPPING: plan["optimizer.clip_norm"] or 0,
    }
    config = ds_config_of(job)
    wanted, _ = stated_ds_config(plan.job.settings.sharding.options, plan.job.folder)
    stage = plan.option("zero_optimization.stage")
    if config and (config.document or not plan.changes("sharding.")):
        if config.document and plan.changes("sharding."):
            _edit(config.document, wanted, stage)
        for name in own.keys() & config.keys.statements.keys():
            config.keys.set(own[name], name)
        return
    leave_sharding_to_trainer(job.accelerate)
    if (dtype := plan.job.workload.precision.parameter) != "fp32":
        own[dtype] = {**wanted.get(dtype, {}), "enabled": True}
    document = job.files.new("ds_config.json", job.keys.document, "deepspeed")
    document.edits |= {(name,): value for name, value in (wanted | own).items()}
    if not isinstance(wanted.get("zero_optimization"), dict):
        document.edits["zero_optimization",] = {}
    document.edits["zero_optimization", "stage"] = stage


def _edit(document: Document, wanted: dict[str, Any], stage: int) -> None:
    old, new = (
        {
            path: value
            for path, value in flattened(content, ())
            if not isinstance(value, dict) and usual_name(path[0]) not in _FROM_TRAINER
        }
        for content in (_content(document), wanted)
    )
    new["zero_optimization", "stage"] = stage
    document.edits |= {path: new.get(path) for path in old | new if old.get(path) != new.get(path)}
