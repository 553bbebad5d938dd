"""A plan takes the fastest kernels, and is simulated as its tool would launch it.

With adapters, frozen weights or a reference model, a plan that only Megatron-LM or torchtitan could
start is left out, unless the user varies its framework or degree.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from zsim.analysis.fix_candidates import estimates_activations, may_compile
from zsim.frameworks.framework import Change
from zsim.frameworks.registry import FRAMEWORKS
from zsim.job.job import Job
from zsim.jobfiles.launch.settings import tools_for
from zsim.jobfiles.planned import is_fine_tuning
from zsim.jobfiles.tools.tool import Request, Tool
from zsim.model.operators.loss import FUSED_LOSSES

_KERNELS, _EAGER, _COMPILE = "training.kernels", "training.eager_kernels", "training.compile"
TUNED = (_KERNELS, _COMPILE, "training.attention", "optimizer.implementation")
"""Each plan has the value of these keys that is both fastest and leanest, unless it is pinned."""


class LauncherConstraints(NamedTuple):
    """A plan has these overrides beside those that are searched.

    None may undo one of a framework's `Guarantees`, on which the bounds rest.
    """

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


def constraints_of(
    request: Request, own: Tool | None, held: Collection[str]
) -> LauncherConstraints:
    """Return a plan's constraints under the job's `own` tool, or else the first that starts it.

    The user chose the `held` keys, so those stay. A scenario has no tool, and only gets kernels.
    """
    # Tuning every framework doubles a large search, which a schedule on paper does not ask for.
    stated = request.job.settings.sharding.framework
    is_tuned = own or FRAMEWORKS[stated].launchable or request.framework == stated
    is_tuned = is_tuned or request.job.cluster.nodes == 1
    overrides = _fastest_kernels(request, held, is_free=not own) if is_tuned else {}
    tools = [own] if own and request.edits_own_file else _new_tools(request) if own else []
    answers = ((tool, tool.imposes(request)) for tool in tools if _trains(tool, request))
    tool, imposed = next(((t, answer) for t, answer in answers if answer is not None), (None, {}))
    if own:
        overrides |= _usual_precision(request.job, request.framework) | imposed
    kept = tuple((key, value) for key, value in overrides.items() if key not in held)
    return LauncherConstraints(kept, tool, is_possible=bool(tool) or not tools)


def _new_tools(request: Request) -> list[Tool]:
    tools = tools_for(request.framework, request.dims.enabled)
    return [tool for tool in tools if tool.fine_tunes or not is_fine_tuning(request.job)]


def _trains(tool: Tool, request: Request) -> bool:
    """Return whether the tool has the job's optimizer and fp8, and the plan's loss."""
    settings = request.job.settings
    has_fp8 = tool.has_fp8 or not settings.training.matmul_dtype
    has_all = has_fp8 and settings.optimizer.name in tool.optimizers and request.loss in tool.losses
    return request.edits_own_file or has_all


def _usual_precision(job: Job, framework: str) -> Change:
    """Return what a job file's `bf16` or `fp16` means under another framework."""
    precision = job.workload.precision
    if framework == job.settings.sharding.framework or not (precision.autocast or precision.master):
        return {}
    layout = FRAMEWORKS[framework].precision.partition("-")[2]
    is_narrow = precision.parameter == "bf16" and not precision.master
    return {"training.precision": f"{precision.compute}-{'true' if is_narrow else layout}"}


def _fastest_kernels(request: Request, held: Collection[str], is_free: bool) -> Change:
    """Return the changes of kernels that a fix could offer. They cost neither time nor memory."""
    job, workload = request.job, request.job.workload
    change: Change = {}
    if job.settings.optimizer.implementation != "fused":
        change["optimizer.implementation"] = "fused"
    if not estimates_activations(job):
        return change
    if workload.has_dense_mask or workload.attention == "unfused":
        change["training.attention"] = "flash2" if workload.has_dense_mask else "flash"
    if _KERNELS in held or _EAGER in held:
        return change
    # Compiling fuses the loss too, but gains nothing over Liger where that is fused already.
    framework = FRAMEWORKS[request.framework]
    is_barred = not (workload.compile or may_compile(job, framework))
    is_fused = framework.kernels == "fused" or request.loss in FUSED_LOSSES
    if is_fused or (is_free and (is_barred or _COMPILE in held)):
        return change | {_KERNELS: "fused", _EAGER: None}
    if is_barred:
        return change
    return change | {_COMPILE: True} | ({} if _COMPILE in held else {"training.compile_loss": None})


def cannot_fine_tune(framework: str, degrees: Collection[str]) -> bool:
    """Return whether every tool that could launch this would train all the weights."""
    tools = tools_for(framework, degrees)
    return bool(tools) and not any(tool.fine_tunes for tool in tools)
