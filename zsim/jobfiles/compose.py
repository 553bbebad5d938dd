"""Gathers flags and files into a scenario, and checks that it runs."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from zsim.frameworks.deepspeed.options import BATCH_KEYS
from zsim.hardware.names import presets_like
from zsim.io.errors import ScenarioError
from zsim.io.files import naming
from zsim.job.job import Job
from zsim.jobfiles.documents import JobFiles
from zsim.jobfiles.draft import Draft, Entry
from zsim.jobfiles.job_file import name_files, open_job, without_job_file
from zsim.jobfiles.ranks import put_size, size_of
from zsim.jobfiles.reading import Reading
from zsim.jobfiles.tools import ds_config, trainer_core
from zsim.jobfiles.tools.tool import Tool
from zsim.model.precision import PRECISIONS
from zsim.scenario.loading import Scenario
from zsim.simulation.run import layouts_of

_FLAG = "read from the command line"
_USUAL_RANKS = 8


@dataclass(frozen=True, kw_only=True)
class Given:
    """What the command line supplies. It wins over every file."""

    model: Any = None
    ranks: int | None = None
    device: str | None = None
    deepspeed: Path | None = None
    accelerate: Path | None = None

    def draft(self) -> Draft:
        draft, model = Draft(), self.model
        with suppress(OSError, ValueError):
            if isinstance(model, str) and model and Path(model).exists():
                model = Path(model)
        draft.put("model.source", model, _FLAG)
        draft.put("cluster.device", self.device, _FLAG)
        draft.put("cluster.ranks", self.ranks, _FLAG)
        return draft


def read_job(files: JobFiles, given: Given) -> tuple[Tool, Reading]:
    tool, job = open_job(files, given.draft(), given.accelerate, given.deepspeed)
    with naming(files.main):
        tool.read(job)
    return tool, job


def assume_device(draft: Draft) -> None:
    if not draft.get("cluster.device"):
        draft.put("cluster.device", "h100-80gb", "assumed")
        draft.notes.insert(0, "Which GPU is it? h100-80gb is assumed; --device names another.")


def compose(
    folder: Path, given: Given, job_file: Path | None = None, nccl_log: Path | None = None
) -> tuple[str, list[str]]:
    """The text of a scenario that will lie in `folder`, and warnings about it."""
    if job_file:
        draft = read_job(JobFiles(job_file), given)[1].draft
        notes = _add_links(draft, nccl_log) if nccl_log else []
    else:
        draft, notes = _without_job_file(given, nccl_log)
    assume_device(draft)
    job = _job(draft, job_file)
    _add_assumptions(draft, job)
    return draft.text(folder), notes + draft.warnings + job.remarks.warnings


def _without_job_file(given: Given, nccl_log: Path | None) -> tuple[Draft, list[str]]:
    if given.model is None:
        raise ScenarioError("give a job file with --from, or a model with --model")
    job = without_job_file(draft := given.draft())
    name_files(job, given.accelerate, given.deepspeed)
    put_size(draft, size_of(job.launcher, job.accelerate))
    config = ds_config.ds_config_of(job)
    if config:
        total, batch, steps = (config.keys.count(key) for key in BATCH_KEYS)
        if total.value and batch.value and steps.value:
            job.put(
                "cluster.ranks", total.gives(total.value // (batch.value * steps.value) or None)
            )
    notes = _add_links(draft, nccl_log) if nccl_log else []
    draft.put("cluster.ranks", _USUAL_RANKS, "assumed")
    if config or given.accelerate:
        job.keys.tool = "Trainer"
        arguments = trainer_core.usual_arguments(job)
        if not (config and config.document and ds_config.leaves_batch_to_trainer(config.document)):
            arguments = replace(arguments, batch=Entry(1, "assumed"))
        trainer_core.put_arguments(job, arguments)
    draft.put("sharding.framework", "fsdp", "assumed; or ddp, torch-zero, deepspeed, megatron")
    return draft, notes


def _job(draft: Draft, job_file: Path | None) -> Job:
    try:
        return layouts_of(Scenario(draft.data(Path())))[0].job
    except ScenarioError as error:
        error.file = error.file or (str(job_file) if job_file else None)
        if entry := draft.entries.get(error.key or ""):
            error.message += f" (it is {entry.origin})"
        if "ranks" in error.message and error.key != "cluster.ranks":
            error.message += (
                f" (the rank count is {draft.entries['cluster.ranks'].origin}; --ranks sets it)"
            )
        raise


def _add_links(draft: Draft, path: Path) -> list[str]:
    from zsim.calibration.fit import calibrate, read_measurements

    measured = read_measurements([path])
    if len(like := presets_like(measured.device or "")) == 1:
        draft.put("cluster.device", like[0], f"read from {path.name}")
    calibration = calibrate(measured, device=draft.get("cluster.device"))
    cluster, stated = calibration.cluster, measured.samples[0].ranks_per_node
    ranks = measured.ranks or max(s.span for s in measured.samples)
    draft.put("cluster.ranks", ranks, f"read from {path.name}")
    draft.put(
        "cluster.ranks_per_node",
        cluster.get("ranks_per_node"),
        f"read from {path.name}" if stated else "assumed",
    )
    for link in ("intra_node", "inter_node"):
        draft.put(f"cluster.{link}", cluster.get(link), f"derived from {path.name}, by fitting")
    return [note for note in calibration.notes if "--ranks-per-node" not in note]


def _add_assumptions(draft: Draft, job: Job) -> None:
    """The defaults that matter most are written out, so that they are easy to change."""
    training, assumed = job.settings.training, job.remarks.assumptions
    values = {
        "training.sequence_length": job.workload.sequence_length,
        "training.micro_batch": training.micro_batch,
        "training.accumulation": training.accumulation,
        "training.recompute": training.recompute,
        "optimizer.name": job.settings.optimizer.name,
    }
    if job.workload.precision.name in PRECISIONS:
        values["training.precision"] = job.workload.precision.name
    for key, value in values.items():
        if key in assumed:
            draft.put(key, value, "assumed")
