"""A job file's launcher constrains a plan, which is simulated as it would be launched."""

from collections.abc import Collection
from typing import Any, NamedTuple

from zsim.frameworks.registry import FRAMEWORKS
from zsim.job.job import Job
from zsim.jobfiles.job_file import TOOLS
from zsim.jobfiles.launch.settings import launch_settings, tools_for
from zsim.jobfiles.planned import OPTIONS
from zsim.jobfiles.tools.tool import Tool
from zsim.model.precision import PRECISIONS
from zsim.scenario.loading import Scenario

BUCKET_SIZE = f"{OPTIONS}bucket_size"
_PRECISION = "training.precision"
_TOOL_DECIDES = (
    *(_PRECISION, "training.kernels", "training.attention", "training.compile"),
    *("training.eager_kernels", "training.compile_loss"),
    *(OPTIONS + name for name in ("early_stop", "wrap_one_rank")),
    *("optimizer.implementation", "parallel.sequence", BUCKET_SIZE),
    *(OPTIONS + n for n in ("gradient_as_bucket_view", "reduce_dtype", "wrap", "loss_parallel")),
)
"""None of these may undo one of a framework's `Guarantees`, on which the bounds rest."""
_MUST_STAY = ("optimizer.name", "training.matmul_dtype", "training.loss", "sharding.shard_group")


class LauncherConstraints(NamedTuple):
    """A launcher forces these overrides on a plan."""

    overrides: tuple[tuple[str, Any], ...] = ()
    tool: Tool | None = None
    is_possible: bool = True
    """This says whether the tool can start the plan and still train the same thing."""

    def recomputations(self, blocks_per_chunk: float) -> tuple[str | float, ...]:
        """Return the recomputations that the tool can state, or none if it has no say."""
        if not (tool := self.tool):
            return ()
        return tuple(
            each
            for each in tool.recomputations or ()
            if isinstance(each, str)
            or not (tool.recomputes_by_chunk and each * blocks_per_chunk % 1)
        )


def implied_overrides(job: Job, framework: str, loss: str) -> dict[str, Any]:
    """Return what a job file's keys imply under another framework, or with another loss."""
    overrides: dict[str, Any] = {}
    precision = job.workload.precision
    if framework != job.settings.sharding.framework and (precision.autocast or precision.master):
        layout = FRAMEWORKS[framework].precision.partition("-")[2]
        is_narrow = precision.parameter == "bf16" and not precision.master
        overrides[_PRECISION] = f"{precision.compute}-{'true' if is_narrow else layout}"
    if loss == "fused" != job.workload.loss and job.settings.training.kernels in (None, "hub"):
        overrides["training.kernels"] = "fused"  # Liger's one switch turns on both.
    return overrides


def constraints_of(
    plan: Scenario, overrides: dict[str, Any], own: Tool, user_keys: Collection[str]
) -> LauncherConstraints:
    """Return the constraints found by writing the plan's launch files and reading them back."""
    overrides = {key: value for key, value in overrides.items() if key not in user_keys}
    launch = launch_settings(plan.replace(overrides))
    read = {
        key: theirs
        for key, (ours, theirs) in launch.differences.items()
        if key not in user_keys and ours != theirs
    }
    if "sharding.framework" in read:  # On one rank a tool wraps nothing, and has other options.
        read = {key: value for key, value in read.items() if not key.startswith("sharding.")}
    if _PRECISION in read and read[_PRECISION] not in PRECISIONS:
        del read[_PRECISION]
    is_possible = read.keys().isdisjoint(_MUST_STAY) and read.get(_PRECISION) != "bf16-true"
    if launch.tool == own.name and (None, None) in launch.differences.values():
        is_possible = False  # The tool refuses the written files.
    if is_possible:
        overrides |= {key: read[key] for key in _TOOL_DECIDES if key in read}
    tool = next((tool for tool in (own, *TOOLS) if tool.name == launch.tool), None)
    return LauncherConstraints(tuple(overrides.items()), tool, is_possible)


def cannot_fine_tune(framework: str, degrees: Collection[str]) -> bool:
    """Return whether every tool that could launch this would train all the weights."""
    tools = tools_for(framework, degrees)
    return bool(tools) and not any(tool.fine_tunes for tool in tools)
