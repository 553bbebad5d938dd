"""The training step that all frameworks share. Each overrides the hooks where it differs."""

# ruff: noqa: B027 - the hooks are optional

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from zsim.frameworks.autograd import Autograd, Half
from zsim.frameworks.job import Job
from zsim.frameworks.layout import Layout
from zsim.frameworks.pipeline.exchanges import turns_of
from zsim.frameworks.pipeline.messenger import Messenger
from zsim.frameworks.pipeline.schedules import Kind
from zsim.frameworks.reference import Reference
from zsim.frameworks.route import ModuleCall, SegmentPass
from zsim.frameworks.update import Updater
from zsim.frameworks.weights import refresh_fp8_copies
from zsim.hardware.shares import EQUAL, Shares, among_replicas, within_group
from zsim.mesh import Counts, RankGroup
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.model.timing import streaming_seconds
from zsim.program.operations import Allocate, Category, Collective, Effect, Label, Pass, Size, Space
from zsim.program.writer import Writer

REPLICA_STREAM = "replica communication"
_HALVES: dict[Kind, Half] = {"I": "input", "W": "weight"}


class TrainingLoop(ABC):
    """Writes the program of one pipeline rank, by following its schedule's actions.

    A pass is written once for each `variant`, and repeated. So are the steps after the warm-up.
    A hook must treat such passes alike, and each must leave the hooks' state as it found it.
    """

    warm_up_steps = 1
    parameter_space: Space = "device"
    """Where sharded parameters rest."""
    wraps_reference_whole = False
    """Whether a sharded reference model is gathered all at once."""
    passes_are_steady = False
    """Whether step 1's passes serve for every step, so that only its update is written again."""
    buckets: tuple[Tensors, ...] = ()
    """The gradient buckets, where they are fixed in advance."""
    accumulates_in_place = False
    """Whether autograd adds each gradient into a permanent buffer instead of keeping it."""

    def __init__(self, job: Job, layout: Layout, *of_experts: Layout) -> None:
        self.job, self.layout, self.options = job, layout, job.options
        self.layouts = (layout, *of_experts)
        self.model, self.precision, self.ownership = job.model, job.precision, layout.ownership
        self.world = job.cluster.world
        self.out = Writer(job.cluster, job.pipeline_rank, layout.shard_group)
        self.updater = Updater(self.layouts, self.out)
        self.turns = turns_of(job.pipeline, job.pipeline_rank)
        self.step = self.turn = self.micro_batch = 0
        self.kind: Kind = "F"
        self.chunk = job.chunks[0]
        """With `turn`, `micro_batch` and `kind`, of the pass that is being written."""
        self.gradients: dict[Tensor, Allocate] = {}
        """The `.grad` tensors that autograd made and that are still held."""
        self.autograd = Autograd(job, self)
        self.reference = Reference(self)
        self._messenger = Messenger(job, self.out)
        self._schedule_passes: list[Pass] = []
        self._left_for_update: dict[Allocate, None] = {}
        self._steady_step: list[Pass] = []

    @abstractmethod
    def start(self) -> None:
        """Allocate what exists before the first step."""

    def variant(self) -> Hashable:
        """Tells apart one chunk's passes of one kind. Here: a step's first, middle and last."""
        return self.micro_batch == 0, self.is_last_micro_batch

    def before_step(self) -> None:
        """It must begin a pass for what it writes."""

    def before_pass(self) -> None:
        """Called for repeated passes too, as `after_pass` is. Both must `begin` what they write."""

    def before_forward(self) -> None: ...

    def enter_segment(self, segment_pass: SegmentPass, backward: bool) -> None: ...

    def enter_module(self, call: ModuleCall) -> None: ...

    def gradient_ready(self, tensor: Tensor) -> None: ...

    def leave_module(self, call: ModuleCall) -> None: ...

    def leave_segment(self, segment_pass: SegmentPass, backward: bool) -> None: ...

    def before_backward(self) -> None: ...

    def after_backward(self) -> None: ...

    def after_pass(self) -> None:
        """Follows the send of the pass's result."""

    @abstractmethod
    def update(self) -> None:
        """Decide on clipping and overflow, update, and return the parameters."""

    def obstacle_to_gathering(self) -> str | None:
        """Why the running job cannot export its full weights."""
        return None

    @property
    def is_last_micro_batch(self) -> bool:
        return self.micro_batch == self.job.pipeline.micro_batches - 1

    @property
    def is_last_pass(self) -> bool:
        return self.turn == len(self.turns) - 1

    @property
    def makes_gradients(self) -> bool:
        """Whether this pass makes the weights' gradients."""
        return self.kind in ("B", "W")

    @property
    def completes_gradients(self) -> bool:
        """Whether this pass is the step's last to add to its chunk's gradients."""
        return self.makes_gradients and self.is_last_micro_batch

    def layout_of(self, tensors: Tensors) -> Layout:
        """Of tensors that share one."""
        return self.layouts[-1] if tensors and tensors[0].is_expert else self.layout

    def by_layout(self, tensors: Tensors) -> list[Tensors]:
        """Divided into the dense ones and the experts, where these are sharded apart."""
        if len(self.layouts) == 1:
            return [tensors] if tensors else []
        dense, experts = ([t for t in tensors if t.is_expert is kind] for kind in (False, True))
        return [tuple(some) for some in (dense, experts) if some]

    def padded_elements(self, tensors: Tensors) -> int:
        return sum(layout.ownership.padded_elements(tensors) for layout in self.layouts)

    def padded_bytes(self, tensors: Iterable[Tensor]) -> int:
        """Of a buffer that holds these weights whole, as forward reads them."""
        return self.precision.weight_bytes(tensors, self.padded_elements)

    def allocate_shares(
        self, name: str, category: Category, size: Callable[[Layout], Size], space: Space = "device"
    ) -> list[Allocate]:
        """One allocation for each layout, whose `size` may be a vector over its shard group."""
        allocations = []
        for layout in self.layouts:
            with self.out.over(layout.shard_group):
                allocations.append(self.out.allocate(name, category, size(layout), space))
        return allocations

    def write_step(self) -> None:
        self.step += 1
        if self._steady_step:
            self.out.repeat(self._steady_step, self.step)
            return
        first = len(self.out.passes)
        self.before_step()
        if self._schedule_passes and self.passes_are_steady:
            self.out.repeat(self._schedule_passes, self.step)
            self.out.live |= self._left_for_update
        else:
            start, held = len(self.out.passes), set(self.out.live)
            self._follow_schedule()
            self._schedule_passes = self.out.passes[start:]
            self._left_for_update = {a: None for a in self.out.live if a not in held}
        self.out.begin(self.step, "update")
        self.update()
        refresh_fp8_copies(self.job, self.out)
        if self.step > self.warm_up_steps:
            self._steady_step = self.out.passes[first:]

    def begin(self) -> None:
        """Open a pass for what is written between two of the schedule's."""
        self.out.begin(self.step, "forward" if self.kind == "F" else "backward")

    def allocate_parameters(self) -> None:
        """A whole copy on every rank."""
        size = self.precision.weight_bytes(self.model.tensors)
        self.out.allocate("parameters", Category.PARAMETER, size)

    def drop_gradients(self, tensors: Iterable[Tensor]) -> None:
        self.out.free(*self.take_gradients(tensors))

    def take_gradients(self, tensors: Iterable[Tensor]) -> tuple[Allocate, ...]:
        """Take over the allocations of some `.grad` tensors, to free them later."""
        return tuple(self.gradients.pop(t) for t in list(tensors) if t in self.gradients)

    def all_reduce(self, tensors: Tensors, size: int, **fields: Any) -> Collective:
        """Sum gradients over all the ranks that hold these tensors."""
        fields |= {"effect": Effect.GRADIENT, "tensors": tensors}
        group = self.layout_of(tensors).data_group
        return self.out.collective("gradients", "all_reduce", size, group, **fields)

    def reduce_scatter(
        self, tensors: Tensors, size: int, owned: Counts | None = None, **fields: Any
    ) -> list[Collective]:
        """Sum gradients onto their owners, then over the replicas if there are any.

        `owned` has each rank's elements of the buffer, unless it is cut equally.
        """
        layout = self.layout_of(tensors)
        shard, replicas = layout.shard_group, layout.replica_group
        effect = Effect.GRADIENT if replicas.size == 1 else Effect.PARTIAL_GRADIENT
        fields |= {"effect": effect, "tensors": tensors}
        fields["shares"] = EQUAL if owned is None else within_group(owned)
        scatter = self.out.collective("gradients", "reduce_scatter", size, shard, **fields)
        if replicas.size == 1:
            return [scatter]
        fields = {"effect": Effect.GRADIENT, "tensors": tensors, "after": (scatter,)}
        share = size // shard.size
        if owned is not None and owned.any():
            share = size * int(owned.max()) // int(owned.sum())
            fields["shares"] = among_replicas(self.job.cluster, shard, owned)
        return [
            scatter,
            self.out.collective(
                "gradients", "all_reduce", share, replicas, REPLICA_STREAM, **fields
            ),
        ]

    def parameter_buffer(self, tensors: Tensors) -> tuple[int, Shares]:
        """Return the bytes of an all-gather of these weights, and how its ranks share them."""
        return self.padded_bytes(tensors), EQUAL

    def all_gather(self, tensors: Tensors, size: int, **fields: Any) -> Collective:
        """Bring parameters from their owners to the shard group."""
        fields |= {"effect": Effect.PARAMETER, "tensors": tensors}
        return self.out.collective(
            "parameters", "all_gather", size, self.layout_of(tensors).shard_group, **fields
        )

    def broadcast(
        self, tensors: Tensors, size: int, owner: int, name: str = "parameters"
    ) -> Collective:
        """Send `owner`'s share of some parameters, each of which it owns a part of."""
        fields: dict[str, Any] = {
            "effect": Effect.PARAMETER,
            "tensors": tensors,
            "root": owner,
            "owners": (owner,),
        }
        return self.out.collective(
            name, "broadcast", size, self.layout_of(tensors).shard_group, **fields
        )

    def sum_over_tensor_group(
        self, tensors: Tensors, width: float, effect: Effect = Effect.COPIES
    ) -> None:
        """The gradients of those weights that each of its ranks holds whole, for its own tokens."""
        if partial := tuple(t for t in tensors if t.partial_gradient and t.trainable):
            size, group = round(elements_of(partial) * width), self.job.mesh.group("tensor")
            self._sum_copies("gradients of unsplit weights", partial, size, group, effect)

    def sum_tied_gradients(self, width: float, effect: Effect = Effect.COPIES) -> None:
        """Of an embedding that both ends of the pipeline hold a copy of."""
        pipeline = self.job.pipeline
        ends = self.job.mesh.group("pipeline").only(0, pipeline.rank_at(pipeline.length - 1))
        if tied := self.job.tied[:1]:
            size = round(elements_of(tied) * width)
            self._sum_copies("gradients of the tied embedding", self.job.tied, size, ends, effect)

    def copy_on_device(self, name: str, size: int) -> None:
        self.out.compute(name, streaming_seconds(2 * size, self.job.cluster.device))

    def _follow_schedule(self) -> None:
        written: dict[Hashable, Pass] = {}
        for turn, (before, action, after) in enumerate(self.turns):
            self.kind, self.micro_batch, chunk = action
            self.turn, self.chunk = turn, self.job.chunks[chunk]
            phase = "forward" if self.kind == "F" else "backward"
            self.before_pass()
            self._messenger.write(before, self.step, phase)
            key, label = (self.kind, chunk, self.variant()), Label(*action)
            if earlier := written.get(key):
                self.out.rerun(earlier, self.step, label)
            else:
                written[key] = self.out.begin(self.step, phase, label=label)
                (self._forward if self.kind == "F" else self._backward)()
            self._messenger.write(after, self.step, phase)
            self.after_pass()

    def _sum_copies(
        self, name: str, tensors: Tensors, size: int, group: RankGroup, effect: Effect
    ) -> None:
        fields: dict[str, Any] = {"effect": effect, "tensors": tensors}
        self.out.wait(self.out.collective(name, "all_reduce", size, group, **fields))

    def _forward(self) -> None:
        self.before_forward()
        for segment_pass in self.chunk.forward:
            self.enter_segment(segment_pass, backward=False)
            self.autograd.forward(segment_pass)
            self.leave_segment(segment_pass, backward=False)
        self.autograd.end_forward()
        self.reference.forward()

    def _backward(self) -> None:
        self.before_backward()
        for segment_pass in self.chunk.backward:
            self.enter_segment(segment_pass, backward=True)
            self.autograd.backward(segment_pass, _HALVES.get(self.kind))
            self.leave_segment(segment_pass, backward=True)
        self.after_backward()

    @property
    def autograd_width(self) -> int:
        """Bytes per element of a `.grad` tensor."""
        return self.precision.gradient_bytes
