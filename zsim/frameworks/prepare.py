"""From a scenario to the job that it describes, with the defaults that were taken."""

from dataclasses import replace

from zsim.errors import ScenarioError
from zsim.frameworks.caveats import notes_for
from zsim.frameworks.framework import Framework
from zsim.frameworks.job import Job, Remarks
from zsim.frameworks.layout import Layout
from zsim.frameworks.options import parse_options
from zsim.frameworks.parallel.arrangement import arrange, warn_of_slow_layout
from zsim.frameworks.registry import FRAMEWORKS
from zsim.frameworks.traced import limits_of_trace, refuse_what_is_not_traced, sample_of
from zsim.frameworks.weights import as_held
from zsim.hardware.devices import Device
from zsim.hardware.kernels import peak_flops
from zsim.model.model import Model
from zsim.model.precision import Precision
from zsim.model.readers.sources import load_model
from zsim.model.tensors import elements_of
from zsim.model.transforms.dtypes import fp8_weights
from zsim.model.workload import USUAL_SEQUENCE_LENGTH, Workload
from zsim.scenario.forgotten_units import forgotten_units
from zsim.scenario.loading import Scenario
from zsim.scenario.settings import Settings
from zsim.schema import choose
from zsim.units import format_bandwidth, format_bytes


def framework_of(settings: Settings) -> Framework:
    return FRAMEWORKS[
        choose(settings.sharding.framework, FRAMEWORKS, "framework", "sharding.framework")
    ]


def prepare(scenario: Scenario) -> Job:
    framework, folder = framework_of(scenario.settings), scenario.origin.folder
    sharding = scenario.settings.sharding
    if sharding.framework != framework.name:  # Spelt another way.
        scenario = scenario.replace({"sharding.framework": framework.name})
    settings = scenario.settings
    model = load_model(settings.model, folder, sample_of(settings))
    if not elements_of(model.trainable):
        raise ScenarioError("nothing is trainable, so there is no step to simulate", "model")
    remarks = Remarks(
        [*forgotten_units(scenario.data, framework.name), *model.warnings], list(model.notes)
    )
    if framework.configure:
        settings, options = framework.configure(settings, model, folder, remarks)
    else:
        options = parse_options(framework.options, settings.sharding.options, remarks)
    training = settings.training
    if model.traced_with and sample_of(settings) != sample_of(scenario.settings):
        model = load_model(settings.model, folder, sample_of(settings))  # As a ds_config has it.
    refuse_what_is_not_traced(settings, model)
    precision = training.precision or Precision.model_validate(framework.precision)
    model = as_held(model, precision, framework.casting, remarks)
    longest = model.architecture and model.architecture.max_positions
    length = training.sequence_length or min(
        USUAL_SEQUENCE_LENGTH, longest or USUAL_SEQUENCE_LENGTH
    )
    if model.traced_with:
        length = model.traced_with.sequence_length or length
    arranged = arrange(settings, model, length, framework.conventions(settings, options), remarks)
    workload = Workload(
        sequence_length=length,
        micro_batch=training.micro_batch,
        precision=precision,
        recompute=training.recompute,
        attention=training.attention,
        compile=training.compile,
        kernels=training.kernels or framework.kernels,
        eager_kernels=frozenset(training.eager_kernels),
        loss=training.loss or framework.loss,
        document_length=training.document_length,
        fp8=framework.fp8 if training.matmul_dtype else None,
        split=arranged.split,
        recomputed_blocks=arranged.recomputed_blocks,
    )
    remarks.warnings += limits_of_trace(model, workload)
    groups = settings.optimizer.build(model)
    cluster = replace(settings.cluster.build(), dims=arranged.dims)
    remarks.notes += cluster.device.notes(workload.precision.compute)
    if workload.fp8:
        _check_fp8(model, cluster.device)
    if not model.graphs:
        remarks.notes.append(
            "Nothing says what this model computes, so the step time assumes that every matrix "
            "multiplies every token once, and counts no attention."
        )
    job = Job(
        settings, options, folder, model, groups, cluster, workload, remarks, arranged.pipeline
    )
    warn_of_slow_layout(job)
    remarks.notes += notes_for(job, framework.caveats, framework.lacks)
    return job


def _check_fp8(model: Model, device: Device) -> None:
    peak_flops("fp8", device)  # Refuses a device without it.
    if not fp8_weights(model, "transformer-engine"):
        message = "zsim knows no product of this model that could run in fp8; remove this key"
        raise ScenarioError(message, "training.matmul_dtype")


def list_defaults(layout: Layout) -> dict[str, str]:
    """Every value that shapes the answer and that the scenario left out."""
    job = layout.job
    settings, cluster, training = job.settings, job.cluster, job.settings.training
    values: dict[str, object] = {
        "cluster.device": cluster.device.name,
        "cluster.device.reserve": format_bytes(cluster.device.reserve),
        "cluster.device.fragmentation": cluster.device.fragmentation,
        "cluster.ranks_per_node": cluster.ranks_per_node,
        "cluster.intra_node.bandwidth": format_bandwidth(cluster.intra_node.bandwidth),
        "cluster.inter_node.bandwidth": format_bandwidth(cluster.inter_node.bandwidth)
        if cluster.nodes > 1
        else None,
        "cluster.host_memory": format_bytes(cluster.host_memory),
        "cluster.storage.bandwidth": format_bandwidth(cluster.storage.bandwidth),
        "training.sequence_length": job.workload.sequence_length,
        "training.kernels": job.workload.kernels,
        "training.loss": job.workload.loss,
        "training.precision": job.workload.precision.name,
        **{
            f"training.{key}": getattr(training, key)
            for key in ("micro_batch", "accumulation", "recompute", "attention", "compile")
        },
        "optimizer.name": settings.optimizer.name,
        "optimizer.implementation": settings.optimizer.implementation,
        "optimizer.clip_norm": settings.optimizer.clip_norm or "none",
        "sharding.framework": settings.sharding.framework,
        "sharding.stage": layout.stage,
        "sharding.partition": layout.partition.name,
        "sharding.shard_group": layout.ownership.ranks,
    }
    return {
        key: str(value).lower() if isinstance(value, bool) else str(value)
        for key, value in values.items()
        if value is not None and not _is_stated(settings, key)
    }


def _is_stated(settings: Settings, key: str) -> bool:
    *path, last = key.split(".")
    section = settings
    for name in path:
        section = getattr(section, name)
    return section.stated(last)
