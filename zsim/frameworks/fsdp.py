"""PyTorch's FSDP2 (`fully_shard`), with one unit per block and one for the rest."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import BeforeValidator

from zsim.frameworks.checkpoints import formats
from zsim.frameworks.ddp import PYTORCH
from zsim.frameworks.framework import Framework
from zsim.frameworks.job import Job, Remarks
from zsim.frameworks.layout import Layout, map_of, partition_of, shard_ranks, stage_of
from zsim.frameworks.loop import TrainingLoop
from zsim.frameworks.options import Options, agree, parse_options
from zsim.frameworks.route import Leg
from zsim.model.precision import WIDTHS, Dtype, Precision
from zsim.model.tensors import Model, Segment, Tensors, elements_of
from zsim.program.operations import Allocate, Category, Collective, Timed
from zsim.scenario.settings import Settings
from zsim.schema import Index, one_of


def _not_a_mesh_size(value: object) -> object:
    if type(value) is int:
        raise ValueError("zsim does not model resharding to a smaller mesh; use true or false")
    return value


class FsdpOptions(Options):
    reshard_after_forward: Annotated[bool, BeforeValidator(_not_a_mesh_size)] | None = None
    """Whether units are gathered again in backward. Left out: all but the root."""
    param_dtype: Dtype | None = None
    """Of the gathered parameters; a 16-bit one means the precision with an fp32 master."""
    reduce_dtype: Dtype | None = None
    """Of the reduce-scatter; the default is the precision's gradient dtype."""
    requires_gradient_sync: bool = True
    """False: all micro-batches but the last keep whole gradients and reduce nothing."""
    forward_prefetch: Index = 1
    """Units gathered ahead in forward. One is what the CPU's running ahead gives."""
    backward_prefetch: Index = 1
    """Units gathered ahead in backward."""
    offload_policy: Annotated[str, one_of("policy", "none", "cpu")] = "none"
    """`cpu`: shards, gradients and the update are on the host."""

    ignored: ClassVar = {
        "output_dtype": "a cast of each unit's output",
        "cast_forward_inputs": "a cast of each unit's input",
        "pin_memory": "offloaded memory is taken as pinned",
    }
    refused: ClassVar = {
        "shard_placement_fn": "sharding on other dimensions",
        "ignored_params": "parameters left out of sharding",
        "mp_policy": "a policy object (give its param_dtype and reduce_dtype as options)",
        "mesh": "a device mesh (set sharding.shard_group)",
    }


@dataclass(eq=False)
class Unit:
    name: str
    tensors: Tensors
    gathering: tuple[Collective, Allocate] | None = None
    """An all-gather under way, and its flat buffer."""
    whole: Allocate | None = None
    gradient_shard: Allocate | None = None


class Fsdp(TrainingLoop):
    def __init__(self, job: Job, layout: Layout) -> None:
        super().__init__(job, layout)
        uses = Counter(t for segment in self.model.segments for t in segment.tensors)
        blocks = (s for s in self.model.segments if s.is_block)
        self.units: dict[Segment, Unit] = {
            s: Unit(s.name, tuple(t for t in s.tensors if uses[t] == 1)) for s in blocks
        }
        in_blocks = {t for unit in self.units.values() for t in unit.tensors}
        self.root = Unit("root", tuple(t for t in self.model.tensors if t not in in_blocks))
        self.stored_width = layout.stored_width
        self.reduce_width = WIDTHS[self.options.reduce_dtype or self.precision.gradient]
        self.offloads = layout.state_space == "host"
        self.ahead: list[Unit] = []
        self.last_flat: Allocate | None = None
        self.last_input: tuple[Collective, Allocate] | None = None
        self.unfinished: list[Timed] = []

    @property
    def autograd_width(self) -> int:
        return self.precision.parameter_bytes

    def start(self) -> None:
        size = self.layout.stored_parameter_bytes()
        category = Category.MASTER if self.precision.master else Category.PARAMETER
        self.out.allocate("parameter shard", category, size, self.layout.state_space)

    def before_forward(self) -> None:
        self.ahead = [self.root, *self.units.values()]
        self._unshard(self.root, backward=False)

    def before_backward(self) -> None:
        self.ahead = [
            self.root,
            *(self.units[leg.segment] for leg in self.route.backward if leg.segment.is_block),
        ]
        self._unshard(self.root, backward=True)

    def enter_segment(self, leg: Leg, backward: bool) -> None:
        if leg.segment.is_block:
            self._unshard(self.units[leg.segment], backward)

    def leave_segment(self, leg: Leg, backward: bool) -> None:
        unit, reshards = self.units.get(leg.segment), self.options.reshard_after_forward
        if unit and backward:
            self._finish_backward(unit)
        elif unit and reshards is not False:
            self._reshard(unit)
        if leg is self.route.forward[-1]:
            self.out.free(self.last_flat)
            self.last_flat = None
            if reshards:
                self._reshard(self.root)

    def after_backward(self) -> None:
        self._finish_backward(self.root)
        for unit in self.units.values():  # Frozen ones that backward never reached.
            self._reshard(unit)
        self._free_last_input()
        self.out.wait(*self.unfinished)
        self.unfinished = []

    def update(self) -> None:
        self.updater.measure_shards()
        self.updater.apply()
        for unit in (self.root, *self.units.values()):
            self.out.free(unit.gradient_shard)
            unit.gradient_shard = None

    def _gather(self, unit: Unit) -> None:
        if unit.whole or unit.gathering or not unit.tensors:
            return
        elements = self.ownership.padded_elements(unit.tensors)
        size = elements * self.precision.parameter_bytes
        after: tuple[Timed, ...] = ()
        flat = self.out.allocate("all-gather buffer", Category.COMMUNICATION, size)
        if self.offloads:
            shard = elements // self.ownership.ranks * self.stored_width
            after = (self.out.copy("parameters to device", shard, "pcie", stream="to device"),)
        unit.gathering = self.all_gather(unit.tensors, size, after=after), flat

    def _unshard(self, unit: Unit, backward: bool) -> None:
        self._gather(unit)
        if unit.gathering:
            gather, flat = unit.gathering
            self.out.wait(gather)
            self.out.free(self.last_flat)
            unit.gathering, unit.whole = (
                None,
                self.out.allocate("gathered parameters", Category.PARAMETER, gather.bytes),
            )
            self.copy_on_device("copy out of the all-gather", gather.bytes)
            # Forward keeps the flat buffer until the next unit's copy-out.
            self.last_flat = None if backward else flat
            self.out.free(flat if backward else None)
        self.ahead.pop(0)
        depth = self.options.backward_prefetch if backward else self.options.forward_prefetch
        for upcoming in self.ahead[:depth]:
            self._gather(upcoming)

    def _reshard(self, unit: Unit) -> None:
        if unit.whole:
            self.out.free(unit.whole, drops=unit.tensors)
            unit.whole = None

    def _finish_backward(self, unit: Unit) -> None:
        self._reshard(unit)
        if not (tensors := tuple(t for t in unit.tensors if t.trainable)):
            return
        if self.is_last_micro_batch or self.options.requires_gradient_sync:
            self._reduce(unit, tensors)
        elif self.micro_batch == 0 and self.reduce_width != self.autograd_width:
            self.drop_gradients(tensors)  # They accumulate in the reduce dtype from here on.
            for t in tensors:
                self.gradients[t] = self.out.allocate(
                    "gradients", Category.GRADIENT, t.elements * self.reduce_width
                )

    def _reduce(self, unit: Unit, tensors: Tensors) -> None:
        out, elements = self.out, self.ownership.padded_elements(tensors)
        self._free_last_input()
        flat = out.allocate(
            "reduce-scatter buffer", Category.COMMUNICATION, elements * self.reduce_width
        )
        self.copy_on_device(
            "copy into the reduce-scatter", elements_of(tensors) * self.reduce_width
        )
        self.drop_gradients(tensors)
        shard = elements // self.ownership.ranks * self.stored_width
        if not unit.gradient_shard:
            unit.gradient_shard = out.allocate(
                "gradient shard", Category.GRADIENT, shard, self.layout.state_space
            )
        calls = self.reduce_scatter(tensors, elements * self.reduce_width)
        self.last_input = calls[0], flat
        self.unfinished = [calls[-1]]
        if self.offloads:
            self.unfinished = [
                out.copy("gradients to host", shard, "pcie", stream="to host", after=(calls[-1],))
            ]

    def _free_last_input(self) -> None:
        if self.last_input:
            scatter, flat = self.last_input
            self.out.wait(scatter)
            self.out.free(flat)
            self.last_input = None


def _configure(
    settings: Settings, _: Model, __: Path, remarks: Remarks
) -> tuple[Settings, FsdpOptions]:
    options, training = (
        parse_options(FsdpOptions, settings.sharding.options, remarks),
        settings.training,
    )
    if (dtype := options.param_dtype) and not (
        training.precision and training.precision.parameter == dtype
    ):
        precision = Precision.with_master(dtype)
        training = agree(training, "precision", precision, "training", "param_dtype")
    return settings.model_copy(update={"training": training}), options


def _loop(job: Job) -> TrainingLoop:
    stage, partition = stage_of(job, 3, [3]), partition_of(job, "rows", fixed=True)
    layout = Layout(
        job,
        stage,
        partition,
        map_of(job, partition, shard_ranks(job, stage), flats=(job.model.tensors,)),
        job.precision.master_bytes,
        pads_moments=False,
        state_space="host" if job.options.offload_policy == "cpu" else "device",
        master_is_parameter=True,
    )
    return Fsdp(job, layout)


FRAMEWORK = Framework(
    name="fsdp",
    follows=f"FSDP2 of {PYTORCH}",
    options=FsdpOptions,
    loop=_loop,
    checkpoints=formats.FSDP,
    configure=_configure,
)
