"""Gathers flags and files into a scenario, and checks that it runs."""

from contextlib import suppress
from pathlib import Path

from zsim.calibration.fit import calibrate, read_measurements
from zsim.errors import ScenarioError
from zsim.frameworks.deepspeed.keys import BATCH_KEYS
from zsim.frameworks.deepspeed.reading import read_ds_config
from zsim.frameworks.job import Job
from zsim.hardware.presets import presets_like
from zsim.model.precision import PRECISIONS
from zsim.scenario.document import parse_document
from zsim.scenario.loading import Scenario
from zsim.simulation import write_program
from zsim.starter.accelerate import read_accelerate
from zsim.starter.draft import Draft
from zsim.units import parse_count

_FLAG = "read from the command line"
_USUAL_RANKS = 8


def compose(
    folder: Path,
    model: str,
    deepspeed: Path | None = None,
    accelerate: Path | None = None,
    nccl_log: Path | None = None,
    device: str | None = None,
    ranks: int | None = None,
) -> tuple[str, list[str]]:
    """The text of a scenario that will lie in `folder`, and warnings about it."""
    draft = Draft()
    is_path = False
    with suppress(OSError):
        is_path = bool(model) and Path(model).exists()
    draft.put("model", Path(model) if is_path else model, _FLAG)
    draft.put("cluster.device", device, _FLAG)
    draft.put("cluster.ranks", ranks, _FLAG)
    named = read_accelerate(accelerate, draft) if accelerate else None
    if ds_config := deepspeed or named:
        _add_deepspeed(draft, ds_config)
    notes = _add_links(draft, nccl_log) if nccl_log else []
    draft.put("cluster.device", "h100-80gb", "assumed")
    draft.put("cluster.ranks", _USUAL_RANKS, "assumed")
    draft.put("sharding.framework", "fsdp", "assumed; or ddp, torch-zero, deepspeed, megatron")
    _add_assumptions(draft, _job(draft))
    return draft.text(folder), notes + _job(draft).remarks.warnings


def _job(draft: Draft) -> Job:
    data, _ = parse_document(draft.text(Path()))
    try:
        return write_program(Scenario(data))[0].job
    except ScenarioError as error:
        if "ranks" in error.message:
            error.message += (
                f" (the rank count is {draft.entries['cluster.ranks'].origin}; --ranks sets it)"
            )
        raise


def _add_deepspeed(draft: Draft, path: Path) -> None:
    draft.choose_framework("deepspeed", f"derived from {path.name}")
    draft.entries = {k: e for k, e in draft.entries.items() if not k.startswith("sharding.options")}
    draft.put("sharding.options", path, "read each time the scenario runs")
    config = read_ds_config(path)
    with suppress(ValueError, ZeroDivisionError):  # Unless all three are numbers.
        total, micro_batch, accumulation = (parse_count(config.get(key)) for key in BATCH_KEYS)
        draft.put(
            "cluster.ranks",
            total // (micro_batch * accumulation),
            f"derived from the batch sizes in {path.name}",
        )


def _add_links(draft: Draft, path: Path) -> list[str]:
    measured = read_measurements([path])
    if len(like := presets_like(measured.device or "")) == 1:
        draft.put("cluster.device", like[0], f"read from {path.name}")
    calibration = calibrate(measured, device=draft.get("cluster.device"))
    cluster, stated = calibration.cluster, measured.samples[0].ranks_per_node
    draft.put("cluster.ranks", max(s.span for s in measured.samples), f"read from {path.name}")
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
    if job.precision.name in PRECISIONS:
        values["training.precision"] = job.precision.name
    for key, value in values.items():
        if key in assumed:
            draft.put(key, value, "assumed")
