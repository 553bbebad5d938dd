"""Each pipeline rank's part of a job."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from zsim.errors import ScenarioError
from zsim.frameworks.job import Job
from zsim.frameworks.pipeline.assignment import positions_of
from zsim.frameworks.pipeline.chunks import Chunk
from zsim.frameworks.reference import reference_passes
from zsim.frameworks.route import Route, SegmentPass
from zsim.model.local import local_model
from zsim.model.model import Model
from zsim.model.optimizers import ParameterGroup
from zsim.model.tensors import Segment, Tensor


def parts_of(whole: Job) -> list[Job]:
    """One job per pipeline rank, whose model is what a single one of its ranks computes with."""
    model, pipeline = local_model(whole.model, whole.workload), whole.pipeline
    groups = whole.groups if model is whole.model else _groups(whole, model)
    local = replace(whole, model=model, groups=groups, part_of=whole)
    chunks, parts = _chunks(local), []
    for rank in range(pipeline.ranks):
        own = tuple(chunks[pipeline.position(rank, chunk)] for chunk in range(pipeline.chunks))
        part = local.only({tensor for chunk in own for tensor in chunk.tensors})
        parts.append(replace(part, pipeline_rank=rank, chunks=own))
    return parts


def _groups(whole: Job, model: Model) -> tuple[ParameterGroup, ...]:
    """Both copies of a tied weight are in the group that it would be in without a pipeline."""
    workload = replace(whole.workload, split=replace(whole.workload.split, untied=False))
    groups = whole.settings.optimizer.build(local_model(whole.model, workload))
    group_of = {t.name: group.name for group in groups for t in group.tensors}
    return tuple(
        replace(
            group,
            tensors=tuple(
                t for t in model.tensors if group_of[(t.copy_of or t).name] == group.name
            ),
        )
        for group in groups
    )


def _places(positions: Mapping[Segment, int]) -> dict[Tensor, int]:
    """Each tensor's chunk."""
    places: dict[Tensor, int] = {}
    for segment, position in positions.items():
        for tensor in segment.tensors:
            if places.setdefault(tensor, position) != position:
                raise ScenarioError(
                    f"chunks {places[tensor]} and {position} both use {tensor.name!r}, and a "
                    "pipeline can share a weight only between the model's two ends",
                    "parallel.pipeline",
                )
    return places


def _chunks(job: Job) -> list[Chunk]:
    route, positions = Route(job), positions_of(job.model, job.pipeline.blocks)
    places = range(job.pipeline.length)

    def dealt(passes: Collection[SegmentPass]) -> list[list[SegmentPass]]:
        lists: list[list[SegmentPass]] = [[] for _ in places]
        for segment_pass in passes:
            lists[positions[segment_pass.segment]].append(segment_pass)
        return lists

    forward, backward = dealt(route.forward), dealt(route.backward)
    if not all(forward[:-1]):
        message = f"the model has too few blocks to fill {len(places)} chunks"
        raise ScenarioError(message, "parallel.pipeline")
    place_of = _places(positions)
    tensors: list[list[Tensor]] = [[] for _ in places]
    for tensor in job.model.tensors:
        tensors[place_of.get(tensor, 0)].append(tensor)
    twins = dict(zip(job.model.segments, reference_passes(job), strict=False))
    arriving = [0, *(passes[-1].output_bytes for passes in forward[:-1]), 0]
    return [
        Chunk(
            forward[p],
            backward[p],
            tuple(tensors[p]),
            arriving[p],
            arriving[p + 1],
            p == places[-1],
            [twins[segment_pass.segment] for segment_pass in forward[p] if twins],
        )
        for p in places
    ]
