"""Recomputation and backward for a recorded forward, and the memory that is live meanwhile."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from zsim.model.operators.operator import Operators
from zsim.model.tape import AutogradNode, DeviceOp, Gradient, Value, elementwise
from zsim.model.workload import Recomputation

Purpose = Literal["forward", "recompute", "input", "weight"]
BlockOf = Callable[[str], str | None]
"""This maps an operator's module to its block."""


class TapeStep(NamedTuple):
    """A step runs kernels that read and write values. A value lives until its last reading."""

    purpose: Purpose
    node: AutogradNode
    reads: tuple[Value, ...]
    writes: tuple[Value, ...]
    work: tuple[DeviceOp, ...] = ()
    scratch: int = 0
    for_parameter: bool = False
    """If true, it makes a parameter's gradient, whose memory the framework counts."""


class Backward:
    """This follows autograd from `output` back through `nodes`, and lists the `steps`.

    Recomputation that `stops_early` ends as soon as it has all that backward needs.
    """

    def __init__(self, nodes: Sequence[AutogradNode], output: Value, stops_early: bool) -> None:
        self.steps: list[TapeStep] = []
        self.gradients: dict[Value, Value] = {}
        self._stops_early = stops_early
        self._again: dict[Value, Value] = {}
        """This maps a value that was dropped after forward to the one made in its place."""
        self._regions: defaultdict[str | None, list[AutogradNode]] = defaultdict(list)
        for node in nodes:
            self._regions[node.checkpoint].append(node)
        if output.needs_gradient:
            self.gradients[output] = _like(output)
            self.steps.append(TapeStep("input", nodes[-1], (), (self.gradients[output],)))
        region: str | None = None
        held: tuple[Value, ...] = ()
        for node in reversed(nodes):
            if node.checkpoint != region:
                self._release(held)
                region, held = node.checkpoint, ()
            incoming = tuple(self.gradients.pop(v) for v in node.outputs if v in self.gradients)
            if incoming:
                if region is not None and region in self._regions:
                    held = self._recompute(self._regions.pop(region))
                self._differentiate(node, incoming)
        self._release(held)

    def _release(self, values: tuple[Value, ...]) -> None:
        if values:
            self.steps.append(TapeStep("input", self.steps[-1].node, values, ()))

    def _recompute(self, nodes: list[AutogradNode]) -> tuple[Value, ...]:
        """Run a region again, and return its inputs, which are held until backward leaves it."""
        made = {value for node in nodes for value in node.outputs}
        held = tuple({v: None for node in nodes for v in node.inputs if v not in made})
        last = len(nodes) - 1
        while self._stops_early and last >= 0 and not any(g.needs for g in _wanted(nodes[last])):
            last -= 1
        for index, node in enumerate(nodes):
            needed = {value for gradient in _wanted(node) for value in gradient.needs}
            # Inputs are saved before a kernel runs, so the last one may not run at all.
            skips = self._stops_early and index == last and needed.isdisjoint(node.outputs)
            if node.kept:
                self.steps.append(TapeStep("recompute", node, node.outputs, ()))
            elif index <= last and not skips:
                self._run_again(node, "recompute")
        return held

    def _run_again(self, node: AutogradNode, purpose: Purpose) -> None:
        reads = self._current(node.inputs)
        for value in node.outputs:
            base = value.base and self._again.get(value.base, value.base)
            remade_by = value.remade_by if purpose == "recompute" else None
            self._again[value] = replace(value, base=base, remade_by=remade_by)
        writes = self._current(node.outputs)
        self.steps.append(TapeStep(purpose, node, reads, writes, node.work, node.scratch))

    def _current(self, values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(self._again.get(value, value) for value in values)

    def _differentiate(self, node: AutogradNode, incoming: tuple[Value, ...]) -> None:
        wanted = _wanted(node)
        sums: list[tuple[Value, Value]] = []
        for value in self._current(value for gradient in wanted for value in gradient.needs):
            if value.remade_by:
                self._run_again(value.remade_by, "input")
                self.steps[-1] = self.steps[-1]._replace(node=node)
        for gradient in wanted:
            targets = [v for v in gradient.of if v.needs_gradient and v.role != "parameter"]
            made = [self._gradient_for(value, gradient, incoming[0]) for value in targets]
            for_weights = all(value.role != "activation" for value in gradient.of)
            reads = (*incoming, *self._current(gradient.needs))
            purpose: Purpose = "weight" if for_weights else "input"
            step = TapeStep(purpose, node, reads, tuple(made), gradient.work, gradient.scratch)
            trains = any(v.needs_gradient and v.role == "parameter" for v in gradient.of)
            self.steps.append(step._replace(for_parameter=True) if trains else step)
            sums += zip(targets, made, strict=True)
        for value, new in sums:
            if old := self.gradients.get(value):
                self.steps.append(
                    TapeStep("input", node, (old, new), (), elementwise(3 * new.bytes))
                )
            self.gradients[value] = new

    def _gradient_for(self, value: Value, gradient: Gradient, incoming: Value) -> Value:
        if gradient.in_place is False:
            return _like(value)
        (shared,) = (incoming,) if gradient.in_place is True else self._current([gradient.in_place])
        return Value(value.shape, value.dtype, base=shared.base or shared)


def _wanted(node: AutogradNode) -> list[Gradient]:
    return [g for g in node.gradients if any(value.needs_gradient for value in g.of)]


def _like(value: Value) -> Value:
    return Value(value.shape, value.gradient_dtype or value.dtype)


class LiveBytes(NamedTuple):
    """This counts the bytes in use at one moment, or the change between two moments."""

    activations: int = 0
    weight_copies: int = 0

    @property
    def bytes(self) -> int:
        """Return the total."""
        return self.activations + self.weight_copies

    def minus(self, other: "LiveBytes") -> "LiveBytes":
        """Return the change from `other` to this."""
        return LiveBytes(self[0] - other[0], self[1] - other[1])


class Liveness:
    """This finds when each value is live. One that no step writes, as a parameter, is left out."""

    def __init__(self, steps: Sequence[TapeStep]) -> None:
        self.steps = steps
        self.born: dict[Value, int] = {}
        self.last_read: dict[Value, int] = {}
        for index, step in enumerate(steps):
            for value in step.writes:
                if value.base is None:
                    self.born[value] = index
            for value in (*step.reads, *step.writes):
                self.last_read[value.base or value] = index

    def live_across(self, index: int) -> list[Value]:
        """Return the values written before step `index` that it, or a later one, reads."""
        return [v for v, born in self.born.items() if born < index <= self.last_read[v]]

    def live_bytes(self) -> Iterator[tuple[LiveBytes, LiveBytes]]:
        """Yield, for each step, the bytes that are live while it runs and after it."""
        dying = defaultdict(list)
        for value in self.born:
            dying[self.last_read[value]].append(value)
        live = {"activation": 0, "weight copy": 0}
        for index, step in enumerate(self.steps):
            for value in step.writes:
                if value.base is None:
                    live[value.role] += value.bytes
            during = LiveBytes(live["activation"] + step.scratch, live["weight copy"])
            for value in dying.get(index, ()):
                live[value.role] -= value.bytes
            yield during, LiveBytes(live["activation"], live["weight copy"])


def recomputed(
    operators: Operators,
    block_of: BlockOf,
    modes: Mapping[str, Recomputation],
    by_child: bool = False,
) -> Operators:
    """Mark the operators that backward runs again. A block that is called twice is two regions."""
    if set(modes.values()) == {"none"}:
        return operators
    seen: Counter[tuple[str, type]] = Counter()
    marked, region, before = [], "", ""
    for number, operator in enumerate(operators):
        block = block_of(operator.module) or ""
        if block != before:
            region, before = f"{block} from {number}", block
        mode = modes.get(block, "none")
        if mode == "attention" and operator.is_attention:
            operator = replace(operator, checkpoint=f"attention {number}")
        elif mode == "full" and by_child:
            child = operator.module.removeprefix(block).lstrip(".").partition(".")[0]
            operator = replace(operator, checkpoint=f"{child} of {region}" if child else None)
        elif mode in ("full", "selective") and operator.is_router:
            operator = replace(operator, checkpoint=region)
        elif mode in ("full", "selective"):
            seen[block, type(operator)] += 1
            kept = mode == "selective" and operator.is_kept(seen[block, type(operator)])
            operator = replace(operator, checkpoint=region, kept=kept)
        marked.append(operator)
    return tuple(marked)
