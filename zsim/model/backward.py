"""From a recorded forward to the whole of a micro-batch: recomputation and backward, in order."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from zsim.hardware.kernels import Sweep
from zsim.model.tape import Gradient, Node, Value, Work

Purpose = Literal["forward", "recompute", "input", "weight"]


class Step(NamedTuple):
    """Work that reads and writes values. A value lives from its writing to its last reading."""

    purpose: Purpose
    node: Node
    reads: tuple[Value, ...]
    writes: tuple[Value, ...]
    work: tuple[Work, ...] = ()
    scratch: int = 0
    for_parameter: bool = False
    """Whether it makes a parameter's gradient, which is the framework's to count."""


def forward_steps(nodes: Iterable[Node]) -> list[Step]:
    return [Step("forward", n, n.inputs, n.outputs, n.work, n.scratch) for n in nodes]


class Backward:
    """Follows autograd from `output` back through `nodes`, and lists the `steps`.

    PyTorch's checkpointing `stops_early`, once it has all that backward needs; Megatron's does not.
    """

    def __init__(self, nodes: Sequence[Node], output: Value, stops_early: bool) -> None:
        self.steps: list[Step] = []
        self.gradients: dict[Value, Value] = {}
        self._stops_early = stops_early
        self._again: dict[Value, Value] = {}
        """For a value that was dropped after forward, the one made in its place."""
        self._regions: defaultdict[str | None, list[Node]] = defaultdict(list)
        for node in nodes:
            self._regions[node.checkpoint].append(node)
        if output.needs_gradient:
            self.gradients[output] = _like(output)
            self.steps.append(Step("input", nodes[-1], (), (self.gradients[output],)))
        region: str | None = None
        held: tuple[Value, ...] = ()
        for node in reversed(nodes):
            if node.checkpoint != region:
                self._release(held)
                region, held = node.checkpoint, ()
            if incoming := tuple(
                self.gradients.pop(v) for v in node.outputs if v in self.gradients
            ):
                if region is not None and region in self._regions:
                    held = self._recompute(self._regions.pop(region))
                self._differentiate(node, incoming)
        self._release(held)

    def _release(self, values: tuple[Value, ...]) -> None:
        if values:
            self.steps.append(Step("input", self.steps[-1].node, values, ()))

    def _recompute(self, nodes: list[Node]) -> tuple[Value, ...]:
        """Run a region again. Gives its inputs, which the checkpoint holds until it is left."""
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
                self.steps.append(Step("recompute", node, node.outputs, ()))
            elif index <= last and not skips:
                self._run_again(node, "recompute")
        return held

    def _run_again(self, node: Node, purpose: Purpose) -> None:
        reads = self._current(node.inputs)
        for value in node.outputs:
            base = value.base and self._again.get(value.base, value.base)
            remade_by = value.remade_by if purpose == "recompute" else None
            self._again[value] = replace(value, base=base, remade_by=remade_by)
        writes = self._current(node.outputs)
        self.steps.append(Step(purpose, node, reads, writes, node.work, node.scratch))

    def _current(self, values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(self._again.get(value, value) for value in values)

    def _differentiate(self, node: Node, incoming: tuple[Value, ...]) -> None:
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
            step = Step(purpose, node, reads, tuple(made), gradient.work, gradient.scratch)
            trains = any(v.needs_gradient and v.role == "parameter" for v in gradient.of)
            self.steps.append(step._replace(for_parameter=True) if trains else step)
            sums += zip(targets, made, strict=True)
        for value, new in sums:
            if old := self.gradients.get(value):
                self.steps.append(Step("input", node, (old, new), (), (Sweep(3 * new.bytes),)))
            self.gradients[value] = new

    def _gradient_for(self, value: Value, gradient: Gradient, incoming: Value) -> Value:
        if gradient.in_place is False:
            return _like(value)
        (shared,) = (incoming,) if gradient.in_place is True else self._current([gradient.in_place])
        return Value(value.shape, value.dtype, base=shared.base or shared)


def _wanted(node: Node) -> list[Gradient]:
    return [g for g in node.gradients if any(value.needs_gradient for value in g.of)]


def _like(value: Value) -> Value:
    return Value(value.shape, value.gradient_dtype or value.dtype)
