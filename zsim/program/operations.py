"""The operations of a program.

The ranks of one pipeline rank run the same passes; what differs between them is a NumPy vector
over all ranks. A rank's `compute` stream performs the operations in order. One that names another
stream is handed to that stream when compute reaches it, and compute goes on, as with CUDA streams.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zsim.hardware.cluster import Durations
from zsim.hardware.shares import EQUAL, Shares
from zsim.mesh import Counts, RankGroup
from zsim.model.tensors import Tensors

COMPUTE = "compute"
COMMUNICATION = "communication"
PHASES = ("init", "forward", "backward", "update", "save", "resume", "export")
STEP_PHASES = ("forward", "backward", "update")

Space = Literal["device", "host"]
Size = int | Counts
Time = float | Durations


class Category(Enum):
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


class Effect(Enum):
    """What an operation does to the values of its `tensors`. `verify` interprets these.

    Per tensor, a rank has the *parameter* that forward reads, a *local* gradient that backward
    adds to, a *settled* gradient that the update consumes, and the optimizer state it owns.
    Gradients are summed here; the division by ranks and micro-batches is the update's.
    """

    NONE = auto()
    """Takes time and changes no training state."""
    FORWARD = auto()
    """Reads the parameters."""
    BACKWARD = auto()
    """Reads the parameters, and adds this micro-batch to the local gradient of `gradients`.

    A `W` pass reads none: it works on what its `I` pass kept.
    """
    ACTIVATIONS = auto()
    """A message with the oldest output of a forward pass that has not yet gone to `chunk`."""
    ACTIVATION_GRADIENTS = auto()
    """The same for a backward pass."""
    PARTIAL_GRADIENT = auto()
    """Sums local gradients over the group in place; a reduce-scatter keeps the owned part."""
    GRADIENT = auto()
    """As PARTIAL_GRADIENT, then adds the sum to the settled gradient and clears the local one."""
    COPIES = auto()
    """Sums the settled gradients of a weight that several ranks of the group hold whole."""
    LOCAL_COPIES = auto()
    """As COPIES, for the local gradients, before they are reduced."""
    MEASURE_OWNED = auto()
    """Takes each settled gradient's squared norm and overflow flag over the owned elements.

    Of a weight's copies along the tensor axis or at a pipeline's ends, only the first has a norm.
    """
    MEASURE_WHOLE = auto()
    """The same over all elements, where every rank has the whole settled gradient."""
    NORM = auto()
    """Sums the squared norms over the group. A later call of the same name goes on from there."""
    OVERFLOW = auto()
    """Raises the overflow flag on all of the group if one rank has it raised."""
    PREPARE = auto()
    """The first half of a coupled update: advances owned moments and forms their direction."""
    TENSOR_NORMS = auto()
    """Sums the squared norms of each tensor's owned weights and direction over the group."""
    DIRECTION = auto()
    """Assembles directions: on all ranks by all-gather, on the tensor's worker by all-to-all."""
    PIECES = auto()
    """Joins the assembled directions of ranks that each compute with a piece of the matrix."""
    ORTHOGONALIZE = auto()
    """Orthogonalizes the directions that this rank has assembled."""
    RESULT = auto()
    """Returns each worker's orthogonalized direction to the owners."""
    UPDATE = auto()
    """Updates owned elements (finishing a PREPARE, if any) and consumes the settled gradient."""
    PARAMETER = auto()
    """Copies parameter values from their owners to the whole group."""
    CACHED_PARAMETER = auto()
    """Restores parameters from a second copy, taken at their first release since the update."""


@dataclass(eq=False, slots=True)
class Allocate:
    name: str
    category: Category
    bytes: Size
    space: Space = "device"
    node_bytes: Counts | None = None
    """Per node, where ranks take turns so that their `bytes` are never all live together."""
    transient: bool = False
    """Freed in the same instant: it raises the peak and nothing else."""


@dataclass(eq=False, slots=True)
class Free:
    allocations: tuple[Allocate, ...]
    drops: Tensors = ()
    """Gathered parameters that shrink back to the rank's own share."""


@dataclass(eq=False, slots=True, kw_only=True)
class Timed:
    name: str
    stream: str = COMPUTE
    effect: Effect = Effect.NONE
    tensors: Tensors = ()
    after: tuple["Timed", ...] = ()
    """Operations on other streams that must end first, each as it was last issued."""
    releases: tuple[Allocate, ...] = ()
    """Freed the moment it ends."""


@dataclass(eq=False, slots=True, kw_only=True)
class Work(Timed):
    seconds: Time
    together: RankGroup = RankGroup(1)  # noqa: RUF009 - a named tuple is immutable
    """When `seconds` differs by rank, these ranks wait for their slowest before going on."""


@dataclass(eq=False, slots=True, kw_only=True)
class Compute(Work):
    gradients: Tensors = ()


@dataclass(eq=False, slots=True, kw_only=True)
class Copy(Work):
    bytes: Size
    link: Literal["pcie", "storage"]


@dataclass(eq=False, slots=True, kw_only=True)
class Collective(Timed):
    """Where its group spans pipeline ranks, their calls on that group meet in order.

    In a `shift` every member sends `bytes` to the next and receives as many from the one before.
    """

    op: str
    bytes: int
    """The full buffer, or the largest where the groups carry different ones."""
    group: RankGroup
    shares: Shares = EQUAL
    root: int | None = None
    """Of a broadcast or reduce, as a position in the group."""
    owners: tuple[int, ...] | None = None
    """Carries only the elements that these ranks of the shard group own; None is all."""
    turns: int = 1
    """How many calls in a row this one stands for; `bytes` is their sum."""


@dataclass(eq=False, slots=True, kw_only=True)
class Message(Collective):
    """A `send` to, or a `recv` from, the rank at the same place in another pipeline rank.

    Its name is its tag: the n-th send of a name to a peer meets that peer's n-th receive of it.
    The bytes move once both have been reached. Its group is the two ranks.
    """

    peer: int
    """A pipeline rank."""
    chunk: int = 0
    """Whose input it is, by position in the model."""


@dataclass(eq=False, slots=True)
class Wait:
    """The compute stream waits for operations on other streams, each as it was last issued."""

    after: tuple[Timed, ...]


Operation = Allocate | Free | Compute | Copy | Collective | Wait


class Label(NamedTuple):
    kind: str
    """`F`, `B`, or backward's halves: `I` for the input's gradient and `W` for the weights'."""
    micro_batch: int
    chunk: int = 0
    model: str = "policy"
    """The model that is trained, or its `reference`."""

    @property
    def starts_micro_batch(self) -> bool:
        """Return whether this is the first pass that a micro-batch makes on its stage."""
        return (self.kind, self.chunk, self.model) == ("F", 0, "policy")


@dataclass(eq=False, slots=True)
class Pass:
    """A forward or backward pass, or what a rank does between two, such as sends or the update.

    Equal passes share one list of operations. The engine simulates a list once and replays it,
    if it has no send or receive, waits for all that it starts, and meets no earlier traffic.
    """

    step: int
    phase: str
    operations: list[Operation]
    ranks: NDArray[np.bool_] | None = None
    """Which of its pipeline rank's ranks enter it, as a mask over all ranks; None is all."""
    pipeline_rank: int = 0
    label: Label | None = None


Program = tuple[Pass, ...]
"""The passes of every pipeline rank. Only the order within each matters."""
