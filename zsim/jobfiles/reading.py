"""This module turns job files and flags into a scenario, for `zsim.load` and `zsim init`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from zsim.frameworks.deepspeed.options import BATCH_KEYS
from zsim.hardware.names import presets_like
from zsim.io.errors import ScenarioError
from zsim.io.files import naming
from zsim.io.schema import Count, Patterns, parse_value
from zsim.job.job import Job
from zsim.jobfiles.accounting import account_for, put_regular_keys
from zsim.jobfiles.alternatives import read_largest
from zsim.jobfiles.documents import Document, JobFiles
from zsim.jobfiles.draft import Draft, Entry
from zsim.jobfiles.job_file import (
    open_job,
    open_named_configs,
    runs_of,
    without_job_file,
)
from zsim.jobfiles.keys import Statement
from zsim.jobfiles.launchers import launch_size, put_launch_size
from zsim.jobfiles.parsed_job import ParsedJob, loaded_preset
from zsim.jobfiles.script_launches import Launch
from zsim.jobfiles.table import key_table
from zsim.jobfiles.tools import ds_config, multimodal, trainer_core
from zsim.jobfiles.tools.tool import Tool
from zsim.model.precision import PRECISIONS
from zsim.model.preset_names import quantization_named
from zsim.model.readers import hub
from zsim.scenario.loading import Origin, Scenario
from zsim.simulation.run import layouts_of

_FLAG = "read from the command line"
_DEFAULT_RANKS = 8


def load_job(
    path: Path | None,
    overrides: Mapping[str, Any] | None,
    accelerate: str | PathLike[str] | None,
    deepspeed: str | PathLike[str] | None,
    env: Mapping[str, str] | None,
) -> Scenario:
    """Return the scenario of a job file, or of flags alone. The arguments are `zsim.load`'s."""
    rest = dict(overrides or {})
    ranks = rest.pop("cluster.ranks", None)
    device = rest.get("cluster.device.preset") or rest.get("cluster.device")
    given = Given(
        model=rest.pop("model.source", None) or rest.pop("model", None),
        ranks=None if ranks is None else parse_value(Count, ranks, "cluster.ranks"),
        device=device.get("preset") if isinstance(device, Mapping) else device,
        accelerate=Path(accelerate) if accelerate else None,
        deepspeed=Path(deepspeed) if deepspeed else None,
        env=env or {},
        ignored=parse_value(Patterns, rest.pop("ignore", None) or (), "ignore"),
    )
    if not path and given.model is None:
        raise ScenarioError("give a scenario or a job file, or --model and --ranks")
    return scenario_of(JobFiles(path) if path else None, given).replace(rest)


@dataclass(frozen=True, kw_only=True)
class Given:
    """The command line supplies these values, which win over every file."""

    model: Any = None
    ranks: int | None = None
    device: str | None = None
    deepspeed: Path | None = None
    accelerate: Path | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    ignored: Sequence[str] = ()

    def draft(self) -> Draft:
        """Return a draft that holds only these values."""
        draft, model = Draft(self.ignored), self.model
        with suppress(OSError, ValueError):
            if isinstance(model, str) and model and Path(model).exists():
                model = Path(model)
        if isinstance(model, str) and "/" in model and not model.lower().startswith(hub.PREFIX):
            model = loaded_preset(model) or model
        draft.put("model.source", model, _FLAG)
        draft.put("cluster.device", self.device, _FLAG)
        draft.put("cluster.ranks", self.ranks, _FLAG)
        return draft

    def quantized_model(self) -> Statement | None:
        """Return the model as a statement, if its name says that the weights are quantized."""
        if not (isinstance(self.model, str) and quantization_named(self.model)):
            return None
        return Statement(self.model, Document("the command line", "", "yaml"), ("--model",))


def scenario_of(files: JobFiles | None, given: Given) -> Scenario:
    """Return the scenario of a job's files, or without any, of the flags alone."""
    draft = read_job(files, given)[1].draft if files else _draft_from_flags(given, None)[0]
    _assume_device(draft)
    origin = Origin(
        files.main if files else None,
        assumed={key: str(e.value).lower() for key, e in draft.entries.items() if not e.is_stated},
        warnings=tuple(draft.warnings),
        notes=tuple(draft.notes),
        given=given,
    )
    return Scenario(draft.data(origin.folder), origin)


def read_job(files: JobFiles, given: Given) -> tuple[Tool, ParsedJob]:
    """Return the job's tool, and the job with its draft scenario filled in."""
    files.env = given.env
    if runs := runs_of(files):
        return read_largest(runs, partial(_read_launch, files, given), files.choice)
    return _read_launch(files, given, None)


def _read_launch(files: JobFiles, given: Given, launch: Launch | None) -> tuple[Tool, ParsedJob]:
    files = JobFiles(files.main, files.replaced)
    files.env = given.env
    tool, job = open_job(files, given.draft(), given.accelerate, given.deepspeed, launch=launch)
    job.model_named_at = given.quantized_model()
    with naming(files.main):
        tool.read(job)
        put_regular_keys(job, job.keys)
        multimodal.put_images(job)
        multimodal.put_recurrence(job)
        account_for(job, job.keys)
        job.put_quantization()
    return tool, job


def _assume_device(draft: Draft) -> None:
    if not draft.get("cluster.device"):
        draft.put("cluster.device", "h100-80gb", "assumed")
        draft.notes.insert(0, "Which GPU is it? h100-80gb is assumed; --device names another.")


def compose(
    folder: Path, given: Given, job_file: Path | None = None, nccl_log: Path | None = None
) -> tuple[str, list[str]]:
    """Return the text of a checked scenario that will lie in `folder`, and its warnings."""
    if job_file:
        draft = read_job(JobFiles(job_file), given)[1].draft
        notes = _add_links(draft, nccl_log) if nccl_log else []
    else:
        draft, notes = _draft_from_flags(given, nccl_log)
    _assume_device(draft)
    job = _checked_job(draft, job_file)
    _add_assumptions(draft, job)
    return draft.text(folder), notes + draft.warnings + job.remarks.warnings


def _draft_from_flags(given: Given, nccl_log: Path | None) -> tuple[Draft, list[str]]:
    if given.model is None:
        raise ScenarioError("give a job file with --from, or a model with --model")
    job = without_job_file(draft := given.draft())
    job.model_named_at = given.quantized_model()
    job.put_quantization()
    open_named_configs(job, given.accelerate, given.deepspeed)
    put_launch_size(draft, launch_size(job.launcher, job.accelerate))
    config = ds_config.ds_config_of(job)
    if config:
        total, batch, steps = (config.keys.count(key) for key in BATCH_KEYS)
        if total.value and batch.value and steps.value:
            ranks = total.value // (batch.value * steps.value)
            job.put("cluster.ranks", total.derive(ranks or None))
    notes = _add_links(draft, nccl_log) if nccl_log else []
    draft.put("cluster.ranks", _DEFAULT_RANKS, "assumed")
    if config or given.accelerate:
        job.keys.use(key_table("trainer"))
        arguments = trainer_core.standard_arguments(job)
        if not (config and config.document and ds_config.leaves_batch_to_trainer(config.document)):
            arguments = replace(arguments, batch=Entry(1, "assumed"))
        trainer_core.put_arguments(job, arguments)
    draft.put("sharding.framework", "fsdp", "assumed; or ddp, torch-zero, deepspeed, megatron")
    return draft, notes


def _checked_job(draft: Draft, job_file: Path | None) -> Job:
    """Return the draft's job, or raise an error that says where the bad value came from."""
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
    """Put the cluster that an nccl-tests log measured, and return the fit's notes."""
    from zsim.calibration.fit import calibrate, read_measurements

    measured, origin = read_measurements([path]), f"read from {path.name}"
    if len(like := presets_like(measured.device or "")) == 1:
        draft.put("cluster.device", like[0], origin)
    calibration = calibrate(measured, device=draft.get("cluster.device"))
    cluster, stated = calibration.cluster, measured.samples[0].ranks_per_node
    ranks = measured.ranks or max(s.span for s in measured.samples)
    draft.put("cluster.ranks", ranks, origin)
    draft.put(
        "cluster.ranks_per_node", cluster.get("ranks_per_node"), origin if stated else "assumed"
    )
    for link in ("intra_node", "inter_node"):
        draft.put(f"cluster.{link}", cluster.get(link), f"derived from {path.name}, by fitting")
    return [note for note in calibration.notes if "--ranks-per-node" not in note]


def _add_assumptions(draft: Draft, job: Job) -> None:
    """Write out the defaults that matter most, so that they are easy to change."""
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
