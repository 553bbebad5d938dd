"""The points in a training step at which a framework acts."""

from typing import NamedTuple

from zsim.job.chunks import Chunk
from zsim.job.passes import ModuleCall, SegmentPass
from zsim.model.tensors import Tensor
from zsim.parallel.schedules import PassKind
from zsim.training.actions import StepPolicy
from zsim.training.gradients import Gradients
from zsim.training.stage import Stage


class PassContext(NamedTuple):
    """This is all that the hooks are told of a pass, so equal contexts make equal passes."""

    kind: PassKind
    chunk: Chunk
    """The part of the model that runs, at this micro-batch's shape."""
    is_first: bool
    is_last: bool
    """Whether the micro-batch is the step's first or last, if the `StepPolicy` asks to know."""


class Hooks:
    """A framework overrides the hooks that it needs, and writes its operations to `out`.

    They are listed in the order in which a step calls them. A pass is written once for each
    context and then repeated, so a micro-batch must leave the hooks' state as it found it, unless
    it is the step's first or last.
    """

    step_policy = StepPolicy()

    def __init__(self, stage: Stage, gradients: Gradients | None = None) -> None:
        self.stage, self.out, self.options = stage, stage.out, stage.job.options
        self.gradients = gradients or Gradients(stage, stage.precision.gradient_bytes)

    def start(self) -> None:
        """Allocate what exists before the first step."""

    def before_step(self, step: int) -> None:
        """Prepare a step, as `zero_grad` does. Steps count from 1."""

    def unshard(self, chunk: int) -> None:
        """Start to gather a chunk's parameters, where `step_policy.unshard` puts it."""

    def wait_for_unshard(self, chunk: int) -> None:
        """Wait for that gather, just before the chunk runs."""

    def reshard(self, chunk: int) -> None:
        """Free a chunk's gathered parameters, since other chunks run next."""

    def before_pass(self, ctx: PassContext) -> None:
        """Act before a micro-batch's forward or backward through a chunk."""

    def before_segment(self, ctx: PassContext, segment_pass: SegmentPass) -> None:
        """Act before the embedding, a block or the head runs."""

    def before_module(self, ctx: PassContext, call: ModuleCall) -> None:
        """Act before a leaf module runs."""

    def gradient_ready(self, ctx: PassContext, tensor: Tensor) -> None:
        """Act once autograd has added this micro-batch to a parameter's `.grad`."""

    def after_module(self, ctx: PassContext, call: ModuleCall) -> None:
        """Act after a leaf module has run."""

    def after_segment(self, ctx: PassContext, segment_pass: SegmentPass) -> None:
        """Act after the embedding, a block or the head has run."""

    def after_pass(self, ctx: PassContext) -> None:
        """Act at the end of a pass, before its result is sent to the next stage."""

    def reduce_gradients(self, chunk: int) -> None:
        """Start to reduce a chunk's gradients, where `step_policy.reduce` puts it."""

    def finalize_gradients(self) -> None:
        """Finish the reductions that are left after the step's last pass."""

    def update(self) -> None:
        """Decide on clipping and overflow, step the optimizer, and return the new parameters."""

    def before_save(self) -> None:
        """Bring every rank's weights up to date, if the update left that to the next step.

        Where the job evaluates before it saves, this comes before the evaluation. An RL step's
        sync calls it too.
        """

    def after_evaluation(self) -> None:
        """Free what the evaluation's forward passes left gathered for a backward."""
