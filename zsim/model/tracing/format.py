"""A trace as plain data, and the model that it describes. Nothing here needs torch."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import count, groupby, islice
from typing import Annotated, Any, NamedTuple

from pydantic import TypeAdapter

from zsim.gaps import Gap
from zsim.io.errors import ScenarioError
from zsim.io.schema import Count, Section, readable_up_to
from zsim.model.model import Graph, Model
from zsim.model.operators import traced
from zsim.model.operators.linear import Embedding, Linear
from zsim.model.operators.loss import Loss
from zsim.model.operators.operator import Operator, Operators
from zsim.model.operators.vision import TowerInput
from zsim.model.tensors import Module, Tensor, Tensors
from zsim.model.workload import SampleBatch

VERSION = 1
_OPERATORS: dict[str, type[Operator]] = {
    "attention": traced.TracedAttention,
    "buffer": traced.Buffer,
    "cast": traced.Cast,
    "convolution": traced.Convolution,
    "generic": traced.Generic,
    "linear": traced.TracedLinear,
    "lookup": Embedding,
    "loss": Loss,
    "matmul": traced.Matmul,
    "parameter": traced.Parameter,
    "solve": traced.TriangularSolve,
    "tower input": TowerInput,
}
_AGAIN = "make the inventory again with zsim.from_torch(module, sample=...)"


class TracedCall(NamedTuple):
    """This is an operator while it is being traced. Its values go by number."""

    kind: dict[str, Any]
    """This holds a key of `_OPERATORS` under `operator`, and that operator's own fields."""
    module: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Recording(Section):
    """A recording stores the calls of one forward, with each distinct operator written once."""

    micro_batch: Count | None = None
    """If set, it holds for this size only."""
    kinds: tuple[dict[str, Any], ...]
    """These are the distinct operators."""
    modules: tuple[str, ...]
    """These are the names of their modules."""
    calls: tuple[tuple[int, ...], ...]
    """Each is a kind, a module and the inputs. Values are numbered as the calls make them."""

    @classmethod
    def of(cls, calls: Sequence[TracedCall], micro_batch: int | None) -> "Recording":
        """Return the recording of these calls."""
        kinds: dict[str, int] = {}
        modules: dict[str, int] = {}
        numbers = {value: n for n, value in enumerate(v for call in calls for v in call.outputs)}
        rows = []
        for call in calls:
            kind = kinds.setdefault(json.dumps(call.kind), len(kinds))
            module = modules.setdefault(call.module, len(modules))
            rows.append((kind, module, *(numbers[value] for value in call.inputs)))
        distinct = tuple(map(json.loads, kinds))
        return cls(micro_batch=micro_batch, kinds=distinct, modules=(*modules,), calls=(*rows,))

    def operators(self) -> Operators:
        """Return the operators in call order."""
        blank = {"module": "", "inputs": (), "outputs": ()}
        kinds = [_reader(kind["operator"]).validate_python(kind | blank) for kind in self.kinds]
        names = map(str, count())
        return tuple(
            replace(
                kinds[kind],
                module=self.modules[module],
                inputs=tuple(map(str, inputs)),
                outputs=tuple(islice(names, len(self.kinds[kind].get("results", [None])))),
            )
            for kind, module, *inputs in self.calls
        )


class StoredTrace(Section):
    """A trace says what a model's forward computes, in a form that an inventory can store."""

    version: Annotated[Count, readable_up_to(VERSION)] = VERSION
    """This is the format's version."""
    sequence_length: Count
    """One sample has this many tokens."""
    blocks: tuple[str, ...] | None = None
    """If set, each of these modules is recomputed and sharded as one."""
    notes: tuple[str, ...] = ()
    """These say how it was traced, where that cannot change the answer."""
    gaps: tuple[Gap, ...] = ()
    """These say what tracing had to guess or leave out."""
    unused: tuple[str, ...] = ()
    """The loss does not depend on the parameters of these names."""
    recordings: tuple[Recording, ...]
    """The first that holds for the micro-batch is used."""
    checksum: str = ""
    """This covers all the above, and the parameters' names and shapes."""

    def with_checksum(self, shapes: Mapping[str, Sequence[int]]) -> "StoredTrace":
        """Return a copy whose checksum ties it to parameters of these names and shapes."""
        content = self.model_dump(exclude={"checksum"}, exclude_defaults=True), dict(shapes)
        digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
        return self.model_copy(update={"checksum": f"sha256:{digest[:16]}"})

    def to_model(self, listed: Model, sample: SampleBatch) -> Model:
        """Return the `listed` model with these operators, or raise if the trace does not fit."""
        shapes = {name: t.shape for t in listed.tensors for name in (t.name, *t.aliases)}
        if self.with_checksum(shapes).checksum != self.checksum:
            message = f"the trace, or a parameter's name or shape, has been changed; {_AGAIN}"
            raise ScenarioError(message, "model.trace")
        if sample.sequence_length not in (None, self.sequence_length):
            message = f"the stored trace holds for {self.sequence_length:,} only; {_AGAIN}"
            raise ScenarioError(message, "training.sequence_length")
        fitting = (r for r in self.recordings if r.micro_batch in (None, sample.micro_batch))
        if (recording := next(fitting, None)) is None:
            sizes = " and ".join(str(each.micro_batch) for each in self.recordings)
            message = f"this model's calls change with it, so its trace holds for {sizes} only"
            raise ScenarioError(f"{message}; {_AGAIN}", "training.micro_batch")
        operators = recording.operators()
        model = replace(listed, blocks=None if self.blocks is None else frozenset(self.blocks))
        model = model.with_modules(_modules(model, operators), notes=(*listed.notes, *self.notes))
        sample = sample._replace(sequence_length=self.sequence_length)
        graph = Graph("", operators, len(model.segments))
        doubts: dict[str, Any] = {"gaps": self.gaps, "unused": frozenset(self.unused)}
        return replace(model, graphs=(graph,), traced_with=sample, **doubts)


@cache
def _reader(operator: str) -> TypeAdapter[Operator]:
    return TypeAdapter(_OPERATORS[operator])


def _modules(model: Model, operators: Operators) -> tuple[Module, ...]:
    """Return a module for each call, in order. Backward reaches last those never called."""
    owned: dict[str, dict[Tensor, None]] = {}
    for tensor in model.tensors:
        for name in (tensor.name, *tensor.aliases):
            owned.setdefault(name.rpartition(".")[0], {})[tensor] = None
    users = [op for op in operators if isinstance(op, Linear | Embedding | traced.Parameter)]
    by_name = {op.module: _module(op, tuple(owned[op.module])) for op in users}
    modules = [by_name[name] for name, _ in groupby(op.module for op in users)]
    used = {tensor for module in modules for tensor in module.tensors}
    for name, tensors in reversed(owned.items()):
        if unused := tuple(tensor for tensor in tensors if tensor not in used):
            modules.insert(_start_of_block(name, model, modules), Module(name, "other", unused))
            used.update(unused)
    return tuple(modules)


def _start_of_block(name: str, model: Model, modules: Iterable[Module]) -> int:
    block = model.block_of(name)
    return next((i for i, m in enumerate(modules) if model.block_of(m.name) == block), 0)


def _module(user: Operator, tensors: Tensors) -> Module:
    if isinstance(user, Linear | Embedding):
        return Module(user.module, "linear" if isinstance(user, Linear) else "embedding", tensors)
    is_norm = all(len(tensor.shape) < 2 for tensor in tensors)
    return Module(user.module, "norm" if is_norm else "other", tensors)
