"""The `parallel` section with its defaults filled in and its checks passed."""

from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from zsim.hardware.cluster import Cluster
from zsim.io.errors import ScenarioError
from zsim.mesh import ParallelDims, footprint
from zsim.model.model import Model
from zsim.model.workload import Split
from zsim.parallel.assignment import assign_layers, check_layers, format_counts
from zsim.parallel.conventions import Conventions
from zsim.parallel.rules import Rules, rounds_of
from zsim.parallel.schedules import V_SHAPED, Pipeline
from zsim.scenario.options import KEY
from zsim.scenario.parallel import DEGREES, ParallelSection
from zsim.scenario.remarks import Remarks
from zsim.scenario.settings import Settings

_NEEDS = {
    "tensor": ("sequence", "tensor_overlap"),
    "context": ("context_exchange",),
    "pipeline": ("schedule", "virtual_stages", "layers"),
}
"""These settings do nothing unless their degree is above 1."""


class Arrangement(NamedTuple):
    """An arrangement says how a job lies on the mesh, in its pipeline and inside its layers."""

    dims: ParallelDims
    pipeline: Pipeline
    split: Split
    recomputed_blocks: frozenset[int] | None


def arrange(
    settings: Settings, model: Model, tokens: int, conventions: Conventions, remarks: Remarks
) -> Arrangement:
    """Arrange a job whose sequences have so many `tokens`, or raise if its framework refuses."""
    _check_offered(settings, model, conventions)
    parallel = _with_defaults(settings.parallel, model, conventions, remarks)
    blocks = len(model.layers)
    dims = ParallelDims(
        tensor=parallel.tensor,
        context=parallel.context,
        pipeline=parallel.pipeline,
        expert=parallel.expert,
        expert_tensor=parallel.expert_tensor or parallel.tensor,
        order=conventions.order,
        virtual_stages=parallel.virtual_stages or 1,
    )
    ranks, batches = settings.cluster.ranks, settings.training.accumulation
    Rules(conventions, parallel, model.architecture, blocks, dims, ranks, batches, tokens).enforce()
    pipeline = _pipeline(parallel, batches, blocks, conventions, remarks)
    schedule = pipeline.schedule if pipeline.ranks > 1 else None
    dims = dims._replace(virtual_stages=pipeline.chunks, schedule=schedule)
    split = Split(
        dims=dims.within_stage,
        sequence=parallel.tensor > 1 and parallel.sequence is not False,
        tensor_overlap=parallel.tensor > 1 and parallel.tensor_overlap,
        context_exchange=parallel.context_exchange,
        expert_imbalance=settings.training.expert_imbalance,
        style=conventions.layer_style,
        untied=parallel.pipeline > 1,
        **conventions.inside_layers,
    )
    if split.dispatcher == "flex" and model.architecture and model.architecture.experts > 1:
        split = _with_deepep(split, replace(settings.cluster.build(), dims=dims))
    recomputed = _first_blocks_of_chunks(
        pipeline.blocks or (blocks,), conventions.recomputed_per_chunk
    )
    return Arrangement(dims, pipeline, split, recomputed)


def _with_deepep(split: Split, cluster: Cluster) -> Split:
    group, key = cluster.mesh.group("expert_tensor", "expert"), f"{KEY}.moe_token_dispatcher_type"
    if group.size == 1:
        raise ScenarioError("flex needs parallel.expert or expert_tensor above 1", key)
    if split.capacity_factor:
        raise ScenarioError("flex cannot pad the experts' inputs to their capacity", key)
    nodes = footprint(group, cluster.ranks, cluster.ranks_per_domain).nodes
    return replace(split, expert_nodes=nodes)


def _check_offered(settings: Settings, model: Model, conventions: Conventions) -> None:
    parallel, framework = settings.parallel, settings.sharding.framework
    for name in DEGREES:
        if (getattr(parallel, name) or 1) == 1:
            continue
        if name not in conventions.degrees:
            message = f"{framework} has no {name} parallelism here; use megatron, fsdp or generic"
            raise ScenarioError(message, f"parallel.{name}")
        if name != "pipeline" and not model.architecture:
            message = "this needs the model's architecture: give a preset, a config or sizes"
            raise ScenarioError(message, f"parallel.{name}")
    for degree, name, offered in (
        (parallel.context, "context_exchange", conventions.exchanges),
        (parallel.pipeline, "schedule", conventions.schedules),
    ):
        if degree > 1 and parallel.stated(name) and getattr(parallel, name) not in offered:
            message = f"{framework} offers only {' and '.join(offered)}; generic takes any"
            raise ScenarioError(message, f"parallel.{name}")


def _with_defaults(
    parallel: ParallelSection, model: Model, conventions: Conventions, remarks: Remarks
) -> ParallelSection:
    defaults: dict[str, object] = {
        "sequence": True,
        "tensor_overlap": False,
        "context_exchange": conventions.exchanges[0],
        "schedule": parallel.schedule,
        "virtual_stages": 2 if parallel.schedule in V_SHAPED else 1,
    }
    taken: dict[str, object] = {}
    for degree, names in _NEEDS.items():
        for name in names:
            if getattr(parallel, degree) > 1:
                if name in defaults and not parallel.stated(name):
                    taken[name] = defaults[name]
                    remarks.assumptions[f"parallel.{name}"] = str(defaults[name]).lower()
            elif parallel.stated(name) and getattr(parallel, name) not in (False, 1):
                remarks.notes.append(f"parallel.{name} has no effect while {degree} is 1.")
    taken["expert_tensor"] = _expert_tensor(parallel, model, conventions, remarks)
    return parallel.model_copy(update=taken)


def _expert_tensor(
    parallel: ParallelSection, model: Model, conventions: Conventions, remarks: Remarks
) -> int | None:
    """Return the experts' tensor degree, or None where it follows `tensor`."""
    stated = parallel.expert_tensor
    if not model.architecture or model.architecture.experts == 1:
        if stated not in (None, 1, parallel.tensor):
            remarks.notes.append("parallel.expert_tensor has no effect: the model has no experts.")
        return None  # The experts' grid then only renames the dense one's groups.
    if not stated:
        default = None if conventions.splits_experts else 1
        if parallel.tensor > 1:
            remarks.assumptions["parallel.expert_tensor"] = str(default or parallel.tensor)
        return default
    if conventions.splits_experts and parallel.expert == 1 and stated != parallel.tensor:
        remarks.warnings.append(
            "With expert 1, Megatron reduces experts with the dense weights: the wrong group, "
            "unless expert_tensor equals tensor. Make them equal, or raise parallel.expert."
        )
    return stated


def _pipeline(
    parallel: ParallelSection, batches: int, blocks: int, conventions: Conventions, remarks: Remarks
) -> Pipeline:
    ranks, chunks = parallel.pipeline, parallel.virtual_stages or 1
    if ranks == 1:
        return Pipeline(batches)
    if parallel.layers is not None:
        counts = check_layers(parallel.layers, blocks, ranks * chunks)
    else:
        counts = assign_layers(blocks, ranks * chunks)
        if blocks % len(counts):
            remarks.notes.append(
                f"{blocks} blocks do not divide over {len(counts)} chunks, so the embedding and "
                f"the loss count as one each. Blocks per chunk: {format_counts(counts)}."
            )
    schedule = parallel.schedule
    if schedule == "1f1b" and conventions.one_f_one_b == "megatron":
        round_size, overlap = conventions.round_size or ranks, conventions.overlap_messages
    else:
        round_size = batches // rounds_of(batches, ranks)
        overlap = chunks > 1 or schedule == "zero-bubble"
    return Pipeline(batches, ranks, chunks, schedule, round_size, counts, overlap)


def _first_blocks_of_chunks(counts: tuple[int, ...], most: int | None) -> frozenset[int] | None:
    if most is None:
        return None
    starts = accumulate(counts, initial=0)
    return frozenset(
        start + offset
        for start, count in zip(starts, counts, strict=False)
        for offset in range(min(most, count))
    )
