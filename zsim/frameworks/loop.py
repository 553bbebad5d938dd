"""The training step that all frameworks share. Each overrides the hooks where it differs."""

# ruff: noqa: B027 - the hooks are optional

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from zsim.frameworks.autograd import Autograd
from zsim.frameworks.job import Job
from zsim.frameworks.layout import Layout
from zsim.frameworks.route import Leg, Route, Visit
from zsim.frameworks.update import Updater
from zsim.model.compute import streaming_seconds
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.program.operations import Allocate, Category, Collective, Effect, Passage
from zsim.program.writer import Writer

REPLICA_STREAM = "replica communication"


class TrainingLoop(ABC):
    """Writes the program of one job.

    Steps after the warm-up, and micro-batches between the second and the last, are written once
    and repeated. So a hook must treat them alike, and each must end with nothing in flight.
    """

    warm_up_steps = 1
    buckets: tuple[Tensors, ...] = ()
    """The gradient buckets, where they are fixed in advance."""
    accumulates_in_place = False
    """Whether autograd adds each gradient into a permanent buffer instead of keeping it."""

    def __init__(self, job: Job, layout: Layout) -> None:
        self.job, self.layout, self.options = job, layout, job.options
        self.model, self.precision, self.ownership = job.model, job.precision, layout.ownership
        self.world = job.cluster.world
        self.out = Writer(job.cluster)
        self.route = Route(job)
        self.updater = Updater(layout, self.out)
        self.step = self.micro_batch = 0
        self.gradients: dict[Tensor, Allocate] = {}
        """The `.grad` tensors that autograd made and that are still held."""
        self.autograd = Autograd(job, self)
        self._steady_step: list[Passage] = []

    @abstractmethod
    def start(self) -> None:
        """Allocate what exists before the first step."""

    def before_forward(self) -> None: ...

    def enter_segment(self, leg: Leg, backward: bool) -> None: ...

    def enter_module(self, visit: Visit) -> None: ...

    def gradient_ready(self, tensor: Tensor) -> None: ...

    def leave_module(self, visit: Visit) -> None: ...

    def leave_segment(self, leg: Leg, backward: bool) -> None: ...

    def before_backward(self) -> None: ...

    def after_backward(self) -> None: ...

    @abstractmethod
    def update(self) -> None:
        """Decide on clipping and overflow, update, and return the parameters."""

    def obstacle_to_gathering(self) -> str | None:
        """Why the running job cannot export its full weights."""
        return None

    @property
    def is_last_micro_batch(self) -> bool:
        return self.micro_batch == self.job.settings.training.accumulation - 1

    def write_step(self) -> None:
        self.step += 1
        if self._steady_step:
            self.out.repeat(self._steady_step, self.step)
            return
        first = len(self.out.passages)
        for micro_batch in range(self.job.settings.training.accumulation):
            self.micro_batch = micro_batch
            if micro_batch >= 2 and not self.is_last_micro_batch:
                self.out.repeat(self.out.passages[-2:], self.step)
            else:
                self._forward()
                self._backward()
        self.out.begin(self.step, "update")
        self.update()
        if self.step > self.warm_up_steps:
            self._steady_step = self.out.passages[first:]

    def allocate_parameters(self) -> None:
        """A whole copy on every rank."""
        size = elements_of(self.model.tensors) * self.precision.parameter_bytes
        self.out.allocate("parameters", Category.PARAMETER, size)

    def drop_gradients(self, tensors: Iterable[Tensor]) -> None:
        self.out.free(*self.take_gradients(tensors))

    def take_gradients(self, tensors: Iterable[Tensor]) -> tuple[Allocate, ...]:
        """Take over the allocations of some `.grad` tensors, to free them later."""
        return tuple(self.gradients.pop(t) for t in list(tensors) if t in self.gradients)

    def all_reduce(self, tensors: Tensors, size: int, **fields: Any) -> Collective:
        """Sum gradients over all ranks."""
        fields |= {"effect": Effect.GRADIENT, "tensors": tensors}
        return self.out.collective("gradients", "all_reduce", size, self.world, **fields)

    def reduce_scatter(self, tensors: Tensors, size: int, **fields: Any) -> list[Collective]:
        """Sum gradients onto their owners, then over the replicas if there are any."""
        shard, replicas = self.layout.shard_group, self.layout.replica_group
        effect = Effect.GRADIENT if replicas.size == 1 else Effect.PARTIAL_GRADIENT
        fields |= {"effect": effect, "tensors": tensors}
        scatter = self.out.collective("gradients", "reduce_scatter", size, shard, **fields)
        if replicas.size == 1:
            return [scatter]
        fields = {"effect": Effect.GRADIENT, "tensors": tensors, "after": (scatter,)}
        share = size // shard.size
        return [
            scatter,
            self.out.collective(
                "gradients", "all_reduce", share, replicas, REPLICA_STREAM, **fields
            ),
        ]

    def all_gather(self, tensors: Tensors, size: int, **fields: Any) -> Collective:
        """Bring parameters from their owners to the shard group."""
        fields |= {"effect": Effect.PARAMETER, "tensors": tensors}
        return self.out.collective(
            "parameters", "all_gather", size, self.layout.shard_group, **fields
        )

    def broadcast(
        self, tensors: Tensors, size: int, owner: int, name: str = "parameters"
    ) -> Collective:
        """Send `owner`'s share of some parameters to its shard group."""
        fields: dict[str, Any] = {
            "effect": Effect.PARAMETER,
            "tensors": tensors,
            "root": owner,
            "owners": (owner,),
        }
        return self.out.collective(name, "broadcast", size, self.layout.shard_group, **fields)

    def copy_on_device(self, name: str, size: int) -> None:
        self.out.compute(name, streaming_seconds(2 * size, self.job.cluster.device))

    def _forward(self) -> None:
        self.out.begin(self.step, "forward")
        self.before_forward()
        for leg in self.route.forward:
            self.enter_segment(leg, backward=False)
            self.autograd.forward(leg)
            self.leave_segment(leg, backward=False)

    def _backward(self) -> None:
        self.out.begin(self.step, "backward")
        self.before_backward()
        for leg in self.route.backward:
            self.enter_segment(leg, backward=True)
            self.autograd.backward(leg)
            self.leave_segment(leg, backward=True)
        self.after_backward()

    @property
    def autograd_width(self) -> int:
        """Bytes per element of a `.grad` tensor."""
        return self.precision.gradient_bytes
