"""From a scenario to the job that it describes, with the defaults that were taken."""

from dataclasses import replace

from zsim.frameworks.registry import framework_of
from zsim.hardware.devices import Device
from zsim.hardware.kernels import peak_flops
from zsim.io.errors import ScenarioError
from zsim.io.units import format_bandwidth, format_bytes
from zsim.job.caveats import notes_for
from zsim.job.job import Job
from zsim.job.layout import Layout
from zsim.job.weights import with_framework_dtypes
from zsim.mesh import footprint
from zsim.model.images import FILL
from zsim.model.model import Model
from zsim.model.precision import Precision
from zsim.model.readers import live
from zsim.model.readers.sources import load_model
from zsim.model.tensors import elements_of
from zsim.model.transforms.dtypes import fp8_weights
from zsim.model.workload import Inputs, SampleBatch, Workload
from zsim.parallel.arrangement import arrange
from zsim.scenario.forgotten_units import forgotten_units
from zsim.scenario.loading import Scenario
from zsim.scenario.options import parse_options
from zsim.scenario.parallel import DEGREES
from zsim.scenario.remarks import Remarks
from zsim.scenario.settings import Settings
from zsim.simulation.drawing import batches_of, default_limit, gaps_of_batches
from zsim.simulation.model_gaps import gaps_of_model, notes_on_model
from zsim.simulation.rollouts import on_trainer_ranks, rollout_of, with_rl_batches


def prepare(scenario: Scenario) -> Job:
    """Return the scenario's job, with every name resolved and every default filled in."""
    framework, folder = framework_of(scenario.settings), scenario.origin.folder
    sharding = scenario.settings.sharding
    if sharding.framework != framework.name:  # Spelt another way.
        scenario = scenario.replace({"sharding.framework": framework.name})
    settings = on_trainer_ranks(scenario.settings)
    model = load_model(settings.model, folder, sample_of(settings))
    if not elements_of(model.trainable):
        raise ScenarioError("nothing is trainable, so there is no step to simulate", "model")
    remarks = Remarks(notes=list(model.notes))
    remarks.gaps += forgotten_units(scenario.data, framework.name)
    if framework.configure:
        settings, options = framework.configure(settings, model, folder, remarks)
    else:
        options = parse_options(framework.options, settings.sharding.options, remarks)
    settings, drawn = with_rl_batches(settings, folder, remarks)
    training = settings.training
    if model.traced_with and sample_of(settings) != sample_of(scenario.settings):
        model = load_model(settings.model, folder, sample_of(settings))  # As a ds_config has it.
    _refuse_what_is_not_traced(settings, model)
    precision = training.precision or Precision.model_validate(framework.precision)
    model = with_framework_dtypes(model, precision, framework.casting, remarks)
    positions = model.architecture.max_positions if model.architecture else None
    length = training.sequence_length or default_limit(settings.data, folder, positions)
    if model.traced_with:
        length = model.traced_with.sequence_length or length
    if model.patching:
        model.patching.check(training.inputs, length)
    arranged = arrange(settings, model, length, framework.conventions(settings, options), remarks)
    workload = Workload(
        sequence_length=length,
        micro_batch=training.micro_batch,
        precision=precision,
        recompute=training.recompute,
        attention=training.attention,
        compile=training.compile,
        compile_loss=(training.compile or training.loss == "chunked")
        if training.compile_loss is None
        else training.compile_loss,
        kernels=training.kernels or framework.kernels,
        eager_kernels=frozenset(training.eager_kernels),
        recurrence=training.recurrence,
        loss=training.loss or framework.loss,
        document_length=training.document_length,
        fp8=framework.fp8 if training.matmul_dtype else None,
        split=arranged.split,
        recomputed_blocks=arranged.recomputed_blocks,
        inputs=training.inputs if model.patching else Inputs(),
    )
    groups = settings.optimizer.build(model)
    cluster = replace(settings.cluster.build(), dims=arranged.dims)
    remarks.notes += cluster.device.notes(workload.precision.compute)
    if workload.fp8:
        _check_fp8(model, cluster.device)
    job = Job(
        settings, options, folder, model, groups, cluster, workload, remarks, arranged.pipeline
    )
    if drawn:
        job = replace(job, rollout=rollout_of(job, scenario.settings, drawn))
        job = with_micro_batch(replace(job, batches=drawn.trained), drawn.trained.largest)
    elif batches := batches_of(job):
        job = with_micro_batch(replace(job, batches=batches), batches.largest)
        remarks.gaps += gaps_of_batches(job, batches)
    remarks.gaps += gaps_of_model(job)
    remarks.notes += notes_on_model(job)
    _warn_of_slow_layout(job)
    remarks.notes += notes_for(job, framework.caveats, framework.lacks)
    return job


def with_micro_batch(job: Job, tokens: int) -> Job:
    """Return a job whose samples vary, with so many tokens in each of its micro-batches."""
    assert job.batches
    sequences, length, document = job.batches.shape(tokens)
    workload = replace(
        job.workload,
        micro_batch=sequences,
        sequence_length=length,
        document_length=document or job.settings.training.document_length,
        masked=job.batches.needs_mask,
    )
    if job.model.patching:
        inputs, joined = job.settings.training.inputs, job.batches.loader.micro_batch // sequences
        if inputs.images != FILL:  # Each sample in a row brings its own images.
            images = joined * (1 if inputs.images is None else int(inputs.images))
            inputs = inputs.model_copy(update={"images": images})
        workload = replace(workload, inputs=inputs)
    is_same = (sequences, length) == (job.workload.micro_batch, job.workload.sequence_length)
    if is_same or not job.model.traced_with:
        return replace(job, workload=workload)
    settings = job.settings  # A trace holds for one length, so the model is traced again.
    sample = sample_of(settings)._replace(sequence_length=length, micro_batch=sequences)
    try:
        model = load_model(settings.model, job.folder, sample)
    except ScenarioError as error:
        message = f"the model must run at several lengths, but {error.message}"
        raise ScenarioError(message, "data.lengths") from None
    model = with_framework_dtypes(
        model, workload.precision, framework_of(settings).casting, Remarks()
    )
    return replace(job, model=model, groups=settings.optimizer.build(model), workload=workload)


def _check_fp8(model: Model, device: Device) -> None:
    peak_flops("fp8", device)  # Refuses a device without it.
    if not fp8_weights(model, "transformer-engine"):
        message = "zsim knows no product of this model that could run in fp8; remove this key"
        raise ScenarioError(message, "training.matmul_dtype")


def list_defaults(layout: Layout) -> dict[str, str]:
    """Return every value that shapes the answer and that the scenario left out."""
    settings, values = layout.job.settings, values_in_effect(layout)
    return {key: value for key, value in values.items() if not _is_stated(settings, key)}


def values_in_effect(layout: Layout) -> dict[str, str]:
    """Return the values that shape the answer and have a default, whether stated or not."""
    job = layout.job
    settings, cluster, training = job.settings, job.cluster, job.settings.training
    values: dict[str, object] = {
        "cluster.device": cluster.device.name,
        "cluster.device.reserve": format_bytes(cluster.device.reserve),
        "cluster.device.allocator": cluster.device.allocator,
        "cluster.device.fragmentation": settings.cluster.device.fragmentation,
        "cluster.ranks_per_node": (
            job.rollout.engine.cluster if job.rollout else cluster
        ).ranks_per_node,
        "cluster.intra_node.bandwidth": format_bandwidth(cluster.intra_node.bandwidth),
        "cluster.inter_node.bandwidth": format_bandwidth(cluster.inter_node.bandwidth)
        if cluster.nodes > 1
        else None,
        "cluster.host_memory": format_bytes(cluster.host_memory),
        "cluster.storage.bandwidth": format_bandwidth(cluster.storage.bandwidth),
        "training.sequence_length": job.length_limit,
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
        "sharding.stage": layout.zero_stage,
        "sharding.partition": layout.partition.name,
        "sharding.shard_group": layout.ownership.ranks,
    }
    return {
        key: str(value).lower() if isinstance(value, bool) else str(value)
        for key, value in values.items()
        if value is not None
    }


def _is_stated(settings: Settings, key: str) -> bool:
    *path, last = key.split(".")
    section = settings
    for name in path:
        section = getattr(section, name)
    return section.stated(last)


def sample_of(settings: Settings) -> SampleBatch:
    """Return the batch that a model is traced with."""
    training = settings.training
    unfused = training.attention == "unfused"
    return SampleBatch(training.sequence_length, training.micro_batch, training.inputs, unfused)


def _refuse_what_is_not_traced(settings: Settings, model: Model) -> None:
    inputs = settings.training.inputs
    taken = ("image", "images") if model.patching or inputs.images == 0 else ()
    given = [name for name in inputs.given if name not in taken]
    # A stand-in's own gap says that it lacks a tower.
    if given and not model.traced_with and not any(g.settle == live.INSTALL for g in model.gaps):
        message = f"{model.name} takes no such input; leave it out"
        raise ScenarioError(message, f"training.inputs.{given[0]}")
    for name in DEGREES if model.traced_with else ():
        if (getattr(settings.parallel, name) or 1) > 1:
            message = "a trace does not say how a model is cut; use a built-in family or sizes"
            raise ScenarioError(message, f"parallel.{name}")


def _warn_of_slow_layout(job: Job) -> None:
    """Warn of tensor parallelism across the network, and of a pipeline that mostly idles."""
    cluster, pipeline, warnings = job.cluster, job.pipeline, job.remarks.warnings
    for axis in ("tensor", "expert_tensor"):
        group, island = job.mesh.group(axis), cluster.ranks_per_domain
        if group.size > 1 and (spread := footprint(group, cluster.ranks, island)).nodes > 1:
            what = "nodes" if island == cluster.ranks_per_node else "NVLink domains"
            warnings.append(
                f"parallel.{axis} {group.size} spans {spread.nodes} {what} of {island} ranks, so "
                f"every block waits for the network. Choose a degree that divides {island}."
            )
            break
    if pipeline.micro_batches < pipeline.ranks:
        warnings.append(
            f"{pipeline.ranks} pipeline ranks share fewer micro-batches ({pipeline.micro_batches}) "
            "and idle for most of the step. Raise training.accumulation."
        )
