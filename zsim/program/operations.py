"""The operations of a program, which frameworks write and the engine runs.

All ranks of a pipeline stage run the same operations; a size or a time that differs between them is
a NumPy vector over all ranks. A rank's `compute` stream performs them in order. One that names
another stream is queued there when compute reaches it, and compute goes on, as with CUDA streams.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zsim.hardware.cluster import Durations
from zsim.hardware.collectives import EQUAL, Cost, Shares
from zsim.mesh import Counts, RankGroup
from zsim.model.tensors import Tensors

COMPUTE = "compute"
COMMUNICATION = "communication"
STEP_PHASES = ("forward", "backward", "update")
ROLLOUT_PHASES = ("sync", "generate", "log_probs")
"""In an RL step these come before the updates."""
PHASES = ("init", *ROLLOUT_PHASES, *STEP_PHASES, "evaluation", "save", "resume", "export")

Space = Literal["device", "host"]
Size = int | Counts
Time = float | Durations


class Category(Enum):
    """A category is the line of the memory report under which an allocation counts."""

    PARAMETER = "parameter"
    MASTER = "master"
    FIRST_MOMENT = "first moment"
    SECOND_MOMENT = "second moment"
    MOMENTUM = "momentum"
    GRADIENT = "gradient"
    COMMUNICATION = "communication"
    ACTIVATION = "activation"
    TEMPORARY = "temporary"
    CHECKPOINT = "checkpoint"
    ENGINE = "inference engine"

    __hash__ = object.__hash__  # Enum's own runs in Python, once for every change in memory.


class Effect(Enum):
    """An effect tells `zsim verify` what an operation does to the values of its `tensors`.

    For each tensor a rank has the *parameter* that forward reads, a *local* gradient that backward
    adds to, a *settled* (fully reduced) gradient that the update consumes, and the optimizer state
    that it owns. Gradients are only summed; the update divides by ranks and micro-batches.
    """

    NONE = auto()
    """It takes time and changes no training state."""
    FORWARD = auto()
    """It reads the parameters."""
    BACKWARD = auto()
    """It adds a micro-batch to the local `gradients`, and but for a `W` pass reads parameters."""
    ACTIVATIONS = auto()
    """It sends the oldest output of a forward pass that has not yet gone to `chunk`."""
    ACTIVATION_GRADIENTS = auto()
    """It does the same for a backward pass."""
    PARTIAL_GRADIENT = auto()
    """It sums local gradients over the group in place; a reduce-scatter keeps the owned part."""
    GRADIENT = auto()
    """It sums likewise, adds the sum to the settled gradient, and clears the local one."""
    COPIES = auto()
    """It sums the settled gradients of a weight that several ranks of the group hold whole."""
    LOCAL_COPIES = auto()
    """It does the same for the local gradients, before they are reduced."""
    MEASURE_OWNED = auto()
    """It takes each settled gradient's squared norm and overflow flag over the owned elements.

    A weight that is replicated over tensor ranks or pipeline stages counts only on the first.
    """
    MEASURE_WHOLE = auto()
    """It does the same over all elements, where every rank has the whole settled gradient."""
    NORM = auto()
    """It sums the squared norms over the group. A later call of that name continues the sum."""
    OVERFLOW = auto()
    """It sets the overflow flag on the whole group if any rank has it set."""
    PREPARE = auto()
    """It begins a Muon or LAMB update: it advances the owned moments and forms their direction."""
    TENSOR_NORMS = auto()
    """It sums the squared norms of each tensor's owned weights and direction over the group."""
    DIRECTION = auto()
    """It assembles directions, on all ranks (all-gather) or on one per tensor (all-to-all)."""
    PIECES = auto()
    """It joins the directions of ranks that each hold a tensor-parallel piece of the matrix."""
    ORTHOGONALIZE = auto()
    """It orthogonalizes the directions that this rank has assembled."""
    RESULT = auto()
    """It returns each orthogonalized direction to the owners."""
    UPDATE = auto()
    """It updates the owned elements, finishing any PREPARE, and consumes the settled gradient."""
    PARAMETER = auto()
    """It copies parameter values from their owners to the whole group."""
    CACHED_PARAMETER = auto()
    """It restores parameters from a copy taken when they were first freed after the update."""


@dataclass(eq=False, slots=True)
class Allocate:
    """This takes memory, or returns it if `bytes` is negative. It is its own handle for freeing."""

    name: str
    category: Category
    bytes: Size
    space: Space = "device"
    node_bytes: Counts | None = None
    """If set, this is each node's total, since its ranks hold their `bytes` one after another."""
    transient: bool = False
    """Whether it is freed in the same instant, so that it only raises the peak."""
    largest: int | None = None
    """If set, it stands for several tensors, and the largest has so many bytes."""


@dataclass(eq=False, slots=True)
class Free:
    """This gives memory back, in no time."""

    allocations: tuple[Allocate, ...]
    drops: Tensors = ()
    """These gathered parameters shrink back to the rank's own shard."""


@dataclass(eq=False, slots=True, kw_only=True)
class Timed:
    """This is the base of the operations that take time on a stream."""

    name: str
    stream: str = COMPUTE
    effect: Effect = Effect.NONE
    tensors: Tensors = ()
    after: tuple["Timed", ...] = ()
    """It starts only once the latest issue of each of these operations has ended."""
    releases: tuple[Allocate, ...] = ()
    """These are freed the moment that it ends."""


@dataclass(eq=False, slots=True, kw_only=True)
class Work(Timed):
    """This is the base of the operations whose duration is known when they are written."""

    seconds: Time
    together: RankGroup = RankGroup(1)  # noqa: RUF009 - a named tuple is immutable
    """When `seconds` differs by rank, these ranks wait for their slowest before going on."""


@dataclass(eq=False, slots=True, kw_only=True)
class Compute(Work):
    """This runs kernels. In backward they produce the gradients of the tensors in `gradients`."""

    gradients: Tensors = ()


@dataclass(eq=False, slots=True, kw_only=True)
class Copy(Work):
    """This moves bytes between device and host (`pcie`), or between host and `storage`."""

    bytes: Size
    link: Literal["pcie", "storage"]


@dataclass(eq=False, slots=True, kw_only=True)
class Collective(Timed):
    """This is a collective, which starts once every rank of its group has reached it.

    If the group spans pipeline stages, the stages' calls on it are matched in order.
    """

    op: str
    """This is one of `hardware.collectives.OPS`, or `shift`: each rank sends to the next."""
    bytes: int
    """This is the full buffer, or the largest where the groups carry different ones."""
    group: RankGroup
    shares: Shares = EQUAL
    root: int | None = None
    """A broadcast comes from, and a reduce goes to, this position in the group."""
    owners: tuple[int, ...] | None = None
    """If set, it carries only the elements that these ranks of the shard group own."""
    calls: int = 1
    """It stands for so many calls in a row, and `bytes` is their sum."""
    outside: tuple[int, Cost] | None = None
    """So many ranks that run no program, an RL engine's, also take part, which gives this cost."""

    @property
    def members(self) -> int:
        """Return how many ranks take part."""
        return self.group.size + (self.outside[0] if self.outside else 0)


@dataclass(eq=False, slots=True, kw_only=True)
class Message(Collective):
    """This is a `send` to, or a `recv` from, the matching rank of another pipeline stage.

    Its name is its tag: the n-th send of a name to a peer pairs with that peer's n-th receive of
    it. The bytes move once both have been reached. Its group is the two ranks.
    """

    peer: int
    """This is the other stage's pipeline rank."""
    chunk: int = 0
    """It carries the input of the chunk at this position in the model."""


@dataclass(eq=False, slots=True)
class Wait:
    """The compute stream waits for operations on other streams, each as it was last issued."""

    after: tuple[Timed, ...]


Operation = Allocate | Free | Compute | Copy | Collective | Wait


class Label(NamedTuple):
    """A label says which entry of the pipeline schedule a pass is."""

    kind: str
    """This is `F`, `B`, or half of backward: `I` for the input's gradient, `W` for the weights'."""
    micro_batch: int
    chunk: int = 0
    model: str = "trained"
    """This is `policy` for the model that is trained, or `reference`."""

    @property
    def starts_micro_batch(self) -> bool:
        """Return whether this is the first pass that a micro-batch makes on its stage."""
        return (self.kind, self.chunk, self.model) == ("F", 0, "trained")


@dataclass(eq=False, slots=True)
class Pass:
    """A pass is a forward or a backward, or what a rank does between two, such as the update.

    Equal passes share one list of operations. The engine simulates a list once and replays it, if
    it has no send or receive, waits for all that it starts, and overlaps no earlier traffic.
    """

    step: int
    phase: str
    operations: list[Operation]
    ranks: NDArray[np.bool_] | None = None
    """If set, only the stage's ranks in this mask over all ranks run it."""
    pipeline_rank: int = 0
    label: Label | None = None


Program = tuple[Pass, ...]
"""A program holds the passes of every pipeline stage. Only the order within a stage matters."""
