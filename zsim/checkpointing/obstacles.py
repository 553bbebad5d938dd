"""Why a checkpoint cannot be loaded by another job. Each gives None where it can."""

from collections.abc import Callable, Sequence

from zsim.job.job import Job
from zsim.job.layout import Layout
from zsim.scenario.parallel import DEGREES

Obstacle = Callable[[Sequence[Layout], Sequence[Layout]], str | None]
"""Given the layouts of the job that saves, and of the one that resumes."""

_EXPERT_DEGREES = ("expert", "expert_tensor")


def degrees_of(job: Job) -> dict[str, int]:
    """Those of experts are 1 in a model that has none."""
    degrees = {axis: job.mesh.size(axis) for axis in DEGREES}
    has_experts = any(t.is_expert for t in job.whole.model.tensors)
    return degrees if has_experts else degrees | dict.fromkeys(_EXPERT_DEGREES, 1)


def none(old: Sequence[Layout], new: Sequence[Layout]) -> None:
    """The files name each tensor's ranges, so any job finds its own."""


def another_map(old: Sequence[Layout], new: Sequence[Layout]) -> str | None:
    if [each.ownership for each in old] == [each.ownership for each in new]:
        return None
    return "each file holds one rank's flat slices; convert it with ds_to_universal first"


def other_buffers(old: Sequence[Layout], new: Sequence[Layout]) -> str | None:
    """Megatron's distributed optimizer names its state by model-parallel rank and bucket."""
    if old[0].optimizer_sees != "flat pieces":
        return other_owners(old, new)
    before, after = old[0].job, new[0].job
    was, now = degrees_of(before), degrees_of(after)
    changes = [
        f"{axis} from {was[axis]} to {now[axis]}"
        for axis in DEGREES
        if axis != "context" and was[axis] != now[axis]
    ]
    if not changes and before.pipeline.blocks != after.pipeline.blocks:
        changes = ["the blocks in each chunk"]
    if not changes:
        return other_owners(old, new)
    return (
        "the optimizer's state is saved as each rank's flat buffers, so only the data axes may "
        f"change, and this changes {' and '.join(changes)}; save once with checkpoint.mode "
        "fully_reshardable, or load the weights alone"
    )


def other_owners(old: Sequence[Layout], new: Sequence[Layout]) -> str | None:
    """Megatron's layer-wise optimizer saves for a fixed data-parallel size."""
    before, after = old[0], new[0]
    is_layer_wise = before.zero_stage and before.optimizer_sees == "tensors"
    if not is_layer_wise or before.data_group.size == after.data_group.size:
        return None
    return (
        f"the layer-wise optimizer saves for a fixed {before.data_group.size} ranks along data "
        f"and context, and the new job has {after.data_group.size}"
    )
