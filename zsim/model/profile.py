"""What one micro-batch does in each segment: its kernels, its collectives, its memory.

Nothing here knows a device. `timing` turns the work into seconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

from zsim.hardware.kernels import Elementwise, Gemm
from zsim.model.backward import (
    Backward,
    BlockOf,
    LiveBytes,
    Liveness,
    TapeStep,
    recomputed,
)
from zsim.model.model import Graph, Model
from zsim.model.operators.operator import HIDDEN_STATES, Operators
from zsim.model.tape import AutogradNode, DeviceOp, Shape, Tape, Value
from zsim.model.tensors import Segment
from zsim.model.transforms.dtypes import autocast, in_fp8
from zsim.model.workload import Recomputation, Workload


@dataclass(eq=False, slots=True)
class ModuleWork:
    """This is what one module runs in one pass, with whatever follows it up to the next module.

    Live bytes count from where the segment's pass began.
    """

    work: list[DeviceOp] = field(default_factory=list)
    for_weights: set[int] = field(default_factory=set)
    """These indices into `work` serve only the weights' gradients."""
    lead: LiveBytes | None = None
    """This is the most that is live before its parameters' gradients are made."""
    peak: LiveBytes | None = None
    """This is the most that is live from then on."""


@dataclass(eq=False, slots=True)
class OperatorCost:
    """This is what one call of forward runs and saves, for the table of operators."""

    module: str
    name: str
    kind: str
    forward: tuple[DeviceOp, ...]
    backward: list[DeviceOp] = field(default_factory=list)
    recompute: list[DeviceOp] = field(default_factory=list)
    saved: int = 0


@dataclass(eq=False)
class SegmentProfile:
    """A profile lists one segment's work by module, and its memory. Equal blocks share one."""

    forward: list[ModuleWork]
    recompute: list[ModuleWork]
    """This is empty unless the segment's forward runs again before its backward."""
    backward: list[ModuleWork]
    lines: list[OperatorCost] = field(default_factory=list)
    forward_peak: LiveBytes = field(default_factory=LiveBytes)
    saved: LiveBytes = field(default_factory=LiveBytes)
    """Forward leaves this much more live than it found."""
    cached: int = 0
    """Autocast holds these bytes besides, until the whole forward ends."""
    freed: LiveBytes = field(default_factory=LiveBytes)
    """Backward leaves this much less live than it found."""
    held_for_weights: int = 0
    """These bytes stay live if the weights' gradients are deferred."""
    output_bytes: int = 0
    made: list[tuple[TapeStep, Value]] = field(default_factory=list)
    """Its passes allocate these values, each in its step."""
    logits: int = 0
    """The last segment hands this many elements to the loss."""

    @cached_property
    def largest(self) -> int:
        """Return the bytes of the largest single value that its passes make."""
        return max((value.bytes for _, value in self.made), default=0)


_Places = dict[AutogradNode, tuple[int, int]]
"""This gives the indices of each node's segment and module."""


class _HiddenStates(NamedTuple):
    shape: Shape
    dtype: str
    needs_gradient: bool


@lru_cache(maxsize=32)
def profiles_of(model: Model, workload: Workload) -> tuple[SegmentProfile, ...]:
    """Return a profile for each of the model's segments."""
    if not model.graphs:
        return _assumed_profiles(model, workload)
    if model.patching:
        inputs = model.patching.within(workload.inputs, workload.sequence_length)
        workload = replace(workload, inputs=inputs)
    modes = workload.recomputation(model.segments)
    known: dict[object, tuple[list[SegmentProfile], _HiddenStates]] = {}
    profiles: list[SegmentProfile] = []
    states = _HiddenStates((0, 0), "fp32", False)
    for graph, segments in model.graphs_with_segments():
        own_modes = tuple(modes[segment] for segment in segments)
        weights = tuple((t.shape, t.trainable, t.dtype) for s in segments for t in s.tensors)
        key = id(graph.operators), weights, own_modes, states
        if key not in known:
            known[key] = _profile_graph(model, graph, segments, own_modes, states, workload)
        found, states = known[key]
        profiles += found
    return tuple(profiles)


def _profile_graph(
    model: Model,
    graph: Graph,
    segments: Sequence[Segment],
    modes: Sequence[Recomputation],
    states: _HiddenStates,
    workload: Workload,
) -> tuple[list[SegmentProfile], _HiddenStates]:
    block_of = cache(lambda module: model.block_of(graph.prefix + module))
    by_block = {segment.name: mode for segment, mode in zip(segments, modes, strict=True)}
    operators = autocast(graph.operators, workload.precision.autocast)
    operators = in_fp8(operators, workload.fp8)
    operators = recomputed(
        operators, block_of, by_block, workload.split.style.checkpoints_submodules
    )
    tape = Tape(_parameters(graph, segments, workload), workload)
    source = Value(*states)
    output = _run(operators, tape, source)
    forward = [TapeStep("forward", n, n.inputs, n.outputs, n.work, n.scratch) for n in tape.nodes]
    if workload.evaluates and segments[0].is_block and not workload.compile:
        # Nothing is saved, but the model's variables hold the block's input and the embeddings.
        forward = [step._replace(scratch=step.scratch + source.bytes) for step in forward]
        forward[-1] = forward[-1]._replace(reads=(*forward[-1].reads, source))
    first, last = tape.nodes[0], tape.nodes[-1]
    backward = Backward(tape.nodes, output, workload.split.style.checkpoint_stops_early)
    handed_back = tuple(g for value, g in backward.gradients.items() if value is source)
    steps = [
        TapeStep("forward", first, (), (source,)),
        *forward,
        TapeStep("forward", last, (output, *tape.cached), ()),
        *backward.steps,
        *([TapeStep("input", first, handed_back, ())] if handed_back else []),
    ]
    profiles = [_empty(segment, mode) for segment, mode in zip(segments, modes, strict=True)]
    tally = _Totals(
        profiles, _places(tape.nodes, graph.prefix, segments, block_of), Liveness(steps)
    )
    tally.add_up(first_backward=len(forward) + 2, cached=tape.cached)
    profiles[-1].logits = tape.logits
    for profile in profiles:
        profile.output_bytes = profile.output_bytes or output.bytes
    return profiles, _HiddenStates(output.shape, output.dtype, output.needs_gradient)


def _parameters(graph: Graph, segments: Sequence[Segment], workload: Workload) -> dict[str, Value]:
    values: dict[str, Value] = {}
    for tensor in {t: None for segment in segments for t in segment.tensors}:
        value = Value(tensor.shape, workload.precision.dtype_of(tensor), tensor.trainable)
        value.role = "parameter"
        values |= {n.removeprefix(graph.prefix): value for n in tensor.names}
    return values


def _run(operators: Operators, tape: Tape, source: Value) -> Value:
    """Record the operators. The last one's first output is the graph's."""
    values = {HIDDEN_STATES: source}
    workload, in_tower = tape.workload, tape.workload.in_tower
    for operator in operators:
        if operator.in_tower and workload.inputs.images == 0:
            values |= dict.fromkeys(operator.outputs, Value((0,), source.dtype))
            continue
        tape.follow(in_tower if operator.in_tower else workload)
        tape.module, tape.checkpoint = operator.module, operator.checkpoint
        if operator.is_loss and operator.inputs:
            tape.logits = values[operator.inputs[0]].elements
        made = operator.run(tape, *(values[name] for name in operator.inputs))
        outputs = made if isinstance(made, tuple) else (made,)
        values.update(zip(operator.outputs, outputs, strict=True))
    return values[operators[-1].outputs[0]]


def _empty(segment: Segment, mode: Recomputation) -> SegmentProfile:
    def calls() -> list[ModuleWork]:
        return [ModuleWork() for _ in segment.modules]

    return SegmentProfile(calls(), calls() if mode in ("full", "selective") else [], calls())


def _places(
    nodes: Sequence[AutogradNode], prefix: str, segments: Sequence[Segment], block_of: BlockOf
) -> _Places:
    """Place each node in its own module if that has parameters, or else in the last one called."""
    ahead: dict[str | None, list[tuple[int, int]]] = {}
    for number, segment in enumerate(segments):
        if segment.is_block:
            ahead.setdefault(segment.name, []).append((number, 0))
        for position, module in enumerate(segment.modules):
            ahead.setdefault(module.name, []).append((number, position))
    places, place, module_name = {}, (0, 0), None
    for node in nodes:
        if node.module != module_name:
            module_name, name = node.module, prefix + node.module
            entered = ahead.get(block_of(node.module), ())
            if not any(number == place[0] for number, _ in entered):
                place = next((p for p in entered if p > place), place)
            place = next((p for p in ahead.get(name, ()) if p >= place), place)
        places[node] = place
    return places


class _Totals:
    """This adds a graph's steps to the profiles of its segments."""

    def __init__(self, profiles: list[SegmentProfile], places: _Places, liveness: Liveness) -> None:
        self.profiles, self.places, self.liveness = profiles, places, liveness
        self.lines = {n: OperatorCost(n.module, n.name, n.kind, n.work) for n in places}
        for node, (number, _) in places.items():
            profiles[number].lines.append(self.lines[node])

    def add_up(self, first_backward: int, cached: Sequence[Value]) -> None:
        liveness, saved = self.liveness, self.liveness.live_across(first_backward)
        for value in saved:
            self.lines[liveness.steps[liveness.born[value]].node].saved += value.bytes
        self.profiles[-1].cached = sum(value.bytes for value in set(cached).difference(saved))
        start = live = LiveBytes()
        current: tuple[int, bool] = (0, True)
        for step, (during, after) in zip(liveness.steps, liveness.live_bytes(), strict=True):
            number, position = self.places[step.node]
            profile, is_forward = self.profiles[number], step.purpose == "forward"
            if (number, is_forward) != current:
                current, start = (number, is_forward), live
            profile.made += [(step, value) for value in step.writes if not value.base]
            if is_forward:
                profile.forward[position].work += step.work
                profile.forward_peak = _higher(profile.forward_peak, during.minus(start))
                profile.saved = after.minus(start)
                profile.output_bytes = step.writes[0].bytes if step.writes else 0
            else:
                self._add_backward(profile, position, step, during.minus(start))
                profile.freed = start.minus(after)
            live = after
        self._hold_for_weights()

    def _add_backward(
        self, profile: SegmentProfile, position: int, step: TapeStep, live: LiveBytes
    ) -> None:
        again, line = step.purpose == "recompute", self.lines[step.node]
        call = (profile.recompute if again and profile.recompute else profile.backward)[position]
        if step.purpose == "weight":
            call.for_weights.update(range(len(call.work), len(call.work) + len(step.work)))
        call.work += step.work
        (line.recompute if again else line.backward).extend(step.work)
        if step.for_parameter or call.peak is not None:
            call.peak = _higher(call.peak, live)
        else:
            call.lead = _higher(call.lead, live)

    def _hold_for_weights(self) -> None:
        held = {
            (self.places[step.node][0], value.base or value)
            for step in self.liveness.steps
            if step.purpose == "weight"
            for value in step.reads
        }
        for number, value in held:
            if value.role == "activation":
                self.profiles[number].held_for_weights += value.bytes


def _higher(live: LiveBytes | None, other: LiveBytes) -> LiveBytes:
    return other if live is None or other.bytes > live.bytes else live


def _assumed_profiles(model: Model, workload: Workload) -> tuple[SegmentProfile, ...]:
    """Assume that each matrix of a bare list meets each token once, and that nothing is saved."""
    rows, dtype = workload.micro_batch * workload.local_length, workload.precision.compute
    known: dict[object, SegmentProfile] = {}
    profiles = []
    for segment, mode in workload.recomputation(model.segments).items():
        weights = ((m.kind, *((t.shape, t.trainable) for t in m.tensors)) for m in segment.modules)
        key = mode, *weights
        if key not in known:
            known[key] = _assumed_profile(segment, mode, rows, dtype)
        profiles.append(known[key])
    return tuple(profiles)


def _assumed_profile(
    segment: Segment, mode: Recomputation, rows: int, dtype: str
) -> SegmentProfile:
    profile = _empty(segment, mode)
    for position, module in enumerate(segment.modules):
        forward, backward = profile.forward[position], profile.backward[position]
        for tensor in module.tensors:
            if module.kind == "embedding" or len(tensor.shape) < 2 or not tensor.elements:
                forward.work.append(Elementwise(0))
                continue
            kernel = Gemm(rows, tensor.shape[0], tensor.elements // tensor.shape[0], dtype)
            profile.output_bytes = Value((rows, tensor.shape[0]), dtype).bytes
            forward.work.append(kernel)
            backward.work.append(kernel)
            if tensor.trainable:
                backward.for_weights.add(len(backward.work))
                backward.work.append(kernel)
        again = list(forward.work) if profile.recompute else []
        if profile.recompute:
            profile.recompute[position].work = again
        name = module.name.removeprefix(f"{segment.name}.") if segment.is_block else module.name
        kind = "matmul" if backward.work else "pointwise"
        cost = OperatorCost(name, "assumed", kind, tuple(forward.work), backward.work, again)
        profile.lines.append(cost)
    return profile
