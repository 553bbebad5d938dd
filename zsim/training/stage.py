"""One pipeline stage's state, as its hooks, its checkpoints and its reference model see it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from zsim.hardware.collectives import EQUAL, Shares, within_group
from zsim.job.job import Job
from zsim.job.layout import Layout
from zsim.model.tensors import Tensor, Tensors
from zsim.model.timing import streaming_seconds
from zsim.program.operations import Allocate, Category, Size, Space
from zsim.program.writer import Writer
from zsim.training.optimizer import Optimizer


class Stage:
    """Holds a stage's part of the job, where its state lives, and the writer of its program.

    Without a pipeline there is one stage, which has the whole model.
    """

    def __init__(self, job: Job, *layouts: Layout, buckets: tuple[Tensors, ...] = ()) -> None:
        self.job, self.model, self.precision = job, job.model, job.precision
        self.layouts = layouts
        """The dense tensors' layout, and the experts' if they are sharded over other ranks."""
        self.layout, self.ownership = layouts[0], layouts[0].ownership
        self.buckets = buckets
        """The flat buffers that gradients travel in, where those are fixed in advance."""
        self.out = Writer(job.cluster, job.pipeline_rank, self.layout.shard_group)
        self.optimizer = Optimizer(layouts, self.out)
        self.resumes_from: Sequence[Layout] = ()
        """The layouts of the job that wrote the checkpoint to resume, if that is another job."""
        self.gather_obstacle: str | None = None
        """Why the running job cannot gather its full weights, if it cannot."""
        self._padded_bytes: dict[Tensors, int] = {}

    def layout_of(self, tensors: Tensors) -> Layout:
        """Return the dense or the expert layout that holds these tensors."""
        return self.layouts[-1] if tensors and tensors[0].is_expert else self.layout

    def by_layout(self, tensors: Tensors) -> list[Tensors]:
        """Divide tensors into the dense ones and the experts, where those are sharded apart."""
        if len(self.layouts) == 1:
            return [tensors] if tensors else []
        dense, experts = ([t for t in tensors if t.is_expert is kind] for kind in (False, True))
        return [tuple(some) for some in (dense, experts) if some]

    def padded_elements(self, tensors: Tensors) -> int:
        """Return the elements of a buffer that holds these tensors with their padding."""
        return sum(layout.ownership.padded_elements(tensors) for layout in self.layouts)

    def padded_bytes(self, tensors: Iterable[Tensor]) -> int:
        """Return the bytes of a buffer that holds these weights whole, as forward reads them."""
        if (key := tuple(tensors)) not in self._padded_bytes:
            self._padded_bytes[key] = self.precision.weight_bytes(key, self.padded_elements)
        return self._padded_bytes[key]

    def gather_buffer(self, tensors: Tensors) -> tuple[int, Shares]:
        """Return the bytes of an all-gather of one layout's weights, and how ranks share them."""
        layout = self.layout_of(tensors)
        if layout.buffers == "cut equally":
            return self.padded_bytes(tensors), EQUAL
        owned = self.precision.weight_bytes(tensors, layout.ownership.stored)
        if layout.buffers == "padded to the largest share":
            return int(owned.max()) * len(owned), EQUAL
        return self.padded_bytes(tensors), within_group(owned)

    def allocate_parameters(self) -> None:
        """Allocate a whole copy of the parameters on every rank."""
        size = self.precision.weight_bytes(self.model.tensors)
        self.out.allocate("parameters", Category.PARAMETER, size)

    def allocate_shards(
        self, name: str, category: Category, size: Callable[[Layout], Size], space: Space = "device"
    ) -> list[Allocate]:
        """Allocate once for each layout, whose `size` may be a vector over its shard group."""
        allocations = []
        for layout in self.layouts:
            with self.out.over(layout.shard_group):
                allocations.append(self.out.allocate(name, category, size(layout), space))
        return allocations

    def allocate_parameter_shards(self, without: Collection[Tensor] = ()) -> None:
        """Allocate each rank's shard of the parameters, which serves as their master copy too."""
        trained = Category.MASTER if self.precision.master else Category.PARAMETER
        frozen = tuple(t for t in self.model.frozen if t not in without)
        for name, category, tensors in (
            ("parameter shard", trained, self.model.trainable),
            ("frozen parameter shard", Category.PARAMETER, frozen),
        ):
            if tensors:
                size = partial(Layout.stored_parameter_bytes, tensors=tensors)
                self.allocate_shards(name, category, size, self.layout.parameter_space)

    def allocate_pinned_rounding(self, blocks: Iterable[int], freed: Iterable[int] = ()) -> None:
        """Allocate what the host loses as PyTorch rounds pinned `blocks` up to a power of two.

        Those that are `freed` at start-up stay in its cache, whole.
        """
        waste = sum(_power_of_two(size) - size for size in blocks) + sum(map(_power_of_two, freed))
        if waste and not self.job.cluster.device.unified_memory:
            self.out.allocate("rounding of pinned blocks", Category.COMMUNICATION, waste, "host")

    def copy_on_device(self, name: str, size: int) -> None:
        """Spend the time that it takes to read and write so many bytes of device memory."""
        self.out.compute(name, streaming_seconds(2 * size, self.job.cluster.device))


def _power_of_two(size: int) -> int:
    return size and 1 << (size - 1).bit_length()
